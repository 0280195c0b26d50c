"""Quantised ops and models against eager torch, and the units that their products take."""

import re

import numpy as np
import pytest
import torch
import torch.ao.quantization.fx._decomposed  # noqa: F401  (defines quantized_decomposed)
import torch.nn.functional as F
from support.torch_checks import ExportDecisions, check, compiled, export, exported, run
from torch import nn

import hlow

torchao = pytest.importorskip("torchao.quantization")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

Q, aten = torch.ops.quantized_decomposed, torch.ops.aten
S8, U8 = (-128, 127, torch.int8), (0, 255, torch.uint8)


def codes(*dims, kind=S8):
    return torch.randint(kind[0], kind[1] + 1, dims).to(kind[2])


def scales(*dims):
    return torch.rand(dims) / 50 + 0.01


def distance(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_op_gives_eagers_bits(dtype):
    def function(x, scale, zero):
        results = []
        for kind, forms in (S8, (0.02, -3)), (U8, Q.choose_qparams.tensor(x, 0, 255, 1e-7, torch.uint8)):
            form = "tensor" if kind is U8 else "default"
            whole = getattr(Q.quantize_per_tensor, form)(x, *forms, *kind)
            results += [whole, getattr(Q.dequantize_per_tensor, form)(whole, *forms, *kind, out_dtype=dtype)]
        given = *Q.choose_qparams_symmetric.tensor(x, -127, 127, 1e-7, torch.int8), zero[0] - 50, zero[1] + 50
        ranged = Q.quantize_per_tensor.tensor2(x, *given, torch.int8)
        channels = Q.quantize_per_channel(x, scale, zero, 1, *S8)
        of_tokens = Q.choose_qparams_per_token_asymmetric(x, torch.int8)
        tokens = Q.quantize_per_token(x, *of_tokens, *S8)
        of_groups = scale.view(8, 4), zero.view(8, 4), -8, 7, torch.int8, 8
        groups = Q.quantize_per_channel_group(x, *of_groups)
        return [
            *(*results, *given, ranged, channels, *of_tokens, tokens, groups),
            Q.dequantize_per_tensor.tensor2(ranged, *given, torch.int8),
            Q.dequantize_per_channel(channels, scale, zero, 1, *S8),
            Q.dequantize_per_channel(channels, scale.double(), None, -1, *S8, out_dtype=dtype),
            Q.dequantize_per_token(tokens, *of_tokens, *S8, dtype),
            Q.dequantize_per_channel_group(groups, *of_groups, dtype),
            Q.choose_qparams_per_token(x, torch.int8)[0].float(),
            Q.fake_quant_per_channel(x.float(), scale, zero, 1, -128, 127),
            Q.convert_element_type.no_fuse(x, torch.float16),
        ]

    inputs = torch.randn(8, 32).to(dtype), scales(32), torch.randint(-5, 5, (32,))
    check(function, *inputs, rtol=0, atol=0)


def test_torchaos_own_ops():
    primitives, ops = torchao.quant_primitives, torch.ops.torchao

    def function(x, of_floats):
        results = []
        for block in (1, 32), (2, 8):
            chosen = primitives.choose_qparams_affine(x, torchao.MappingType.ASYMMETRIC, block, torch.int8)
            narrow = primitives.quantize_affine(x, block, *chosen, torch.int8)
            results += [narrow, primitives.dequantize_affine(narrow, block, *chosen, torch.int8)]
        floats = ops.quantize_affine_float8_non_decomposed(x, of_floats)
        return [*results, ops.dequantize_affine_float8_non_decomposed(floats, of_floats)]

    check(function, torch.randn(8, 32), scales(8, 2), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fake_quantisation_and_its_gradient(dtype):
    off = torch.tensor(0)

    def function(x, scale, zero):
        return [
            torch.fake_quantize_per_tensor_affine(x, 0.01, 3, -128, 127),
            torch.fake_quantize_per_tensor_affine(x, scale[0], zero[0], -128, 127),
            *aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams(
                x, scale[0], zero[0], off, -99, 99
            ),
            torch.fake_quantize_per_channel_affine(x, scale, zero, 1, -128, 127),
            torch.fake_quantize_per_channel_affine(x, scale, zero + 0.3, 1, -128, 127),
        ]

    check(function, torch.randn(8, 32).to(dtype).requires_grad_(), scales(32), codes(32).int() // 2)


def test_products_of_8_bit_tensors():
    from torchao.kernel.intmm import int_matmul

    def function(x, y, rows, columns, a, b):
        one, whole = rows[0, 0], F.ScalingType.TensorWise
        return [
            torch._scaled_mm(x, y.t(), rows, columns, out_dtype=torch.float32),
            torch._scaled_mm(x, y.t(), one, one, scale_result=one, out_dtype=x.dtype).float(),
            torch._scaled_mm(x, y.t(), one * 50, one * 50, scale_result=one * 10).float(),
            F.scaled_mm(x, y.t(), one, whole, one, whole, output_dtype=torch.float32),
            torch._int_mm(a.view(torch.uint8), b),
            int_matmul(a, b),
        ]

    x, y = (torch.randn(count, 32).to(torch.float8_e4m3fn) for count in (16, 48))
    check(function, x, y, scales(16, 1), scales(1, 48), codes(16, 32), codes(32, 48))


def dequantised(x, kind, axis=None):
    """With zero points of their own, by tensor or along an axis."""
    if axis is None:
        return lambda x: Q.dequantize_per_tensor(x, 0.03, kind[0] + 100, *kind)
    scale, zero = scales(x.shape[axis]), codes(x.shape[axis], kind=kind).long()
    return lambda x: Q.dequantize_per_channel(x, scale, zero, axis, *kind)


# The product, then each factor's sizes and the axis of its scales.
PRODUCTS = {
    "linear": (F.linear, (2, 9, 64), None, (48, 64), 0),
    "by token": (F.linear, (2, 9, 64), 1, (48, 64), None),
    "batched": (torch.matmul, (2, 3, 40, 64), 1, (3, 64, 48), 2),
    "convolution": (
        lambda x, w: F.conv2d(x, w, None, 2, (2, 1), (1, 2)),
        (2, 16, 9, 9),
        None,
        (32, 16, 3, 3),
        0,
    ),
    "groups": (lambda x, w: F.conv1d(x, w, padding=1, groups=2), (2, 32, 20), None, (64, 16, 3), 0),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_of_dequantised_tensors_runs_in_integers(name):
    product, left, left_axis, right, right_axis = PRODUCTS[name]
    x, weights = codes(*left, kind=U8), codes(*right)
    of_x, of_weights = dequantised(x, U8, left_axis), dequantised(weights, S8, right_axis)
    program = export(lambda x: product(of_x(x), of_weights(weights)), x)
    expected = product(of_x(x).double(), of_weights(weights).double())
    assert distance(run(hlow.compile(program), x), expected) < 2e-7
    products = ExportDecisions(program).products
    assert ("u8", "s8", "s32") in products and {sums for *_, sums in products} == {"s32"}


@pytest.mark.parametrize("depth, axis", [(64, 1), (40_000, 0)])
def test_scales_along_the_sum_and_sums_that_could_overflow_stay_floats(depth, axis):
    x, weights = torch.full((2, depth), 255, dtype=torch.uint8), torch.full((3, depth), 127, dtype=torch.int8)
    scale = scales(weights.shape[axis])
    zero = torch.full_like(scale, -128, dtype=torch.int64)

    def function(x):
        right = Q.dequantize_per_channel(weights, scale, zero, axis, *S8)
        return F.linear(Q.dequantize_per_tensor(x, 0.5, 0, *U8), right)

    assert distance(compiled(function)(x), function(x)) < 1e-4


@pytest.mark.parametrize(
    "function, complaint",
    [
        (lambda x: Q.quantize_per_tensor(x, 0.0, 0, *S8), "positive and finite, not 0.0"),
        (lambda x: Q.quantize_per_tensor(x, 0.1, 300, *U8), "between 0 and 255, not 300"),
        (lambda x: Q.quantize_per_tensor(x, 0.1, 0, -200, 127, torch.int8), "do not fit torch.int8"),
        (
            lambda x: Q.quantize_per_channel(x, x[0, :3], x[0, :3].long(), 1, *S8),
            "each channel makes 32, not 3",
        ),
        (lambda x: Q.quantize_per_channel(x, -x[0], x[0].long(), 1, *S8), "positive and finite"),
        (lambda x: Q.dequantize_per_channel(x.char(), x[0] / 0, None, 1, *S8), "positive and finite"),
        (
            lambda x: Q.dequantize_per_channel(x.char(), x[0], x[0].long() * 128, 1, *S8),
            "between -128 and 127",
        ),
        (lambda x: aten._weight_int4pack_mm_for_cpu(x, x[:, :16].byte(), 32, x), r"must be f32\[1, 16, 2\]"),
    ],
)
def test_malformed_scales_and_zero_points(function, complaint):
    x = torch.ones(16, 32)
    with pytest.raises(hlow.HlowError, match=complaint):
        run(exported(function, x), x)


def as_floats(x):
    return x.to(torch.float8_e4m3fn)


def blocks(x, scale):
    return torchao.quant_primitives.dequantize_affine(x.char(), (1, 32), scale, None, torch.int8)


# For x of 16 x 32 and 16 scales: the op, then a scale that it takes, and one that it refuses.
WITH_SCALES = {
    "int8": (lambda x, s: aten._weight_int8pack_mm(x, x.char(), s), -2.0, np.nan),
    "int4": (
        lambda x, s: aten._weight_int4pack_mm_for_cpu(
            x, x[:, :16].byte(), 32, s.view(1, 16, 1).repeat(1, 1, 2)
        ),
        0.0,
        np.inf,
    ),
    "scaled_mm": (
        lambda x, s: torch._scaled_mm(as_floats(x), as_floats(x).t(), s[:, None], s[None], out_dtype=x.dtype),
        0.0,
        -1.0,
    ),
    "floats": (
        lambda x, s: torch.ops.torchao.dequantize_affine_float8_non_decomposed(as_floats(x), s[:, None]),
        0.0,
        np.inf,
    ),
    "blocks": (blocks, 2.0, np.nan),
}


@pytest.mark.parametrize("name", WITH_SCALES)
def test_the_scales_of_each_format(name):
    function, *values = WITH_SCALES[name]
    x = torch.ones(16, 32)
    good, bad = (torch.tensor([1.0] * 15 + [value]) for value in values)
    executable = exported(function, x, good)
    torch.testing.assert_close(run(executable, x, good), function(x, good))
    with pytest.raises(hlow.HlowError, match="scale.* must"):
        run(executable, x, bad)
    with pytest.raises(hlow.HlowError, match="scale.* must"):
        run(exported(lambda x: function(x, bad), x), x)


def test_a_computed_scale_carries_the_nan_of_its_data():
    x = torch.ones(16, 32)
    x[3, 5] = np.nan
    check(lambda x: blocks(torch.ones_like(x), x.amax(1)), x)


@pytest.mark.parametrize("columns, dtype", [(128, torch.bfloat16), (112, torch.float32), (16, torch.float16)])
def test_packed_weights(columns, dtype):
    def function(x, nibbles, of_groups, bytes_, of_rows):
        packed = aten._convert_weight_to_int4pack_for_cpu(nibbles, 1)
        products = aten._weight_int4pack_mm_for_cpu(x, packed, 32, of_groups)
        return packed, products, aten._weight_int8pack_mm(x, bytes_, of_rows)

    x, nibbles = torch.randn(3, 64).to(dtype), torch.randint(0, 16, (columns, 64), dtype=torch.int32)
    check(
        function, x, nibbles, scales(2, columns, 2).to(dtype), codes(columns, 64), scales(columns).to(dtype)
    )


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.into, self.out_of = nn.Linear(256, 768), nn.Linear(256, 256, bias=False)
        self.norm = nn.LayerNorm(256)

    def forward(self, x):
        heads = self.into(self.norm(x)).unflatten(2, (3, 4, 64)).permute(2, 0, 3, 1, 4)
        return self.out_of(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


def configuration(name):
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

    plain = {"set_inductor_config": False}
    return {
        "int8 weights": lambda: torchao.Int8WeightOnlyConfig(**plain),
        "int8 dynamic": lambda: torchao.Int8DynamicActivationInt8WeightConfig(**plain),
        "int8 by intx": lambda: torchao.Int8DynamicActivationIntxWeightConfig(torch.int8, torchao.PerAxis(0)),
        "int4": lambda: PrototypeInt4WeightOnlyConfig(group_size=32, **plain),
    }[name]()


def check_model(model, x, is_integer):
    """A last bit can change a code, so the results are close as a whole."""
    program = torch.export.export(model, (x,))
    for result in compiled(model)(x), run(hlow.compile(program), x):
        assert distance(result, model(x)) < 3e-3
    decisions = ExportDecisions(program)
    assert {re.match(r"\w+", shape)[0] for shape in decisions.weights} in ({"s8"}, {"u8"})
    assert not is_integer or decisions.units.count("vpdpbusd") >= 2
    return decisions


@pytest.mark.parametrize("name", ["int8 weights", "int8 dynamic", "int8 by intx", "int4"])
@torch.no_grad()
def test_torchao_models(name):
    model = Transformer().eval()
    torchao.quantize_(model, configuration(name))
    decisions = check_model(model, torch.randn(2, 24, 256), name in ("int8 dynamic", "int8 by intx"))
    assert not decisions.integer_reductions


def cnn():
    first = nn.Conv2d(16, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*first, nn.Conv2d(64, 64, 3, 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(576, 64))


@pytest.mark.parametrize(
    "build, dims, is_x86, is_dynamic",
    [
        (cnn, (2, 16, 12, 12), True, False),
        (Transformer, (2, 24, 256), True, True),
        (cnn, (2, 16, 12, 12), False, False),
    ],
)
@torch.no_grad()
def test_pt2e_models(build, dims, is_x86, is_dynamic):
    from torchao.quantization.pt2e import quantize_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86
    from torchao.testing.pt2e import _xnnpack_quantizer as symmetric

    if is_x86:
        settings = x86.get_default_x86_inductor_quantization_config(is_dynamic=is_dynamic)
        quantiser = x86.X86InductorQuantizer().set_global(settings)
    else:
        quantiser = symmetric.XNNPACKQuantizer().set_global(symmetric.get_symmetric_quantization_config())
    x = torch.randn(dims)
    observed = quantize_pt2e.prepare_pt2e(torch.export.export(build().eval(), (x,)).module(), quantiser)
    observed(x)
    decisions = check_model(quantize_pt2e.convert_pt2e(observed), x, True)
    # Symmetric weights need no sums of the input, and their own are constants.
    assert not decisions.integer_reductions
    assert build is not cnn or decisions.units == ["vpdpbusd"] * 3


@torch.no_grad()
def test_a_quantised_model_with_sizes_that_vary():
    model = nn.Sequential(nn.Linear(64, 64))
    torchao.quantize_(model, configuration("int8 by intx"))
    length = {1: torch.export.Dim("length", max=64)}
    executable = hlow.compile(torch.export.export(model, (torch.randn(2, 5, 64),), dynamic_shapes=[length]))
    for x in torch.randn(2, 1, 64), torch.randn(2, 7, 64):
        np.testing.assert_allclose(executable(x.numpy()), model(x), atol=1e-5)
