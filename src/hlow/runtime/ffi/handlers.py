"""Binds a handler to a call site when a program is loaded."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass

from hlow.codegen.call_site import CallSite
from hlow.errors import HandlerError, HlowError
from hlow.hlo.attributes import API_VERSIONS
from hlow.hlo.shapes import TupleShape
from hlow.hlo.text.notation import to_bytes
from hlow.kernel.ir import Unit
from hlow.kernel.render import llvm
from hlow.runtime.binding import Binding
from hlow.runtime.ffi import abi, callers, frames, invocation
from hlow.runtime.ffi.abi import Stage
from hlow.runtime.ffi.records import Context, Convention, Failure, Passage, Shared, Site, State
from hlow.runtime.ffi.services import NEWER, Services
from hlow.target import cpu
from hlow.toolchain import llvm_driver, native

_SPARE_SERVICES = 32  # so that a handler from newer headers gets an error, and does not jump into the void
_LIBC = ctypes.CDLL(None)
_free = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(("free", _LIBC))
_Deleter = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_StageCaller = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)


@dataclass(frozen=True, eq=False)
class Handler:
    """All that is registered under one name. A function's address is zero if there is none."""

    stages: tuple[int, ...]  # by `Stage`
    untyped: int
    types: Mapping[int, int]  # the address of each registered type's id -> that of its `abi.TypeInfo`

    def address(self) -> int:
        return _runtime().invoke

    def bind(self, site: CallSite, threads: int) -> Binding:
        return _BoundHandler(self, site, threads)


class _Runtime:
    """The native code and its records."""

    def __init__(self) -> None:
        services = Services(Unit(cpu.host()))
        call_stage = invocation.stage_caller(services)
        functions = services.functions()
        functions |= {"call_stage": call_stage, "invoke": invocation.invoker(services, call_stage)}
        named = [function.named(f"hlow_ffi_{name}") for name, function in functions.items()]
        code = native.to_object(llvm.render(named, cpu.host()), cpu.host())
        self._library = native.Library(code, [function.name for function in named])
        self.invoke, self.call_stage = self._address("invoke"), _StageCaller(self._address("call_stage"))

        self._memory = memory = frames.Memory()
        version = frames.words(abi.Version, major_version=abi.MAJOR_VERSION, minor_version=abi.MINOR_VERSION)
        header = frames.words(abi.Api, struct_size=abi.Api.SIZE + 8 * len(abi.SERVICES), api_version=version)
        self.api = memory.words([*header, *map(self._address, [*abi.SERVICES, *[NEWER] * _SPARE_SERVICES])])
        self.no_options = memory.words(frames.dictionary(memory, {}))
        self.shared = memory.record(Shared)
        self._open_queue()
        os.register_at_fork(after_in_child=self._open_queue)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # Its workers outlive the interpreter.

    def _address(self, name: str) -> int:
        return self._library.address(f"hlow_ffi_{name}")

    def _open_queue(self) -> None:
        """A forked child has none of the workers, and one of them may have held the lock."""
        ctypes.memset(self.shared, 0, Shared.runs.offset)
        _LIBC.pthread_mutex_init(ctypes.c_void_p(self.shared + Shared.mutex.offset), None)
        _LIBC.pthread_cond_init(ctypes.c_void_p(self.shared + Shared.condition.offset), None)


_only_runtime = functools.cache(_Runtime)


def _runtime() -> _Runtime:
    with llvm_driver.LOCK:
        return _only_runtime()


def _identified(type_id: int) -> int:
    """XLA may never see the type. If it does, it accepts an id that is unique, as an address is."""
    cell = ctypes.c_int64.from_address(type_id)
    cell.value = cell.value or type_id
    return cell.value


