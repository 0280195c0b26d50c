import os

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["HLOW_CACHE_DIR"] = ""


def pytest_collection_modifyitems(items):
    """A failed torch.compile leaves its hook on Python's calls, under which `hlow.jit` donates less."""
    items.sort(key=lambda item: item.path.parent.name == "torch")
