"""C programs link a GPU library, and run it on the stub drivers."""

import subprocess

import numpy as np
import pytest
from click.testing import CliRunner
from support import gpu_programs as programs
from support import stub_drivers
from support.gpu_programs import normal

from hlow.cli.compile import compile_command
from hlow.errors import HlowError

PRELUDES = {
    "cuda": """
        int cuInit(unsigned), cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *);
        #define START(context) cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)
        #define CREATE_STREAM cuStreamCreate
        #define ALLOCATE cuMemAlloc_v2
        #define WRITE cuMemcpyHtoDAsync_v2
        #define READ cuMemcpyDtoHAsync_v2
        #define WAIT cuStreamSynchronize""",
    "rocm": """
        int hipInit(unsigned);
        #define START(context) hipInit(0) || context
        #define CREATE_STREAM hipStreamCreateWithFlags
        #define ALLOCATE hipMalloc
        #define WRITE hipMemcpyHtoDAsync
        #define READ hipMemcpyDtoHAsync
        #define WAIT hipStreamSynchronize""",
}

# Runs the model twice on the arrays of standard input, and writes its result.
MAIN = """
#include <stdio.h>
#include <stdlib.h>
#include "model.h"
int CREATE_STREAM(void **, unsigned), ALLOCATE(void **, size_t), WAIT(void *);
int WRITE(void *, const void *, size_t, void *), READ(void *, void *, size_t, void *);
#define CHECK(call) do { int s = (call); if (s) { fprintf(stderr, "%s: %d", #call, s); exit(1); } } while (0)
static void *stream;
static char host[1 << 20];
static void *blank(size_t n) { void *p; CHECK(ALLOCATE(&p, n ? n : 1)); return p; }
static void *input(size_t n) {
  void *p = blank(n);
  CHECK(fread(host, 1, n, stdin) != n || WRITE(p, host, n, stream) || WAIT(stream));
  return p;
}
int main(void) {
  void *context = 0;
  model_program program;
  CHECK(START(context) || CREATE_STREAM(&stream, 1));
  CHECK(model_load(&program, blank(MODEL_CONSTANT_BYTES), stream));
  void *x = input(MODEL_IN0_BYTES), *y = blank(MODEL_OUT0_BYTES), *workspace = blank(MODEL_WORKSPACE_BYTES);
#ifdef MODEL_IN1_BYTES
  void *second = input(MODEL_IN1_BYTES);
#define x x, second
#endif
  for (int n = 0; n < 2; n++) CHECK(model_run(&program, x, y, workspace, stream));
  CHECK(READ(host, y, MODEL_OUT0_BYTES, stream) || WAIT(stream) || model_unload(&program));
  return fwrite(host, MODEL_OUT0_BYTES, 1, stdout) != 1;
}
"""


@pytest.fixture(scope="module")
def stubs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stubs")
    return folder, stub_drivers.build(folder)


def write_library(folder, text, *options):
    (folder / "model.hlo").write_text(text)
    CliRunner().invoke(compile_command, [str(folder / "model.hlo"), *options], catch_exceptions=False)


@pytest.fixture
def link(stubs, tmp_path):
    def link(text, target, suffix):
        kind, library = target.partition(":")[0], str(tmp_path / f"model{suffix}")
        with stub_drivers.registering(stubs[0]):
            write_library(tmp_path, text, "--target", target, "-o", library)
        (tmp_path / "main.c").write_text("#include <stddef.h>" + PRELUDES[kind] + MAIN)
        driver = stubs[0] / stub_drivers.LIBRARIES[kind]
        subprocess.run(["cc", "-Wall", "-Werror", "main.c", library, driver], cwd=tmp_path, check=True)

        def run(*arrays, **settings):
            given = b"".join(array.tobytes() for array in arrays)
            done = subprocess.run(
                [tmp_path / "a.out"], input=given, env=stubs[1] | settings, capture_output=True
            )
            return done.stderr.decode() if done.returncode else np.frombuffer(done.stdout, np.float32)

        return run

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
