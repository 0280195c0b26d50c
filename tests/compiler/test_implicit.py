"""Hidden random state and run-time checks, from Python and from C."""

import ctypes
import json
import os
from pathlib import Path

import jax
import numpy as np
import pytest
from support.gpu_targets import UNCHECKED
from support.shipping_tools import CROSS_TARGETS, need_target, tool

import hlow
from hlow.compiler import pipeline, programs, shipping
from hlow.passes.expand import expand

TARGETS = ["cpu", "reference", UNCHECKED, *CROSS_TARGETS]
CHECK = 'custom_call_target="hlow_check", custom_call_has_side_effect=true, backend_config='

DRAW = """ENTRY e {
  a = f32[] constant(0)
  b = f32[] constant(1)
  ROOT r = f32[64] rng(a, b), distribution=rng_uniform
}"""
# Counts down from n, and complains on the way.
COUNTDOWN = f"""
more {{
  i = s32[] parameter(0)
  zero = s32[] constant(0)
  ROOT p = pred[] compare(i, zero), direction=GT
}}
step {{
  i = s32[] parameter(0)
  five = s32[] constant(5)
  fine = pred[] compare(i, five), direction=NE
  c = token[] custom-call(fine), {CHECK}"it met five */"
  two = s32[] constant(2)
  ROOT j = s32[] subtract(i, two)
}}
ENTRY e {{
  n = s32[] parameter(0)
  ten = s32[] constant(10)
  small = pred[] compare(n, ten), direction=LT
  c = token[] custom-call(small), {CHECK}"too large"
  ROOT w = s32[] while(n), condition=more, body=step
}}"""
# The condition runs three times, and the body twice.
STATES = """
more {
  i = s32[] parameter(0)
  s = u64[2] rng-get-and-update-state(), delta=100
  two = s32[] constant(2)
  ROOT p = pred[] compare(i, two), direction=LT
}
advance {
  ROOT s = u64[2] rng-get-and-update-state(), delta=10
}
step {
  i = s32[] parameter(0)
  s = u64[2] call(), to_apply=advance
  one = s32[] constant(1)
  ROOT j = s32[] add(i, one)
}
ENTRY e {
  first = u64[2] rng-get-and-update-state(), delta=4
  zero = s32[] constant(0)
  w = s32[] while(zero), condition=more, body=step
  last = u64[2] rng-get-and-update-state(), delta=4
  ROOT t = (u64[2], u64[2]) tuple(first, last)
}"""


@pytest.fixture(autouse=True)
def unseeded():
    yield
    hlow.seed(None)


def compiled(text, target="cpu"):
    if target in CROSS_TARGETS:
        need_target(target)
    return hlow.compile(text, target)


def draws(executable, seed):
    hlow.seed(seed)
    return np.array([np.asarray(executable()) for _ in range(3)])


@pytest.mark.parametrize("target", TARGETS)
def test_each_call_draws_afresh_and_a_seed_repeats_on_every_target(target):
    drawn = draws(compiled(DRAW, target), 7)
    assert len(np.unique(drawn)) == drawn.size
    np.testing.assert_array_equal(drawn, draws(compiled(DRAW), 7))


def test_no_seed_and_nearby_seeds_share_no_numbers():
    executable = compiled(DRAW)
    rows = np.concatenate([draws(executable, seed) for seed in (None, None, 1, 2, -1)])
    assert len(np.unique(rows, axis=0)) == 15


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_repeat_its_parent():
    executable, (read, write) = compiled(DRAW), os.pipe()
    if (child := os.fork()) == 0:
        os.write(write, executable().tobytes())
        os._exit(0)
    assert os.read(read, 256) != executable().tobytes()
    assert os.waitpid(child, 0)[1] == 0


def test_jax_draws_afresh_too():
    draw = hlow.jit(lambda: jax.lax.rng_uniform(np.float32(0), np.float32(1), (64,)))
    assert len(np.unique(draws(draw, 0))) == 3 * 64


def test_a_seed_is_an_integer():
    with pytest.raises(hlow.HlowError, match="a seed must be an integer or None, not 1.5"):
        hlow.seed(1.5)


@pytest.mark.parametrize("target", ["cpu", "reference", UNCHECKED])
def test_the_state_advances_by_each_delta_in_turn(target):
    executable = compiled(STATES, target)
    (first, last), (again, _) = (map(np.asarray, executable()) for _ in range(2))
    assert (last - first).tolist() == [4 + 3 * 100 + 2 * 10, 0]
    assert again.tolist() != first.tolist()


