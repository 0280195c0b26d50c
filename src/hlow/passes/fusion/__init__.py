"""Chooses the values that are stored, and those that share a kernel."""
