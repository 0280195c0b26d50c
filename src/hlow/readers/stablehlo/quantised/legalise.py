"""Rewrites parsed functions so that no type is quantised.

    %c = add %a, %b : quantised    ->    dequantise %a and %b; add them as floats; quantise the sum

That is the specification's rule for arithmetic, and the default here. Ops that only move, compare or hand on
codes work on the storage integers.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from hlow.errors import HlowError
from hlow.hlo.inference.arrays import ShapeError, require
from hlow.hlo.shapes import ArrayShape, Shape, TupleShape, leaves
from hlow.readers.stablehlo.attributes import Attributes
from hlow.readers.stablehlo.open_sizes import may_be
from hlow.readers.stablehlo.quantised.handlers import CONTRACT, DEQUANTISE, QUANTISE, TOGGLE_ZERO
from hlow.readers.stablehlo.quantised.moves import MOVES, check_move, require_alike
from hlow.readers.stablehlo.quantised.types import QuantisedShape, as_expressed, as_stored, quantisation_of
from hlow.readers.stablehlo.translate import listed
from hlow.readers.stablehlo.tree import Argument, Form, Operation, Region

Blame = Callable[[Operation, HlowError], HlowError]


def legalise(functions: Mapping[str, Operation], blame: Blame) -> dict[str, Operation]:
    legaliser = _Legaliser(functions, blame)
    return {name: legaliser.operations([function], ChainMap())[0] for name, function in functions.items()}


def _has_quantised(shapes: Sequence[Shape]) -> bool:
    return any(isinstance(leaf, QuantisedShape) for shape in shapes for leaf in leaves(shape))


class _Legaliser:
    def __init__(self, functions: Mapping[str, Operation], blame: Blame) -> None:
        self.functions, self._blame = functions, blame
        self.fresh_names: Iterator[str] = (f"%quantised {number}" for number in count())

    def operations(self, operations: list[Operation], types: ChainMap[str, Shape]) -> list[Operation]:
        """`types` has the values in scope, since a short form leaves its operands' types out."""
        rewritten: list[Operation] = []
        for operation in operations:
            try:
                rewritten += self._operation(operation, types)
            except ShapeError as problem:
                raise self._blame(operation, problem) from None
            types.update(zip(operation.results, operation.form.result_types))
        return rewritten

    def region(self, region: Region, types: ChainMap[str, Shape]) -> tuple[Region, list[Shape]]:
        """Also gives the types that it returns."""
        inner = types.new_child({argument.name: argument.shape for argument in region.arguments})
        operations = self.operations(region.operations, inner)
        arguments = [argument._replace(shape=as_stored(argument.shape)) for argument in region.arguments]
        returned = [inner[name] for last in region.operations[-1:] for name in last.operands]
        return Region(arguments, operations), returned

    def _operation(self, operation: Operation, types: ChainMap[str, Shape]) -> list[Operation]:
        form = operation.form
        for name in operation.operands:
            require(name in types, f"{name} is used before it is defined")
        given = [types[name] for name in operation.operands]
        if (declared := form.operand_types) is not None:
            if not may_be(TupleShape(tuple(given)), TupleShape(tuple(declared))):
                raise ShapeError(f"its operands are {listed(given)}, but its type says {listed(declared)}")
            require_alike(given, declared, "its operands and the types that it gives them")
        is_quantised = _has_quantised(given + form.result_types)
        if is_quantised and "applies" in form.attrs:
            form = _with_reducer(operation)
        elif not is_quantised and not form.regions and form.name not in _CALLS:
            return [operation]
        site = _Site(self, operation._replace(form=form), types)
        if is_quantised or form.name in ("func", *_CALLS) or _has_quantised(site.region_types):
            _RULES.get(form.name, _on_codes if form.regions else _on_values)(site)
        else:
            _on_codes(site)
        return site.made


