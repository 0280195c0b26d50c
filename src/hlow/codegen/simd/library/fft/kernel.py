"""Plans an FFT of one to three dimensions as sweeps along each, in the result's memory where it can."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from hlow.codegen.kernels import Kernel
from hlow.codegen.simd.library.fft.long import is_long, transform_long
from hlow.codegen.simd.library.fft.sweep import Lines, Plan, Sweep
from hlow.hlo.ir import Node
from hlow.kernel.ir import Unit


def _transform_rows(plan: Plan, sweep: Sweep) -> None:
    if is_long(plan, sweep):
        transform_long(plan, sweep)
    else:
        plan.sweep(sweep)


def _transform_columns(plan: Plan, source: Lines, target: Lines, dims: Sequence[int], inverse: bool) -> None:
    """Transforms all but the last dimension of (batch, *lengths, width). The target's rows have no gaps."""
    for axis in reversed(range(1, len(dims) - 1)):
        length, rows = dims[axis], math.prod(dims[axis + 1 : -1])
        before, after = (
            x._replace(line_stride=2, step=rows * x.line_stride, outer_stride=length * rows * x.line_stride)
            for x in (source, target)
        )
        plan.sweep(Sweep(before, after, length, rows * dims[-1], math.prod(dims[:axis]), inverse))
        source = target


def fft_kernel(unit: Unit, node: Node) -> Kernel:
    plan, kind, (x,) = Plan(unit, node), node.attrs["kind"], node.operands
    *heights, length = node.attrs["lengths"]
    inverse, real = kind.startswith("I"), "R" in kind
    lines = math.prod(x.dims[:-1])
    leading = lines // math.prod(heights), *heights
    operand = Lines("operand", x.dims[-1] * (2 if x.dtype.is_complex else 1))
    result = Lines("result", node.dims[-1] * (2 if node.dtype.is_complex else 1))
    scale = 1 / math.prod(node.attrs["lengths"]) if inverse else 1
    rows = Sweep(operand, result, length, lines, inverse=inverse, real=real, scale=scale)
    if kind != "IRFFT" or not heights:
        _transform_rows(plan, rows)
        _transform_columns(plan, result, result, (*leading, node.dims[-1]), inverse)
    elif length % 2 or is_long(plan, rows):
        spectrum = Lines(plan.workspace(lines * operand.line_stride), operand.line_stride)
        _transform_columns(plan, operand, spectrum, (*leading, x.dims[-1]), inverse)
        _transform_rows(plan, replace(rows, source=spectrum))
    else:
        # The result has room for all frequencies but the last.
        last = Lines(plan.workspace(2 * lines), 2)
        _transform_columns(plan, operand._replace(offset=length), last, (*leading, 1), inverse)
        _transform_columns(plan, operand, result, (*leading, length // 2), inverse)
        plan.sweep(replace(rows, source=result, last_frequency=last))
    return plan.kernel
