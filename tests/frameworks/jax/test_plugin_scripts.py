"""The plug-in as users start it: a new process, with JAX_PLATFORMS set."""

import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import ROOT

from hlow.backends.registry import backend_class

EXAMPLES = ROOT / "examples/jax"


def run(*command, platform="hlow", **variables):
    environment = os.environ | {"JAX_PLATFORMS": platform, **variables}
    environment["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # XLA then compiles in half the time.
    return subprocess.run(
        [sys.executable, *command], env=environment, capture_output=True, text=True, timeout=600
    )


def output(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def numbers(text):
    found = [float(x) for x in re.findall(r"-?\d+\.\d+", text)]
    assert found, text
    return found


def test_other_programs_load_next_to_nothing_of_hlow():
    script = """
import sys, jax
from jax._src import xla_bridge
assert jax.numpy.ones(2).device.platform == "cpu"
offer = xla_bridge._backend_factories["hlow"]
assert offer.fail_quietly and offer.priority < 0
try:
    offer.factory()
except RuntimeError as error:
    print(error)
print(*sorted(name for name in sys.modules if name.startswith(("hlow", "llvmlite"))))
"""
    refusal, loaded = output("-c", script, platform="cpu").splitlines()
    assert "JAX_PLATFORMS=hlow" in refusal
    light = [
        "errors",
        "frameworks",
        "frameworks.jax",
        "frameworks.jax.internals",
        "frameworks.jax.pjrt",
        "lazy",
    ]
    assert loaded.split() == ["hlow", *(f"hlow.{name}" for name in light)]


WHOLE_LIFE = """
import atexit, signal, sys, threading, numpy as np, jax, jax.numpy as jnp
atexit.register(lambda: print("at exit", kept + 1))
kept = jnp.arange(2.0)
assert jax.devices("cpu") == jax.devices() and repr(kept.device).startswith("HlowDevice")
print(jax.jit(lambda x: jax.pure_callback(jnp.negative, x, x + 1))(kept))
print(jnp.from_dlpack(np.arange(6, dtype="i").reshape(2, 3).T).tolist())
forever = jax.jit(lambda x: jax.lax.while_loop(lambda x: x[0] < 2, jnp.sin, x)).lower(kept).compile()
forever(kept + 2)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
try:
    threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
    forever(kept)
except KeyboardInterrupt:
    print("interrupted")
print("compiled" if "hlow.passes.pipeline" in sys.modules else "cached")
cycle = [kept, forever, np.asarray(kept)]
cycle.append(cycle)
"""


def test_a_whole_life_without_xla_cold_and_then_warm(tmp_path):
    for blank_lines, how in ("", "compiled"), ("\n\n", "cached"):
        done = run("-W", "error", "-c", blank_lines + WHOLE_LIFE, HLOW_CACHE_DIR=str(tmp_path))
        expected = ["[-1. -2.]", "[[0, 3], [1, 4], [2, 5]]", "interrupted", how, "at exit [1. 2.]"]
        assert (done.returncode, done.stderr, done.stdout.splitlines()) == (0, "", expected)


WITH_A_CONSTANT = """
import sys, jax, numpy as np
from hlow.frameworks.jax import internals
if sys.argv[2:]:
    del internals.bytecode_to_text
table = np.arange(5000, dtype="f4") * float(sys.argv[1])
double = lambda x: jax.pure_callback(lambda y: y * 2, x, x)
print(jax.jit(lambda n: double(jax.numpy.asarray(table)[n]))(7))
"""


def test_a_hit_prints_no_bytecode_and_keeps_its_constants_and_callbacks(tmp_path):
    runs = ["1"], ["3"], ["1", "unprinted"], ["3", "unprinted"]
    found = [run("-c", WITH_A_CONSTANT, *each, HLOW_CACHE_DIR=str(tmp_path)).stdout for each in runs]
    assert found == ["14.0\n", "42.0\n"] * 2


INTERRUPTED_COMPILE = """
import os, signal, time, jax
from hlow.frameworks.jax.pjrt import programs
def endless(*arguments):
    os.kill(os.getpid(), signal.SIGINT)
    while True:
        time.sleep(0.01)
programs.LoadedExecutable = endless
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    jax.jit(lambda x: -x).lower(1.0).compile()
except KeyboardInterrupt:
    print("interrupted")
"""


def test_a_script_ends_after_ctrl_c_in_a_compile():
    assert output("-c", INTERRUPTED_COMPILE) == "interrupted\n"


ASKS_EVERYTHING = """
import contextlib, gzip, jax, jax.numpy as jnp
x = jnp.ones(1000)
compiled = jax.jit(jnp.negative).lower(x).compile()
for each in compiled, compiled.runtime_executable(), x.device, x.device.client, x.device.default_memory():
    for name in dir(each):
        if not name.startswith("_"):
            with contextlib.suppress(Exception):
                getattr(each, name)()
profile = gzip.decompress(jax.profiler.device_memory_profile())
print(b"executable" in profile, b"buffer" in profile, compiled(x).sum())
"""


def test_no_question_about_a_program_or_device_aborts():
    assert output("-c", ASKS_EVERYTHING) == "True True -1000.0\n"


DISTRIBUTED = """
import sys, jax
address, count, number = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
jax.distributed.initialize(
    address, count, number, cluster_detection_method="deactivate", coordinator_bind_address=address
)
print(jax.numpy.arange(3) + jax.process_count())
jax.distributed.shutdown()
"""


@pytest.mark.parametrize("count, expected", [(1, "[1 2 3]"), (2, "[2 3 4]")])
def test_jax_distributed_needs_no_mpi_for_a_process_s_own_programs(count, expected):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with ThreadPoolExecutor(count) as pool:
        for text in pool.map(lambda n: output("-c", DISTRIBUTED, address, str(count), str(n)), range(count)):
            assert text.strip() == expected


def test_an_unknown_target_is_named():
    done = run("-c", "import jax; jax.devices()", HLOW_TARGET="abacus")
    assert done.returncode == 1 and "unknown target 'abacus'" in done.stderr


TRAINING = """
import jax, jax.numpy as jnp, numpy as np
random = np.random.default_rng(0)
x, *weights = (random.standard_normal(shape, np.float32) / 2 for shape in [(32, 8), (8, 16), (16, 3)])
labels = x[:, :3].argmax(1)
def loss_of(weights):
    return -jax.nn.log_softmax(jnp.tanh(x @ weights[0]) @ weights[1])[np.arange(32), labels].mean()
@jax.jit(donate_argnums=0)
def step(weights):
    loss, gradients = jax.value_and_grad(loss_of)(weights)
    return [w - g for w, g in zip(weights, gradients)], loss
for _ in range(20):
    weights, loss = step(weights)
    print(f"{loss:.6f}")
print(loss.device.device_kind)
"""


@pytest.fixture(scope="module")
def losses_on_xla():
    return numbers(output("-c", TRAINING, platform="cpu"))


@pytest.mark.parametrize("target", ["reference", "opencl"])
def test_training_on_another_back_end(target, losses_on_xla):
    if target == "opencl" and not any(row.runs for row in backend_class("opencl").survey("opencl")):
        pytest.skip("no OpenCL device")
    text = output("-W", "error", "-c", TRAINING, HLOW_TARGET=target)
    assert text.splitlines()[-1].startswith(f"hlow {target}")
    assert losses_on_xla[-1] < losses_on_xla[0] / 3
    np.testing.assert_allclose(numbers(text), losses_on_xla, atol=1e-4)


# NUTS is chaotic, so its two chains agree only within their Monte Carlo error.
@pytest.mark.parametrize(
    ("name", "count", "tolerance"), [("train_flax", 20, 1e-3), ("neural_ode", 10, 1e-3), ("nuts", 500, 1e-2)]
)
def test_an_example_agrees_with_xla(name, count, tolerance):
    ours, theirs = (numbers(output(EXAMPLES / f"{name}.py", str(count), platform=x)) for x in ("hlow", "cpu"))
    np.testing.assert_allclose(ours, theirs, atol=tolerance)


def test_a_sharded_transformer_trains_on_four_devices_as_on_one():
    script = EXAMPLES / "train_sharded.py"
    one = numbers(output(script, "10", platform="cpu"))
    four = numbers(output("-W", "error::UserWarning", script, "10", JAX_NUM_CPU_DEVICES="4"))
    assert one[-1] < one[0] - 1
    np.testing.assert_allclose(four, one, atol=1e-3)


PARALLEL_CHAINS = """
import jax, numpy as np, numpyro, numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS
numpyro.set_host_device_count(4)
def model():
    numpyro.sample("x", dist.Normal(np.float32([1, -2]), 0.5))
def chains(way):
    kernel = NUTS(model, step_size=0.4, adapt_step_size=False, adapt_mass_matrix=False)
    sampler = MCMC(kernel, num_warmup=0, num_samples=20, num_chains=4, chain_method=way, progress_bar=False)
    sampler.run(jax.random.key(0))
    return sampler.get_samples(group_by_chain=True)["x"]
parallel = chains("parallel")
np.testing.assert_allclose(parallel, chains("sequential"), atol=1e-3)
print(sorted(map(repr, parallel.devices()))[-1], len(np.unique(np.asarray(parallel)[:, -1, 0])))
"""


def test_parallel_chains_draw_what_they_do_on_one_device():
    assert output("-W", "error::UserWarning", "-c", PARALLEL_CHAINS) == "HlowDevice(id=3, target=cpu) 4\n"


LEAVES_WORK = """
import atexit, os, sys, warnings, jax, jax.numpy as jnp, numpy as np
atexit.register(lambda: print(np.asarray(last).min(), np.asarray(square(last)).max()))
square = jax.jit(lambda x: x @ x / len(x))
last = square(square(jnp.ones((512, 512))))
warnings.simplefilter("ignore")  # JAX's and Python's, of forks
if not os.fork():
    os._exit(int(np.asarray(square(last))[0, 0]))
print(os.waitstatus_to_exitcode(os.wait()[1]))
for _ in range(8):
    last = square(last)
sys.exit(3)
"""


def test_unfinished_programs_survive_a_fork_and_the_end_of_a_script():
    done = run("-c", LEAVES_WORK, HLOW_THREADS="1")
    assert (done.returncode, done.stdout, done.stderr) == (3, "1\n1.0 1.0\n", "")
