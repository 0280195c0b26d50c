"""Passes that arrange data as the kernels will read it."""
