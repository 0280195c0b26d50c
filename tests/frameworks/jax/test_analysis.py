"""What JAX's tools say of a program that the plug-in has compiled."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxlib import xla_client
from numpy.testing import assert_allclose

import hlow
from hlow.compiler.lowering import Lowering
from hlow.readers.proto.messages import Messages

pytestmark = pytest.mark.filterwarnings("error")
X = np.linspace(0, 1, 48 * 32, dtype=np.float32).reshape(48, 32)


@pytest.fixture(autouse=True)
def on_hlow(plugin_device):
    with jax.default_device(plugin_device):
        yield


def layer(x):
    with jax.named_scope("attention"):
        return jax.nn.softmax(x @ x.T) @ x


def compiled(function, *arguments, **options):
    return jax.jit(lambda *x: function(*x), **options).lower(*arguments).compile()


def with_constants(function, x):
    """A newer jax would pass them as arguments."""
    return compiled(jax.export.export(jax.jit(function))(x).call, x)


PROGRAMS = {
    "fusions": layer,
    "packed weights": lambda x: jnp.tanh(x @ np.tile(X.T, 8)),
    "control flow": lambda x: jax.lax.scan(
        lambda c, row: (jax.lax.cond(c.sum() > 9, jnp.sin, jnp.exp, c) + row, c), x[0], x
    ),
    "libraries": lambda x: (jnp.sort(x), jnp.abs(jnp.fft.fft(x)), jax.lax.top_k(x, 3)[0]),
    "lapack": lambda x: jnp.linalg.solve(x[:32] + 40 * np.eye(32), x[:32]),
    "indexing": lambda x: x.at[(x[:, 0] * 40).astype(int)].add(x)[(x[0] * 99).astype(int)],
    "convolution": lambda x: jax.lax.conv(
        x.reshape(2, 3, 16, 16), x[:9, :12].reshape(4, 3, 3, 3), (1, 1), "SAME"
    ),
    "repeats": lambda x: [jnp.sin(x[n] * n) for n in range(12)],
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_optimised_hlo_is_the_program(name):
    program = with_constants(PROGRAMS[name], X)
    assert "fusion(" in program.as_text()
    xla_client.hlo.hlo_module_from_text(program.as_text())
    (module,) = program.runtime_executable().hlo_modules()
    found = hlow.compile(module.as_serialized_hlo_module_proto(), "reference")(X)
    for ours, shown in zip(jax.tree.leaves(program(X)), jax.tree.leaves(found), strict=True):
        assert_allclose(ours, shown, rtol=1e-4, atol=1e-4)


def test_the_passes_run_again_only_on_request_even_after_a_hit_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HLOW_CACHE_DIR", str(tmp_path))
    first = compiled(layer, X).as_text()
    runs, original = [], Lowering._before_fusion
    monkeypatch.setattr(Lowering, "_before_fusion", lambda *x: runs.append(x) or original(*x))
    again = compiled(layer, X)
    again(X), again.memory_analysis()
    assert not runs
    assert again.as_text() == first and again.cost_analysis() and len(runs) == 1
    line = layer.__code__.co_firstlineno + 2
    assert re.search(
        rf'op_name="[^"]*attention/dot_general" source_file="{__file__}" source_line={line}', first
    )


def test_the_hlo_has_the_settings_that_it_was_compiled_with(monkeypatch):
    def convolve(x):
        return jax.lax.conv(x, np.ones((64, 64, 3, 3), np.float32), (1, 1), "SAME")

    x = jax.ShapeDtypeStruct((4, 64, 32, 32), np.float32)
    exact = compiled(convolve, x)
    monkeypatch.setenv("HLOW_RELAXED", "1")
    assert compiled(convolve, x).cost_analysis()["flops"] != exact.cost_analysis()["flops"]
    assert "convolution(" in exact.as_text()


def test_compiler_options_can_ask_for_a_dump(tmp_path):
    compiled(layer, X, compiler_options={"xla_dump_to": str(tmp_path), "xla_dump_hlo_as_proto": True})
    assert list(tmp_path.glob("*/*.pb")) and all(
        each.is_dir() for each in tmp_path.iterdir()
    )  # none of XLA's


@pytest.mark.parametrize(
    "wrong, complaint",
    [
        ({"xla_dump_too": "."}, "No such compile option: 'xla_dump_too'"),
        ({"xla_dump_hlo_as_text": "so"}, "bool"),
    ],
)
def test_compiler_options_that_xla_would_refuse_are_refused(wrong, complaint):
    right = {"xla_cpu_enable_fast_math": False, "xla_backend_optimization_level": 1}
    assert_allclose(compiled(jnp.negative, X, compiler_options=right)(X), -X)
    with pytest.raises(jax.errors.JaxRuntimeError, match=complaint):
        compiled(jnp.negative, X, compiler_options=right | wrong)


def test_ctrl_c_stops_the_passes(monkeypatch):
    program, runs = compiled(layer, X), []

    def interrupted(*_):
        runs.append(None)
        assert len(runs) == 1
        raise KeyboardInterrupt

    monkeypatch.setattr(Lowering, "shown", interrupted)
    with pytest.raises(KeyboardInterrupt):
        program.as_text()
    assert len(runs) == 1


def test_costs_are_near_those_of_xla():
    lowered = jax.jit(layer).lower(X)
    with jax.default_device(jax.devices("cpu")[0]):
        xla = jax.jit(layer).lower(X).cost_analysis()
    before, after = lowered.cost_analysis(), lowered.compile().cost_analysis()
    assert (before["flops"], before["transcendentals"]) == (xla["flops"], xla["transcendentals"])
    assert after["flops"] == pytest.approx(xla["flops"], rel=0.02)
    assert 2 * X.nbytes <= after["bytes accessed"] < before["bytes accessed"] / 2


def test_flax_prints_the_flops_of_a_layer():
    table = nn.Dense(10).tabulate(jax.random.key(0), X, compute_flops=True, console_kwargs={"width": 200})
    assert str(48 * 10 * (2 * 32 + 1)) in table


def test_memory_counts_only_the_donations_that_were_taken():
    def step(x, y, z):
        return x + 1, y.sum(), jnp.sort(z @ z.T).max(0)

    program = compiled(step, X, X[:8], X, donate_argnums=0)
    memory, results = program.memory_analysis(), X.nbytes + 4 + 4 * 48
    assert (memory.argument_size_in_bytes, memory.output_size_in_bytes) == (2 * X.nbytes + 1024, results)
    assert memory.alias_size_in_bytes == X.nbytes and memory.temp_size_in_bytes >= 4 * 48 * 48
    assert memory.peak_memory_in_bytes == X.nbytes + 1024 + results + memory.temp_size_in_bytes
    assert "input_output_alias={ {0}: (0, {}, may-alias) }" in program.as_text()
    assert compiled(step, X, X[:8], X).memory_analysis().alias_size_in_bytes == 0


def test_the_size_of_the_code_includes_its_constants():
    weights = np.random.default_rng(0).random((256, 256), np.float32)
    size = with_constants(lambda x: x * weights, 1.0).memory_analysis().generated_code_size_in_bytes
    assert weights.nbytes < size < 1.2 * weights.nbytes


def test_host_memory_is_counted_apart():
    pinned = jnp.ones(1).sharding.with_memory_kind("pinned_host")
    program = compiled(lambda x: x[:8] * 2, X, out_shardings=pinned)
    memory = program.memory_analysis()
    assert (memory.argument_size_in_bytes, memory.host_argument_size_in_bytes) == (X.nbytes, 0)
    assert (memory.output_size_in_bytes, memory.host_output_size_in_bytes) == (0, 1024)


def test_live_arrays_and_the_memory_profile_follow_an_array(plugin_device):
    def profiled_sizes():
        profile = Messages({"Profile": "samples=2:*Sample", "Sample": "values=2:*"})["Profile"]
        return [x.values[1] for x in profile.FromString(plugin_device.client.heap_profile()).samples]

    array = jnp.arange(12_347.0) + 1
    assert any(x is array for x in jax.live_arrays("hlow")) and array.nbytes in profiled_sizes()
    array.delete()
    assert array.nbytes not in profiled_sizes()
