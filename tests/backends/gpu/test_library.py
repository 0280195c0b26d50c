"""C programs link a GPU library, and run it on the stub drivers."""

from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from support import gpu_programs as programs
from support import stub_drivers
from support.gpu_libraries import MAIN, link_program, write_library
from support.gpu_programs import normal

import hlow
from hlow.cli.compile import compile_command
from hlow.errors import HlowError
from hlow.readers.source import Source
from hlow.readers.state import StateArray


@pytest.fixture(scope="module")
def stubs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stubs")
    return folder, stub_drivers.build(folder)


@pytest.fixture
def link(stubs, tmp_path):
    def link(program, target, suffix, main=MAIN):
        kind, library = target.partition(":")[0], str(tmp_path / f"model{suffix}")
        with stub_drivers.registering(stubs[0]):
            if isinstance(program, str):
                write_library(tmp_path, program, "--target", target, "-o", library)
            else:
                hlow.compile(program).save(tmp_path / "model.hlow")
                arguments = [str(tmp_path / "model.hlow"), "--target", target, "-o", library]
                CliRunner().invoke(compile_command, arguments, catch_exceptions=False)
        return link_program(Path(library), kind, stubs[0] / stub_drivers.LIBRARIES[kind], main, stubs[1])

    return link


def test_the_library_loads_the_code_that_suits_the_device(link):
    run, x = link(programs.LAYERS, "cuda:sm_80,sm_90", ".a"), normal(8, 8)
    for chip in ("sm_86", "sm_90"):
        np.testing.assert_allclose(run(x, STUB_CHIP=chip), programs.layers(x).ravel(), atol=1e-5)
    assert "model_load" in run(x, STUB_CHIP="sm_75")


@pytest.mark.parametrize(("target", "suffix"), [("cuda:sm_90", ".o"), ("rocm:gfx942", ".so")])
def test_a_cooperative_kernel_gets_as_many_blocks_as_fit(link, target, suffix):
    x = (np.arange(programs.TOTAL_SIZE) % 7).astype(np.float32)
    assert link(programs.TOTAL, target, suffix)(x) == [x.sum(dtype=np.float64)]


def test_loops(link):
    run, x = link(programs.loop("parameter(1)"), "rocm:gfx942", ".o"), normal(2048)
    for trips in (0, 3, 4):
        np.testing.assert_array_equal(run(x, np.int32(trips)), programs.looped(x, trips))
    np.testing.assert_array_equal(
        link(programs.loop("constant(41)"), "cuda:sm_90", ".o")(x), programs.looped(x, 41)
    )


def test_a_conditional(link):
    run, x = link(programs.choice("s32"), "cuda:sm_90", ".so"), normal(64)
    for selector, expected in ((0, np.sort(x)), (1, x[::-1]), (-1, x + x)):
        np.testing.assert_array_equal(run(x, np.int32(selector)), expected)


def test_random_numbers_and_checks(link):
    text = programs.module("""
        x = f32[] parameter(0)
        zero = f32[] constant(0)
        fine = pred[] compare(x, zero), direction=GT
        c = token[] custom-call(fine), custom_call_target="hlow_check", custom_call_has_side_effect=true
        ROOT r = f32[512] rng(zero, x), distribution=rng_uniform""")
    run = link(text, "cuda:sm_90", ".a")
    drawn = run(np.float32(4))
    assert len(np.unique(drawn)) > 500 and 0 <= drawn.min() < 0.1 and 3.9 < drawn.max() < 4
    assert run(np.float32(-1)).endswith("stream): -1")


def test_a_program_without_kernels(link):
    run, x = link(programs.module("ROOT x = f32[5] parameter(0)"), "cuda:sm_90", ".o"), normal(5)
    np.testing.assert_array_equal(run(x), x)


