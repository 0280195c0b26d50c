"""Reads HLO text, from TensorFlow 1's to today's, in the short or the long form."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import Any

from hlow.errors import HlowError
from hlow.hlo import limits, ops
from hlow.hlo.ir import Computation, Devices, Metadata, Module
from hlow.hlo.layouts import JOINED
from hlow.hlo.shapes import ArrayShape, Shape, TupleShape
from hlow.hlo.symbolic import replace_in_attrs, replace_in_shape
from hlow.hlo.text import notation, size_table
from hlow.hlo.text.literals import read_literal
from hlow.hlo.text.notation import STRING_PATTERN, unquote
from hlow.hlo.text.syntax import FIELDS, Spelling, read_attrs, wrapped_opcode
from hlow.hlo.verifier import check_shape
from hlow.readers import dot_algorithms
from hlow.readers.assembly import ELEMENT_TYPES, Body, Instruction, ModuleAssembler
from hlow.readers.bounded import markers
from hlow.readers.hlo_scanner import NAME, HloScanner, Statement, after_brackets
from hlow.readers.normalise import Bounded
from hlow.readers.places import line_number

_SHAPE_TOKEN = re.compile(r"(\w++)\[([^\[\]]*+)\]\s*+(?:\{([^{}:]*+)([^{}]*+)\})?|[^\s,]")
_TILES = re.compile(r"(?<![A-Z])T((?:\([^()]*+\))++)")
_BUFFER = re.compile(r"\bb\((\w++\[[^\[\]]*+\](?:\{[^{}]*+\})?)\)")  # b(f32[4]) is a pinned f32[4]
_OPERAND = re.compile(
    r"[\s,]*+(?:((?:b\()?\w++\[[^\]]*+\](?:\{[^}]*+\})?\)?)\s*+)?"
    rf"(?:%?({NAME}(?:#\d{{1,9}})*+)\s*+(?:[,(]|\Z)|\()"
)
_NAME = re.compile(NAME)
_PAIR = re.compile(rf"\b(\w++)\s*+=\s*+({STRING_PATTERN}|\d{{1,18}})")
_TABLE_ROW = re.compile(r"(\d{1,18}) ([^\n]*)")
_DONOR = re.compile(r"\(\s*+(\d{1,18})\s*+,\s*+(\{[\d,\s]*+\})")
_LITERAL_PART = re.compile(r"[(){},]")

# Attributes that cannot change what one device computes.
_HINTS = {
    *("metadata", "frontend_attributes", "control-predecessors", "backend_config"),
    *("parameter_replication", "origin", "statistics", "operand_precision", "precision_config"),
    *("algorithm", "result_accuracy", "is_composite", "schedule", "inferred_dimension"),
    *("is_stable", "output_to_operand_aliasing", "convolution_kind", "constrain_layout"),
    *("async_execution_thread", "cross_program_prefetch_index", "is_cross_program_prefetch"),
}
_OLD_COMPARISONS = {
    "equal-to": "EQ",
    "not-equal-to": "NE",
    "less-than": "LT",
    "less-than-or-equal-to": "LE",
    "greater-than": "GT",
    "greater-than-or-equal-to": "GE",
}


def read_hlo_text(text: str, origin: str = "<text>") -> Module:
    return TextReader(HloScanner(text, origin)).read()


@lru_cache(maxsize=4096)
def read_shape(text: str) -> Shape:
    stack: list[list[Shape]] = [[]]
    for token in _SHAPE_TOKEN.finditer(_BUFFER.sub(r"\1", text)):
        if token[1]:
            stack[-1].append(_read_array(*token.groups()))
        elif token[0] == "(" and len(stack) <= limits.MAX_TUPLE_DEPTH:
            stack.append([])
        elif token[0] == ")" and len(stack) > 1:
            elements = stack.pop()
            stack[-1].append(TupleShape(tuple(elements)))
        elif token[0] == "(":
            raise HlowError(f"tuples nest more than {limits.MAX_TUPLE_DEPTH} deep")
        else:
            break
    else:
        if len(stack) == len(stack[0]) == 1:
            return stack[0][0]
    raise HlowError(f"cannot read the shape {text[:100]}")


@lru_cache(maxsize=4096)
def _read_array(name: str, sizes: str, order: str | None, rest_of_layout: str | None) -> ArrayShape:
    if name not in ELEMENT_TYPES:
        raise HlowError(f"the element type {name[:40]} is not supported")
    try:
        dims = notation.read_ints("{" + sizes.replace("<=", "").replace("?", "0") + "}")
        if "?" in sizes:
            is_open = (each.strip() == "?" for each in sizes.split(","))
            dims = tuple(markers.UNBOUNDED if next(is_open) else size for size in dims)
        layout = notation.read_ints("{" + order + "}") if order and order.strip() else None
        tiles = _read_tiles(rest_of_layout or "")
    except ValueError:
        raise HlowError(f"cannot read the shape {name}[{sizes[:100]}] or its layout") from None
    shape = ArrayShape(ELEMENT_TYPES[name], dims, layout, tiles)
    check_shape(shape)
    if layout is not None and sorted(layout) != list(range(len(dims))):
        raise HlowError(f"the layout {{{order}}} is not an order of the dimensions of {shape}")
    return shape


def _bounded(shape_text: str | None) -> Bounded | None:
    if not shape_text or not ("<=" in shape_text or "?" in shape_text):
        return None
    arrays = (token[2] for token in _SHAPE_TOKEN.finditer(shape_text) if token[1])
    return frozenset(
        (number, axis)
        for number, sizes in enumerate(arrays)
        for axis, size in enumerate(sizes.split(","))
        if "<=" in size
    )


def _read_tiles(rest_of_layout: str) -> tuple[tuple[int, ...], ...]:
    found = _TILES.search(rest_of_layout)
    return tuple(
        tuple(JOINED if side.strip() == "*" else int(side) for side in tile.split(","))
        for tile in (found[1][1:-1].split(")(") if found else ())
    )


def _split_operands(text: str) -> Iterator[tuple[str | None, str, str | None]]:
    """Each operand as (the shape before it, its name or opcode, what is in the parentheses after that)."""
    text, position = text.strip(), 0
    tuple_shape = None
    while position < len(text):
        operand = _OPERAND.match(text, position)
        if operand is None:
            raise HlowError(f"expected an operand's name at {text[position:].strip()[:40]!r}")
        shape, name, position = operand[1] or tuple_shape, operand[2], operand.end()
        if text[position - 1] != "(":
            tuple_shape = None
            yield shape, name, None
            continue
        start, position = position, after_brackets(text, position - 1) or len(text)
        if name is None:
            tuple_shape = text[start - 1 : position]
        else:
            tuple_shape = None
            yield shape, name, text[start : position - 1]


def _read_value(text: str, shape: Shape) -> Any:
    """An array, None where it was left out, or a tuple of values."""
    text = text.strip()
    # TensorFlow 1 repeats the shape inside the parentheses.
    if text.startswith(str(shape)):
        text = text.removeprefix(str(shape)).strip()
    if isinstance(shape, ArrayShape):
        return read_literal(text, shape)
    if text == "{...}":
        return tuple(_read_value(text, element) for element in shape.elements)
    parts, depth, start = [], 0, 1
    for mark in _LITERAL_PART.finditer(text):
        depth += (mark[0] in "({") - (mark[0] in ")}")
        if (depth, mark[0]) in ((1, ","), (0, ")")):
            parts.append(text[start : mark.start()])
            start = mark.end()
    parts = [part for part in parts if part.strip()]
    if len(parts) != len(shape.elements):
        raise HlowError(f"a constant of {shape} needs {len(shape.elements)} values, not {len(parts)}")
    return tuple(map(_read_value, parts, shape.elements))


def _modernise(opcode: str, written: dict[str, str]) -> str:
    """Rewrite other spellings to those of the syntax table. Returns the opcode."""
    if opcode in _OLD_COMPARISONS:
        written["direction"] = _OLD_COMPARISONS[opcode]
        return "compare"
    if opcode == "compare" and "order" in written:
        order = written.pop("order")
        written["type"] = {"TOTAL": "TOTALORDER", "PARTIAL": "FLOAT"}.get(order, order)
    elif opcode == "conditional" and "true_computation" in written and "false_computation" in written:
        branches = written.pop("true_computation"), written.pop("false_computation")
        written["branch_computations"] = notation.CALLEES.show(branches)
    elif opcode == "custom-call":
        if "opaque" in written:
            written["backend_config"] = written.pop("opaque")
        if "to_apply" in written:
            written["called_computations"] = notation.CALLEES.show([written.pop("to_apply")])
    elif opcode in ("map", "reshape"):
        written.pop("dimensions", None)
    return opcode


class TextReader(ModuleAssembler):
    def __init__(self, scanner: HloScanner) -> None:
        super().__init__()
        self.scanner = scanner
        self.numbers = itertools.count()
        self.metadata: dict[str, Metadata] = {}
        self.attrs: dict[tuple[Any, ...], dict[str, Any]] = {}
        self.tables = {name: dict(_TABLE_ROW.findall(rows)) for name, rows in scanner.tables.items()}

    @cached_property
    def sizes(self) -> dict[int, int]:
        try:
            return size_table.read_table(self.scanner.header)
        except ValueError as error:
            raise HlowError(f"cannot read the module's attributes: {error}") from None

    def read(self) -> Module:
        scanner = self.scanner
        header = scanner.header
        try:
            aliases = notation.ALIASES.read(header.get("input_output_alias", "{}"))
            stated = _DONOR.findall(header.get("buffer_donor", ""))
            donors = [(int(number), notation.read_ints(path)) for number, path in stated]
            self.devices = Devices(int(header.get("replica_count", 1)), int(header.get("num_partitions", 1)))
        except ValueError as error:
            raise scanner.error(0, f"cannot read the module's attributes: {error}") from None
        entry = scanner.entry or list(scanner.blocks)[-1]
        module = self.module(scanner.name, entry, aliases, donors)
        if scanner.entry is None and "entry_computation_layout" in header:
            self._check_entry(self._computations[entry], header["entry_computation_layout"])
        return module

    def _check_entry(self, entry: Computation, signature: str) -> None:
        """A dump that is cut between two computations must not pass for a module."""
        found = TupleShape((TupleShape(tuple(node.shape for node in entry.parameters)), entry.root.shape))
        try:
            matches = read_shape(f"({signature[1:-1].replace('->', ',')})") == found
        except HlowError:
            matches = False
        if not matches:
            raise self.scanner.error(len(self.scanner.text), "expected the ENTRY computation")

    def error(self, place: Any, problem: str) -> HlowError:
        return self.scanner.error(place or 0, problem)

    def describe(self, place: Any) -> str:
        return f"line {line_number(self.scanner.text, place)}"

    def body(self, key: Any) -> Body | None:
        if key not in self.scanner.blocks:
            return None
        statements = self.scanner.blocks[key]
        roots = [statement for statement in statements if statement.is_root]
        if len(roots) > 1:
            raise self.error(roots[1].position, f"{key} has two ROOT instructions")
        instructions = _with_tuple_elements(self._instructions_of(statements))
        return Body(key.partition(":")[0], instructions, (roots or statements)[-1].name)

    def instruction(self, statement: Statement) -> Instruction:
        """A single one, without its operands and callees."""
        return self._instructions_of([statement])[-1]

    def _instructions_of(self, statements: list[Statement]) -> list[Instruction]:
        """Each statement's own comes after those that are nested in its operands."""
        instructions: list[Instruction] = []
        for statement in statements:
            try:
                self._add(statement, instructions)
            except HlowError as error:
                raise self.error(statement.position, str(error)) from None
        return instructions

    def _add(self, statement: Statement, instructions: list[Instruction], depth: int = 0) -> None:
        position, _, name, shape_text, opcode, inside, attributes = statement
        written = dict(attributes)
        shape = read_shape(shape_text) if shape_text else None
        metadata = self._metadata(written.pop("metadata")) if "metadata" in written else None
        sharding = written.pop("sharding", "")
        operands: list[str] = []
        shapes: list[Shape | None] = []
        attrs: dict[str, Any]
        if opcode == "parameter":
            if not (inside.strip().isdecimal() and len(inside) < 20):
                raise HlowError("expected the parameter's number")
            attrs = {"number": int(inside)}
        elif opcode == "constant":
            if shape is None:
                raise HlowError("constant needs a shape before it")
            attrs = {"value": _read_value(inside, shape)}
        else:
            for stated, operand, nested in _split_operands(inside):
                if nested is not None:
                    if depth >= limits.MAX_CALL_DEPTH:
                        raise HlowError(f"operands nest more than {limits.MAX_CALL_DEPTH} deep")
                    label = f"{operand}:{next(self.numbers)}"
                    inner = Statement(position, False, label, stated, operand, nested, {})
                    self._add(inner, instructions, depth + 1)
                    operand = label
                operands.append(operand)
                shapes.append(read_shape(stated) if stated else None)
            opcode = _modernise(opcode, written)
            key = (opcode, *written.items())
            if key not in self.attrs:
                self.attrs[key] = _read_attributes(wrapped_opcode(opcode), written)
            attrs = self.attrs[key]
        if "$" in f"{shape_text}{inside}{written}":
            shape = shape and replace_in_shape(shape, self._size)
            shapes = [each and replace_in_shape(each, self._size) for each in shapes]
            attrs = replace_in_attrs(attrs, self._size)
        after = _NAME.findall(written["control-predecessors"]) if "control-predecessors" in written else ()
        bounded = _bounded(shape_text)
        instructions.append(
            Instruction(
                position,
                name,
                name,
                opcode,
                shape,
                operands,
                attrs,
                metadata,
                after,
                shapes,
                sharding,
                bounded,
            )
        )

    def _size(self, placeholder: int) -> int:
        if placeholder not in self.sizes:
            raise HlowError(f"the module's first line lists no size {placeholder}")
        return self.sizes[placeholder]

    def _metadata(self, text: str) -> Metadata:
        if text not in self.metadata:
            pairs = dict(_PAIR.findall(text))
            if "stack_frame_id" in pairs:
                frame = self._row("StackFrames", pairs["stack_frame_id"])
                location = self._row("FileLocations", frame.get("file_location_id"))
                file = self.tables.get("FileNames", {}).get(location.get("file_name_id"), "")
                pairs = {"source_file": file.strip(), "source_line": location.get("line", "0"), **pairs}
            op_name, op_type, file = (_string(pairs, key) for key in ("op_name", "op_type", "source_file"))
            line = pairs.get("source_line", "")
            self.metadata[text] = Metadata(op_name, op_type, file, int(line) if line.isdecimal() else 0)
        return self.metadata[text]

    def _row(self, table: str, number: str | None) -> dict[str, str]:
        return dict(_PAIR.findall(self.tables.get(table, {}).get(number, "")))


