"""HLO text that XLA reads back. Printing what was parsed from it gives the same text."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from hlow.hlo import dtypes, ops
from hlow.hlo.ir import Computation, Metadata, Module, Node
from hlow.hlo.layouts import JOINED
from hlow.hlo.shapes import ArrayShape, Shape, TupleShape, leaf_paths
from hlow.hlo.symbolic import is_symbolic, replace_sizes
from hlow.hlo.text import notation, size_table
from hlow.hlo.text.literals import show_literal
from hlow.hlo.text.notation import quote, show_ints
from hlow.hlo.text.syntax import field_values, xla_opcode

_NOT_IN_NAMES = re.compile(r"[^A-Za-z0-9_.-]")
_RESERVED = re.compile(
    r"pred|token|opaque|[su](1|2|4|8|16|32|64)|b?f16|f32|f64|f\de\dm\d[a-z0-9]*|c64|c128"
    r"|true|false|inf|nan|HloModule|ENTRY|ROOT|maximal|replicated|manual|unknown|unreduced"
)
_ALWAYS_PRINTED = ("dimensions", "transpose_a")


class Names:
    """Hands out names that XLA accepts, each once, and as near to the hint as it can."""

    def __init__(self) -> None:
        self._last_suffix: dict[str, int] = {}

    def unique(self, hint: str) -> str:
        name = stem = _NOT_IN_NAMES.sub("_", hint)
        if not (stem[:1].isalpha() or stem[:1] == "_") or stem.startswith("__") or _RESERVED.fullmatch(stem):
            name = stem = f"_{stem.lstrip('_')}"
        while name in self._last_suffix:
            self._last_suffix[stem] += 1
            name = f"{stem}.{self._last_suffix[stem]}"
        self._last_suffix[name] = 0
        return name


def printed_names(module: Module) -> dict[Node, str]:
    """What each instruction is called in the module's text, and in its proto."""
    names = Names()
    return {node: names.unique(node.name or node.op.name) for node in module.nodes}


def print_module(module: Module) -> str:
    header = [f"HloModule {Names().unique(module.name)}"]
    if module.varying or is_symbolic(module):
        table: dict[int, str] = {}
        module = replace_sizes(module, lambda size: table.setdefault(size, f"${len(table)}"))
        header += size_table.show_table(list(table))
    if module.aliases:
        header.append(f"input_output_alias={notation.show_aliases(module.aliases, ', may-alias')}")
    if donors := donated(module):
        header.append("buffer_donor={" + ", ".join(f"({n}, {show_ints(p)})" for n, p in donors) + "}")
    counts = zip(("replica_count", "num_partitions"), module.devices)
    lines = [", ".join(header + [f"{key}={count}" for key, count in counts if count > 1])]
    computation_names, node_names = Names(), Names()
    callees = {each: f"%{computation_names.unique(each.name)}" for each in module.computations}
    for computation, name in callees.items():
        lines += ["", f"ENTRY {name} {{" if computation is module.entry else f"{name} {{"]
        lines += _print_body(computation, callees, node_names)
        lines.append("}")
    return "\n".join(lines) + "\n"


def donated(module: Module) -> list[tuple[int, tuple[int, ...]]]:
    """XLA donates array by array, and an aliased one may not be named again."""
    aliased = {(alias.parameter, alias.parameter_path) for alias in module.aliases}
    arrays = [(n, path) for n in module.donors for path in leaf_paths(module.entry.parameters[n].shape)]
    return [array for array in arrays if array not in aliased]


def show_shape(shape: Shape) -> str:
    """A shape with its layout, where that is known."""
    if isinstance(shape, TupleShape):
        return f"({', '.join(map(show_shape, shape.elements))})"
    if shape.tiles:
        sides = (",".join("*" if side == JOINED else str(side) for side in tile) for tile in shape.tiles)
        return f"{shape}{show_ints(shape.minor_to_major)[:-1]}:T({')('.join(sides)})}}"
    if shape.layout and len(shape.layout) == len(shape.dims):
        return f"{shape}{show_ints(shape.layout)}"
    return str(shape)


def constrained_operands(node: Node) -> list[Shape]:
    """The operand shapes of a custom call, with the layouts that it asks for."""
    return [
        ArrayShape(operand.dtype, operand.dims, layout) if not operand.is_tuple else operand.shape
        for operand, layout in zip(node.operands, node.attrs["operand_layouts"] or ())
    ]


def _print_body(computation: Computation, callees: Mapping[Computation, str], unique: Names) -> Iterator[str]:
    names: dict[Node, str] = {}
    # XLA orders effects only by their dependencies.
    earlier_effect = dict(zip(computation.effects[1:], computation.effects))
    for node in computation.nodes:
        name = names[node] = f"%{unique.unique(node.name or node.op.name)}"
        if node.op is ops.PARAMETER:
            call = f"parameter({node.attrs['number']})"
        elif node.op is ops.CONSTANT and node.dtype is dtypes.TOKEN:
            call = "after-all()"
        elif node.op is ops.CONSTANT:
            value = None if node.attrs["value"] is None else node.value
            call = f"constant({show_literal(value, node.array)})"
        else:
            call = f"{xla_opcode(node)}({', '.join([names[operand] for operand in node.operands])})"
        parts = [f"{name} = {show_shape(node.shape)} {call}"]
        parts += [f"{key}={text}" for key, text in _attributes(node, callees)]
        if node in earlier_effect:
            parts.append(f"control-predecessors={{{names[earlier_effect[node]]}}}")
        if node.metadata and any(node.metadata):
            parts.append(f"metadata={{{_show_metadata(node.metadata)}}}")
        yield ("  ROOT " if node is computation.root else "  ") + ", ".join(parts)


def _attributes(node: Node, callees: Mapping[Computation, str]) -> Iterator[tuple[str, str]]:
    if node.op is ops.CONDITIONAL and node.operands[0].dtype is dtypes.PRED:
        yield from zip(("true_computation", "false_computation"), map(callees.__getitem__, node.called))
        return
    if node.op is ops.MAP:
        yield "dimensions", show_ints(range(node.rank))
    yield from node.attrs.get("attributes", ())
    for field, value in field_values(node):
        shown: Any = value
        if value == field.absent and (field.key not in _ALWAYS_PRINTED or node.op is ops.ALL_TO_ALL):
            continue
        if field.notation is notation.CALLEE:
            shown = callees[value]
        elif field.notation is notation.CALLEES:
            shown = [callees[callee] for callee in value]
        yield field.key, field.notation.show(shown)
    if node.op is ops.PACK:
        yield "frontend_attributes", '{hlow_op="pack"}'
    if node.attrs.get("operand_layouts") is not None:
        yield "operand_layout_constraints", "{" + ", ".join(map(show_shape, constrained_operands(node))) + "}"


def _show_metadata(metadata: Metadata) -> str:
    pairs = zip(metadata._fields, metadata)
    return " ".join(
        f"{key}={quote(value) if isinstance(value, str) else value}" for key, value in pairs if value
    )
