"""Random scans of scalars give the very bits of the loop that NumPy runs, however they are rearranged."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.cpu_targets import MACHINES, compile_for
from support.pass_checks import assert_identical, nodes_of

import hlow
from hlow.hlo import ops
from hlow.passes.pipeline import run_passes

TRIPS = [17, 300, 8191, 8192, 8193, 8207, 8224, 8225, 9001]
TABLE = 11


class Writer:
    """Each method gives a function of `xp`, which is NumPy or JAX's, and of the values that a trip has."""

    def __init__(self, rng, dtype, variables):
        self.rng, self.dtype, self.variables = rng, dtype, variables

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def constant(self):
        value = self.dtype(self.pick(0.5, 0.9, -0.75, 0.999, 0.125, 0, -0.0))
        return lambda xp, v: value

    def input(self, depth=0):
        """It needs no state, save now and then an earlier filter's."""
        dtype, n = self.dtype, self.rng.integers(self.variables)
        if depth > 1 or self.rng.random() < 0.6:
            return self.pick(
                *[lambda xp, v: v["x"]] * 3,
                lambda xp, v: v["gain"],
                lambda xp, v: (v["count"] % 5).astype(dtype),
                lambda xp, v: v["table"][xp.clip(v["pick"], -TABLE, TABLE - 1)],
                lambda xp, v: v["table"][v["count"] % TABLE],
                self.pick(self.constant(), lambda xp, v: v["state"][n]),
            )
        a, b = self.input(depth + 1), self.input(depth + 1)
        return self.pick(
            lambda xp, v: a(xp, v) * b(xp, v),
            lambda xp, v: a(xp, v) - b(xp, v),
            lambda xp, v: xp.where(v["pick"] > 3, a(xp, v), b(xp, v)),
        )

    def update(self, n):
        x, y, gain = self.input(), self.input(), self.pick(self.constant(), self.constant(), self.input(2))
        other, eight = self.rng.integers(self.variables), self.dtype(8)
        return self.pick(
            *[lambda xp, v: gain(xp, v) * v["state"][n] + x(xp, v)] * 3,
            lambda xp, v: x(xp, v) - v["state"][n] * gain(xp, v),
            lambda xp, v: v["state"][n] + (x(xp, v) - v["state"][n]) / eight,
            lambda xp, v: xp.where(v["pick"] > 9, y(xp, v), v["state"][n] + x(xp, v)),
            lambda xp, v: xp.where(v["pick"] < 0, v["state"][n], -v["state"][n] * gain(xp, v) + x(xp, v)),
            lambda xp, v: v["state"][n] + x(xp, v),
            lambda xp, v: v["state"][other],
            lambda xp, v: v["new"][-1] if n else x(xp, v),
            lambda xp, v: v["state"][n] / eight + (v["new"][-1] if n else x(xp, v)),
        )

    def output(self):
        n, x = self.rng.integers(self.variables), self.input()
        return self.pick(
            x,
            lambda xp, v: v["count"],
            lambda xp, v: v["state"][n],
            lambda xp, v: v["new"][n],
            lambda xp, v: v["new"][n] - x(xp, v),
            lambda xp, v: v["table"][:3] * x(xp, v),
        )


def random_scan(seed):
    """The function, its arguments and its results."""
    rng = np.random.default_rng(seed)
    dtype, variables = (np.float32, np.float32, np.float64)[seed % 3], int(rng.integers(1, 4))
    writer = Writer(rng, dtype, variables)
    updates = [writer.update(n) for n in range(variables)]
    outputs = [writer.output() for _ in range(rng.integers(4))]
    trips, reverse, stride = writer.pick(*TRIPS), writer.pick(False, True), np.int32(writer.pick(1, -1, 2))

    def step(xp, gain, table, carry, row):
        (count, state), (x, pick) = carry, row
        values = {"gain": gain, "table": table, "x": x, "pick": pick}
        values |= {"count": count, "state": state, "new": []}
        for update in updates:
            values["new"].append(update(xp, values))
        return (count + stride, values["new"]), [output(xp, values) for output in outputs]

    def function(gain, table, start, rows):
        return lax.scan(lambda *both: step(jnp, gain, table, *both), start, rows, reverse=reverse)

    xs = rng.standard_normal(trips).astype(dtype)
    xs[rng.integers(trips, size=2)] = writer.pick(0, -0.0, 1e30, 1, np.nan, np.inf)
    picks = rng.integers(-TABLE - 2, TABLE + 2, trips, np.int32)
    gain, table = dtype(rng.uniform(-1, 1)), rng.uniform(-1, 1, TABLE).astype(dtype)
    carry = start = np.int32(writer.pick(0, -7, 2**31 - 100)), list(table[:variables])
    stacked = [None] * trips
    with np.errstate(all="ignore"):
        for n in range(trips)[:: -1 if reverse else 1]:
            carry, stacked[n] = step(np, gain, table, carry, (xs[n], picks[n]))
    want = [*jax.tree.leaves(carry), *zip(*stacked)]
    return function, (gain, table, start, (xs, picks)), [np.asarray(x) for x in want]


def check_seed(seed):
    """Whether a recurrence ran in stretches."""
    function, arguments, want = random_scan(seed)
    with jax.enable_x64(True):
        module = hlow.parse(jax.jit(function, keep_unused=True).lower(*arguments).as_text())
    machine = MACHINES[seed % len(MACHINES)]
    got = compile_for(machine, module)(*map(np.asarray, jax.tree.leaves(arguments)))
    assert_identical(tuple(got), tuple(want))
    return len(nodes_of(run_passes(module, machine, verify=True), ops.WHILE)) > 1


@pytest.mark.parametrize("first", range(0, 36, 12))
def test_every_bit_is_kept(first):
    assert sum(map(check_seed, range(first, first + 12))) >= 2
