"""Schedules for grids of threads: GPUs and OpenCL devices."""
