"""Schedules for cores with vector registers."""
