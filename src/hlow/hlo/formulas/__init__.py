"""Functions that have no row in the op table, written in those that have."""
