"""Loads an image into this process, and calls it."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from hlow.backends.artifact import Array, Artifact, as_blob
from hlow.backends.interface import Options, Runner, Signature
from hlow.codegen.kernels import External
from hlow.errors import HlowError
from hlow.hlo.shapes import ArrayShape
from hlow.kernel.ir import Unit
from hlow.kernel.render import llvm
from hlow.runtime import externals, memory, python_entry, threads
from hlow.runtime.image import Image, Static
from hlow.runtime.interpreter import interpreter
from hlow.runtime.pool import parallel_for
from hlow.runtime.python_entry import ALIGNED, DENSE, STACK_BYTES, UNFIT_ARGUMENT
from hlow.target import cpu
from hlow.target.machine import allows_unaligned
from hlow.toolchain import native

_ENTRY = "hlow_enter"
_Entry = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, *[ctypes.py_object] * 2, *[ctypes.c_void_p] * 2)
_loaded_runtime: list[Callable[..., int]] = []


def _build_runtime() -> Artifact:
    unit = Unit(cpu.host())
    function = python_entry.python_entry(unit, interpreter(unit), parallel_for(unit)).named(_ENTRY)
    return Artifact({}, [as_blob(native.to_object(llvm.render([function], unit.machine), unit.machine))])


def _runtime(options: Options) -> Callable[..., int]:
    """The native code that every program is entered through."""
    if not _loaded_runtime:
        (code,) = options.cached(f"runtime for {cpu.host().description()}", _build_runtime).blobs
        library = native.Library(code.tobytes(), [_ENTRY])
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))  # Workers run this code until the process ends.
        _loaded_runtime.append(_Entry(library.address(_ENTRY)))
    return _loaded_runtime[0]


def _allocator(shape: ArrayShape) -> Callable[[], Array]:
    if shape.nbytes < memory.LARGE_BYTES:
        return functools.partial(np.empty, shape.dims, shape.dtype.numpy)
    return functools.partial(memory.large_array, shape)


class LoadedImage(Runner):
    def __init__(self, image: Image, signature: Signature, options: Options) -> None:
        self.image, self._enter = image, _runtime(options)
        arguments, results = signature.parameters, signature.results
        thread_count = threads.worth_starting(options.threads) if image.is_parallel else 1
        self.temp_bytes = image.arena_bytes + thread_count * image.scratch_bytes
        addresses = image.workspace_bytes(thread_count)
        self._workspace_bytes = addresses + 8 * (len(arguments) + len(results))
        self._needed_bytes = self._workspace_bytes + sum(shape.nbytes for shape in results)
        self._fits = self._needed_bytes <= memory.physical_bytes()
        # A donated argument takes its result's place in each call, so any cheap object will hold that.
        self._allocators = [
            tuple if n in image.donations else _allocator(shape) for n, shape in enumerate(results)
        ]
        self._donations = [(n, argument, results[n]) for n, argument in image.donations.items()]

        names = [static for static in image.statics if isinstance(static, str)]
        self._library = native.Library(image.code, names) if names else None
        image.align_constants()
        self._statics = np.array([self._address(static) for static in image.statics], np.uint64)
        # Weights that are mapped from a file are often unaligned. Only other people's code could mind.
        calls_out = any(isinstance(static, External) for static in image.statics)
        self.reads_unaligned = allows_unaligned(cpu.host()) and not calls_out
        self._program = python_entry.describe(
            arguments,
            table=image.table.ctypes.data,
            statics=self._statics.ctypes.data,
            threads=thread_count,
            pool=ctypes.addressof(threads.POOL_ADDRESS),
            addresses=addresses,
            result_count=len(results),
            array_flags=DENSE if self.reads_unaligned else DENSE | ALIGNED,
        )
        self._program_address = self._program.ctypes.data

    def _address(self, static: Static) -> int:
        if isinstance(static, str):
            assert self._library
            return self._library.address(static)
        return externals.resolve(static) if isinstance(static, External) else static.ctypes.data

    def run(self, arguments: tuple[Any, ...]) -> tuple[Array, ...]:
        results = self.run_unchecked(arguments)
        assert results is not None
        return results

    def run_unchecked(self, arguments: tuple[Any, ...], times: int | None = None) -> tuple[Array, ...] | None:
        """The results, or None unless every argument is an ndarray, fit to read, of its parameter's shape."""
        if not self._fits:
            memory.check_fits(self._needed_bytes, "its results and scratch")
        made: list[Any] = [allocate() for allocate in self._allocators]
        for n, argument, shape in self._donations:
            made[n] = np.ndarray(
                shape.dims, shape.dtype.numpy, arguments[argument].reshape(-1).view(np.uint8)
            )
        results = tuple(made)
        if self._workspace_bytes <= STACK_BYTES:
            status = self._enter(self._program_address, arguments, results, None, times)
        else:
            block = memory.spares.take(self._workspace_bytes)
            status = self._enter(self._program_address, arguments, results, block.address, times)
            memory.spares.give(block)
        if not status:
            return results
        if status == UNFIT_ARGUMENT:
            return None
        raise HlowError(f"the program stopped with status {status}")

    def profile(self, arguments: tuple[Array, ...]) -> Array:
        """For each step, the nanoseconds that it took in one run of the program, and how often it ran."""
        times = np.zeros((max(self.image.steps, default=0) + 1, 2), np.int64)
        self.run_unchecked(arguments, times.ctypes.data)
        return times
