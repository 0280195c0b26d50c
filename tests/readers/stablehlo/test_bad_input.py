import random
import re

import jax
import numpy as np
import pytest
from jax import lax
from jax import numpy as jnp
from support.stablehlo_text import one_op, read, reprint

from hlow import HlowError
from hlow.hlo.verifier import verify
from hlow.readers.stablehlo import read_stablehlo


def test_an_error_shows_its_place_line_and_cause():
    with pytest.raises(HlowError) as caught:
        read(one_op("s.add %a, %b : <2xf32>", "<2xf32>", "<3xf32>"))
    assert str(caught.value).splitlines() == [
        "test.mlir:2:3: stablehlo.add: operands f32[2] and f32[3] differ",
        "    %0 = stablehlo.add %a, %b : tensor<2xf32>",
        "    ^",
    ]


def test_a_line_like_an_earlier_one_is_still_checked():
    text = """func.func @main(%a: <2xf32>, %b: <3xf32>) -> <2xf32> {
      %0 = s.negate %a : <2xf32>
      %1 = s.negate %b : <2xf32>
      return %1 : <2xf32>
    }"""
    with pytest.raises(HlowError, match="test.mlir:3:7"):
        read(text)


def test_all_unsupported_ops_are_listed_at_once():
    text = """func.func @main(%a: <2xf32>) -> <2xf32> {
      %0 = s.frobnicate %a <<odd syntax : <2xf32>
      %1 = s.negate %0 : <2xf32>
      "tf.Print"(%1) : (<2xf32>) -> ()
      %2 = s.frobnicate %a : <2xf32>
      return %1 : <2xf32>
    }"""
    with pytest.raises(HlowError, match=r"ops: stablehlo.frobnicate \(line 2\), tf.Print \(line 4\)\n"):
        read(text)


def chain_of_calls(length, last):
    call = "func.func @f{0}() {{\n call @f{1}() : () -> ()\n return\n}}\n"
    return "".join(call.format(n, n + 1) for n in range(length)) + last


REFUSALS = {
    "expected a function": "",
    "must look like !quant.uniform": one_op("s.abs %a : <f32>", "tensor<2x!quant.any<i8:f32>>"),
    "unknown rank": one_op("s.abs %a : <f32>", "tensor<*xf32>"),
    "not from data": one_op("s.real_dynamic_slice %a, %b, %b, %b : <2xf32>", "<2xf32>", "<1xi32>"),
    "element type i7": one_op("s.abs %a : <i7>", "<i7>"),
    "too large": one_op("s.iota dim = 0 : <99999999999x99999999999xf32>"),
    "%0 is used before": one_op("s.abs %0 : <f32>"),
    "floating-point elements": one_op("chlo.erfc %a : <i32> -> <i32>", "<i32>"),
    "other devices": "module attributes {mhlo.num_replicas = 1} {"
    + one_op(
        '"s.all_gather"(%a) {replica_groups = [[0, 1]], all_gather_dim = 0} : (<1xf32>) -> <2xf32>', "<1xf32>"
    )
    + "}",
    "@f1 is not defined": chain_of_calls(1, ""),
    "@f0 is recursive": chain_of_calls(2, "func.func @f2() { call @f0() : () -> () return }"),
    "calls nest more than": chain_of_calls(2000, "func.func @f2000() { return }"),
    "it returns": "func.func @main(%a: <f32>) -> <i32> { return %a : <f32> }",
    "must end with a return": "func.func @main() { }",
    "the text ends here": "func.func @main(%a: <f32>) -> <f32> {",
    "nests more than 64 levels": "module { " * 5000,
    "nests more than 64": "#a = " + "[" * 5000,
    "nests more than": "!t = " + "tuple<" * 5000,
    "string is never closed": '#a = loc("' + '\\"' * 100_000,
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_refusals(cause):
    with pytest.raises(HlowError, match=rf"^test.mlir:\d+:\d+: .*{cause}"):
        read(REFUSALS[cause])


def test_long_and_cyclic_chains_of_locations():
    aliases = "".join(f"#l{n} = loc(callsite(#l{n + 1} at #l0))\n" for n in range(5000))
    text = one_op("s.abs %a : <f32>", "<f32>").replace("\n  return", " loc(#l0)\n  return")
    assert read(f'{aliases}#l5000 = loc("m.py":7:1)\n{text}').entry.root.metadata.source_line == 7


def mutate(text, rng):
    """Swap tokens for others of their kind, so that many mutants get past the grammar."""
    tokens = re.findall(r"tensor<[^>]*>|[%@#]?[A-Za-z_][\w.]*|%?\d+|\s+|.", text)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.choice([index for index, token in enumerate(tokens) if token.strip()])
        token, roll = tokens[at], rng.random()
        if roll < 0.03:
            return "".join(tokens[:at])
        if roll < 0.2:
            tokens[at] = rng.choice(["", token * 2, rng.choice(tokens)])
        elif token.isdigit():
            tokens[at] = rng.choice(["0", "1", "2", "7", "-1", "1.5", "0, 1", "[]", "9" * 18, "9" * 30])
        elif token.startswith("tensor<") and roll < 0.35:
            tokens[at] = rng.choice(["tuple<>", "!stablehlo.token", "tensor<0xi1>", "tensor<complex<f32>>"])
        else:
            tokens[at] = rng.choice([other for other in tokens if other[:1] == token[0]])
    return "".join(tokens)


SEEDS = [
    lambda x: jax.grad(lambda a: lax.reduce_window(a, -jnp.inf, lax.max, (2, 2), (1, 1), "SAME").sum())(x),
    lambda x: lax.conv(x[None, None], x[None, None], (1, 1), "SAME"),
    lambda x: x.at[x.argmax(0)].mul(x[x.argsort()[0]]),
    lambda x: lax.fori_loop(0, 3, lambda i, a: lax.cond(i > 1, jnp.transpose, lambda b: b @ x, a), x),
    lambda x: (jnp.linalg.cholesky(x), jnp.fft.rfft(x), lax.top_k(jnp.pad(x, 1)[::2], 2)),
]


@pytest.mark.parametrize("seed", range(len(SEEDS)))
def test_a_mutant_is_refused_with_its_place_or_verifies(seed):
    pretty = jax.jit(SEEDS[seed]).lower(np.ones((3, 3), np.float32)).as_text()
    rng, refused = random.Random(seed), 0
    for text in [pretty, reprint(pretty, print_generic_op_form=True)] * 150:
        try:
            module = read_stablehlo(mutate(text, rng), "mutant")
        except HlowError as error:
            assert re.match(r"mutant:\d+:\d+: ", str(error))
            refused += 1
        else:
            verify(module)
    assert 0 < refused < 300
