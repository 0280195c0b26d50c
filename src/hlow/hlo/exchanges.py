"""The custom call that collectives are lowered to. It only moves blocks of bytes between devices.

| Kind       | Operand                   | Result, in a group of n                                |
|------------|---------------------------|--------------------------------------------------------|
| share      | a block                   | the n - 1 blocks of the others, in their order         |
| scatter    | a block for each device   | the n - 1 that the others have for this one            |
| gather     | a block                   | all n                                                  |
| complete   | n blocks, its own written | the same, in place, so that its own is not even copied |
| all-to-all | a block for each device   | all n that are for this one                            |
| permute    | a block                   | that of the device which is paired with this one       |
| rank       |                           | this device's rank, as a u32[]                         |

No device sends to itself, and a block that nobody sends is undefined.
"""

from __future__ import annotations

import json
from typing import NamedTuple

from hlow.errors import HlowError
from hlow.hlo import build, dtypes, ops
from hlow.hlo.attributes import Groups
from hlow.hlo.collectives import MAX_DEVICES
from hlow.hlo.custom_calls import EXCHANGE
from hlow.hlo.inference.arrays import require
from hlow.hlo.ir import Alias, Module, Node
from hlow.hlo.shapes import ArrayShape

SHARE, SCATTER, GATHER, COMPLETE = "share", "scatter", "gather", "complete"
ALL_TO_ALL, PERMUTE, RANK = "all-to-all", "permute", "rank"


def is_exchange(node: Node) -> bool:
    return node.op is ops.CUSTOM_CALL and node.attrs["target"] == EXCHANGE


def needs_devices(module: Module) -> bool:
    """Whether it has collectives or asks which device it is on, before lowering or after."""
    is_lowered = any(map(is_exchange, module.nodes_of([ops.CUSTOM_CALL])))
    return is_lowered or not module.ops.isdisjoint(ops.OF_SEVERAL_DEVICES)


class Exchange(NamedTuple):
    kind: str
    devices: int
    groups: Groups = ()  # of ranks; for a permute, pairs of a source and a target

    @property
    def width(self) -> int:
        """The size of the largest group."""
        return max(map(len, self.groups), default=1)

    def _block_counts(self) -> tuple[int, int]:
        """Of the operand and of the result."""
        n = self.width
        return {
            SHARE: (1, n - 1),
            SCATTER: (n, n - 1),
            GATHER: (1, n),
            COMPLETE: (n, n),
            ALL_TO_ALL: (n, n),
            PERMUTE: (1, 1),
        }[self.kind]

    def block_bytes(self, node: Node) -> int:
        return node.operands[0].array.nbytes // self._block_counts()[0]

    def call(self, shape: ArrayShape, *operands: Node) -> Node:
        """It counts as an effect, so that no pass makes it depend on a device's own data whether it runs."""
        return build.make(
            ops.CUSTOM_CALL,
            *operands,
            shape=shape,
            target=EXCHANGE,
            backend_config=json.dumps(self._asdict()),
            has_side_effect=self.kind != RANK,
            output_aliases=(Alias((), 0),) if self.kind == COMPLETE else (),
        )

    @staticmethod
    def of(node: Node) -> Exchange:
        """A dump may have been edited, so all that the kernels rely on is checked."""
        try:
            kind, devices, groups = Exchange(**json.loads(node.attrs["backend_config"]))
            exchange = Exchange(kind, devices, tuple(map(tuple, groups)))
            exchange._check(node)
        except (ValueError, TypeError, KeyError, HlowError):
            raise HlowError(f"{node}: this {EXCHANGE} is not one that hlow has written") from None
        return exchange

    def _check(self, node: Node) -> None:
        ranks = [rank for group in self.groups for rank in group]
        require(all(type(x) is int for x in (self.devices, *ranks)) and 0 < self.devices <= MAX_DEVICES, "")
        require(all(0 <= rank < self.devices for rank in ranks), "")
        if self.kind == RANK:
            return require(node.shape == ArrayShape(dtypes.U32) and not node.operands, "")
        listed = [target for _, target in self.groups] if self.kind == PERMUTE else ranks
        require(len(set(listed)) == len(listed), "")
        arrays = [*node.operands, node]
        require(len(node.operands) == 1 and node.has_effect and not any(x.is_tuple for x in arrays), "")
        block = self.block_bytes(node)
        require(block and [x.array.nbytes for x in arrays] == [n * block for n in self._block_counts()], "")
