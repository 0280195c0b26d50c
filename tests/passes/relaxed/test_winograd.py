"""Winograd's convolutions: their errors against float64, and where they are chosen."""

import jax
import numpy as np
import pytest
from jax import lax
from support.decisions import AVX2, AVX512, Decisions, array

import hlow
from hlow.passes.relaxed import uses

SMALL, LARGE = ["Winograd F(2x2, 3x3)"], ["Winograd F(4x4, 3x3)"]
NHWC, NCHW = ("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW")


def convolve(x, w, padding="SAME", layout=NHWC, strides=(1, 1), **options):
    return lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=layout, **options)


def assert_near(got, x, w, padding, fraction):
    """Within this fraction of the largest sum of terms' sizes."""
    padded = np.pad(x.astype(float), [(0, 0), *padding, (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
    exact, sizes = (np.tensordot(f(windows), f(w), ((4, 5, 3), (0, 1, 2))) for f in (np.asarray, abs))
    assert abs(got - exact).max() <= fraction * sizes.max()


@pytest.mark.parametrize(
    "dims, outputs, padding, is_constant, layout, rewrite",
    [
        ((1, 28, 28, 64), 64, [(1, 1), (1, 1)], True, NHWC, LARGE),
        ((3, 17, 22, 50), 70, [(0, 2), (1, 0)], True, NCHW, LARGE),
        ((2, 30, 31, 48), 64, [(0, 0), (0, 0)], False, NHWC, LARGE),
        ((9, 2, 17, 96), 96, [(1, 1), (1, 1)], True, NHWC, SMALL),
        ((40, 2, 9, 64), 80, [(1, 1), (1, 1)], False, NCHW, SMALL),
    ],
)
def test_the_error(relaxed, dims, outputs, padding, is_constant, layout, rewrite):
    rng = np.random.default_rng(0)
    x, w = (
        1 + rng.standard_normal(dims, np.float32),
        rng.standard_normal((3, 3, dims[-1], outputs), np.float32),
    )

    def function(x, taps):
        taps = w if is_constant else taps
        if layout is NHWC:
            return convolve(x, taps, padding)
        return convolve(x.transpose(0, 3, 1, 2), taps.transpose(3, 2, 0, 1), padding, NCHW).transpose(
            0, 2, 3, 1
        )

    got, used = relaxed(function, x, w, machine=AVX512)
    assert used == rewrite
    assert_near(got, x, w, padding, 2**-17 if rewrite is LARGE else 2**-21)


@pytest.mark.parametrize(
    "dims, taps, options",
    [
        ((1, 56, 56, 3), (3, 3, 3, 64), {}),  # The transforms would take longer than they save.
        ((1, 4, 4, 512), (3, 3, 512, 512), {}),  # So would fetching the larger filters.
        ((1, 28, 28, 64), (5, 5, 64, 64), {}),
        ((1, 28, 28, 64), (3, 3, 64, 64), {"strides": (2, 1)}),
        ((1, 28, 28, 64), (3, 3, 64, 64), {"rhs_dilation": (1, 2)}),
        ((1, 28, 28, 128), (3, 3, 64, 128), {"feature_group_count": 2}),
        ((1, 28, 28, 64), (3, 3, 64, 64), {"precision": lax.Precision.HIGH}),
        ((1, 28, 28, 64), (3, 3, 64, 64), {"precision": lax.Precision.HIGHEST}),
    ],
)
def test_what_is_left_alone(dims, taps, options):
    decisions = Decisions(
        lambda x, w: convolve(x, w, **options), array(*dims), array(*taps), machine=AVX512, relaxed=True
    )
    assert not decisions.relaxations


@pytest.mark.parametrize("machine", [AVX2, AVX512])
def test_filters_are_ready_beforehand_and_transforms_run_along_the_features(machine):
    w = np.random.default_rng(0).standard_normal((3, 3, 128, 128), np.float32)
    decisions = Decisions(
        lambda x: jax.nn.relu(convolve(x, w)), array(1, 28, 28, 128), machine=machine, relaxed=True
    )
    assert decisions.relaxations == LARGE and len(decisions.constants) == 1 and len(decisions.runs) <= 3
    assert not decisions.packs_right_factor
    transforms = [each for each in decisions.strategies if not hasattr(each, "left")]
    assert len(transforms) == 4
    assert all(each.lanes == machine.lanes(4) and each.vector.size % 128 == 0 for each in transforms)


@pytest.mark.parametrize("shape, is_used", [("n, 18, 18, 64", True), ("2, h, 18, 64", False)])
def test_a_batch_may_vary_but_no_edge(monkeypatch, shape, is_used):
    monkeypatch.setenv("HLOW_TARGET", "cpu:x86-64" if "x86" in hlow.target.cpu.host().triple else "cpu")
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((2, 18, 18, 64), np.float32), rng.standard_normal((3, 3, 64, 64), np.float32)
    dims = jax.export.symbolic_shape(shape, constraints=["h >= 3"] * ("h" in shape))
    exported = jax.export.export(jax.jit(lambda x: convolve(x, w, "VALID")))(array(*dims))
    with uses.listening() as found:
        got = hlow.compile(exported, relaxed=True)(x)
    assert any("Winograd" in use.rewrite for use in found) == is_used
    assert_near(got, x, w, [(0, 0), (0, 0)], 2**-17 if is_used else 2**-7)
