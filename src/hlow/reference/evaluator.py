"""Runs computations: the dispatch to each op's rule, control flow, and scalar computations on arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from hlow.errors import HlowError
from hlow.hlo import ops
from hlow.hlo.custom_calls import is_check
from hlow.hlo.ir import Computation, Node, Op
from hlow.hlo.shapes import ArrayShape, Shape, leaves
from hlow.reference import (
    algorithms,
    contractions,
    custom_calls,
    elementwise,
    indexing,
    movement,
    randomness,
    reductions,
    sorting,
)
from hlow.reference.values import Array, Value, flatten

CustomCalls = Mapping[str, Callable[..., Any]]

# rule(node, *operands)
_RULES: dict[Op, Callable[..., Value]] = {
    **elementwise.RULES,
    **movement.RULES,
    ops.GATHER: indexing.gather,
    ops.DOT: contractions.dot,
    ops.CONVOLUTION: contractions.convolution,
    ops.TOPK: lambda node, x: sorting.top_k(x, node.attrs["k"], node.attrs["largest"]),
    ops.FFT: algorithms.fft,
    ops.CHOLESKY: algorithms.cholesky,
    ops.TRIANGULAR_SOLVE: lambda node, a, b: algorithms.solve_triangular(a, b, **node.attrs),
    ops.BATCH_NORM_INFERENCE: algorithms.batch_norm_inference,
    ops.BATCH_NORM_TRAINING: algorithms.batch_norm_training,
    ops.BATCH_NORM_GRAD: algorithms.batch_norm_grad,
    ops.RNG_BIT_GENERATOR: randomness.rng_bit_generator,
}

# rule(apply, node, *operands)
_APPLYING_RULES: dict[Op, Callable[..., Value]] = {
    ops.MAP: lambda apply, node, *operands: apply(node.attrs["to_apply"], operands)[0],
    ops.REDUCE: reductions.reduce,
    ops.REDUCE_WINDOW: reductions.reduce_window,
    ops.SCATTER: indexing.scatter,
    ops.SELECT_AND_SCATTER: indexing.select_and_scatter,
    ops.SORT: sorting.sort,
}

# In a computation of scalars, these are as good as elementwise.
_SHAPE_BLIND = {
    ops.PARAMETER,
    ops.CONSTANT,
    ops.TUPLE,
    ops.GET_TUPLE_ELEMENT,
    ops.COPY,
    ops.BITCAST_CONVERT,
    ops.CALL,
    ops.FUSION,
}


def evaluate(
    computation: Computation, arguments: Sequence[Value], custom_calls: CustomCalls | None = None
) -> Value:
    """The computation's result, in fresh arrays.

    `custom_calls` maps a target to function(node, *operands), which returns an array or a sequence of them.
    """
    if len(arguments) != len(computation.parameters):
        raise HlowError(
            f"{computation.name} takes {len(computation.parameters)} arguments, not {len(arguments)}"
        )
    values = [
        _checked(argument, parameter.shape, f"parameter {number}")
        for number, (argument, parameter) in enumerate(zip(arguments, computation.parameters))
    ]
    with np.errstate(all="ignore"):
        return _fresh(Evaluator(custom_calls or {}).run(computation, values))


def evaluate_node(node: Node, operand_values: Sequence[Value]) -> Value:
    """The value of one node, in fresh arrays."""
    with np.errstate(all="ignore"):
        return _fresh(Evaluator({}).step(node, operand_values))


def branch_taken(conditional: Node, selector: Any) -> int:
    """True takes the first branch, and an index out of range the last."""
    taken = int(not selector if selector.dtype == np.bool_ else selector)
    count = len(conditional.attrs["branches"])
    return taken if 0 <= taken < count else count - 1


def _fresh(value: Value) -> Value:
    return tuple(map(_fresh, value)) if isinstance(value, tuple) else np.array(value, order="C")


def _checked(value: Any, shape: Shape, what: str) -> Value:
    if not isinstance(shape, ArrayShape):
        if not isinstance(value, tuple | list) or len(value) != len(shape.elements):
            raise HlowError(f"{what} must be a tuple {shape}")
        return tuple(_checked(item, element, what) for item, element in zip(value, shape.elements))
    array = np.asarray(value)
    if (array.dtype, array.shape) != (shape.dtype.numpy, shape.dims):
        raise HlowError(f"{what} must be {shape}, not {array.dtype}{list(array.shape)}")
    return array


class Evaluator:
    def __init__(self, registered: CustomCalls) -> None:
        self._registered = registered
        self._programs: dict[Computation, list[tuple[Node, list[Node]]]] = {}
        self._vectorises: dict[Computation, bool] = {}
        self._random_state = 0

    @cached_property
    def _generator(self) -> np.random.Generator:
        return np.random.default_rng(0)

    def run(self, computation: Computation, arguments: Sequence[Value]) -> Value:
        values = dict(zip(computation.parameters, arguments))
        for node, dead in self._program(computation):
            values[node] = self.step(node, [values[operand] for operand in node.operands])
            for operand in dead:
                del values[operand]
        return values[computation.root]

    def _program(self, computation: Computation) -> list[tuple[Node, list[Node]]]:
        """Each node to evaluate, with the values that die there."""
        if computation not in self._programs:
            dying: dict[Node, list[Node]] = {n: [] for n in computation.nodes if n.op is not ops.PARAMETER}
            last_user = {operand: node for node in computation.nodes for operand in node.operands}
            last_user.pop(computation.root, None)
            for operand, node in last_user.items():
                dying[node].append(operand)
            self._programs[computation] = list(dying.items())
        return self._programs[computation]

    def step(self, node: Node, operands: Sequence[Value]) -> Value:
        try:
            value = self._dispatch(node, operands)
        except MemoryError:
            raise HlowError(f"there is not enough memory to evaluate {node!r}") from None
        return value if node.is_tuple else np.asarray(value)

    def _dispatch(self, node: Node, operands: Sequence[Value]) -> Value:
        if rule := _RULES.get(node.op):
            return rule(node, *operands)
        if rule := _APPLYING_RULES.get(node.op):
            return rule(self.apply, node, *operands)
        match node.op:
            case ops.CALL | ops.FUSION:
                return self.run(node.attrs["to_apply"], operands)
            case ops.WHILE:
                (state,) = operands
                while self.run(node.attrs["condition"], [state]):
                    state = self.run(node.attrs["body"], [state])
                return state
            case ops.CONDITIONAL:
                taken = branch_taken(node, operands[0])
                return self.run(node.attrs["branches"][taken], [operands[1 + taken]])
            case ops.RNG:
                return randomness.rng(self._generator, node, *operands)
            case ops.RNG_GET_AND_UPDATE_STATE:
                high, low = divmod(self._random_state % 2**128, 2**64)
                self._random_state += node.attrs["delta"]
                return np.array([low, high], np.uint64)
            case ops.CUSTOM_CALL if is_check(node):
                if not operands[0]:
                    raise HlowError(node.attrs["backend_config"])
                return np.zeros((), np.bool_)
            case ops.CUSTOM_CALL:
                return self._custom_call(node, operands)
        raise HlowError(f"hlow cannot run {node!r}")

    def _custom_call(self, node: Node, operands: Sequence[Value]) -> Value:
        target = node.attrs["target"]
        if target in self._registered:
            result = self._registered[target](node, *map(_fresh, operands))
        else:
            result = custom_calls.built_in(self.apply, node, *operands)
        checked = _checked(() if result is None else result, node.shape, f"the result of {target!r}")
        return _fresh(checked)

    def apply(self, computation: Computation, arrays: Sequence[Array]) -> list[Array]:
        """Runs a computation of scalars on every element: at once if its ops allow, else one by one."""
        dims = arrays[0].shape
        if self._is_elementwise(computation):
            results = flatten(self.run(computation, arrays))
            return [x if x.shape == dims else np.broadcast_to(x, dims) for x in results]
        results = [np.empty(dims, leaf.dtype.numpy) for leaf in leaves(computation.root.shape)]
        for index in np.ndindex(dims):
            scalars = self.run(computation, [np.asarray(x[index]) for x in arrays])
            for result, scalar in zip(results, flatten(scalars)):
                result[index] = scalar
        return results

    def _is_elementwise(self, computation: Computation) -> bool:
        if computation not in self._vectorises:
            self._vectorises[computation] = all(
                (node.op in _SHAPE_BLIND or ops.ELEMENTWISE in node.op.traits)
                and not any(leaf.dims for leaf in leaves(node.shape))
                and all(map(self._is_elementwise, node.called))
                for node in computation.nodes
            )
        return self._vectorises[computation]
