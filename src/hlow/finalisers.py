"""Finalisers that run no Python code. Python raises Ctrl-C in whatever code runs next, and drops what a
finaliser raises. In a loop such as `x = step(x)`, the next code would often be the old result's finaliser.
"""

from operator import attrgetter


class Finalised:
    """Calls its `on_drop` when nothing refers to it. Make that a built-in, or a `partial` of one."""

    on_drop: object = tuple  # does nothing
    __del__ = property(attrgetter("on_drop"))
