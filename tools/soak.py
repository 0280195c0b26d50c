"""Uses hlow as a long-lived, busy program would, and prints what each check measured.

Each check has a process and a cache of its own. A wrong result, a crash, a hang or a leak fails it.
"""

import argparse
import errno
import gc
import itertools
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import hlow

SECONDS_FOR_A_CHECK, SECONDS_FOR_A_CHILD = 3600, 30
MOST_BYTES_A_CYCLE, MOST_BYTES_A_CALL = 200_000, 20


class Program:
    """x @ x + number, which is exact for small whole numbers. From a size of 200 it uses the pool."""

    def __init__(self, number, size=200, threads=2):
        shape = f"f32[{size},{size}]"
        self.text = f"""x = {shape} parameter(0)
            square = {shape} dot(x, x), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
            number = f32[] constant({number})
            numbers = {shape} broadcast(number), dimensions={{}}
            ROOT sum = {shape} add(square, numbers)"""
        self.number, self.size = number, size
        self.run = hlow.compile(self.text, threads=threads)

    def argument(self, fill=1):
        return np.full((self.size, self.size), fill, np.float32)

    def verify(self, result, fill=1):
        assert (np.asarray(result) == self.size * fill * fill + self.number).all(), "a wrong result"

    def check(self, fill=1):
        self.verify(self.run(self.argument(fill)), fill)


def compile_and_check(number, size=200):
    Program(number, size).check()


def resident_bytes():
    gc.collect()
    kilobytes = subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])
    return 1024 * int(kilobytes)


def start_child(work):
    if child := os.fork():
        return child
    signal.alarm(SECONDS_FOR_A_CHILD)
    try:
        work()
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)


def exit_code(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@contextmanager
def meanwhile(work):
    """Another thread calls `work` with 0, 1, 2 and so on."""
    stop = threading.Event()

    def repeat():
        for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            work(number)

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(repeat)
        try:
            yield
        finally:
            stop.set()
        running.result()


def threads(share):
    rounds, calls = max(int(25 * share), 1), 40

    def work(thread):
        for turn in range(rounds):
            own = Program(1 + turn * 4 + thread % 4, threads=1 + thread % 3)
            for _ in range(calls):
                own.check(thread)
                shared.check(thread)

    with ThreadPoolExecutor(8) as pool:
        shared, *_ = pool.map(Program, [0] * 8)  # They also race to start hlow.
        list(pool.map(work, range(8)))
    assert gc.isenabled()
    return f"8 threads, {8 * rounds} compiles, {16 * rounds * calls} calls"


def fork(share):
    os.environ["HLOW_CACHE_DIR"] = ""
    count, program = max(int(100 * share), 3), Program(0)
    program.check()

    def in_child():
        assert gc.isenabled(), "the child's garbage collector is off"
        program.check()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(compile_and_check, 1, 8).result()

    for work in (lambda number: compile_and_check(number, 8), lambda _: program.check()):
        with meanwhile(work):
            for turn in range(count):
                time.sleep(turn % 10 * 0.003)
                assert (code := exit_code(start_child(in_child))) == 0, f"a child ended with {code}"
    return f"{count} forks while a thread compiles, and {count} while it calls"


def processes(share):
    methods = multiprocessing.get_all_start_methods()
    compile_and_check(0)
    with meanwhile(compile_and_check):
        for method in methods:
            with multiprocessing.get_context(method).Pool(2) as pool:
                pool.map_async(compile_and_check, range(int(40 * share))).get(4 * SECONDS_FOR_A_CHILD)
    return f"multiprocessing by {', '.join(methods)}, while a thread compiles"


def long_program(number, count=200):
    """Its many kernels are worth workers, and no other number's program has them."""
    lines = [f"k = f32[] constant({number})"]
    for n in range(count):
        shape = f"f32[{70 + n}]"
        lines += [f"x{n} = {shape} parameter({n})", f"k{n} = {shape} broadcast(k), dimensions={{}}"]
        lines += [f"t{n} = {shape} tanh(x{n})", f"y{n} = {shape} add(t{n}, k{n})"]
    run = hlow.compile("\n".join([*lines, f"ROOT all = tuple({', '.join(f'y{n}' for n in range(count))})"]))
    results = run(*(np.full(70 + n, 20, np.float32) for n in range(count)))
    assert all((y == number + 1).all() for y in results), "a wrong result"


def workers(share):
    """Workers are killed as they compile. A compile may fail only if that strikes one kernel three times."""
    from hlow.backends.cpu import build
    from hlow.toolchain.workers import POOL, _Worker

    count, requests, killed, refused = max(int(100 * share), 6), itertools.count(), set(), []

    def send(worker, request, original=_Worker.send):
        original(worker, request)
        if (number := next(requests)) % 11 == 3:
            time.sleep(number % 7 * 0.001)
            killed.add(worker.process.pid)
            worker.process.kill()

    def work(number):
        try:
            long_program(number)
        except hlow.HlowError as error:
            assert "Killed" in str(error), error
            refused.append(number)
        if number % 10 == 3:
            assert (code := exit_code(start_child(lambda: long_program(-number)))) == 0, f"a child: {code}"

    _Worker.send, build.usable_cores = send, lambda: 2
    os.environ["HLOW_THREADS"] = "2"
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, range(count)))
    assert killed and len(refused) <= count // 6, f"{len(killed)} killed, {len(refused)} refused"
    assert len(POOL.all) <= 4, f"{len(POOL.all)} workers are left"
    return f"{count} long compiles on 2 threads, {len(killed)} workers killed, {len(refused)} refused"


