"""What a back end does not take runs on the CPU, and is reported."""

import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.oracle import assert_close, assert_identical
from support.plugins import install
from support.random_programs import random_case

import hlow
from hlow.backends import Runner
from hlow.backends.cpu.backend import CpuBackend
from hlow.cli import main
from hlow.compiler import pipeline

X = np.random.default_rng(0).normal(size=(5, 5)).astype(np.float32)


class OnDevice:
    copies_out = 0

    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        OnDevice.copies_out += 1
        return self.array.copy()


class DeviceRunner(Runner):
    def __init__(self, inner):
        self.inner = inner

    def adopt(self, value, shape):
        return value if isinstance(value, OnDevice) else None

    def run(self, arguments):
        return [OnDevice(x) for x in self.inner.run(tuple(getattr(x, "array", x) for x in arguments))]


class Picky(CpuBackend):
    lacks = ("sort", "sine", "custom-call")

    def supports(self, node):
        return node.op.name not in self.lacks

    def compile(self, module, options):
        assert all(node.op.name not in self.lacks for c in module.computations for node in c.nodes)
        return super().compile(module, options)

    def load(self, artifact, signature, options):
        return DeviceRunner(super().load(artifact, signature, options))


@pytest.fixture(autouse=True)
def picky(monkeypatch):
    install(monkeypatch, "picky", Picky)
    monkeypatch.setattr(OnDevice, "copies_out", 0)


def split(function, *arguments):
    lowered = jax.jit(function, keep_unused=True).lower(*arguments)
    with pytest.warns(hlow.FallbackWarning, match="picky leaves these ops of .* to the CPU"):
        return hlow.compile(lowered, "picky")


def test_only_what_the_cpu_reads_leaves_the_device():
    run = split(lambda x: jnp.sort(x * 2) + x @ x, X)
    result = run(X)
    assert run.fallbacks == ("sort f32",) and OnDevice.copies_out == 1
    assert_close(result.array, np.sort(X * 2) + X @ X)
    assert_close(run(OnDevice(X)).array, result.array)


def test_a_whole_program_is_not_reported(recwarn):
    assert hlow.compile(jax.jit(jnp.cos).lower(X), "picky").fallbacks == () and not recwarn


@pytest.mark.parametrize("trips, which", [(0, 0), (3, 0), (3, 1), (2, 2), (2, 7)])
def test_inside_loops_and_branches(trips, which):
    def function(x, trips, which):
        def body(n, x):
            x = jax.lax.cond(n % 2 == 0, jnp.sin, jnp.negative, x + 1)
            return jax.lax.switch(which, [jnp.sort, jnp.abs, jnp.transpose], x)

        return jax.lax.fori_loop(0, trips, body, x)

    arguments = X, np.int32(trips), np.int32(which)
    run = split(function, *arguments)
    result = np.asarray(run(*arguments))
    assert sorted(run.fallbacks) == ["sine f32", "sort f32"] and not np.shares_memory(result, X)
    assert_close(result, np.asarray(jax.jit(function)(*arguments)))


def test_lapack_calls_keep_their_layouts():
    a = np.random.default_rng(1).normal(size=(2, 24, 24)).astype(np.float32) + 8 * np.eye(
        24, dtype=np.float32
    )
    run = split(lambda a: jnp.linalg.solve(a, a[:, :, :3] + 1), a)
    np.testing.assert_allclose(run(a), np.linalg.solve(a, a[:, :, :3] + 1), atol=1e-4)


def test_effects_keep_their_order():
    seen = []
    hlow.register_custom_call("note", lambda x: seen.append(float(x)) or x)
    program = """x = f32[] parameter(0)
        y = f32[] add(x, x)
        a = f32[] custom-call(y), custom_call_target="note", custom_call_has_side_effect=true
        b = f32[] custom-call(x), custom_call_target="note", custom_call_has_side_effect=true
        ROOT z = f32[] negate(x)"""
    with pytest.warns(hlow.FallbackWarning, match=r"custom-call note \(2 times\)"):
        assert np.asarray(hlow.compile(program, "picky")(3.0)) == -3 and seen == [6, 3]


def test_a_split_program_comes_from_the_cache_and_still_warns(tmp_path, monkeypatch):
    monkeypatch.setenv("HLOW_CACHE_DIR", str(tmp_path))
    lowered = jax.jit(lambda x: jnp.sort(-x)).lower(X)
    for _ in range(2):
        with pytest.warns(hlow.FallbackWarning, match="sort f32"):
            assert_identical(np.asarray(hlow.compile(lowered, "picky")(X)), np.sort(-X))
        monkeypatch.setattr(pipeline, "runnable", None)


def test_declared_ops_and_types(monkeypatch):
    install(monkeypatch, "few", type("Few", (CpuBackend,), {"ops": {"add", "convert"}, "types": {"f32"}}))
    program = """x = f32[2] parameter(0)
        a = f32[2] add(x, x)
        b = f32[2] multiply(a, x)
        c = f64[2] convert(b)
        ROOT d = f64[2] add(c, c)"""
    with pytest.warns(hlow.FallbackWarning):
        run = hlow.compile(program, "few")
    assert run.fallbacks == ("multiply f32", "convert f32/f64", "add f64")
    assert run(np.float32([1, 3])).tolist() == [4, 36]


@pytest.mark.filterwarnings("ignore::hlow.FallbackWarning")
@pytest.mark.parametrize("seed", range(400, 416))
def test_any_cut_of_a_random_program_is_right(seed, monkeypatch):
    def supports(self, node):
        return zlib.crc32(f"{seed} {node.op.name} {node.shape}".encode()) % 6 > 0

    monkeypatch.setattr(Picky, "lacks", ())
    monkeypatch.setattr(Picky, "supports", supports)
    case = random_case(seed)
    results = hlow.compile(case.module, "picky")(*case.arguments)
    case.check(tuple(map(np.asarray, results)) if isinstance(results, tuple) else np.asarray(results))


@pytest.mark.parametrize("command", ["run", "compile"])
def test_the_commands_report_it_in_one_line(command, tmp_path, capsys):
    (tmp_path / "p.hlo").write_text("x = f32[2] parameter(0)\nROOT y = f32[2] sine(x)")
    assert main([command, str(tmp_path / "p.hlo"), "--target", "picky"]) == 0
    assert capsys.readouterr().err.startswith(
        "hlow: warning: picky leaves these ops of module to the CPU: sine f32\n"
    )
