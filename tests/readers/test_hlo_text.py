import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxlib import _hlo
from support.hlo_samples import module_of
from support.oracle import assert_close, assert_identical

import hlow
from hlow import HlowError
from hlow.hlo import ops
from hlow.reference import evaluate

X = np.array([1, -2, 3, 4], np.float32)


def run(text, *arguments):
    module = hlow.parse(text)
    printed = str(module)
    _hlo.hlo_module_from_text(printed)
    assert str(hlow.parse(printed)) == printed
    return evaluate(module.entry, list(arguments))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("ROOT %r = f32[4]{0:T(128)S(1)} add(f32[4]{0} %x, /*index=1*/f32[4] %x)", X + X),
        ('r = f32[4] add(x, x) // no ROOT; a " and a }', X + X),
        ("ROOT r = f32[4] negate(later)\nlater = f32[4] abs(x)", -abs(X)),
        ("r = add(x, f32[4] broadcast(f32[] constant(2)))", X + 2),
        ("r = f32[<=4] negate(x)", -X),
        ("t = ((f32[4])) tuple(tuple(x))\nr = f32[4] negate(%t#0#0)", -X),
        ("t = (f32[4], ()) tuple(x, tuple())\nr = f32[4] get-tuple-element((f32[4], ()) t), index=0", X),
        ("r = f32[4] call(x), to_apply={ p = f32[4] parameter(0) ROOT n = f32[4] negate(p) }", -X),
        ("r = f32[4] clamp(f32[] constant(0), x, f32[] constant(3))", X.clip(0, 3)),
        ("r = f32[4] select(pred[] constant(false), x, negate(x))", -X),
        ("y = f32[1,4] reshape(x)\nr = f32[2,4] broadcast(y), dimensions={0,1}", np.stack([X, X])),
        ("r = f32[2] dynamic-slice(x, s32[1] constant({1})), dynamic_slice_sizes={2}", X[1:3]),
        ("r = pred[4] greater-than(x, f32[4] constant(f32[4] {0, 0, 3, 3}))", X > [0, 0, 3, 3]),
        ("r = pred[] compare(f32[] constant(-0), f32[] constant(0)), direction=LT, order=TOTAL", np.True_),
        ("r = (s32[2], (c64[])) constant(({1, 2}, ((3, 4))))", (np.int32([1, 2]), np.complex64(3 + 4j))),
        ("r = s32[] get-dimension-size(x), dimensions={0}", np.int32(4)),
        ("r = f32[4] log2(f32[4] exp2(x))", X),
        ("r = u32[] add(u32[] replica-id(), u32[] partition-id())", np.uint32(0)),
        ("r = f32[4] all-reduce(x), replica_groups={}, to_apply=add", X),
        ("r = f32[4] all-gather(x), replica_groups={{0}}, dimensions={0}", X),
        ("s = f32[4] all-reduce-start(x), to_apply=add\nr = f32[4] all-reduce-done(s)", X),
        ("s = (f32[4], f32[4], u32[]) copy-start(x)\nr = f32[4] copy-done(s)", X),
        ("s = ((f32[4]), f32[1], s32[]) slice-start(x), slice={[1:2]}\nr = f32[1] slice-done(s)", X[1:2]),
        (
            """s = ((f32[4]), f32[4], s32[]) async-start(x), calls=double
            u = ((f32[4]), f32[4], s32[]) async-update(s)
            r = f32[4] async-done(u), calls=double""",
            X + X,
        ),
        (
            """r = (f32[4], f32[]) scan(x, f32[] constant(0)), dimensions={0}, num_carries=1, to_apply={
                a = f32[] parameter(0)
                s = f32[] add(a, f32[] parameter(1))
                ROOT t = (f32[], f32[]) tuple(s, s)
            }, is_reverse=true""",
            (np.float32([6, 5, 7, 4]), np.float32(6)),
        ),
        (
            """r = f32[4,1] ragged-dot(f32[4,1] reshape(x), f32[2,1,1] constant({{{2}}, {{10}}}),
            s32[2] constant({1, 3})), lhs_contracting_dims={1}, rhs_contracting_dims={1},
            lhs_ragged_dims={0}, rhs_group_dims={0}""",
            np.float32([[2], [-20], [30], [40]]),
        ),
        (
            """r = f32[4] sine(f32[4] subtract(x, x)), sharding={devices=[2,2]<=[4] last_tile_dim_replicate},
            frontend_attributes={a="}", b={c={d={1}}}}, backend_config={"e":{"f":{"g":["{"]}}},
            result_accuracy={tolerance={atol=1,rtol=0,ulps=1}}, control-predecessors={%x}""",
            0 * abs(X),
        ),
    ],
)
def test_spellings(body, expected):
    assert_identical(run(module_of(f"x = f32[4] parameter(0)\n{body}"), X), expected)


