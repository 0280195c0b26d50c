"""Loads an image into this process, and calls it."""

from __future__ import annotations

import copy
import ctypes
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hlow.backends.artifact import Array, Artifact, as_blob
from hlow.backends.interface import Options, Runner, Signature
from hlow.codegen import communicator
from hlow.codegen.kernels import External
from hlow.errors import HlowError
from hlow.hlo.shapes import ArrayShape
from hlow.kernel.ir import Unit
from hlow.kernel.render import llvm
from hlow.runtime import communicators, externals, memory, python_entry, threads, user_calls
from hlow.runtime.image import Code, Image, Static
from hlow.runtime.interpreter import interpreter
from hlow.runtime.pool import parallel_for
from hlow.runtime.python_entry import ALIGNED, DENSE, STACK_BYTES, UNFIT_ARGUMENT
from hlow.runtime.step_log import Spans, StepLog
from hlow.target import cpu
from hlow.target.machine import allows_unaligned
from hlow.toolchain import native

_ENTRY = "hlow_enter"
_LISTED_REPEATS = 10_000  # launches in the loops of a run; a viewer of traces takes about a million in all
_Binder = Callable[[Array], Callable[..., int]]
_loaded_runtime: list[_Binder] = []
_SHARED_LIBRARIES: dict[bytes, native.Library] = {}
RUNTIME_CODE: dict[str, bytes] = {}  # A .hlow file adds its own, so that loading one compiles nothing.


def _build_runtime() -> Artifact:
    unit = Unit(cpu.host())
    function = python_entry.python_entry(unit, interpreter(unit), parallel_for(unit)).named(_ENTRY)
    return Artifact({}, [as_blob(native.to_object(llvm.render([function], unit.machine), unit.machine))])


def runtime_code(options: Options) -> tuple[str, bytes]:
    """The native code that every program is entered through, after the processor that it is for."""
    host = cpu.host()
    processor = " ".join([host.triple, host.chip, *sorted(host.features)])
    if processor not in RUNTIME_CODE:
        RUNTIME_CODE[processor] = (
            options.cached(f"runtime for {processor}", _build_runtime).blobs[0].tobytes()
        )
    return processor, RUNTIME_CODE[processor]


def _runtime(options: Options) -> _Binder:
    if not _loaded_runtime:
        _, code = runtime_code(options)
        library = native.Library(code, [_ENTRY])
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))  # Workers run this code until the process ends.
        _loaded_runtime.append(python_entry.binder(library.address(_ENTRY)))
    return _loaded_runtime[0]


def _shared_addresses(code: Code) -> dict[str, int]:
    """Each is linked once, and stays. A process has few of them, but may have room for few mappings."""
    addresses: dict[str, int] = {}
    for name, object_file in code.shared.items():
        if object_file not in _SHARED_LIBRARIES:
            _SHARED_LIBRARIES.setdefault(object_file, native.Library(object_file, [name], addresses))
        addresses[name] = _SHARED_LIBRARIES[object_file].address(name)
    return addresses


def _allocator(shape: ArrayShape) -> Callable[[], Array]:
    if shape.nbytes < memory.LARGE_BYTES:
        return functools.partial(np.empty, shape.dims, shape.dtype.numpy)
    return functools.partial(memory.large_array, shape)


def _viewer(argument: ArrayShape, result: ArrayShape) -> Callable[[Array], Array]:
    """Gives the result that lies in a donated argument's memory."""
    if argument == result:
        return operator.methodcaller("view")
    return lambda array: np.ndarray(result.dims, result.dtype.numpy, array.reshape(-1).view(np.uint8))


