"""Which functions LLVM is asked to compile, and that no cache or level of it changes a bit."""

from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.decisions import AVX2, AVX512, MANY_CORES, ZEN_5, Decisions, array

import hlow
from hlow.backends.cpu import build, linkage, objects
from hlow.kernel.math import calls
from hlow.plan.cold import cold_kernels, mostly_calls
from hlow.toolchain import llvm_driver


@pytest.fixture
def compiled(monkeypatch):
    """The text of each request since the list was last cleared. This process starts out knowing no code."""
    hlow.compile("ROOT x = f32[] parameter(0)")  # The runtime is compiled here.
    texts = []

    def run(request, original=llvm_driver.run):
        texts.append(request.text)
        return original(request)

    monkeypatch.setattr(llvm_driver, "run", run)
    monkeypatch.setenv("HLOW_THREADS", "1")
    forget(monkeypatch)
    return texts


def forget(monkeypatch):
    monkeypatch.setattr(objects, "_RECENT", OrderedDict())
    monkeypatch.setattr(linkage, "_SHARED", {})


def executable(function, *arguments):
    return hlow.compile(jax.jit(function).lower(*arguments).as_text())


def functions_in(texts):
    return sum(text.count("\ndefine ") for text in texts)


WIDTHS = [40 + 24 * n for n in range(17)]
RANDOM = np.random.default_rng(0)
LAYERS = [RANDOM.normal(0, 0.1, shape).astype(np.float32) for shape in zip(WIDTHS, WIDTHS[1:])]
INPUT = RANDOM.normal(size=(96, WIDTHS[0])).astype(np.float32)


def network(xp, edited=None):
    def run(x, *layers):
        results = []
        for number, weights in enumerate(layers):
            results.append(x := (xp.sin if number == edited else xp.tanh)(x @ weights))
        return results

    return run


def run_network(edited=None):
    results = executable(network(jnp, edited), INPUT, *LAYERS)(INPUT, *LAYERS)
    np.testing.assert_allclose(results[-1], network(np, edited)(INPUT.astype(float), *LAYERS)[-1], atol=2e-4)
    return [x.tobytes() for x in results]


@pytest.mark.parametrize("in_a_new_process", [False, True])
def test_editing_one_layer_compiles_little_and_changes_no_bit(
    compiled, in_a_new_process, monkeypatch, tmp_path
):
    expected = run_network(edited=5)
    whole = functions_in(compiled)
    forget(monkeypatch)
    if in_a_new_process:
        monkeypatch.setenv("HLOW_CACHE_DIR", str(tmp_path / "cache"))
    run_network()
    if in_a_new_process:
        forget(monkeypatch)
    compiled.clear()
    assert run_network(edited=5) == expected
    assert 0 < functions_in(compiled) <= whole // 3


def test_a_matmul_of_another_size_reuses_the_microkernel(compiled):
    for depth in (100, 101):
        compiled.clear()
        x, y = RANDOM.normal(size=(96, depth)).astype("f4"), RANDOM.normal(size=(depth, 64)).astype("f4")
        np.testing.assert_allclose(executable(jnp.dot, x, y)(x, y), x.astype(float) @ y, atol=1e-4)
        assert any("define void @matmul" in text for text in compiled) == (depth == 100)


@pytest.mark.parametrize(("machine", "count"), [(AVX2, 2), (AVX512, 2), (ZEN_5, 1)])
def test_a_ragged_panel_shares_a_microkernel_where_masks_are_free(machine, count):
    code = Decisions(jnp.dot, array(96, 64), array(64, 125), machine=machine).code
    assert code.count("function @matmul") == count


def test_a_saved_file_holds_nothing_of_other_programs(compiled, tmp_path, monkeypatch):
    def saved(name):
        executable(network(jnp), INPUT, *LAYERS[:4]).save(tmp_path / name)
        return (tmp_path / name).read_bytes()

    run_network(edited=1)
    after_another = saved("after.hlow")
    forget(monkeypatch)
    assert saved("alone.hlow") == after_another


def step(x, rate):
    """A little work on a few numbers, which a large array then needs."""
    return jnp.tanh(x) * jnp.sort(jnp.exp(jnp.cos(rate)) / (1 + rate * rate))[0]


@pytest.mark.parametrize("machine", [AVX512, MANY_CORES], ids=["2 cores", "64 cores"])
@pytest.mark.parametrize(("size", "count"), [(1 << 23, 1), (1 << 8, 0)])
def test_only_a_kernel_that_hardly_counts_is_cold(size, count, machine):
    plan = Decisions(step, array(size), array(5), machine=machine).plan
    assert [node.array.size for node in cold_kernels(plan)] == [5] * count


@pytest.mark.parametrize(
    ("function", "size", "is_cold"),
    [(jnp.dot, 512, True), (jnp.dot, 16, False), (lambda x, y: jax.nn.softmax(x @ y), 256, False)],
)
def test_a_kernel_whose_microkernel_does_the_work_is_cold(function, size, is_cold):
    (run,) = Decisions(function, array(size, size), array(size, size), machine=AVX512).runs
    assert mostly_calls(run.schedule, AVX512) == is_cold


def test_a_small_kernel_in_a_loop_is_not_cold():
    def looped(x, rate):
        rate = jax.lax.while_loop(lambda r: r[0] < 9, lambda r: r + jnp.exp(jnp.cos(r)), rate)
        return jnp.tanh(x) * rate[0]

    assert not cold_kernels(Decisions(looped, array(1 << 23), array(5), machine=AVX512).plan)


def test_cold_code_gives_the_bits_of_hot_code(monkeypatch):
    expected = run_network()
    monkeypatch.setattr(build, "cold_kernels", lambda plan: {run.node for run in plan.kernels})
    monkeypatch.setattr(build, "mostly_calls", lambda *_: True)
    assert run_network() == expected


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_much_used_math_function_is_called_and_gives_the_same_bits(compiled, dtype, monkeypatch):
    def chain(xp, x):
        for _ in range(24):
            x = xp.sin(x) + 0.5
        return x

    x = np.append(np.linspace(-9, 9, 1000), 1e9).astype(dtype)
    with jax.enable_x64(True):
        called = executable(lambda x: chain(jnp, x), x)(x)
        assert any(" @sin_" in text for text in compiled)
        monkeypatch.setattr(calls, "_INLINED_USES", 1000)
        assert executable(lambda x: chain(jnp, x), x)(x).tobytes() == called.tobytes()
    np.testing.assert_allclose(called, chain(np, x.astype(float)), rtol=8 * np.finfo(dtype).eps)
