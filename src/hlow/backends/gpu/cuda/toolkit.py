"""Finds ptxas and libdevice, in NVIDIA's wheels or in a CUDA toolkit. Most programs need neither."""

from __future__ import annotations

import importlib.util
import os
import shutil
from pathlib import Path

from hlow.errors import HlowError
from hlow.toolchain import tools


def find(relative: str) -> Path:
    wheels = importlib.util.find_spec("nvidia")
    folders = wheels and wheels.submodule_search_locations or ()
    roots = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    roots += [os.path.join(folder, name) for folder in folders for name in ("cu13", "cuda_nvcc")]
    if ptxas := shutil.which("ptxas"):
        roots.append(str(Path(ptxas).resolve().parent.parent))
    roots.append("/usr/local/cuda")
    for root in filter(None, roots):
        if Path(root, relative).is_file():
            return Path(root, relative)
    raise HlowError(f"cannot find {Path(relative).name}: install hlow's extra `cuda-tools`, or set CUDA_HOME")


def assemble(ptx: str, chip: str) -> tuple[bytes, str]:
    """A cubin, and ptxas's account of each kernel's registers and spills."""
    arguments = ["--verbose", f"--gpu-name={chip}", "input"]
    return tools.convert(str(find("bin/ptxas")), arguments, {"input": ptx.encode()})
