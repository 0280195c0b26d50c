"""The passes that only devices with grids of threads need."""
