"""Cuts a module into pieces for the device and pieces for the CPU, and the steps that run them in turn.

Arrays pass between steps in numbered slots. A loop or branch stays whole if the device takes all of it.
Otherwise it becomes a step of its own, and its computations are cut in the same way.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from hlow.compiler.fallback.runner import Assign, Drop, RunPiece, RunRoutine, Slot, SplitRoutine, SplitStep
from hlow.hlo import build, ops
from hlow.hlo.ir import Computation, Module, Node
from hlow.hlo.shapes import leaf_paths, leaves
from hlow.plan.control import Switch, WhileLoop

Leaf = tuple[Node, int]  # one of the arrays that a node makes

_CPU, _DEVICE, _CONTROL = "cpu", "device", "control"
_PREDICATE = Slot(-1, 1)  # It is read as soon as it is set, so all loops share it.


class Piece(NamedTuple):
    module: Module
    on_cpu: bool


class _Cut(NamedTuple):
    work: int | Node  # a piece's number, or a loop or branch
    operands: list[Leaf]
    results: list[Leaf]
    last_read: list[Leaf]  # the operands that nothing later needs


class Partition:
    """The entry's routine is the last."""

    def __init__(self, module: Module, refused: Collection[Node]) -> None:
        self.name = module.name
        self.devices = module.devices
        self.pieces: list[Piece] = []
        self.routines: list[SplitRoutine] = []
        self.refused = set(refused)  # and whatever calls them
        self._numbers: dict[Computation, int] = {}
        for computation in module.computations:
            self.refused.update(
                node
                for node in computation.nodes
                if any(not self.refused.isdisjoint(c.nodes) for c in node.called)
            )
        self.routine(module.entry)

    def routine(self, computation: Computation) -> int:
        if computation not in self._numbers:
            routine = _Cutter(self, computation).routine
            self._numbers[computation] = len(self.routines)
            self.routines.append(routine)
        return self._numbers[computation]


def _own_leaves(node: Node) -> list[Leaf]:
    return [(node, n) for n in range(len(leaves(node.shape)))]


def _is_cheap(node: Node) -> bool:
    """Whether to make it anew in each piece that reads it."""
    source = node.operands[0] if node.op is ops.BROADCAST else node
    return source.op in (ops.CONSTANT, ops.IOTA)


