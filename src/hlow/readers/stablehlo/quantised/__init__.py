"""Quantised tensors, which become ordinary integer and float HLO as they are read."""
