"""Replacing a file keeps its access, and a killed writer leaves nothing for good."""

import os
import subprocess
import sys

import pytest

from hlow.compiler import files

# Stops in the middle of writing, until its standard input closes.
WRITER = """
import os, sys
from hlow.compiler import files
if sys.argv[2] == "named":
    vars(os).pop("O_TMPFILE", None)
with files.writing(sys.argv[1]) as file:
    file.write(b"new")
    file.flush()
    print(flush=True)
    sys.stdin.read()
"""


def write(path, content=b"new"):
    with files.writing(str(path)) as file:
        file.write(content)


def paused_writer(path, kind):
    command = [sys.executable, "-c", WRITER, path, kind]
    writer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert writer.stdout.readline() == b"\n"
    return writer


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666, 0o755, 0o400])
@pytest.mark.parametrize("name", ["file", "link"])
def test_a_replaced_file_keeps_its_mode_and_gets_a_new_time(tmp_path, mode, name):
    write(path := tmp_path / "file", b"old")
    (tmp_path / "link").symlink_to("file")
    os.utime(path, (1, 1))
    path.chmod(mode)
    write(tmp_path / name)
    assert path.read_bytes() == b"new" and (tmp_path / "link").is_symlink()
    assert path.stat().st_mode & 0o777 == mode and path.stat().st_mtime > 1


def test_a_new_file_has_the_mode_that_open_gives(tmp_path):
    write(tmp_path / "ours")
    (tmp_path / "plain").write_bytes(b"")
    assert (tmp_path / "ours").stat().st_mode == (tmp_path / "plain").stat().st_mode


@pytest.mark.parametrize("kind", ["usual", "named"])
def test_a_killed_writer_leaves_the_old_file_and_nothing_else_for_good(tmp_path, kind):
    write(tmp_path / "file", b"old")
    with paused_writer(tmp_path / "file", kind) as writer:
        writer.kill()
    assert all(path.stat().st_mode & 0o077 == 0 for path in tmp_path.glob("*.hlow-partial"))
    write(tmp_path / "other")
    assert sorted(os.listdir(tmp_path)) == ["file", "other"] and (tmp_path / "file").read_bytes() == b"old"


def test_a_living_writer_keeps_its_partial_file(tmp_path):
    with paused_writer(tmp_path / "file", "named") as writer:
        write(tmp_path / "other")
    assert writer.returncode == 0 and (tmp_path / "file").read_bytes() == b"new"
