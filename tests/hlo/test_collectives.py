"""Which devices take part in a collective, from each way that XLA writes it."""

import pytest

import hlow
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


def gathering(groups):
    return f"""HloModule m, num_partitions=4
    ENTRY e {{
      x = f32[1] parameter(0)
      r = f32[2] all-gather(x), channel_id=1, replica_groups={groups}, dimensions={{0}},
        use_global_device_ids=true
    }}"""


@pytest.mark.parametrize("devices", ["[2,2]T(1,0)", "0,2,1,3"])
def test_a_mesh_in_hlo_text_may_order_its_devices(devices):
    module = hlow.parse(gathering(f"mesh['a'=2,'b'=2], device_ids=({devices}) {{'b'}}"))
    assert module.entry.root.attrs["groups"] == ((0, 2), (1, 3))


@pytest.mark.parametrize(
    "groups, cause",
    [
        ("{0,1,2,3}", "expected groups"),
        ("{{0,1},2,3}", "expected groups"),
        ("{{0,1},{0000000023}}", "expected groups"),
        ("mesh['a'=2,'b'=2] {a}", "expected axes"),
        ("mesh['a'=2,'b'=x] {'a'}", "expected axes"),
        ("mesh['a'=2,'a'=2] {'a'}", "name each axis once"),
    ],
)
def test_damaged_groups_are_refused(groups, cause):
    with pytest.raises(hlow.HlowError, match=f":4:.*{cause}"):
        hlow.parse(gathering(groups))


MANUAL = """module attributes {mhlo.num_partitions = 4 : i32} {
  sdy.mesh @mesh = <["a"=2, "b"=2]>
  func.func @main(%x: tensor<2x2xf32>) -> tensor<1x2xf32> {
    %0 = sdy.manual_computation(%x) in_shardings=[<@mesh, [{"a"}, {"b"}]>]
        out_shardings=[<@mesh, [{}, {"b"}]>] manual_axes={"a", "b"} (%y: tensor<1x1xf32>) {
      %1 = "stablehlo.collective_broadcast"(%y) {replica_groups = dense<[[0, 2], [1, 3]]> : tensor<2x2xi64>,
        channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>}
        : (tensor<1x1xf32>) -> tensor<1x1xf32>
      sdy.return %1 : tensor<1x1xf32>
    } : (tensor<2x2xf32>) -> tensor<1x2xf32>
    return %0 : tensor<1x2xf32>
  }
}"""


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("[1, 3]", "[1, 7]", ":6:.*names device 7 of 4"),
        ("num_partitions = 4", "num_partitions = 8", ":4:.*its mesh has 4 devices, and the module 8"),
        ('[{"a"}, {"b"}]', '[{"a"}, {"a"}]', ":4:.*used twice"),
    ],
)
def test_a_damaged_shard_map_is_refused_at_its_line(old, new, message):
    assert hlow.parse(MANUAL).devices.count == 4
    with pytest.raises(hlow.HlowError, match=message):
        hlow.parse(MANUAL.replace(old, new))
