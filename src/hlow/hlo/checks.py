"""Run-time checks. A call in which one fails gives an error in place of its results, on every target."""

from __future__ import annotations

from hlow.hlo import build, dtypes, ops
from hlow.hlo.ir import Node
from hlow.hlo.shapes import ArrayShape

# As a custom call, a check survives text and protos. Its backend_config is the complaint.
CHECK = "hlow_check"


def require(holds: Node, complaint: str) -> Node:
    """A check that a pred[] is true. Nothing reads it, so list it in its computation's `keep`."""
    token = ArrayShape(dtypes.TOKEN)
    return build.make(
        ops.CUSTOM_CALL, holds, shape=token, target=CHECK, backend_config=complaint, has_side_effect=True
    )


def is_check(node: Node) -> bool:
    """Any other use of the target's name is an unknown custom call."""
    return (
        node.op is ops.CUSTOM_CALL
        and node.attrs["target"] == CHECK
        and node.shape == ArrayShape(dtypes.TOKEN)
        and [operand.shape for operand in node.operands] == [ArrayShape(dtypes.PRED)]
    )
