"""Work follows the real sizes: loops stop at them, masks go, and a caller's arrays are not copied."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.decisions import AVX512
from support.guard_pages import run_guarded

import hlow
from hlow.backends.cpu.build import lower
from hlow.compiler.varying.bounds import bounded
from hlow.hlo import ops
from hlow.passes.padding import pad_to_bounds
from hlow.passes.pipeline import run_passes
from hlow.plan.thunks import Copy
from hlow.target import cpu

BOUNDS = {"b": 29, "t": 211}  # primes, so that a loop which runs to a bound shows it


def symbolic(function, *shapes):
    scope = jax.export.SymbolicScope()
    specs = [jax.ShapeDtypeStruct(jax.export.symbolic_shape(x, scope=scope), np.float32) for x in shapes]
    return bounded(hlow.parse(jax.export.export(jax.jit(function))(*specs)), BOUNDS)


def planned(function, *shapes):
    module = symbolic(function, *shapes)
    module = run_passes(pad_to_bounds(module, limits_loops=True).module, AVX512, verify=True)
    return module, lower(module, AVX512).plan


def nests(plan):
    return [nest for run in plan.kernels if run.schedule.nests for nest in run.schedule.nests.nests]


def block(x, w):
    q, k, v = (part.reshape(*x.shape[:2], 4, 16) for part in jnp.split(x @ w, 3, -1))
    mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k)), v)
    return jax.nn.standardize(x + mixed.reshape(x.shape) @ w[:, :64])


def convolved(x, w):
    return jax.lax.conv_general_dilated(x, w, (2,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")).mean(1)


def swapped_for_each_row(x):
    return jax.lax.fori_loop(0, x.shape[0], lambda _, pair: pair[::-1], (x * 2, x + 1))


PROGRAMS = {
    "attention": (block, "b, t, 64", "64, 192"),
    "its gradient": (jax.grad(lambda x, w: block(x, w).var(), (0, 1)), "b, t, 64", "64, 192"),
    "convolution": (convolved, "b, t, 8", "3, 8, 32"),
    "cache": (lambda old, new: jnp.concatenate([old, new], 1), "3, t, 64", "3, 1, 64"),
    "first token": (lambda x, w: jnp.tanh(x @ w)[:, 0] @ w, "b, t, 64", "64, 64"),
    "segment sum": (lambda x, at: jax.ops.segment_sum(x, at.astype(int), 10), "t, 32", "t"),
    "argmax": (lambda x: x.argmax(1), "b, t"),
    "complex numbers": (lambda x: jnp.exp(1j * x).T @ jnp.exp(2j * x) + jnp.exp(1j * x).sum(0), "b, t"),
    "total from the end": (lambda x: jax.lax.cumsum(x, 1, reverse=True), "b, t"),
    "two scatters": (lambda x, at: x.at[at.astype(int)].add(1).at[:, 0].set(3), "b, t", "t"),
}
# In each, the planner has to copy an array.
COPYING = {
    "a branch that changes nothing": lambda x: jax.lax.cond(x[0, 0] > 9, jnp.exp, lambda x: x, x) * x.sum(),
    "a loop that swaps": swapped_for_each_row,
    "two updates": lambda x: [
        (2 * x).at[x[0].astype(int) % 2].add(1),
        (2 * x).at[x[:, 0].astype(int)].mul(3),
    ],
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_no_loop_runs_to_a_bound(name):
    _, plan = planned(*PROGRAMS[name])
    fixed = [v.extent for nest in nests(plan) for v in nest.variables if not v.is_limited]
    assert [extent for extent in fixed if any(extent % bound == 0 for bound in BOUNDS.values())] == []
    assert not any(isinstance(thunk, Copy) for thunk in plan.all_thunks())


@pytest.mark.parametrize("name", COPYING)
def test_no_copy_runs_to_a_bound(name):
    _, plan = planned(COPYING[name], "b, t")
    copies = [thunk for thunk in plan.all_thunks() if isinstance(thunk, Copy) and thunk.target.nbytes > 16]
    assert {str(copy.part and copy.part.needed) for copy in copies} == {"(b, t)"}


@pytest.mark.parametrize("name", [*COPYING, "complex numbers", "total from the end"])
def test_what_stops_early_leaves_out_nothing_real(name):
    function = COPYING.get(name) or PROGRAMS[name][0]
    x = np.random.default_rng(0).random((3, 19), np.float32)
    found = run_guarded(symbolic(function, "b, t"), cpu.host(), [x], True, {"b": 3, "t": 19})
    for each, expected in zip(found, jax.tree.leaves(function(jnp.asarray(x))), strict=True):
        np.testing.assert_allclose(each, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("function", [jax.nn.softmax, lambda x: x.cumsum(1), lambda x: x.T @ x @ x.T])
def test_masks_go_and_no_array_is_copied_in(function):
    module, _ = planned(function, "b, t")
    assert not {node.op for node in module.nodes} & {ops.SELECT, ops.GATHER, ops.MASK}


@pytest.mark.parametrize("function, count", [(jax.nn.softmax, 3), (lambda x: x.cumsum(1), 1)])
def test_results_are_written_where_the_caller_wants_them(function, count):
    _, plan = planned(function, "b, t")
    assert plan.arena_bytes == 0 and len(nests(plan)) == count


def test_matmuls_with_weights_take_batch_and_length_as_one_axis():
    _, plan = planned(*PROGRAMS["attention"])
    rows = [str(nest.variables[0].limit) for nest in nests(plan) if nest.is_matmul]
    assert rows == ["b*t", "b", "b", "b*t"]


def test_a_top_k_reads_only_the_real_rows_in_place():
    _, plan = planned(lambda x: jax.lax.top_k(x, 3), "b, 5000")
    first = plan.thunks[0]
    assert first.operands[0].kind == "argument" and str(first.schedule.tasks.live_pieces) == "b"
