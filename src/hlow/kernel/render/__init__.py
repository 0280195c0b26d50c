"""Kernel IR as LLVM IR, C and OpenCL C."""
