"""What the tests share: oracles, random programs, described machines and stand-ins for drivers."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
