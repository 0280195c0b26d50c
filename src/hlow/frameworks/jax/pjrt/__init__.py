"""The PJRT plug-in behind `JAX_PLATFORMS=hlow`.

Every JAX process imports this file and calls `initialize`, so it loads nothing more until hlow is asked for.
"""

from __future__ import annotations

from typing import Any

from hlow.frameworks.jax import internals


def initialize() -> None:
    internals.offer_platform(_make_client)
    internals.join_caches()
    internals.watch_ffi()


def _make_client() -> Any:
    if not internals.platform_is_requested():
        raise RuntimeError("hlow is used only on request: set JAX_PLATFORMS=hlow")
    internals.checked_jax()
    from hlow.frameworks.jax.pjrt import api, callbacks, patches

    return patches.start_platform(api.with_new_client(), callbacks.renumbered)
