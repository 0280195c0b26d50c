"""The system tools that shipped code is built and run with."""

import shutil
import subprocess

import pytest

from hlow.backends.cross.backend import CrossBackend

CROSS_TARGETS = ["aarch64", "riscv64", "hexagon", "wasm32"]


def need(*programs):
    if missing := [name for name in programs if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}")


def need_target(kind):
    (row,) = CrossBackend.survey(kind)
    if not row.runs:
        pytest.skip(row.note)


def tool(*command, input=b""):
    """Its standard output."""
    need(*[word for word in command[:1] if "/" not in word])
    done = subprocess.run(command, input=input, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout
