"""Sharded programs under the plug-in. Several devices need a process of their own."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("checks.py")


def output(*command, **variables):
    environment = os.environ | {"JAX_PLATFORMS": "hlow", **variables}
    done = subprocess.run(
        [sys.executable, *command], env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def failures():
    return json.loads(output("-W", "error::UserWarning", SCRIPT))


@pytest.mark.parametrize("name", runpy.run_path(str(SCRIPT))["CHECKS"])
def test_on_four_devices(failures, name):
    assert failures[name] is None, failures[name]


CACHED = """
import sys, jax, numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
jax.config.update("jax_num_cpu_devices", 2)
assert jax.jit(lambda x: x + 1)(1) == 2 and "hlow.compiler.partitioning.xla" not in sys.modules

rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("d",)), jax.P("d"))
x = jax.device_put(np.arange(4.0), rows)
from hlow.compiler.partitioning import xla
from hlow.readers import proto
calls = []
def spy(module, name):
    original = getattr(module, name)
    setattr(module, name, lambda *arguments: calls.append(name) or original(*arguments))
spy(xla, "partition"), spy(proto, "read_proto")
y = jax.jit(lambda x: x * x.sum())(x)
print(y, y.sharding == rows, *calls)

scale = custom_partitioning(lambda x: x)
factor = int(sys.argv[1])
scale.def_partition(lambda mesh, *_: (mesh, lambda x: x * factor, rows, (rows,)), sharding_rule="i -> i")
print(jax.jit(scale)(x))
"""


def test_a_second_process_neither_partitions_nor_parses(tmp_path):
    """Unless the partitioner would call the user's functions, which may have changed."""
    first = output("-c", CACHED, "2", HLOW_CACHE_DIR=str(tmp_path))
    assert first.splitlines() == ["[ 0.  6. 12. 18.] True partition read_proto", "[0. 2. 4. 6.]"]
    second = output("-c", "\n\n" + CACHED, "3", HLOW_CACHE_DIR=str(tmp_path))
    assert second.splitlines() == ["[ 0.  6. 12. 18.] True", "[0. 3. 6. 9.]"]
