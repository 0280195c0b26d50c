"""The pool, with more threads and callers than the host has cores. Each test has a process of its own."""

import os
import subprocess
import sys
import textwrap

import pytest

PRELUDE = """
import ctypes, os, threading, time
from concurrent.futures import ThreadPoolExecutor
import numpy as np
from support.pool_rig import Caller, Rig

STARTED, ASLEEP = 1, 2

def until(condition):
    end = time.monotonic() + 40
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.005)

def until_asleep(rig):
    until(lambda: not (rig.mail() & 3 == STARTED).any())
"""


def check(script):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=120, env=os.environ | {"PYTHONPATH": paths}
    )
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("threads", "launches"), [([3], 1000), ([256], 12), ([2, 2, 5], 300), ([4, 7, 16] * 4, 30)], ids=str
)
def test_every_task_runs_once_with_scratch_of_its_own(threads, launches):
    check(f"""
        rig, threads = Rig(), {threads}
        call = lambda seed, count: Caller(rig, count).run_at_random({launches}, seed)
        with ThreadPoolExecutor(len(threads)) as callers:
            list(callers.map(call, range(len(threads)), threads))
    """)


def test_a_launch_starts_and_wakes_only_its_width():
    check("""
        caller = Caller(rig := Rig(), 64)
        caller.gather(3)
        assert np.flatnonzero(rig.mail()).tolist() == [0, 1]
        caller.gather(23)  # three levels of the tree
        assert np.count_nonzero(rig.mail()) == 22
        until_asleep(rig)
        before = rig.mail()
        caller.gather(7)
        assert np.flatnonzero(rig.mail() != before).tolist() == [0, 1, 2, 3, 4, 5]
    """)


def test_refused_threads_leave_their_work_and_their_branch_of_the_tree_to_others():
    check("""
        CREATE = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)
        create, asked = CREATE(("pthread_create", ctypes.CDLL(None))), []

        @CREATE
        def refuse_the_first_four(*arguments):
            asked.append(None)
            return 11 if len(asked) <= 4 else create(*arguments)

        rig = Rig({"pthread_create": ctypes.cast(refuse_the_first_four, ctypes.c_void_p).value})
        caller, helped = Caller(rig, 12), threading.Event()
        ranks = caller.run(12, 12, lambda task, rank: helped.set() if rank else task and helped.wait(30))
        assert helped.is_set() and not ranks & {1, 2, 3, 4}
        caller.run_at_random(20, 0)
        assert len(asked) == 11
    """)


def test_workers_divide_between_two_callers_and_move_over_when_one_ends():
    check("""
        rig, ended = Rig(), [threading.Event(), threading.Event()]
        serving = {}  # thread -> the caller whose task it began last

        def call(n):
            def task(number, rank):
                if rank:
                    serving[threading.get_ident()] = n
                ended[n].wait(0.02)

            return Caller(rig, 7).run(7, 7 * 64, task)

        with ThreadPoolExecutor(2) as callers:
            try:
                first = callers.submit(call, 0)
                until(lambda: list(serving.values()) == [0] * 6)
                second = callers.submit(call, 1)
                until(lambda: sorted(serving.values()) == [0, 0, 0, 1, 1, 1])
                ended[0].set()
                until(lambda: list(serving.values()) == [1] * 6)
            finally:
                ended[0].set(), ended[1].set()
            assert first.result() == second.result() == set(range(7))
    """)


def test_a_ninth_caller_is_left_to_run_alone():
    check("""
        rig, inside, done = Rig(), set(), threading.Event()
        call = lambda n: Caller(rig, 2).run(2, 2, lambda *_: (inside.add(n), done.wait(40)))
        with ThreadPoolExecutor(8) as callers:
            calls = callers.map(call, range(8))
            until(lambda: len(inside) == 8)
            refused = Caller(rig, 2).run(2, 2)
            done.set()
            assert refused is None and all(calls)
        Caller(rig, 2).gather(2)
    """)


def test_real_sizes_decide_how_many_workers_are_rung():
    check("""
        import dataclasses, hlow, jax
        from hlow.backends.cpu.backend import CpuBackend
        from support.pool_rig import mail
        from hlow.runtime import threads
        from hlow.target import cpu, topology

        threads.worth_starting = lambda count: count
        CpuBackend.machine = dataclasses.replace(cpu.host(), **topology.Topology(64)._asdict())
        rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 256"), np.float32)
        exported = jax.export.export(jax.jit(jax.numpy.tanh))(rows)
        run, rung = hlow.compile(exported, threads=64, bounds={"n": 8192}), []
        x = np.random.default_rng(0).random((8192, 256), np.float32)
        run(x)
        for count in 1, 100, 8192:
            before = mail(threads.POOL_ADDRESS.value)
            np.testing.assert_allclose(run(x[:count]), np.tanh(x[:count]), atol=1e-6)
            rung.append(np.count_nonzero((mail(threads.POOL_ADDRESS.value) ^ before) >> 2))
        assert rung[0] == 0 and 1 < rung[1] < 16 and rung[2] == 63, rung
    """)
