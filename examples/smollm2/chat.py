"""Asks ./generate a question, prints its answer, and checks that transformers gives the same tokens."""

import os
import subprocess
import sys

import torch
from export import NAME
from transformers import AutoModelForCausalLM, AutoTokenizer

MOST_TOKENS = 60

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
for question in sys.argv[1:]:
    messages = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    command = ["./generate", *map(str, (MOST_TOKENS, tokenizer.eos_token_id, os.cpu_count()))]
    printed = subprocess.check_output(command, input=" ".join(map(str, prompt)), text=True)
    answer = list(map(int, printed.split()))
    print(tokenizer.decode(answer, skip_special_tokens=True))
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=MOST_TOKENS, do_sample=False)
    if answer != expected[0, len(prompt) :].tolist():
        sys.exit("transformers gives other tokens")
    print(f"[transformers gives the same {len(answer)} tokens after this prompt of {len(prompt)}]")
