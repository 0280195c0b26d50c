"""A library that uses AMX asks Linux for it, as its caller need not know to."""

from __future__ import annotations

from hlow.kernel.builder import Builder
from hlow.kernel.ir import I64, Value
from hlow.target.amx_state import REQUEST

_GRANTED, _ASK = "hlow.has_amx", "hlow.ask_for_amx"
_ARGUMENTS = ", ".join(f"i64 {number}" for number in REQUEST)
_REGISTERS = "={rax},{rax},{rdi},{rsi},~{rcx},~{r11},~{memory}"

# The system call is made in place, as a freestanding library has no C library to make it.
DEFINITIONS = {
    _GRANTED: f"@{_GRANTED} = internal global i64 0, align 8",
    _ASK: f"""define internal i64 @{_ASK}() nounwind {{
      %status = call i64 asm sideeffect "syscall", "{_REGISTERS}"({_ARGUMENTS})
      ret i64 %status
    }}""",
}


def is_granted(b: Builder) -> Value:
    """It is asked until it agrees. A forked child inherits both the answer and the right."""
    granted = b.address_of(_GRANTED)
    with b.if_(b.atomic_load(I64, granted).eq(0), unlikely=True):
        b.atomic("or", granted, b.cast("zext", b.call_c(_ASK, I64).eq(0), I64))
    return b.atomic_load(I64, granted).ne(0)
