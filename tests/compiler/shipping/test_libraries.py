"""C libraries, built and called as a user would."""

import ctypes
import json
import os
import re
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from support import ROOT
from support.shipping_tools import need, need_target, tool

import hlow

LAYER = """HloModule layer
ENTRY e {
  x = f32[96,128] parameter(0)
  w = f32[128,80] parameter(1)
  product = f32[96,80] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  ROOT y = f32[96,80] tanh(product)
}"""
ROUNDING = """ENTRY e {
  x = f32[8] parameter(0)
  y = f32[8] floor(x)
  ROOT r = f32[8] remainder(x, y)
}"""
CUSTOM = """ENTRY e {
  x = f32[2] parameter(0)
  ROOT y = f32[2] custom-call(x), custom_call_target="my.twice"
}"""
RANDOM = np.random.default_rng(0)
X, W = (RANDOM.normal(0, 0.2, dims).astype(np.float32) for dims in ((96, 128), (128, 80)))
Y = np.tanh(X.astype(np.float64) @ W)

# Runs two models from two threads at once, then again in a forked child. Guards surround each workspace.
TWO_MODELS = r"""
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#include "first.h"
#include "second.h"
#include "first.h"

static float x[FIRST_IN0_DIM0 * FIRST_IN0_DIM1], y[2][FIRST_OUT0_COUNT];

static void *call(void *second) {
    size_t size = second ? SECOND_WORKSPACE_BYTES(3) : FIRST_WORKSPACE_BYTES(3);
    char *memory = (char *)malloc(size + 2);
    memset(memory, 0x7f, size + 2);
    for (int n = 0; n < 20; n++)
        if ((second ? second_run : first_run)(x, y[second != NULL], memory + 1, n % 4)) abort();
    if (memory[0] != 0x7f || memory[size + 1] != 0x7f) abort();
    return NULL;
}

int main(void) {
    pthread_t other;
    int status;
    if (fread(x, FIRST_IN0_BYTES, 1, stdin) != 1) return 1;
    pthread_create(&other, NULL, call, x);
    call(NULL);
    pthread_join(other, NULL);
    if (FORKS && fork() == 0) {
        call(NULL);
        _exit(0);
    }
    if (FORKS && (wait(&status) < 0 || status)) return 1;
    return fwrite(y, sizeof y, 1, stdout) != 1;
}
"""
STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]


@pytest.fixture(autouse=True)
def files(in_a_folder):
    Path("layer.hlo").write_text(LAYER)
    np.savez("w.npz", w=W)
    np.savez("minus.npz", in1=-W)


def undefined_symbols(path):
    return set(tool("nm", "-u", "-j", path).decode().split())


@pytest.mark.parametrize(
    "target, compiler, start",
    [
        ("cpu", ["cc", "-DFORKS=1"], []),
        ("cpu", ["g++", "-DFORKS=1"], []),
        ("aarch64", ["aarch64-linux-gnu-gcc", "-static", "-DFORKS=0"], ["qemu-aarch64"]),
    ],
)
def test_two_models_with_baked_weights_share_a_program(cli, target, compiler, start):
    assert cli(f"compile layer.hlo --weights w.npz -o first.o --target {target}")[0] == 0
    assert cli(f"compile layer.hlo --weights minus.npz -o second.a --target {target}")[0] == 0
    assert "pthread_create" in undefined_symbols("first.o")
    Path("main.c").write_text(TWO_MODELS)
    tool(*compiler, *STRICT, "main.c", "first.o", "second.a", "-lm", "-lpthread", "-o", "main")
    results = np.frombuffer(tool(*start, "./main", input=X.tobytes()), np.float32).reshape(2, 96, 80)
    np.testing.assert_allclose(results, [Y, -Y], atol=2e-6)
    assert len(re.findall("hlow_pool", tool("nm", "main").decode())) == 1


