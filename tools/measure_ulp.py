"""Prints the worst error of each approximated function, as the table in docs/numerics.md.

    python tools/measure_ulp.py [OP ...] [--samples N] [--chip x86-64] [--where]

f16 and bf16 take every input. The true values come from f64, or for f64 from long double and mpmath.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import accuracy
from support.elementwise_runner import run

from hlow.hlo import dtypes, ops
from hlow.hlo.ir import Op
from hlow.target import cpu

TYPES = (dtypes.F16, dtypes.BF16, dtypes.F32, dtypes.F64)
MPMATH_SAMPLES = 100_000


def worst(op: Op, exponent: float | None, dtype: dtypes.DType, options: argparse.Namespace) -> str:
    count = min(options.samples, MPMATH_SAMPLES) if op is ops.ERF and dtype is dtypes.F64 else options.samples
    if exponent is None:
        operands = accuracy.operands_for(op, dtype.numpy, count)
    else:
        operands = [accuracy.samples(dtype.numpy, count), dtype.numpy.type(exponent)]
    got = run(op, *operands, machine=options.chip)
    errors = accuracy.ulp_errors(op, got, *operands)
    at = np.argmax(errors)
    inputs = ", ".join(str(x[at]) for x in operands if x.ndim)
    return f"{errors[at]:.2f}" + (f" at {inputs}" if options.where else "")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="OP", help="HLO names, such as exponential")
    parser.add_argument("--samples", type=int, default=4_000_000, help="for each of f32 and f64")
    parser.add_argument("--chip", type=cpu.named, help="an older x86 chip to compile for")
    parser.add_argument("--where", action="store_true", help="show the worst inputs too")
    options = parser.parse_args()
    if not accuracy.LONG_DOUBLE_IS_WIDER:
        parser.error("this machine's long double is no wider than f64")
    rows = [(op, None) for op in accuracy.TRUTH] + [(ops.POWER, y) for y in accuracy.CONSTANT_EXPONENTS]
    print("| op | " + " | ".join(map(str, TYPES)) + " |\n|---|" + "--:|" * len(TYPES))
    for op, exponent in rows:
        if op.name in options.names or not options.names:
            label = op.name if exponent is None else f"power(x, {exponent})"
            print(
                f"| `{label}` | " + " | ".join(worst(op, exponent, t, options) for t in TYPES) + " |",
                flush=True,
            )


if __name__ == "__main__":
    main()
