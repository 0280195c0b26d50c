"""The links between two processes, called as a program's kernels call them."""

from pathlib import Path

import pytest
from support.mpi_jobs import LIBRARIES, check, launch

from hlow.runtime import limits
from hlow.runtime.communicators.neighbours import Seat, share

RANKS = Path(__file__).with_name("link_ranks.py")
# Each then copies through shared buffers, so that a message needs both ranks to keep polling.
TWO_COPIES = {"MPIR_CVAR_CH4_CMA_ENABLE": "0", "OMPI_MCA_btl_vader_single_copy_mechanism": "none"}


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(
    "checks, settings",
    [
        ("devices apart_from_the_user overlap huge wrong_lengths farewell", {}),
        ("devices overlap", TWO_COPIES),
    ],
)
def test_messages(library, checks, settings, tmp_path):
    check(launch(2, RANKS, tmp_path, *checks.split(), library=library, **settings))
    assert len(list(tmp_path.glob("done?"))) == 2


@pytest.mark.parametrize(
    "seats, quota, want",
    [
        ([("a", range(8))] * 2, 99, [4, 4]),
        ([("a", range(8)), ("b", range(8))], 99, [8, 8]),
        ([("a", range(2)), ("a", range(2, 8))], 99, [2, 6]),
        ([("a", range(6))] * 3 + [("a", range(6, 12))], 99, [2, 2, 2, 6]),
        ([("a", range(2))] * 4, 99, [1] * 4),
        ([("a", range(64))] * 2, 6, [3, 3]),
    ],
)
def test_processes_on_one_machine_share_its_cores(seats, quota, want, monkeypatch):
    monkeypatch.setattr(limits, "cpu_quota", lambda: quota)
    seats = [Seat(*seat) for seat in seats]
    assert [share(seat, seats) for seat in seats] == want
