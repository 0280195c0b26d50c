"""The back end for NVIDIA GPUs."""
