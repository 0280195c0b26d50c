"""Keeps Ctrl-C from losing the state of a loop such as `state = step(state)`, where `step` donates.

From the start of that call to the end of the assignment, the old state is gone and the new one has no name.
So a signal that comes during the call is handled just after the assignment.
"""

from __future__ import annotations

import _signal  # `signal` wraps these in conversions to enums that take longer than a small program
import ctypes
import dis
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

Result = TypeVar("Result")
Handler = Callable[[int, FrameType | None], object]

_SIGNALS = (_signal.SIGINT, _signal.SIGTERM)  # those on which programs save their state
_DISPATCHERS = ("hlow", "jax", "jaxlib")
_SignalAction = ctypes.c_uint64 * 32  # room for any system's struct sigaction
_sigaction = ctypes.PyDLL(None).sigaction


def held_back(function: Callable[..., Result], *arguments: Any, lingers: bool = False) -> Result:
    """Calls `function`. The same signal a second time is handled at once, so an endless loop can be ended.

    If it `lingers`, signals are held until the native caller's pending call of `END_OF_CALL`. That is for a
    function that wakes other threads, behind which its caller may wait for milliseconds on the way back.
    """
    if threading.get_ident() != threading.main_thread().ident:  # Only that one handles signals.
        return function(*arguments)
    # A loop in C, such as `functools.reduce`, has no assignment to wait for.
    if _lingering:
        bool(END_OF_CALL)
    for delivery in list(_scheduled):
        delivery.deliver()
    hold = _Hold()
    try:
        hold.begin()
        result = function(*arguments)
    except BaseException:
        hold.end()
        raise
    if lingers:
        _lingering.append(hold)
    else:
        hold.end()
    return result


class _Hold:
    def __init__(self) -> None:
        self._handlers: dict[int, Handler] = {}
        self._waiting: list[int] = []
        self._has_ended = False

    def begin(self) -> None:
        for number in _SIGNALS:
            if callable(handler := _signal.getsignal(number)):
                self._handlers[number] = handler
                _swap_handler(number, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if number in self._waiting:
            self._waiting.remove(number)
            self._handlers[number](number, frame)
        else:
            self._waiting.append(number)
            if self._has_ended:  # Python runs pending calls inside a handler too.
                self._pass_on()

    def end(self) -> None:
        self._has_ended = True
        for number, handler in self._handlers.items():
            if (replaced := _swap_handler(number, handler)) is not self:  # The function set its own.
                _swap_handler(number, replaced)
        if self._waiting:
            self._pass_on()

    def _pass_on(self) -> None:
        while self._waiting:
            number = self._waiting.pop(0)
            _handle_after_assignment(number, self._handlers[number])


class _EndOfCall:
    """A pending call, as `_Delivery` is."""

    def __bool__(self) -> bool:
        while _lingering:
            _lingering.pop().end()
        return False


END_OF_CALL = _EndOfCall()
_lingering: list[_Hold] = []


def _swap_handler(number: int, handler: Any) -> Any:
    """As `signal.signal`, but leaves in place any handler that C code has put in front of Python's."""
    action = _SignalAction()
    _sigaction(number, None, action)
    replaced = _signal.signal(number, handler)
    _sigaction(number, action, None)
    return replaced


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _handle_after_assignment(number: int, handler: Handler) -> None:
    callers = [x for x in _stack() if x.f_globals.get("__name__", "").partition(".")[0] not in _DISPATCHERS]
    if not callers or _might_leave_try(callers):
        handler(number, sys._getframe())
    else:
        delivery = _Delivery(number, handler, callers[0])
        # From Python 3.13, a pending call that schedules itself again is forgotten unless another is waiting.
        for _ in range(2):
            delivery.schedule()


def _might_leave_try(callers: list[FrameType]) -> bool:
    """Whether the program could be past its `except` by the time that Python next looks for signals.

    Python looks after a call and at the end of a loop's trip.
    """
    for frame in callers:
        code, is_straight = dis.Bytecode(frame.f_code), True
        guard = _guard(code, frame.f_lasti)
        for instruction in (x for x in code if x.offset > frame.f_lasti):
            is_jump = instruction.opcode in dis.hasjrel
            ends_trip = is_jump and instruction.argval <= frame.f_lasti
            if ends_trip or is_straight and instruction.opname in ("CALL", "CALL_KW"):
                return _guard(code, instruction.offset) != guard
            is_straight &= not is_jump and not instruction.opname.startswith(("RETURN", "YIELD"))
        if guard is not None:
            return True
    return False


def _guard(code: Any, offset: int) -> int | None:
    """Where the innermost `except` or `finally` around an instruction starts."""
    for entry in code.exception_entries:
        if entry.start <= offset < entry.end:
            only_cleans_up = entry.lasti  # as for `with`
            return _guard(code, entry.target) if only_cleans_up else entry.target
    return None


_add_pending_call = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.py_object)(
    ("Py_AddPendingCall", ctypes.pythonapi)
)
_scheduled: list[_Delivery] = []  # Python's queue holds no references.


class _Delivery:
    """A pending call, which Python runs when it looks for signals, and which may raise as a handler may.

    That takes a C function that gives -1 for an exception, so it is `PyObject_IsTrue` of this object.
    """

    def __init__(self, number: int, handler: Handler, caller: FrameType) -> None:
        self._number, self._handler, self._caller = number, handler, caller
        stores = (x.offset for x in dis.get_instructions(caller.f_code) if x.opname.startswith("STORE"))
        self._too_early = {caller.f_lasti, *stores}
        self._is_done = False

    def schedule(self) -> None:
        _scheduled.append(self)
        _add_pending_call(ctypes.pythonapi.PyObject_IsTrue, self)

    def __bool__(self) -> bool:
        _scheduled.remove(self)
        if not self._is_done and self._caller.f_lasti in self._too_early and self._caller in _stack():
            self.schedule()
        else:
            self.deliver()
        return False

    def deliver(self) -> None:
        if not self._is_done:
            self._is_done = True
            self._handler(self._number, self._caller)
