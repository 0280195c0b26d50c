"""Which matmuls have factors so narrow that one instruction can take several steps of their sum."""

from __future__ import annotations

from typing import NamedTuple

from hlow.hlo import ops
from hlow.hlo.dtypes import BF16, F32, S8, S16, S32, U8, DType
from hlow.hlo.ir import Node
from hlow.hlo.iteration import as_matmul, iteration
from hlow.target.machine import Machine


class Packing(NamedTuple):
    """The type of the parts in each factor's lanes."""

    left: DType
    right: DType

    @property
    def parts(self) -> int:
        return 32 // self.left.bits

    @property
    def needs_bias(self) -> bool:
        """x86 multiplies bytes only if just one of the two is signed."""
        return self.parts == 4 and self.left is self.right

    @property
    def biased(self) -> Packing:
        """For a left factor whose `SIGN_BITS` are flipped."""
        return self._replace(left=U8 if self.left is S8 else S8)


def _packing_for(machine: Machine, left: DType, right: DType, total: DType) -> Packing | None:
    """How best to pack factors that were widened from these types, if at all."""
    if total is F32:
        # Intel's cores have the instruction too, but it is slower there than two multiply-adds.
        pays = machine.has("avx512bf16") and machine.chip.startswith("znver")
        return Packing(BF16, BF16) if pays and left is right is BF16 else None
    if total is not S32 or not all(x.is_integer and x.bits <= 8 or x is S16 for x in (left, right)):
        return None
    if S16 in (left, right) or not (machine.has("avx512vnni") or machine.has("avxvnni")):
        return Packing(S16, S16)
    return Packing(U8 if left is U8 else S8, U8 if right is U8 else S8)


def packing_of(node: Node, machine: Machine) -> Packing | None:
    if not as_matmul(node) or iteration(node).sizes[-1] <= 2:
        return None
    left, right = (x.operands[0].dtype if x.op is ops.CONVERT else x.dtype for x in node.operands)
    return _packing_for(machine, left, right, node.dtype)
