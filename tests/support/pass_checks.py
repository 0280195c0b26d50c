"""Text in, text out checks of passes, which also compare values before and after on awkward inputs."""

import ml_dtypes
import numpy as np

from hlow.hlo import ops
from hlow.hlo.ir import Computation, Module, Node
from hlow.hlo.rewrite import relinked
from hlow.hlo.shapes import TupleShape
from hlow.hlo.verifier import verify
from hlow.readers import parse
from hlow.reference import evaluate


def module_of(entry, callees=""):
    """The module whose entry holds these lines. The last is its root."""
    *lines, last = entry.strip().splitlines()
    body = "\n".join([*lines, f"ROOT {last.strip()}"])
    return parse(f"HloModule m\n{callees}\nENTRY main {{\n{body}\n}}")


def anonymous_text(module):
    """Equal for modules that differ only in names and metadata."""
    done = {}
    for computation in module.computations:
        new = {}
        for node in computation.nodes:
            operands = tuple(new[operand] for operand in node.operands)
            new[node] = Node(node.op, node.shape, operands, relinked(node, done).attrs)
        parameters, effects = (
            [new[node] for node in part] for part in (computation.parameters, computation.effects)
        )
        done[computation] = Computation("c", parameters, new[computation.root], effects)
    return str(Module("m", done[module.entry]))


def awkward(shape, rng):
    """NaN, infinities, both zeros and extreme magnitudes, among small whole numbers."""
    if isinstance(shape, TupleShape):
        return tuple(awkward(element, rng) for element in shape.elements)
    dtype = shape.dtype
    if dtype.is_complex:
        value = np.empty(shape.dims, dtype.numpy)
        value.real, value.imag = (awkward(type(shape)(dtype.real, shape.dims), rng) for _ in range(2))
        return value
    if dtype.is_float:
        info = ml_dtypes.finfo(dtype.numpy)
        sizes = [
            0.0,
            0.0,
            np.inf,
            np.nan,
            *map(float, (info.max, info.smallest_normal, info.smallest_subnormal)),
        ]
        special = np.array([*sizes, *(-size for size in sizes)])
    elif dtype.is_integer:
        info = ml_dtypes.iinfo(dtype.numpy)
        special = np.array([info.min, info.max, info.max - 1, 0, 1, 2], dtype.numpy)
    else:
        special = np.array([False, True])
    with np.errstate(all="ignore"):
        extreme = rng.choice(special, shape.dims).astype(dtype.numpy)
        plain = rng.integers(-3, 8, shape.dims).astype(dtype.numpy)
    return np.where(rng.random(shape.dims) < rng.choice([0, 0.1, 0.5, 1]), extreme, plain)


def assert_identical(got, want):
    """Equal in every bit, except that any NaN stands for any other."""
    if isinstance(want, tuple):
        for pair in zip(got, want, strict=True):
            assert_identical(*pair)
        return
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.dtype.kind in "biu":
        np.testing.assert_array_equal(got, want)
        return
    got, want = (x.astype(np.complex128).reshape(-1).view(np.float64) for x in (got, want))
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got) & ~np.isnan(got), np.signbit(want) & ~np.isnan(want))


def run_with_log(module, arguments):
    """The result, and the operands of each call of the custom-call target `log`, in order."""
    calls = []

    def log(node, x):
        calls.append(np.array(x))
        return x

    return evaluate(module.entry, arguments, {"log": log}), tuple(calls)


def assert_same_values(before, after, trials=24):
    rng = np.random.default_rng(0)
    for _ in range(trials):
        arguments = [awkward(parameter.shape, rng) for parameter in before.entry.parameters]
        assert_identical(run_with_log(after, arguments), run_with_log(before, arguments))


def transformed(passes, module, trials=24):
    """The module after the passes, which must leave it valid and its values as they were."""
    result = module
    for run in passes:
        result = run(result)
        verify(result)
    assert_same_values(module, result, trials)
    return result


def check(passes, before, after=None, callees=""):
    """The passes turn the entry `before` into `after`, or leave it alone if there is none."""
    result = transformed(passes, module_of(before, callees))
    assert anonymous_text(result) == anonymous_text(module_of(after or before, callees))


def nodes_of(module, op=None):
    """The nodes of one op in all computations, or all but the parameters."""
    nodes = [node for computation in module.computations for node in computation.nodes]
    return [node for node in nodes if (node.op is op if op else node.op is not ops.PARAMETER)]
