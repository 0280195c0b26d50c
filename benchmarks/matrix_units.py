"""Time bf16, f16 and int8 matmuls and convolutions against XLA:CPU, and check that their results agree.

Sums are f32 or s32. A multiply-add counts as two operations. Ratios are XLA's time over hlow's, so more than
1 means that hlow is ahead. The exit status is 1 if any program fails.
"""

import argparse
import os
import sys
from pathlib import Path

os.environ.update(HLOW_CACHE_DIR="", JAX_PLATFORMS="cpu")
sys.path.append(str(Path(__file__).parents[1] / "src"))  # for a checkout that is not installed

import jax
import jax.numpy as jnp
import numpy as np
from agreement import require_agreement
from outcomes import attempt, tally
from timing import stop_returning_pages, take_turns

import hlow
from hlow.compiler.pipeline import backend_for
from hlow.hlo.iteration import CONTRACTIONS
from hlow.passes.layout.matmuls import unit_of
from hlow.passes.pipeline import run_passes

TYPES = {"bf16": (jnp.bfloat16, np.float32), "f16": (np.float16, np.float32), "int8": (np.int8, np.int32)}
ROUNDS, ROUND_SECONDS = 3, 0.05


def by_transpose(x, w, **options):
    return jnp.einsum("bmk,bnk->bmn", x, w, **options)


def convolve(x, w, **options):
    layout = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=layout, **options)


# The product, its factors' shapes, the depth of its sum, and whether its right factor is a constant.
PROGRAMS = {
    "1024^3": (jnp.matmul, (1024, 1024), (1024, 1024), 1024, False),
    "2048^3": (jnp.matmul, (2048, 2048), (2048, 2048), 2048, False),
    "128x768x3072": (jnp.matmul, (128, 768), (768, 3072), 768, False),
    "128x768x3072,constant": (jnp.matmul, (128, 768), (768, 3072), 768, True),
    "48x(128x64x128),q@k.T": (by_transpose, (48, 128, 64), (48, 128, 64), 64, False),
    "48x(128x128x64),p@v": (jnp.matmul, (48, 128, 128), (48, 128, 64), 128, False),
    "conv3x3,2x28x28x128": (convolve, (2, 28, 28, 128), (3, 3, 128, 128), 9 * 128, True),
}


def factor(rng, shape, dtype):
    if dtype is np.int8:
        return rng.integers(-128, 128, shape, dtype)
    return rng.standard_normal(shape, np.float32).astype(dtype)


def units(text, target):
    machine = backend_for(target).machine
    nodes = [node for each in run_passes(hlow.parse(text), machine).computations for node in each.nodes]
    return ",".join({unit_of(node, machine).instruction for node in nodes if node.op in CONTRACTIONS})


def measure(program, types, target, rounds):
    (product, *shapes, depth, is_constant), (narrow, total) = program, types
    rng = np.random.default_rng(0)
    x, w = (factor(rng, shape, narrow) for shape in shapes)
    inputs = jax.device_put([x] if is_constant else [x, w])
    views = [np.asarray(each) for each in inputs]
    lowered = jax.jit(lambda x, w=w: product(x, w, preferred_element_type=total)).lower(*inputs)
    text = lowered.as_text()
    ours, theirs = hlow.compile(text, target), lowered.compile()

    def run_xla():
        return jax.block_until_ready(theirs(*inputs))

    expected = run_xla()
    require_agreement(ours(*views), expected, {32: 1e-5})
    times = take_turns({"xla": run_xla, "hlow": lambda: ours(*views)}, rounds, ROUND_SECONDS)
    rates = {name: 2e-9 * expected.size * depth / seconds for name, seconds in times.items()}
    return {"unit": units(text, target), **rates}


def described(row):
    if "error" in row or "hlow" not in row:
        return row.get("error") or row["unit"]
    return f"{row['unit']:13}{row['hlow']:12.0f}{row['xla']:11.0f}{row['hlow'] / row['xla']:7.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the programs whose names contain one of these")
    parser.add_argument("--types", nargs="+", choices=TYPES, default=list(TYPES))
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="0 only checks the results")
    options = parser.parse_args()
    stop_returning_pages()
    if hasattr(jax.config, "jax_embedded_constants_max_bytes"):  # Or a newer JAX makes constants arguments.
        jax.config.update("jax_embedded_constants_max_bytes", 2**30)
    print(f"{backend_for(options.target).machine.chip}, {os.cpu_count()} threads, jax {jax.__version__}")
    print(f"{'':29}{'unit':13}{'hlow, GOP/s':>12}{'XLA, GOP/s':>11}{'ratio':>7}")
    rows = []
    for type_name in options.types:
        for name, program in PROGRAMS.items():
            if any(part in name for part in options.names or [""]):
                rows.append(attempt(measure, program, TYPES[type_name], options.target, options.rounds))
                print(f"{type_name:5}{name:24}{described(rows[-1])}", flush=True)
    print(tally(rows))
    return int(any("error" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
