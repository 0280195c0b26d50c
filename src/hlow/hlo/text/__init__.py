"""HLO as text that XLA reads."""
