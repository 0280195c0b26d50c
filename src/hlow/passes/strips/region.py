"""What one round of a family computes, with a label on each axis that runs through all of it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from hlow.hlo import ops
from hlow.hlo.ir import Node
from hlow.hlo.iteration import is_pointwise
from hlow.passes.disjoint_sets import DisjointSets
from hlow.passes.strips.axes import Axes, axes_of, has_axes
from hlow.passes.strips.families import Families, size_of

Labels = tuple[int | None, ...]


@dataclass(eq=False)
class Step:
    """A node as it is read in one way: the same points may be both the rows and the columns."""

    node: Node
    labels: Labels  # for each axis, or for each dimension of an input
    axes: Axes | None  # None for an input, which is computed whole before the loop
    operands: list[Step] = field(default_factory=list)

    @property
    def result_labels(self) -> Labels:
        return tuple(self.labels[axis] for axis in self.axes.result) if self.axes else self.labels

    def reduces(self, label: int) -> bool:
        return label in self.labels and label not in self.result_labels

    def elements(self, extents: Mapping[int, int]) -> int:
        """Of its result, where the labelled axes are this long."""
        sizes = [self.axes.sizes[axis] for axis in self.axes.result] if self.axes else self.node.dims
        return math.prod(size if x is None else extents[x] for x, size in zip(self.result_labels, sizes))


class Region:
    def __init__(self, sinks: Sequence[Node], families: Families, places: Mapping[Node, int]) -> None:
        self._families = families
        self._round = families.members[sinks[0]].round
        self._source = max(families.members[sink].source for sink in sinks)
        self._axes = self._tied_to(sinks, reuses_statistics=True)
        if not families.comparisons.isdisjoint(self._axes):
            self._axes = self._tied_to(sinks, reuses_statistics=False)
        self.sizes: dict[int, int] = {}  # of each label, outermost first
        self._obstacles: set[int] = set()  # labels that would make a swollen array an input
        labels = self._labels()
        self._make_steps(labels)
        # Giving up one label may let the steps reach further back, to an obstacle for another.
        while self._obstacles & self.sizes.keys() and not self._obstacles.issuperset(self.sizes):
            self.sizes = {label: size for label, size in self.sizes.items() if label not in self._obstacles}
            self._make_steps([(x, tuple(n if n in self.sizes else None for n in own)) for x, own in labels])
        self.steps = sorted(self._steps.values(), key=lambda step: places[step.node])
        self.sinks = [self._tied[sink] for sink in sinks]
        # A strip must hold all of an axis if a reduction along it is read within the strip.
        read = {operand for step in self.steps for operand in step.operands}
        self.cuttable = [label for label in self.sizes if not any(step.reduces(label) for step in read)]

    def _make_steps(self, labelled: list[tuple[Node, Labels]]) -> None:
        self._steps = {(node, labels): Step(node, labels, self._axes[node]) for node, labels in labelled}
        self._tied = {step.node: step for step in self._steps.values()}
        pending = list(self._tied.values())
        while pending:
            pending += self._link(pending.pop())

    def _tied_to(self, sinks: Sequence[Node], reuses_statistics: bool) -> dict[Node, Axes]:
        members = self._families.members
        found: dict[Node, Axes] = {}
        pending = list(sinks)
        while pending:
            node = pending.pop()
            if node not in found:
                found[node] = axes_of(node)
                for x in members[node].ties:
                    is_earlier_statistic = not members[x].is_swollen and members[x].round != self._round
                    if not (reuses_statistics and is_earlier_statistic):
                        pending.append(x)
        return found

    def _is_tie(self, node: Node, operand: Node) -> bool:
        return operand in self._axes and node in self._axes and operand in self._families.members[node].ties

    def _labels(self) -> list[tuple[Node, Labels]]:
        members = self._families.members
        sets: DisjointSets[tuple[Node, int]] = DisjointSets()
        unfit = []
        for node, axes in self._axes.items():
            unfit += [(node, axis) for axis in range(len(axes.sizes)) if axis not in axes.separable]
            if not members[node].is_sink:
                unfit += [(node, axis) for axis in axes.reduced]
            for operand, along in zip(node.operands, axes.operands):
                for d, axis in enumerate(self._axes[operand].result if self._is_tie(node, operand) else ()):
                    if d in along:
                        sets.join((node, along[d]), (operand, axis))
                    else:
                        unfit.append((operand, axis))
        classes = {x: [sets.find((x, n)) for n in range(len(axes.sizes))] for x, axes in self._axes.items()}
        large = [node for node in self._axes if members[node].is_swollen or members[node].is_sink]
        fit = set.intersection(*(set(classes[node]) for node in large)) - set(map(sets.find, unfit))
        fit -= {each for found in classes.values() for each in found if found.count(each) > 1}
        widest = max(large, key=size_of)
        labels = {each: n for n, each in enumerate(classes[widest]) if each in fit}
        sizes = self._axes[widest].sizes
        self.sizes = {label: sizes[label] for label in labels.values()}
        return [(node, tuple(map(labels.get, found))) for node, found in classes.items()]

    def _link(self, step: Step) -> list[Step]:
        """Finds the step's operands, and gives those that are new."""
        fresh = []
        for operand, along in zip(step.node.operands, step.axes.operands if step.axes else ()):
            if step is self._tied.get(step.node) and self._is_tie(step.node, operand):
                step.operands.append(self._tied[operand])
                continue
            labels = tuple(step.labels[along[d]] if d in along else None for d in range(operand.rank))
            if (operand, labels) not in self._steps:
                fresh.append(self._untied(operand, labels))
                self._steps[operand, labels] = fresh[-1]
            step.operands.append(self._steps[operand, labels])
        return fresh

    def _untied(self, node: Node, labels: Labels) -> Step:
        if has_axes(node) and self._is_better_recomputed(node):
            axes = axes_of(node)
            along = {axis: label for axis, label in zip(axes.result, labels) if label is not None}
            obstacles = [label for axis, label in along.items() if axis not in axes.separable]
            if not obstacles:
                return Step(node, tuple(map(along.get, range(len(axes.sizes)))), axes)
            if (member := self._families.members.get(node)) and member.is_swollen:
                self._obstacles.update(obstacles)
        return Step(node, labels, None)

    def _is_better_recomputed(self, node: Node) -> bool:
        """True of masks and biases, which may be too small to count as swollen but are still quadratic."""
        if node in self._families.counted or node.op is ops.BROADCAST:
            return True
        if member := self._families.members.get(node):
            return member.is_swollen and not member.has_matmul
        return is_pointwise(node) and node.array.size > self._source

    def widest(self, extents: Mapping[int, int]) -> int:
        """The elements of the largest array that a strip makes."""
        return max(step.elements(extents) for step in self._tied.values())

    def repeated(self, label: int, extents: Mapping[int, int]) -> int:
        """The elements that every strip along this axis handles anew: whole factors, and running sums."""
        factors = {x for step in self._tied.values() if step.node.op is ops.DOT for x in step.operands}
        whole = [step for step in (*factors, *self.sinks) if label not in step.result_labels]
        return sum(step.elements(extents) for step in whole)
