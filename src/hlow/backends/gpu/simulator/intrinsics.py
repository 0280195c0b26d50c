"""Host definitions of NVIDIA's and AMD's intrinsics. Their parameters are %a0, %a1 and so on."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from hlow.backends.gpu.simulator.state import STATE_SYMBOL, WIDEST_WARP, Access, LaunchState
from hlow.kernel.structs import Field


class Emulation(NamedTuple):
    body: str
    waits: bool = False
    lanes: int = 0  # that it reaches, if it works on a whole warp


class IntrinsicType(NamedTuple):
    result: str
    parameters: list[str]


def state(field: Field) -> str:
    return f"ptr getelementptr (i8, ptr @{STATE_SYMBOL}, i64 {field.offset})"


_LANE = f"""
    %thread = load i32, {state(LaunchState.thread_id)}
    %warp = load i32, {state(LaunchState.warp)}
    %lane = urem i32 %thread, %warp"""
_REGISTERS = {
    **dict.fromkeys(("tid", "workitem.id"), (LaunchState.thread_id, 0)),
    **dict.fromkeys(("ctaid", "workgroup.id"), (LaunchState.block_id, 0)),
    "ntid": (LaunchState.threads, 1),
    "nctaid": (LaunchState.blocks, 1),
}


def _register(signature: IntrinsicType, name: str, axis: str) -> Emulation:
    field, on_other_axes = _REGISTERS[name]
    return Emulation(
        f"%x = load i32, {state(field)}\nret i32 %x" if axis == "x" else f"ret i32 {on_other_axes}"
    )


def _nvidia_shuffle(signature: IntrinsicType, mode: str) -> Emulation:
    """shfl.sync: the last operand holds the highest lane of a segment, and above it a mask of segments."""
    source = {
        "up": "sub i32 %lane, %b",
        "down": "add i32 %lane, %b",
        "bfly": "xor i32 %lane, %b",
        "idx": "or i32 %lowest, %b.within",
    }[mode]
    body = f"""{_LANE}
        %b = and i32 %a2, 31
        %clamp = and i32 %a3, 31
        %high = lshr i32 %a3, 8
        %segment = and i32 %high, 31
        %within = xor i32 %segment, 31
        %lowest = and i32 %lane, %segment
        %b.within = and i32 %b, %within
        %clamp.within = and i32 %clamp, %within
        %limit = or i32 %lowest, %clamp.within
        %source = {source}
        %valid = icmp {"sge" if mode == "up" else "sle"} i32 %source, %limit
        %chosen = select i1 %valid, i32 %source, i32 %lane
        %word = bitcast {signature.result} %a1 to i32
        %moved = call i32 @hlow_sim_shuffle(i32 %word, i32 %chosen)
        %x = bitcast i32 %moved to {signature.result}
        ret {signature.result} %x"""
    return Emulation(body, waits=True, lanes=32)


def _amd_permute(signature: IntrinsicType) -> Emulation:
    """ds_bpermute_b32 names a lane by four times its number."""
    body = "%lane = lshr i32 %a0, 2\n%x = call i32 @hlow_sim_shuffle(i32 %a1, i32 %lane)\nret i32 %x"
    return Emulation(body, waits=True, lanes=WIDEST_WARP)


def _amd_lower_lanes(signature: IntrinsicType, half: str) -> Emulation:
    """mbcnt adds the number of lower lanes that are in one half of a mask."""
    return Emulation(f"""{_LANE}
        %wide = zext i32 %lane to i64
        %bit = shl i64 1, %wide
        %lower = sub i64 %bit, 1
        %shifted = lshr i64 %lower, {32 if half == "hi" else 0}
        %half = trunc i64 %shifted to i32
        %chosen = and i32 %half, %a0
        %count = call i32 @llvm.ctpop.i32(i32 %chosen)
        %x = add i32 %count, %a1
        ret i32 %x""")


def _return_four(result: str, element: str, first: int) -> list[str]:
    """Returns four of the words at %words."""
    return [
        f"%first = getelementptr {element}, ptr %words, i64 {first}",
        f"%x = load {result}, ptr %first, align 4",
        f"ret {result} %x",
    ]


def _load_matrices(signature: IntrinsicType, transposed: str | None) -> Emulation:
    lines = [
        "%words = alloca [4 x i32]",
        f"%regions = load i64, {state(LaunchState.regions)}",
        "%checked = icmp ne i64 %regions, 0",
        "br i1 %checked, label %check, label %load",
        "check:",
        f"%line = load i64, {state(LaunchState.line)}",
        f"call void @hlow_sim_check(ptr %a0, i64 16, i64 16, i64 {Access.READ}, i64 %line)",
        "br label %load",
        "load:",
        f"call void @hlow_sim_load_matrices(ptr %a0, i64 {int(bool(transposed))}, ptr %words)",
    ]
    return Emulation("\n".join(lines + _return_four(signature.result, "i32", 0)), waits=True, lanes=32)


def _mma(signature: IntrinsicType, element: str) -> Emulation:
    lines = ["%words = alloca [16 x float]"]
    for n, type in enumerate(signature.parameters):
        if type == "float":
            place, value = 6 + n, f"float %a{n}"
        elif element == "bf16":
            lines += [
                f"%pair{n} = bitcast {type} %a{n} to <2 x i16>",
                f"%wide{n} = zext <2 x i16> %pair{n} to <2 x i32>",
                f"%floats{n} = shl <2 x i32> %wide{n}, splat (i32 16)",
            ]
            place, value = 2 * n, f"<2 x i32> %floats{n}"
        else:
            lines.append(f"%floats{n} = fpext {type} %a{n} to <2 x float>")
            place, value = 2 * n, f"<2 x float> %floats{n}"
        lines += [
            f"%at{n} = getelementptr float, ptr %words, i64 {place}",
            f"store {value}, ptr %at{n}, align 4",
        ]
    lines.append("call void @hlow_sim_mma(ptr %words)")
    return Emulation("\n".join(lines + _return_four(signature.result, "float", 12)), waits=True, lanes=32)


def _fixed(body: str, waits: bool = False) -> Callable[..., Emulation]:
    return lambda signature: Emulation(body, waits)


_EMULATIONS: dict[str, Callable[..., Emulation]] = {
    r"nvvm\.read\.ptx\.sreg\.(tid|ntid|ctaid|nctaid)\.([xyz])": _register,
    r"amdgcn\.(workitem\.id|workgroup\.id)\.([xyz])": _register,
    r"nvvm\.read\.ptx\.sreg\.laneid": _fixed(f"{_LANE}\nret i32 %lane"),
    r"amdgcn\.mbcnt\.(lo|hi)": _amd_lower_lanes,
    r"amdgcn\.dispatch\.ptr": _fixed(f"ret {state(LaunchState.dispatch_packet)}"),
    r"amdgcn\.implicitarg\.ptr": _fixed(f"ret {state(LaunchState.implicit_arguments)}"),
    r"nvvm\.barrier\.cta\.sync\.aligned\.all|nvvm\.barrier0|amdgcn\.s\.barrier": _fixed(
        "call void @hlow_sim_barrier()\nret void", waits=True
    ),
    r"nvvm\.membar\.(?:cta|gl|sys)|amdgcn\.s\.sleep|nvvm\.nanosleep": _fixed("ret void"),
    r"trap": _fixed("call void @hlow_sim_trap()\nunreachable", waits=True),
    r"nvvm\.shfl\.sync\.(up|down|bfly|idx)\.[if]32": _nvidia_shuffle,
    r"amdgcn\.ds\.bpermute": _amd_permute,
    r"nvvm\.ldmatrix\.sync\.aligned\.m8n8\.x4(\.trans)?\.b16(?:\.p\d)?": _load_matrices,
    r"nvvm\.mma\.m16n8k16\.row\.col\.(bf16|f32\.f32)": _mma,
}


def emulate(intrinsic: str, signature: IntrinsicType) -> Emulation | None:
    """`intrinsic` is what follows "llvm." in its name."""
    for pattern, define in _EMULATIONS.items():
        if match := re.fullmatch(pattern, intrinsic):
            return define(signature, *match.groups())
    return None
