"""Runs compiled code with an unreadable page against every buffer, so that a stray access is a crash."""

import ctypes
import mmap
from unittest import mock

import numpy as np

from hlow.backends.cpu import loader
from hlow.backends.cpu.build import build_image
from hlow.backends.interface import Options, Signature
from hlow.hlo.sizes import substitute
from hlow.hlo.symbolic import replace_in_shape
from hlow.passes.padding import pad_to_bounds
from hlow.passes.pipeline import run_passes
from hlow.runtime import assemble, memory

_LIBC = ctypes.CDLL(None)


def guarded(dims, dtype, at_end, alignment=1):
    """An array that touches a guard page with its last byte, or else with its first."""
    nbytes = int(np.prod(dims, dtype=int)) * np.dtype(dtype).itemsize
    inside = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, inside + 2 * mmap.PAGESIZE), np.uint8)
    for offset in (0, mmap.PAGESIZE + inside):
        assert not _LIBC.mprotect(ctypes.c_void_p(pages.ctypes.data + offset), mmap.PAGESIZE, 0)
    pages[mmap.PAGESIZE : mmap.PAGESIZE + inside] = 0xFF  # NaNs, for whatever reads what nothing wrote
    slack = (inside - nbytes) // alignment * alignment
    return np.ndarray(dims, dtype, pages, mmap.PAGESIZE + slack * at_end)


def run_guarded(module, machine, arguments, at_end, sizes=None):
    """Arguments, results, constants, each temporary, and the scratch of the one thread.

    A symbolic module comes with its `sizes` by name, and a caller's arrays then have no padding.
    """
    if sizes:
        module, interface = pad_to_bounds(module, limits_loops=True)
        values = {symbol: sizes[symbol.name] for symbol in interface.symbols}
        arguments = [*arguments, np.array(list(values.values()), np.int32)]
        exact = [replace_in_shape(x, lambda size: substitute(size, values)) for x in interface.results]
    copies = {}

    def copy_of(array):
        copy = guarded(array.shape, array.dtype, at_end)
        copy[...] = array
        return copy

    def recipe(assembler, buffer, original=assemble.Assembler._recipe):
        if buffer.kind in ("argument", "result"):
            return original(assembler, buffer)
        if buffer not in copies:
            is_constant = buffer.data is not None
            copies[buffer] = (
                copy_of(buffer.data) if is_constant else guarded([buffer.nbytes], "u1", at_end, 16)
            )
        return assembler._static(copies[buffer])

    def workspace(nbytes):
        block = guarded([nbytes], "u1", True, 64)
        return memory.HostMemory(block, block.ctypes.data, nbytes)

    signature = Signature.of(module)
    with mock.patch.object(assemble.Assembler, "_recipe", recipe):
        image = build_image(run_passes(module, machine), machine)
    changes = {
        "_allocator": lambda shape: lambda: guarded(shape.dims, shape.dtype.numpy, at_end),
        "STACK_BYTES": 0,
    }
    with (
        mock.patch.multiple(loader, **changes),
        mock.patch.multiple(memory, spares=mock.Mock(take=workspace), aligned=lambda data: data),
    ):
        loaded = loader.LoadedImage(image, signature, Options())
        if sizes:
            loaded = loaded.sized(frozenset(range(len(interface.parameters))), dict(enumerate(exact)))
        return loaded.run(
            tuple(copy_of(np.asarray(x).view(s.dtype.numpy)) for x, s in zip(arguments, signature.parameters))
        )
