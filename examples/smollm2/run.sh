#!/usr/bin/env bash
# Exports SmolLM2 to a C library, and has a C program answer questions with it.
# Needs torch, transformers and cc. It downloads the model, and writes 1.1 GB.
# Usage: run.sh FOLDER QUESTION...
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
mkdir -p "${1:?name a folder to work in}"
cd "$1"
shift

python "$here/export.py"
cc -O2 -I. "$here/generate.c" smollm2.o -lm -lpthread -o generate
python "$here/chat.py" "${@:-What is the capital of France?}"
