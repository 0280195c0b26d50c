"""Calls of `hlow.jit` with many jax Arrays, whose views are kept from call to call."""

import gc
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hlow
from hlow.frameworks.jax import views

SIZE = 1 << 14  # Large enough to be overwritten when donated.


def weights(dtype=np.float32, count=36):
    return [jnp.full(4, n % 6, dtype) for n in range(count)]


def total(weights, x):
    return x + sum(w.astype(np.float32).sum() for w in weights)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, jnp.int4])
def test_each_call_sees_its_own_arrays(dtype):
    function, arrays = hlow.jit(total), [w.astype(dtype) for w in weights(np.int8)]
    for step in range(20):
        if step in (5, 6, 13):
            arrays[step % 12] = jnp.full(4, step % 7, dtype)
        expected = sum(np.asarray(w, np.float64).sum() for w in arrays) + step
        assert_array_equal(function(arrays, jnp.float32(step)), expected)


def test_steady_arrays_are_asked_for_their_memory_once(monkeypatch):
    function, arrays, kept = hlow.jit(total), weights(), []
    original = views._Kept
    monkeypatch.setattr(views, "_Kept", lambda *fields: kept.append(fields) or original(*fields))
    for step in range(6):
        function(arrays, jnp.float32(step))
    ((_, steady, *_),) = kept
    assert len(steady) == len(arrays)


def test_a_steady_call_runs_no_python_function_for_each_array():
    def python_calls(arrays):
        function, events = hlow.jit(total), []
        for _ in range(3):
            function(arrays, np.float32(0))
        gc.collect()  # JAX has a Python hook on collections.
        sys.setprofile(lambda frame, event, argument: events.append(event))
        function(arrays, np.float32(0))
        sys.setprofile(None)
        return events.count("call")

    assert python_calls(weights(jnp.bfloat16, 36)) == python_calls(weights(jnp.bfloat16, 72)) < 12


@pytest.mark.parametrize("calls", [1, 4])
def test_a_deleted_array_is_refused_and_nothing_donated_is_lost(calls):
    function, arrays, x = hlow.jit(total, donate_argnums=1), weights(), np.zeros(SIZE, np.float32)
    for _ in range(calls):
        x = function(arrays, x)
    arrays[3].delete()
    with pytest.raises(hlow.HlowError, match="deleted"):
        function(arrays, x)
    assert_array_equal(x, np.full(SIZE, calls * 4 * 90))


def test_kept_views_go_like_spare_memory():
    function, arrays = hlow.jit(total), weights()
    for _ in range(4):
        function(arrays, np.float32(0))
    first = weakref.ref(arrays[0])
    del arrays
    jax.clear_caches()
    gc.collect()
    assert first() is None
