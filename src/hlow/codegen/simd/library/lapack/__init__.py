"""The custom calls behind `jnp.linalg` and `jax.scipy.linalg`, as kernels that call LAPACK by address."""

from __future__ import annotations

from hlow.codegen.kernels import CpuKernel, Task
from hlow.codegen.simd.library.lapack import item, small_lu, triangular
from hlow.schedule.base import Schedule
from hlow.schedule.simd.library.lapack import Cholesky, LapackCall, SmallLu, TriangularSolve


def emit(kernel: CpuKernel, schedule: Schedule) -> None:
    match schedule:
        case TriangularSolve():
            triangular.emit_solve(Task(kernel, "triangular_solve"), schedule)
        case Cholesky():
            triangular.emit_cholesky(kernel, schedule)
        case SmallLu():
            small_lu.emit(Task(kernel, "lu"), schedule)
        case LapackCall():
            item.emit(kernel, schedule)
        case _:
            raise AssertionError(f"no emitter for {schedule}")
