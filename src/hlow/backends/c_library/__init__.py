"""What the C libraries of CPUs and GPUs share: their header, their constant data, and linking."""