ADD = """HloModule add, symbols={n:1..4}, sizes={"n"}
sum { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
ENTRY e {
  w = f32[64,64] parameter(0)
  x = f32[$0,64] parameter(1)
  fine = pred[] parameter(2)
  zeros = f32[2500] parameter(3)
  total = f32[64] parameter(4)
  c = token[] custom-call(fine), custom_call_target="hlow_check", custom_call_has_side_effect=true
  y = f32[$0,64] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  zero = f32[] constant(0)
  added = f32[64] reduce(y, zero), dimensions={0}, to_apply=sum
  new = f32[64] add(total, added)
  ROOT r = (f32[64], f32[2500], f32[64]) tuple(total, zeros, new)
}"""
FIRST = """HloModule first, symbols={kept:0..64}, sizes={"kept"}
ENTRY e {
  w = f32[64,64] parameter(0)
  total = f32[64] parameter(1)
  y = f32[64] dot(total, w), lhs_contracting_dims={0}, rhs_contracting_dims={0}
  count = s32[] constant(5)
  first = f32[$0] set-dimension-size(y, count), dimensions={0}
  ROOT r = (f32[$0], f32[64]) tuple(first, total)
}"""
WITH_STATE = """
static void show(void *array, size_t n) {
  CHECK(READ(host, array, n, stream) || WAIT(stream) || !fwrite(host, n, 1, stdout));
}
int main(void) {
  void *context = 0;
  model_program program;
  size_t kept;
  CHECK(START(context) || CREATE_STREAM(&stream, 1));
  CHECK(MODEL_CONSTANT_BYTES > 1.5 * 64 * 64 * 4);
  CHECK(model_load(&program, blank(MODEL_CONSTANT_BYTES), stream));
  void *x = input(MODEL_ADD_IN0_MAX_BYTES), *yes = input(1), *no = input(1), *y = blank(256);
  void *state = input(MODEL_STATE_BYTES), *work = blank(MODEL_WORKSPACE_BYTES);
  CHECK(model_reset(state, stream));
  CHECK(model_add_run(&program, state, 5, x, yes, y, work, stream) != MODEL_BAD_SIZE);
  CHECK(model_add_run(&program, state, 3, x, yes, y, work, stream));
  CHECK(model_add_run(&program, state, 2, x, no, y, work, stream) != -1);
  CHECK(model_add_run(&program, state, 1, x, yes, y, work, stream));
  show(y, 256);
  CHECK(model_first_run(&program, state, y, &kept, work, stream));
  show(y, 4 * kept);
  show((char *)state + MODEL_STATE0_OFFSET, MODEL_STATE0_BYTES);
  return model_unload(&program);
}
"""


@pytest.mark.parametrize("target", ["cuda:sm_90", "rocm:gfx942"])
def test_functions_with_state_and_sizes(link, target):
    w, x, start = normal(64, 64), normal(4, 64), np.arange(64, dtype=np.float32)
    x[3] = np.nan
    state = StateArray.of("zeros", np.zeros(2500, np.float32)), StateArray.of("total", start)
    functions = {
        "add": Source("hlo", ADD, "add", (w,), state=state),
        "first": Source("hlo", FIRST, "first", (w,), state=state[1:]),
    }
    found = link(functions, target, ".o", WITH_STATE)(x, np.True_, np.False_, np.ones(4096, np.float32))
    assert not isinstance(found, str), found
    total = start + x[:3].sum(0) @ w
    expected = [*total, *((total + x[0] @ w) @ w)[:5], *np.zeros(2500)]
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    ("text", "target", "message"),
    [
        (programs.SQUARE, "cuda:sm_90+sim", "cannot be simulated"),
        (programs.SQUARE, "opencl:generic", "cannot write a library"),
        (programs.applying("unknown"), "cuda:sm_90", "cannot run custom-call unknown"),
    ],
    ids=["sim", "opencl", "fallback"],
)
def test_what_cannot_be_a_library(text, target, message, tmp_path):
    with pytest.raises(HlowError, match=message):
        write_library(tmp_path, text, "--target", target, "-o", str(tmp_path / "model.o"))
    assert [path.name for path in tmp_path.iterdir()] == ["model.hlo"]
