"""Spare memory goes back to the system. Tests that need the thread have a process of their own."""

import os
import subprocess
import sys
import textwrap
import threading

import pytest

from hlow.backends.gpu.memory import Pool
from hlow.backends.gpu.simulator.device import Simulator
from hlow.runtime import memory
from hlow.target.gpu import nvidia

BLOCK = 1 << 16

PRELUDE = """
import os, signal, threading, time
import numpy as np
import hlow
from hlow.runtime import memory, recycling

def filler(mebibytes):
    return hlow.compile(f"x = f32[] parameter(0)\\nROOT y = f32[{mebibytes << 18}] broadcast(x)", threads=1)

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20

def wait_for(condition):
    while not condition():
        time.sleep(0.01)
"""


def run(script, platform="cpu"):
    if sys.platform != "linux":
        pytest.skip("uses /proc")
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    environment = os.environ | {"JAX_PLATFORMS": platform}
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr


def host():
    spares = memory._Spares()
    return spares, lambda count: list(map(spares.give, [spares.take(BLOCK) for _ in range(count)]))


def device():
    pool = Pool(simulator := Simulator(nvidia("sm_90")))
    return pool, lambda count: simulator and len([pool.take(BLOCK) for _ in range(count)])


@pytest.mark.parametrize("make", [host, device])
def test_a_busy_program_keeps_only_the_blocks_that_it_reuses(make):
    recycler, use = make()
    use(5)
    recycler.sweep()
    assert recycler.owned_bytes() == 5 * BLOCK
    for _ in range(3):
        use(2)
        use(2)
        recycler.sweep()
        assert recycler.owned_bytes() == 2 * BLOCK
    use(2)
    recycler.release()
    assert recycler.owned_bytes() == 0


def test_a_busy_device_is_swept_by_its_next_call():
    pool, use = device()
    use(3)
    with pool.held():
        other = threading.Thread(target=pool.release)
        other.start()
        other.join()
        assert pool.owned_bytes() == 3 * BLOCK
        use(1)
    assert pool.owned_bytes() == BLOCK


def test_idle_memory_leaves_the_process_and_so_does_the_thread():
    run("""
        recycling.SWEEP_SECONDS = 0.01
        fill = filler(1)
        fill(0)
        assert threading.active_count() == 1

        def fill_and_drop():
            np.ones(30 << 20, np.uint8)  # After this, malloc keeps such blocks for itself.
            results = [fill(n) for n in range(100)]
            held, last = resident(), results.pop()
            del results
            wait_for(lambda: resident() < held - 80 and threading.active_count() == 1)
            assert (last == 99).all()

        fill_and_drop()
        kept = [fill(1) for _ in range(10)]
        if not (child := os.fork()):
            signal.alarm(60)
            del kept
            fill_and_drop()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        recycling.SWEEP_SECONDS = 1000  # The thread, which `kept` keeps, must not hold up the exit.
        time.sleep(0.05)
    """)


def test_sweeps_never_touch_a_block_in_use():
    run("""
        import sys
        from concurrent.futures import ThreadPoolExecutor

        recycling.SWEEP_SECONDS = recycling.WATCHED_BYTES = 0
        sys.setswitchinterval(1e-5)
        fill = filler(1)

        def is_right(n):
            result = fill(n)
            if n % 5 == 0:
                recycling.release_all()
            return (result == n).all()

        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(is_right, range(1, 500)))
    """)


@pytest.mark.parametrize(
    "platform, fill",
    [
        ("hlow", "lambda x: jnp.full(1 << 22, x)"),
        ("cpu", "hlow.jit(lambda x: jnp.full(1 << 22, x))"),
        ("cpu", "jax.devices() and filler(16)"),
    ],
)
def test_clearing_jaxs_caches_frees_it_at_once(platform, fill):
    script = f"""
        import jax, jax.numpy as jnp

        recycling.SWEEP_SECONDS = 1000
        results = jax.block_until_ready(list(map({fill}, [1.0, 2.0, 3.0, 4.0])))
        held = resident()
        del results
        jax.clear_caches()
        assert resident() < held - 48
    """
    run(script, platform)
