"""A while loop opened up into its variables, so that a pass need not think about tuples."""

from __future__ import annotations

from typing import NamedTuple

from hlow.hlo import build, ops
from hlow.hlo.attributes import COMPARISONS
from hlow.hlo.ir import Computation, Node, post_order
from hlow.hlo.rewrite import Code, copy_code, copy_nodes, inlined
from hlow.hlo.shapes import TupleShape, leaves
from hlow.passes.loops.control import elements_read
from hlow.passes.simplify.arithmetic import number

_MIRRORED = {"LT": "GT", "LE": "GE", "GT": "LT", "GE": "LE", "NE": "NE"}


class _Trip(NamedTuple):
    variables: list[Node]
    test: Code
    results: list[Node]
    effects: tuple[Node, ...]


def _opened(node: Node) -> _Trip:
    """Most passes open every loop and change few, so the body keeps this."""
    condition, body = node.attrs["condition"], node.attrs["body"]
    if (key := (_Trip, condition)) not in body.facts:
        variables = [build.parameter(place, shape) for place, shape in enumerate(leaves(node.shape))]
        state = build.nested(iter(variables), node.shape)
        result, effects = inlined(body, [state])
        body.facts[key] = _Trip(variables, inlined(condition, [state]), build.arrays_of(result), effects)
    trip: _Trip = body.facts[key]
    return trip


