"""What every module satisfies, so that no later step has to check it.

- Shapes are within the limits, and a node's shape is the one that its op infers.
- A node has the operands and attributes that its op takes, with elements of a kind that it takes.
- A computation's parameters are numbered from 0, and it reaches no others.
- Calls nest no deeper than the limit, and aliases join arrays of one size.

Cycles cannot be built, since a node is made after its operands.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from hlow.errors import HlowError
from hlow.hlo import dtypes, limits, ops
from hlow.hlo.inference.arrays import ShapeError, require
from hlow.hlo.ir import Attrs, Computation, Module, Node, Op
from hlow.hlo.layouts import JOINED
from hlow.hlo.shapes import ArrayShape, Shape, TupleShape, subshape
from hlow.hlo.sizes import Size

_OF_PADDED_MODULES = (ops.MASK, ops.SPLIT_ROWS, ops.MERGE_ROWS, ops.FUSION)


def verify(module: Module) -> None:
    for computation in module.computations:
        for node in computation.nodes:
            try:
                check_node(node)
            except ShapeError as error:
                raise HlowError(f"in {computation.name}, {node}{_origin(node)}: {error}") from None
    check_module(module)


def check_module(module: Module) -> None:
    """All but the checks of single nodes, for a reader that has made those as it went."""
    depths: dict[Computation, int] = {}
    for computation in module.computations:
        _check_parameters(computation)
        depths[computation] = 1 + max([0, *map(depths.__getitem__, computation.callees)])
        if depths[computation] > limits.MAX_CALL_DEPTH:
            raise HlowError(f"calls in {computation.name} nest more than {limits.MAX_CALL_DEPTH} deep")
    _check_aliases(module)


def check_node(node: Node) -> None:
    """Raise a ShapeError, to which the caller adds the place, unless the node fits its checked operands."""
    shape = node.shape
    if not node.operands or shape is not node.operands[0].shape:
        check_shape(shape)
    inferred = infer_shape(node.op, node.operands, node.attrs, shape)
    if inferred is not shape and inferred != shape:
        raise ShapeError(f"{node.op} gives {inferred} here, not {shape}")


def infer_shape(op: Op, nodes: Sequence[Node], attrs: Attrs, declared: Shape | None) -> Shape:
    """The op's own rule, for operands and attributes that nobody has vouched for."""
    operands = [operand.shape for operand in nodes]
    if op.arity is not None and len(operands) != op.arity:
        raise ShapeError(f"{op} takes {op.arity} operand{'s' * (op.arity != 1)}, not {len(operands)}")
    for name in op.attribute_names:
        if name not in attrs:
            raise ShapeError(f"{op} needs the attribute {name}")
    if ops.TUPLES not in op.traits:
        for operand in operands:
            if isinstance(operand, TupleShape) or (operand.dtype is dtypes.TOKEN and op is not ops.AFTER_ALL):
                raise ShapeError(f"{op} takes arrays, not {operand}")
            if op.kinds and operand.dtype.kind not in op.kinds:
                raise ShapeError(f"{op} does not take elements of type {operand.dtype}")
    return op.infer(operands, attrs, declared)


def check_shape(shape: Shape) -> None:
    if isinstance(shape, ArrayShape):
        _check_array(shape)
        return
    level, count = [shape], 0
    for _ in range(limits.MAX_TUPLE_DEPTH):
        count += sum(len(each.elements) for each in level)
        require(count <= limits.MAX_TUPLE_LEAVES, f"a tuple has more than {limits.MAX_TUPLE_LEAVES} elements")
        elements = [element for each in level for element in each.elements]
        level = [element for element in elements if isinstance(element, TupleShape)]
        for element in elements:
            if isinstance(element, ArrayShape):
                _check_array(element)
        if not level:
            return
    raise ShapeError(f"tuples nest more than {limits.MAX_TUPLE_DEPTH} deep")


