"""The prediction of speed-ups: its arithmetic on made-up times, and the command on real programs."""

import json
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
model = SimpleNamespace(**runpy.run_path(BENCHMARKS / "speed_up.py"))
FREE = model.Assumptions(hertz=1, step_seconds=0, cache_bytes=0, bandwidth=1)

PROGRAMS = """
import jax.numpy as jnp, numpy as np
PROGRAMS = {"tanh": ("maps", lambda rng: (jnp.tanh, (np.ones(1 << 20, np.float32),)))}
"""


def launch(seconds, width, runs=1, nbytes=0, starting=0):
    return SimpleNamespace(
        name="k",
        runs=runs,
        width=width,
        nbytes=nbytes,
        starting_cycles=starting,
        task_seconds=np.array(seconds, float),
    )


@pytest.mark.parametrize(
    "launches, assumed, seconds, reason",
    [
        ([launch([1] * 8, 4), launch([3], 1, runs=2)], FREE, 8, "one task"),
        ([launch([2, 2], 2)], FREE, 2, "fewer tasks than cores"),
        ([launch([1] * 5, 4)], FREE, 2, "uneven tasks"),
        ([launch([1] * 8, 2)], FREE, 4, "too little work"),
        ([launch([1] * 8, 4, nbytes=20)], FREE, 5, "memory bandwidth"),
        ([launch([1] * 4, 4, runs=3, starting=2)], FREE, 9, "starting and joining"),
    ],
)
def test_the_time_on_four_cores_and_its_reason(launches, assumed, seconds, reason):
    prediction = model.predict(SimpleNamespace(launches=launches, footprint=100), 4, assumed)
    assert prediction.seconds == seconds and reason in model.reasons(prediction, 0)[0]


def cores(*arguments):
    command = [sys.executable, BENCHMARKS / "cores.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_the_command_predicts_and_measures(tmp_path):
    (tmp_path / "set.py").write_text(PROGRAMS)
    done = cores(
        "--programs", tmp_path / "set.py", "--cores", "2", "--cores", "64", "--json", tmp_path / "out"
    )
    assert done.returncode == 0, done.stdout + done.stderr
    row = json.loads((tmp_path / "out").read_text())["tanh"]
    assert set(row["predicted"]) == {"2", "64"} and all(x["speed_up"] > 0 for x in row["predicted"].values())
    assert all(set(each) == {"xla", "hlow"} for each in row.get("measured", {}).values())