class OpenLoop:
    """Each array of the state is a variable: a placeholder that `test` and `updates` are written in."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.variables, self.test, results, self.body_effects = _opened(node)
        self.initial = dict(zip(self.variables, build.arrays_of(node.operands[0])))
        self.updates = dict(zip(self.variables, results))
        # What `close` puts in place of a node of the test or the body, written in the variables.
        self.substitutes: dict[Node, Node] = {}

    def is_invariant(self, variable: Node) -> bool:
        return self.updates[variable] is variable

    def roots(self) -> list[Node]:
        """What a trip must compute, in its test and its body."""
        return [self.test.value, *self.test.effects, *self.body_effects, *self.updates.values()]

    def body_nodes(self) -> list[Node]:
        return post_order([*self.body_effects, *self.updates.values()])

    def add_invariant(self, value: Node) -> Node:
        """A new variable that carries a value from outside into the loop."""
        variable = build.parameter(len(self.initial), value.shape)
        self.initial[variable], self.updates[variable] = value, variable
        return variable

    def step(self, variable: Node) -> int | None:
        """The constant that each trip adds to an integer variable."""
        update = self.updates[variable]
        if update.op not in (ops.ADD, ops.SUBTRACT) or not update.dtype.is_integer:
            return None
        x, y = update.operands
        if update.op is ops.ADD and y is variable:
            x, y = y, x
        amount = self._known(y) if x is variable else None
        return amount if amount is None or update.op is ops.ADD else -amount

    def trip_count(self) -> int | None:
        """How often the body runs, if the test compares counters with constants and none wraps around."""
        counts, pending = [], [self.test.value]
        seen = set(pending)
        while pending:
            test = pending.pop()
            if test.op is ops.AND:
                pending += [operand for operand in test.operands if operand not in seen]
                seen.update(test.operands)
            elif self._known(test) != 1:
                counts.append(0 if self._known(test) == 0 else self._trips_while(test))
        known = [count for count in counts if count is not None]
        return min(known) if known and (len(known) == len(counts) or 0 in known) else None

    def _known(self, node: Node) -> int | None:
        value = number(self.initial[node] if node in self.initial and self.is_invariant(node) else node)
        return value if isinstance(value, int) else None

    def _trips_while(self, test: Node) -> int | None:
        if test.op is not ops.COMPARE or test.attrs["direction"] not in _MIRRORED:
            return None
        (counter, bound), direction = test.operands, test.attrs["direction"]
        if self._known(bound) is None:
            counter, bound, direction = bound, counter, _MIRRORED[direction]
        limit = self._known(bound)
        start = number(self.initial[counter]) if counter in self.initial else None
        if limit is None or start is None:
            return None
        if not COMPARISONS[direction](start, limit):
            return 0
        step = self.step(counter)
        if not step:
            return None
        limit += {"LE": 1, "GE": -1}.get(direction, 0)
        trips: int = -((start - limit) // step)
        end, (lowest, highest) = start + trips * step, counter.dtype.bounds
        return (
            trips if trips > 0 and lowest <= end <= highest and (direction != "NE" or end == limit) else None
        )

    def unrolled(self, trips: int) -> Code:
        """The loop's result, after this many trips. The test must have no effects."""
        values = list(self.initial.values())
        effects: list[Node] = []
        body = Code(build.tuple_(self.updates.values()), self.body_effects)
        for _ in range(trips):
            trip = copy_code(body, dict(zip(self.initial, values)))
            values = list(trip.value.operands)
            effects += trip.effects
        return Code(build.nested(iter(values), self.node.shape), tuple(effects))

    def close(self, read: set[int] | None) -> Code | None:
        """The loop's result, from a while over a flat tuple of only the variables that it needs.

        `read` says which elements of the result matter. Returns None if the old while is already that.
        """
        wanted = self._variables_in(read)
        finals = {variable: self.substitutes.get(variable, variable) for variable in wanted}
        carried = self._live([finals[variable] for variable in wanted if not self.is_invariant(variable)])
        unchanged = not self.substitutes and carried == self.variables and _is_flat(self.node)
        if unchanged and (read is None or not any(map(self.is_invariant, wanted))):
            return None
        updates = Code(build.tuple_(self.updates[variable] for variable in carried), self.body_effects)
        attrs = {
            "condition": self._computation(self.node.attrs["condition"].name, carried, self.test),
            "body": self._computation(self.node.attrs["body"].name, carried, updates),
        }
        start = build.tuple_(self.initial[variable] for variable in carried)
        loop = Node(ops.WHILE, start.shape, (start,), attrs, self.node.name, self.node.metadata)
        after = dict(zip(carried, build.elements(loop)))
        results = [
            after[finals[v]] if v in finals and not self.is_invariant(v) else self.initial[v]
            for v in self.variables
        ]
        return Code(build.nested(iter(results), self.node.shape), (loop,) if loop.has_effect else ())

    def _variables_in(self, read: set[int] | None) -> list[Node]:
        if read is None or not isinstance(self.node.shape, TupleShape):
            return self.variables
        owners = [index for index, shape in enumerate(self.node.shape.elements) for _ in leaves(shape)]
        return [variable for variable, owner in zip(self.variables, owners) if owner in read]

    def _live(self, results: list[Node]) -> list[Node]:
        seen: set[Node] = set()
        pending = [*results, self.test.value, *self.test.effects, *self.body_effects]
        while pending:
            node = pending.pop()
            if node in seen:
                continue
            seen.add(node)
            if node in self.substitutes:
                pending.append(self.substitutes[node])
            elif node in self.updates:
                pending.append(self.updates[node])
            else:
                pending += node.operands
        return [
            variable for variable in self.initial if variable in seen and variable not in self.substitutes
        ]

    def _computation(self, name: str, carried: list[Node], code: Code) -> Computation:
        state = build.parameter(0, TupleShape(tuple(variable.shape for variable in carried)))
        copies = dict(zip(carried, build.elements(state)))
        copy_nodes(self.substitutes.values(), copies)
        copies.update({old: copies[new] for old, new in self.substitutes.items()})
        root, effects = copy_code(code, copies)
        return Computation(name, [state], root, effects)


def _is_flat(node: Node) -> bool:
    """Whether the state is one tuple of arrays, built by `tuple` and read only element by element."""
    if node.operands[0].op is not ops.TUPLE or any(x.is_tuple for x in node.operands[0].operands):
        return False
    reads_elements = all(elements_read(each, each.parameters[0]) is not None for each in node.called)
    return reads_elements and node.attrs["body"].root.op is ops.TUPLE
