"""Functions and their calls. With open sizes, a function is translated for each set that it gets."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from itertools import count

from hlow.hlo import build, ops
from hlow.hlo.inference.arrays import ShapeError, require
from hlow.hlo.ir import Computation, Node
from hlow.hlo.sizes import Size
from hlow.readers.stablehlo.attributes import Symbol
from hlow.readers.stablehlo.open_sizes import ReadAgain, is_open
from hlow.readers.stablehlo.translate import ModuleScope, OpSite, Scope

_MAX_TRANSLATIONS = 1 << 16  # Calls that each pass other numbers on would double them at every level.
_JAX_EXPORTED = "_wrapped_jax_export_main"  # Its first arguments are the values of JAX's variables.


def declared_parameters(context: ModuleScope, name: str) -> list[Node]:
    """Each has the user's name for it where that is its own, and otherwise the text's."""
    form = context.definitions[name].form
    arguments = form.regions[0].arguments
    records, names = form.attrs.records("arg_attrs"), []
    for number, argument in enumerate(arguments):
        metadata = context.locations.metadata(argument.location) if argument.location else None
        located = metadata.op_name if metadata else ""
        record = records[number] if number < len(records) else None
        names.append(record.string("jax.arg_info", default=located) if record else located)
    counts = Counter(names)
    return [
        build.parameter(number, a.shape, own if own and counts[own] == 1 else a.name[1:])
        for number, (own, a) in enumerate(zip(names, arguments))
    ]


def entry_parameters(context: ModuleScope, name: str) -> list[Node]:
    """JAX leaves the names of a symbolic function's arguments on the one that its entry wraps."""
    parameters = declared_parameters(context, name)
    if _JAX_EXPORTED in context.definitions:
        wrapped = declared_parameters(context, _JAX_EXPORTED)[-len(parameters) :]
        are_named = not any(re.fullmatch(r"arg\d+", x.name) for x in wrapped)
        if are_named and [x.shape for x in wrapped] == [x.shape for x in parameters]:
            return wrapped
    return parameters


def translate_function(context: ModuleScope, name: str, arguments: Sequence[Node]) -> Computation:
    """The arguments are parameters, or constants."""
    function, block = context.definitions[name], Scope(context, {})
    try:
        results: Sequence[Node] = block.run(function.form.regions[0], arguments)
        signature = function.form.attrs.get("function_type")
        if isinstance(signature, tuple) and isinstance(signature[1], list):
            misfit = "it returns {given}, but its type says {declared}"
            results = context.as_declared(results, signature[1], misfit)
    except ShapeError as problem:
        raise context.error(f"function @{name}: {problem}", function.position) from None
    parameters = [node for node in arguments if node.op is ops.PARAMETER]
    return Computation(name, parameters, build.one_or_tuple(results), block.effects)


def _reference(name: object) -> str:
    """Only references that are written as such have been searched for recursion."""
    if not isinstance(name, Symbol):
        raise ShapeError("it must name a function, as in @f")
    return name


def function_named(site: OpSite, name: object) -> Computation:
    """With the types that it declares."""
    context, name = site.context, _reference(name)
    if name not in context.functions:
        parameters = declared_parameters(context, name)
        require(not any(is_open(x.shape) for x in parameters), f"nothing gives the sizes that @{name} takes")
        context.functions[name] = translate_function(context, name, parameters)
    return context.functions[name]


def call(site: OpSite, *keys: str) -> Node:
    """Of the function that the attribute with one of these keys names."""
    context, values = site.context, site.context.values
    name = _reference(next((site.attrs[key] for key in keys if key in site.attrs), None))
    if not context.sizing:
        return site.node(ops.CALL, *site.operands, to_apply=context.functions[name])
    if name.startswith(_JAX_EXPORTED):
        if not context.sizing.parameters.are_named:
            context.sizing.parameters.name(_jax_variables(site, name))
        if context.sizing.parameters.have_changed:  # JAX states all that it knows before this call.
            raise ReadAgain
    # Plain sizes are spelt out again inside, so that a reducer or a comparator need not capture them.
    plain = [values.plainest(x) for x in site.operands]
    passed = [x for x, simple in zip(site.operands, plain) if simple is x]
    key = name, tuple([(x.shape, values.known(x), values.certain(x)) for x in site.operands])
    if key not in context.functions:
        require(
            len(context.functions) < _MAX_TRANSLATIONS, "functions are called with too many different sizes"
        )
        arguments, numbers = [], count()
        for x, simple in zip(site.operands, plain):
            arguments.append(build.parameter(next(numbers), x.shape) if simple is x else simple)
            values.share(arguments[-1], x)
        context.functions[key] = translate_function(context, name, arguments)
    return site.node(ops.CALL, *passed, to_apply=context.functions[key])


def _jax_variables(site: OpSite, name: str) -> dict[str, int]:
    found: dict[str, int] = {}
    for x, record in zip(site.operands, site.context.definitions[name].form.attrs.records("arg_attrs")):
        variable = record.string("jax.global_constant", default="")
        match site.context.values.known(x):
            case (Size() as value,) if variable:
                found[variable] = value
    return found
