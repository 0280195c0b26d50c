"""Which contractions run as matmuls, in register tiles."""

from __future__ import annotations

from hlow.hlo import ops
from hlow.hlo.ir import Node
from hlow.hlo.iteration import CONTRACTIONS, Matmul, matmul_of

# The least that pays for register tiles. A long, ungrouped sum pays with a column fewer.
_MIN_ROWS, _MIN_COLUMNS, _MIN_DEPTH, _MIN_PRODUCTS = 2, 4, 6, 1024
FEWEST_COLUMNS, _LONG_SUM = _MIN_COLUMNS - 1, 32


def as_matmul(node: Node) -> Matmul | None:
    """None unless the node is a contraction that reuses both operands enough to pay for register tiles."""
    if node.op not in CONTRACTIONS:
        return None
    if node.op is ops.CONVOLUTION and node.conv_dims.output_feature != node.rank - 1:
        return None  # Its vectors run along the rows of the image.
    matmul = matmul_of(node)
    is_long = matmul.depth >= _LONG_SUM and node.attrs.get("feature_group_count", 1) == 1
    min_columns = FEWEST_COLUMNS if is_long else _MIN_COLUMNS
    is_thin = matmul.rows < _MIN_ROWS or matmul.columns < min_columns or matmul.depth < _MIN_DEPTH
    return None if is_thin or matmul.rows * matmul.columns * matmul.depth < _MIN_PRODUCTS else matmul
