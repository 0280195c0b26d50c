"""Serialised executables and JAX's compilation cache. Those of several devices are in scripts."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jaxlib import xla_client
from numpy.testing import assert_allclose, assert_array_equal

from hlow.compiler import cache
from hlow.compiler.lowering import Lowering
from hlow.frameworks.jax.pjrt.tools import serialisation

X = np.linspace(0, 1, 32 * 32, dtype=np.float32).reshape(32, 32)
WEIGHTS = np.random.default_rng(0).standard_normal((32, 4096), np.float32)


@pytest.fixture(autouse=True)
def on_hlow(plugin_device):
    with jax.default_device(plugin_device):
        yield


@pytest.fixture
def compiles(monkeypatch):
    calls, original = [], Lowering.compile
    monkeypatch.setattr(Lowering, "compile", lambda *x: calls.append(x) or original(*x))
    return calls


@pytest.fixture(scope="module")
def program(plugin_device):
    with jax.default_device(plugin_device):
        return jax.jit(lambda x: (x + 1, jnp.tanh(x @ WEIGHTS)), donate_argnums=0).lower(X).compile()


def loaded_on(platform, stored):
    return deserialize_and_load(*stored, backend=platform, execution_devices=jax.devices(platform)[:1])


def load(data, device, options=None):
    return device.client.deserialize_executable(data, xla_client.DeviceList((device,)), options)


def test_loading_compiles_nothing_and_keeps_everything(program, plugin_device, compiles):
    again = loaded_on("hlow", serialize(program))
    twice = loaded_on("hlow", serialize(again))
    assert not compiles
    donated = jnp.array(X)
    assert_array_equal(twice(donated)[1], program(X)[1])
    assert donated.is_deleted() and twice.as_text() == program.as_text()
    assert str(twice.memory_analysis()) == str(program.memory_analysis())


CHANGES = {
    "relaxed": lambda patch: patch.setenv("HLOW_RELAXED", "1"),
    "target": lambda patch: patch.setenv("HLOW_TARGET", "cuda:sm_90+sim"),
    "hlow": lambda patch: patch.setattr(cache, "source_digest", lambda package: "another"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_was_made_for_something_else_is_compiled_again(change, plugin_device, compiles, monkeypatch):
    stored = serialize(jax.jit(lambda x: jnp.sin(x) * 2).lower(X).compile())
    key = xla_client.get_topology_for_devices([plugin_device]).fingerprint()
    compiles.clear()
    CHANGES[change](monkeypatch)
    again = loaded_on("hlow", stored)
    assert len(compiles) == 1 and xla_client.get_topology_for_devices([plugin_device]).fingerprint() != key
    assert_allclose(again(X), 2 * np.sin(X), rtol=1e-6)


def test_damage_anywhere_is_an_error(program, plugin_device):
    data = program.runtime_executable().serialize()
    start = data.index(b"\x89HLOW")
    places = [*range(start, start + 40), *np.random.default_rng(0).integers(start, len(data), 40)]
    flipped = [data[:n] + bytes([data[n] ^ 0x10]) + data[n + 1 :] for n in places]
    for damaged in [*flipped, *(data[:n] for n in places), data + b"more"]:
        with pytest.raises(jax.errors.JaxRuntimeError, match="hlow: this serialised executable"):
            load(damaged, plugin_device)


def test_neither_compiler_takes_the_executables_of_the_other(program, plugin_device):
    with jax.default_device(jax.devices("cpu")[0]):
        of_xla = jax.jit(jnp.sin).lower(X).compile()
    with pytest.raises(jax.errors.JaxRuntimeError, match="or XLA made it"):
        loaded_on("hlow", serialize(of_xla))
    with pytest.raises(jax.errors.JaxRuntimeError):
        loaded_on("cpu", serialize(program))


def test_callbacks_are_not_taken_from_another_process(plugin_device, monkeypatch):
    calling = jax.jit(lambda x: jax.pure_callback(np.cos, x, x)).lower(X).compile()
    data = calling.runtime_executable().serialize()
    (result,) = load(data, plugin_device).execute([jnp.array(X)])
    assert_array_equal(result, np.cos(X))
    monkeypatch.setattr(serialisation, "_SECRET", "another")
    for options in None, xla_client.CompileOptions():
        with pytest.raises(jax.errors.JaxRuntimeError, match="Python functions of another process"):
            load(data, plugin_device, options)


def test_no_key_is_worked_out_without_a_cache(monkeypatch):
    monkeypatch.setattr("jax._src.compilation_cache.get_cache_key", None)
    assert jax.jit(lambda x: x - 7)(9) == 2


SCRIPT = """
import glob, pathlib, pickle, re, sys
import jax, jax.numpy as jnp, numpy as np
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.sharding import NamedSharding, PartitionSpec as P
from hlow.compiler.lowering import Lowering