def _check_array(shape: ArrayShape) -> None:
    if len(shape.dims) > limits.MAX_RANK:
        raise ShapeError(f"an array has {len(shape.dims)} dimensions; the limit is {limits.MAX_RANK}")
    span = 1
    for size in shape.dims:
        if isinstance(size, Size):  # Padding checks its bound.
            continue
        if size < 0:
            raise ShapeError(f"{shape} has a negative dimension")
        span *= size or 1
    if span > limits.MAX_ELEMENTS:
        raise ShapeError(f"{shape} is too large: the limit is {limits.MAX_ELEMENTS:,} elements")
    if shape.dims and shape.dtype is dtypes.TOKEN:
        raise ShapeError("a token has no dimensions")
    if shape.tiles:
        _check_tiles(shape)


def _check_tiles(shape: ArrayShape) -> None:
    if sum(map(len, shape.tiles)) > limits.MAX_RANK:
        raise ShapeError(f"the tiles of {shape} have more than {limits.MAX_RANK} dimensions")
    for tile in shape.tiles:
        if not tile or tile[-1] == JOINED or any(side < 1 and side != JOINED for side in tile):
            raise ShapeError(f"a tile of {shape} must have positive sides, and may not end in *")


def _check_parameters(computation: Computation) -> None:
    numbers = [node.attrs["number"] for node in computation.nodes_of([ops.PARAMETER])]
    listed = all(node.op is ops.PARAMETER for node in computation.parameters)
    if not listed or numbers != list(range(len(computation.parameters))):
        raise HlowError(f"the parameters of {computation.name} must be numbered from 0, once each")


def _check_aliases(module: Module) -> None:
    parameters = module.entry.parameters
    for number in (*module.donors, *(alias.parameter for alias in module.aliases)):
        if not 0 <= number < len(parameters):
            raise HlowError(f"an alias or donor names parameter {number}, but there are {len(parameters)}")
    for alias in module.aliases:
        result = subshape(module.entry.root.shape, alias.output_path)
        argument = subshape(parameters[alias.parameter].shape, alias.parameter_path)
        if result is None or argument is None or not _same_size(result, argument):
            raise HlowError(
                f"result {list(alias.output_path)} ({result or 'missing'}) cannot alias parameter "
                f"{alias.parameter} {list(alias.parameter_path)} ({argument or 'missing'})"
            )
    outputs = {alias.output_path for alias in module.aliases}
    inputs = {(alias.parameter, alias.parameter_path) for alias in module.aliases}
    if not len(outputs) == len(inputs) == len(module.aliases):
        raise HlowError("a result or a parameter is in two aliases")


def _same_size(a: Shape, b: Shape) -> bool:
    return a.nbytes == b.nbytes if isinstance(a, ArrayShape) and isinstance(b, ArrayShape) else a == b


def check_runnable(module: Module) -> None:
    """Refuse a module that can be printed and optimised but not run, naming all that stops it."""
    problems = []
    if opaque := module.nodes_of([op for op in module.ops if ops.OPAQUE in op.traits]):
        problems.append(f"hlow cannot run these ops: {_list_by_op(opaque)}")
    if not module.varying and any(map(_needs_real_sizes, module.nodes_of(_OF_PADDED_MODULES))):
        problems.append(
            "this dump is of a program padded to its bounds: compile the program that it came from"
        )
    if elided := [node for node in module.nodes_of([ops.CONSTANT]) if node.attrs["value"] is None]:
        problems.append(
            f"the dump left out the values of {_list_by_op(elided)}. Dump it again with "
            "--xla_dump_large_constants in XLA_FLAGS, or print it with print_large_constants=True. "
            "For an optimised HloProto from TensorFlow, use the text instead"
        )
    if problems:
        raise HlowError("\n".join(problems))


def _needs_real_sizes(node: Node) -> bool:
    return node.op is not ops.FUSION or '"sizes": ["(' in node.attrs["backend_config"]


def _list_by_op(nodes: Iterable[Node]) -> str:
    groups: dict[str, list[Node]] = {}
    for node in nodes:
        groups.setdefault(node.op.name, []).append(node)
    return ", ".join(
        name + f" %{first.name}" * bool(first.name) + _origin(first) + f" and {len(rest)} more" * bool(rest)
        for name, (first, *rest) in groups.items()
    )


def _origin(node: Node) -> str:
    where = node.metadata
    return f" (from {where.source_file}:{where.source_line})" if where and where.source_file else ""