class _BoundHandler(Binding):
    def __init__(self, handler: Handler, site: CallSite, threads: int) -> None:
        convention = API_VERSIONS.index(site.api_version, 1)
        stages = handler.stages if site.is_typed else (0, 0, 0, handler.untyped)
        if not stages[Stage.EXECUTE]:
            raise HlowError(
                f"{site.describe()} has custom_call_api_version={convention}, "
                f"so it needs an execute handler that is registered with api_version={int(site.is_typed)}"
            )
        runtime = _runtime()
        self._memory = memory = frames.Memory()
        attributes = site.attributes() if site.is_typed else {}
        try:
            passages, attrs = frames.passages(memory, site), frames.dictionary(memory, attributes)
        except HlowError as error:
            raise HlowError(f"{site.describe()}: {error}") from None
        operand_count, array_count = len(site.operand_arrays), len(site.layouts)
        buffers = [passages + n * Passage.SIZE for n in range(array_count)]
        frame = frames.words(
            abi.CallFrame,
            struct_size=abi.CALL_FRAME_SIZE,
            api=runtime.api,
            args=frames.buffer_list(memory, buffers[:operand_count]),
            rets=frames.buffer_list(memory, buffers[operand_count:]),
            attrs=attrs,
        )
        types = [
            State.words(type_id=_identified(type_id), deleter=info and abi.TypeInfo.at(info).deleter)
            for type_id, info in handler.types.items()
        ]
        record = memory.record(
            Site,
            owner=id(self),
            frame=frame,
            handlers=stages,
            convention=convention,
            has_tuple_result=isinstance(site.result, TupleShape),
            text=memory.data(text := to_bytes(site.config)),
            text_length=len(text),
            passages=passages,
            operand_count=operand_count,
            array_count=array_count,
            types=memory.words(word for each in types for word in each),
            type_count=len(types),
            no_options=runtime.no_options,
            threads=threads,
            shared=runtime.shared,
            caller_key=callers.CALLER.key,
        )
        super().__init__(site, record)
        if convention == Convention.TYPED:
            self._check_version(stages[Stage.EXECUTE])
        if stages[Stage.INSTANTIATE]:
            self._instantiate(stages[Stage.INSTANTIATE])

    def _call(self, handler: int, context: int, extension: int = 0) -> None:
        """Outside any run, so the frame's buffers have shapes and no data."""
        frame = abi.CallFrame.ctype().from_buffer_copy(Site.at(self.record).frame)
        frame.ctx, frame.extension_start = context, extension
        if failure := _runtime().call_stage(handler, ctypes.addressof(frame)):
            raise self.error(1, failure)

    def _check_version(self, handler: int) -> None:
        memory = frames.Memory()
        metadata = memory.record(abi.Metadata)
        extension = memory.record(abi.MetadataExtension, type=abi.METADATA_EXTENSION, metadata=metadata)
        self._call(handler, context=0, extension=extension)
        version = abi.Version.at(metadata + abi.Metadata.api_version.offset)
        if version.major_version != abi.MAJOR_VERSION:
            raise HlowError(
                f"the handler of {self.site.describe()} was built for XLA's FFI "
                f"{version.major_version}.{version.minor_version}, and hlow has {abi.MAJOR_VERSION}.x"
            )

    def _instantiate(self, handler: int) -> None:
        context = self._memory.record(Context, site=self.record, stage=Stage.INSTANTIATE)
        state = State.at(context + Context.states.offset)
        try:
            self._call(handler, context)
        finally:
            if state.deleter:
                self.on_drop = functools.partial(_Deleter(state.deleter), state.object)
        ctypes.memmove(self.record + Site.state.offset, ctypes.addressof(state), State.SIZE)

    def error(self, status: int, failure: int) -> HlowError:
        number, message = Failure.at(failure).code, ctypes.string_at(failure + Failure.message.offset)
        _free(failure)
        code = abi.Code(number) if number in set(abi.Code) else abi.Code.UNKNOWN
        text = message.decode(errors="replace")
        return HandlerError(f"{self.site.describe()} failed with {code.name}: {text}", code)
