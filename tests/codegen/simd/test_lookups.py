"""Gathers from short tables, which registers hold."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.cpu_targets import MACHINES
from support.decisions import AVX2, AVX512, Decisions, array
from support.guard_pages import run_guarded

import hlow


def in_each_row(tables, picks):
    return jnp.take_along_axis(tables, picks, 1, mode="clip")


@pytest.mark.parametrize("machine, length", [(AVX512, 200), (AVX2, 30)])
def test_only_a_long_table_is_gathered_from(machine, length):
    def code(length):
        return Decisions(in_each_row, array(9, length), array(9, 64, dtype=np.int32), machine=machine).code

    assert "gather" not in code(length).replace("gather_fusion", "")
    assert "perm" not in code(2 * length)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "length, count", [(2, 5), (16, 16), (17, 3), (30, 41), (64, 6), (65, 70), (250, 300)]
)
def test_every_element_is_found_and_nothing_beyond_is_read(length, count, dtype):
    rng = np.random.default_rng(length)
    tables = rng.standard_normal((3, length)).astype(dtype)
    picks = rng.integers(0, length + 2, (3, count), np.int32)
    with jax.enable_x64():
        module = hlow.parse(jax.jit(in_each_row).lower(tables, picks).as_text())
    for machine in MACHINES[:3]:
        (got,) = run_guarded(module, machine, [tables, picks], at_end=True)
        np.testing.assert_array_equal(got, np.take_along_axis(tables, picks.clip(0, length - 1), 1))
