"""The life of LLVM's worker processes. Each test has a parent process of its own."""

import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

PRELUDE = """
import os, signal, sys, threading, time
import numpy as np
import hlow
from hlow.backends.cpu import build, objects
from hlow.target import cpu
from hlow.toolchain import llvm_driver, native, workers

build.usable_cores = lambda: 4

def program(count):
    lines = [f"x{n} = f32[{70 + n}] parameter({n})\\ny{n} = f32[{70 + n}] tanh(x{n})" for n in range(count)]
    return "\\n".join([*lines, f"ROOT all = tuple({', '.join(f'y{n}' for n in range(count))})"])

def check(count, threads=2):
    objects._RECENT.clear()
    arguments = [np.linspace(-3, 3, 70 + n, dtype=np.float32) for n in range(count)]
    results = hlow.compile(program(count), threads=threads)(*arguments)
    for x, y in zip(arguments, results, strict=True):
        np.testing.assert_allclose(y, np.tanh(x.astype(float)), atol=1e-6)
    return b"".join(y.tobytes() for y in results)

def pids():
    return sorted(worker.process.pid for worker in workers.POOL.all)

def request(lines):
    body = "".join(f"%v{n + 1} = udiv i64 %v{n}, %v{n // 2}\\n" for n in range(lines))
    return native.request(f"define i64 @f(i64 %v0) {{\\n{body}ret i64 %v{lines}\\n}}", cpu.host(), "object")

def once_busy(action):
    def send(worker, request, original=workers._Worker.send):
        original(worker, request)
        action(worker.process.pid)
    workers._Worker.send = send
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc")


def command(script):
    return [sys.executable, "-W", "error::ResourceWarning", "-c", PRELUDE + textwrap.dedent(script)]


def output_of(script):
    done = subprocess.run(command(script), capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_workers_start_only_for_a_large_program_and_then_last():
    script = """
        check(2)
        print(len(pids()))
        check(200)
        print(len(first := pids()))
        check(200)
        print(pids() == first)
    """
    assert output_of(script) == ["0", "2", "True"]


def test_one_thread_means_no_worker_and_the_same_bits():
    script = """
        alone = check(200, threads=1)
        print(len(pids()))
        workers.in_worker(request(1), "cpu")
        del llvm_driver.run
        print(check(200) == alone)
    """
    assert output_of(script) == ["0", "True"]


def test_a_crash_is_an_error_and_the_next_compile_works():
    script = """
        for kind, text in [("x86", "llvm.aarch64.clrex"), ("other", "llvm.x86.sse2.pause")]:
            if cpu.host().triple.startswith("x86") == (kind == "x86"):
                text = f"define void @f() {{ call void @{text}() ret void }}"
                foreign = native.request(text, cpu.host(), "object")
        workers.in_worker(request(1), "cpu")
        try:
            with workers.Batch("mychip", 2) as batch:
                batch.add(foreign, print)
        except hlow.HlowError as error:
            print("cannot make code for mychip: LLVM ERROR: Cannot select" in str(error))
        check(3)
    """
    assert output_of(script) == ["True"]


def test_the_work_of_a_killed_worker_is_done_again():
    script = """
        expected, killed = check(200, threads=1), []
        workers.in_worker(request(1), "cpu")
        once_busy(lambda pid: len(killed) < 2 and (killed.append(pid), os.kill(pid, signal.SIGKILL)))
        print(check(200) == expected, len(killed), set(killed) & set(pids()))
    """
    assert output_of(script) == ["True", "2", "set()"]


def test_workers_that_are_always_killed_give_an_error():
    script = """
        once_busy(lambda pid: os.kill(pid, signal.SIGKILL))
        try:
            workers.in_worker(request(3000), "cpu")
        except hlow.HlowError as error:
            print(error)
    """
    assert " ".join(output_of(script)) == "cannot make code for cpu: LLVM's process ended: Killed"


def test_any_number_of_workers_may_end_while_idle():
    script = """
        for worker in [workers.POOL.start() for _ in range(4)]:
            worker.is_ready = bool(worker.receive())
            workers.POOL.give_back(worker)
            os.kill(worker.process.pid, signal.SIGTERM)
            os.waitid(os.P_PID, worker.process.pid, os.WEXITED | os.WNOWAIT)
        check(2, threads=4)
        print(pids())
    """
    assert output_of(script) == ["[]"]


def test_what_is_printed_to_a_closed_stream_reaches_no_worker():
    script = """
        import contextlib
        report = os.dup(1)
        os.closerange(0, 2)
        workers.in_worker(request(1), "cpu")
        with contextlib.suppress(OSError):
            os.write(1, b"hello")
        os.write(report, b"%r" % (workers.in_worker(request(2), "cpu") == llvm_driver.run(request(2))))
    """
    assert output_of(script) == ["True"]


@pytest.mark.parametrize(
    "change",
    [
        "sys.path.append(b'/no/text')",
        "import tempfile; os.chdir(gone := tempfile.mkdtemp()); os.rmdir(gone); sys.path.append('lib')",
        "signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
    ],
)
def test_a_worker_starts_in_an_unusual_process(change):
    script = f"""
        {change}
        print(workers.in_worker(request(1), "cpu") == llvm_driver.run(request(1)))
    """
    assert output_of(script) == ["True"]


def test_ctrl_c_ends_a_busy_worker():
    script = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        once_busy(lambda pid: threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start())
        try:
            workers.in_worker(request(200_000), "cpu")
        except KeyboardInterrupt:
            print(pids())
    """
    assert output_of(script) == ["[]"]


def test_a_forked_child_has_workers_of_its_own():
    script = """
        workers.in_worker(request(1), "cpu")
        parents = pids()
        if not (child := os.fork()):
            signal.alarm(60)
            assert workers.in_worker(request(2), "cpu") == llvm_driver.run(request(2))
            print(len(pids()), set(pids()) & set(parents), flush=True)
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        print(workers.in_worker(request(3), "cpu") == llvm_driver.run(request(3)), pids() == parents)
    """
    assert output_of(script) == ["1", "set()", "True", "True"]


def test_a_busy_worker_ends_with_its_killed_parent_though_a_forked_child_lives_on():
    script = """
        workers.in_worker(request(1), "cpu")
        if not (child := os.fork()):
            sys.stdin.read()
            os._exit(0)
        once_busy(lambda pid: print(pid, child, flush=True))
        workers.in_worker(request(500_000), "cpu")
    """
    with subprocess.Popen(command(script), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        worker, child = map(int, parent.stdout.readline().split())
        os.kill(parent.pid, signal.SIGKILL)
        deadline = time.monotonic() + 20
        while is_running(worker) and time.monotonic() < deadline:
            time.sleep(0.01)
        assert is_running(child) and not is_running(worker)


@pytest.mark.parametrize("executable", ["/no/such/python", "/bin/false", "/bin/echo", ""])
def test_with_no_interpreter_to_start_llvm_runs_in_this_process(executable):
    script = f"""
        sys.executable = {executable!r}
        check(200)
        check(200)
        print(workers.POOL.can_start, pids())
    """
    assert output_of(script) == ["False", "[]"]
