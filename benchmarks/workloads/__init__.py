"""Sets of JAX programs. The second has odd sizes, other layouts and other algorithms than the first.
`libraries` and `tutorials` run the code of third-party libraries.

A set maps a name to `(group, build)`, and `build(rng)` gives `(function, arguments)`.
Weights are always arguments, so no compiler can prepare them ahead of time.
"""

from workloads import dense, fusion, irregular, language_models, libraries, loops, tutorials, vision_models  # noqa: F401
from workloads.common import SETS

__all__ = ["SETS"]
