"""Runs kernels for AMX on any x86-64 host, with calls to `amx_model.c` in place of its instructions."""

import ctypes
import functools
import re
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from hlow.backends.cpu import linkage
from hlow.target import cpu
from hlow.toolchain import native
from support.shipping_tools import tool

_INTRINSIC = re.compile(r"@llvm\.x86\.(?=tile|tdp|ldtilecfg)")
_FEATURES = {"amx-tile", "amx-int8", "amx-bf16", "amx-fp16"}


@functools.cache
def model():
    with tempfile.TemporaryDirectory() as folder:
        source = str(Path(__file__).with_name("amx_model.c"))
        tool("cc", "-O3", "-shared", "-fPIC", source, "-o", f"{folder}/amx.so")
        return ctypes.CDLL(f"{folder}/amx.so", ctypes.RTLD_GLOBAL)


def counter(name):
    return ctypes.c_long.in_dll(model(), f"amx_{name}")


def take_fault():
    fault = ctypes.c_char_p.in_dll(model(), "amx_first_fault")
    why, fault.value = fault.value, None
    return why and why.decode()


def with_amx(machine):
    """With the vectors, caches and tiles of a Xeon. LLVM splits vectors that are too wide."""
    features = machine.features | _FEATURES
    return replace(
        machine, features=features, vector_bytes=64, vector_registers=32, l1_bytes=48 << 10, l2_bytes=2 << 20
    )


@contextmanager
def modelled():
    """Yields a machine to compile for. No instruction may fault, and all tiles must be released."""
    if not cpu.host().triple.startswith("x86_64"):
        pytest.skip("needs x86-64")
    counter("products").value = counter("configurations").value = 0

    def request(text, *rest, original=native.request):
        return original(_INTRINSIC.sub("@amx_", text), *rest)

    with mock.patch.object(native, "request", request), mock.patch.dict(linkage._SHARED, clear=True):
        yield with_amx(cpu.host())
    assert take_fault() is None
    assert counter("threads_holding_tiles").value == 0
