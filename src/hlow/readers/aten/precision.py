"""Where torch's settings let a product of float32 tensors round its factors to bfloat16."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from hlow.hlo.dtypes import BF16, F32
from hlow.hlo.formulas.expression import Term
from hlow.hlo.sizes import greatest

_SMALL_PRODUCT = 16**3  # multiplications. Up to here rounding costs more than it saves.


def _rounded(x: Term) -> Term:
    return x.to(BF16) if x.dtype is F32 else x


class Precision(NamedTuple):
    bf16_matmuls: bool
    bf16_convolutions: bool

    @staticmethod
    def current() -> Precision:
        """`set_float32_matmul_precision("medium")` shows here too. Every compiled call asks, so be quick."""
        setting = torch._C._get_fp32_precision_getter
        return Precision(setting("mkldnn", "matmul") == "bf16", setting("mkldnn", "conv") == "bf16")

    def of_matmul(self, x: Term, y: Term) -> tuple[Term, Term]:
        """The factors of x @ y."""
        if self.bf16_matmuls and math.prod(map(greatest, (*x.dims, y.dims[-1]))) > _SMALL_PRODUCT:
            return _rounded(x), _rounded(y)
        return x, y

    def of_convolution(self, x: Term) -> Term:
        return _rounded(x) if self.bf16_convolutions else x
