import numpy as np
import pytest
from support.expansion import check_against_reference, expanded, module_of, ops_in, run_expanded, whole

from hlow.hlo import build, ops
from hlow.hlo.attributes import WindowDim
from hlow.hlo.dtypes import F32
from hlow.hlo.shapes import ArrayShape


def gradient(window, direction="GE", initial=0):
    select = build.computation("select", [ArrayShape(F32)] * 2, lambda a, b: build.compare(direction, a, b))
    attrs = {"window": tuple(window), "select": select, "scatter": build.combiner(ops.ADD, F32)}
    return lambda x, source: build.make(
        ops.SELECT_AND_SCATTER, x, source, build.constant(initial, F32), **attrs
    )


def operands(seed, dims, window):
    return whole(seed, dims, F32, -2, 2), whole(seed + 1, [w.positions(n) for w, n in zip(window, dims)], F32)


@pytest.mark.parametrize("seed", range(60))
def test_random_windows_with_ties(seed):
    rng = np.random.default_rng(seed)
    dims = rng.integers(1, 9, rng.integers(1, 4)).tolist()
    window = [WindowDim(*rng.integers((1, 1, -1, -1), (6, 4, 4, 4)).tolist()) for _ in dims]
    body = gradient(window, ["GE", "GT", "LE"][seed % 3], initial=3)
    check_against_reference(body, *operands(seed, dims, window))


@pytest.mark.parametrize(
    ("size", "stride", "scatters"), [(2, 2, False), (3, 2, False), (3, 1, False), (6, 1, True)]
)
def test_only_heavy_overlap_needs_a_scatter(size, stride, scatters):
    window = [WindowDim(1), WindowDim(size, stride, 1, 1), WindowDim(size, stride, 1, 1)]
    arrays = operands(0, (2, 9, 8), window)
    check_against_reference(gradient(window, initial=1), *arrays)
    assert (ops.SCATTER in ops_in(expanded(module_of(gradient(window), *arrays)))) == scatters


def test_padding_never_wins():
    x, source = np.float32([-np.inf, -5]), np.float32([1, 2, 4, 8])
    assert run_expanded(gradient([WindowDim(2, 1, 2, 1)]), x, source).tolist() == [2, 12]
