"""What a call does to the process around it. Each test has a process of its own."""

import platform
import subprocess
import sys
import textwrap

import pytest

PRELUDE = """
import ctypes, os, signal, threading
import numpy as np
import hlow

SQUARE = '''x = f32[300,300] parameter(0)
ROOT y = f32[300,300] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}'''
ones = np.ones((300, 300), np.float32)
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc and glibc")


def output_of(script):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_threads_start_only_when_asked_for_and_again_after_a_fork():
    script = """
        def started_by(run):
            before = len(os.listdir("/proc/self/task"))
            assert (run(ones) == 300).all()
            print(len(os.listdir("/proc/self/task")) - before, flush=True)

        started_by(lambda x: hlow.compile(SQUARE, threads=1)(x))
        started_by(run := hlow.compile(SQUARE, threads=3))
        if not (child := os.fork()):
            signal.alarm(30)
            started_by(run)
            started_by(hlow.compile(SQUARE, threads=2))
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        started_by(run)
    """
    assert output_of(script) == ["0", "2", "2", "0", "0"]


def test_a_fork_waits_for_a_first_compile_and_keeps_no_lock_from_it():
    script = """
        import sys, time
        from hlow.compiler import forks
        import logging  # as the first compile does

        def compile_once_the_fork_waits():
            with forks.held_back():
                started.set()
                while not forks._forking:
                    time.sleep(0.01)
                logging.getLogger("a new one")
                hlow.compile(SQUARE, "cuda+sim")
                print("compiled", flush=True)

        started, sys.unraisablehook = threading.Event(), lambda _: print("unraisable", flush=True)
        threading.Thread(target=compile_once_the_fork_waits).start()
        started.wait()
        if not os.fork():
            os._exit(0)
        print("forked", os.wait()[1])
    """
    assert output_of(script) == ["compiled", "forked", "0"]


def test_workers_are_few_for_each_core_and_sleep_when_idle():
    script = """
        import time
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        run, before = hlow.compile(SQUARE, threads=256), set(os.listdir("/proc/self/task"))
        assert (run(ones) == 300).all()
        workers = set(os.listdir("/proc/self/task")) - before
        while any(") S " not in open(f"/proc/self/task/{worker}/stat").read() for worker in workers):
            time.sleep(0.01)
        print(len(workers), run(ones).min())
    """
    assert output_of(script) == ["3", "300.0"]


def test_ctrl_c_is_not_lost_as_a_python_custom_call_starts():
    script = """
        from hlow.toolchain import native
        from hlow.kernel.render import llvm
        from hlow.kernel.builder import Builder
        from hlow.kernel.ir import I32, Unit
        from hlow.target import cpu

        signal.signal(signal.SIGINT, signal.default_int_handler)
        # It is native, so Python first sees the signal as the next call starts.
        b = Builder(Unit(cpu.host()), "interrupt", [], I32)
        b.return_(b.call_pointer(b.address_of("raise"), I32, b.constant(signal.SIGINT, I32)))
        code = native.to_object(llvm.render([b.function], cpu.host()), cpu.host())
        library = native.Library(code, [b.function.name])
        hlow.register_custom_call("interrupt", library.address(b.function.name))
        hlow.register_custom_call("same", lambda x: x)
        run = hlow.compile('''x = f32[] custom-call(), custom_call_target="interrupt"
                              ROOT y = f32[] custom-call(x), custom_call_target="same" ''')
        try:
            run()
        except KeyboardInterrupt:
            print("stopped")
    """
    assert output_of(script) == ["stopped"]


def test_ctrl_c_is_not_lost_in_a_finaliser_during_a_compile():
    script = """
        from hlow.toolchain import native

        class Interrupted:
            def __del__(self):
                signal.raise_signal(signal.SIGINT)

        def request(*arguments, original=native.request):
            Interrupted()
            return original(*arguments)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        native.request = request
        try:
            hlow.compile(SQUARE)
        except KeyboardInterrupt:
            print("stopped")
    """
    assert output_of(script) == ["stopped"]


@pytest.mark.parametrize("size", [1, 500_000])
def test_ctrl_c_stops_an_endless_loop(size):
    script = """
        run = hlow.compile('''
            test { x = f32[SIZE] parameter(0)
                   head = f32[1] slice(x), slice={[0:1]}
                   first = f32[] reshape(head)
                   zero = f32[] constant(0)
                   ROOT more = pred[] compare(first, zero), direction=NE }
            body { x = f32[SIZE] parameter(0)
                   ROOT y = f32[SIZE] negate(x) }
            ENTRY e { x = f32[SIZE] parameter(0)
                      ROOT y = f32[SIZE] while(x), condition=test, body=body }''', threads=2)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            run(np.ones(SIZE, np.float32))
        except KeyboardInterrupt:
            print("stopped", run(np.zeros(SIZE, np.float32)).max(), hlow.compile(SQUARE)(ones).min())
    """
    assert output_of(script.replace("SIZE", str(size))) == ["stopped", "0.0", "300.0"]


def test_ctrl_c_stops_an_endless_loop_inside_another():
    script = """
        run = hlow.compile('''
            test { x = f32[] parameter(0)
                   ROOT more = pred[] compare(x, f32[] constant(0)), direction=NE }
            flip { x = f32[] parameter(0)
                   ROOT y = f32[] negate(x) }
            body { x = f32[] parameter(0)
                   ROOT y = f32[] while(f32[] floor(x)), condition=test, body=flip }
            ENTRY e { x = f32[] parameter(0)
                      ROOT y = f32[] while(x), condition=test, body=body }''')
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            run(np.float32(1))
        except KeyboardInterrupt:
            print("stopped", run(np.float32(0.5)))
    """
    assert output_of(script) == ["stopped", "0.0"]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="knows x86's control register")
def test_the_callers_floating_point_mode_is_kept_and_not_used():
    script = """
        square = hlow.compile(SQUARE, threads=2)
        add = hlow.compile("x = f32[2] parameter(0)\\ny = f32[2] parameter(1)\\nROOT z = f32[2] add(x, y)")
        x, y = np.float32([1, 1e-40]), np.float32([1e-10, 1e-40])
        wanted = (x + y).tobytes()
        libm, state = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
        for mode in (0x1F80, 0xDFC0):  # the default; then round up and flush subnormals
            libm.fegetenv(state)
            state[7] = mode
            libm.fesetenv(state)
            square(ones)
            got = add(x, y).tobytes()
            libm.fegetenv(state)
            print(state[7] & ~0x3F == mode, got == wanted)
    """
    assert output_of(script) == ["True"] * 4


def test_code_reaches_its_constants_when_free_pages_are_far_apart():
    script = """
        import mmap
        hlow.compile(SQUARE, threads=1)
        libc, page, gap = ctypes.CDLL(None), mmap.PAGESIZE, 3 << 30
        libc.mmap.restype = word = ctypes.c_long

        def reserve(nbytes):
            return libc.mmap(None, word(nbytes), 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, word(0))

        start = reserve(32 * gap)
        while reserve(page) > start:  # fills the holes that there are
            pass
        for n in range(1, 32):
            libc.munmap(word(start + n * gap), word(page))
        run = hlow.compile("x = f32[8] parameter(0)\\nROOT y = f32[8] exponential(x)", threads=1)
        print(run(np.ones(8, np.float32))[7])
    """
    assert float(*output_of(script)) == pytest.approx(2.7182818)


AS_ON_WINDOWS = """
import os, sys, time, numpy
del os.sysconf, os.register_at_fork, os.fork, time.CLOCK_MONOTONIC
sys.platform, sys.modules["fcntl"] = "win32", None
import hlow.frameworks.jax.pjrt
"""


@pytest.mark.parametrize(
    "action",
    [
        "hlow.compile(sys.argv[1])",
        "hlow.load(sys.argv[1])",
        "hlow.register_custom_call('same', abs)",
        "import hlow.cli; sys.exit(hlow.cli.main(['run', sys.argv[1]]))",
        "import hlow.cli; sys.exit(hlow.cli.main(['compile', sys.argv[1], '-o', sys.argv[1] + '.o']))",
    ],
)
def test_windows_is_told_to_use_wsl(action, tmp_path):
    (path := tmp_path / "m.hlo").write_text("ROOT x = f32[] constant(1)")
    done = subprocess.run(
        [sys.executable, "-c", AS_ON_WINDOWS + action, path], capture_output=True, text=True
    )
    lines = done.stderr.splitlines()
    assert done.returncode and "hlow needs WSL" in lines[-1], done.stderr
    assert len(lines) == 1 if "cli" in action else lines[-1].startswith("hlow.HlowError")
