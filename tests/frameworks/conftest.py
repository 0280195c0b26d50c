import importlib.util
from unittest import mock

import pytest

# CI runs these by name, in an environment of their own.
collect_ignore_glob = [] if importlib.util.find_spec("tensorflow") else ["test_tensorflow*.py"]


@pytest.fixture(scope="session")
def plugin_device():
    """Starts the plug-in with four devices, beside XLA, which stays the default for all other tests."""
    import jax
    from jax._src import xla_bridge

    jax.devices()
    jax.config.update("jax_platforms", "cpu,hlow")
    try:
        with mock.patch("hlow.frameworks.jax.internals.cpu_device_count", return_value=4):
            xla_bridge._backends["hlow"] = xla_bridge._init_backend("hlow")
    finally:
        jax.config.update("jax_platforms", "cpu")
    return jax.devices("hlow")[0]
