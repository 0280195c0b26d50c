"""The work of reading and of the passes before fusion, counted in calls and not in seconds."""

import cProfile

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support.decisions import AVX2
from support.pass_checks import module_of

from hlow.hlo import ops
from hlow.hlo.rewrite import rewrite_ops
from hlow.passes.pipeline import PASSES, run_passes
from hlow.passes.sparse.negative_zeros import NegativeZeros
from hlow.readers import parse

ROW, INDEX = jax.ShapeDtypeStruct((256,), jnp.float32), jax.ShapeDtypeStruct((), jnp.int32)


def updated(x, k):
    return x + lax.dynamic_update_slice(jnp.zeros(256), x[:1], (k,))


def chain(count, x, k):
    for n in range(count):
        x = jnp.sin(x) * n
    return x


def updates(count, x, k):
    for n in range(count):
        x = updated(x, k + n)
    return x


def branches(count, x, k):
    for n in range(count):
        x = lax.cond(k > n, jnp.sin, jnp.cos, x)
    return x


def shift_register(count, x, k):
    state = [updated(x, k)] + [jnp.zeros(256)] * 3 * count
    return lax.fori_loop(0, 100, lambda _, xs: xs[-1:] + xs[:-1], state)


def loops_with_a_dead_variable(count, x, k):
    state = updated(x, k), x
    for _ in range(count):
        state = lax.while_loop(lambda s: s[0][0] < 1, lambda s: (jnp.exp(s[0]), jnp.sin(s[1])), state)
    return state[0]


def calls_to_compile(kind, count):
    text = jax.jit(lambda x, k: kind(count, x, k)).lower(ROW, INDEX).as_text()
    profile = cProfile.Profile()
    profile.runcall(lambda: run_passes(parse(str(parse(text))), AVX2, table=PASSES[:-1]))
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("kind", [chain, updates, branches, shift_register, loops_with_a_dead_variable])
def test_work_is_linear_in_length(kind):
    calls_to_compile(kind, 2)  # It fills the caches, and makes the late imports.
    assert calls_to_compile(kind, 100) < 4.4 * calls_to_compile(kind, 25)


def test_a_negative_zero_is_followed_through_many_variables_and_no_further():
    def trip(_, xs):
        return [xs[0], *(jnp.flip(x) for x in xs[:-2]), xs[-1] + xs[-2]]

    def shifted(x):
        return lax.fori_loop(0, 100, trip, [x] + [jnp.zeros(256)] * 9)

    module = run_passes(parse(jax.jit(shifted).lower(ROW)), AVX2, names=["inline", "simplify"])
    risks = list(map(NegativeZeros(module).may_be_in, module.entry.root.operands))
    assert risks == [True] * 9 + [False]


def test_a_rule_is_offered_only_its_ops_and_their_new_operands():
    module = module_of("""
        x = f32[3] parameter(0)
        a = f32[3] negate(x)
        b = f32[3] abs(a)
        c = f32[3] negate(b)
    """)
    offered = []

    def dropped(node):
        offered.append(str(node.operands[0].op))
        return node.operands[0]

    assert rewrite_ops(module, [ops.DOT], dropped) is module
    result = rewrite_ops(module, [ops.NEGATE], dropped)
    assert offered == ["parameter", "abs"]
    assert [node.op for node in result.nodes] == [ops.PARAMETER, ops.ABS]
