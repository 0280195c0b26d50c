"""Keeps Hexagon's code away from the faults of LLVM and qemu.

LLVM handles plain integer arithmetic on HVX well. It miscompiles short vectors and vectors of predicates, so
every other function is taken apart into scalars first.
"""

from __future__ import annotations

from hlow.kernel.ir import Function, Value
from hlow.kernel.liveness import live_values
from hlow.kernel.render.scalarise import scalarise
from hlow.target.machine import Machine
from hlow.toolchain.llvm_driver import LlvmRequest
from hlow.toolchain.workers import in_worker

_MOVES = {"load", "store", "get", "set", "splat", "shuffle", "extract", "insert", "select"}
_ARITHMETIC = {"add", "sub", "mul", "and", "or", "xor", "shl", "lshr", "ashr", "smin", "smax", "umin", "umax"}
_LEAST_LANES = 16
_FLAGS = (
    # These track single bits, which is slow and fails on vectors of predicates.
    ("hexagon-bit", False),
    ("hexagon-insert", False),
    ("hexagon-loop-resched", False),
    ("hexagon-vector-combine", False),  # Its search for fixed-point idioms mixes up types.
    ("hexagon-masked-vmem", False),  # Its masked load reads the lanes that are off.
    # These work out afresh which registers are live, and may miss a pair of vectors. It is then never set.
    ("rdf-opt", False),
    ("disable-hexagon-amodeopt", True),
    # Right on the chip, but qemu 7.2 can give such a load the value from before the store in its packet.
    ("slot1-store-slot0-load", False),
)


def _is_plain(value: Value) -> bool:
    operands = [value, *value.args]
    if value.op in ("constant", "vector"):  # These are judged where they are used.
        return True
    if value.op in ("masked_load", "masked_store"):  # LLVM makes scalar moves of a constant mask.
        operands = [x for x in operands if not (x.op == "vector" and x.type.bits == 1)]
    elif value.op not in _MOVES | _ARITHMETIC and value.detail not in ("sext", "zext", "trunc"):
        return all(x.type.lanes == 1 for x in operands)
    is_zeros = value.op == "store" and value.args[1].constant == 0
    return is_zeros or all(
        x.type.kind == "int" and 8 <= x.type.bits <= 32 for x in operands if x.type.lanes > 1
    )


def _suits_hvx(function: Function) -> bool:
    values = live_values(function)
    if any(value.op == "intrinsic" and value.type.lanes > 1 for value in values):
        return True
    has_scalar_signature = all(
        x.lanes == 1 for x in (function.result, *(p.type for p in function.parameters))
    )
    is_wide = any(value.type.lanes >= _LEAST_LANES for value in values)
    return has_scalar_signature and is_wide and all(map(_is_plain, values))


def legalised(functions: list[Function], machine: Machine) -> list[Function]:
    """The same functions, in order."""
    by_name = {function.name: function for function in scalarise(functions, machine, keep=_suits_hvx)}
    return [by_name[function.name] for function in functions]


def run_llvm(request: LlvmRequest) -> bytes:
    """In a worker, since this part of LLVM aborts on some valid input."""
    return in_worker(request._replace(flags=request.flags + _FLAGS), request.processor.chip)
