"""Renders grid kernels as OpenCL C 1.2.

A kernel takes each buffer as a memory object and an offset in bytes, since OpenCL has no addresses.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hlow.kernel.grid import GridLaunch, space
from hlow.kernel.ir import Function, Type, Value
from hlow.kernel.render import c
from hlow.target.gpu import ALIGNMENT, Gpu

_HEADER = """\
#pragma OPENCL FP_CONTRACT OFF
typedef uchar u8; typedef ushort u16; typedef uint u32; typedef ulong u64;
typedef char i8; typedef short i16; typedef int i32; typedef long i64;
typedef float f32;
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double f64;
#endif"""

_SPACES = {"global": "__global", "shared": "__local", "private": "__private", "constant": "__constant"}
_ELEMENTS = {"i8": "uchar", "i16": "ushort", "i32": "uint", "i64": "ulong", "f32": "float", "f64": "double"}


def _built_in(type: Type) -> str:
    return _ELEMENTS[repr(type.scalar)] + (str(type.lanes) if type.lanes > 1 else "")


class _Renderer(c.CRenderer):
    header = _HEADER
    table_qualifier = "__constant __attribute__((aligned(64)))"
    vector_moves = True

    def __init__(self, launches: Sequence[GridLaunch], gpu: Gpu) -> None:
        super().__init__(gpu)
        self.rules |= _RULES
        self.launches = {launch.function.name: launch for launch in launches}
        self.in_kernel = False

    def type_name(self, type: Type) -> str:
        return _built_in(type) if type.lanes > 1 else super().type_name(type)

    def qualifier(self, pointer: Value) -> str:
        """Other functions are passed only private memory."""
        where = space(pointer)
        return _SPACES["private" if where == "global" and not self.in_kernel else where]

    def pointer_type(self, pointer: Value) -> str:
        return f"{self.qualifier(pointer)} u8 *"

    def declared(self, x: Value) -> str:
        if x.op == "offset":
            return f"{'i64' if space(x) == 'global' else 'i32'} {self.variable(x)}"
        return super().declared(x)

    def name(self, x: Value) -> str:
        """An offset is kept as a number until it is used: on the way it may lie outside its array."""
        root = x
        while root.op == "offset":
            root = root.args[0]
        return super().name(x) if x is root else f"({super().name(root)} + {self.variable(x)})"

    def element(self, type: Type, pointer: Value) -> str:
        """Memory is read as one type and written as another."""
        self.define(f"typedef {self.type_name(type)} __attribute__((may_alias)) any_{type};")
        return f"*({self.qualifier(pointer)} any_{type} *){self.name(pointer)}"

    def load(self, type: Type, pointer: Value) -> str:
        if space(pointer) == "constant" and 1 < type.nbytes <= 16:  # Tables are read from any byte.
            return f"as_{_built_in(type)}(vload{type.nbytes}(0, {self.name(pointer)}))"
        return self.element(type, pointer)

    def store(self, x: Value, pointer: Value) -> str:
        return f"{self.element(x.type, pointer)} = {self.name(x)}"

    def bitcast(self, text: str, old: Type, new: Type) -> str:
        return f"as_{_built_in(new)}({text})"

    def local(self, name: str, type: Type, count: int) -> str:
        alignment = f" __attribute__((aligned({ALIGNMENT})))" if count > 1 else ""
        return f"{self.type_name(type)} {name}[{count}]{alignment};"

    def opening(self, function: Function, exported: bool) -> list[str]:
        self.in_kernel = exported
        if not exported:
            return super().opening(function, exported)
        launch, buffers = self.launches[function.name], list(enumerate(function.parameters))
        parameters = ", ".join(f"__global u8 *buffer{n}, u64 offset{n}" for n, _ in buffers) or "void"
        shared = f"  __local u8 shared[{launch.shared_bytes}] __attribute__((aligned({ALIGNMENT})));"
        return [
            f"__kernel __attribute__((reqd_work_group_size({launch.threads}, 1, 1)))",
            f"void {function.name}({parameters}) {{",
            *([shared] if launch.shared_bytes else []),
            *(f"  {self.declared(x)} = buffer{n} + offset{n};" for n, x in buffers),
        ]

    def atomic(self, how: str, pointer: Value, *operands: Value) -> str:
        word = f"(volatile {self.qualifier(pointer)} int *){self.name(pointer)}"
        return f"atomic_{how}({word}, {', '.join(map(self.signed, operands))})"


def _offset(r: _Renderer, v: Value, pointer: Value, index: Value) -> str:
    start = f"{r.variable(pointer)} + " if pointer.op == "offset" else ""
    return f"{start}{r.signed(index)} * {v.detail.nbytes}"


_RULES: dict[str, Callable[..., str]] = {
    "offset": _offset,
    "thread_id": lambda r, v: "get_local_id(0)",
    "block_id": lambda r, v: "get_group_id(0)",
    "block_count": lambda r, v: "get_num_groups(0)",
    "shared": lambda r, v: f"shared + {v.detail}",
    "barrier": lambda r, v: "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)",
    "atomic": lambda r, v, pointer, x: r.atomic(v.detail, pointer, x),
    "compare_exchange": lambda r, v, pointer, *operands: r.atomic("cmpxchg", pointer, *operands),
    "ctpop": lambda r, v, x: f"popcount({r.name(x)})",
    "ctlz": lambda r, v, x: f"clz({r.name(x)})",
    "extract": lambda r, v, x, lane: f"{r.name(x)}.s{lane.constant:x}",
    "pack": lambda r, v, *lanes: f"({r.type_name(v.type)})({', '.join(map(r.name, lanes))})",
}


def render(launches: Sequence[GridLaunch], gpu: Gpu) -> str:
    """A source file with a kernel for each launch, and all that they call."""
    return _Renderer(launches, gpu).render(list(dict.fromkeys(launch.function for launch in launches)))
