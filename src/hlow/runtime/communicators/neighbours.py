"""How the processes of a job that are on one machine share out its cores."""

from __future__ import annotations

import socket
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from hlow.runtime import limits


class Seat(NamedTuple):
    """Where a process may run."""

    host: str
    cores: Sequence[int]


def own_seat() -> Seat:
    return Seat(socket.gethostname(), sorted(limits.allowed_cores()))


def share(own: Seat, everyone: Sequence[Seat]) -> int:
    """Each core counts for less the more processes may use it, so any binding by the launcher is honoured."""
    neighbours = [seat for seat in everyone if seat.host == own.host]
    users = Counter(core for seat in neighbours for core in seat.cores)
    cores = sum(Fraction(1, users[core]) for core in own.cores)
    return max(int(min(cores, limits.cpu_quota() / len(neighbours))), 1)
