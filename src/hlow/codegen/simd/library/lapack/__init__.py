"""The custom calls behind `jnp.linalg` and `jax.scipy.linalg`, as kernels that call LAPACK by address."""

from hlow.codegen.simd.library.lapack.kernel import lapack_kernel
from hlow.codegen.simd.library.lapack.routines import TARGETS

__all__ = ["TARGETS", "lapack_kernel"]
