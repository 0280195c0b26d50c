"""What each rank of the tests' MPI jobs runs: `ranks.py FOLDER`, on the programs and arrays stored there."""

import sys
from pathlib import Path

import numpy as np
from mpi4py import MPI

import hlow

comm = MPI.COMM_WORLD
for program in sorted(Path(sys.argv[1]).glob("*.program")):
    data = np.load(program.with_suffix(".npz"))
    arguments = [data[f"in{n}"][comm.rank] for n in range(int(data["inputs"]))]
    executable = hlow.compile(program, comm=comm)
    for _ in range(int(data["steps"])):
        results = executable(*arguments)
        results = results if isinstance(results, tuple) else (results,)
        arguments[: len(results)] = results if data["steps"] > 1 else arguments[: len(results)]
    np.savez(program.with_suffix(f".{comm.rank}.npz"), *results)
