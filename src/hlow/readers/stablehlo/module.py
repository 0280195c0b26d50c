"""From parsed functions to a module: the entry, the order of callees, parameter names and aliases."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from hlow.errors import HlowError
from hlow.hlo import build
from hlow.hlo.collectives import MAX_DEVICES
from hlow.hlo.inference.arrays import ShapeError, require
from hlow.hlo.ir import Alias, Computation, Devices, Module
from hlow.hlo.limits import MAX_CALL_DEPTH
from hlow.hlo.shapes import leaves
from hlow.hlo.verifier import check_module
from hlow.readers.stablehlo.agreement import Sizing
from hlow.readers.stablehlo.attributes import Attributes, Symbol
from hlow.readers.stablehlo.collective_ops import devices_named_in
from hlow.readers.stablehlo.functions import declared_parameters, entry_parameters, translate_function
from hlow.readers.stablehlo.open_sizes import ParameterSizes, ReadAgain, SizedByData, bound_of
from hlow.readers.stablehlo.quantised.legalise import legalise
from hlow.readers.stablehlo.shape_values import ShapeValues
from hlow.readers.stablehlo.syntax import Parser
from hlow.readers.stablehlo.translate import HANDLERS, ModuleScope
from hlow.readers.stablehlo.tree import Operation, Region


def read_stablehlo(text: str, origin: str = "<text>") -> Module:
    """Read a module. `origin` names the text in error messages."""
    parser = Parser(text, origin, HANDLERS)
    operations = parser.file()
    attrs = Attributes()
    while len(operations) == 1 and operations[0].form.name == "module" and operations[0].form.regions:
        attrs, operations = operations[0].form.attrs, operations[0].form.regions[0].operations
    functions = _functions(parser, operations)
    public = [name for name, f in functions.items() if f.form.attrs.get("sym_visibility") != "private"]
    entry = "main" if "main" in functions else (public or list(functions))[0]
    context = ModuleScope(parser)
    if parser.has_quantised_types:
        functions = legalise(functions, context.blame)
    context.definitions = functions
    meshes = (operation.form.attrs for operation in operations if operation.form.name == "sdy.mesh")
    context.meshes = {str(mesh.get("sym_name")): str(mesh.get("mesh")) for mesh in meshes}
    try:
        keys = [f"mhlo.num_{kind}" for kind in Devices._fields]
        if any(key in attrs for key in keys):
            context.devices = Devices(*(attrs.integer(key, default=1) for key in keys))
        else:
            context.devices = devices_named_in(context, operations)
        is_possible = 0 < min(context.devices) <= context.devices.count <= MAX_DEVICES
        require(is_possible, "its number of devices is impossible")
        order = _callees_first(parser, functions, entry)
        try:
            main = (
                _entry_with_sizes(context, entry, False)
                if parser.has_open_sizes
                else _static_entry(context, order)
            )
        except SizedByData:
            main = _entry_with_sizes(context, entry, at_bounds=True)
        module = replace(_with_aliases(attrs, functions[entry].form.attrs, main), devices=context.devices)
    except ShapeError as problem:
        raise parser.error(f"function @{entry}: {problem}", functions[entry].position) from None
    except RecursionError:
        raise parser.error("its calls and regions nest too deeply", functions[entry].position) from None
    try:
        if context.sizing and context.sizing.at_bounds:
            from hlow.readers.bounded.inference import with_sizes

            module = with_sizes(module, _bounded_dimensions(functions[entry].form.regions[0]))
        check_module(module)
    except HlowError as problem:
        raise parser.error(str(problem), functions[entry].position) from None
    return module


def _functions(parser: Parser, operations: list[Operation]) -> dict[str, Operation]:
    functions: dict[str, Operation] = {}
    for operation in operations:
        form = operation.form
        name = form.attrs.get("sym_name")
        if form.name == "sdy.mesh":
            continue
        if form.name != "func" or not isinstance(name, str) or len(form.regions) != 1:
            raise parser.error("expected a function with a name and a body", operation.position)
        if name in functions:
            raise parser.error(f"function @{name} is defined twice", operation.position)
        functions[name] = operation
    if not functions:
        raise parser.error("expected a function", 0)
    return functions


def _references(region: Region) -> Iterator[tuple[str, int]]:
    """The functions that a region names, and where."""
    for operation in region.operations:
        form = operation.form
        if form.name in ("call", "composite", "custom_call"):
            values = [form.attrs.get("callee", form.attrs.get("0"))] if form.name == "call" else []
            values.append(form.attrs.get("decomposition"))
            if isinstance(form.attrs.get("called_computations"), list):
                values += form.attrs["called_computations"]
            yield from ((value, operation.position) for value in values if isinstance(value, Symbol))
        for inner in form.regions:
            yield from _references(inner)


def _callees_first(parser: Parser, functions: dict[str, Operation], entry: str) -> list[str]:
    heights: dict[str, int] = {}
    _visit_callees(parser, functions, entry, heights, {})
    return list(heights)


def _visit_callees(
    parser: Parser,
    functions: dict[str, Operation],
    name: str,
    heights: dict[str, int],
    active: dict[str, int],
) -> None:
    """`heights` gets the longest chain of calls from each finished function.

    A closure that named itself would be a cycle, and keep the whole text until the collector ran.
    """
    active[name] = 1
    for callee, position in _references(functions[name].form.regions[0]):
        if callee not in functions:
            raise parser.error(f"function @{callee} is not defined", position)
        if callee in active:
            raise parser.error(f"function @{callee} is recursive, which is not supported", position)
        if len(active) + heights.get(callee, 1) > MAX_CALL_DEPTH:
            raise parser.error(f"calls nest more than {MAX_CALL_DEPTH} levels deep", position)
        if callee not in heights:
            _visit_callees(parser, functions, callee, heights, active)
        active[name] = max(active[name], heights[callee] + 1)
    heights[name] = active.pop(name)


def _static_entry(context: ModuleScope, order: list[str]) -> Computation:
    for name in order:
        context.functions[name] = translate_function(context, name, declared_parameters(context, name))
    return context.functions[order[-1]]


def _entry_with_sizes(context: ModuleScope, name: str, at_bounds: bool) -> Computation:
    declared = entry_parameters(context, name)
    known = ParameterSizes([x.shape for x in declared], [x.name for x in declared], at_bounds)
    context.sizing = Sizing(known, at_bounds)
    while True:  # Each new reading has fewer symbols, or narrower ones.
        context.functions, context.examples, context.values = {}, {}, ShapeValues()
        shapes = known.start_reading()
        parameters = [build.parameter(n, shape, declared[n].name) for n, shape in enumerate(shapes)]
        try:
            entry = translate_function(context, name, parameters)
        except (HlowError, SizedByData, ReadAgain):
            if not known.have_changed:  # Otherwise the old shapes may be to blame.
                raise
        if not known.have_changed:
            return Computation(name, parameters, entry.root, [*known.checks(), *entry.effects])


def _bounded_dimensions(body: Region) -> set[tuple[int, int, int]]:
    return {
        (number, index, axis)
        for number, argument in enumerate(body.arguments)
        for index, leaf in enumerate(leaves(argument.shape))
        for axis, size in enumerate(leaf.dims)
        if bound_of(size) is not None
    }


def _with_aliases(module_attrs: Attributes, attrs: Attributes, entry: Computation) -> Module:
    aliases, donors = [], []
    for number, record in enumerate(attrs.records("arg_attrs")[: len(entry.parameters)]):
        if "tf.aliasing_output" in record:
            aliases.append(Alias((record.integer("tf.aliasing_output"),), number))
        elif record.flag("jax.buffer_donor"):
            donors.append(number)
    for record in module_attrs.records("mhlo.input_output_alias"):
        source = record.record("alias")
        number, path = source.integer("parameter_number"), source.integers("parameter_index", default=())
        aliases.append(Alias(record.integers("output_index"), number, path))
    if not entry.root.is_tuple:
        aliases = [a._replace(output_path=()) if a.output_path == (0,) else a for a in aliases]
    name = module_attrs.string("sym_name", default=entry.name)
    return Module(name, entry, tuple(dict.fromkeys(aliases)), tuple(donors))
