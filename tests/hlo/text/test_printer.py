import ml_dtypes
import numpy as np
import pytest
from jaxlib import _hlo
from support.hlo_samples import SAMPLES, module_of, xla_fingerprint
from support.random_programs import random_program

import hlow
from hlow.hlo import build, dtypes, ops
from hlow.hlo.ir import Computation, Metadata, Module
from hlow.hlo.shapes import ArrayShape
from hlow.readers.proto import read_proto, write_proto

VECTOR = ArrayShape(dtypes.F32, (4,))


def module_with_root(root, parameters=(), keep=()):
    return Module("m", Computation("main", parameters, root, keep))


def through_xla(text):
    return read_proto(_hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto())


def bit_patterns(dtype):
    """Every value of a narrow type; for a wide one, random bits and the corners."""
    if dtype.bits <= 16:
        return np.arange(2**dtype.bits).astype(f"u{dtype.itemsize}").view(dtype.numpy)
    bits = np.frombuffer(np.random.default_rng(0).bytes(2000 * dtype.itemsize), dtype.numpy)
    if dtype.is_integer:
        return np.append(bits, np.array([np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max], dtype.numpy))
    info = ml_dtypes.finfo(dtype.real.numpy)
    corners = [0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, info.max, info.smallest_subnormal, 1e18, 2.0**63]
    bits = np.append(bits, np.array(corners, dtype.real.numpy).view(dtype.numpy))
    # XLA's parser mixes up the NaN signs and payloads of a complex number's two parts.
    return bits[~np.isnan(bits)] if dtype.is_complex else bits


@pytest.mark.parametrize(
    "dtype", [dtype for dtype in dtypes.BY_NAME.values() if dtype is not dtypes.TOKEN], ids=str
)
def test_constants_keep_every_bit(dtype):
    value = bit_patterns(dtype)
    module = module_with_root(build.constant(value, dtype))
    text = str(module)
    copies = [hlow.parse(text), read_proto(write_proto(module))]
    if dtype.bits != 6:  # XLA aborts when it serialises these
        copies.append(through_xla(text))
    for copy in copies:
        assert copy.entry.root.attrs["value"].tobytes() == value.tobytes()


@pytest.mark.parametrize("dims", [(), (0,), (2, 0, 3), (1, 1), (2, 3, 2), (2**30, 0)])
def test_constants_of_any_shape(dims):
    value = np.arange(np.prod(dims), dtype=np.int32).reshape(dims)
    text = str(module_with_root(build.constant(value)))
    for copy in (hlow.parse(text), through_xla(text)):
        np.testing.assert_array_equal(copy.entry.root.attrs["value"], value, strict=True)


@pytest.mark.parametrize("name", SAMPLES)
def test_xla_reads_what_it_would_have_read_from_the_source(name):
    text = str(hlow.parse(SAMPLES[name]))
    assert set(xla_fingerprint(text)) <= set(xla_fingerprint(SAMPLES[name]))
    assert str(hlow.parse(text)) == text


@pytest.mark.parametrize("seed", range(15))
def test_random_programs_round_trip(seed):
    module, _ = random_program(seed)
    text = str(module)
    assert str(hlow.parse(text)) == text
    assert xla_fingerprint(write_proto(module)) == xla_fingerprint(text)


def test_names_become_legal_and_unique():
    x = build.parameter(0, VECTOR, "x")
    nodes = []
    for name in ["x", "x.1", "", "7up", "a b\n}", "é", "inf", "ROOT", "f32", "__x"]:
        nodes.append(build.make(ops.NEGATE, x))
        nodes[-1].name = name
    text = str(Module("a module, {", Computation("ENTRY", [x], build.tuple_(nodes))))
    assert len({node.name for node in hlow.parse(text).entry.nodes}) == 12
    assert len(through_xla(text).entry.nodes) == 12


@pytest.mark.parametrize("name", ["f32", "ENTRY", "inf", "true", "3x"])
def test_module_names_that_are_keywords(name):
    module = Module(name, Computation("main", [], build.constant(np.int32(3))))
    assert through_xla(str(module)).entry.root.attrs["value"] == 3


def test_metadata_stays_text():
    x = build.parameter(0, VECTOR)
    x.metadata = Metadata('a"}, b=\\ // /*\né', "T", "C:\\new\\f.py", 12)
    text = str(module_with_root(x, [x]))
    assert hlow.parse(text).entry.root.metadata == through_xla(text).entry.root.metadata == x.metadata


def test_nested_and_shared_fusions():
    def fusion(x, body):
        return build.make(ops.FUSION, x, to_apply=body, kind="kCustom", backend_config='{"tile": [1, "}"]}')

    inner = build.computation("f", [VECTOR], lambda x: build.make(ops.ADD, x, x))
    outer = build.computation("f", [VECTOR], lambda x: fusion(fusion(x, inner), inner))
    module = Module("m", build.computation("f", [VECTOR], lambda x: fusion(x, outer)))
    assert through_xla(str(module)).entry.root.attrs["backend_config"] == '{"tile": [1, "}"]}'
    assert xla_fingerprint(write_proto(module)) == xla_fingerprint(str(module))


def test_effects_keep_their_order_through_xla():
    calls = [build.make(ops.CUSTOM_CALL, shape=VECTOR, target=t, has_side_effect=True) for t in "abc"]
    module = module_with_root(build.tuple_(calls[::-1]), keep=calls)
    assert [node.attrs["target"] for node in through_xla(str(module)).entry.effects] == ["a", "b", "c"]


def test_aliases_and_donors():
    header = (
        "HloModule m, input_output_alias={ {1}: (0, {}, must-alias) }, buffer_donor={ (1, {}), (2, {0}) }"
    )
    body = """
        x = f32[4] parameter(0)
        y = f32[4] parameter(1)
        half_given = (f32[4], f32[4]) parameter(2)
        ROOT t = (f32[4], f32[4]) tuple(y, x)
    """
    module = hlow.parse(module_of(body, header))
    for copy in (module, through_xla(str(module)), read_proto(write_proto(module))):
        assert (copy.aliases, copy.donors) == ((((1,), 0, ()),), (1,))


def test_stale_layouts_and_token_constants_are_not_printed():
    x = build.parameter(0, ArrayShape(dtypes.F32, (4,), (1, 0)))
    module = module_with_root(build.tuple_([x, build.constant(False, dtypes.TOKEN)]), [x])
    assert through_xla(str(module)).entry.root.shape == module.entry.root.shape
    assert xla_fingerprint(write_proto(module)) == xla_fingerprint(str(module))
