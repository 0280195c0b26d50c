"""Packs a contraction's fixed operand, a constant or the same on every trip, as its kernel reads it.

    dot(x, w) -> dot(x, view(pack(reshape(w))))

`hoist` then takes the `pack` out of its loop, or `fold-weights` does it at compile time. The views stay.
"""

from __future__ import annotations

from hlow.hlo import build, dtypes, ops
from hlow.hlo.attributes import Padding
from hlow.hlo.ir import Computation, Module, Node
from hlow.hlo.iteration import CONTRACTIONS
from hlow.hlo.rewrite import rewrite_ops, weight_of
from hlow.hlo.shapes import ArrayShape, argsort
from hlow.hlo.sub_byte import is_sub_byte
from hlow.passes.decoding import WIDENED_BYTES
from hlow.passes.fold import rearranged_constant
from hlow.passes.layout.matmuls import as_matmul, unit_of
from hlow.passes.simplify.barriers import held_by_barrier
from hlow.passes.widening import unconverted, widens_exactly
from hlow.target.machine import Machine
from hlow.target.matrix_units import MatrixUnit, has_few_rows

_SHORT_ROW = 64
_MANY_ROWS = 256  # more than any rule takes for few


def _stored(x: Node, order: list[int]) -> Node:
    """x, read from a copy whose dimensions lie in this order."""
    return build.transpose(build.pack(x, order), argsort(order))


