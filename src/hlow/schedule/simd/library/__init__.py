"""Schedules for whole-array algorithms, which take no part in fusion."""
