"""A caller's arrays end with their real rows, and only a fusion knows to stay within those.

So whatever else would touch one, such as an FFT, a loop or an update in place, gets a copy with padding.
"""

from __future__ import annotations

import math

from hlow.hlo import build, ops
from hlow.hlo.attributes import Dims
from hlow.hlo.ir import Computation, Node, Varying
from hlow.hlo.iteration import has_loops, iteration, loop_limits
from hlow.hlo.rewrite import Code, copy_code, rewrite_nodes
from hlow.hlo.sizes import least
from hlow.passes.fusion.in_place import memory_of, targets_of


def partial_copy(x: Node, needed: Dims) -> Node:
    """A slice of everything, which fusion stores as it does any value that is needed in memory."""
    whole = build.make(ops.SLICE, x, starts=(0,) * x.rank, limits=x.dims, strides=(1,) * x.rank)
    return whole.with_attrs(loop_limits=needed)


def _copy_of(x: Node, rows: int) -> Node:
    return partial_copy(x, (rows, *x.dims[1:]))


def _elements(x: Node, rows: int) -> int:
    return rows * math.prod(x.dims[1:])


def _takes_whole(node: Node, position: int) -> bool:
    stays_within = has_loops(node) or "live_rows" in node.attrs and position == 0
    return not stays_within or position < len(targets_of(node))


def _is_read_by_loops_alone(x: Node, computation: Computation) -> bool:
    def stays_within(user: Node) -> bool:
        if user.op is ops.RESHAPE:
            return _is_read_by_loops_alone(user, computation)
        return not any(_takes_whole(user, n) for n, operand in enumerate(user.operands) if operand is x)

    return all(stays_within(user) for user in computation.users[x] if user is not computation.root)


def _writes_only(x: Node, elements: int) -> bool:
    """Whether its loops write just so many elements, from the first on."""
    if x.op is ops.MERGE_ROWS:
        axis, limits = x.attrs["dimension"], loop_limits(x)
        stop = axis + len(x.attrs["sizes"])
        written = [*limits[:axis], math.prod(limits[axis:stop]), *limits[stop:]]
    elif has_loops(x) and (axes := iteration(x).result) is not None:
        written = [loop_limits(x)[axis] for axis in axes]
    else:
        return False
    wide = [(limit, size) for limit, size in zip(written, x.dims) if size != 1]
    rest_is_whole = all(limit == size for limit, size in wide[1:])
    return bool(wide) and rest_is_whole and math.prod(limit for limit, _ in wide) == elements


def _with_short_parameters(entry: Computation, varying: Varying) -> Computation:
    parameters = list(entry.parameters)
    for n, rows in varying.parameter_rows.items():
        parameters[n] = parameters[n].with_attrs(live_elements=_elements(parameters[n], rows))
    copies = {parameters[n]: _copy_of(parameters[n], rows) for n, rows in varying.parameter_rows.items()}
    value, effects = copy_code(Code(entry.root, entry.effects), dict(zip(entry.parameters, parameters)))
    root = build.tuple_(build.arrays_of(value))

    def rule(node: Node) -> Node | None:
        operands = list(node.operands)
        for n, x in enumerate(node.operands):
            if memory_of(x) in copies and _takes_whole(node, n):
                operands[n] = build.reshape(copies[memory_of(x)], x.dims)
        return None if tuple(operands) == node.operands else node.with_operands(operands)

    return rewrite_nodes(Computation(entry.name, parameters, root, effects), rule)


def guard_short_arrays(entry: Computation, varying: Varying) -> Computation:
    """Gives `live_elements` to each node in a caller's memory, so that its loads test for the end."""
    entry = _with_short_parameters(entry, varying)
    results = list(entry.root.operands)
    sources = [memory_of(x) for x in results]
    for n, rows in varying.result_rows.items():
        x, source, elements = results[n], sources[n], _elements(results[n], rows)
        if least(rows) == x.dims[0] or not x.array.size:
            continue
        is_its_own = sources.count(source) == 1 and _is_read_by_loops_alone(source, entry)
        if not (is_its_own and _writes_only(source, elements)):
            results[n] = source = _copy_of(x, rows)
        source.attrs["live_elements"] = elements  # It has limits, so this pass or the last made it.
    return Computation(entry.name, entry.parameters, build.tuple_(results), entry.effects)