def _in_panels(node: Node, weights: Node, unit: MatrixUnit, machine: Machine, is_shared: bool) -> Node | None:
    """The right factor, stored as [columns / width][depth / parts][width][parts].

    Columns that do not divide into panels make one wide panel. A kernel then only copies runs of words out
    of it, and neither transposes nor interleaves them.
    """
    matmul = as_matmul(node)
    free = node.dot_dims.rhs_free(weights.rank) if node.op is ops.DOT else (node.conv_dims.kernel_output,)
    if not matmul or len(free) != 1:
        return None
    is_constant_batch = node.op is ops.DOT and rearranged_constant(weights)  # Its axes go with the depth's.
    if weights.array.size != matmul.depth * matmul.columns and not is_constant_batch:
        return None
    (column,) = free
    summed = node.dot_dims.rhs_contracting[-1] if node.op is ops.DOT else node.conv_dims.kernel_input
    # Dot products read narrow weights whose depth is adjacent as they lie, and that is quicker than panels.
    suits_dot_products = summed == weights.rank - 1 and has_few_rows(matmul.rows, matmul.depth)
    if suits_dot_products and weights.dtype is not node.dtype and not unit.tile_side:
        return None
    width = unit.panel_width(machine, matmul.rows, matmul.columns)
    if unit.parts > 1:
        width = min(width, matmul.columns)
    has_words = unit.parts > 1 and weights.dims[summed] % unit.parts == 0
    is_near = matmul.columns == width or weights.array.nbytes <= machine.l1_bytes // 2
    if matmul.columns % width:
        # A few rows, here or in another function, read the weights best as they came.
        has_many_rows = not is_shared and (unit.tile_side or not has_few_rows(matmul.rows, matmul.depth))
        if not has_many_rows or not has_words and column == weights.rank - 1:
            return None
        width = matmul.columns
    if is_near and not has_words:  # The kernel reads it where it lies.
        return None

    # The axes that are cut in two, each with the size of its inner half. Those halves go last.
    inner = {column: width, summed: unit.parts} if has_words else {column: width}
    sizes: list[int] = []
    place = []  # of each axis among the sizes, or of its outer half
    for axis, size in enumerate(weights.dims):
        place.append(len(sizes))
        sizes += [size // inner[axis], inner[axis]] if axis in inner else [size]
    depths = [place[axis] for axis in range(weights.rank) if axis != column]
    order = [place[column], *depths, *(place[axis] + 1 for axis in inner)]
    return build.reshape(_stored(build.reshape(weights, sizes), order), weights.dims)


def _in_whole_words(node: Node, machine: Machine) -> Node | None:
    """Gives a padded image of three colours a fourth, of zeros. Its words can then be read where they lie."""
    (image, kernel), dims = node.operands, node.conv_dims
    if node.op is not ops.CONVOLUTION or image.op is not ops.PAD or node.attrs["feature_group_count"] > 1:
        return None
    if not (missing := -kernel.dims[dims.kernel_input] % unit_of(node, machine).parts):
        return None

    def padded(x: Node, features: int) -> Node:
        edges = [Padding(high=missing * (axis == features)) for axis in range(x.rank)]
        return build.pad(x, build.constant(0, x.dtype), edges)

    return node.with_operands([padded(image, dims.input_feature), padded(kernel, dims.kernel_input)])


def _by_columns(node: Node, position: int, matrix: Node) -> Node | None:
    """Short rows times a vector: each would need its lanes added up, and columns do not."""
    if node.op is not ops.DOT or matrix.rank != 2 or node.operands[1 - position].rank != 1:
        return None
    dims, (rows, row_length) = node.dot_dims, matrix.dims
    sums_rows = (dims.rhs_contracting if position else dims.lhs_contracting) == (1,)
    return _stored(matrix, [1, 0]) if sums_rows and 4 < row_length <= min(rows, _SHORT_ROW) else None


def _with_many_rows(dot: Node) -> Node:
    """The dot that decides the layout of shared weights. A single row can stream its panels too."""
    (left, right), dims = dot.operands, dot.dot_dims
    free = dims.lhs_free(left.rank)
    sizes = [1 if axis in free else size for axis, size in enumerate(left.dims)]
    rows = build.parameter(0, ArrayShape(left.dtype, (*sizes, _MANY_ROWS)))
    return build.contraction_like(dot, rows, right)


def _arranged(node: Node, position: int, weights: Node, machine: Machine) -> Node | None:
    """What to read in place of the operand, whose values these weights have."""
    constant = rearranged_constant(weights)
    is_shared = bool(constant and (weight := weight_of(constant)) and weight.is_shared)
    if position and node.op is ops.DOT and is_shared:
        node = _with_many_rows(node)
    unit = unit_of(node, machine)
    taken = dtypes.BY_NAME[unit.right if position else unit.left]
    # A weight of 2 or 4 bits keeps its true size, since whoever chose that type is short of room.
    most_bytes = 0 if constant and weight_of(constant) and is_sub_byte(weights.dtype) else WIDENED_BYTES
    widens = weights.dtype is not taken and weights.array.size * taken.itemsize <= most_bytes
    if widens:
        weights = build.convert(weights, taken)
    arranged = _in_panels(node, weights, unit, machine, is_shared) if position else None
    arranged = arranged or _by_columns(node, position, weights)
    if widens:
        return arranged or build.pack(weights, range(weights.rank))
    return arranged and build.convert(arranged, node.operands[position].dtype)


def _unchanging(body: Computation) -> set[Node]:
    results = body.root.operands if body.root.op is ops.TUPLE else ()
    elements = [(n, x) for n, x in enumerate(results) if x.op is ops.GET_TUPLE_ELEMENT]
    return {x for n, x in elements if x.attrs["index"] == n and x.operands[0] is body.parameters[0]}


def _past_barrier(x: Node, unchanging: set[Node]) -> Node:
    """A checkpoint holds back a loop's weights too, though they stay in memory whatever it does."""
    held = held_by_barrier(x)
    return held if held in unchanging else x


def arrange_weights(module: Module, machine: Machine) -> Module:
    loops = module.nodes_of([ops.WHILE])
    unchanging = {node for loop in loops for node in _unchanging(loop.attrs["body"])}

    def fixed(x: Node) -> Node | None:
        """Weights that the program widens for a unit, as from s8 to bf16, are kept as they came."""
        narrow = unconverted(x)
        if narrow and widens_exactly(narrow.dtype, x.dtype):
            x = _past_barrier(narrow, unchanging)
        return x if x in unchanging or rearranged_constant(x) else None

    def rule(node: Node) -> Node | None:
        if fixed(node.operands[1]) and (wider := _in_whole_words(node, machine)):
            return wider
        operands = [_past_barrier(x, unchanging) for x in node.operands]
        unheld = node.with_operands(operands)
        for position, x in enumerate(unheld.operands):
            if weights := fixed(x):
                operands[position] = _arranged(unheld, position, weights, machine) or x
        return None if tuple(operands) == unheld.operands else node.with_operands(operands)

    return rewrite_ops(module, CONTRACTIONS, rule)
