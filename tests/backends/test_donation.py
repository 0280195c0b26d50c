"""The rule of donation itself. `frameworks/test_donation.py` takes each of its callers through it."""

import random

from hlow.backends.donation import overlapping, overwritable


def test_overlaps_are_those_that_brute_force_finds():
    rng = random.Random(0)
    for _ in range(2000):
        extents = [(rng.randrange(20), rng.randrange(6), n) for n in range(rng.randrange(7))]
        held = [set(range(start, start + nbytes)) for start, nbytes, _ in extents]
        shared = [n for n, x in enumerate(held) if any(x & y for m, y in enumerate(held) if m != n)]
        assert sorted(n for group in overlapping(extents) for n in group) == shared


def test_an_argument_must_pass_every_part():
    arguments = ["free", "not given", "overlapping", "viewed", "not donated"]
    extents = [(0, 8, 0), (8, 8, 1), (16, 8, 2), (40, 8, 3), (23, 8, 4)]
    found = overwritable(arguments, range(4), lambda x: x != "not given", extents, lambda ns: set(ns) - {3})
    assert found == {0}
