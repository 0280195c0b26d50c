"""Each kind of grid kernel against XLA, on whole numbers so that any order of a sum is exact."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.grid_devices import DEVICES, lowered, run_on, xla_results
from support.oracle import assert_close, assert_identical
from support.random_contractions import whole

f32, f64, s32, bf16 = np.float32, np.float64, np.int32, jnp.bfloat16


def centred(axis):
    def function(x):
        y = jnp.abs(x - x.max(axis, keepdims=True)) % 3
        return y * y.sum(axis, keepdims=True)

    return function


def pool(x):
    return lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")


def in_order(x):
    """XLA keeps the order only of a short reduction."""
    return lax.reduce(x, x.dtype.type(0), lambda a, b: a * 3 + b, (1,))


PROGRAMS = {
    "map of vectors": (lambda x, y: x * y + 1, [(40, 256), (256,)], f32),
    "map of odd size": (lambda x, y: x * y + 1, [(41, 255), (41, 1)], f32),
    "map of bytes": (lambda x: (x[::-1] + x, x > 0), [(20000,)], np.int8),
    "map of halves": (lambda x: jnp.pad(x, 4)[:-8, 8:] + x, [(96, 128)], np.float16),
    "complex map": (lambda x: (x * x).T, [(40, 50)], np.complex128),
    "rows": (lambda x: x.sum(1), [(37, 1000)], f32),
    "short rows": (lambda x: x.sum(1), [(999, 21)], f64),
    "columns": (lambda x: x.sum(0), [(300, 260)], f32),
    "few columns": (lambda x: x.sum(0) * 2 + 1, [(9001, 5)], f32),
    "finished columns": (lambda x: x.sum(0) * 2 + 1, [(700, 40)], f32),
    "middle": (lambda x: x.sum(1), [(5, 70, 44)], s32),
    "outer and inner": (lambda x: x.sum((0, 2)), [(30, 7, 100)], f32),
    "everything": (lambda x: ((x * x).sum() + 1, x.max(), x + 1), [(70001,)], f32),
    "long chains": (lambda x: x.sum(0), [(9000, 288)], f32),
    "argmax of rows": (lambda x: x.argmax(1), [(9, 3000)], f64),
    "argmax of columns": (lambda x: x.argmin(0), [(2000, 24)], f32),
    "any": (lambda x: (x > 1).all(1) | (x < -1).any(1), [(70, 40)], f32),
    "complex sum": (lambda x: x.sum(1), [(3, 500)], np.complex128),
    "ordered reduction": (in_order, [(70, 30)], s32),
    "stages on rows": (centred(1), [(13, 600)], f32),
    "stages on short rows": (centred(1), [(1000, 10)], f32),
    "stages on columns": (centred(0), [(100, 90)], f32),
    "stages on the middle": (centred(1), [(6, 40, 36)], f32),
    "stages beyond shared memory": (centred(1), [(12, 7000)], f64),
    "stages on one long row": (centred(0), [(50000,)], f32),
    "window": (pool, [(2, 17, 19, 12)], f32),
    "matrix times vector": (lambda a, x, y: (a @ x + y, y @ a), [(200, 332), (332,), (200,)], f32),
    "transpose": (lambda x, y: x.T + y, [(70, 96), (96, 70)], f32),
    "batched transpose": (lambda x: x.transpose(1, 3, 0, 2), [(2, 3, 33, 65)], bf16),
    "scan of rows": (lambda x: jnp.cumsum(x, 1), [(19, 1500)], f32),
    "scan of odd rows": (lambda x: lax.cummax(x + jnp.arange(77) // 9, 1, reverse=True), [(50, 77)], s32),
    "scan of columns": (lambda x: jnp.cumsum(x, 0), [(50, 300)], f32),
    "long scan": (lambda x: jnp.cumsum(x), [(20011,)], f32),
    "long scan backwards": (lambda x: lax.cumsum(x, 0, reverse=True), [(4300, 3)], f64),
    "long concatenation": (lambda *xs: jnp.concatenate(xs), [(n % 5 + 1, 3) for n in range(70)], f32),
    "sum of many": (lambda *xs: sum(xs), [(9,)] * 70, f32),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", PROGRAMS)
def test_schedules_agree_with_xla(name, device):
    function, shapes, dtype = PROGRAMS[name]
    rng = np.random.default_rng(0)
    arguments = [whole(rng, shape, dtype) for shape in shapes]
    program = lowered(function, *arguments)
    got = run_on(device, program, arguments, donate=range(len(arguments)))
    assert_close(got, xla_results(program, arguments), tolerance=0)


def test_a_long_sum_keeps_its_digits():
    x = np.full((1 << 15, 32), 0.1, f32)
    (got,) = run_on("nvidia", lowered(lambda x: x.sum(0), x), [x])
    np.testing.assert_allclose(got, x.astype(f64).sum(0), rtol=1e-6)


SCATTERS = {
    "add rows": (lambda x, i, u: x.at[i].add(u), (30, 12), (200,), (200, 12), f32),
    "set": (lambda x, i, u: x.at[i].set(u), (30,), (7, 40), (7, 40), f32),
    "set few": (lambda x, i, u: x.at[i].set(u), (30, 70), (9,), (9, 70), f32),
    "two indices": (lambda x, i, u: x.at[i[0], :, i[1] // 4].add(u), (30, 3, 7), (2, 300), (300, 3), f64),
    "batched": (jax.vmap(lambda x, i, u: x.at[i].add(u)), (3, 30), (3, 90), (3, 90), f32),
    "count": (lambda x, i, u: x.at[i].add(u), (30,), (1000,), (1000,), s32),
    "largest": (lambda x, i, u: x.at[i].max(u), (30, 2), (100,), (100, 2), s32),
    "unique": (lambda x, i, u: x.at[i.argsort()].mul(u, unique_indices=True), (30, 8), (33,), (33, 8), f32),
    "overlapping": (
        lambda x, i, u: lax.scatter(x, i, u, lax.ScatterDimensionNumbers((1, 2), (), (0,))),
        (30, 5),
        (40, 1),
        (40, 4, 5),
        f32,
    ),
}


@pytest.mark.parametrize("device", ["nvidia", "plain"])
@pytest.mark.parametrize("name", SCATTERS)
def test_scatters_apply_their_updates_in_order(name, device):
    function, target, indices, updates, dtype = SCATTERS[name]
    rng = np.random.default_rng(0)
    x, u = ((rng.standard_normal(shape) * 100).astype(dtype) for shape in (target, updates))
    arguments = [x, rng.integers(-40, 40, indices).astype(s32), u]
    program = lowered(function, *arguments)
    assert_identical(run_on(device, program, arguments), xla_results(program, arguments))
