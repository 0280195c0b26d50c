"""Tells handlers which device a thread is running a program for. Otherwise it is the only one, number 0."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from hlow.runtime.ffi.records import Caller
from hlow.runtime.thread_pointers import ThreadPointer

CALLER = ThreadPointer()
_run_ids = itertools.count(1)


class Callers:
    """A program's devices. `ordinals` has each one's number in its process, by replica and then partition."""

    def __init__(self, ordinals: Sequence[int], partitions: int) -> None:
        self._ordinals, self._partitions = ordinals, partitions

    def of_new_run(self) -> dict[int, AbstractContextManager[None]]:
        """By rank. Each device runs its part inside its own."""
        run_id = next(_run_ids)
        return {rank: self._running(run_id, rank) for rank in range(len(self._ordinals))}

    def run_alone(self, run: Callable[[Any], Any], arguments: Any) -> Any:
        with self._running(next(_run_ids), 0):
            return run(arguments)

    @contextmanager
    def _running(self, run_id: int, rank: int) -> Iterator[None]:
        caller = Caller.ctype()(
            run_id=run_id,
            device_ordinal=self._ordinals[rank],
            replica_id=rank // self._partitions,
            partition_id=rank % self._partitions,
            replica_count=len(self._ordinals) // self._partitions,
            partition_count=self._partitions,
        )
        outer = CALLER.get()
        try:
            CALLER.set(ctypes.addressof(caller))
            yield
        finally:
            CALLER.set(outer)
