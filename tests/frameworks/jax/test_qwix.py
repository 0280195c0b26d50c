"""Flax layers that qwix has quantised after training, against XLA."""

import flax.linen as nn
import jax
import numpy as np
import pytest
import qwix
from support.decisions import ZEN_5, Decisions
from support.oracle import assert_close

import hlow

RULES = {
    "int8": {"weight_qtype": "int8"},
    "int8 with zero points": {"weight_qtype": "int8", "weight_calibration_method": "minmax"},
    "int4": {"weight_qtype": "int4"},
    "int4 tiles": {"weight_qtype": "int4", "tile_size": 32},
    "int4 tiles with zero points": {
        "weight_qtype": "int4",
        "tile_size": 32,
        "weight_calibration_method": "minmax",
    },
    "nf4": {"weight_qtype": "nf4", "tile_size": 64},
    "w8a8": {"weight_qtype": "int8", "act_qtype": "int8"},
    "w8a8 with zero points": {
        "weight_qtype": "int8",
        "act_qtype": "int8",
        "act_calibration_method": "minmax",
    },
}
LAYERS = {
    "row": (nn.Dense(128), (1, 256)),
    "dense": (nn.Dense(128), (48, 256)),
    "einsum": (nn.Einsum((256, 4, 32), "btd,dnh->btnh"), (2, 24, 256)),
    "conv": (nn.Conv(32, (3, 3)), (2, 12, 12, 64)),
}


def quantised(rule, layer):
    layer, dims = LAYERS[layer]
    model = qwix.quantize_model(layer, qwix.PtqProvider([qwix.QuantizationRule(**RULES[rule])]))
    rng = np.random.default_rng(0)

    def random_like(x):
        is_scale = x.dtype == np.float32
        return (rng.uniform(0.5, 1, x.shape) if is_scale else rng.integers(-128, 128, x.shape)).astype(
            x.dtype
        )

    # XLA divides by a scale through its reciprocal, so no activation may lie midway between two codes.
    x = rng.integers(-120, 120, dims).astype(np.float32)
    x[..., :2] = (-125, 130) if "zero points" in rule else (0, 127.5)
    return model.apply, jax.tree.map(random_like, jax.eval_shape(model.init, jax.random.key(0), x)), x


@pytest.mark.parametrize(
    ("rule", "layer"),
    [
        *zip(RULES, ["row", "dense", "einsum"] * 3),
        ("int4 tiles", "dense"),
        ("nf4", "row"),
        ("w8a8", "einsum"),
        ("w8a8", "conv"),
        ("w8a8 with zero points", "conv"),
    ],
)
def test_layers(rule, layer, plugin_device):
    apply, weights, x = quantised(rule, layer)
    want = jax.jit(apply)(weights, x)
    assert_close(hlow.jit(apply)(weights, x), want, 1e-5)
    assert_close(jax.jit(apply)(*jax.device_put((weights, x), plugin_device)), want, 1e-5)


@pytest.mark.parametrize("rule", ["w8a8", "w8a8 with zero points"])
@pytest.mark.parametrize("layer", ["dense", "einsum", "conv"])
def test_int8_activations_take_one_pass_of_an_integer_unit(rule, layer):
    apply, weights, x = quantised(rule, layer)
    assert Decisions(apply, weights, x, machine=ZEN_5).units.count("vpdpbusd") == 1


def test_constant_weights_are_summed_for_the_zero_point_at_compile_time():
    apply, weights, x = quantised("w8a8 with zero points", "dense")
    weights = jax.device_put(weights)
    constants = Decisions(lambda x: apply(weights, x), x, machine=ZEN_5).constants
    assert sum(shape.startswith("s8") for shape in constants) == 1
