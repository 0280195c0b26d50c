"""The `main` of an emulated program. It reads the arguments from standard input and writes out the results.

It needs no C library: its only system calls are mmap, read, write and exit.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Sequence

from hlow.backends.cpu.standalone.program import Routine, Standalone
from hlow.backends.interface import Signature
from hlow.hlo.shapes import ArrayShape
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I32, I64, POINTER, Operand, Value
from hlow.toolchain import linking

ENTRY = "hlow_main"
NO_MEMORY, BROKEN_STREAM = 3, 4  # exit statuses, after the program's own

# Linux numbers them alike on these three processors, and `host.js` follows it.
_READ, _WRITE, _EXIT, _MMAP = 63, 64, 94, 222
_READ_WRITE, _PRIVATE_ANONYMOUS = 3, 0x22

# word f(six arguments, number), as machine code: llvmlite has no assembler for other processors.
_SYSTEM_CALL = "hlow.system_call"
_INSTRUCTIONS = {
    "aarch64": (0xAA0603E8, 0xD4000001, 0xD65F03C0),  # mov x8, x6; svc 0; ret
    "riscv64": (0x00080893, 0x00000073, 0x00008067),  # mv a7, a6; ecall; ret
    "hexagon": (0x919DC006, 0x5400C004, 0x529FC000),  # r6 = memw(sp); trap0(#1); jumpr lr
}


def offsets(shapes: Sequence[ArrayShape]) -> list[int]:
    """Where each array starts in a stream, and then the stream's length."""
    return [0, *itertools.accumulate(-(-shape.nbytes // 128) * 128 for shape in shapes)]


def _system_call_definition(architecture: str) -> str:
    if architecture == "wasm32":
        return f'declare ptr @{_SYSTEM_CALL}({", ".join(["ptr"] * 7)}) "wasm-import-name"="system_call"'
    code = struct.pack("<3I", *_INSTRUCTIONS[architecture]).hex("\\")
    return f'@{_SYSTEM_CALL} = internal constant [12 x i8] c"\\{code}", section ".text.system_call", align 16'


def _system_call(b: Builder, number: int, *arguments: Operand) -> Value:
    values = [
        x if isinstance(x, Value) else b.constant(x)
        for x in (*arguments, *[0] * (6 - len(arguments)), number)
    ]
    words = [x if x.type == POINTER else b.cast("inttoptr", x, POINTER) for x in values]
    return b.call_pointer(b.address_of(_SYSTEM_CALL), POINTER, *words)


def _exit_if_error(b: Builder, returned: Value, status: int) -> None:
    """Errors are small negative numbers, and zero is the end of a stream."""
    with b.if_(returned.eq(0) | b.compare("ugt", returned, b.cast("inttoptr", b.constant(-4096), POINTER))):
        _system_call(b, _EXIT, status)


def _transfer(b: Builder, number: int, descriptor: int, start: Value, nbytes: int) -> None:
    done = b.variable(0)
    with b.forever():
        b.leave_if(done.get() >= nbytes)
        count = _system_call(b, number, descriptor, b.offset(start, done.get()), nbytes - done.get())
        _exit_if_error(b, count, BROKEN_STREAM)
        done.set(done.get() + b.cast("ptrtoint", count, I64))


def executable(program: Standalone, routine: Routine, signature: Signature) -> bytes:
    b, machine = Builder(program.unit, "main", []), program.machine
    (*arguments, read), (*results, written) = offsets(signature.parameters), offsets(signature.results)
    size = read + written + program.workspace_bytes
    memory = _system_call(b, _MMAP, 0, size, _READ_WRITE, _PRIVATE_ANONYMOUS, -1)
    _exit_if_error(b, memory, NO_MEMORY)
    _transfer(b, _READ, 0, memory, read)
    status = program.run(
        b,
        routine,
        [b.offset(memory, start) for start in arguments],
        [b.offset(memory, read + start) for start in results],
        b.offset(memory, read + written),
        b.constant(1, I32),
    )
    _transfer(b, _WRITE, 1, b.offset(memory, read), written)
    _system_call(b, _EXIT, b.resize(status, I64, False))
    definition = _system_call_definition(machine.triple.partition("-")[0])
    code = program.object_file([b.function.named(ENTRY)], {_SYSTEM_CALL: definition})
    return b"".join(linking.executable(machine, code, [ENTRY]))
