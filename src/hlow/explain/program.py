"""What a compiled program consists of: its kernels, its memory peak, and what was not fused."""

from __future__ import annotations

import os
import textwrap
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from hlow.compiler.dump.plans import PlanView, name_of
from hlow.errors import HlowError
from hlow.explain import relaxations
from hlow.explain.record import Record
from hlow.explain.words import count, operations, size, some
from hlow.hlo import costs, ops
from hlow.hlo.costs import inside
from hlow.hlo.ir import Module, Node
from hlow.hlo.shapes import total_bytes
from hlow.passes.fusion.unfused import Edge
from hlow.plan.thunks import Plan, Run
from hlow.schedule.scheduler import identity

_PLUMBING = (ops.PARAMETER, ops.CONSTANT, ops.TUPLE, ops.GET_TUPLE_ELEMENT)
_WIDTH = 110


def nbytes(node: Node) -> int:
    return total_bytes(node.shape)


class KernelReport(NamedTuple):
    node: Node
    run: Run | None  # unless the back end makes no plan
    like: Node | None  # the earlier instruction whose code it shares
    inputs: list[tuple[str, Edge]]  # what it reads from other kernels, with the name of each one's maker

    @property
    def read_bytes(self) -> int:
        return sum(map(nbytes, set(self.node.operands)))

    @property
    def operations(self) -> str:
        """In the framework's words where they are known, and else in HLO's."""
        parts = [node for node in inside(self.node) if node.op not in _PLUMBING]
        labels = [node.metadata and (node.metadata.op_type or node.metadata.op_name) for node in parts]
        names = Counter(label.rpartition("/")[2] for label in dict.fromkeys(labels) if label)
        names = names or Counter(node.attrs.get("target", node.op.name) for node in parts)
        return ", ".join(names)

    @property
    def lines(self) -> str:
        by_file: dict[str, list[str]] = {}
        parts = [node for node in inside(self.node) if node.op not in _PLUMBING]
        for file, line in sorted({node.metadata[2:] for node in parts if node.metadata}):
            if file:
                by_file.setdefault(os.path.basename(file), []).append(str(line))
        return "  ".join(f"{file}:{','.join(lines)}" for file, lines in by_file.items())

    @property
    def work(self) -> str:
        flops = costs.flops(self.node)
        return f"reads {size(self.read_bytes)}, writes {size(nbytes(self.node))}, {operations(flops)}"


