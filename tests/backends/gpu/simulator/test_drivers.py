"""A driver stays loaded for good, so everything that uses the stubs runs in another process."""

import subprocess
import sys
from pathlib import Path

import pytest
from support import stub_drivers


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return stub_drivers.build(tmp_path_factory.mktemp("drivers"))


def python(environment, *arguments):
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_scenarios(environment):
    scenarios = Path(__file__).with_name("driver_scenarios.py")
    python(environment | {"STUB_MEMORY_BYTES": str(8 << 20)}, "-m", "pytest", "-q", "--tb=short", scenarios)


def test_targets_names_the_device_or_what_is_wrong(environment):
    listing = python(environment | {"COLUMNS": "300"}, "-m", "hlow", "targets")
    assert "Stub NVIDIA GPU" in listing and "Stub AMD GPU" in listing
    listing = python(environment | {"COLUMNS": "300", "STUB_DEVICES": "0"}, "-m", "hlow", "targets")
    assert "no NVIDIA GPU is visible" in listing and "no AMD GPU is visible" in listing
