import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.decisions import Decisions

import hlow
from hlow.compiler.dump.plans import PlanView
from hlow.plan.thunks import While
from hlow.target import cpu


def repeated(step):
    return lambda x, trips: jax.lax.fori_loop(0, trips, lambda _, x: step(x), x)


def loops_of(plan):
    return [thunk for thunk in plan.all_thunks() if isinstance(thunk, While)]


def checked_plan(function, shape):
    x = np.random.default_rng(0).uniform(0.5, 1, shape).astype(np.float32)
    np.testing.assert_allclose(hlow.jit(function)(x, np.int32(3)), function(x, 3), rtol=1e-4, atol=1e-5)
    return Decisions(function, x, np.int32(3), machine=cpu.host()).plan


def well_conditioned(x):
    return x @ x.T + 20 * jnp.eye(len(x))


@pytest.mark.parametrize(
    ("step", "shape", "is_whole"),
    [
        pytest.param(jnp.tanh, 8, True, id="short trip"),
        pytest.param(jnp.tanh, 100_000, False, id="long trip"),
        pytest.param(lambda x: x + jax.lax.top_k(x, 2)[0][1], 100, True, id="top-k"),
        pytest.param(lambda x: jnp.linalg.cholesky(well_conditioned(x)), (9, 9), True, id="own kernel"),
        pytest.param(lambda x: x + jnp.linalg.eigvalsh(x + x.T), (9, 9), False, id="call of LAPACK"),
        pytest.param(lambda x: jnp.fft.irfft(jnp.fft.rfft(x)) / 2, 48, False, id="kernel with a table"),
    ],
)
def test_a_loop_is_one_function_if_its_trips_are_short_and_need_only_buffers(step, shape, is_whole):
    plan = checked_plan(repeated(step), shape)
    (loop,) = loops_of(plan)
    assert (loop.whole is not None) == is_whole
    assert ("as one function" in PlanView(plan).thunks_text()) == is_whole


def test_only_small_buffers_go_to_registers():
    (loop,) = loops_of(checked_plan(repeated(jnp.tanh), 64))
    assert sorted(buffer.nbytes for buffer in loop.state) == [4, 256]
    assert [buffer.nbytes for buffer in loop.state if buffer in loop.whole.in_registers] == [4]


def test_a_short_loop_inside_a_long_one_is_still_one_function():
    def nested(x, trips):
        return repeated(lambda x: jnp.tanh(x) + repeated(jnp.sin)(x[0], trips))(x, trips)

    outer, inner = loops_of(checked_plan(nested, 100_000))
    assert outer.whole is None and inner.whole is not None