folder, scale = pathlib.Path(sys.argv[1]), float(sys.argv[2])
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_compilation_cache_dir", str(folder / "cache"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_raise_persistent_cache_errors", True)
compiles, original = [], Lowering.compile
Lowering.compile = lambda self, module: compiles.append(module.name) or original(self, module)

def model(x):
    with jax.named_scope("gram"):
        return jnp.tanh(x.T @ x)

def calling(x):
    return jax.pure_callback(lambda x: np.asarray(x) * np.float32(scale), x, x)

x = np.linspace(0, 1, 64, dtype=np.float32).reshape(8, 8)
mesh = jax.sharding.Mesh(np.array(jax.devices()[::-1]), "rows")
rows, last = jax.device_put(x, NamedSharding(mesh, P("rows"))), jax.device_put(x, jax.devices()[3])
np.testing.assert_allclose(jax.jit(calling)(x), scale * x)
file = folder / "saved"
if not file.exists():
    file.write_bytes(pickle.dumps(serialize(jax.jit(model).lower(rows).compile())))
loaded = deserialize_and_load(*pickle.loads(file.read_bytes()), execution_devices=list(mesh.devices))
for result in loaded(rows), jax.jit(model)(rows), jax.jit(model)(last):
    np.testing.assert_allclose(result, np.tanh(x.T @ x), rtol=1e-5)
assert result.device.id == 3
print(compiles.count("jit_model"))

if jax.devices()[0].client.platform_version != "cpu":
    text = loaded.as_text()
    assert re.search(r"f32.2,8.* parameter.0., sharding=.(devices=.4,1|mesh..rows.=4)", text), text
    assert re.search(r"%all-reduce.*gram/dot_general", text) and "num_partitions=4" in text, text
    assert loaded.memory_analysis().argument_size_in_bytes == x.nbytes // 4
    assert jax.jit(model).lower(rows).cost_analysis()["flops"] == 2 * 8**3
    with jax.profiler.trace(folder / str(scale)):
        loaded(rows).block_until_ready()
    data = jax.profiler.ProfileData.from_file(glob.glob(f"{folder}/{scale}/**/*.pb", recursive=True)[0])
    lines = {line.name: line for line in data.find_plane_with_name("/host:CPU").lines}
    for device in range(4):
        stats = [dict(event.stats) for event in lines[f"hlow device {device}"].events]
        assert {each["device_ordinal"] for each in stats} == {device}
        assert any(each.get("hlo_op", "").startswith("all-reduce") for each in stats)
"""


def test_a_fresh_process_on_several_devices_compiles_nothing_and_calls_its_own_functions(tmp_path):
    def compiles(platform, scale):
        command = [sys.executable, "-c", SCRIPT, tmp_path, str(scale)]
        variables = os.environ | {"JAX_PLATFORMS": platform, "HLOW_CACHE_DIR": ""}
        done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        return int(done.stdout)

    compiles("cpu", 1)  # XLA's entries are then in the same folder.
    (tmp_path / "saved").unlink()
    assert [compiles("hlow", 2), compiles("hlow", 3)] == [2, 0]
