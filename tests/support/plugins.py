"""Registers a back end as an installed package would."""

import os
import tomllib

from hlow.backends import registry


def install(monkeypatch, kind, backend):
    monkeypatch.setitem(globals(), kind, backend)
    monkeypatch.setitem(registry.entry_points(), kind, f"{__name__}:{kind}")


def environment_with(package, site):
    """For a process that finds the package by its own entry points, as after `pip install -e`."""
    project = tomllib.loads((package / "pyproject.toml").read_text())["project"]
    (info := site / f"{project['name'].replace('-', '_')}-0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: 0\n")
    lines = [f"{name} = {place}" for name, place in project["entry-points"][registry.GROUP].items()]
    (info / "entry_points.txt").write_text("\n".join([f"[{registry.GROUP}]", *lines]))
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(site), str(package)])}
