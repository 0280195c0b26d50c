"""Finds back ends by entry point."""

from __future__ import annotations

import functools
import inspect
import pkgutil
from pathlib import Path
from typing import Any

from hlow.backends.interface import Availability, Backend
from hlow.errors import HlowError
from hlow.target.names import Target

GROUP = "hlow.backends"

# A copy of one entry point: listing them all takes longer than loading a cached program.
_DEFAULT = {"cpu": "hlow.backends.cpu.backend:CpuBackend"}


@functools.cache
def entry_points() -> dict[str, str]:
    """Kind -> where its class is, as `module:name`. No package can take the name of a built-in kind."""
    from importlib import metadata

    found = {entry.name: entry.value for entry in metadata.entry_points(group=GROUP)}
    return (
        found | _of_checkout() | {kind: place for kind, place in found.items() if place.startswith("hlow.")}
    )


def _of_checkout() -> dict[str, str]:
    """A source tree works without being installed."""
    import tomllib

    project = Path(__file__).parents[3] / "pyproject.toml"
    if Path(__file__).parents[2].name != "src" or not project.is_file():
        return {}
    fields = tomllib.loads(project.read_text("utf-8")).get("project", {})
    return fields.get("entry-points", {}).get(GROUP, {})  # It may be a project that holds a copy of hlow.


def backend_class(kind: str) -> type[Backend]:
    place = _DEFAULT.get(kind) or entry_points().get(kind)
    if place is None:
        kinds = ", ".join(sorted(entry_points()))
        raise HlowError(f"unknown target {kind!r}; the kinds are {kinds}. See `hlow targets`")
    try:
        found = pkgutil.resolve_name(place)
    except Exception as error:
        raise HlowError(f"cannot load the back end {kind} ({place}): {error!r}") from error
    if not (isinstance(found, type) and issubclass(found, Backend)):
        raise HlowError(f"the back end {kind} ({place}) is not a subclass of hlow.backends.Backend")
    if inspect.isabstract(found):
        raise HlowError(f"the back end {kind} ({place}) lacks {', '.join(sorted(found.__abstractmethods__))}")
    return found


def find(name: str, /, **settings: Any) -> Backend:
    """The back end for a target's name, with its own options."""
    target = Target.parse(name)
    found = backend_class(target.kind)
    if settings:
        try:
            inspect.signature(found).bind(target, **settings)
        except TypeError as error:
            raise HlowError(f"wrong options for the target {target}: {error}") from None
    return found(target, **settings)


def survey() -> list[Availability]:
    """Every installed back end's targets. One that is broken costs only its own rows."""
    rows: list[Availability] = []
    for kind in sorted(entry_points(), key=lambda kind: (kind not in _DEFAULT, kind)):
        try:
            rows += backend_class(kind).survey(kind)
        except Exception as error:
            rows.append(
                Availability(kind, False, str(error) if isinstance(error, HlowError) else repr(error))
            )
    return rows
