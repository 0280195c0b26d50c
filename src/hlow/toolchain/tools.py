"""Runs the programs that make device code."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hlow.errors import HlowError
from hlow.target.gpu import Gpu


def _run(title: str, command: Sequence[str], **options: Any) -> subprocess.CompletedProcess[bytes]:
    try:
        done = subprocess.run(command, capture_output=True, check=False, **options)
    except OSError as error:
        raise HlowError(f"cannot run {command[0]}: {error.strerror}") from None
    if done.returncode:
        lines = done.stderr.decode(errors="replace").strip().splitlines()
        cause = " ".join(line.strip() for line in lines[:3])[:600] or f"status {done.returncode}"
        raise HlowError(f"{title}: {cause}")
    return done


def llvm(task: str, gpu: Gpu, **arguments: Any) -> bytes:
    """What the function of that name in `llvm_worker` gives."""
    features = ",".join(f"+{name}" for name in sorted(gpu.features))
    request = {"task": task, "triple": gpu.triple, "chip": gpu.chip, "features": features, **arguments}
    return _run(
        f"cannot make code for {gpu.kind}:{gpu.chip}",
        [sys.executable, "-P", str(Path(__file__).with_name("llvm_worker.py"))],
        input=json.dumps(request).encode(),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
    ).stdout


def convert(command: Sequence[str], data: bytes) -> tuple[bytes, str]:
    """Runs `command INPUT -o OUTPUT`. Gives the output, and what the tool said."""
    with tempfile.TemporaryDirectory(prefix="hlow-") as folder:
        source, target = Path(folder, "input"), Path(folder, "output")
        source.write_bytes(data)
        done = _run(f"{Path(command[0]).name} failed", [*command, str(source), "-o", str(target)])
        return target.read_bytes(), done.stderr.decode(errors="replace")
