import numpy as np
import pytest
from jaxlib import _hlo
from support.hlo_samples import SAMPLES, module_of, xla_fingerprint

import hlow
from hlow import HlowError
from hlow.readers.proto import read_proto, write_proto
from hlow.readers.proto.schema import message_class


def xla_proto(text):
    return _hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto()


@pytest.mark.parametrize("name", SAMPLES)
def test_xla_reads_ours_and_we_read_xlas(name):
    module = hlow.parse(SAMPLES[name])
    expected = xla_fingerprint(str(module))
    assert xla_fingerprint(write_proto(module)) == expected
    assert xla_fingerprint(str(hlow.parse(xla_proto(SAMPLES[name])))) == expected


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("wrapped", [False, True])
def test_writing_and_reading_changes_nothing(name, wrapped):
    data = write_proto(hlow.parse(SAMPLES[name]), as_hlo_proto=wrapped)
    assert write_proto(hlow.parse(data), as_hlo_proto=wrapped) == data


def test_literals_are_stored_in_their_layout():
    value = np.arange(12, dtype=np.int16).reshape(2, 3, 2)
    literal = str(value.tolist()).replace("[", "{").replace("]", "}")
    text = f"HloModule m\nENTRY e {{\n c = s16[2,3,2]{{1,0,2}} constant({literal})\n}}"
    np.testing.assert_array_equal(read_proto(xla_proto(text)).entry.root.attrs["value"], value)
    assert xla_fingerprint(write_proto(hlow.parse(text))) == xla_fingerprint(text)


@pytest.mark.parametrize("callee", ["to_apply=ge", "called_computations={ge}"])
def test_a_custom_calls_computation(callee):
    module = hlow.parse(module_of(f'c = f32[] custom-call(), custom_call_target="f", {callee}'))
    (called,) = hlow.parse(xla_proto(str(module))).entry.root.called
    assert called.root.attrs["direction"] == "GE"


def edited(text, change):
    message = message_class("Module").FromString(write_proto(hlow.parse(text)))
    change(message.computations[-1].instructions[-1])
    return message.SerializeToString()


def test_a_literal_with_only_a_shape_is_elided():
    data = edited("c = f32[] constant(1)", lambda instruction: instruction.literal.ClearField("f32s"))
    assert read_proto(data).entry.root.attrs["value"] is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda instruction: setattr(instruction, "opcode", "warp"), "unsupported op: warp"),
        (lambda instruction: setattr(instruction.literal, "f32s", b"12345"), "holds 5 bytes"),
        (lambda instruction: setattr(instruction.shape, "element_type", 99), "type number 99"),
        (lambda instruction: instruction.operand_ids.append(instruction.id), "depends on itself"),
    ],
)
def test_errors_name_the_instruction(change, message):
    with pytest.raises(HlowError, match=f"^m.pb: %c in main: .*{message}"):
        read_proto(edited("c = f32[] constant(1)", change), "m.pb")


def test_a_truncated_proto():
    with pytest.raises(HlowError, match="cut short"):
        hlow.parse(xla_proto(SAMPLES["windows"])[:300])


def test_the_number_of_devices_is_kept():
    body = "x = f32[4] parameter(0)\nr = f32[4] all-reduce(x), replica_groups={}, to_apply=add"
    data = write_proto(hlow.parse(module_of(body, "HloModule m, replica_count=2, num_partitions=3")))
    xla_fingerprint(data)
    module = read_proto(data)
    assert module.devices == (2, 3)
    assert module.entry.root.op.name == "all-reduce"
