"""Checks what schedules and emitters take for granted about a fusion's nests:

- They run along shared axes of the same extents, and use no variable of another nest.
- An access has an index for each dimension, and is in bounds or under a test.
- Operands are never written. Any other array is written by one nest, before a later one reads it, unless it
  is updated in place. Every result is written.
- What is stored is of its array's type, and a total's place does not move along what it sums.
- A product's factors are what its matrix unit takes.
"""

from __future__ import annotations

from hlow.errors import HlowError
from hlow.nests.forms import index_forms
from hlow.nests.ir import Array, Indices, Load, Nest, Nests, Packed, Product, Tests, inside


def verify_nests(found: Nests) -> None:
    readable = set(found.operands)
    shared = [variable.extent for variable in found.nests[0].tiled]
    for number, nest in enumerate(found.nests):
        try:
            _require([v.extent for v in nest.tiled] == shared, "its shared axes differ from the first nest's")
            _check(nest, readable)
        except HlowError as error:
            raise HlowError(f"invalid nest {number}: {error}") from None
    for result in found.results:
        _require(result in readable, f"no nest writes the result {result}")


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise HlowError(complaint)


def _check(nest: Nest, readable: set[Array]) -> None:
    own = set(nest.variables)
    used = nest.reduced.union(nest.serial, nest.tiled, *(form.variables for form in index_forms(nest)))
    _require(used <= own, f"it has no loop over {', '.join(sorted(map(str, used - own)))}")
    for expr in nest.expressions:
        if isinstance(expr, Load):
            _require(
                expr.array in readable or expr.array.is_updated, f"{expr.array} is read before it is written"
            )
            _check_access(expr.array, expr.indices, expr.tests)
        elif isinstance(expr, Product):
            _check_product(expr)
    for store in nest.stores:
        _require(store.value.dtype is store.array.shape.dtype, f"{store.array} is given {store.value.dtype}")
        _check_access(store.array, store.indices, store.tests)
    for reduction in nest.reductions:
        for array, value, initial in zip(reduction.arrays, reduction.values, reduction.initial, strict=True):
            _require(array.shape.dtype is value.dtype is initial.dtype, f"the total {array} mixes types")
            _check_access(array, reduction.indices, ())
            moves = array.address(reduction.indices).variables & nest.reduced
            _require(not moves, f"the total {array} moves along what it sums")
    for array, _ in nest.writes():
        _require(array not in readable, f"{array} is an operand, or is written twice")
        readable.add(array)


def _check_access(array: Array, indices: Indices, tests: Tests) -> None:
    _require(len(indices) == len(array.shape.dims), f"{array} has {len(indices)} indices")
    may_stray = any(inside(index, size) for index, size in zip(indices, array.shape.dims))
    _require(tests or not may_stray, f"an index of {array} may be out of bounds, and nothing tests it")


def _check_product(product: Product) -> None:
    unit = product.unit
    for factor, wanted in zip(product.args, (unit.left, unit.right)):
        given = (factor.part.name, len(factor.args)) if isinstance(factor, Packed) else (factor.dtype.name, 1)
        _require(given == (wanted, unit.parts), f"{unit} is given {given[1]} of {given[0]}")
