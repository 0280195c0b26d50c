import errno
import os
import subprocess
import sys

import numpy as np
import pytest

import hlow
from hlow.backends import artifact, container
from hlow.backends.cpu.backend import CpuBackend
from hlow.compiler import cache

PROGRAM = """HloModule m
ENTRY e {
  x = f32[3] parameter(0)
  c = f32[3] constant({1, 2, 3})
  ROOT y = f32[3] multiply(x, c)
}"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    hlow.compile(PROGRAM)  # loads the runtime, which has an entry of its own
    monkeypatch.setenv("HLOW_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def builds(folder, monkeypatch):
    calls, build = [], CpuBackend.compile
    monkeypatch.setattr(CpuBackend, "compile", lambda *given: calls.append(given) or build(*given))
    return calls


def run(program=PROGRAM, **options):
    return hlow.compile(program, **options)(np.full(3, 2, np.float32)).tolist()


def test_a_second_process_needs_no_parser_pass_or_code_generation(folder):
    script = f"""
import sys, hlow, numpy
if sys.argv[1:]:
    from hlow.toolchain import native
    del native.request
print(hlow.compile({PROGRAM!r})(numpy.ones(3, "f4")).tolist())
stages = "hlow.passes", "hlow.readers.hlo", "hlow.nests", "hlow.schedule.simd", "hlow.codegen.simd"
print(any(name.startswith(stages) for name in sys.modules))
"""
    outputs = [
        subprocess.check_output([sys.executable, "-c", script, *x], text=True) for x in ([], ["again"])
    ]
    assert outputs == ["[1.0, 2.0, 3.0]\nTrue\n", "[1.0, 2.0, 3.0]\nFalse\n"]


def test_the_key_covers_content_options_and_installation(builds, tmp_path, monkeypatch):
    (path := tmp_path / "program").write_text(PROGRAM)
    assert run() == run(path) == run(PROGRAM.encode(), threads=1) == [2, 4, 6] and len(builds) == 1
    path.write_text(PROGRAM.replace("2, 3}", "2, 4}"))
    assert run(path) == [2, 4, 8] and len(builds) == 2
    assert run(donate=[0]) == run(donate=[0]) == [2, 4, 6] and len(builds) == 3
    monkeypatch.setattr(cache, "_installation", lambda: b"another")
    assert run() == [2, 4, 6] and len(builds) == 4


def test_a_cached_program_finds_its_custom_calls_anew(builds):
    program = 'x = f32[3] parameter(0)\nROOT y = f32[3] custom-call(x), custom_call_target="cached_call"'
    hlow.register_custom_call("cached_call", lambda x: x + 1)
    assert run(program) == [3, 3, 3]
    hlow.register_custom_call("cached_call", lambda x: x + 2)
    assert run(program) == [4, 4, 4] and len(builds) == 1


@pytest.mark.parametrize("place", [0, 8, 12, 16, 40, 1000, -1, "empty", "short"])
def test_a_damaged_entry_is_rebuilt(folder, builds, place):
    run()
    (entry,) = folder.iterdir()
    data = bytearray(entry.read_bytes())
    if isinstance(place, int):
        data[place] ^= 1
    entry.write_bytes({"empty": b"", "short": data[:-1]}.get(place, data))
    assert run() == run() == [2, 4, 6] and len(builds) == 2


def test_the_least_recently_used_entry_goes_and_strangers_stay(folder, builds, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT_BYTES", 10_000)
    first, second, third = (PROGRAM.replace("2, 3}", f"2, {n}}}") for n in range(3))
    run(first), run(second)
    (folder / "notes.txt").write_bytes(bytes(20_000))
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    run(first), run(third), run(first)
    assert len(builds) == 3 and len(list(folder.iterdir())) == 3 and (folder / "notes.txt").exists()


def test_the_folder_is_listed_about_once_for_each_256th_of_the_limit(folder, monkeypatch):
    trimmed = []
    monkeypatch.setattr(cache, "_trim", trimmed.append)
    monkeypatch.setattr(cache, "_installation", lambda: b"any")  # so that the lots are the same on each run
    monkeypatch.setattr(cache, "LIMIT_BYTES", 256 * 10 * 4096)
    for n in range(200):
        cache.fetch(n, b"", lambda: artifact.Artifact({}, []))
    assert 10 <= len(trimmed) <= 30 and len(list(folder.iterdir())) == 200


def test_a_full_disk_is_harmless(folder, monkeypatch):
    def write(file, _):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(container, "write", write)
    assert run() == [2, 4, 6] and not list(folder.iterdir())


def test_a_directory_that_cannot_be_made_is_harmless(folder):
    folder.write_text("a file")
    assert run() == [2, 4, 6] and folder.read_text() == "a file"


def test_where_the_cache_is(builds, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("HLOW_CACHE_DIR", "")
    assert run() == run() and len(builds) == 2 and not list(tmp_path.iterdir())
    monkeypatch.delenv("HLOW_CACHE_DIR")
    assert run() == run() and len(builds) == 3 and len(list((tmp_path / "hlow").iterdir())) == 1


def test_entries_are_private_whatever_the_umask(folder):
    before = os.umask(0)
    try:
        run()
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())] == [0o700, 0o600]


@pytest.mark.parametrize("mode", [0o775, 0o757, 0o1777])
def test_a_folder_that_others_can_write_to_is_not_used(folder, builds, mode):
    run()
    folder.chmod(mode)
    with pytest.warns(UserWarning, match="others can write to"):
        assert run() == [2, 4, 6] and run(PROGRAM.replace("2, 3}", "2, 4}")) == [2, 4, 8]
    assert len(builds) == 3 and len(list(folder.iterdir())) == 1


def test_another_users_folder_is_not_used():
    status = os.stat_result((0o40700, 0, 0, 1, os.geteuid() + 1, 0, 0, 0, 0, 0))
    assert cache._others_can_write(status)


def test_an_entry_that_others_can_write_to_is_rebuilt(folder, builds):
    run()
    (entry,) = folder.iterdir()
    entry.chmod(0o666)
    assert run() == run() == [2, 4, 6] and len(builds) == 2 and entry.stat().st_mode & 0o777 == 0o600
