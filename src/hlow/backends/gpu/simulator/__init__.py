"""Runs the LLVM IR of NVIDIA and AMD kernels on the host, and can check it for races and stray accesses."""
