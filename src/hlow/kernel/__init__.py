"""Kernel IR, scalar operations and the renderers."""
