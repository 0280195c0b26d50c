"""Rewrites a GPU module's LLVM IR for the host, line by line, leaving its arithmetic as it is.

Address spaces go, intrinsics get host definitions, and each kernel gets a `KernelRecord`.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field

from hlow.backends.gpu.simulator.intrinsics import IntrinsicType, emulate, state
from hlow.backends.gpu.simulator.state import STATE_SYMBOL, Access, KernelRecord, LaunchState, Space
from hlow.errors import HlowError

RECORD_SUFFIX = ".simulated"

_REGION = "{ptr, i64, i64, i64}"  # a `state.RegionRecord`

_NAME = r'@(?:[-\w.$]+|"[^"]*")'
_SYMBOL = re.compile(_NAME)
_ADDRESS_SPACE = re.compile(r",? addrspace\(\d+\)")
_TYPE = r"(?:\[.*?\]+|<?\{.*?\}>?|<.*?>|[%\w.]+)"
_VARIABLE = re.compile(rf"({_NAME}) = (.*?)\b(global|constant) ({_TYPE})(.*)")
_HEADER = re.compile(rf"(?:define|declare) .*?({_TYPE}) ({_NAME})\((.*)")
_KERNEL = re.compile(r"\b(?:ptx|amdgpu)_kernel ")
_GPU_ONLY = re.compile(r"@llvm\.((?:nvvm|amdgcn)\.[\w.]+|trap\b)")
_MOST_THREADS = re.compile(r'"(?:nvvm\.(?:max|req)ntid"="|amdgpu-flat-work-group-size"="\d+, ?)(\d+)')
_ORDERING = r'(?: syncscope\("[^"]*"\))?(?: (?:unordered|monotonic|acquire|release|acq_rel|seq_cst))*'
_END = rf"{_ORDERING}(?:, align (?P<alignment>\d+))?(?:, !.*)?"
_QUALIFIERS = r"(?P<polls>atomic |volatile |atomic volatile )?"
_ACCESSES = {
    "load": re.compile(rf"\S+ = load {_QUALIFIERS}(?P<type>{_TYPE}), ptr (?P<pointer>.+?){_END}"),
    "store": re.compile(rf"store {_QUALIFIERS}(?P<type>{_TYPE}) (?P<value>.+), ptr (?P<pointer>.+?){_END}"),
    "atomicrmw": re.compile(
        rf"\S+ = atomicrmw (?:volatile )?\w+ ptr (?P<pointer>.+), (?P<type>{_TYPE}) \S+{_END}"
    ),
    "cmpxchg": re.compile(rf"\S+ = cmpxchg (?:\w+ )*?ptr (?P<pointer>.+), (?P<type>\w+) \S+, \w+ \S+{_END}"),
}
_OPCODE = re.compile(r"(?:\S+ = )?(?:tail )?(\w+)")
_ALIGNMENT = re.compile(r", align \d+")

_PRELUDE = f"""
@{STATE_SYMBOL} = external global [{LaunchState.SIZE} x i8]
declare void @hlow_sim_barrier()
declare void @hlow_sim_trap()
declare void @hlow_sim_after_atomic(i64)
declare i32 @hlow_sim_shuffle(i32, i32)
declare void @hlow_sim_load_matrices(ptr, i64, ptr)
declare void @hlow_sim_mma(ptr)
declare void @hlow_sim_check(ptr, i64, i64, i64, i64)
"""


@dataclass
class _Function:
    header: str
    parameters: list[str]
    is_kernel: bool = False
    waits: bool = False
    stack_bytes: int = 0  # generous: unoptimised code gives most values a slot each
    uses: set[str] = field(default_factory=set)
    locals: set[str] = field(default_factory=set)


@dataclass
class Retargeted:
    text: str
    kernels: dict[str, list[str]]  # name -> the names of its variables, in their records' order


def _size(type: str) -> str:
    return f"i64 ptrtoint (ptr getelementptr ({type}, ptr null, i64 1) to i64)"


def _parameter_types(text: str) -> list[str]:
    """From what follows a function's opening parenthesis."""
    while (simpler := re.sub(r"\([^()]*\)", "", text)) != text:
        text = simpler
    return [re.findall(_TYPE, parameter)[0] for parameter in text.partition(")")[0].split(",") if parameter]


