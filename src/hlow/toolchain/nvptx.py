"""Keeps PTX away from the faults of LLVM 22's back end for NVIDIA.

The optimiser makes the faulty patterns out of many spellings, a user's bitcode included, so they are taken
out of its output.
"""

from __future__ import annotations

from hlow.toolchain.llvm_driver import Repair

_INTEGER = r"(?:<\d+ x )?i\d+>?"

REPAIRS: tuple[Repair, ...] = (
    # In select(n < width, x << n, 0), LLVM drops the test because PTX clamps a shift. But PTX sees only the
    # low 32 bits of n. It does not look through a freeze.
    (
        rf'^ *%("?)(.+) = ((?:shl|lshr) (?:nuw |nsw |exact )*({_INTEGER}) .+, %.+)$',
        r"%\1unfrozen.\2 = \3\n%\1\2 = freeze \4 %\1unfrozen.\2",
    ),
    # sext(x << 31) becomes a wide product with 1 << 31, which is negative. It needs the promise of nsw.
    (r"(= shl (?:nuw )?)nsw ((?:<\d+ x )?(?:i16>? .+[ (]15|i32>? .+[ (]31)\b)", r"\1\2"),
    # The renderer's attribute has done its work in the optimiser. From here on it would keep loads apart.
    (r"^(attributes .*) noimplicitfloat\b", r"\1"),
)