def idle(share):
    Program(0, threads=8).check()
    time.sleep(0.5)
    start = time.process_time()
    time.sleep(seconds := 5 * share)
    return f"{1e3 * (time.process_time() - start):.2f} ms of CPU in {seconds:g} s, with a pool for 8 threads"


def crowding(share):
    cores, lines = os.cpu_count(), []
    for size in (200, 1000):
        programs = {n: Program(0, size, n) for n in (1, cores, 4 * cores, min(32 * cores, 256))}
        for count, program in programs.items():
            argument, calls = program.argument(), max(int(share * 4e10 / size**3), 1)
            program.check()
            wall, cpu = time.perf_counter(), time.process_time()
            for _ in range(calls):
                program.run(argument)
            wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
            lines.append(
                f"size {size}, {count} threads: {1e3 * wall / calls:.3f} ms, {1e3 * cpu / calls:.3f} of CPU"
            )
    return "\n  ".join([f"one call on {cores} cores", *lines])


def calls(share):
    count, programs = int(100_000 * share), [Program(0, 4), Program(0)]

    def resident_after(turns):
        for _ in range(turns):
            for program in programs:
                program.run(program.argument())
                program.run(program.argument().T)
        return resident_bytes()

    before = resident_after(100)
    growth = resident_after(count) - before
    assert growth < (1 << 20) + MOST_BYTES_A_CALL * count, f"grew by {growth:,} bytes"
    return f"grew by {growth:,} bytes in {count:,} calls each of two programs, with two kinds of argument"


def cycles(share):
    count = max(int(2000 * share), 100)  # With fewer, the heap's first few megabytes look like a leak.

    def resident_after(numbers):
        for number in numbers:
            compile_and_check(number, 20 + number * 7 % 300)
        return resident_bytes()

    before = resident_after(range(10))
    growth = (resident_after(range(10, 10 + count)) - before) // count
    assert growth < MOST_BYTES_A_CYCLE, f"grew by {growth:,} bytes a cycle"
    return f"grew by {growth:,} bytes a cycle, over {count:,} different programs"


def held(share):
    views = [lambda x: x, lambda x: x.T[1:], lambda x: x.ravel()[::3], memoryview, np.from_dlpack]
    count, programs = int(5000 * share), [Program(0, 4), Program(0)]

    def work(seed):
        random, kept = np.random.default_rng(seed), {}
        for turn in range(count):
            program, fill, place = programs[turn % 2], turn % 97, random.integers(16)
            if place in kept:
                Program.verify(*kept[place])
            kept[place] = program, views[turn % len(views)](program.run(program.argument(fill))), fill

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    return f"{4 * count:,} results and views, held while 4 threads call"


def full_disk(share):
    """The limit on a file's size makes writes fail part of the way through."""
    folder, program = Path(os.environ["HLOW_CACHE_DIR"]), Program(0, 8)
    program.run.save(saved := folder / "saved.hlow")
    before = sorted(folder.iterdir())
    for limit in (0, 100, 1000):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
        (other := Program(1, 8)).check()
        try:
            other.run.save(saved)
        except hlow.HlowError:
            program.verify(hlow.load(saved)(program.argument()))
        else:
            raise AssertionError("a file was saved to a full disk")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert sorted(folder.iterdir()) == before
    return "compiling works, and a failed save leaves the old file"


