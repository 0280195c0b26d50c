"""torch's settings of precision, autocast, and where a model of narrow floats rounds."""

import pytest
import torch
import torch.nn.functional as F
from support.torch_checks import ExportDecisions, compiled, export, run
from torch import nn

import hlow
from hlow.hlo import dtypes, ops

IN_F32, IN_BF16 = ("f32", "f32", "f32"), ("bf16", "bf16", "f32")


@pytest.fixture(autouse=True)
def default_precision():
    yield
    torch.set_float32_matmul_precision("highest")
    torch.backends.mkldnn.matmul.fp32_precision = torch.backends.mkldnn.conv.fp32_precision = "none"


def rounded(x):
    return x.bfloat16().double()


def close(actual, expected):
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=1e-4)


def test_a_compiled_function_follows_the_setting_at_each_call():
    x, y, product = torch.randn(32, 64), torch.randn(64, 48), compiled(lambda x, y: x @ y)
    for setting in "highest", "medium", "high":
        torch.set_float32_matmul_precision(setting)
        close(product(x, y), rounded(x) @ rounded(y) if setting == "medium" else x.double() @ y.double())
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"  # torch has no guard for this one.
    close(product(x, y), rounded(x) @ rounded(y))


def test_an_export_follows_the_settings_when_it_is_compiled():
    def function(x, kernel, heads):
        return F.conv2d(x, kernel), F.scaled_dot_product_attention(heads, heads, heads), x[0, 0] @ x[0, 1]

    inputs = torch.randn(1, 16, 8, 8), torch.randn(32, 16, 3, 3), torch.randn(1, 2, 32, 32)
    program = export(function, *inputs)
    assert ExportDecisions(program).products == [IN_F32] * 4
    torch.set_float32_matmul_precision("medium")
    assert sorted(ExportDecisions(program).products) == [IN_BF16] * 2 + [IN_F32] * 2
    torch.backends.mkldnn.conv.fp32_precision = "bf16"
    assert sorted(ExportDecisions(program).products) == [IN_BF16] * 3 + [IN_F32]  # The last is too small.
    close(run(hlow.compile(program), *inputs)[0], F.conv2d(*map(rounded, inputs[:2])))


@torch.no_grad()
def test_autocast_takes_the_bf16_unit_and_casts_constant_weights_once():
    model = nn.Sequential(nn.Conv2d(32, 64, 3), nn.ReLU(), nn.Flatten(), nn.Linear(256, 128))
    x, ours = torch.randn(64, 32, 4, 4), compiled(model)
    torch.testing.assert_close(ours(x), model(x))
    with torch.autocast("cpu"):
        program = torch.export.export(model, (x,))
        for result in ours(x), run(hlow.compile(program), x):
            torch.testing.assert_close(result, model(x), rtol=0.01, atol=0.01)
        decisions = ExportDecisions(program)
    assert decisions.units == ["vdpbf16ps"] * 2
    assert [shape[:4] for shape in decisions.weights] == ["bf16"] * 2


@pytest.mark.parametrize(
    "function, count",
    [
        (lambda x: F.linear(x, x[0, 0], x[0, 0, 0]), 1),
        (lambda x: F.layer_norm(x, [32], x[0, 0, 0], x[0, 0, 1]), 1),
        (lambda x: F.batch_norm(x, x[0, :, 0, 0], x[0, :, 0, 1], x[0, :, 0, 2], x[0, :, 0, 3]), 1),
        (lambda x: F.gelu(x).softmax(3), 2),
        (lambda x: F.scaled_dot_product_attention(x, x, x), 2),  # the weights too
        (lambda x: x.relu().clamp(max=6).maximum(x), 0),
    ],
)
def test_an_op_rounds_to_bf16_once(function, count):
    module = hlow.parse(export(function, torch.zeros(1, 2, 32, 32, dtype=torch.bfloat16)))
    narrow = [node for node in module.nodes if not node.is_tuple and node.dtype is dtypes.BF16]
    assert sum(node.op is ops.CONVERT and node.rank > 0 for node in narrow) == count
    assert not any(node.op in (ops.ADD, ops.MULTIPLY, ops.DOT) for node in narrow)


def test_the_option_relaxed_reaches_the_compiler(monkeypatch):
    given = []

    def compile(text, **options):
        given.append(options["relaxed"])
        return hlow.compile(text, **options)

    monkeypatch.setattr("hlow.frameworks.torch.segment.compile", compile)
    x = torch.randn(64, 64)
    torch.testing.assert_close(compiled(torch.mm, options={"relaxed": True})(x, x), x @ x, rtol=0, atol=0.2)
    assert given == [True]
