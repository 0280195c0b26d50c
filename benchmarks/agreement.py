"""Whether two compilers' results agree."""

import jax
import numpy as np

ALLOWED_ERROR = {16: 3e-2, 32: 1e-3, 64: 1e-9}  # by the bits of a real element; relative, in the 2-norm


def require_agreement(ours, theirs, allowed_error=ALLOWED_ERROR):
    for n, pair in enumerate(zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True)):
        actual, expected = map(np.asarray, pair)
        if actual.shape != expected.shape or actual.dtype != expected.dtype:
            raise ValueError(f"result {n} has the wrong shape or type")
        if expected.dtype.kind in "biu":
            if wrong := np.count_nonzero(actual != expected):
                raise ValueError(f"result {n} has {wrong} wrong elements")
            continue
        allowed = allowed_error[8 * expected.real.dtype.itemsize]
        actual, expected = actual.astype(complex), expected.astype(complex)
        error = np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30)
        if not error <= allowed:
            raise ValueError(f"result {n} is off by {error:.1e}")
