"""A module's arithmetic and memory traffic, counted as XLA's cost analysis counts them and under its keys.

So a loop counts as one trip, a conditional as its dearest branch, and a custom call as no arithmetic.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Mapping

import numpy as np

from hlow.hlo import ops
from hlow.hlo.attributes import WindowDim
from hlow.hlo.ir import Computation, Module, Node
from hlow.hlo.iteration import UPDATES, iteration
from hlow.hlo.shapes import leaves, total_bytes

Costs = Counter[str]

_ARITHMETIC = ("flops", "transcendentals")
_FREE = (ops.PARAMETER, ops.CONSTANT, ops.TUPLE, ops.GET_TUPLE_ELEMENT, ops.AFTER_ALL, ops.OPT_BARRIER)
_PARTIAL_READS = (ops.SLICE, ops.DYNAMIC_SLICE, ops.GATHER)


def cost_analysis(module: Module) -> dict[str, float]:
    known: dict[Computation, Costs] = {}
    for computation in module.computations:
        known[computation] = total = Costs()
        for node in computation.nodes:
            total.update(_costs(node, known))
    always = dict.fromkeys([*_ARITHMETIC, "bytes accessed"], 0.0)
    return always | {key: float(amount) for key, amount in known[module.entry].items() if amount}


def _costs(node: Node, known: Mapping[Computation, Costs]) -> Costs:
    if node.op in _FREE:
        return Costs()
    called = [known[callee] for callee in node.called]
    if node.op in (ops.WHILE, ops.CALL, ops.CONDITIONAL):
        return functools.reduce(operator.or_ if node.op is ops.CONDITIONAL else operator.add, called)
    costs = _traffic(node)
    for callee, count in zip(called, _applications(node)):
        costs.update({key: count * callee[key] for key in _ARITHMETIC})
    is_transcendental = ops.APPROXIMATE in node.op.traits or node.op in (ops.SQRT, ops.RNG)
    costs["transcendentals" if is_transcendental else "flops"] += _operations(node)
    return costs


def _size(node: Node) -> int:
    return next((leaf.size for leaf in leaves(node.shape)), 0)


def _applications(node: Node) -> tuple[int, ...]:
    """How often it applies each computation that it calls."""
    if node.op is ops.FUSION:
        return (1,)
    if node.op is ops.REDUCE:
        return (max(_size(node.operands[0]) - _size(node), 0),)
    if node.op is ops.SCATTER:
        return (_size(node.operands[-1]),)
    if node.op in (ops.REDUCE_WINDOW, ops.SELECT_AND_SCATTER):
        steps = math.prod(window.size for window in node.attrs["window"]) - 1
        if node.op is ops.SELECT_AND_SCATTER:
            return steps * _size(node.operands[1]), _size(node.operands[1])
        if (loops := iteration(node)).serial:  # A running total adds each element once.
            return (_size(node) - _size(node) // max(loops.sizes[loops.serial[0]], 1),)
        return (steps * _size(node),)
    return () if node.op in (ops.SORT, ops.CUSTOM_CALL) else (_size(node),)


def _operations(node: Node) -> int:
    """Apart from those of what it calls. A multiply-add is two."""
    size = _size(node)
    if ops.ELEMENTWISE in node.op.traits or node.op is ops.RNG:
        return 2 * size if node.op is ops.FMA else size
    if node.op is ops.DOT:
        return 2 * math.prod(iteration(node).sizes)
    if node.op is ops.CONVOLUTION:
        (image, kernel), dims = node.operands, node.conv_dims
        pairs = kernel.dims[dims.kernel_input] * node.dims[dims.output_feature] * node.dims[dims.output_batch]
        lengths = (image.dims[axis] for axis in dims.input_spatial)
        return 2 * pairs * math.prod(map(_real_taps, node.attrs["window"], lengths))
    if node.op is ops.SORT:
        return size * max(size - 1, 0).bit_length()
    if node.op is ops.FFT:
        stages = math.prod(max(length.bit_length() - 1, 0) for length in node.attrs["lengths"])
        return 8 * stages * _size(node.operands[0])
    if node.op is ops.TRIANGULAR_SOLVE:
        return 2 * node.operands[0].dims[-1] * size
    return node.dims[-1] * size // 3 if node.op is ops.CHOLESKY else 0


def _real_taps(window: WindowDim, length: int) -> int:
    """Along one axis, the pairs of a result and a tap that meet an element, not padding or a hole."""
    spacing, positions = window.base_dilation, window.positions(length)
    step, last = window.stride * spacing, (length - 1) * spacing
    count = 0
    # Whether a tap meets a hole repeats after `spacing` results, so count each of those runs by its ends.
    for phase in range(min(spacing, positions)):
        places = np.arange(window.size) * window.dilation + phase * window.stride - window.low
        places = places[places % spacing == 0]
        first = np.maximum(-(places // step), 0)
        end = np.minimum((last - places) // step, (positions - 1 - phase) // spacing) + 1
        count += int(np.maximum(end - first, 0).sum())
    return count


def _traffic(node: Node) -> Costs:
    written = _written_bytes(node)
    costs = Costs({"bytes accessed": written, "bytes accessedout{}": written})
    for number, operand in enumerate(node.operands):
        read = _read_bytes(node, number)
        costs["bytes accessed"] += read
        costs[f"bytes accessed{number}{{}}"] = read
        costs[f"utilization{number}{{}}"] = read / max(total_bytes(operand.shape), 1)  # type: ignore[assignment]
    return costs


def _written_bytes(node: Node) -> int:
    if node.op is ops.FUSION:
        root = node.attrs["to_apply"].root
        return sum(map(_written_bytes, root.operands if root.op is ops.TUPLE else [root]))
    if node.op is ops.SCATTER:
        return sum(total_bytes(update.shape) for update in node.operands[len(node.operands) // 2 + 1 :])
    return total_bytes(node.operands[1].shape if node.op is ops.DYNAMIC_UPDATE_SLICE else node.shape)


def _read_bytes(node: Node, number: int) -> int:
    whole = total_bytes(node.operands[number].shape)
    if node.op is ops.FUSION:
        body = node.attrs["to_apply"]
        parameter = body.parameters[number]
        uses = [
            (user, n) for user in body.users[parameter] for n, x in enumerate(user.operands) if x is parameter
        ]
        return whole if parameter is body.root else min(whole, sum(_read_bytes(*use) for use in uses))
    if number == 0 and node.op in UPDATES:
        return _written_bytes(node) if node.op is ops.SCATTER else 0
    return total_bytes(node.shape) if number == 0 and node.op in _PARTIAL_READS else whole
