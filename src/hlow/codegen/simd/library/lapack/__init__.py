"""The custom calls behind `jnp.linalg` and `jax.scipy.linalg`, as kernels that call LAPACK by address."""
