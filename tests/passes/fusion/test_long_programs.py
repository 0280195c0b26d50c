"""What Python's loops unroll: kernels stay short, repeats share them, and work grows with the length."""

import cProfile
import pstats

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.decisions import AVX2, Decisions, array
from support.pass_checks import assert_identical, awkward

import hlow
from hlow.hlo import ops
from hlow.hlo.iteration import rough_cost
from hlow.nests.ir import work
from hlow.passes.fusion import unfused
from hlow.passes.fusion.fuse import fuse
from hlow.passes.pipeline import PASSES, run_passes
from hlow.plan.planner import make_plan
from hlow.reference import evaluate
from hlow.schedule.scheduler import Schedules


def decisions(function, *shapes):
    return Decisions(function, *shapes, machine=AVX2)


def kernel_sizes(found):
    """In instructions, of each distinct one."""
    bodies = [run.node.attrs["to_apply"] for run in found.plan.kernels if run.node.op is ops.FUSION]
    return [sum(rough_cost(node) for node in body.nodes if node.operands) for body in bodies]


def run_work(found):
    nests = [nest for run in found.runs if run.schedule.nests for nest in run.schedule.nests.nests]
    return sum(nest.size * work(nest.expressions) for nest in nests) + found.copied_bytes


def assert_keeps_every_bit(function, *shapes):
    """Of a program whose arithmetic is exact, on NaN, infinities and both zeros."""
    module = hlow.parse(jax.jit(function, keep_unused=True).lower(*shapes).as_text())
    compiled, rng = hlow.compile(module), np.random.default_rng(0)
    for trial in range(4):
        arguments = [awkward(parameter.shape, rng) for parameter in module.entry.parameters]
        if not trial:
            arguments = [np.full(x.shape, -0.0).astype(x.dtype) for x in arguments]
        with np.errstate(all="ignore"):
            assert_identical(compiled(*arguments), evaluate(module.entry, arguments))


def repeated(step, count):
    def function(x, *others):
        for i in range(count):
            x = step(x, i, *others)
        return x

    return function


def pulled_back(take, count):
    """The gradient of all of take(x, i), each with weights of its own."""

    def function(x, weights):
        parts, back = jax.vjp(lambda x: [take(x, i) for i in range(count)], x)
        return back([jnp.full(part.shape, weights[i]) * part for i, part in enumerate(parts)])[0]

    return function


def test_a_long_chain_is_a_few_short_kernels_in_turn():
    with unfused.listening() as edges:
        found = decisions(repeated(lambda x, i, y: jnp.tanh(x) * y + 0.5, 1200), array(4096), array(4096))
    assert len(found.runs) >= 6 and len(found.plan.kernels) <= 4 and max(kernel_sizes(found)) <= 4000
    assert {edge.reason for edge in edges} == {"the fusion has reached its largest size"}


def test_a_long_fusion_ends_where_one_value_is_live():
    def step(x, i):
        parts = [jnp.exp(jnp.sin(jnp.tanh(x * k))) for k in range(2, 9)]
        return sum(part / part.sum() for part in parts)

    found = decisions(repeated(step, 30), array(64))
    assert len(found.runs) > 3 and all(len(run.results) == 1 for run in found.runs)


def test_a_wide_expression_is_cut_between_its_branches():
    def tree(x):
        terms = [jnp.sin(x + k) for k in range(512)]
        while len(terms) > 1:
            terms = [a * b for a, b in zip(terms[::2], terms[1::2])]
        return terms[0]

    with unfused.listening() as edges:
        found = decisions(tree, array(256))
    assert max(kernel_sizes(found)) <= 4000
    assert "the reader's code would grow too long" in {edge.stored for edge in edges}
    assert len(edges) <= 16


