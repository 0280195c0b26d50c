"""Time programs of the race as shared libraries against the JIT, and check that both give the same bits.

The two take turns in short rounds, on the same threads. A ratio over 1 means that the library is ahead.
"""

import argparse
import ctypes
import functools
import os
import re
import tempfile
from pathlib import Path

os.environ.update(HLOW_CACHE_DIR="", JAX_PLATFORMS="cpu")

import jax
import numpy as np
from timing import take_turns
from workloads import SETS

import hlow
from hlow.cli import main as command
from hlow.runtime.memory import aligned
from hlow.runtime.threads import thread_count


def measure(name, build, folder):
    function, inputs = build(np.random.default_rng(0))
    arguments = [aligned(np.asarray(x)) for x in jax.tree.leaves(inputs)]
    with jax.enable_x64(any(x.dtype == np.float64 for x in arguments)):
        text = jax.jit(function, keep_unused=True).lower(*inputs).as_text()
    executable, threads = hlow.compile(text), thread_count(None)
    expected = jax.tree.leaves(executable(*arguments))

    (folder / "program.mlir").write_text(text)
    assert command(["compile", str(folder / "program.mlir"), "-o", str(folder / f"{name}.so")]) == 0
    fixed, extra = map(int, re.findall(r"\(size_t\)(\d+)", (folder / f"{name}.h").read_text()))
    results = [aligned(np.empty_like(x)) for x in expected]
    workspace = np.empty(fixed + extra * (threads - 1), np.uint8)
    pointers = [ctypes.c_void_p(x.ctypes.data) for x in (*arguments, *results, workspace)]
    library = functools.partial(ctypes.CDLL(folder / f"{name}.so")[f"{name}_run"], *pointers, threads)
    assert library() == 0 and all(x.tobytes() == y.tobytes() for x, y in zip(results, expected)), name

    return take_turns({"jit": functools.partial(executable, *arguments), "library": library}).values()


def main():
    programs = {name: build for each in SETS.values() for name, (_, build) in each.items()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["matmul_1024", "softmax", "conv_3x3", "vit_tiny"])
    with tempfile.TemporaryDirectory() as folder:
        for name in parser.parse_args().names:
            jit, library = measure(name, programs[name], Path(folder))
            print(
                f"{name:24} JIT {jit * 1e3:9.3f} ms   library {library * 1e3:9.3f} ms   {jit / library:.2f}"
            )


if __name__ == "__main__":
    main()
