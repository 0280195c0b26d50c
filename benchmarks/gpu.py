"""On a machine with a GPU: run the GPU tests, then race XLA on the workloads, and on a large bf16 matmul.

For that matmul XLA calls the vendor's library: cuBLAS or its AMD counterpart. Inputs are on the device, and a
call is timed until its results are ready. A time is the median of rounds that the two take in turn. Ratios
are XLA over hlow: more than 1 means that hlow is ahead. Most calls are so short that they mainly time Python
and the driver, so the last mean is over only the long ones. The exit status is 1 if anything is wrong.

With a simulated target, or with opencl, XLA runs on the CPU: results are compared, and times mean nothing.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import warnings
from pathlib import Path

from outcomes import attempt, tally
from timing import ROUNDS, take_turns

ROOT = Path(__file__).resolve().parents[1]
LONG_SECONDS = 1e-3  # Much of any shorter call is the cost of making it from Python.
WARM_CALLS = 3  # hlow records a graph on its second
MATMUL_SIZE, SMALL_MATMUL_SIZE = 4096, 128


def run_tests(target):
    """The tests that take their target from HLOW_TEST_GPU, with XLA on the CPU as their oracle."""
    environment = os.environ | {"HLOW_TEST_GPU": target, "JAX_PLATFORMS": "cpu"}
    tests = sorted(ROOT.glob("tests/**/test_*.py"))
    files = [path for path in tests if re.search("gpu_targets|grid_devices", path.read_text())]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *files]
    return subprocess.run(command, cwd=ROOT, env=environment).returncode == 0


def configure_xla(target):
    """Before jax is imported."""
    kind = target.partition("+")[0].partition(":")[0]
    os.environ["JAX_PLATFORMS"] = kind if kind in ("cuda", "rocm") and "+sim" not in target else "cpu"
    os.environ.update(HLOW_CACHE_DIR="", XLA_PYTHON_CLIENT_PREALLOCATE="false")


def measure(build, target, rounds, xla_options=None):
    import jax
    import numpy as np
    from agreement import require_agreement

    import hlow

    function, inputs = build(np.random.default_rng(0))
    arrays = jax.tree.leaves(inputs)
    # By default XLA multiplies f32 matrices as TF32, which hlow never does.
    with jax.enable_x64(any(x.dtype == np.float64 for x in arrays)), jax.default_matmul_precision("highest"):
        traced = jax.jit(function, keep_unused=True).trace(*inputs)
        theirs, on_device = traced.lower().compile(xla_options), jax.device_put(inputs)
        # Lowered for a GPU, a program would call XLA's own libraries.
        text = traced.lower(lowering_platforms=("cpu",)).as_text()
        copying = jax.jit(lambda *xs: xs).trace(*arrays).lower(lowering_platforms=("cpu",)).as_text()
        with warnings.catch_warnings(action="ignore", category=hlow.FallbackWarning):
            ours = hlow.compile(text, target)
        uploaded = jax.tree.leaves(hlow.compile(copying, target)(*arrays))
        calls = {"xla": lambda: jax.block_until_ready(theirs(*on_device)), "hlow": lambda: ours(*uploaded)}
        for _ in range(WARM_CALLS if rounds else 1):
            require_agreement(calls["hlow"](), calls["xla"]())
        return {"fallbacks": len(ours.fallbacks)} | take_turns(calls, rounds)


def matmul(size):
    import jax.numpy as jnp
    from workloads.common import normal

    return lambda rng: (jnp.matmul, tuple(normal(rng, size, size).astype(jnp.bfloat16) for _ in range(2)))


def format_row(row):
    if "error" in row:
        return "FAILED " + row["error"]
    text = "right"
    if "hlow" in row:
        text = f"{row['xla'] * 1e3:9.3f} /{row['hlow'] * 1e3:9.3f} ms {row['xla'] / row['hlow']:6.2f}x"
        if "flops" in row:
            text += (
                f", {row['flops'] / row['xla'] / 1e12:.3g} / {row['flops'] / row['hlow'] / 1e12:.3g} TFLOP/s"
            )
    return text + (f", {row['fallbacks']} instructions on the CPU" if row["fallbacks"] else "")


def format_summary(rows):
    text = tally(rows)
    if ratios := [row["xla"] / row["hlow"] for row in rows if "hlow" in row]:
        text += f", {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x"
    return text


def format_long_summary(rows):
    """Of the programs that take either side long enough to show the kernels' speed."""
    long = [row for row in rows if "hlow" in row and max(row["xla"], row["hlow"]) > LONG_SECONDS]
    return f"over {LONG_SECONDS * 1e3:g} ms: {format_summary(long) if long else 'none'}"


def race(programs, size, options):
    import jax

    # With Triton's products ruled out, XLA must call the vendor's library.
    vendor = None if jax.default_backend() == "cpu" else {"xla_gpu_enable_triton_gemm": False}
    print(f"XLA (jax {jax.__version__} on {jax.devices()[0].device_kind}) / hlow ({options.target})")
    rows, groups = {}, {}
    for name, (group, build) in programs.items():
        is_matmul = group == "vendor"
        row = attempt(measure, build, options.target, options.rounds, vendor if is_matmul else None)
        rows[name] = row | {"group": group} | ({"flops": 2 * size**3} if is_matmul else {})
        groups.setdefault(group, []).append(row)
        print(f"{name:26}{format_row(rows[name])}", flush=True)
    for label, members in (groups | {"all": list(rows.values())}).items():
        print(f"{label}: {format_summary(members)}")
    if options.rounds:
        print(format_long_summary(rows.values()))
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="programs or groups; the matmul's group is vendor")
    parser.add_argument("--target", default="cuda")
    parser.add_argument("--small", action="store_true", help="scale the programs down")
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="0 only compares results")
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    options = parser.parse_args()
    configure_xla(options.target)

    import jax
    from workloads import SETS
    from workloads.small import SMALL_SETS

    import hlow

    size = SMALL_MATMUL_SIZE if options.small else MATMUL_SIZE
    sets = SMALL_SETS if options.small else SETS
    programs = sets["first"] | sets["second"] | {f"matmul_bf16_{size}": ("vendor", matmul(size))}
    if unknown := set(options.names) - {
        label for name, (group, _) in programs.items() for label in (name, group)
    }:
        parser.error(f"there is no {', '.join(sorted(unknown))}")
    if options.names:
        programs = {name: entry for name, entry in programs.items() if {name, entry[0]} & set(options.names)}
    try:
        hlow.compile(
            "HloModule m ENTRY e { x = f32[] parameter(0) ROOT y = f32[] negate(x) }", options.target
        )(1.0)
    except hlow.HlowError as error:
        return f"gpu.py: {error}"
    try:
        jax.devices()
    except (RuntimeError, AssertionError) as error:
        return f"gpu.py: jax cannot use this GPU, and may lack its plug-in, such as jax[cuda13]: {error}"

    tests_pass = options.no_tests or run_tests(options.target)
    rows = race(programs, size, options)
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))
    if not tests_pass:
        print("some of the GPU tests failed")
    return int(not tests_pass or any("error" in row for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