class ProgramReport:
    """One piece of a record, which has several only if the target leaves something to the CPU."""

    def __init__(self, record: Record, number: int = 0) -> None:
        if not record.pieces:
            raise HlowError(f"there are no kernels to show: {record.split_in_words()}")
        self.record, (stages, edges) = record, record.pieces[number]
        self.module: Module = stages["optimised"]
        plan = stages.get("plan")
        self.plan = PlanView(plan) if isinstance(plan, Plan) else None
        nodes = self.module.nodes
        launched: dict[Node, Run | None] = {node: None for node in nodes if node.op is ops.FUSION}
        if self.plan:
            launched = {s.thunk.node: s.thunk for s in self.plan.steps if isinstance(s.thunk, Run)}
        owners = {part.name: node.name for node in nodes if node.op is ops.FUSION for part in inside(node)}
        inputs: dict[str, list[tuple[str, Edge]]] = {}
        for edge in edges:
            maker, reader = (owners.get(node.name, node.name) for node in (edge.value, edge.reader))
            inputs.setdefault(reader, []).append((maker, edge))
        first: dict[object, Node] = {}
        self.kernels = []
        for node, run in launched.items():
            like = first.setdefault(identity(node), node)
            self.kernels.append(
                KernelReport(node, run, None if like is node else like, inputs.pop(node.name, []))
            )
        self.other_inputs = inputs  # of loops and conditionals

    def headline(self) -> str:
        distinct = sum(kernel.like is None for kernel in self.kernels)
        source = count(len(self.record.stages["input"].nodes), "instruction")
        if self.record.left_to_cpu is not None:
            source = f"{self.record.split_in_words()}. This one"
        text = f"{source} became {count(len(self.kernels), 'kernel')}"
        text += f" ({distinct:,} distinct)" * (distinct < len(self.kernels))
        text += f" for {self.record.backend.target}"
        arena = self.plan.plan.arena_bytes if self.plan else 0
        return text + f", with {size(arena)} for the values between them" * bool(arena)

    def peak_in_words(self) -> str:
        step, alive = self.plan.peak() if self.plan else (None, [])
        if not step:
            return "It needs no memory for values between kernels, beyond that of its results."
        total = sum(each.buffer.nbytes for each in alive)
        return (
            f"The memory peak is in step {step.time}, {name_of(step.thunk)}, with {size(total)} "
            f"live in {count(len(alive), 'temporary', 'temporaries')}"
        )

    def report(self, most: int) -> Iterator[str]:
        """`most` bounds each list; 0 means no bound."""
        yield f"{self.module.name}: {self.headline()}."
        yield "A kernel is a function of machine code. Values within one stay in registers or cache."
        distinct = [kernel for kernel in self.kernels if not most or kernel.like is None]
        heaviest = sorted(distinct, key=lambda k: -(costs.flops(k.node) + 4 * k.read_bytes))[: most or None]
        shown = {kernel.node for kernel in heaviest}
        for kernel in distinct:
            if kernel.node in shown:
                twins = [other.node.name for other in self.kernels if other.like is kernel.node]
                yield from ["", *_kernel_lines(kernel, twins)]
        if hidden := len(self.kernels) - len(shown):
            yield from ["", f"{hidden:,} more kernels repeat these or are smaller; --top 0 lists all."]
        for name, inputs in self.other_inputs.items():
            yield from ["", name, *_input_lines(inputs)]
        if self.plan:
            alive = self.plan.peak()[1]
            yield from ["", self.peak_in_words() + ":" * bool(alive)]
            for each in alive[: most or None]:
                steps = f"steps {each.first}-{each.last}"
                yield f"  {size(each.buffer.nbytes):>10}  {steps:13}  from {some(each.holds, 3)}"
            if most and len(alive) > most:
                yield f"  and {len(alive) - most:,} smaller ones"


def report(record: Record, most: int) -> Iterator[str]:
    if not record.pieces:
        yield f"{record.split_in_words()}."
    for number in range(len(record.pieces)):
        yield from [""] * bool(number)
        yield from ProgramReport(record, number).report(most)
    if lines := list(relaxations.in_words(record, most)):
        yield from ["", *lines]


def _row(label: str, text: str) -> list[str]:
    return textwrap.wrap(
        text, _WIDTH, initial_indent=f"  {label:12}", subsequent_indent=" " * 14, break_on_hyphens=False
    )


def unfused_in_words(inputs: list[tuple[str, Edge]]) -> list[str]:
    """One paragraph for each value."""
    by_value: dict[Node, list[tuple[str, Edge]]] = {}
    for maker, edge in inputs:
        by_value.setdefault(edge.value, []).append((maker, edge))
    paragraphs = []
    for value, edges in by_value.items():
        maker, first = edges[0]
        readers: dict[str, list[str]] = {}
        for _, edge in edges:
            readers.setdefault(edge.reason, []).append(f"%{edge.reader.name}")
        words = [f"%{value.name} ({size(nbytes(value))}){f' from {maker}' * (maker != value.name)}."]
        words += [f"Into {', '.join(names)}: {reason}." for reason, names in readers.items()]
        words += [f"It is not recomputed, as {first.stored}."] * bool(first.stored)
        paragraphs.append(" ".join(words))
    return paragraphs


def _input_lines(inputs: list[tuple[str, Edge]]) -> list[str]:
    return [line for paragraph in unfused_in_words(inputs) for line in _row("not fused", paragraph)]


def _kernel_lines(kernel: KernelReport, twins: list[str]) -> list[str]:
    return [
        f"{kernel.node.name} -> {textwrap.shorten(str(kernel.node.shape), 80)}",
        *_row("computes", kernel.operations),
        *_row("source", kernel.lines),
        *_row("work", kernel.work),
        *_row("schedule", kernel.run.schedule.summary if kernel.run else ""),
        *_row("same code", some(twins, 4)),
        *_input_lines(kernel.inputs),
    ]
