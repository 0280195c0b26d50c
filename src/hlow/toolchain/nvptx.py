"""Keeps PTX away from the faults of LLVM 22's back end for NVIDIA.

The optimiser makes the faulty patterns out of many spellings, a user's bitcode included, so they are taken
out of its output.
"""

from __future__ import annotations

from hlow.toolchain.llvm_driver import Repair

_INTEGER = r"(?:<\d+ x )?i\d+>?"


def _hiding_sign_masks(bits: int, register: str) -> tuple[Repair, Repair]:
    """A mask of a float's sign bit becomes abs or neg, and in PTX those need not keep the bits of a NaN.

    LLVM cannot see the value that an asm gives. ptxas can, so the mask is still an immediate on the chip.
    """
    type, masks = f"i{bits}", f"({2 ** (bits - 1) - 1}|{-(2 ** (bits - 1))})"
    logic = r'^ *%("?)(.+) = ((?:and|xor|or)(?: disjoint)?) '

    def hidden(mask: str) -> str:
        asm = f'asm "mov.b{bits} $0, {mask};", "={register}"() nounwind willreturn memory(none)'
        return rf"%\1mask.\2 = call {type} {asm}\n"

    scalar = rf"{logic}({type} %.+), {masks}$", hidden(r"\5") + r"%\1\2 = \3 \4, %\1mask.\2"
    vector = (
        rf"{logic}(<(\d+) x {type}>) (%.+), splat \({type} {masks}\)$",
        hidden(r"\7")
        + rf"%\1lane.\2 = insertelement \4 poison, {type} %\1mask.\2, i32 0\n"
        + r"%\1masks.\2 = shufflevector \4 %\1lane.\2, \4 poison, <\5 x i32> zeroinitializer\n"
        + r"%\1\2 = \3 \4 \6, %\1masks.\2",
    )
    return scalar, vector


REPAIRS: tuple[Repair, ...] = (
    # In select(n < width, x << n, 0), LLVM drops the test because PTX clamps a shift. But PTX sees only the
    # low 32 bits of n. It does not look through a freeze.
    (
        rf'^ *%("?)(.+) = ((?:shl|lshr) (?:nuw |nsw |exact )*({_INTEGER}) .+, %.+)$',
        r"%\1unfrozen.\2 = \3\n%\1\2 = freeze \4 %\1unfrozen.\2",
    ),
    # sext(x << 31) becomes a wide product with 1 << 31, which is negative. It needs the promise of nsw.
    (r"(= shl (?:nuw )?)nsw ((?:<\d+ x )?(?:i16>? .+[ (]15|i32>? .+[ (]31)\b)", r"\1\2"),
    *_hiding_sign_masks(32, "r"),
    *_hiding_sign_masks(64, "l"),
    # The renderer's attribute has done its work in the optimiser. From here on it would keep loads apart.
    (r"^(attributes .*) noimplicitfloat\b", r"\1"),
)
