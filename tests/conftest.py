import os
import sys
import tempfile
import tomllib
from importlib import metadata
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["HLOW_CACHE_DIR"] = ""


def pytest_configure(config):
    """JAX and torch find hlow by its entry points, which a checkout that is not installed has to be lent."""
    if any(metadata.distributions(name="hlow")):
        return
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
    folder = tempfile.TemporaryDirectory(prefix="hlow-")
    config.add_cleanup(folder.cleanup)
    record = Path(folder.name, f"hlow-{project['version']}.dist-info")
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: hlow\nVersion: {project['version']}\n")
    with (record / "entry_points.txt").open("w") as file:
        for group, entries in project["entry-points"].items():
            print(
                f"[{group}]", *(f"{name} = {place}" for name, place in entries.items()), sep="\n", file=file
            )
    sys.path.append(folder.name)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), folder.name]))


def pytest_collection_modifyitems(items):
    """A failed torch.compile leaves its hook on Python's calls, under which `hlow.jit` donates less."""
    items.sort(key=lambda item: item.path.parent.name == "torch")
