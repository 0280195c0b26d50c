"""When a call may overwrite a donated argument. Any other is copied first, and the copy is overwritten.

1. It is the caller's to give, and can be written.
2. It overlaps no other argument, which the program may still read.
3. Nothing else that is alive can see its memory.

`overwritable` applies the rule, and each way in tells it about its own kind of array. Whoever passes `donate`
to `hlow.compile` answers for the third part. The PJRT plug-in runs no Python here: its `_donate` reads the
first part from a buffer's flag, and the other two from its count of uses.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

Extent = tuple[int, int, int]  # an argument's first address, its bytes, and its number


def overwritable(
    arguments: Sequence[Any],
    donated: Iterable[int],
    is_given: Callable[[Any], bool],
    extents: Iterable[Extent],
    unviewed: Callable[[list[int]], set[int]] = set,
) -> set[int]:
    """The numbers of the donated arguments that need no copy.

    `is_given` tests the first part, and `unviewed` keeps the numbers that pass the third. `extents` covers
    the arguments in the same memory as the donated ones, and is read only if some argument is given.
    """
    if not (given := [number for number in donated if is_given(arguments[number])]):
        return set()
    shared = {number for group in overlapping(extents) for number in group}
    return unviewed([number for number in given if number not in shared])


def overlapping(extents: Iterable[Extent]) -> Iterable[list[int]]:
    """Each group of arguments that run into each other. An empty one overlaps nothing."""
    groups: dict[int, list[int]] = {}  # by their first member
    first = end = 0
    for start, nbytes, number in sorted(extents):
        if start >= end:
            first, end = number, start + nbytes
        elif nbytes:
            groups.setdefault(first, [first]).append(number)
            end = max(end, start + nbytes)
    return groups.values()