def test_a_shared_library_gives_the_bits_that_the_jit_does(cli):
    assert cli("compile layer.hlo -o my-model.so")[0] == 0
    assert "int my_model_run(" in Path("my-model.h").read_text()
    result, workspace = np.empty((96, 80), np.float32), np.empty(1 << 22, np.uint8)
    pointers = [ctypes.c_void_p(array.ctypes.data) for array in (X, W, result, workspace)]
    assert ctypes.CDLL("./my-model.so").my_model_run(*pointers, 2) == 0
    np.testing.assert_array_equal(result, hlow.compile(LAYER)(X, W))


@pytest.mark.parametrize("program", [LAYER, ROUNDING], ids=["layer", "rounding"])
def test_a_freestanding_object_needs_no_library(cli, program):
    Path("p.hlo").write_text(program)
    target = "cpu:x86-64" if os.uname().machine == "x86_64" else "cpu"  # That chip cannot even round.
    assert cli(f"compile p.hlo -o bare.o --freestanding --target {target}")[0] == 0
    assert undefined_symbols("bare.o") <= {"memcpy", "memset"}
    tool("cc", "-ffreestanding", "-std=c99", *STRICT, "-fsyntax-only", "bare.h")


def test_custom_calls_are_external_symbols(cli):
    Path("p.hlo").write_text(CUSTOM)
    Path("main.c").write_text("""
        #include "p.h"
        int my_twice(const void *const *operands, void *const *results) {
            const float *x = operands[0];
            for (int n = 0; n < 2; n++) ((float *)results[0])[n] = 2 * x[n];
            return x[0] < 0 ? 7 : 0;
        }
        int main(void) {
            char workspace[P_WORKSPACE_BYTES(1)];
            float good[] = {1, 2}, bad[] = {-1, 2}, y[2];
            return p_run(bad, y, workspace, 1) != 1 || p_run(good, y, workspace, 1) || y[0] != 2 || y[1] != 4;
        }""")
    assert cli("compile p.hlo -o p.o")[0] == 0
    tool("cc", *STRICT, "main.c", "p.o", "-o", "main")
    tool("./main")


def test_webassembly_imports_custom_calls(cli):
    need_target("wasm32")
    Path("p.hlo").write_text(CUSTOM)
    assert cli("compile p.hlo -o p.wasm")[0] == 0
    script = """
        const words = (Kind, at) => new Kind(memory.buffer, at, 2);
        function my_twice(operands, results) {
          const [x, y] = [operands, results].map((list) => words(Float32Array, words(Uint32Array, list)[0]));
          y.set(x.map((value) => 2 * value));
          return 0;
        }
        const code = new WebAssembly.Module(require("fs").readFileSync("p.wasm"));
        const { memory, p_run } = new WebAssembly.Instance(code, { env: { my_twice } }).exports;
        const start = memory.grow(1) * 65536;
        words(Float32Array, start).set([1.5, -4]);
        const status = p_run(start, start + 8, start + 16, 1);
        console.log(JSON.stringify([status, ...words(Float32Array, start + 8)]));"""
    assert json.loads(tool("node", "-e", script)) == [0, 3, -8]


def test_the_header_has_the_flags_for_lapack(cli):
    matrix = X[:40] @ X[:40].T
    Path("p.hlo").write_text(jax.jit(jax.numpy.linalg.eigvalsh).lower(matrix).as_text())
    Path("main.c").write_text("""
        #include <stdio.h>
        #include "p.h"
        static float a[P_IN0_COUNT], values[P_OUT0_COUNT];
        static char workspace[P_WORKSPACE_BYTES(2)];
        int main(void) {
            return !fread(a, sizeof a, 1, stdin) || p_run(a, values, workspace, 2)
                || !fwrite(values, sizeof values, 1, stdout);
        }""")
    assert cli("compile p.hlo -o p.o")[0] == 0
    flags = re.search('P_LINK_FLAGS "(.*)"', Path("p.h").read_text())[1].split()
    if b"/" not in tool("cc", "-print-file-name=liblapack.so"):
        pytest.skip("needs liblapack-dev")
    tool("cc", "main.c", "p.o", *flags, "-o", "main")
    values = np.frombuffer(tool("./main", input=matrix.tobytes()), np.float32)
    np.testing.assert_allclose(values, np.linalg.eigvalsh(matrix.astype(np.float64)), rtol=1e-4)

    assert cli("compile p.hlo -o arm.o --target aarch64")[0] == 0
    assert "ssyevd_" in undefined_symbols("arm.o")
    need_target("wasm32")
    assert "calls LAPACK (ssyevd_)" in cli("compile p.hlo -o p.wasm")[2]


