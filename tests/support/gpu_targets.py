"""Where tests of grid kernels run. HLOW_TEST_GPU names a target to take the place of all the stand-ins."""

import os

HARDWARE = os.environ.get("HLOW_TEST_GPU")
CUDA, ROCM = (HARDWARE or f"{chip}+sim+check" for chip in ("cuda:sm_90", "rocm:gfx942"))
OPENCL = HARDWARE or "opencl"
UNCHECKED = HARDWARE or "cuda:sm_90+sim"  # for sizes at which checking would be slow
IS_NVIDIA = CUDA.startswith("cuda") and "+sim" not in CUDA  # a real one
