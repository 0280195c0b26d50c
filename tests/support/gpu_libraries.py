"""A C program that calls a GPU library through the driver, which may be a stub."""

import os
import subprocess

import numpy as np
from click.testing import CliRunner

from hlow.cli.compile import compile_command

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

HELPERS = """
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
"""

# Runs the model twice on the arrays of standard input, and writes its result.
MAIN = """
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


def write_library(folder, text, *options):
    (folder / "model.hlo").write_text(text)
    CliRunner().invoke(compile_command, [str(folder / "model.hlo"), *options], catch_exceptions=False)


def link_program(library, kind, driver, main=MAIN, environment=None):
    """Gives run(*arrays, **variables), whose answer is the program's f32 output, or else its complaint."""
    folder = library.parent
    (folder / "main.c").write_text("#include <stddef.h>" + PRELUDES[kind] + HELPERS + main)
    subprocess.run(["cc", "-Wall", "-Werror", "main.c", library, driver], cwd=folder, check=True)

    def run(*arrays, **variables):
        given = b"".join(array.tobytes() for array in arrays)
        variables = (environment or os.environ) | variables
        done = subprocess.run([folder / "a.out"], input=given, env=variables, capture_output=True)
        return done.stderr.decode() if done.returncode else np.frombuffer(done.stdout, np.float32)

    return run
