"""From parsed functions to a module: the entry, the order of callees, parameter names and aliases."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from hlow.errors import HlowError
from hlow.hlo import build
from hlow.hlo.collectives import MAX_DEVICES
from hlow.hlo.inference.arrays import ShapeError, require
from hlow.hlo.ir import Alias, Computation, Devices, Module
from hlow.hlo.limits import MAX_CALL_DEPTH
from hlow.hlo.verifier import check_module
from hlow.readers.stablehlo.attributes import Attributes, Symbol
from hlow.readers.stablehlo.collective_ops import devices_named_in
from hlow.readers.stablehlo.syntax import Parser
from hlow.readers.stablehlo.translate import HANDLERS, ModuleScope, Scope, listed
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
    meshes = (operation.form.attrs for operation in operations if operation.form.name == "sdy.mesh")
    context.meshes = {str(mesh.get("sym_name")): str(mesh.get("mesh")) for mesh in meshes}
    name = entry
    try:
        keys = [f"mhlo.num_{kind}" for kind in Devices._fields]
        if any(key in attrs for key in keys):
            context.devices = Devices(*(attrs.integer(key, default=1) for key in keys))
        else:
            context.devices = devices_named_in(context, operations)
        is_possible = 0 < min(context.devices) <= context.devices.count <= MAX_DEVICES
        require(is_possible, "its number of devices is impossible")
        for name in _callees_first(parser, functions, entry):
            context.functions[name] = _translate_function(context, name, functions[name])
        module = _with_aliases(attrs, functions[entry].form.attrs, context.functions[entry])
        module = replace(module, devices=context.devices)
    except ShapeError as problem:
        raise parser.error(f"function @{name}: {problem}", functions[name].position) from None
    try:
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
    heights: dict[str, int] = {}  # of finished functions: the longest chain of calls from each
    active: dict[str, int] = {}

    def visit(name: str) -> None:
        active[name] = 1
        for callee, position in _references(functions[name].form.regions[0]):
            if callee not in functions:
                raise parser.error(f"function @{callee} is not defined", position)
            if callee in active:
                raise parser.error(f"function @{callee} is recursive, which is not supported", position)
            if len(active) + heights.get(callee, 1) > MAX_CALL_DEPTH:
                raise parser.error(f"calls nest more than {MAX_CALL_DEPTH} levels deep", position)
            if callee not in heights:
                visit(callee)
            active[name] = max(active[name], heights[callee] + 1)
        heights[name] = active.pop(name)

    visit(entry)
    return list(heights)


def _translate_function(context: ModuleScope, name: str, function: Operation) -> Computation:
    attrs, (body,) = function.form.attrs, function.form.regions
    names = _parameter_names(context, attrs, body)
    parameters = [build.parameter(number, a.shape, names[number]) for number, a in enumerate(body.arguments)]
    block = Scope(context, {})
    results = block.run(body, parameters)
    signature, shapes = attrs.get("function_type"), [result.shape for result in results]
    if isinstance(signature, tuple) and isinstance(signature[1], list) and shapes != signature[1]:
        raise ShapeError(f"it returns {listed(shapes)}, but its type says {listed(signature[1])}")
    return Computation(name, parameters, build.one_or_tuple(results), block.effects)


def _parameter_names(context: ModuleScope, attrs: Attributes, body: Region) -> list[str]:
    """The user's name for each argument where it has one of its own, and otherwise the text's."""
    records = dict(enumerate(attrs.records("arg_attrs")))
    names = []
    for number, argument in enumerate(body.arguments):
        metadata = context.locations.metadata(argument.location)
        located = metadata.op_name if metadata else ""
        names.append(records.get(number, Attributes()).string("jax.arg_info", default=located))
    counts = Counter(names)
    return [name if name and counts[name] == 1 else a.name[1:] for name, a in zip(names, body.arguments)]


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