class _Cutter:
    def __init__(self, partition: Partition, computation: Computation) -> None:
        self.partition = partition
        self.arrays: dict[Node, list[Leaf]] = {}
        self.groups: list[tuple[str, list[Node]]] = [(_CPU, [])]
        self.place: dict[Node, int] = {}
        self._group(computation)
        self.slots = {
            leaf: n for n, leaf in enumerate(x for p in computation.parameters for x in self.arrays[p])
        }

        # Backwards, since a piece gives only what later ones read.
        wanted = dict.fromkeys(self.arrays[computation.root])
        cuts: list[_Cut] = []
        for side, nodes in reversed(self.groups):
            if side == _CONTROL:
                cut = _Cut(nodes[0], self._operands(nodes[0]), _own_leaves(nodes[0]), [])
            else:
                results = [leaf for node in nodes for leaf in _own_leaves(node) if leaf in wanted]
                if not results and not any(node.has_effect for node in nodes):
                    continue
                cut = _Cut(*self._piece(nodes, results, side == _CPU), results, [])
            cut.last_read.extend(leaf for leaf in dict.fromkeys(cut.operands) if leaf not in wanted)
            wanted |= dict.fromkeys(cut.operands)
            cuts.append(cut)
        steps: list[SplitStep] = []
        for cut in reversed(cuts):
            steps += self._steps(cut.work, self._slots(cut.operands), self._slots(cut.results))
            steps.append(Drop(self._slots(cut.last_read)))
        self.routine = SplitRoutine(steps, self._slots(self.arrays[computation.root]))

    def _slots(self, arrays: list[Leaf]) -> list[int]:
        return [self.slots.setdefault(leaf, len(self.slots)) for leaf in arrays]

    def _operands(self, node: Node) -> list[Leaf]:
        return [leaf for operand in node.operands for leaf in self.arrays[operand]]

    def _group(self, computation: Computation) -> None:
        """Puts each node in the first group that can take it, which makes the groups few."""
        last_effect = 0
        for node in computation.nodes:
            if node.op is ops.TUPLE:
                self.arrays[node] = self._operands(node)
            elif node.op is ops.GET_TUPLE_ELEMENT:
                pairs = zip(leaf_paths(node.operands[0].shape), self._operands(node))
                self.arrays[node] = [leaf for path, leaf in pairs if path[0] == node.attrs["index"]]
            else:
                self.arrays[node] = _own_leaves(node)
                if node.op is not ops.PARAMETER:
                    after = [self.place.get(maker, 0) for maker, _ in self._operands(node)]
                    self._put(node, max([last_effect * node.has_effect, *after]))
                    last_effect = self.place[node] if node.has_effect else last_effect

    def _put(self, node: Node, earliest: int) -> None:
        if node in self.partition.refused:
            side = _CONTROL if node.op in (ops.WHILE, ops.CONDITIONAL) else _CPU
        else:
            side = _CPU if node.op is ops.CONSTANT else _DEVICE
        fitting = (n for n in range(earliest, len(self.groups)) if self.groups[n][0] == side != _CONTROL)
        self.place[node] = next(fitting, len(self.groups))
        if self.place[node] == len(self.groups):
            self.groups.append((side, []))
        self.groups[self.place[node]][1].append(node)

    def _steps(self, work: int | Node, operands: list[int], results: list[int]) -> list[SplitStep]:
        routine = self.partition.routine
        if isinstance(work, int):
            return [RunPiece(work, operands, results)]
        if work.op is ops.WHILE:  # Its results hold its state.
            test = RunRoutine(routine(work.attrs["condition"]), results, [_PREDICATE.number])
            trip = RunRoutine(routine(work.attrs["body"]), results, results)
            return [Assign(operands, results), WhileLoop([test], _PREDICATE, [trip])]
        branches: list[list[SplitStep]] = [
            [RunRoutine(routine(branch), self._slots(self.arrays[operand]), results)]
            for branch, operand in zip(work.attrs["branches"], work.operands[1:])
        ]
        return [Switch(Slot(operands[0], work.operands[0].dtype.itemsize), branches)]

    def _piece(self, nodes: list[Node], results: list[Leaf], on_cpu: bool) -> tuple[int, list[Leaf]]:
        """The piece's number, and the arrays that it takes."""
        copies: dict[Node, Node] = {}
        parameters: dict[Leaf, Node] = {}

        def copy(node: Node) -> None:
            arrays = map(array, self._operands(node))
            copies[node] = node.with_operands(
                [build.nested(arrays, operand.shape) for operand in node.operands]
            )

        def array(leaf: Leaf) -> Node:
            maker, number = leaf
            if maker not in copies and _is_cheap(maker) and (on_cpu or maker not in self.partition.refused):
                copy(maker)
            if maker not in copies:
                if leaf not in parameters:
                    parameters[leaf] = build.parameter(len(parameters), leaves(maker.shape)[number])
                return parameters[leaf]
            found = copies[maker]
            for index in leaf_paths(maker.shape)[number]:
                found = build.element(found, index)
            return found

        for node in nodes:
            copy(node)
        effects = [copies[node] for node in nodes if node.has_effect]
        root, pieces = build.tuple_(map(array, results)), self.partition.pieces
        name = f"{self.partition.name}.{len(pieces)}"
        entry = Computation(name, [*parameters.values()], root, effects)
        pieces.append(Piece(Module(name, entry, devices=self.partition.devices), on_cpu))
        return len(pieces) - 1, list(parameters)
