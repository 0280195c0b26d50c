import itertools

import numpy as np
import pytest
from support.expansion import expanded, run_expanded

import hlow
from hlow.hlo import build, ops
from hlow.hlo.dtypes import BY_NAME, F32, PRED, S4, U8, U16
from hlow.hlo.ir import Module, Node
from hlow.hlo.shapes import ArrayShape
from hlow.readers.proto.write import write_proto
from hlow.reference import evaluate

WHOLE_BYTES = [BY_NAME[name] for name in ("s8", "bf16", "u32", "f64", "c64", "c128")]


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(WHOLE_BYTES, 2)), ids=str)
def test_bitcast_convert_keeps_the_bytes(source, target):
    dims = (3, target.bits // source.bits) if source.bits < target.bits else (3,)
    data = np.random.default_rng(0).bytes(3 * max(source.itemsize, target.itemsize))
    got = run_expanded(
        lambda x: build.bitcast_convert(x, target), np.frombuffer(data, source.numpy).reshape(dims)
    )
    assert (got.dtype, got.tobytes()) == (target.numpy, data)


@pytest.mark.parametrize(
    ("dtype", "pieces"),
    [(S4, [1, -1, 0, -8]), (PRED, [1, 0, 0, 0, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 1])],
    ids=str,
)
def test_narrow_pieces_run_from_the_low_bits(dtype, pieces):
    word, pieces = np.array(0x80F1, np.uint16), np.array(pieces).astype(dtype.numpy)
    np.testing.assert_array_equal(run_expanded(lambda x: build.bitcast_convert(x, dtype), word), pieces)
    assert run_expanded(lambda x: build.bitcast_convert(x, U16), pieces) == word


def run(shape, body, x):
    return evaluate(expanded(Module("test", build.computation("main", [shape], body))).entry, [x])


def test_bitcast_reads_and_writes_through_layouts():
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    result = ArrayShape(F32, (4, 2, 3), (1, 0, 2))
    got = run(ArrayShape(F32, x.shape, (0, 2, 1)), lambda x: build.make(ops.BITCAST, x, shape=result), x)
    np.testing.assert_array_equal(got.transpose(2, 0, 1).ravel(), x.transpose(1, 2, 0).ravel())


def test_bitcast_sees_the_layout_of_a_copy_and_of_another_bitcast():
    def body(x):
        column_major = Node(ops.COPY, ArrayShape(F32, (2, 3), (0, 1)), (x,), {})
        octets = build.make(ops.BITCAST, column_major, shape=ArrayShape(U8, (8, 3), (0, 1)))
        return build.make(ops.BITCAST, octets, shape=ArrayShape(F32, (6,)))

    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    np.testing.assert_array_equal(run(ArrayShape(F32, (2, 3)), body, x), x.T.ravel())


def bitcast_text(source, target):
    return f"ENTRY e {{\n x = {source} parameter(0)\n ROOT y = {target} bitcast(x)\n}}"


# Each offset is worked out from XLA's description of tiled layouts.
@pytest.mark.parametrize("target", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("dims", "layout", "size", "offset"),
    [
        ((3, 5), "1,0:T(2,2)", 24, lambda i, j: (i // 2 * 3 + j // 2) * 4 + i % 2 * 2 + j % 2),
        ((5, 3), "0,1:T(2,2)S(1)", 24, lambda j, i: (i // 2 * 3 + j // 2) * 4 + i % 2 * 2 + j % 2),
        ((4, 8), "1,0:T(2,4)(2,1)", 32, lambda i, j: (i // 2 * 2 + j // 4) * 8 + j % 4 * 2 + i % 2),
        ((2, 3, 5), "2,1,0:T(4)", 48, lambda i, j, k: (i * 3 + j) * 8 + k),
        ((3, 3, 2), "2,1,0:T(*,2,1)", 20, lambda i, j, k: (i * 3 + j) // 2 * 4 + k * 2 + (i * 3 + j) % 2),
        ((3,), "0:T(2,2)", 8, lambda i: i // 2 * 4 + i % 2),
        ((), ":T(8)", 8, lambda: 0),
    ],
)
def test_bitcast_follows_tiles(dims, layout, size, offset, target):
    x = np.arange(1, 1 + np.prod(dims), dtype=np.int32).reshape(dims)
    memory = np.zeros(size, np.int32)
    memory[offset(*np.indices(dims))] = x
    tiled, flat = f"s32{list(dims)}{{{layout}}}", f"s32[{size}]"
    for text, given, want in ((bitcast_text(tiled, flat), x, memory), (bitcast_text(flat, tiled), memory, x)):
        module = hlow.parse(text)
        for source in (module, str(module), write_proto(module)):
            np.testing.assert_array_equal(hlow.compile(source, target)(given), want)


def test_a_second_tile_packs_two_rows_into_one_word():
    x = np.arange(16 * 128, dtype=np.uint16).reshape(16, 128)
    got = hlow.compile(bitcast_text("u16[16,128]{1,0:T(8,128)(2,1)}", "u32[8,128]{1,0:T(8,128)}"))(x)
    np.testing.assert_array_equal(got, x[::2] + (x[1::2].astype(np.uint32) << 16))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("s32[3,5]{1,0:T(2,2)}", "differ in size, with the padding of their tiles"),
        ("s32[15]{0:T(0)}", "a tile of s32.15. must"),
        ("s32[15]{0:T(*)}", "a tile of s32.15. must"),
        ("s32[15]{0:T(x)}", "cannot read the shape"),
    ],
)
def test_bad_tiles(source, message):
    with pytest.raises(hlow.HlowError, match=message):
        hlow.parse(bitcast_text(source, "s32[15]"))
