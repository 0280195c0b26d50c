"""Jobs of four ranks on this machine, against XLA on four devices and against NumPy."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.mpi_jobs import launch

import hlow

HERE = Path(__file__).parent
REPLICATED = """HloModule m, replica_count=4
ENTRY main {
  x = f32[2] parameter(0)
  copied = f32[2] collective-broadcast(x), replica_groups={{2,0,3}}
  ROOT both = (f32[2], u32[]) tuple(copied, u32[] replica-id())
}"""


def test_programs_on_four_ranks(tmp_path):
    subprocess.run([sys.executable, HERE / "programs.py", tmp_path], check=True)
    x = np.arange(8, dtype=np.float32).reshape(4, 2)
    (tmp_path / "replicas.program").write_text(REPLICATED)
    answers = {"out0": x[[2] * 4] * np.float32([[1], [0], [1], [1]]), "out1": np.arange(4, dtype=np.uint32)}
    np.savez(tmp_path / "replicas", inputs=1, steps=1, in0=x, **answers)
    job = launch(4, HERE / "ranks.py", tmp_path)
    assert job.returncode == 0, job.stderr
    for program in tmp_path.glob("*.program"):
        want = np.load(program.with_suffix(".npz"))
        for rank in range(4):
            got = np.load(program.with_suffix(f".{rank}.npz"))
            assert len(got) == sum(key.startswith("out") for key in want)
            for n, array in enumerate(got.values()):
                close = {
                    "rtol": 1e-4,
                    "atol": 1e-5,
                    "err_msg": f"{program.stem} {n}, rank {rank}",
                    "strict": True,
                }
                np.testing.assert_allclose(array, want[f"out{n}"][rank], **close)


def test_the_command_takes_and_writes_a_file_for_each_rank(tmp_path):
    (tmp_path / "m.hlo").write_text(REPLICATED)
    for rank in range(4):
        np.save(tmp_path / f"x{rank}.npy", np.float32([rank, 7]))
    command = [
        "-m",
        "hlow",
        "run",
        tmp_path / "m.hlo",
        tmp_path / "x{rank}.npy",
        "-o",
        tmp_path / "y{rank}.npz",
    ]
    assert launch(4, *command).returncode == 0
    assert [np.load(tmp_path / f"y{rank}.npz")["out0"].tolist() for rank in range(4)] == [
        [2, 7],
        [0, 0],
        [2, 7],
        [2, 7],
    ]

    assert launch(4, *command[:-1], tmp_path / "y.npz").returncode == 0
    names = ["y.npz", "y.rank1.npz", "y.rank2.npz", "y.rank3.npz"]
    assert [np.load(tmp_path / name)["out1"] for name in names] == [0, 1, 2, 3]
    assert "it is an input" in launch(4, *command[:-1], tmp_path / "x3.npy").stderr

    (tmp_path / "x2.npy").unlink()
    job = launch(4, *command)
    assert job.returncode and "x2.npy" in job.stderr and "Traceback" not in job.stderr
    assert "4 devices, but the job has 2 ranks" in launch(2, *command).stderr


def test_an_error_on_one_rank_ends_the_job():
    script = f"""
import hlow, numpy
from mpi4py.MPI import COMM_WORLD as comm
hlow.compile({REPLICATED!r}, comm=comm)(numpy.ones(2 + (comm.rank == 2), "f"))
"""
    job = launch(4, "-c", script)
    assert job.returncode and "parameter 0 (x) is f32[2]" in job.stderr


def test_without_ranks_the_error_says_how_to_get_them():
    with pytest.raises(hlow.HlowError, match="mpiexec -n 4"):
        hlow.compile(REPLICATED)(np.ones(2, np.float32))


def test_annotations_alone_run_unsharded():
    text = "HloModule m, num_partitions=2\nENTRY e {\n x = f32[4] parameter(0), sharding={devices=[2]0,1}\n}"
    with pytest.warns(UserWarning, match="unsharded"):
        assert hlow.compile(text)(np.ones(4, np.float32)).sum() == 4
