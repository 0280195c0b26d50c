"""The tutorial set alone, for a harness that loads `PROGRAMS` from a file."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

from workloads import SETS

PROGRAMS = SETS["tutorials"]
