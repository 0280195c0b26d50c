"""Figures beside the race: OpenBLAS, the cost of a call, and the cache."""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import race  # first, since it sets the environment

# isort: split
import jax
import jax.numpy as jnp
import numpy as np
import timing
from workloads import SETS

import hlow

ROUNDS = 9
IDLE_SECONDS = 0.2  # OpenBLAS's threads spin for a long time.
TIMED_COMPILE = """
import sys, time, hlow
hlow.compile("x = f32[] parameter(0)")
start = time.perf_counter()
hlow.compile(sys.argv[1])
print(time.perf_counter() - start)
"""


def report(label, peer, theirs, ours):
    print(
        f"{label:34} {peer} {theirs * 1e3:.4g} ms, hlow {ours * 1e3:.4g} ms: {theirs / ours:.2f}x", flush=True
    )


def compare(label, peer, theirs, ours):
    race.require_agreement(ours(), theirs())
    report(label, peer, *timing.take_turns({peer: theirs, "hlow": ours}, ROUNDS, rest=IDLE_SECONDS).values())


def workload(name):
    return SETS["first"][name][1](np.random.default_rng(0))


def against_openblas(name, product):
    function, inputs = workload(name)
    with jax.enable_x64():
        ours = hlow.compile(jax.jit(function).lower(*inputs))
    compare(name, "OpenBLAS", lambda: product(*inputs), lambda: ours(*inputs))


def call_overhead():
    x, theirs = np.ones(8, np.float32), jax.jit(lambda x: x + 1)
    on_device, ours, jitted = jax.device_put(x), hlow.compile(theirs.lower(x)), hlow.jit(lambda x: x + 1)
    compare("a call on f32[8]", "jax.jit", lambda: theirs(on_device), lambda: ours(x))
    compare("the same through hlow.jit", "jax.jit", lambda: theirs(on_device), lambda: jitted(x))
    compare("with a jax Array", "jax.jit", lambda: theirs(on_device), lambda: jitted(on_device))


def jit_overhead():
    """JAX gets arrays that are on its device already, and is not waited for."""

    def total(weights):
        return sum(weights.values())

    def decayed(weights):
        return jax.tree.map(lambda w: w * 0.5 + 1, weights)

    def chained(step, state):
        held = [state]

        def call():
            held[0] = step(held[0])
            return held[0]

        return call

    def both(label, function, *args, options=None, **kwargs):
        theirs, ours = (jit(function, **options or {}) for jit in (jax.jit, hlow.jit))
        placed = jax.tree.map(lambda x: jax.device_put(x) if isinstance(x, np.ndarray) else x, args)
        for kind, given in ("NumPy", args), ("jax", placed):
            calls = functools.partial(theirs, *placed, **kwargs), functools.partial(ours, *given, **kwargs)
            compare(f"{label}, {kind} arrays", "jax.jit", *calls)

    x = np.ones(8, np.float32)
    weights = {f"layer{n}": x + n for n in range(40)}
    both("a Python scalar", lambda x, y: x * y, x, 0.5)
    both("a keyword", lambda x, scale: x * scale, x, scale=0.5)
    both("a static keyword", lambda x, power: x**power, x, power=2, options={"static_argnames": "power"})
    both("40 in, 1 out", total, weights)
    both("40 in, 40 out", decayed, weights)
    for label, state in ("1", x), ("40", weights):
        for suffix, donated in ("", None), (", donated", 0):
            steps = (jit(decayed, donate_argnums=donated) for jit in (jax.jit, hlow.jit))
            calls = [chained(step, jax.tree.map(jnp.array, state)) for step in steps]
            compare(f"a chain of {label}{suffix}", "jax.jit", *calls)


def from_the_cache():
    function, inputs = workload("gpt2_prefill")
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "gpt2.mlir")
        program.write_text(jax.jit(function).lower(*inputs).as_text())
        command, environment = (
            [sys.executable, "-c", TIMED_COMPILE, program],
            os.environ | {"HLOW_CACHE_DIR": folder},
        )
        times = [float(subprocess.check_output(command, env=environment)) for _ in range(2)]
    report("gpt2_prefill from the cache", "cold", *times)


if __name__ == "__main__":
    timing.stop_returning_pages()
    against_openblas("matmul_1024", np.matmul)
    against_openblas("gram_f64", lambda a, b: a.T @ b)
    call_overhead()
    jit_overhead()
    from_the_cache()
