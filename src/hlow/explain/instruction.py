"""Every part of one instruction in plain words. It works on text, so it needs no module, nor a valid one."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator
from typing import NamedTuple

from hlow.errors import HlowError
from hlow.explain.attribute_reference import attribute_meaning
from hlow.explain.numpy_form import PastedOp, numpy_form
from hlow.explain.op_reference import ENTRIES, OpEntry
from hlow.explain.words import count, size
from hlow.hlo import ops
from hlow.hlo.dtypes import DType
from hlow.hlo.ir import Metadata
from hlow.hlo.shapes import ArrayShape, Shape
from hlow.hlo.sizes import Size
from hlow.hlo.text.notation import show_ints
from hlow.readers.hlo_scanner import HloScanner, Statement
from hlow.readers.hlo_text import TextReader, read_shape

_OP_NAMES = {
    "XLA_Args": "TensorFlow's mark for an argument of the compiled function",
    "XLA_Retvals": "TensorFlow's mark for a result of the compiled function",
}


class Explanation(NamedTuple):
    text: str
    parts: list[tuple[str, str]]  # a piece of the text, and what it means
    numpy: str | None


def entry_for(opcode: str) -> OpEntry:
    """Also knows the two halves of an asynchronous op."""
    if opcode in ENTRIES:
        return ENTRIES[opcode]
    stem, _, half = opcode.rpartition("-")
    if stem in ENTRIES and half in ("start", "done"):
        verb = "Starts" if half == "start" else "Waits for"
        summary = f"{verb} an asynchronous {stem}, which other work may overlap. {ENTRIES[stem].summary}"
        return OpEntry(ENTRIES[stem].group, summary)
    raise HlowError(f"there is no op named {opcode[:60]!r}{suggestion(opcode, list(ENTRIES))}")


def suggestion(name: str, known: list[str]) -> str:
    near = [x for x in known if name and x.startswith(name)][:3] or difflib.get_close_matches(name, known)
    return f"; did you mean {' or '.join(near)}?" if near else ""


def _elements(dtype: DType) -> str:
    kinds = {"signed": "signed integer", "unsigned": "unsigned integer", "complex": "complex number"}
    if dtype.kind == "pred":
        return "boolean"
    if dtype.name == "bf16":
        return "bfloat16 float"
    return f"{dtype.bits}-bit {kinds.get(dtype.kind, dtype.kind)}"


def shape_in_words(shape: Shape) -> str:
    if not isinstance(shape, ArrayShape):
        return f"a tuple of {count(len(shape.elements), 'value')}"
    if shape.dtype.name == "token":
        return "a token, which holds no data and only puts side effects in order"
    if not shape.dims:
        return f"one {_elements(shape.dtype)}: the empty brackets mean a scalar"
    nbytes = "its size varies" if isinstance(shape.nbytes, Size) else size(shape.nbytes)
    return f"an array of {' x '.join(map(str, shape.dims))} {_elements(shape.dtype)}s ({nbytes})"


def _layout_in_words(layout: tuple[int, ...]) -> str:
    order = "the layout: the dimensions from the fastest-changing in memory to the slowest"
    if list(layout) == sorted(layout, reverse=True):
        return f"{order}. This is row-major, as in C and NumPy"
    return f"{order}. This is column-major, as in Fortran" if list(layout) == sorted(layout) else order


def _metadata_parts(metadata: Metadata, written: str) -> Iterator[tuple[str, str]]:
    if metadata.op_type:
        yield "  op_type", f"the framework's kind of operation, {metadata.op_type}"
    if metadata.op_name:
        default = "the framework's name for the operation, after the functions and scopes around it"
        yield "  op_name", f"{metadata.op_name}: {_OP_NAMES.get(metadata.op_name, default)}"
    if metadata.source_file:
        yield "  source", f"line {metadata.source_line} of {metadata.source_file}"
    elif "stack_frame_id" in written:
        yield "  stack_frame_id", "a row of the StackFrames table at the top of the module: a file and line"


class Instructions:
    """The instructions of some HLO text."""

    def __init__(self, text: str, origin: str = "<text>") -> None:
        self._scanner = HloScanner(text, origin)
        self._reader = TextReader(self._scanner)
        self.blocks = {key: {s.name: s for s in block} for key, block in self._scanner.blocks.items()}

    def named(self, name: str) -> list[tuple[str, Statement]]:
        return [(key, block[name]) for key, block in self.blocks.items() if name in block]

    def _combiner(self, callee: object) -> str:
        statements = list(self.blocks.get(str(callee), {}).values())
        if len(statements) != 3 or [s.opcode for s in statements[:2]] != ["parameter"] * 2:
            return ""
        parameters = [s.name for s in sorted(statements[:2], key=lambda s: s.operands)]
        root = self._reader.instruction(statements[2])
        return root.attrs.get("direction", root.opcode) if list(root.operands) == parameters else ""

    def call(self, block: str, statement: Statement) -> PastedOp:
        read = self._reader.instruction(statement)
        if read.shape is None:
            raise self._scanner.error(statement.position, "expected a shape before the op")
        shapes = [
            stated or (read_shape(x.shape) if (x := self.blocks[block].get(name)) and x.shape else None)
            for name, stated in zip(read.operands, read.operand_shapes)
        ]
        defaults = ops.BY_NAME[read.opcode].defaults if read.opcode in ops.BY_NAME else {}
        attrs = {**defaults, **read.attrs}
        combiner = self._combiner(attrs.get("to_apply"))
        return PastedOp(statement.name, read.opcode, read.shape, read.operands, shapes, attrs, combiner)

    def explain(self, block: str, statement: Statement) -> Explanation:
        call = self.call(block, statement)
        parts = [("ROOT", "its value is the result of the computation that it is in")] * statement.is_root
        suffix = ". The number at its end only makes it unique" * bool(re.search(r"\.\d+$", call.name))
        parts.append((f"%{call.name}", f"the name by which later instructions use its value{suffix}"))
        parts.append((str(call.shape), f"the value is {shape_in_words(call.shape)}"))
        if isinstance(call.shape, ArrayShape) and call.shape.layout:
            parts.append((show_ints(call.shape.layout), _layout_in_words(call.shape.layout)))
        if isinstance(call.shape, ArrayShape) and ":" in (statement.shape or ""):
            extra = (statement.shape or "").partition(":")[2].rstrip("}")
            parts.append(
                (f":{extra}", "more layout: T is a tiling, S a memory space, E the bits of an element")
            )
        parts.append((call.opcode, f"the op. {entry_for(call.opcode).summary}"))
        parts += self._operand_parts(call, statement)
        for key, value in statement.attributes.items():
            meaning = attribute_meaning(call.opcode, key) or "an attribute that hlow does not interpret"
            if key == "to_apply" and call.combiner:
                meaning += f"; here it is {call.combiner}"
            parts.append((key if key == "metadata" else f"{key}={value}", meaning))
            if key == "metadata":
                parts += _metadata_parts(self._reader.instruction(statement).metadata or Metadata(), value)
        attributes = "".join(f", {key}={value}" for key, value in statement.attributes.items())
        text = f"%{call.name} = {statement.shape} {statement.opcode}({statement.operands}){attributes}"
        return Explanation("ROOT " * statement.is_root + text, parts, numpy_form(call))

    def _operand_parts(self, call: PastedOp, statement: Statement) -> Iterator[tuple[str, str]]:
        if call.opcode == "parameter":
            number = call.attrs["number"]
            yield f"({number})", f"it is argument number {number}, counting from 0"
        elif call.opcode == "constant":
            is_elided = call.attrs["value"] is None
            yield f"({statement.operands})", "the value" + ", which the dump left out as too long" * is_elided
        for position, (name, shape) in enumerate(zip(call.operands, call.operand_shapes)):
            kind = f", {shape}" if shape else ""
            yield f"%{name}", f"operand {position}: the value of the instruction of that name{kind}"


def explain_text(text: str) -> list[Explanation]:
    """One or more instructions as pasted. The name may be missing."""
    text = text.strip().rstrip(",")
    if not re.match(r"(ROOT\s+)?%?[\w.-]+\s*=", text):
        text = f"result = {text}"
    found = Instructions(text, "<instruction>")
    return [
        found.explain(key, statement) for key, block in found.blocks.items() for statement in block.values()
    ]