def test_expansion_keeps_the_signature_and_the_fresh_numbers():
    text = str(expand(hlow.parse(DRAW)))
    assert " rng(" not in text
    assert len(np.unique(draws(compiled(text), 3))) == 3 * 64


@pytest.mark.parametrize("target", TARGETS)
def test_the_first_check_that_fails_is_the_error(target):
    executable = compiled(COUNTDOWN, target)
    assert [int(np.asarray(executable(np.int32(n)))) for n in (8, 3)] == [0, -1]
    for n, complaint in ((7, "it met five"), (12, "too large"), (11, "too large")):
        with pytest.raises(hlow.HlowError, match=complaint):
            executable(np.int32(n))


@pytest.mark.parametrize("target", [None, "reference"], ids=["its code", "its HLO"])
def test_saved_programs_draw_and_check(tmp_path, target):
    compiled(DRAW).save(tmp_path / "draw.hlow")
    np.testing.assert_array_equal(
        draws(hlow.load(tmp_path / "draw.hlow", target), 1), draws(compiled(DRAW), 1)
    )
    compiled(COUNTDOWN).save(tmp_path / "count.hlow")
    with pytest.raises(hlow.HlowError, match="too large"):
        hlow.load(tmp_path / "count.hlow", target)(12)


def write_library(text, path, target="cpu", freestanding=False):
    backend = pipeline.backend_for(target)
    program = programs.declared(hlow.parse(text), backend, {}, {})
    shipping.write_library(program, str(path), pipeline.options_for(backend), freestanding)


@pytest.mark.parametrize(
    "target, compiler, start",
    [("cpu", ["cc"], []), ("aarch64", ["aarch64-linux-gnu-gcc", "-static"], ["qemu-aarch64"])],
)
def test_c_libraries_draw_afresh_and_return_statuses(tmp_path, monkeypatch, target, compiler, start):
    monkeypatch.chdir(tmp_path)
    write_library(DRAW, "draw.a", target)
    write_library(COUNTDOWN, "count.o", target, freestanding=True)
    Path("main.c").write_text("""
        #include <stdio.h>
        #include "draw.h"
        #include "count.h"
        static char workspace[DRAW_WORKSPACE_BYTES(1) + COUNT_WORKSPACE_BYTES(1)];
        static int status(int32_t n) { int32_t left; return count_run(&n, &left, workspace, 1); }
        int main(void) {
            float drawn[5][DRAW_OUT0_COUNT];
            for (int n = 0; n < 5; n++) {
                if (n == 2) draw_seed(7);
                if (draw_run(drawn[n], workspace, 1)) return 1;
            }
            if (status(8) != 0 || status(7) != -1 || status(12) != -2) return 2;
            return fwrite(drawn, sizeof drawn, 1, stdout) != 1;
        }""")
    tool(*compiler, "-Wall", "-Werror", "main.c", "draw.a", "count.o", "-lm", "-lpthread", "-o", "main")
    drawn = np.frombuffer(tool(*start, "./main"), np.float32).reshape(5, 64)
    assert len(np.unique(drawn, axis=0)) == 5
    np.testing.assert_array_equal(drawn[2:], draws(compiled(DRAW), 7))
    assert "-2  too large" in Path("count.h").read_text()


def test_a_shared_library_exports_its_seed(tmp_path):
    write_library(DRAW, tmp_path / "draw.so")
    library, result, workspace = (
        ctypes.CDLL(tmp_path / "draw.so"),
        np.empty(64, np.float32),
        np.empty(1 << 16),
    )
    library.draw_seed(ctypes.c_uint64(7))
    assert library.draw_run(*(ctypes.c_void_p(x.ctypes.data) for x in (result, workspace)), 1) == 0
    np.testing.assert_array_equal(result, draws(compiled(DRAW), 7)[0])


def test_webassembly_exports_its_seed(tmp_path, monkeypatch):
    need_target("wasm32")
    monkeypatch.chdir(tmp_path)
    write_library(DRAW, "draw.wasm", "wasm32")
    script = """
        const code = new WebAssembly.Module(require("fs").readFileSync("draw.wasm"));
        const { memory, draw_run, draw_seed } = new WebAssembly.Instance(code).exports;
        const start = memory.grow(1) * 65536;
        draw_seed(7n);
        for (let n = 0; n < 3; n++) draw_run(start + 256 * n, start + 1024, 1);
        console.log(JSON.stringify([...new Float32Array(memory.buffer, start, 3 * 64)]));"""
    assert json.loads(tool("node", "-e", script)) == draws(compiled(DRAW), 7).ravel().tolist()
