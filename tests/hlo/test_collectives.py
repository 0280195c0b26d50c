"""Which devices take part in a collective, from each way that XLA writes it."""

import pytest

from hlow.hlo.collectives import as_groups, rank_groups, read_groups
from hlow.hlo.ir import Devices


@pytest.mark.parametrize(
    "opcode, channel, is_global, text, want",
    [
        ("all-reduce", 0, False, "{}", [[0, 3], [1, 4], [2, 5]]),
        ("all-reduce", 1, False, "{{1},{0}}", [[3, 4, 5], [0, 1, 2]]),
        ("all-gather", 1, False, "{{0,1}}", [[0, 3, 1, 4, 2, 5]]),
        ("all-to-all", 1, False, "{{2,1,0}}", [[2, 1, 0], [5, 4, 3]]),
        ("collective-permute", 0, False, "{{1,0}}", [[3, 0], [4, 1], [5, 2]]),
        ("all-reduce", 1, True, "[2,3]<=[3,2]T(1,0)", [[0, 2, 4], [1, 3, 5]]),
        ("all-reduce", 1, True, "mesh['x'=6] {'x':(2)3}", [[0, 1, 2], [3, 4, 5]]),
    ],
)
def test_groups_of_two_replicas_of_three_partitions(opcode, channel, is_global, text, want):
    attrs = {"groups": read_groups(text), "channel_id": channel, "use_global_device_ids": is_global}
    assert rank_groups(opcode, attrs, Devices(2, 3)) == as_groups(want)
