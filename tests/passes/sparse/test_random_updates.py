"""Random mixes of sparse adds, selects, branches and loops keep every bit, the sign of zero included."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.decisions import AVX2
from support.pass_checks import assert_identical

import hlow
from hlow.hlo.verifier import verify
from hlow.passes.pipeline import PASSES, run_passes
from hlow.reference import evaluate

BATCH, ROWS, COLUMNS = 2, 700, 4
DIMS = (BATCH, ROWS, COLUMNS)
# Collisions of these lose the small ones unless the order of the sums is kept.
VALUES = np.float32([0.0, -0.0, -0.0, -0.0, 1, -1, 0.25, 3, 1e8, -1e8])


class Writer:
    """Each method gives an array of `DIMS`. `trip` varies the data from one trip of a loop to the next."""

    def __init__(self, seed, values, indices, flags):
        self.rng, self.values, self.indices, self.flags = np.random.default_rng(seed), values, indices, flags

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def data(self, source, trip, *dims):
        size = int(np.prod(dims))
        return lax.dynamic_slice(source, (trip + int(self.rng.integers(16)),), (size,)).reshape(dims)

    def updated(self, x, trip, adds):
        values, indices = (lambda *dims, s=s: self.data(s, trip, *dims) for s in (self.values, self.indices))
        kind = self.pick("window", "window", "rows", "batched", "element")
        if kind == "window":
            part = values(self.pick(1, len(x)), self.pick(1, 2), self.pick(2, COLUMNS))
            return lax.dynamic_update_slice(x, part, tuple(indices(3)), allow_negative_indices=False)
        if kind == "batched":
            return jax.vmap(lambda x, i, v: x.at[i].add(v) if adds else x.at[i].set(v))(
                x, indices(len(x)), values(len(x), COLUMNS)
            )
        if kind == "rows":
            return x.at[:, indices(3)].add(values(len(x), 3, COLUMNS), wrap_negative_indices=False)
        place = x.at[tuple(indices(3))]
        return place.add(values()) if adds else place.set(values())

    def condition(self, trip):
        return self.data(self.flags, trip, *self.pick((), (BATCH, 1, 1), (COLUMNS,)))

    def sparse(self, trip, depth):
        zeros = jnp.zeros(DIMS)
        kinds = ["add", "negate", "select", "branch", "loop", "pad", "padded", "flat"] * (depth < 2)
        match self.pick("update", "update", "update", *kinds):
            case "add":
                return self.sparse(trip, depth + 1) + self.sparse(trip, depth + 1)
            case "negate":
                return -self.sparse(trip, depth + 1)
            case "select":
                other = self.pick(lambda: zeros, lambda: -zeros, lambda: self.sparse(trip, depth + 1))()
                return jnp.where(self.condition(trip), self.sparse(trip, depth + 1), other)
            case "branch":
                branches = [lambda: zeros, *(lambda: self.sparse(trip, depth + 1) for _ in range(2))]
                return lax.switch(self.data(self.indices, trip), branches)
            case "loop":
                return lax.fori_loop(0, 3, lambda i, x: x + self.sparse(trip + i, depth + 1), zeros)
            case "pad":
                row = self.pick(0, 1, 2)
                return jnp.pad(
                    self.data(self.values, trip, BATCH, 2, COLUMNS), [(0, 0), (row, ROWS - 2 - row), (0, 0)]
                )
            case "padded":
                edges = [self.pick((0, 0), (0, 0), (0, 1), (1, 0)), self.pick((1, 2), (0, 3)), (0, 0)]
                inner = jnp.zeros([size - sum(edge) for size, edge in zip(DIMS, edges)])
                return jnp.pad(self.updated(inner, trip, adds=True), edges)
            case "flat":
                start = (self.data(self.indices, trip),)
                return lax.dynamic_update_slice(
                    zeros.ravel(), self.data(self.values, trip, 5), start
                ).reshape(DIMS)
        return self.updated(zeros, trip, adds=True)

    def changed(self, x, trip, depth):
        for _ in range(self.rng.integers(1, 3)):
            match self.pick(
                "add", "add", "add", "update", "swap", *["select", "select", "branch", "loop"] * (depth < 2)
            ):
                case "add":
                    x = (
                        x + self.sparse(trip, depth)
                        if self.pick(True, False)
                        else self.sparse(trip, depth) + x
                    )
                case "update":
                    x = self.updated(x, trip, adds=self.pick(True, False))
                case "swap":
                    i, j = self.data(self.indices, trip, 2)
                    x = (
                        x.at[:, i]
                        .set(x[::-1, j] if self.pick(True, False) else x[:, j])
                        .at[:, j]
                        .set(x[:, i])
                    )
                case "select":
                    other = self.pick(lambda x: x, lambda x: self.changed(x, trip, 2))(x)
                    x = jnp.where(
                        self.condition(trip), *(self.changed(x, trip, 2), other)[:: self.pick(1, -1)]
                    )
                case "branch":
                    x = lax.cond(
                        self.data(self.flags, trip),
                        lambda x: self.changed(x, trip, depth + 1),
                        lambda x: x,
                        x,
                    )
                case "loop":
                    trips = self.pick(2, 3, jnp.clip(self.data(self.indices, trip), 0, 3))
                    x = lax.fori_loop(0, trips, lambda i, x: self.changed(x, trip + i, depth + 1), x)
        return x


def random_arguments(rng):
    indices = rng.choice([0, 0, 0, 1, 1, 2, 3, -1, ROWS - 1, ROWS, 1 << 30], 64).astype(np.int32)
    values = rng.choice(VALUES[: rng.choice([4, 5, len(VALUES)])], 64)
    return [rng.choice(VALUES, DIMS), values, indices, rng.random(64) < 0.6]


def random_module(seed):
    def program(table, *data):
        writer = Writer(seed, *data)
        start = writer.pick(
            lambda: table, lambda: table, lambda: jnp.zeros(DIMS), lambda: writer.sparse(0, 1)
        )()
        return writer.changed(start, 0, 0)

    return hlow.parse(
        jax.jit(program, keep_unused=True).lower(*random_arguments(np.random.default_rng(0))).as_text()
    )


def check_seed(seed):
    """Whether the pass changed the program."""
    module, rng = random_module(seed), np.random.default_rng(seed)
    place = [step.name for step in PASSES].index("sparse-updates")
    before = run_passes(module, AVX2, table=PASSES[:place])
    after = PASSES[place].run(before)
    verify(after)
    compiled = hlow.compile(module)
    for _ in range(6):
        arguments = random_arguments(rng)
        want = evaluate(module.entry, arguments)
        assert_identical(evaluate(after.entry, arguments), want)
        assert_identical(compiled(*arguments), want)
    return after is not before


@pytest.mark.parametrize("first", range(0, 48, 12))
def test_every_bit_is_kept(first):
    assert sum(map(check_seed, range(first, first + 12))) >= 6
