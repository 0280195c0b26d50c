"""Arithmetic on complex arrays becomes arithmetic on their real and imaginary parts."""

from __future__ import annotations

from collections.abc import Callable

from hlow.hlo import build, ops
from hlow.hlo.formulas.expression import Term
from hlow.hlo.ir import Node, Op
from hlow.hlo.rewrite import Rule
from hlow.passes.expand import complex_math
from hlow.passes.expand.complex_math import Complex

_FUNCTIONS: dict[Op, Callable[..., Complex]] = {
    ops.ADD: complex_math.add,
    ops.SUBTRACT: complex_math.subtract,
    ops.MULTIPLY: complex_math.multiply,
    ops.DIVIDE: complex_math.divide,
    ops.NEGATE: complex_math.negate,
    ops.MAXIMUM: complex_math.maximum,
    ops.MINIMUM: complex_math.minimum,
    ops.CLAMP: complex_math.clamp,
    ops.SIGN: complex_math.sign,
    ops.SQRT: complex_math.sqrt,
    ops.RSQRT: complex_math.rsqrt,
    ops.CBRT: complex_math.cbrt,
    ops.EXPONENTIAL: complex_math.exp,
    ops.EXPONENTIAL_MINUS_ONE: complex_math.expm1,
    ops.LOG: complex_math.log,
    ops.LOG_PLUS_ONE: complex_math.log1p,
    ops.LOGISTIC: complex_math.logistic,
    ops.POWER: complex_math.power,
    ops.SINE: complex_math.sin,
    ops.COSINE: complex_math.cos,
    ops.TAN: complex_math.tan,
    ops.SINH: complex_math.sinh,
    ops.COSH: complex_math.cosh,
    ops.TANH: complex_math.tanh,
    ops.ASIN: complex_math.asin,
    ops.ACOS: complex_math.acos,
    ops.ATAN2: complex_math.atan2,
    ops.ASINH: complex_math.asinh,
    ops.ACOSH: complex_math.acosh,
    ops.ATANH: complex_math.atanh,
}


def split(x: Node) -> Complex:
    """The parts of a complex or real array."""
    if not x.dtype.is_complex:
        return Complex(Term(x), Term(build.full_like(x, 0)))
    if x.op is ops.COMPLEX:
        return Complex(*map(Term, x.operands))
    if x.op is ops.BROADCAST and x.operands[0].op in (ops.COMPLEX, ops.CONSTANT):
        parts = split(x.operands[0])
        return Complex(*(Term(build.broadcast(part.node, x.dims, x.attrs["dimensions"])) for part in parts))
    return Complex(Term(build.make(ops.REAL, x)), Term(build.make(ops.IMAG, x)))


def join(re: Term, im: Term) -> Node:
    return build.make(ops.COMPLEX, re.node, im.node)


def _function(node: Node) -> Node | None:
    return join(*_FUNCTIONS[node.op](*map(split, node.operands))) if node.dtype.is_complex else None


def _abs(node: Node) -> Node | None:
    (x,) = node.operands
    return complex_math.absolute(split(x)).node if x.dtype.is_complex else None


def _part(node: Node) -> Node | None:
    (x,) = node.operands
    if x.dtype.is_complex and x.op is not ops.COMPLEX:
        return None
    return split(x)[node.op is ops.IMAG].node


def _select(node: Node) -> Node | None:
    """Keeps a chain of arithmetic in parts where a select stands in the middle of it."""
    condition, x, y = node.operands
    if x.op is not ops.COMPLEX and y.op is not ops.COMPLEX:
        return None
    return join(*complex_math.choose(Term(condition), split(x), split(y)))


def _compare(node: Node) -> Node | None:
    x, y = node.operands
    if not x.dtype.is_complex:
        return None
    return complex_math.compare(node.attrs["direction"], split(x), split(y)).node


def _convert(node: Node) -> Node | None:
    (x,) = node.operands
    if node.dtype.is_complex:
        re, im = split(x if x.dtype.is_complex else build.convert(x, node.dtype.real))
        return join(re.to(node.dtype.real), im.to(node.dtype.real))
    return split(x).re.to(node.dtype).node if x.dtype.is_complex else None


def _iota(node: Node) -> Node | None:
    if not node.dtype.is_complex:
        return None
    return build.convert(build.iota(node.dims, node.attrs["dimension"], node.dtype.real), node.dtype)


RULES: dict[Op, Rule] = {
    **dict.fromkeys(_FUNCTIONS, _function),
    ops.ABS: _abs,
    ops.REAL: _part,
    ops.IMAG: _part,
    ops.SELECT: _select,
    ops.COMPARE: _compare,
    ops.CONVERT: _convert,
    ops.IOTA: _iota,
}
