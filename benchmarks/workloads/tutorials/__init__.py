"""More programs from third-party JAX libraries: other subjects and other code than in `libraries`.

A library is imported by the builder that needs it. benchmarks/requirements.txt has the versions.
"""

from workloads.tutorials import learning, optimisation, planning, sampling, science  # noqa: F401