def test_an_old_header_ends_with_a_colon():
    assert hlow.parse("HloModule old.1:\nENTRY e {\n c = f32[] constant(1)\n}").name == "old.1"


def test_bare_instructions_keep_dead_ones():
    module = hlow.parse("x = f32[] parameter(0)\nROOT y = f32[] negate(x)\ndead = f32[] abs(y)")
    assert [node.name for node in module.entry.nodes] == ["x", "y", "dead"]
    assert module.entry.root.name == "y"


def test_the_last_computation_is_the_entry_and_unreached_ones_are_skipped():
    text = "a {\n x = f32[?] frobnicate()\n}\nb (p: f32[4]) -> f32[4] {\n x = f32[4] parameter(0)\n}"
    assert_identical(run(text, X), X)


def test_a_rewritten_instruction_keeps_its_layout_for_a_bitcast():
    body = """
        x = f32[2,2]{0,1} parameter(0)
        l = f32[2,2]{0,1} log2(x)
        ROOT b = f32[4]{0} bitcast(l)
    """
    assert_identical(run(body, np.float32([[1, 2], [4, 8]])), np.float32([0, 2, 1, 3]))


def test_collectives_of_several_devices_stay_collectives():
    body = "x = f32[4] parameter(0)\nr = f32[4] all-reduce(x), replica_groups={}, to_apply=add"
    printed = str(hlow.parse(module_of(body, "HloModule m, replica_count=2")))
    _hlo.hlo_module_from_text(printed)
    assert hlow.parse(printed).entry.root.op.name == "all-reduce"


def test_elided_constants_have_no_value():
    module = hlow.parse(str(hlow.parse("c = f32[100] constant({...})")))
    assert module.entry.root.attrs["value"] is None


def test_xlas_optimised_dump_with_stack_frames():
    def step(x):
        y = jax.lax.fori_loop(0, 3, lambda _, y: jnp.tanh(y @ x), x)
        return jax.nn.softmax(y.T), jnp.argmax(y, axis=0)

    x = np.random.default_rng(0).normal(size=(3, 3)).astype(np.float32)
    compiled = jax.jit(step).lower(x).compile()
    proto = compiled.runtime_executable().hlo_modules()[0].as_serialized_hlo_module_proto()
    for source in (compiled.as_text(), proto):
        assert_close(run(source, x), step(x))
        nodes = [node for computation in hlow.parse(source).computations for node in computation.nodes]
        (tanh,) = [node for node in nodes if node.op is ops.TANH]
        assert tanh.metadata.source_file == __file__
        assert tanh.metadata.source_line == step.__code__.co_firstlineno + 1