def test_names_stay_text_in_the_header(cli):
    Path("p.mlir").write_text(r"""module @"*/ #error ??/" {
      func.func @main(%x: tensor<0x2xbf16> loc("*/ #error \\"), %y: tensor<complex<f32>>)
          -> tensor<complex<f32>> {
        return %y : tensor<complex<f32>>
      }
    }""")
    assert cli("compile p.mlir -o 2é;.o")[0] == 0
    assert (
        "int hlow_2u00e9__run(\n    const uint16_t *in0,\n    const float *in1," in Path("2é;.h").read_text()
    )
    tool("cc", "-std=c99", *STRICT, "-fsyntax-only", "2é;.h")


def test_a_custom_call_may_be_named_like_a_keyword(cli):
    Path("p.hlo").write_text(CUSTOM.replace("my.twice", "double"))
    assert cli("compile p.hlo -o p.o")[0] == 0
    assert "hlow_double" in undefined_symbols("p.o")
    tool("cc", "-std=c99", *STRICT, "-fsyntax-only", "p.h")


def test_hlow_knows_its_own_header_wherever_lines_break(cli):
    Path("p.hlo").write_text(f"HloModule {'m' * 73}\n{CUSTOM}")
    assert [cli("compile p.hlo -o p.o")[0] for _ in range(2)] == [0, 0]


@pytest.mark.parametrize(
    "options, message",
    [
        ("-o m.dll", "must end in .hlow, .o"),
        ("-o nowhere/m.o", "no directory"),
        ("-o m.wasm --target cpu", "needs the target wasm32"),
        ("-o m.so --target wasm32", "not .so"),
        ("-o m.o --target reference", "cannot write a library"),
        ("-o m.o --target hexagon:v99", "unknown chip"),
        ("-o m.hlow --freestanding", "--freestanding needs"),
        ("-o mine.o", "mine.h: a header that hlow did not write"),
        ("-o m.o --weights typo.npz", "'wieght', which is no parameter"),
        ("-o m.o --weights shape.npz", "(w) is f32[128,80], but the argument is f32[80,128]"),
        ("-o m.o --weights w.npz --weights minus.npz", "a second time"),
        ("-o m.so", "needs the linker cc (a C compiler) or ld.lld"),
        ("-o m.wasm", "needs the linker wasm-ld"),
    ],
)
def test_a_refusal_leaves_every_file_as_it_was(cli, monkeypatch, options, message):
    np.savez("typo.npz", wieght=W)
    np.savez("shape.npz", w=W.T)
    for name in ("m.o", "m.so", "m.wasm", "mine.h"):
        Path(name).write_text("old")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    monkeypatch.setenv("PATH", "")
    status, _, error = cli(f"compile layer.hlo {options}")
    assert (status, message in error) == (2, True), error
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_the_digit_classifier_predicts_alike_everywhere(monkeypatch):
    pytest.importorskip("sklearn")
    need("cc", "aarch64-linux-gnu-gcc", "qemu-aarch64")
    need_target("wasm32")
    monkeypatch.setenv("PATH", os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))
    tool("bash", str(ROOT / "examples/digits/run.sh"), "out")
    labels, host, *others = (np.loadtxt(f"out/{name}.txt") for name in ("labels", "host", "aarch64", "node"))
    assert (host == others).all() and (host == labels).mean() > 0.95