def _with_reducer(operation: Operation) -> Form:
    """Spells out the region of `reduce ... applies stablehlo.add`."""
    form = operation.form
    result = form.result_types[0] if form.result_types else None
    if not isinstance(result, QuantisedShape) or not result.quantisation.is_per_tensor:
        raise ShapeError("its result must be quantised as a whole")
    tables = result.quantisation.scales.reshape(()), result.quantisation.zero_points.reshape(())
    quantisation = replace(result.quantisation, scales=tables[0], zero_points=tables[1])
    scalar = QuantisedShape(result.dtype, quantisation=quantisation)
    applied = Form(form.spelling, form.attrs.string("applies"), result_types=[scalar])
    body = [
        operation._replace(form=applied, results=["%c"], operands=["%a", "%b"]),
        operation._replace(form=Form("return", "return"), results=[], operands=["%c"]),
    ]
    region = Region([Argument(name, scalar, Attributes(), "") for name in ("%a", "%b")], body)
    attrs = Attributes({key: value for key, value in form.attrs.items() if key != "applies"})
    return replace(form, attrs=attrs, regions=[region])


class _Site:
    """One operation with its types as written, and the operations that replace it."""

    def __init__(self, legaliser: _Legaliser, operation: Operation, types: ChainMap[str, Shape]) -> None:
        self.functions, self._fresh_names = legaliser.functions, legaliser.fresh_names
        self.operation, self.form = operation, operation.form
        self.operands = list(operation.operands)
        self.given = [types[name] for name in operation.operands]
        self.results = self.form.result_types
        regions = [legaliser.region(region, types) for region in self.form.regions]
        self._regions = [region for region, _ in regions]
        self.taken = [[argument.shape for argument in region.arguments] for region in self.form.regions]
        self.returned = [returned for _, returned in regions]
        self.made: list[Operation] = []

    @property
    def region_types(self) -> list[Shape]:
        return [shape for shapes in self.taken + self.returned for shape in shapes]

    def _add(self, form: Form, operands: list[str]) -> list[str]:
        results = [next(self._fresh_names) for _ in form.result_types]
        self.made.append(self.operation._replace(form=form, results=results, operands=operands))
        return results

    def apply(self, name: str, operands: list[str], result: Shape, /, **attrs: Any) -> str:
        """Another op, which errors blame on this one."""
        form = Form(self.form.spelling, name, Attributes(attrs), None, [as_stored(result)])
        return self._add(form, operands)[0]

    def itself(self, operands: list[str], results: Sequence[Shape], **attrs: Any) -> list[str]:
        """This op, on these values."""
        form = replace(
            self.form,
            attrs=Attributes(self.form.attrs, **attrs),
            operand_types=None,
            result_types=list(map(as_stored, results)),
            regions=self._regions,
        )
        return self._add(form, operands)

    def give(self, values: list[str]) -> None:
        """These values, which this site has made, are the operation's results."""
        names = dict(zip(values, self.operation.results))
        self.made = [
            made._replace(results=[names.get(result, result) for result in made.results])
            for made in self.made
        ]

    def dequantised(self, value: str, shape: Shape) -> str:
        if not isinstance(shape, QuantisedShape):
            return value
        return self.apply(DEQUANTISE, [value], as_expressed(shape), type=shape)

    def quantised(self, value: str, shape: Shape) -> str:
        return (
            self.apply(QUANTISE, [value], shape, type=shape) if isinstance(shape, QuantisedShape) else value
        )


_Rule = Callable[[_Site], None]
_RULES: dict[str, _Rule] = {}
_CALLS = {"call": ("callee", "0"), "composite": ("decomposition",)}