def test_an_error_shows_its_place():
    with pytest.raises(HlowError) as caught:
        hlow.parse(
            "HloModule m\n/* a\ncomment */ENTRY e {\n  x = f32[] parameter(0)\n  y = s32[] negate(x)\n}"
        )
    assert (
        str(caught.value) == "<text>:5:3: negate gives f32[] here, not s32[]\n    y = s32[] negate(x)\n    ^"
    )


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "a = f32[4] warp(x)\nb = f32[4] weft(a)\nc = f32[4] warp(b)",
            r"ops: warp \(line \d+\), weft \(line",
        ),
        ("a = f32[4] negate(b)\nb = f32[4] negate(a)", "depends on itself"),
        ("a = f32[4] negate(nobody)", "nobody is not defined"),
        ("x = f32[4] negate(x)", "x is defined twice"),
        ("a = f32[4] call(x), to_apply=main", "main calls itself"),
        ("a = f32[4] call(x), to_apply=nobody", "no computation nobody"),
        ("a = f32[4] parameter(2)", "numbered 0 to 1"),
        ("ROOT a = f32[4] negate(x)\nROOT b = f32[4] negate(x)", "two ROOT"),
        ("a = f32[4] negate(f32[5] x)", r"x is f32\[4\], not f32\[5\]"),
        ("a = f32[4] reverse(x)", "needs the attribute dimensions"),
        ("a = f32[4] reverse(x), dimensions={a}", "cannot read dimensions"),
        ("a = f32[4] reverse(x), dimensions={0}, dimensions={}", "given twice"),
        ("a = f32[4] negate(x), colour=red", "no attribute colour"),
        ("a = f32[4] all-reduce(x), channel_id=one, to_apply=add", "cannot read channel_id=one"),
        ("a = f32[4]{1} negate(x)", "layout"),
        ("a = f32[?,2] negate(x)", "gives f32"),
        ("a = q8[4] negate(x)", "type q8 is not supported"),
        ("a = f32[4] negate(x", "never closed"),
        ("a = f32[3] constant({1, 2})", "needs 3 numbers"),
        ("a = f32[2,3] constant({{1, 2}, {3, 4}, {5, 6}})", "braces"),
        ("a = s4[] constant(8)", "not a s4"),
        ("a = f16[2] constant({inf, 70000})", "70000 is out of range"),
        ("a = f16[] constant(nan(0x400))", "not a f16"),
        ("a = rng(x, x), distribution=rng_normal", "must be an array"),
        (f"a = f32[{2**40},{2**40}] parameter(1)", "too large"),
        ("a = f32[-1] parameter(1)", "negative"),
        (f"a = f32[{'1,' * 40}1] parameter(1)", "the limit is 32"),
        (f"a = {'(' * 9999}{')' * 9999} parameter(1)", "tuples nest"),
        (f"a = f32[4] {'negate(' * 999}x{')' * 999}", "operands nest"),
        ("a = f32[4] call(x), to_apply={" * 999, "calls nest"),
    ],
    ids=lambda value: value[:30],
)
def test_refusals(body, message):
    with pytest.raises(HlowError, match=rf"^<text>:\d+:\d+: .*{message}"):
        hlow.parse(module_of(f"x = f32[4] parameter(0)\n{body}"))


def test_deep_calls_are_refused_and_long_chains_are_not():
    calls = "".join(f"c{n + 1} {{\n r = f32[] call(), to_apply=c{n}\n}}\n" for n in range(2000))
    with pytest.raises(HlowError, match="calls nest more than 100 deep"):
        hlow.parse("c0 {\n r = f32[] constant(1)\n}\n" + calls)
    chain = [f"x{n + 1} = f32[] negate(x{n})" for n in range(5000)]
    assert len(hlow.parse("\n".join([*chain[::-1], "x0 = f32[] constant(1)"])).entry.nodes) == 5001


def test_no_truncation_of_a_dump_passes_for_a_module():
    text = jax.jit(lambda x: jnp.sum(x * x)).lower(X).as_text("hlo").rstrip()
    for end in range(text.index("\n") + 1, len(text)):
        with pytest.raises(HlowError) as caught:
            hlow.parse(text[:end])
        assert re.match(r"<text>:\d+:\d+: ", str(caught.value))


def test_an_outfeed_whose_token_is_unused_is_not_dropped():
    text = """x = f32[4] parameter(0)
    sent = token[] outfeed(x, token[] after-all()), outfeed_shape=f32[4]
    ROOT y = f32[4] negate(x)"""
    assert "outfeed(" in str(hlow.parse(str(hlow.parse(text))))
    with pytest.raises(HlowError, match="cannot run these ops: outfeed"):
        hlow.compile(text)