def read_only(share):
    """Permissions do not bind root, so a hook refuses each write as a read-only file system would."""
    home, refused = os.environ.pop("HLOW_CACHE_DIR"), set()
    os.environ.update(HOME=home, XDG_CACHE_HOME="")
    compile_and_check(0, 8)

    def refuse(event, details):
        is_write = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
        if (is_write or event in ("os.mkdir", "os.utime", "os.remove")) and str(details[0]).startswith(home):
            refused.add(event)
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    sys.addaudithook(refuse)
    for number in (0, 1):
        compile_and_check(number, 8)
    os.environ["HOME"] = os.path.join(home, "new")
    compile_and_check(0, 8)
    assert {"open", "os.mkdir", "os.utime"} <= refused
    return "compiling works in a read-only home, with and without a cache in it"


def damage(share):
    from hlow.backends.cpu import objects

    compile_and_check(0, 8)
    entries, random = sorted(Path(os.environ["HLOW_CACHE_DIR"]).iterdir()), np.random.default_rng(0)
    compile_and_check(1, 8)
    # The program's own entry, and that of its kernel.
    wholes = {entry: entry.read_bytes() for entry in set(entries[0].parent.iterdir()) - set(entries)}
    assert len(wholes) > 1
    for turn in range(count := int(500 * share)):
        for entry, whole in wholes.items():
            cut = random.integers(len(whole))
            start, rest = whole[:cut], whole[cut:]
            flipped = start + bytes([rest[0] ^ 1 << turn % 8]) + rest[1:]
            swapped = entries[turn // 5 % len(entries)].read_bytes()
            entry.write_bytes([start, start + bytes(len(rest)), flipped, whole + rest, swapped][turn % 5])
        objects._RECENT.clear()
        compile_and_check(1, 8)
    return f"{count} entries cut short, zeroed, flipped, lengthened or swapped"


def kills(share):
    """Passing the limit on a file's size kills the writer at that very byte."""
    folder, program = Path(os.environ["HLOW_CACHE_DIR"]), Program(0, 8)
    program.run.save(saved := folder / "saved.hlow")

    def die_at(limit, work):
        def doomed():
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
            work()

        assert exit_code(start_child(doomed)) == -signal.SIGXFSZ

    for number in range(1, 1 + (count := int(100 * share))):
        die_at(number * 97 % 1000, lambda number=number: Program(number, 8))
        (other := Program(number, 8)).check()
        die_at(number * 97 % 1000, lambda other=other: other.run.save(saved))
        program.verify(hlow.load(saved)(program.argument()))
    return f"{count} writers of the cache killed, and {count} of a saved file"


def sharing(share):
    from hlow.compiler import cache

    cache.LIMIT_BYTES = 100_000  # so that they also evict what the others are about to read
    count = int(500 * share)

    def work(seed):
        signal.alarm(SECONDS_FOR_A_CHECK)
        for number in np.random.default_rng(seed).integers(40, size=count):
            compile_and_check(number, 8)

    children = [start_child(lambda seed=seed: work(seed // 2)) for seed in range(4)]
    assert [exit_code(child) for child in children] == [0] * 4
    assert not list(Path(os.environ["HLOW_CACHE_DIR"]).glob("*partial"))
    return f"4 processes, {4 * count} compiles of 40 programs, one small cache"


CONCURRENCY = (threads, fork, processes, workers, idle, crowding)
MEMORY = (calls, cycles, held)
DISK = (full_disk, read_only, damage, kills, sharing)
CHECKS = {check.__name__: check for check in CONCURRENCY + MEMORY + DISK}


def passes(name, share):
    def work():
        signal.alarm(SECONDS_FOR_A_CHECK)
        os.environ["HLOW_CACHE_DIR"] = folder
        print(f"{name}: {CHECKS[name](share)}", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        if code := exit_code(start_child(work)):
            print(f"{name}: FAILED with exit code {code}", flush=True)
    return not code


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(CHECKS)}; the default is all")
    parser.add_argument("--share", type=float, default=1, help="how much of each check to run, from 0.01")
    options = parser.parse_args()
    if unknown := set(options.names) - set(CHECKS):
        parser.error(f"no such check: {', '.join(sorted(unknown))}")
    failed = [name for name in options.names or CHECKS if not passes(name, options.share)]
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
