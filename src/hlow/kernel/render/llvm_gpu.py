"""Renders grid kernels as LLVM IR for NVPTX and AMDGPU.

Every pointer carries its address space. A kernel's parameters are its buffers; a cooperative kernel has one
more, the word that `GRID_BARRIER` counts in, which is zero before the first launch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import ClassVar

from hlow.kernel.grid import GridLaunch, space
from hlow.kernel.ir import I32, POINTER, VOID, Function, Type, Value, with_callees
from hlow.kernel.render.llvm import RULES, UNLIKELY_WEIGHTS, LlvmRenderer, type_text
from hlow.target.gpu import ALIGNMENT, Gpu

GRID_BARRIER = "hlow_grid_barrier"

# The blocks' arrivals add up to 2**31, so the word's top bit flips when the last one comes, and the rest of
# it is zero again for the next barrier.
_GRID_BARRIER = """define internal void @{name}(ptr addrspace(1) %word, i32 %blocks) convergent nounwind {{
entry:
{barrier}
%thread = {thread_id}
%leads = icmp eq i32 %thread, 0
br i1 %leads, label %arrive, label %done
arrive:
%block = {block_id}
%is_first = icmp eq i32 %block, 0
%rest = sub i32 -2147483647, %blocks
%share = select i1 %is_first, i32 %rest, i32 1
fence syncscope("{scope}") seq_cst
%before = atomicrmw add ptr addrspace(1) %word, i32 %share syncscope("{scope}") monotonic
br label %wait
wait:
{pause}
%now = load atomic i32, ptr addrspace(1) %word syncscope("{scope}") monotonic, align 4
%changes = xor i32 %before, %now
%flipped = icmp slt i32 %changes, 0
br i1 %flipped, label %leave, label %wait
leave:
fence syncscope("{scope}") seq_cst
br label %done
done:
{barrier}
ret void
}}"""


class LlvmDialect(LlvmRenderer):
    """What differs between the GPUs that LLVM knows. Each method gives the text of an instruction."""

    CONVENTION: ClassVar[str]
    SPACES: ClassVar[dict[str, int]]
    DEVICE_SCOPE: ClassVar[str]
    BLOCK_SCOPE: ClassVar[str]
    THREAD_ID: ClassVar[str]
    BLOCK_ID: ClassVar[str]
    ATTRIBUTES: ClassVar[str] = "convergent nounwind"  # of every function
    TRAILER: ClassVar[tuple[str, ...]] = ()

    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu)
        self.rules = RULES | _RULES
        self.globals: list[str] = []
        self.launch: GridLaunch | None = None  # None in a function that kernels call

    def kernel_attributes(self, launch: GridLaunch) -> str:
        raise NotImplementedError

    def barrier(self) -> str:
        raise NotImplementedError

    def pause(self) -> str:
        raise NotImplementedError

    def block_count(self) -> str:
        raise NotImplementedError

    def warp_shuffle(self, x: Value, lane: Value) -> str:
        raise NotImplementedError

    @classmethod
    def render(cls, launches: Sequence[GridLaunch], gpu: Gpu) -> str:
        """A module with a kernel for each launch, and all that they call."""
        renderer = cls(gpu)
        kernels = {launch.function: launch for launch in launches}
        for function in with_callees(kernels):
            renderer.define(function, kernels.get(function))
        if any(launch.cooperative for launch in launches):
            renderer.define_grid_barrier()
        tables = renderer.table_definitions(f"addrspace({cls.SPACES['constant']}) ")
        body = [*tables, *renderer.globals, *renderer.lines, *renderer.declarations.values()]
        return "\n".join([f'target triple = "{gpu.triple}"', *body, UNLIKELY_WEIGHTS, *cls.TRAILER, ""])

    def declared_call(self, result: str, name: str, *operands: str) -> str:
        """Each operand is a type and a value, as "i32 0"."""
        parts = [operand.rpartition(" ") for operand in operands]
        return self.external_call(name, result, *((type, value) for type, _, value in parts))

    def pointer_type(self, where: str) -> str:
        return f"ptr addrspace({self.SPACES[where]})" if self.SPACES[where] else "ptr"

    def pair(self, x: Value) -> tuple[str, str]:
        if x.type != POINTER:
            return super().pair(x)
        where = space(x)
        return self.pointer_type("private" if where == "global" and not self.launch else where), self.name(x)

    def typed(self, x: Value) -> str:
        return " ".join(self.pair(x))

    def define(self, function: Function, launch: GridLaunch | None) -> None:
        self.launch = launch
        self.enter(function)
        if launch:
            names = [x.text for x in function.parameters] + ["%barrier_word"] * launch.cooperative
            parameters = ", ".join(f"ptr addrspace(1) align {ALIGNMENT} {name}" for name in names)
            head, attributes = f"{self.CONVENTION} void", self.kernel_attributes(launch)
            if launch.shared_bytes:
                self.globals.append(
                    f"@{function.name}_shared = internal addrspace(3) global "
                    f"[{launch.shared_bytes} x i8] undef, align {ALIGNMENT}"
                )
        else:
            parameters = ", ".join(map(self.typed, function.parameters))
            head, attributes = f"internal {type_text(function.result)}", "alwaysinline"
        self.lines.append(f"define {head} @{function.name}({parameters}) {self.ATTRIBUTES} {attributes} {{")
        self.body(function)

    def allocate(self, slot: Value, type: Type, count: int) -> None:
        private = f", addrspace({self.SPACES['private']})" if self.SPACES["private"] else ""
        self.lines.append(f"{slot.text} = alloca [{count} x {type_text(type)}]{private}")

    def define_grid_barrier(self) -> None:
        self.lines.append(
            _GRID_BARRIER.format(
                name=GRID_BARRIER,
                barrier=self.barrier(),
                pause=self.pause(),
                scope=self.DEVICE_SCOPE,
                thread_id=self.intrinsic(self.THREAD_ID, I32),
                block_id=self.intrinsic(self.BLOCK_ID, I32),
            )
        )

    def ordering(self, pointer: Value) -> str:
        scope = self.BLOCK_SCOPE if space(pointer) == "shared" else self.DEVICE_SCOPE
        return f'syncscope("{scope}") monotonic'

    def vector_of_fields(self, name: str, type: Type, *arguments: tuple[str, str]) -> str:
        """Calls an intrinsic that gives a structure."""
        element = type_text(type.scalar)
        fields = "{" + ", ".join([element] * type.lanes) + "}"
        result = self.temporary(self.external_call(name, fields, *arguments))
        instruction = ""
        for lane in range(type.lanes):
            vector = self.temporary(instruction) if lane else "poison"
            field = self.temporary(f"extractvalue {fields} {result}, {lane}")
            instruction = f"insertelement {type_text(type)} {vector}, {element} {field}, i32 {lane}"
        return instruction


class _Nvptx(LlvmDialect):
    CONVENTION = "ptx_kernel"
    SPACES = {"global": 1, "shared": 3, "constant": 1, "private": 0}
    DEVICE_SCOPE, BLOCK_SCOPE = "device", "block"
    THREAD_ID, BLOCK_ID = "llvm.nvvm.read.ptx.sreg.tid.x", "llvm.nvvm.read.ptx.sreg.ctaid.x"
    # Otherwise masking a float's bits becomes abs or neg, and in PTX those need not keep the bits of a NaN.
    ATTRIBUTES = "convergent nounwind noimplicitfloat"

    def kernel_attributes(self, launch: GridLaunch) -> str:
        # Asking for one resident block lets ptxas use every register before it spills.
        return f'"nvvm.reqntid"="{launch.threads}" "nvvm.minctasm"="{launch.resident}"'

    def barrier(self) -> str:
        return self.intrinsic("llvm.nvvm.barrier.cta.sync.aligned.all", VOID, ("i32", "0"))

    def pause(self) -> str:
        return self.intrinsic("llvm.nvvm.nanosleep", VOID, ("i32", "20"))

    def block_count(self) -> str:
        return self.intrinsic("llvm.nvvm.read.ptx.sreg.nctaid.x", I32)

    def warp_shuffle(self, x: Value, lane: Value) -> str:
        every_lane, last_lane = ("i32", "-1"), ("i32", "31")
        return self.intrinsic(
            "llvm.nvvm.shfl.sync.idx.i32", I32, every_lane, self.pair(x), self.pair(lane), last_lane
        )


class _Amdgpu(LlvmDialect):
    CONVENTION = "amdgpu_kernel"
    SPACES = {"global": 1, "shared": 3, "constant": 4, "private": 5}
    DEVICE_SCOPE, BLOCK_SCOPE = "agent", "workgroup"
    THREAD_ID, BLOCK_ID = "llvm.amdgcn.workitem.id.x", "llvm.amdgcn.workgroup.id.x"
    TRAILER = ("!llvm.module.flags = !{!1}", '!1 = !{i32 1, !"amdhsa_code_object_version", i32 500}')

    def kernel_attributes(self, launch: GridLaunch) -> str:
        threads = launch.threads
        return f'"amdgpu-flat-work-group-size"="{threads},{threads}" "uniform-work-group-size"="true"'

    def barrier(self) -> str:
        wait = self.intrinsic("llvm.amdgcn.s.barrier", VOID)
        return f'fence syncscope("workgroup") release\n{wait}\nfence syncscope("workgroup") acquire'

    def pause(self) -> str:
        return self.intrinsic("llvm.amdgcn.s.sleep", VOID, ("i32", "1"))

    def block_count(self) -> str:
        """The first of the hidden arguments, since version 5 of the code object."""
        hidden = self.temporary(self.external_call("llvm.amdgcn.implicitarg.ptr", "ptr addrspace(4)"))
        return f"load i32, ptr addrspace(4) {hidden}, align 4"

    def warp_shuffle(self, x: Value, lane: Value) -> str:
        byte = self.temporary(f"shl {self.typed(lane)}, 2")
        return self.intrinsic("llvm.amdgcn.ds.bpermute", I32, ("i32", byte), self.pair(x))


def _alignment(type: Type) -> int:
    return type.nbytes if type.nbytes.bit_count() == 1 else 1


def _thread_id(r: LlvmDialect, v: Value) -> str:
    assert r.launch
    return r.intrinsic(r.THREAD_ID, I32).replace("call ", f"call range(i32 0, {r.launch.threads}) ")


def _shared(r: LlvmDialect, v: Value) -> str:
    assert r.launch
    return f"getelementptr i8, ptr addrspace(3) @{r.launch.function.name}_shared, i32 {v.detail}"


def _compare_exchange(r: LlvmDialect, v: Value, pointer: Value, expected: Value, new: Value) -> str:
    operands = ", ".join(map(r.typed, (pointer, expected, new)))
    return f"extractvalue {{i32, i1}} {r.temporary(f'cmpxchg {operands} {r.ordering(pointer)} monotonic')}, 0"


def _load_matrices(r: LlvmDialect, v: Value, row: Value) -> str:
    name = f"llvm.nvvm.ldmatrix.sync.aligned.m8n8.x4{'.trans' if v.detail else ''}.b16.p3"
    return r.vector_of_fields(name, v.type, r.pair(row))


def _mma(r: LlvmDialect, v: Value, *args: Value) -> str:
    arguments = list(map(r.pair, args))
    if v.detail == "f16":
        halves = [r.temporary(f"bitcast {r.typed(word)} to <2 x half>") for word in args[:6]]
        arguments[:6] = [("<2 x half>", name) for name in halves]
    suffix = "f32.f32" if v.detail == "f16" else "bf16"
    return r.vector_of_fields(f"llvm.nvvm.mma.m16n8k16.row.col.{suffix}", v.type, *arguments)


_RULES: dict[str, Callable[..., str]] = {
    "load": lambda r, v, p, *since: f"load {type_text(v.type)}, {r.typed(p)}, align {_alignment(v.type)}",
    "store": lambda r, v, p, x: f"store {r.typed(x)}, {r.typed(p)}, align {_alignment(x.type)}",
    "thread_id": _thread_id,
    "block_id": lambda r, v: r.intrinsic(r.BLOCK_ID, I32),
    "block_count": lambda r, v: r.block_count(),
    "shared": _shared,
    "barrier": lambda r, v: r.barrier(),
    "grid_barrier": lambda r, v: (
        f"call void @{GRID_BARRIER}(ptr addrspace(1) %barrier_word, i32 {r.temporary(r.block_count())})"
    ),
    "warp_shuffle": lambda r, v, x, lane: r.warp_shuffle(x, lane),
    "atomic": lambda r, v, p, x: f"atomicrmw {v.detail} {r.typed(p)}, {r.typed(x)} {r.ordering(p)}",
    "compare_exchange": _compare_exchange,
    "load_matrices": _load_matrices,
    "mma": _mma,
}


def render(launches: Sequence[GridLaunch], gpu: Gpu) -> str:
    return (_Nvptx if gpu.kind == "cuda" else _Amdgpu).render(launches, gpu)
