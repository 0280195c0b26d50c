import copy
import runpy
import warnings

import pytest
import torch
import torch.nn.functional as F
from support import ROOT
from support.torch_checks import check, compiled, doubled, random
from torch import nn

import hlow
from hlow.passes.pipeline import run_passes
from hlow.target import cpu


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(23, 16)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True, norm_first=True)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(6), persistent=False)

    def forward(self, tokens):
        return F.linear(self.layer(self.embedding(tokens), self.mask), self.embedding.weight)


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 5, 2, 2, bias=False), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
        )
        self.block = nn.Sequential(
            nn.Conv2d(8, 4, 1), nn.ReLU(), nn.Conv2d(4, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)
        )
        self.head = nn.Sequential(nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))

    def forward(self, images):
        x = self.stem(images)
        return self.head(x + self.block(x))


def tokens():
    return torch.randint(23, (2, 6))


def test_a_decoder_and_its_gradients():
    model = Decoder().double()
    check(model, tokens(), parameters=list(model.parameters()))


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fused_encoder_layer_of_inference(norm_first):
    activation = "gelu" if norm_first else "relu"
    layer = nn.TransformerEncoderLayer(
        8, 2, 16, 0, activation, batch_first=True, norm_first=norm_first
    ).eval()
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.5)
    padding, causal = torch.arange(5) >= torch.tensor([[5], [3]]), torch.ones(5, 5).triu(1).bool()
    with torch.no_grad():
        check(lambda x: (layer(x), layer(x, causal), layer(x, None, padding)), random(2, 5, 8))


def test_a_compiled_optimiser():
    start, gradients = random(2, 5), random(3, 2, 5)
    weights = [[nn.Parameter(row.clone()) for row in start] for _ in range(2)]
    steps = [torch.optim.AdamW(each, 0.1, foreach=True).step for each in weights]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "hlow leaves")
        for parameters, step in zip(weights, (steps[0], torch.compile(steps[1], backend="hlow"))):
            for rows in gradients:
                for parameter, row in zip(parameters, rows):
                    parameter.grad = row.clone()
                step()
    torch.testing.assert_close(*weights)


def test_training_with_a_short_last_batch():
    models = [ResNet().double()]
    models.append(copy.deepcopy(models[0]))
    batches = [(random(n, 3, 14, 14).double(), torch.randint(5, (n,))) for n in (4, 4, 3)]
    for model, forward in zip(models, (models[0], compiled(models[1]))):
        optimiser = torch.optim.SGD(model.parameters(), 0.1, 0.9)
        for images, labels in batches:
            optimiser.zero_grad()
            F.cross_entropy(forward(images), labels).backward()
            optimiser.step()
    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict())


@pytest.mark.parametrize("target", ["reference", "opencl"])
def test_training_on_another_target(target, monkeypatch):
    monkeypatch.setenv("HLOW_TARGET", target)
    models = [nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 3))]
    models.append(copy.deepcopy(models[0]))
    x, y = random(10, 6), random(10, 3)
    for model, forward in zip(models, (models[0], compiled(models[1]))):
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(5):
            optimiser.zero_grad()
            F.mse_loss(forward(x), y).backward()
            optimiser.step()
    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict())


def test_an_exported_decoder_takes_only_its_inputs():
    model, x = Decoder().eval(), tokens()
    executable, expected = hlow.compile(torch.export.export(model, (tokens(),))), model(x)
    nn.init.zeros_(model.embedding.weight)
    torch.testing.assert_close(torch.from_numpy(executable(x)), expected, rtol=1e-5, atol=1e-5)


def test_an_exported_resnet_stays_channels_last():
    model, images = ResNet().eval(), random(2, 3, 14, 14)
    module = hlow.parse(torch.export.export(model, (images,)))
    torch.testing.assert_close(torch.from_numpy(hlow.compile(module)(images)), model(images))
    nodes = [node for each in run_passes(module, cpu.host()).computations for node in each.nodes]
    assert [node.dims for node in nodes if node.op.name == "transpose"] == [(2, 14, 14, 3)]


def test_an_exported_model_is_saved_with_its_weights(tmp_path):
    model, x = nn.Sequential(nn.Linear(4, 3), nn.Tanh()), random(2, 4)
    executable, expected = hlow.compile(torch.export.export(model, (x,))), model(x)
    nn.init.zeros_(model[0].weight)
    executable.save(tmp_path / "model.hlow")
    for target in "cpu", "reference":
        torch.testing.assert_close(torch.from_numpy(hlow.load(tmp_path / "model.hlow", target)(x)), expected)


class Lacking(nn.Module):
    def forward(self, x):
        return doubled(x)


def test_an_exported_program_may_not_hold_an_op_that_hlow_lacks():
    with pytest.raises(hlow.HlowError, match=r"tests::doubled at .*test_models.py:\d+: hlow lacks this op"):
        hlow.compile(torch.export.export(Lacking(), (random(4, 3),)))


def test_the_example_learns():
    example = runpy.run_path(str(ROOT / "examples/torch_spirals.py"))
    trained, shipped = example["main"]()
    assert trained == shipped > 0.95
