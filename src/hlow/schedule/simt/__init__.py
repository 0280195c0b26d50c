"""Schedules for grids of threads: GPUs and OpenCL devices. `decide.decide` is the way in."""
