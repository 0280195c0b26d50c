"""Exports SmolLM2, with its KV cache, to this folder: smollm2.o and smollm2.h for C, smollm2.hlow for Python.

Usage: export.py FORMAT
"""

import os
import sys

import torch
from formats import FORMATS, store_as
from transformers import AutoModelForCausalLM
from transformers.integrations.executorch import convert_and_export_with_cache

import hlow

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS_PER_CALL = 64


def published(form):
    if form not in FORMATS:
        sys.exit(f"the format must be one of {', '.join(FORMATS)}")
    return store_as(AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval(), form)


def export(model, context=2048):
    """`context` is the length of the cache: the most tokens in a prompt and its answer together."""
    model.generation_config.update(
        use_cache=True,
        cache_implementation="static",
        cache_config={"batch_size": 1, "max_cache_len": context},
    )
    tokens = torch.export.Dim("tokens", min=1, max=TOKENS_PER_CALL)
    program = convert_and_export_with_cache(
        model,
        example_input_ids=torch.zeros((1, 3), dtype=torch.long),
        example_cache_position=torch.arange(3),
        dynamic_shapes={"input_ids": {1: tokens}, "cache_position": {0: tokens}},
    )
    executable = hlow.compile(program)
    for path in "smollm2.o", "smollm2.hlow":
        executable.save(path)
        print(f"{path}: {os.path.getsize(path) / 1e6:.1f} MB")


if __name__ == "__main__":
    export(published(" ".join(sys.argv[1:])))