def _with_tuple_elements(instructions: list[Instruction]) -> list[Instruction]:
    """Spell out each operand such as `%loop#1` as a get-tuple-element before its first user."""
    spelt: list[Instruction] = []
    seen: set[str] = set()
    for user in instructions:
        for operand in user.operands:
            if "#" not in operand:
                continue
            source, *path = operand.split("#", limits.MAX_TUPLE_DEPTH + 1)[: limits.MAX_TUPLE_DEPTH + 1]
            for index in path:
                key = f"{source}#{index}"
                if key not in seen:
                    seen.add(key)
                    attrs = {"index": int(index)}
                    spelt.append(
                        Instruction(user.place, key, "", "get-tuple-element", None, [source], attrs, None)
                    )
                source = key
        spelt.append(user)
    return spelt


def _string(pairs: dict[str, str], key: str) -> str:
    """Metadata cannot change a result, so what is malformed in it is left out."""
    try:
        return unquote(pairs.get(key, '""'))
    except ValueError:
        return ""


def _read_attributes(opcode: str, written: dict[str, str]) -> dict[str, Any]:
    def value_of(field: Spelling) -> Any:
        if (text := written.get(field.key)) is None:
            return field.absent
        try:
            return field.notation.read(text)
        except ValueError as error:
            raise HlowError(f"cannot read {field.key}={text[:100]}: {str(error)[:200]}") from None

    attrs = read_attrs(opcode, value_of) | dot_algorithms.hlo_attrs(opcode, written.get("algorithm"))
    known = {field.key for field in FIELDS.get(opcode, ())}
    rest = {key: text for key, text in written.items() if key not in known and key not in _HINTS}
    op = ops.BY_NAME.get(opcode)
    if op is None or ops.OPAQUE in op.traits:
        attrs["attributes"] = tuple((key, " ".join(text.split("\n"))) for key, text in rest.items())
    elif op is ops.CUSTOM_CALL:
        attrs["operand_layouts"] = _read_layouts(rest.get("operand_layout_constraints"))
        attrs |= markers.window_attrs(attrs["target"], value_of, rest.get("padding_type") == "PADDING_SAME")
    elif rest:
        raise HlowError(f"{opcode} has no attribute {next(iter(rest))[:60]}")
    return attrs


def _read_layouts(text: str | None) -> tuple[tuple[int, ...], ...] | None:
    if text is None:
        return None
    shapes = read_shape(f"({text[1:-1]})")
    assert isinstance(shapes, TupleShape)
    return tuple(shape.minor_to_major if isinstance(shape, ArrayShape) else () for shape in shapes.elements)
