"""Code for any size against code for the one size: `python benchmarks/varying_sizes.py [NAME...]`.

The programs are the race's. No bound is declared, so hlow chooses its own.
"""

import os
import statistics
import sys

os.environ.update(JAX_PLATFORMS="cpu", HLOW_CACHE_DIR="")

import jax
import numpy as np
from timing import take_turns
from workloads import SETS

import hlow

# What varies in each argument, as `jax.export` spells it.
SHAPES = {
    "bias_gelu": ("n, _", None),
    "softmax": ("n, m",),
    "layer_norm_grad": ("n, _", None, None, "n, _"),
    "adam_update": ("n",) * 4,
    "black_scholes_f64": ("n",) * 3,
    "nbody_forces": ("n, _", "n"),
    "matmul_1024": ("n, _", None),
    "gram_f64": ("n, _", "n, _"),
    "small_matmuls": ("n, _, _",) * 2,
    "conv_3x3": ("n, ...", None),
    "attention_1024": ("t, _, _",) * 3,
    "gpt2_prefill": (None, "t"),
    "gpt_train": (None, "n, _"),
    "cnn_train": (None, "n, ...", "n"),
    "mlp_train": (None, "n, _", "n"),
    "lstm_scan": (None, None, "n, _, _"),
    "argsort_rows": ("n, _",),
    "top_k": ("n, _",),
    "cumsum": ("n, m",),
    "message_passing": (None, "n", "n", "n"),
}
CONSTRAINTS = {"gpt2_prefill": ["t <= 1024"]}  # It has so many positions.


def contenders(name):
    """The static and the symbolic program, and their arguments."""
    function, arguments = SETS["first"][name][1](np.random.default_rng(0))
    arrays = jax.tree.leaves(arguments)
    with jax.enable_x64(any(x.dtype == np.float64 for x in arrays)):
        specs = jax.export.symbolic_args_specs(arguments, SHAPES[name], CONSTRAINTS.get(name, ()))
        return [jax.export.export(jax.jit(function))(*each) for each in (arguments, specs)], arrays


def main(names):
    ratios = []
    for name in names:
        programs, arrays = contenders(name)
        static, varying = map(hlow.compile, programs)
        for x, y in zip(*(jax.tree.leaves(each(*arrays)) for each in (static, varying))):
            assert np.linalg.norm(x - y) <= 1e-4 * np.linalg.norm(x), f"{name} gives another result"
        times = take_turns(
            {each: lambda each=each, arrays=arrays: each(*arrays) for each in (static, varying)}
        )
        ratios.append(times[varying] / times[static])
        print(
            f"{name:20}{times[static] * 1e3:9.3f} ms{times[varying] * 1e3:9.3f} ms{ratios[-1]:7.2f}",
            flush=True,
        )
    print(f"time with varying sizes over that with fixed ones: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main(sys.argv[1:] or SHAPES)
