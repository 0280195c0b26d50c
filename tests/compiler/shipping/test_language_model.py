"""The SmolLM2 example, on a tiny model of its kind with random weights."""

import os
import runpy
import subprocess

import pytest
import torch
from support import ROOT
from support.shipping_tools import tool

transformers = pytest.importorskip("transformers")

EXAMPLE = ROOT / "examples/smollm2"


def test_the_c_program_generates_what_transformers_does():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=1024,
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
    prompts = [torch.randint(1024, (1, length)) for length in (1, 5, 16, 17, 40)]
    expected = [model.generate(x, max_new_tokens=12, do_sample=False)[0, -12:].tolist() for x in prompts]
    assert len(set(expected[-1])) > 6

    runpy.run_path(str(EXAMPLE / "export.py"))["export"](model, "smollm2.o", context=64, tokens_per_call=16)
    assert os.path.getsize("smollm2.o") < 4 * model.num_parameters() + 400_000  # Each weight is there once.
    tool(
        "cc", "-Wall", "-Werror", "-I.", EXAMPLE / "generate.c", "smollm2.o", "-lm", "-lpthread", "-o", "main"
    )
    for prompt, tokens in zip(prompts, expected):
        printed = tool("./main", "12", "-1", "2", input=" ".join(map(str, prompt[0].tolist())).encode())
        assert list(map(int, printed.split())) == tokens
    too_long = subprocess.run(["./main", "1", "-1", "1"], input=b"7 " * 65, capture_output=True)
    assert too_long.returncode == 1 and b"the cache is full" in too_long.stderr
