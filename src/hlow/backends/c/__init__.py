"""What all C libraries share: names, headers and data."""
