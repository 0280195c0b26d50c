"""The back end for AMD GPUs."""