class LoadedImage(Runner):
    def __init__(self, image: Image, signature: Signature, options: Options) -> None:
        self.image, self.donations = image, image.donations
        arguments, results = signature.parameters, signature.results
        thread_count = threads.worth_starting(options.threads) if image.is_parallel else 1
        self.temp_bytes = image.arena_bytes + thread_count * image.scratch_bytes
        addresses = image.workspace_bytes(thread_count)
        self._workspace_bytes = addresses + python_entry.call_bytes(len(arguments), len(results))
        self._needed_bytes = self._workspace_bytes + sum(shape.nbytes for shape in results)
        self._fits = self._needed_bytes <= memory.physical_bytes()
        # A donated argument takes its result's place in each call, so any cheap object will hold that.
        self._allocators: list[Callable[[], Any]] = [
            tuple if n in image.donations else _allocator(shape) for n, shape in enumerate(results)
        ]
        self._donations = [
            (n, argument, _viewer(arguments[argument], results[n])) for n, argument in image.donations.items()
        ]

        self._shared = _shared_addresses(image.code)
        names = [x for x in image.statics if isinstance(x, str) and x not in self._shared]
        self._library = native.Library(image.code.own, names, self._shared) if names else None
        image.align_constants()
        self._links = user_calls.Links(options.threads)
        self._statics = np.array([self._address(static) for static in image.statics], np.uint64)
        # Weights that are mapped from a file are often unaligned. Only other people's code could mind.
        outside = [static for static in image.statics if isinstance(static, External)]
        calls_out = any(provider != communicator.PROVIDER for provider, _ in outside)
        self.reads_unaligned = allows_unaligned(cpu.host()) and not calls_out
        describe = functools.partial(
            python_entry.describe,
            arguments,
            table=image.table.ctypes.data,
            statics=self._statics.ctypes.data,
            threads=thread_count,
            pool=ctypes.addressof(threads.POOL_ADDRESS),
            addresses=addresses,
            result_count=len(results),
            array_flags=DENSE if self.reads_unaligned else DENSE | ALIGNED,
        )
        bind = _runtime(options)
        devices = {int(name) for provider, name in outside if provider == communicator.PROVIDER}

        def entry(unchecked: frozenset[int]) -> Callable[..., int]:
            enter = bind(describe(unchecked))
            for count in devices:
                enter = communicators.among(count, signature.name, enter)
            return enter

        self._entry = functools.cache(entry)
        self._enter = self._entry(frozenset())

    def sized(self, arguments: frozenset[int], results: Mapping[int, ArrayShape]) -> Runner:
        twin = copy.copy(self)
        twin._enter, twin._allocators = self._entry(arguments), list(self._allocators)
        # It touches only what its sizes need, and what cannot be mapped is an error anyway.
        twin._fits = True
        for number, shape in results.items():
            twin._allocators[number] = _allocator(shape)
        return twin

    def _address(self, static: Static) -> int:
        if isinstance(static, str) and static in self._shared:
            return self._shared[static]
        if isinstance(static, str):
            assert self._library
            return self._library.address(static)
        return externals.resolve(static, self._links) if isinstance(static, External) else static.ctypes.data

    def run(self, arguments: tuple[Any, ...]) -> tuple[Array, ...]:
        results = self.run_unchecked(arguments)
        assert results is not None
        return results

    def new_results(self, arguments: tuple[Any, ...]) -> tuple[Array, ...] | None:
        return self.run_unchecked(arguments, only_allocates=True)

    def run_into(self, arguments: tuple[Any, ...], results: tuple[Array, ...]) -> bool:
        return self.run_unchecked(arguments, results=results) is not None

    def run_unchecked(
        self,
        arguments: tuple[Any, ...],
        exporter: type | None = None,
        log: int = 0,
        results: Any = None,
        only_allocates: bool = False,
    ) -> tuple[Array, ...] | None:
        """The results, or None unless every argument is an ndarray, fit to read, of its parameter's shape.

        One of the class `exporter` will do too, if it has a dense buffer. The caller has checked its shape.
        Allocating and running are one function, since a small program takes about as long as a Python call.
        """
        if results is None:
            if not self._fits:
                memory.check_fits(self._needed_bytes, "its results and scratch")
            allocators = self._allocators
            results = (allocators[0](),) if len(allocators) == 1 else (*map(operator.call, allocators),)
            if self._donations:
                made = list(results)
                for n, argument, view in self._donations:
                    made[n] = view(arguments[argument])
                results = tuple(made)
            if only_allocates:
                return results
        if self._workspace_bytes <= STACK_BYTES:
            status = self._enter(arguments, results, 0, log, exporter)
        else:
            block = memory.spares.take(self._workspace_bytes)
            status = self._enter(arguments, results, block.address, log, exporter)
            memory.spares.give(block)
        if not status:
            return results
        if status == UNFIT_ARGUMENT:
            return None
        raise HlowError(f"the program stopped with status {status}")

    def profile(self, arguments: tuple[Array, ...]) -> Array:
        """For each step, the nanoseconds that it took in one run of the program, and how often it ran."""
        log = StepLog(max(self.image.steps, default=0) + 1)
        self.run_unchecked(arguments, log=log.address)
        return log.totals[:, :2]

    def watch(self, report: Callable[[Spans], None] | None) -> None:
        """From now on each run tells `report` when its kernels ran, or with None, no run does."""
        enter = self._entry(frozenset())

        def logged(arguments: Any, results: Any, workspace: int, _: int, exporter: type | None) -> int:
            step_count = max(self.image.steps, default=0) + 1
            log = StepLog(step_count, room=step_count + _LISTED_REPEATS)
            try:
                return enter(arguments, results, workspace, log.address, exporter)
            finally:
                if report and len((spans := log.spans()).steps):
                    report(spans)

        self._enter = enter if report is None else logged