class _Rewriter:
    def __init__(self, warp: int, checked: bool) -> None:
        self.warp, self.checked = warp, checked
        self.output = [_PRELUDE]
        self.functions: dict[str, _Function] = {}
        self.variables: dict[str, tuple[str, Space]] = {}
        self.attributes: dict[str, str] = {}
        self.function: _Function | None = None

    def variable(self, name: str, linkage: str, kind: str, type: str, rest: str) -> None:
        if "external" in linkage.split():
            raise HlowError(f"the GPU simulator cannot run a module that leaves {name} undefined")
        space = Space.CONSTANT if kind == "constant" else Space.GLOBAL
        self.variables[name] = type, Space.SHARED if "addrspace(3)" in linkage else space
        if not name.startswith("@llvm."):
            self.output.append(f"{name} = internal {kind} {type}{_ADDRESS_SPACE.sub('', rest)}")

    def declare(self, line: str, result: str, name: str, rest: str) -> None:
        intrinsic = _GPU_ONLY.fullmatch(name)
        if intrinsic is None and name.startswith("@llvm."):
            self.output.append(line)
            return
        parameters = _parameter_types(rest)
        emulation = emulate(intrinsic[1], IntrinsicType(result, parameters)) if intrinsic else None
        if intrinsic is None or emulation is None:
            raise HlowError(f"the GPU simulator cannot run {name[1:]}")
        if 0 < emulation.lanes < self.warp:
            raise HlowError(
                f"{name[1:]} reaches {emulation.lanes} lanes, and this GPU's warps have {self.warp}"
            )
        self.functions[name] = _Function(line, parameters, waits=emulation.waits)
        listed = ", ".join(f"{type} %a{n}" for n, type in enumerate(parameters))
        self.output.append(
            f"define internal {result} @emulated.{intrinsic[1]}({listed}) {{\n{emulation.body}\n}}"
        )

    def access(self, function: _Function, opcode: str, line: str, number: int) -> None:
        match = _ACCESSES[opcode].fullmatch(line)
        if match is None:
            raise HlowError(f"the GPU simulator cannot read this memory access: {line}")
        writes, atomic = opcode != "load", bool(match.groupdict().get("polls", True))
        if match["pointer"] in function.locals:
            self.output.append(line)
            return
        if self.checked:
            if writes and not atomic:
                self.output.append(
                    f"store {match['type']} {match['value']}, {state(LaunchState.staged)}, align 1"
                )
            kind, size = Access(writes + 2 * atomic), _size(match["type"])
            arguments = (
                f"ptr {match['pointer']}, {size}, i64 {match['alignment'] or 1}, i64 {kind}, i64 {number}"
            )
            self.output.append(f"call void @hlow_sim_check({arguments})")
        if atomic:
            function.waits = True
            self.output += [line, f"store i64 {number}, {state(LaunchState.line)}"]
            self.output.append(f"call void @hlow_sim_after_atomic(i64 {int(writes)})")
        else:  # The host would crash where a GPU reports a misaligned address.
            self.output.append(_ALIGNMENT.sub(", align 1", line))

    def instruction(self, function: _Function, line: str, number: int) -> None:
        function.stack_bytes += 32
        if "@" in line:
            function.uses.update(_SYMBOL.findall(line))
        match = _OPCODE.match(line)
        opcode = match[1] if match else ""
        if opcode in _ACCESSES:
            self.access(function, opcode, line, number)
            return
        if opcode == "alloca":
            function.locals.add(line.partition(" ")[0])
            function.stack_bytes += 16 * math.prod(int(n) for n in re.findall(r"(\d+) x ", line)) + 64
        elif opcode == "call" and " asm " in line:
            raise HlowError(f"the GPU simulator cannot run inline assembly: {line}")
        elif opcode == "call" and _GPU_ONLY.search(line):
            self.output.append(f"store i64 {number}, {state(LaunchState.line)}")
            line = _GPU_ONLY.sub(r"@emulated.\1", line)
        self.output.append(line)

    def line(self, line: str, number: int) -> None:
        if self.function is None and (variable := _VARIABLE.fullmatch(line)):
            self.variable(*variable.groups())
            return
        if "addrspace" in line:
            line = _ADDRESS_SPACE.sub("", line).replace("addrspacecast", "bitcast")
        if self.function is not None:
            self.instruction(self.function, line, number)
            self.function = None if line == "}" else self.function
        elif header := _HEADER.match(line):
            result, name, rest = header.groups()
            if line.startswith("declare"):
                self.declare(line, result, name, rest)
            else:
                self.function = _Function(line, _parameter_types(rest), bool(_KERNEL.search(line)))
                self.functions[name] = self.function
                # Internal, so that no kernel's name can clash with the host's symbols.
                self.output.append(f"define internal {result} {name}({rest[: _closing(rest)]}) nounwind {{")
        elif line.startswith("attributes"):
            self.attributes[line.split()[1]] = line
            self.output.append(f"attributes {line.split()[1]} = {{ nounwind }}")
        elif not line.startswith(("target ", "source_filename")):
            self.output.append(line)

    def record(self, name: str, kernel: _Function) -> list[str]:
        reached = [name]
        for user in reached:
            reached += sorted(self.functions[user].uses.difference(reached)) if user in self.functions else []
        functions = [self.functions[symbol] for symbol in reached if symbol in self.functions]
        variables = [symbol for symbol in reached if symbol in self.variables]
        regions = [
            f"{_REGION} {{ptr {symbol}, {_size(type)}, i64 {space}, i64 0}}"
            for symbol in variables
            for type, space in [self.variables[symbol]]
        ]
        attributes = [self.attributes.get(group, "") for group in re.findall(r"#\d+", kernel.header)]
        limit = _MOST_THREADS.search(" ".join([kernel.header, *attributes]))
        # An odd number of cache lines, or the tops of all stacks would compete for one set of the cache.
        stack_bytes = (16384 + sum(function.stack_bytes for function in functions)) // 128 * 128 + 64
        values = {
            KernelRecord.entry: f"ptr {name}.entry",
            KernelRecord.waits: f"i64 {int(self.checked or any(function.waits for function in functions))}",
            KernelRecord.stack_bytes: f"i64 {stack_bytes}",
            KernelRecord.warp: f"i64 {self.warp}",
            KernelRecord.variables: f"ptr {name}.variables",
            KernelRecord.variable_count: f"i64 {len(variables)}",
            KernelRecord.parameter_count: f"i64 {len(kernel.parameters)}",
            KernelRecord.most_threads: f"i64 {limit[1] if limit else 1024}",
        }
        fields = [values[field] for field in KernelRecord.FIELDS.values()]
        types = ", ".join(field.split()[0] for field in fields)
        self.output += [
            f"{name}.variables = private constant [{len(regions)} x {_REGION}] [{', '.join(regions)}]",
            f"{name}{RECORD_SUFFIX} = constant {{{types}}} {{{', '.join(fields)}}}",
            f"define internal void {name}.entry(ptr %arguments) {{",
        ]
        for n, type in enumerate(kernel.parameters):
            self.output += [
                f"%slot{n} = getelementptr ptr, ptr %arguments, i64 {n}",
                f"%at{n} = load ptr, ptr %slot{n}",
                f"%a{n} = load {type}, ptr %at{n}, align 1",
            ]
        listed = ", ".join(f"{type} %a{n}" for n, type in enumerate(kernel.parameters))
        self.output += [f"call void {name}({listed})", "ret void", "}"]
        return variables


def _closing(text: str) -> int:
    """Where the parenthesis that was opened just before `text` is closed."""
    depth = 1
    for position, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if depth == 0:
            return position
    return len(text)


def retarget(ir: str, warp: int, checked: bool) -> Retargeted:
    """Takes one instruction to a line. Faults name a line by its number in `ir`, counted from 1."""
    rewriter = _Rewriter(warp, checked)
    for number, line in enumerate(ir.split("\n"), 1):
        rewriter.line(line.strip(), number)
    kernels = {name: function for name, function in rewriter.functions.items() if function.is_kernel}
    variables = {name[1:]: rewriter.record(name, kernel) for name, kernel in kernels.items()}
    return Retargeted("\n".join(rewriter.output), variables)
