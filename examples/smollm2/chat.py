"""Answers questions from Python and from C, and checks that transformers gives the same tokens.

Usage: chat.py FORMAT QUESTION...
"""

import os
import subprocess
import sys
import time

import numpy as np
import torch
from export import NAME, TOKENS_PER_CALL, published
from transformers import AutoTokenizer

import hlow

MOST_TOKENS = 60


def from_python(step, prompt, most, last):
    """The answer's tokens, and how many a second it wrote after the first. generate.c does the same."""

    def feed(tokens, start):
        logits = step(np.array([tokens]), np.arange(start, start + len(tokens)))
        return int(logits[0, -1].argmax())

    step.state.reset()
    for start in range(0, len(prompt), TOKENS_PER_CALL):
        answer = [feed(prompt[start : start + TOKENS_PER_CALL], start)]
    began = time.perf_counter()
    while len(answer) < most and answer[-1] != last:
        answer.append(feed(answer[-1:], len(prompt) + len(answer) - 1))
    return answer, (len(answer) - 1) / (time.perf_counter() - began)


def from_c(prompt, most, last):
    command = ["./generate", *map(str, (most, last, os.cpu_count()))]
    printed = subprocess.check_output(command, input=" ".join(map(str, prompt)), text=True)
    return list(map(int, printed.split()))


def main(form, *questions):
    model, tokenizer, step = published(form), AutoTokenizer.from_pretrained(NAME), hlow.load("smollm2.hlow")
    from_python(step, [0], 1, None)  # The first call with a single token compiles kernels for that.
    for question in questions:
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        answer, rate = from_python(step, prompt, MOST_TOKENS, tokenizer.eos_token_id)
        print(tokenizer.decode(answer, skip_special_tokens=True))
        print(f"[Python: {rate:.1f} tokens a second]", flush=True)
        in_c = from_c(prompt, MOST_TOKENS, tokenizer.eos_token_id)
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=MOST_TOKENS, do_sample=False)
        if not answer == in_c == expected[0, len(prompt) :].tolist():
            sys.exit("Python, C and transformers do not all give the same tokens")
        print(f"[transformers gives the same {len(answer)} tokens after this prompt of {len(prompt)}]")


if __name__ == "__main__":
    main(*sys.argv[1:])
