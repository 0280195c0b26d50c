"""Einsums with their axes in any order, against NumPy."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.cpu_targets import MACHINES
from support.guard_pages import run_guarded
from support.oracle import assert_identical
from support.random_contractions import whole

import hlow
from hlow.hlo import ops
from hlow.passes.pipeline import PASSES, run_passes

WIDE = replace(MACHINES[0], vector_bytes=64, vector_registers=32)


def random_einsum(rng):
    while True:
        batch, rows, depths, columns = (x[: rng.integers(x != "ab", 3)] for x in ("ab", "ij", "kl", "mn"))
        choices = [1, 2, 3, 6, 8, 12, 20, 32, 64, 100]
        sizes = {letter: int(rng.choice(choices)) for letter in batch + rows + depths + columns}
        if 1 << 18 < math.prod(sizes.values()) < 1 << 23:
            break
    terms = batch + rows + depths, batch + depths + columns, batch + rows + columns
    terms = ["".join(rng.permutation(list(term))) for term in terms]
    return "{},{}->{}".format(*terms), [[sizes[letter] for letter in term] for term in terms[:2]]


def check(seed):
    rng = np.random.default_rng(seed)
    form, shapes = random_einsum(rng)
    narrow, wide = [(np.float32, np.float32), (jnp.bfloat16, np.float32), (np.int8, np.int32)][seed % 3]
    x, w = (whole(rng, shape, narrow) for shape in shapes)
    module = hlow.parse(jax.jit(lambda *xs: jnp.einsum(form, *xs, preferred_element_type=wide)).lower(x, w))
    (got,) = run_guarded(module, MACHINES[seed % len(MACHINES)], [x, w], at_end=seed // 4 % 2)
    assert_identical(
        got + 0, np.einsum(form, x.astype(float), w.astype(float), optimize=True).astype(wide) + 0
    )


@pytest.mark.parametrize("seed", range(48))
def test_random_einsums(seed):
    check(seed)


def optimised(form, *shapes):
    arguments = (jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes)
    program = hlow.parse(jax.jit(lambda *xs: jnp.einsum(form, *xs)).lower(*arguments))
    module = run_passes(program, WIDE, table=PASSES[:-1])
    nodes = [node for each in module.computations for node in each.nodes]
    (dot,) = (node for node in nodes if node.op is ops.DOT)
    return dot, [node.dims for node in nodes if node.op is ops.PACK]


def test_vectors_do_not_run_along_the_colours_of_an_image():
    dot, copies = optimised("wv,hwc->vhc", (640, 224), (480, 640, 3))
    assert dot.dims[-1] == 224 and not copies


def test_operands_whose_batch_lies_innermost_are_copied():
    assert optimised("ikc,jkc->ijc", (128, 128, 32), (128, 128, 32))[1] == [(32, 128, 128)] * 2


@pytest.mark.parametrize("form", ["ik,kn->in", "ik,nk->in", "ki,kn->in"])
def test_plain_matmuls_are_left_alone(form):
    sizes = {"i": 128, "k": 768, "n": 3072}
    dot, copies = optimised(form, *([sizes[letter] for letter in term] for term in form[:5].split(",")))
    assert dot.dims == (128, 3072) and not copies
