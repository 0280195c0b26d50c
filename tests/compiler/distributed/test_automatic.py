"""`hlow.compile(comm=...)` on programs whose shardings a partitioner has to follow."""

import re
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import mpi_jobs

from hlow.compiler.distributed import for_ranks
from hlow.hlo import ops
from hlow.readers.source import load

MESH = AbstractMesh((2,), ("d",))
ROWS = jax.ShapeDtypeStruct((6, 4), np.float32, sharding=NamedSharding(MESH, P("d")))


def lowered(function):
    return jax.jit(function).trace(ROWS).lower(lowering_platforms=("cpu",))


def gram(x):
    return x.T @ x


def job(others_problem=""):
    return SimpleNamespace(size=2, allgather=lambda problem: [problem, others_problem])


def factor_of(module):
    (dot,) = module.nodes_of([ops.DOT])
    return dot.operands[1].dims


def test_a_rank_takes_whole_arrays_and_computes_on_its_shard():
    module = for_ranks(load(lowered(gram)), job())
    assert [(x.name, x.dims) for x in module.entry.parameters] == [("x", (6, 4))]
    assert factor_of(module) == (3, 4)


def test_an_exported_function_is_partitioned():
    exported = jax.export.export(jax.jit(gram), platforms=["cpu"])(ROWS)
    assert factor_of(for_ranks(load(exported), job())) == (3, 4)


def test_no_rank_partitions_unless_all_can():
    with pytest.warns(UserWarning, match="not partitioned outside its shard_maps: no room"):
        assert factor_of(for_ranks(load(lowered(gram)), job("no room"))) == (6, 4)


@pytest.mark.parametrize("has_annotations", [False, True])
def test_a_shard_map_needs_no_jax(monkeypatch, recwarn, has_annotations):
    mapped = jax.shard_map(lambda x: jax.lax.psum(gram(x), "d"), mesh=MESH, in_specs=P("d"), out_specs=P())
    text = lowered(mapped).as_text()
    source = load(text if has_annotations else re.sub(r" \{sdy.sharding = [^>]*>\}", "", text))
    monkeypatch.setitem(sys.modules, "jax", None)
    assert factor_of(for_ranks(source, job())) == (3, 4)
    assert ["JAX, which is not installed" in str(each.message) for each in recwarn] == [
        True
    ] * has_annotations


def test_the_command_partitions_a_file(tmp_path):
    x = np.arange(24, dtype=np.float32).reshape(6, 4)
    np.save(tmp_path / "x.npy", x)
    (tmp_path / "m.mlir").write_text(lowered(lambda x: (gram(x), x + 1)).as_text())
    command = "-m", "hlow", "run", tmp_path / "m.mlir", tmp_path / "x.npy", "-o", tmp_path / "y{rank}.npz"
    assert "warning" not in mpi_jobs.check(mpi_jobs.launch(2, *command)).stderr.lower()
    for rank in range(2):
        results = np.load(tmp_path / f"y{rank}.npz")
        assert (results["out0"] == gram(x)).all() and (results["out1"] == x + 1).all()
