"""Programs as C source, and what all C libraries share: names, headers and data."""
