"""Schedules as text. It walks their fields, so a new decision shows with no more work."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any


def print_schedule(schedule: Any) -> str:
    return "\n".join([_title(schedule), *_fields(schedule)])


def strategies(record: Any) -> list[str]:
    """The titles of the records in fields named `strategy`, or else of its launches, or else its own."""

    def inside(value: Any) -> Iterator[str]:
        for field in dataclasses.fields(value):
            member = getattr(value, field.name)
            for each in member if type(member) is tuple else [member]:
                if field.compare and _is_record(each):
                    yield from [_title(each)] if field.name == "strategy" else inside(each)

    return list(inside(record)) or [*map(_title, getattr(record, "launches", ()) or [record])]


def _title(record: Any) -> str:
    """RegisterTiles -> register tiles"""
    return re.sub(r"(?<=.)([A-Z])", r" \1", type(record).__name__).lower()


def _is_record(value: Any) -> bool:
    """A dataclass that has no words of its own."""
    return dataclasses.is_dataclass(value) and type(value).__str__ is object.__str__


def _inline(value: Any) -> str:
    if isinstance(value, Mapping):
        return "; ".join(f"{_inline(key)} -> {_inline(each)}" for key, each in value.items())
    if type(value) in (tuple, list):
        return ", ".join(f"({_inline(x)})" if type(x) in (tuple, list) else _inline(x) for x in value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.3g}"
    return value.name.lower().replace("_", " ") if isinstance(value, Enum) else str(value)


def _fields(record: Any) -> Iterator[str]:
    """Without those that are empty, or at their defaults."""
    for field in dataclasses.fields(record):
        value, label = getattr(record, field.name), field.name.replace("_", " ")
        if not field.compare or value is None or value == field.default:
            continue
        if type(value) is tuple and value and _is_record(value[0]):
            sections = [(f"{label}[{number}]", each) for number, each in enumerate(value)]
        else:
            sections = [(label, value)]
        for heading, each in sections:
            if _is_record(each):
                title, lines = _title(each), [f"  {line}" for line in _fields(each)]
                if label.removesuffix("s") not in title:
                    yield from [f"  {heading}: {title}", *lines]
                elif lines:
                    yield from [f"  {heading}:", *lines]
            elif text := _inline(each):
                yield f"  {heading}: {text}"
