"""Code that knows the CPU by name, with XLA's CPU in the same process."""

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from jax.interpreters import mlir
from numpy.testing import assert_allclose, assert_array_equal

pytestmark = pytest.mark.filterwarnings("error")

VALUES = np.arange(4, dtype=np.float32)


@pytest.fixture
def x(plugin_device):
    return jax.device_put(VALUES, plugin_device)


def test_a_device_has_xla_s_names_and_still_shows_whose_it_is(plugin_device):
    theirs = jax.devices("cpu")[0]
    names = [(str(each), each.platform, each.device_kind, each.id) for each in (plugin_device, theirs)]
    assert names[0] == names[1]
    assert repr(plugin_device) == "HlowDevice(id=0, target=cpu)" and plugin_device != theirs


def test_each_compiler_runs_the_arrays_that_are_its_own(x):
    smallest = jax.jit(lambda x: (x + 1) * np.float32(1e-20) * (x[1] * 1e-20))  # XLA flushes subnormals.
    theirs = jax.device_put(x, jax.devices("cpu")[0])
    back = jax.device_put(theirs, x.device)
    for array, is_ours in [(x, True), (theirs, False), (back, True)] * 2:
        result = smallest(array)
        assert (result.device, bool(np.asarray(result).view(np.int32).all())) == (array.device, is_ours)


def test_platform_dependent_takes_the_cpu_s_branch(x):
    assert_allclose(jax.lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos), np.sin(VALUES), rtol=1e-6)


def test_an_artifact_for_the_cpu_is_called(x):
    exported = jax.export.export(jax.jit(jnp.cumsum), platforms=["cpu"])(VALUES)
    result = jax.export.deserialize(exported.serialize()).call(x)
    assert (result.device, result.tolist()) == (x.device, [0, 1, 3, 6])


def test_a_library_s_rule_for_the_cpu_is_used(x):
    triple = jax.extend.core.Primitive("triple")
    triple.def_abstract_eval(lambda x: x)
    mlir.register_lowering(triple, mlir.lower_fun(lambda x: x * 3, multiple_results=False), platform="cpu")
    assert_array_equal(jax.jit(triple.bind)(x), VALUES * 3)


@pytest.mark.parametrize("kind", ["pinned_host", "unpinned_host"])
def test_arrays_keep_their_kind_of_memory(x, kind):
    on_host = x.sharding.with_memory_kind(kind)
    put = jax.device_put(x, on_host)
    made = jax.jit(lambda x: x * 2, out_shardings=on_host)(x)
    fetched = jax.jit(lambda y: jax.device_put(y, x.sharding) + 1, out_shardings=x.sharding)(made)
    kinds = [each.addressable_data(0).sharding.memory_kind for each in (put, made, fetched)]
    assert kinds == [kind, kind, "device"]
    assert_array_equal([put, made, fetched], [VALUES, VALUES * 2, VALUES * 2 + 1])


def test_a_tensor_outlives_the_array_that_lent_it(x):
    y = x + 1
    view = np.from_dlpack(y)
    y.delete()
    _ = [x + 5 for _ in range(8)]
    assert_array_equal(view, VALUES + 1)


def test_running_out_of_memory_has_its_own_code(x):
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED.*needs 4,000,000,000,"):
        jnp.broadcast_to(x[0], (10**6, 10**6))
