"""The SmolLM2 example, on a tiny model of its kind with random weights."""

import os
import re
import runpy
import subprocess
import sys

import pytest
import torch
from support import ROOT
from support.shipping_tools import tool

import hlow

transformers = pytest.importorskip("transformers")

EXAMPLE = ROOT / "examples/smollm2"
BITS = {"f32": 32, "bf16": 16, "int8": 8.5, "int4": 4.5}  # for each weight, with its share of a scale


@pytest.fixture
def example(monkeypatch):
    """The names of its scripts, which import each other."""
    monkeypatch.syspath_prepend(EXAMPLE)
    yield (
        runpy.run_path(str(EXAMPLE / "chat.py")) | vars(sys.modules["formats"]) | vars(sys.modules["export"])
    )
    del sys.modules["formats"], sys.modules["export"]


@pytest.mark.parametrize("form, error", [("f32", 0), ("bf16", 2**-8), ("int8", 2**-7), ("int4", 2**-3)])
def test_a_format_keeps_each_weight_within_a_step_and_compiles(example, form, error):
    torch.manual_seed(0)
    table, ids = torch.randn(300, 96), torch.tensor([[0, 299, 5]])
    table[0, :32] = 0
    layers = torch.nn.Sequential(torch.nn.Embedding(300, 96), torch.nn.Linear(96, 300, bias=False))
    layers[0].weight = layers[1].weight = torch.nn.Parameter(table)
    stored = example["store_as"](layers, form)[0].rows(...)
    assert (8 * sum(x.nbytes for x in layers[0].buffers())) / table.numel() == BITS[form]
    steps = 1.01 * error * table.reshape(-1, 32).abs().amax(1, keepdim=True)
    assert ((stored - table).reshape(-1, 32).abs() <= steps).all()
    found = hlow.compile(torch.export.export(layers, (ids,)))(ids.numpy())
    torch.testing.assert_close(torch.tensor(found), stored[ids] @ stored.T, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("form", ["f32", "int4"])
def test_python_and_c_generate_what_transformers_does(example, form):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=8192,
        hidden_size=192,
        intermediate_size=384,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        initializer_range=0.2,
        eos_token_id=None,
    )
    model = transformers.LlamaForCausalLM(config).eval()
    weight_bytes = model.num_parameters() * BITS[form] / 8
    example["store_as"](model, form)
    prompts = [torch.randint(8192, (1, length)) for length in (1, 5, 64, 65, 100)]
    expected = [model.generate(x, max_new_tokens=12, do_sample=False)[0, -12:].tolist() for x in prompts]
    assert len(set(expected[-1])) > 6

    example["export"](model, context=128)
    for path in "smollm2.o", "smollm2.hlow":  # Each weight is there once, in its format.
        assert 0 < os.path.getsize(path) - weight_bytes < 400_000
    sources = EXAMPLE / "generate.c", "smollm2.o"
    tool("cc", "-Wall", "-Werror", "-I.", *sources, "-lm", "-lpthread", "-o", "generate")
    for prompt, tokens in zip(prompts, expected):
        assert example["from_c"](prompt[0].tolist(), 12, -1) == tokens
    answer, rate = example["from_python"](hlow.load("smollm2.hlow"), prompts[3][0].tolist(), 12, -1)
    assert answer == expected[3] and rate > 0

    short = subprocess.run(["./generate", "3", "-1", "1"], input="7", capture_output=True, text=True)
    assert re.fullmatch(r"\[C: [\d.]+ tokens a second\]\n", short.stderr)
    too_long = subprocess.run(["./generate", "1", "-1", "1"], input=b"7 " * 129, capture_output=True)
    assert too_long.returncode == 1 and b"the cache is full" in too_long.stderr
