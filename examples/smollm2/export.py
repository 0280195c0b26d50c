"""Exports SmolLM2, with its KV cache, to smollm2.o and smollm2.h in this folder."""

import torch
from transformers import AutoModelForCausalLM
from transformers.integrations.executorch import convert_and_export_with_cache

import hlow

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def export(model, path, context=2048, tokens_per_call=64):
    """`context` is the length of the cache: the most tokens in a prompt and its answer together."""
    model.generation_config.update(
        use_cache=True,
        cache_implementation="static",
        cache_config={"batch_size": 1, "max_cache_len": context},
    )
    tokens = torch.export.Dim("tokens", min=1, max=tokens_per_call)
    program = convert_and_export_with_cache(
        model,
        example_input_ids=torch.zeros((1, 3), dtype=torch.long),
        example_cache_position=torch.arange(3),
        dynamic_shapes={"input_ids": {1: tokens}, "cache_position": {0: tokens}},
    )
    hlow.compile(program).save(path)


if __name__ == "__main__":
    export(AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval(), "smollm2.o")
