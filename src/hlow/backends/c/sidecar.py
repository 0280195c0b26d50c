"""How a library finds its weights in a file of their own."""

from __future__ import annotations

from hlow.backends.c import data, statuses
from hlow.backends.c.header import comment
from hlow.backends.c.statuses import Status
from hlow.backends.weights_file import WeightsFile
from hlow.kernel.builder import Builder
from hlow.kernel.ir import I8, I32, I64, POINTER, Function, Type, Unit, Value

_ADDRESS = "hlow.weights_file"
DEFINITION = {_ADDRESS: f"@{_ADDRESS} = internal global i64 0, align 8"}

# The same on Linux, macOS and the BSDs.
_READ_ONLY, _SEEK_END, _PROT_READ, _MAP_PRIVATE = 0, 2, 1, 2


def address(b: Builder) -> Value:
    """Of the file's first byte, as an i64. It is 0 until the caller has given the file."""
    return b.atomic_load(I64, b.address_of(_ADDRESS))


def use_function(unit: Unit, file: WeightsFile, word: Type, name: str) -> Function:
    b = Builder(unit, "use_weights", [POINTER, word], I32)
    start, nbytes = b.parameters
    number, stamp = b.cast("ptrtoint", start, I64), file.stamp.encode()
    b.return_if(number.eq(0) | (number & data.ALIGNMENT - 1).ne(0), Status.NO_WEIGHTS.value)
    b.return_if(b.resize(nbytes, I64, False).ne(file.nbytes), Status.WRONG_WEIGHTS.value)
    with b.loop(0, len(stamp)) as n:
        differs = b.load(I8, start, n + file.stamp_offset).ne(b.load(I8, b.table(stamp), n))
        b.return_if(differs, Status.WRONG_WEIGHTS.value)
    b.atomic("xchg", b.address_of(_ADDRESS), number)
    b.return_(0)
    return b.function.named(f"{name}_use_weights")


def open_function(unit: Unit, use: Function, name: str) -> Function:
    """For a 64-bit target with a C library."""
    b = Builder(unit, "open_weights", [POINTER], I32)
    descriptor = b.call_c("open", I32, b.parameters[0], b.constant(_READ_ONLY, I32))
    b.return_if(descriptor < 0, Status.NO_WEIGHTS.value)
    nbytes = b.call_c("lseek", I64, descriptor, b.constant(0), b.constant(_SEEK_END, I32))
    how = b.constant(_PROT_READ, I32), b.constant(_MAP_PRIVATE, I32)
    start = b.call_c("mmap", POINTER, b.constant(0, POINTER), nbytes, *how, descriptor, b.constant(0))
    b.call_c("close", I32, descriptor)
    b.return_if(b.cast("ptrtoint", start, I64).eq(-1), Status.NO_WEIGHTS.value)
    status = b.call(use, start, nbytes)
    with b.if_(status.ne(0)):
        b.call_c("munmap", I32, start, nbytes)
    b.return_(status)
    return b.function.named(f"{name}_open_weights")


def definitions(name: str, file: WeightsFile) -> list[str]:
    return [
        *statuses.definition(name, Status.NO_WEIGHTS),
        *statuses.definition(name, Status.WRONG_WEIGHTS),
        "/* The size of the file of weights. */",
        f"#define {name.upper()}_WEIGHTS_BYTES ((size_t){file.nbytes})",
        "",
    ]


def declarations(name: str, can_open: bool) -> list[str]:
    upper = name.upper()
    use = (
        "The weights are in a safetensors file, which the library needs before any run. This takes the whole "
        f"file from memory of yours, which must be aligned to {data.ALIGNMENT} bytes and stay as it is. "
        f"Returns 0, {upper}_NO_WEIGHTS or {upper}_WRONG_WEIGHTS."
    )
    lines = [*comment(use), f"int {name}_use_weights(const void *file, size_t bytes);", ""]
    if can_open:
        lines += ["/* The same, but it maps the file, until the process ends. */"]
        lines += [f"int {name}_open_weights(const char *path);", ""]
    return lines