def _rule(*names: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _on_values(site: _Site) -> None:
    values = list(map(site.dequantised, site.operands, site.given))
    results = site.itself(values, list(map(as_expressed, site.results)))
    site.give(list(map(site.quantised, results, site.results)))


@_rule("return", "custom_call", "infeed", "outfeed", "send", "recv", "get_dimension_size")
def _on_codes(site: _Site) -> None:
    site.give(site.itself(site.operands, site.results))


def _one_to_one(site: _Site) -> tuple[Shape, Shape]:
    require(len(site.given) == len(site.results) == 1, "it takes one operand, and gives one result")
    return site.given[0], site.results[0]


@_rule("uniform_quantize")
def _quantize(site: _Site) -> None:
    source, result = _one_to_one(site)
    require(isinstance(result, QuantisedShape), "its result must be quantised")
    site.give([site.quantised(site.dequantised(site.operands[0], source), result)])


@_rule("uniform_dequantize")
def _dequantize(site: _Site) -> None:
    source, result = _one_to_one(site)
    if not isinstance(source, QuantisedShape) or isinstance(result, QuantisedShape):
        raise ShapeError("its operand must be quantised, and its result must not")
    site.give([site.apply(DEQUANTISE, site.operands, result, type=source)])


@_rule("convert")
def _convert(site: _Site) -> None:
    """The specification gives it no meaning, and exporters have used it for both of these."""
    source, result = map(quantisation_of, _one_to_one(site))
    advice = "use uniform_quantize or uniform_dequantize for values, or bitcast_convert for codes"
    require(source == result, f"it cannot change a quantisation: {advice}")
    _on_codes(site)


@_rule("bitcast_convert")
def _bitcast(site: _Site) -> None:
    for each in filter(None, map(quantisation_of, _one_to_one(site))):
        require(each.bits == each.storage.bits, f"it cannot take storage of {each.bits} bits")
    _on_codes(site)


@_rule("constant")
def _constant(site: _Site) -> None:
    """The literal holds the codes. MLIR writes those of unsigned storage as signless integers."""
    literal, result = site.form.attrs.literal("value"), site.results[0]
    shape = ArrayShape(literal.shape.dtype, literal.shape.dims)
    fits = isinstance(result, ArrayShape) and shape.dtype.is_integer and shape.dtype.bits == result.dtype.bits
    require(fits, f"its literal must have its storage type, not {shape.dtype}")
    codes = site.itself(site.operands, [shape], value=literal._replace(shape=shape))
    site.give([site.apply("convert", codes, result)])


@_rule(*MOVES)
def _move(site: _Site) -> None:
    check_move(site.form, site.given)
    _on_codes(site)


@_rule("maximum", "minimum", "clamp", "select", "compare")
def _choose(site: _Site) -> None:
    """Among codes of one quantisation, choosing a value is choosing its code."""
    shapes = site.given[site.form.name == "select" :] + ([] if site.form.name == "compare" else site.results)
    first, *others = [quantisation_of(shape) for shape in shapes] or [None]
    is_shared = first is not None and first.survives_round_trip and all(other == first for other in others)
    (_on_codes if is_shared else _on_values)(site)


@_rule("dot_general", "dot", "convolution", "dynamic_conv")
def _contraction(site: _Site) -> None:
    types = site.given[:2] + site.results
    if len(types) != 3 or not all(isinstance(shape, QuantisedShape) for shape in types):
        return _on_values(site)
    own = {"name": site.form.name, "attrs": site.form.attrs, "types": types}
    site.give([site.apply(CONTRACT, site.operands, site.results[0], **own)])


@_rule("tuple", "optimization_barrier", "copy", "add_dependency", "domain", "async_done")
@_rule("all_gather", "all_to_all", "sdy.sharding_constraint", "sdy.reshard", "sdy.sharding_group")
def _hand_on(site: _Site) -> None:
    require_alike(site.given, site.results, "its operands and its results")
    _on_codes(site)


@_rule("collective_permute", "collective_broadcast")
def _send_or_zero(site: _Site) -> None:
    """A device that is sent nothing gets zeros, which must be the zero point."""

    def toggled(value: str, shape: Shape) -> str:
        return site.apply(TOGGLE_ZERO, [value], shape, type=shape) if quantisation_of(shape) else value

    require_alike(site.given, site.results, "its operands and its results")
    results = site.itself(list(map(toggled, site.operands, site.given)), site.results)
    site.give(list(map(toggled, results, site.results)))


@_rule("get_tuple_element")
def _element(site: _Site) -> None:
    (source, result), attrs = _one_to_one(site), site.form.attrs
    for index in attrs.integers("0") if "0" in attrs else (attrs.integer("index"),):
        if isinstance(source, TupleShape):
            require_alike(source.elements[index : index + 1], [result], "the element and its result")
    _on_codes(site)


def _signature(function: Form) -> tuple[list[Shape], list[Shape]] | None:
    match function.attrs.get("function_type"):
        case (list(inputs), list(outputs)) if isinstance(function.attrs["function_type"], tuple):
            return inputs, outputs
    return None


@_rule("func")
def _function(site: _Site) -> None:
    attrs = {}
    if site.returned and (signature := _signature(site.form)):
        require_alike(site.returned[0], signature[1], "what it returns and what its type says")
        attrs["function_type"] = tuple(list(map(as_stored, shapes)) for shapes in signature)
    site.itself([], [], **attrs)


@_rule(*_CALLS)
def _call(site: _Site) -> None:
    callee = site.functions.get(site.form.attrs.string(*_CALLS[site.form.name], default=""))
    if callee and (signature := _signature(callee.form)):
        require_alike(site.given, signature[0], "its operands and the function's arguments")
        require_alike(site.results, signature[1], "its results and the function's")
    _on_codes(site)


@_rule("while")
def _while(site: _Site) -> None:
    for shapes in (site.results, *site.taken, *site.returned[1:]):
        require_alike(site.given, shapes, "the loop's values, on every trip,")
    _on_codes(site)


@_rule("if", "case", "map")
def _regions_give_results(site: _Site) -> None:
    for taken, returned in zip(site.taken, site.returned):
        require_alike(site.given, taken, "its operands and its region's arguments")
        require_alike(returned, site.results, "its results and its regions'")
    _on_codes(site)


@_rule("sort")
def _sort(site: _Site) -> None:
    for taken in site.taken:
        require_alike([shape for shape in site.given for _ in "ab"], taken, "its inputs and its comparator's")
    _hand_on(site)


@_rule("reduce", "reduce_window", "scatter", "select_and_scatter")
@_rule("all_reduce", "reduce_scatter", "collective_reduce")
def _combine(site: _Site) -> None:
    """The combiner may have a quantisation of its own, which the operands are first brought to."""
    require(site.taken and site.taken[-1], "it must have a region that takes arguments")
    name, taken = site.form.name, site.taken[-1]
    wanted = taken[: len(taken) // 2]
    require_alike(taken + site.returned[-1], wanted * 3, "its region's arguments and results")
    require_alike(site.results, wanted * len(site.results), "its results and its region's")
    targets: list[Shape | None] = [*wanted * len(site.operands)]
    if name == "scatter":
        targets.insert(len(wanted), None)
    elif name == "select_and_scatter":
        require_alike(site.given[:1] * 2, site.taken[0], "its operand and what its selection takes")
        targets.insert(0, None)
    operands = [_promoted(site, *each) for each in zip(site.operands, site.given, targets)]
    site.give(site.itself(operands, site.results))


def _promoted(site: _Site, value: str, shape: Shape, scalar: Shape | None) -> str:
    if scalar is None or quantisation_of(shape) == quantisation_of(scalar):
        return value
    if not isinstance(shape, QuantisedShape) or not isinstance(scalar, QuantisedShape):
        raise ShapeError("its region must be quantised where its operands are, and only there")
    require(not scalar.dims, "its region must take scalars")
    return site.quantised(site.dequantised(value, shape), replace(scalar, dims=shape.dims))
