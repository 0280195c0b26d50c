"""Stand-ins for libcuda.so.1 and libamdhip64.so that run kernels on the simulator.

    environment = stub_drivers.build(folder)
    with stub_drivers.registering(folder):
        ...  # compile for cuda or rocm

A process with that environment, in Python or in C, can then load and run what was compiled. It may also set
STUB_CHIP, STUB_MEMORY_BYTES or STUB_DEVICES=0.
"""

import os
import struct
import subprocess
import zlib
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from hlow.backends.gpu.cuda import toolkit
from hlow.backends.gpu.llvm_backend import LlvmGpuBackend
from hlow.backends.gpu.simulator.program import runtime_object, to_object
from hlow.backends.gpu.simulator.retarget import retarget

_HERE = Path(__file__).parent
LIBRARIES = {"cuda": "libcuda.so.1", "rocm": "libamdhip64.so"}


def _link(library, *arguments):
    subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-z,noexecstack", "-o", library, *arguments], check=True)


def build(folder):
    """Returns the environment in which the stubs are found first."""
    include = toolkit.find("include/cuda.h").parent
    for source, name in (("cuda.c", LIBRARIES["cuda"]), ("hip.c", LIBRARIES["rocm"])):
        sources = _HERE / source, _HERE / "gpu.c"
        _link(folder / name, f"-Wl,-soname,{name}", "-Wl,-Bsymbolic", f"-I{include}", *sources, "-ldl")
    paths = [str(folder), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    return os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(paths), "STUB_MODULES": str(folder)}


def register(folder, image, ir, warp):
    """Lets the stubs load this PTX, cubin or code object, which was made from this LLVM IR."""
    known = image[: struct.unpack_from("<Q", image, 0x28)[0]] if image.startswith(b"\x7fELF") else image
    stem = Path(folder, f"{len(known)}-{zlib.adler32(known)}")
    kernels, runtime = stem.with_suffix(".o"), stem.with_suffix(".runtime.o")
    kernels.write_bytes(to_object(retarget(ir, warp, checked=False).text))
    runtime.write_bytes(runtime_object())
    _link(stem.with_suffix(".so"), kernels, runtime, "-Wl,-Bsymbolic", "-lm")


@contextmanager
def registering(folder):
    """Registers whatever is compiled meanwhile."""
    serialise = LlvmGpuBackend.serialise

    def serialise_and_register(backend, module):
        image = serialise(backend, module)
        register(folder, image, module.text, module.gpu.warp)
        return image

    with mock.patch.object(LlvmGpuBackend, "serialise", serialise_and_register):
        yield
