"""Custom calls: small factorisations, a back end's own routines, and scalar functions in device bitcode."""

from __future__ import annotations

from dataclasses import dataclass, field

from hlow.errors import HlowError
from hlow.hlo.custom_calls import CLAIMED, UNINITIALISED
from hlow.hlo.ir import Node
from hlow.hlo.lapack import TARGETS
from hlow.hlo.shapes import ceil_div
from hlow.readers.stablehlo.call_attributes import read_attributes
from hlow.schedule.base import Schedule
from hlow.schedule.library.lapack import Problem, read_problem
from hlow.schedule.simt.launch import LaunchSchedule, block_threads, power_above
from hlow.target.gpu import Gpu

# One block would take longer over a larger factorisation than the CPU does, copies included.
_MOST_WORK = 512**3
_WIDEST_ROW = 32


class Uninitialised(Schedule):
    """There is nothing to launch."""


@dataclass(frozen=True, kw_only=True)
class ClaimedRoutine(Schedule):
    """A launch with no threads and no code, which the device knows by its name."""

    name: str


@dataclass(frozen=True, kw_only=True)
class DeviceFunction(LaunchSchedule, Schedule):
    """Each thread applies it to one element."""

    name: str


@dataclass(frozen=True, kw_only=True)
class BlockFactorisation(LaunchSchedule, Schedule):
    """A block takes one matrix, or `width` right-hand sides of one. Its threads form a rectangle."""

    routine: str
    width: int
    searchers: int = 0  # the threads that look for a pivot
    problem: Problem = field(compare=False)


def has_kernel(call: Node) -> bool:
    """Without help from a back end."""
    target = call.attrs["target"]
    if target not in TARGETS or TARGETS[target][0].name not in ("potrf", "getrf", "trsm"):
        return bool(target == UNINITIALISED)
    problem = read_problem(call)
    work = problem.facts.m * problem.facts.n * problem.facts.k
    return problem.batch * work > 0 and (problem.routine.name == "trsm" or work <= _MOST_WORK)


def schedule(call: Node, gpu: Gpu) -> Schedule:
    """Any other call that a back end supports is to a function in its bitcode."""
    target = call.attrs["target"]
    if target == UNINITIALISED:
        return Uninitialised()
    if call.attrs["backend_config"] == CLAIMED:
        return ClaimedRoutine(name=target)
    return _factorisation(read_problem(call), gpu) if target in TARGETS else _device_function(call, gpu)


def _factorisation(problem: Problem, gpu: Gpu) -> BlockFactorisation:
    facts, routine = problem.facts, problem.routine.name
    rows, columns = facts.m, facts.n
    if routine == "trsm" and facts.side == "R":  # It is solved transposed.
        rows, columns = columns, rows
    width = min(power_above(columns), block_threads(gpu, _WIDEST_ROW))
    threads = min(power_above(rows) * width, block_threads(gpu))
    return BlockFactorisation(
        updates={0: len(problem.operands) - 1},
        blocks=problem.batch * (ceil_div(columns, width) if routine == "trsm" else 1),
        threads=threads,
        routine=routine,
        width=width,
        searchers=min(threads, _WIDEST_ROW) if routine == "getrf" else 0,
        problem=problem,
    )


def _device_function(call: Node, gpu: Gpu) -> DeviceFunction:
    name, arrays = call.attrs["target"], (*call.operands, call)
    if any(x.is_tuple for x in arrays) or any(
        x.dims != call.dims or x.dtype.bits < 32 or x.dtype.is_complex for x in arrays
    ):
        raise HlowError(
            f"the device function {name} is applied to each element: its operands and its one result must "
            "have equal dimensions, and real types of 32 or 64 bits"
        )
    is_typed = call.attrs["api_version"] == "API_VERSION_TYPED_FFI"
    if is_typed and read_attributes(call.attrs["backend_config"], name):
        raise HlowError(f"the device function {name} cannot be given attributes; pass them as operands")
    threads = block_threads(gpu)
    return DeviceFunction(blocks=ceil_div(call.array.size, threads), threads=threads, name=name)
