"""Grid schedules for the instructions that are not fused."""
