"""Which contractions run as matmuls, in register tiles, and on which matrix unit."""

from __future__ import annotations

from itertools import pairwise

from hlow.hlo import dtypes, ops
from hlow.hlo.dtypes import DType
from hlow.hlo.ir import Node
from hlow.hlo.iteration import CONTRACTIONS, Matmul, iteration, matmul_of
from hlow.passes.decoding import decoder_of
from hlow.target.machine import Machine
from hlow.target.matrix_units import MATRIX_UNITS, MOST_JAMMED_ROWS, MULTIPLY_ADD, MatrixUnit, has_few_rows

# The least that pays for register tiles. A long, ungrouped sum pays with a column fewer.
_MIN_ROWS, _MIN_COLUMNS, _MIN_DEPTH, _MIN_PRODUCTS = 2, 4, 6, 1024
FEWEST_COLUMNS, _LONG_SUM = _MIN_COLUMNS - 1, 32
# The least that pays for a unit of tiles. With fewer rows, turning the right factor into panels costs more
# than vectors take to multiply by it, and with fewer products so does setting the tiles up.
_TILE_ROWS, _TILE_COLUMNS, _TILE_WORDS, _TILE_PRODUCTS = 12, 12, 8, 1 << 15


def as_matmul(node: Node) -> Matmul | None:
    """None unless the node is a contraction that reuses both operands enough to pay for register tiles."""
    if node.op not in CONTRACTIONS:
        return None
    if node.op is ops.CONVOLUTION and node.conv_dims.output_feature != node.rank - 1:
        return None  # Its vectors run along the rows of the image.
    matmul = matmul_of(node)
    is_long = matmul.depth >= _LONG_SUM and node.attrs.get("feature_group_count", 1) == 1
    min_columns = FEWEST_COLUMNS if is_long else _MIN_COLUMNS
    min_rows = 1 if node.op is ops.DOT and packed_panels(node.operands[1]) else _MIN_ROWS
    is_thin = matmul.rows < min_rows or matmul.columns < min_columns or matmul.depth < _MIN_DEPTH
    is_small = matmul.rows * matmul.columns * matmul.depth < _MIN_PRODUCTS
    return None if is_thin or is_small or decodes_for_few_rows(node) else matmul


def decodes_for_few_rows(node: Node) -> bool:
    """Whether vectors along the columns had better decode a weight for all rows at once than pack it."""
    if node.op is not ops.DOT or node.dot_dims.lhs_batch or matmul_of(node).rows > MOST_JAMMED_ROWS:
        return False
    right = node.operands[1]
    return right.rank - 1 not in node.dot_dims.rhs_contracting and bool(decoder_of(node, right))


def packed_panels(x: Node) -> Node | None:
    """Its memory, if that is as `weights.py` packs it. Only register tiles walk that in order."""
    while x.op is ops.CONVERT:
        x = x.operands[0]
    if x.op is not ops.RESHAPE or (view := x.operands[0]).op is not ops.TRANSPOSE:
        return None
    # The first axis counts panels. It joins a panel's columns, which are last but for the parts of a word.
    axes = view.attrs["dimensions"]
    has_panels = any(outer == 0 and inner >= max(view.rank - 2, 2) for outer, inner in pairwise(axes))
    return view.operands[0] if has_panels else None


def _holds(name: str, factor: DType) -> bool:
    """Whether the named type has every value of the factor's."""
    wide = dtypes.BY_NAME[name]
    if wide.kind == "signed" and factor.kind == "unsigned":
        return wide.bits > factor.bits
    return wide is factor or wide.is_integer and wide.kind == factor.kind and wide.bits >= factor.bits


def _fills_tiles(unit: MatrixUnit, node: Node, matmul: Matmul, machine: Machine) -> bool:
    # Weights that are shared with a product of many rows lie in this unit's panels, which it streams best.
    panels, width = packed_panels(node.operands[1]), unit.panel_width(machine, matmul.rows, matmul.columns)
    is_packed = panels is not None and panels.dims[-2:] == (width, unit.parts)
    return (
        (is_packed or matmul.rows >= _TILE_ROWS)
        and matmul.columns >= _TILE_COLUMNS
        and iteration(node).sizes[-1] >= _TILE_WORDS * unit.parts
        and matmul.rows * matmul.columns * matmul.depth >= _TILE_PRODUCTS
    )


def _suits(unit: MatrixUnit, node: Node, matmul: Matmul, machine: Machine) -> bool:
    # Decoding leaves floats wide in registers, and a few rows do not repay packing them into words again.
    if unit.is_float and unit.parts > 1 and matmul.rows < _TILE_ROWS and decoder_of(node, node.operands[1]):
        return False
    if unit.tile_side:
        return _fills_tiles(unit, node, matmul, machine)
    if unit.parts == 1:
        return True
    # The parts of a word come from the last axis of the sum. So short a one would leave words half empty,
    # and a sum of one word would leave no loop.
    fills_words = iteration(node).sizes[-1] > max(2, unit.parts // 2) and matmul.depth > unit.parts
    # A GEMV may run its vectors along the depth, which a unit of several rows cannot.
    is_thin = has_few_rows(matmul.rows, matmul.depth) or matmul.columns < unit.lanes(machine)
    return fills_words and not (unit.rows > 1 and is_thin)


def unit_of(node: Node, machine: Machine) -> MatrixUnit:
    """For a dot or a convolution whose result is of the type that it sums in."""
    left, right = (x.dtype for x in node.operands)
    if matmul := as_matmul(node):
        for unit in MATRIX_UNITS:
            takes_types = (
                unit.total == node.dtype.name and _holds(unit.left, left) and _holds(unit.right, right)
            )
            if takes_types and unit.is_on(machine) and _suits(unit, node, matmul, machine):
                return unit
    return MULTIPLY_ADD[node.dtype.name]
