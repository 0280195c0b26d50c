"""Python callbacks and `buffer_callback`: beside XLA, on several devices, and on another target."""

import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import buffer_callback
from numpy.testing import assert_array_equal

import hlow

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_a_buffer_callback_fills_its_results_in_place(plugin_device):
    def fill(context, results, x, total):
        assert context.stage == buffer_callback.ExecutionStage.EXECUTE
        assert (x.shape, x.ndim, x.dtype, x.writeable) == ((2, 3), 2, np.float32, False)
        assert np.shares_memory(np.asarray(total), np.asarray(results["total"]))
        np.asarray(results["total"])[...] += np.from_dlpack(x)
        np.asarray(results["flipped"])[...] = np.asarray(x).T

    types = {"flipped": X.T, "total": X}
    call = buffer_callback.buffer_callback(fill, types, input_output_aliases={1: 1})
    with jax.default_device(plugin_device):
        total = jnp.ones((2, 3))
        results = jax.jit(call)(X, total)
    assert_array_equal(results["flipped"], X.T)
    assert_array_equal([results["total"], total], [X + 1, np.ones((2, 3))])


def test_a_buffer_callback_cannot_change_an_operand(plugin_device):
    call = buffer_callback.buffer_callback(lambda context, out, x: np.asarray(x).fill(0), X)
    with jax.default_device(plugin_device), pytest.raises(jax.errors.JaxRuntimeError, match="read-only"):
        call(X)


def test_programs_for_xla_keep_their_own_calls(plugin_device):
    f = jax.jit(lambda x: jax.pure_callback(lambda y: np.asarray(y) * 2, x, x))
    for device in jax.devices("cpu")[0], plugin_device:
        x = jax.device_put(X, device)
        assert ("hlow" in f.lower(x).as_text()) == (device == plugin_device)
        assert_array_equal(f(x), 2 * X)
        with pytest.raises(hlow.HlowError, match="lowered for XLA|JAX_PLATFORMS=hlow"):
            hlow.compile(f.lower(x))  # It could be saved, and would then call another process's function.


def test_without_the_plugin_a_callback_asks_for_it():
    script = """if True:
        import hlow, jax, pytest
        with pytest.raises(hlow.HlowError, match="Python callback.*JAX_PLATFORMS=hlow"):
            hlow.compile(jax.jit(lambda x: jax.pure_callback(abs, x, x)).lower(1.0))
    """
    run(script, JAX_PLATFORMS="cpu")


def run(script, **settings):
    environment = os.environ | {"JAX_PLATFORMS": "hlow"} | settings
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


ON_FOUR_DEVICES = """
import json, jax, jax.numpy as jnp, numpy as np
from jax.experimental import buffer_callback, io_callback
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P, SingleDeviceSharding

mesh, seen, found = Mesh(jax.devices(), "d"), [], {}
x = jax.device_put(np.arange(8, dtype="f"), NamedSharding(mesh, P("d")))
by_shard = lambda f: jax.jit(jax.shard_map(f, mesh=mesh, in_specs=P("d"), out_specs=P("d"), check_vma=False))

def note(y):
    seen.append(np.asarray(y).tolist())
    return jnp.cumsum(y)  # a program inside a program

def show(name, result):
    jax.block_until_ready(result), jax.effects_barrier()
    found[name] = np.asarray(result).tolist(), list(seen) if name == "ordered" else sorted(seen)
    seen.clear()

def negate(context, out, y):
    np.asarray(out)[...] = -np.asarray(y)

def printing(y, **options):
    jax.debug.callback(note, y, **options)
    return y + 1

third = SingleDeviceSharding(jax.devices()[2])
show("whole", jax.jit(lambda y: jax.pure_callback(note, y, y * 2) + y)(x))
show("on one", jax.jit(lambda y: io_callback(note, y, y * 2, sharding=third) + y)(x))
show("ordered", jax.jit(lambda y: [io_callback(note, y, z, ordered=True) for z in (y + 9, y)][0])(x))
show("debug", jax.jit(printing)(x))
show("partitioned", jax.jit(lambda y: printing(y, partitioned=True))(x))
show("shards", by_shard(lambda y: jax.pure_callback(note, y, jax.lax.psum(y, "d") + y))(x))
show("pmap", jax.pmap(printing)(np.arange(8, dtype="f").reshape(4, 2)))
show("buffers", by_shard(lambda y: buffer_callback.buffer_callback(negate, y)(y))(x))
try:
    fail = lambda y: y if y[0] != 4 else 1 // 0
    by_shard(lambda y: jax.lax.psum(jax.pure_callback(fail, y, y), "d"))(x).block_until_ready()
except Exception as error:
    found["failure"] = str(error)
print(json.dumps(found))
"""


def test_on_several_devices():
    x, found = np.arange(8), json.loads(run(ON_FOUR_DEVICES, JAX_NUM_CPU_DEVICES="4"))
    shards = x.reshape(4, 2)
    sums = shards + shards.sum(0)
    expected = {  # the result, and what the callback was given
        "whole": (np.cumsum(2 * x) + x, [2 * x]),
        "on one": (np.cumsum(2 * x) + x, [2 * x]),
        "ordered": (np.cumsum(x + 9), [x + 9, x]),
        "debug": (x + 1, [x]),
        "partitioned": (x + 1, shards),
        "shards": (sums.cumsum(1).ravel(), sums),
        "pmap": (shards + 1, shards),
        "buffers": (-x, []),
    }
    assert "ZeroDivisionError" in found.pop("failure")
    assert found == {name: [np.asarray(part).tolist() for part in parts] for name, parts in expected.items()}


ON_ANOTHER_TARGET = """
import jax, numpy as np
from jax.experimental.buffer_callback import buffer_callback

@jax.jit
def f(x):
    jax.debug.print("{}", x, ordered=True)
    doubled = jax.pure_callback(lambda y: np.asarray(y) * 2, x, x)
    return buffer_callback(lambda context, out, y: np.copyto(np.asarray(out), np.asarray(y) + 1), x)(doubled)

print(f(np.int32([1, 2])), jax.devices()[0].platform)
"""


def test_on_another_target():
    assert run(ON_ANOTHER_TARGET, HLOW_TARGET="cuda:sm_80+sim") == "[1 2]\n[3 5] hlow\n"
