#!/usr/bin/env bash
# Exports SmolLM2 to a C library, with its weights as f32, bf16, int8 or int4, and answers questions with it.
# Needs torch, transformers and cc. It downloads the model, and writes its weights three times: 1.6 GB as f32.
# Usage: run.sh FOLDER FORMAT QUESTION...
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
format=${2:?name a folder to work in, and then a format}
mkdir -p "$1"
cd "$1"
shift 2

python "$here/export.py" "$format"
cc -O2 -I. "$here/generate.c" smollm2.o -lm -lpthread -o generate
python "$here/chat.py" "$format" "${@:-What is the capital of France?}"
