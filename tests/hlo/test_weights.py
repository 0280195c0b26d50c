"""Weights follow NumPy's reshapes and transposes, and equal ones are held once."""

import gc
import itertools
import sys
import weakref
from contextlib import suppress

import ml_dtypes
import numpy as np
import pytest

from hlow.hlo import orders
from hlow.hlo.weight_store import Lease
from hlow.hlo.weights import Weight, snapshot

DIMS = [(5760,), (60, 96), (96, 60), (4, 15, 96), (2, 30, 1, 12, 8), (45, 128), (3, 4, 5, 6, 16)]


def numbers(seed, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal((60, 96)).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.complex128])
def test_any_chain_of_views_and_layouts_agrees_with_numpy(dtype):
    generator = np.random.default_rng(0)
    original = snapshot(values := numbers(1, dtype))
    for _ in range(100):
        weight, expected = original, values
        for choice in generator.integers(len(DIMS), size=generator.integers(1, 4)):
            order = tuple(generator.permutation(len(DIMS[choice])).tolist())
            weight = weight.reshape(DIMS[choice]).transpose(order)
            expected = expected.reshape(DIMS[choice]).transpose(order)
        assert np.array_equal(np.asarray(weight), expected)
        dense = weight.laid_out()
        assert np.array_equal(dense, expected) and dense.flags.c_contiguous and dense.ctypes.data % 64 == 0
        assert np.array_equal(np.asarray(original), values)


@pytest.mark.parametrize("dtype, bits", [(ml_dtypes.int4, 4), (ml_dtypes.uint2, 2)])
def test_narrow_elements_share_bytes_in_runs_in_whatever_order_is_asked_for(dtype, bits):
    codes = np.random.default_rng(0).integers(1 << bits, size=(67, 71), dtype=np.uint8)
    weight = snapshot(codes.view(dtype))
    assert weight == snapshot((codes | 0xF0).view(dtype))  # Bits above the value tell no two apart.
    for view, expected in (weight, codes), (weight.transpose((1, 0)), codes.T):
        data, run = view.store.laid_out(view.order), 16 * 8 // bits
        assert data.size == 16 * (codes.size // run + 1) and data.ctypes.data % 64 == 0
        place = np.arange(codes.size)
        fields = data[place // run * 16 + place % 16] >> place % run // 16 * bits
        assert np.array_equal(fields % (1 << bits), expected.ravel())
        assert view.laid_out().tobytes() == expected.tobytes() and np.array_equal(weight, codes.view(dtype))


def test_a_snapshot_ignores_later_changes_and_cannot_be_changed():
    weight = snapshot(values := numbers(2))
    values += 1
    assert np.array_equal(weight, numbers(2))
    assert not np.asarray(weight).flags.writeable and not weight.laid_out().flags.writeable


def test_only_weights_that_are_equal_in_every_bit_share_a_store():
    values = numbers(3)
    values[0, 1] = 0.0
    packed = snapshot(values).transpose((1, 0)).laid_out()
    assert np.shares_memory(snapshot(np.asfortranarray(values)).transpose((1, 0)).laid_out(), packed)
    first = snapshot(values)
    values[0, 1] = -0.0
    second = snapshot(values)
    assert first != second == snapshot(values) and np.signbit(np.asarray(second)[0, 1])


def test_a_new_layout_frees_the_old_and_nothing_outlives_its_users():
    gc.disable()
    try:
        weight = snapshot(numbers(4))
        old = weakref.ref(Lease.behind(np.asarray(weight)).data.base)
        packed = weight.transpose((1, 0)).laid_out()
        store = weakref.ref(weight.store)
        del weight
        assert old() is None and store() is not None
        del packed
        assert store() is None
    finally:
        gc.enable()


def in_panels(x):
    return x.reshape((6, 10, 96)).transpose((0, 2, 1))


def test_panels_are_made_in_place_unless_something_reads_the_original():
    weight = snapshot(numbers(6))
    address = np.asarray(weight).ctypes.data
    packed = in_panels(weight).laid_out()
    assert packed.ctypes.data == address and np.array_equal(packed, in_panels(numbers(6)))
    weight = snapshot(numbers(7))
    row = np.asarray(weight)[5]
    assert np.array_equal(in_panels(weight).laid_out(), in_panels(numbers(7)))
    assert np.array_equal(row, numbers(7)[5])


def test_an_interruption_anywhere_leaves_a_weight_whole(monkeypatch):
    monkeypatch.setattr(orders, "_BYTES_AT_ONCE", 1)

    def interrupt(frame, event, _):
        if frame.f_code.co_name in ("finish", "_finish") and next(lines) == stop:
            raise KeyboardInterrupt
        return interrupt

    for stop in range(90):
        weight, lines, tracer = snapshot(values := numbers(100 + stop)), itertools.count(), sys.gettrace()
        sys.settrace(interrupt)
        with suppress(KeyboardInterrupt):
            in_panels(weight).laid_out()
        sys.settrace(tracer)
        assert np.array_equal(weight, values)
    assert next(lines) < stop


def test_small_and_uniform_constants_stay_arrays():
    plain = numbers(5)[:4], np.ones((60, 96)), np.broadcast_to(np.arange(96.0), (60, 96))
    assert not any(isinstance(snapshot(x), Weight) for x in plain)
