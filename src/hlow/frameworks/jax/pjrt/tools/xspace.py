"""Writes an XSpace, the form in which JAX's profiler takes events, and which XProf and Perfetto show."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from hlow.readers.proto.messages import Messages
from hlow.readers.proto.values import valid_text

Stats = Mapping[str, int | str | bytes]

_PICOSECONDS = 1000  # in a nanosecond
# From xplane.proto. A line's events are bytes, since joining two messages' bytes merges them.
_MESSAGES = Messages(
    {
        "Space": "planes=1:*Plane",
        "Plane": "name=2:string lines=3:*Line event_metadata=4:*Entry stat_metadata=5:*Entry",
        "Entry": "key=1 value=2:Metadata",
        "Metadata": "id=1 name=2:string stats=5:*Stat",
        "Line": "id=1 name=2:string timestamp_ns=3 events=4:*bytes",
        "Event": "metadata_id=1 offset_ps=2 duration_ps=3 stats=4:*Stat",
        "Stat": "metadata_id=1 int64_value=4 str_value=5:string bytes_value=6:bytes",
    },
    writes_zeros=True,
)


class Plane:
    def __init__(self, name: str) -> None:
        self.message = _MESSAGES["Plane"](name=name)
        self._event = _MESSAGES["Event"]
        self._event_numbers: dict[str, int] = {}
        self._stat_numbers: dict[str, int] = {}

    def _numbered(self, name: str, numbers: dict[str, int], table: Any) -> int:
        if name not in numbers:
            number = numbers[name] = len(numbers) + 1
            table.add(key=number, value={"id": number, "name": valid_text(name)})
        return numbers[name]

    def _stats(self, stats: Stats) -> Iterable[dict[str, Any]]:
        for name, value in stats.items():
            field = {int: "int64_value", str: "str_value", bytes: "bytes_value"}[type(value)]
            number = self._numbered(name, self._stat_numbers, self.message.stat_metadata)
            yield {"metadata_id": number, field: valid_text(value) if isinstance(value, str) else value}

    def describe(self, number: int, name: str, stats: Stats) -> None:
        """For a plane that has no events."""
        value = {"id": number, "name": name, "stats": list(self._stats(stats))}
        self.message.event_metadata.add(key=number, value=value)

    def line(self, number: int, name: str, start_ns: int) -> Any:
        """Its list of events, whose times count from `start_ns` after the epoch."""
        return self.message.lines.add(id=number, name=valid_text(name), timestamp_ns=start_ns).events

    # An event is the sum of one name, any stats, and one time.

    def name(self, name: str) -> bytes:
        number = self._numbered(name, self._event_numbers, self.message.event_metadata)
        return self._event(metadata_id=number).SerializeToString()

    def stats(self, stats: Stats) -> bytes:
        return self._event(stats=list(self._stats(stats))).SerializeToString()

    def time(self, start_ns: int, end_ns: int) -> bytes:
        offset, duration = start_ns * _PICOSECONDS, (end_ns - start_ns) * _PICOSECONDS
        return self._event(offset_ps=offset, duration_ps=duration).SerializeToString()


def serialised(planes: Iterable[Plane]) -> bytes:
    return _MESSAGES["Space"](planes=[plane.message for plane in planes]).SerializeToString()
