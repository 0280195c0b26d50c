"""Builds a module from a function of nodes, expands it and evaluates it."""

import numpy as np

from hlow.hlo import build, dtypes
from hlow.hlo.ir import Module
from hlow.hlo.shapes import ArrayShape
from hlow.hlo.verifier import verify
from hlow.passes.expand import check_core, expand
from hlow.reference import evaluate


def module_of(body, *arrays):
    shapes = [ArrayShape(dtypes.from_numpy(array.dtype), array.shape) for array in arrays]
    return Module("test", build.computation("main", shapes, body))


def expanded(module):
    result = expand(module)
    verify(result)
    check_core(result)
    return result


def run_expanded(body, *arrays):
    return evaluate(expanded(module_of(body, *arrays)).entry, arrays)


def ops_in(module):
    return {node.op for computation in module.computations for node in computation.nodes}


def assert_close(got, want, tolerance=0.0):
    if isinstance(want, tuple):
        assert len(got) == len(want)
        for got_element, want_element in zip(got, want):
            assert_close(got_element, want_element, tolerance)
        return
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if tolerance:
        np.testing.assert_allclose(got.astype(complex), want.astype(complex), tolerance, tolerance)
    else:
        assert got.tobytes() == want.tobytes(), (got, want)


def check_against_reference(body, *arrays, tolerance=0.0):
    """The expanded program must give what the reference evaluator gives for the original."""
    assert_close(run_expanded(body, *arrays), evaluate(module_of(body, *arrays).entry, arrays), tolerance)


def whole(seed, dims, dtype, low=-4, high=5):
    """Small whole numbers, whose sums and products are exact in any order."""
    re, im = np.random.default_rng(seed).integers(low, high, (2, *dims))
    return np.asarray(re + 1j * im if dtype.is_complex else re).astype(dtype.numpy)
