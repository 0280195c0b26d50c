"""Programs from third-party JAX libraries, used as their own tutorials use them.

A library is imported by the builder that needs it. benchmarks/requirements.txt has the versions.
"""

from workloads.libraries import games, inference, networks, physics, solvers  # noqa: F401