# Each gives a function and the shapes of its arguments.
LOOPS = {
    "rows": lambda n: (pulled_back(lambda x, i: x[i], n), array(n, 128), array(n)),
    "columns": lambda n: (pulled_back(lambda x, i: x[:, i], n), array(96, n), array(n)),
    "elements": lambda n: (pulled_back(lambda x, i: x[i * 7 % n], n), array(n), array(n)),
    "short windows": lambda n: (pulled_back(lambda x, i: x[i : i + 3], n), array(n + 2), array(n)),
    "strided windows": lambda n: (pulled_back(lambda x, i: x[i : i + 5 : 2], n), array(n + 4, 96), array(n)),
    "patches": lambda n: (
        pulled_back(lambda x, i: x[i // 4 : i // 4 + 2, i % 4 : i % 4 + 3 : 2], n),
        array(n // 4 + 2, 7),
        array(n),
    ),
    "set": lambda n: (repeated(lambda x, i: x.at[i + 1].set(x[i // 2] * i), n), array(n + 1, 24)),
    "add": lambda n: (
        repeated(lambda x, i, y: x.at[:, i].add(y[i] * x[:, i // 2]), n),
        array(5, n),
        array(n),
    ),
    "stack": lambda n: (lambda x: jnp.stack([x * i + 1 for i in range(4 * n)], 1), array(20)),
    "append": lambda n: (repeated(lambda x, i: jnp.concatenate([x, x[-1:] * 3]), 3 * n), array(1, 8)),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_over_slices_keeps_every_bit(name):
    assert_keeps_every_bit(*LOOPS[name](48))


@pytest.mark.parametrize("name", LOOPS)
def test_a_longer_loop_over_slices_takes_more_work_only_in_proportion(name):
    short, long = (decisions(*LOOPS[name](n)) for n in (48, 144))
    assert run_work(long) <= 5 * run_work(short)  # It would be nine times, if quadratic.
    assert len(long.plan.kernels) <= 30 and len(long.code) <= 4 * len(short.code)


WIDE = {
    "updates of one array": lambda n: (lambda x: [x.at[i].add(1) * x for i in range(n)], array(n + 64)),
    "loop state": lambda n: (
        lambda xs: lax.fori_loop(0, 99, lambda i, xs: [x * y for x, y in zip(xs, xs[1:] + xs[:1])], xs),
        [array(64)] * n,
    ),
    "stages in one nest": lambda n: (repeated(lambda xs, i: [*xs, xs[-1] * xs[-2]], n), [array(64)] * 2),
}


@pytest.mark.parametrize("name", WIDE)
def test_deciding_takes_calls_in_proportion_to_the_length(name):
    def calls(count):
        function, *shapes = WIDE[name](count)
        text, profile = jax.jit(function).lower(*shapes).as_text(), cProfile.Profile()
        module = run_passes(hlow.parse(text), AVX2, table=PASSES[:-1])
        profile.runcall(lambda: make_plan(fuse(module, AVX2), Schedules(AVX2).of))
        return pstats.Stats(profile).total_calls

    calls(4)  # for what is imported on first use
    assert calls(250) <= 6 * calls(50)


@pytest.mark.parametrize("seed", range(6))
def test_a_random_loop_over_slices_keeps_every_bit(seed):
    rng = np.random.default_rng(seed)
    count, rank = 40, int(rng.integers(1, 4))
    dims = [int(size) for size in rng.permutation([130, 6, 3][:rank])]

    def moving_slice():
        axes = [
            (size, int(rng.integers(1, 3)), int(rng.integers(1, 3)), int(rng.integers(4))) for size in dims
        ]
        return lambda i: tuple(
            slice(start := i * pace % (size - (length - 1) * step), start + (length - 1) * step + 1, step)
            for size, length, step, pace in axes
        )

    read, written = moving_slice(), moving_slice()

    def step(x, i, y):
        part = x[read(i)].reshape(-1)[0] * y[written(i)] + i
        return x.at[written(i)].add(part) if seed % 2 else x.at[written(i)].set(part)

    def function(x, y, weights):
        return repeated(step, count)(x, y), pulled_back(lambda x, i: x[read(i)], count)(y, weights)

    dtype = [np.float32, np.float16, np.float32][seed % 3]
    assert_keeps_every_bit(function, *[array(*dims, dtype=dtype)] * 2, array(count, dtype=dtype))


def test_a_sum_of_pads_keeps_its_order_its_fills_and_what_else_reads_it():
    rng = np.random.default_rng(0)
    edges = [(int(low), int(gap)) for low, gap in zip(rng.integers(0, 30, 120), rng.integers(0, 2, 120))]

    def function(base, parts):
        totals = [base]
        for i, (low, gap) in enumerate(edges):
            fill = {40: -0.0, 81: 2.0}.get(i, 0.0)
            totals.append(
                totals[-1] + lax.pad(parts[i] / 3, np.float32(fill), [(low, 32 - low - 2 * gap, gap)])
            )
        return totals[36], totals[-1]

    shapes = array(35), array(120, 3)
    assert (
        sum(node.op is ops.ADD and node.dims == (35,) for node in decisions(function, *shapes).module.nodes)
        < 9
    )
    assert_keeps_every_bit(function, *shapes)


def test_pads_that_all_overlap_stay_one_sum():
    def function(x):
        return sum(jnp.pad(x * i, (i, 40 - i)) for i in range(1, 40))

    assert not any(node.op is ops.CONCATENATE for node in decisions(function, array(100)).module.nodes)


def test_a_long_concatenation_is_written_once():
    sizes = [1 + 7 * i % 5 for i in range(150)]
    shapes = [array(3, size, dtype=np.int32) for size in sizes]

    def function(*parts):
        inner = jnp.concatenate(parts, 1)
        return jnp.concatenate([inner, *parts[::-1]], 1), inner

    assert_keeps_every_bit(function, *shapes)
    found = decisions(lambda *parts: jnp.concatenate(parts, 1), *shapes)
    assert found.plan.arena_bytes == found.copied_bytes == 0 and len(found.runs) > 2


@pytest.mark.parametrize(
    ("step", "count", "is_shared"),
    [
        (lambda x, i: x * (i + 2), 40, True),
        (lambda x, i: x * (i + 2), 8, False),
        (lambda x, i: x ** (i / 2 + 0.5), 40, False),  # A known exponent has other bits.
    ],
)
def test_many_kernels_that_differ_in_a_number_become_one(step, count, is_shared):
    found = decisions(lambda xs: [step(x, i) for i, x in enumerate(xs)], [array(512)] * count)
    assert len(found.plan.kernels) == (1 if is_shared else count)


def test_an_unrolled_recurrence_shares_its_matmuls():
    def function(w, inputs):
        return [jnp.tanh(inputs[i] @ w[i]) * (i + 2) for i in range(30)]

    assert len(decisions(function, array(30, 32, 32), array(30, 8, 32)).plan.kernels) <= 2
    rng = np.random.default_rng(0)
    w, inputs = rng.standard_normal((30, 32, 32), np.float32), rng.standard_normal((30, 8, 32), np.float32)
    want = np.tanh(inputs.astype(np.float64) @ w) * np.arange(2, 32)[:, None, None]
    np.testing.assert_allclose(hlow.compile(jax.jit(function).lower(w, inputs))(w, inputs), want, atol=3e-4)
