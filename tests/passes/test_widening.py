"""Contractions keep their operands' types and their precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.decisions import AVX2, AVX512, ZEN_5, array
from support.oracle import assert_identical, run_xla
from support.pass_checks import check, module_of, nodes_of

import hlow
from hlow.hlo import ops
from hlow.passes.fusion import unfused
from hlow.passes.layout.matmuls import unit_of
from hlow.passes.pipeline import PASSES, grid_passes, run_passes
from hlow.passes.simplify import simplify
from hlow.readers.proto.write import write_proto
from hlow.target.gpu import nvidia

SUMS = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"


def converted_dot(narrow, wide):
    return f"""x = {wide}[2,3] parameter(0)
        w = {narrow}[3,4] parameter(1)
        c = {wide}[3,4] convert(w)
        r = {wide}[2,4] dot(x, c), {SUMS}"""


@pytest.mark.parametrize(
    "types", ["bf16 f32", "f8e5m2 f32", "s16 f32", "f32 f64", "u32 f64", "s8 s32", "u16 s32", "u8 u64"]
)
def test_an_exact_widening_is_absorbed(types):
    before = converted_dot(*types.split())
    check([simplify], before, before.replace("dot(x, c)", "dot(x, w)"))


@pytest.mark.parametrize(
    "types", ["s32 f32", "f64 f32", "s8 u32", "u32 s32", "bf16 s32", "pred f32", "s8 bf16"]
)
def test_any_other_conversion_stays(types):
    check([simplify], converted_dot(*types.split()))


PADDED = f"""x = f32[2,5] parameter(0)
    w = bf16[3,4] parameter(1)
    c = f32[3,4] convert(w)
    z = f32[] constant(FILL)
    p = f32[5,4] pad(c, z), padding=1_1x0_0
    r = f32[2,4] dot(x, p), {SUMS}"""


def test_a_widening_is_absorbed_through_zero_padding():
    before = PADDED.replace("FILL", "0")
    after = before.replace("z = f32", "z = bf16").replace("f32[5,4] pad(c", "bf16[5,4] pad(w")
    check([simplify], before, after)


@pytest.mark.parametrize("fill", ["0.1", "-0"])
def test_other_padding_keeps_its_widening(fill):
    check([simplify], PADDED.replace("FILL", fill))


def test_a_few_constant_weights_reach_the_tensor_cores():
    weights, gpu = np.arange(32 * 32).reshape(32, 32).astype(jnp.bfloat16), nvidia("sm_90")

    def layer(x):
        return x.astype(np.float32) @ jnp.astype(weights, np.float32)

    module = hlow.parse(jax.jit(layer).lower(array(64, 32, dtype=jnp.bfloat16)))
    (dot,) = nodes_of(run_passes(module, gpu, table=grid_passes()), ops.DOT)
    assert unit_of(dot, gpu).instruction == "mma"


PRECISE = (lax.Precision.HIGHEST, lax.Precision.HIGH)
WITH_PRECISION = {
    "swapped": (lambda x, w: jnp.dot(x, w, precision=PRECISE).T, (64, 32), (32, 48)),
    "laid out": (lambda x, w: jnp.einsum("wv,hwc->vhc", x, w, precision=PRECISE), (640, 224), (480, 640, 3)),
    "in planes": (lambda x, w: jnp.dot(x, w, precision=PRECISE), (4096, 256), (256, 2)),
    "convolution": (lambda x, w: lax.conv(x, w, (1, 1), "SAME", PRECISE), (2, 8, 9, 9), (16, 8, 3, 3)),
}


def source_type(x):
    return source_type(x.operands[0]) if x.operands else x.dtype.name


def precision_by_type(module):
    (node,) = nodes_of(module, ops.DOT) + nodes_of(module, ops.CONVOLUTION)
    return dict(zip(map(source_type, node.operands), node.attrs["precision"]))


@pytest.mark.parametrize("name", WITH_PRECISION)
def test_each_operand_keeps_its_precision_through_readers_and_passes(name):
    function, left, right = WITH_PRECISION[name]
    lowered = jax.jit(lambda x, w: function(x, w.astype(x.dtype))).lower(
        array(*left), array(*right, dtype="f2")
    )
    hlo, generic = (
        lowered.compiler_ir("hlo"),
        lowered.compiler_ir().operation.get_asm(print_generic_op_form=True),
    )
    ours = hlow.parse(lowered.as_text())
    for source in (
        ours,
        generic,
        hlo.as_hlo_text(),
        hlo.as_serialized_hlo_module_proto(),
        str(ours),
        write_proto(ours),
    ):
        module = run_passes(hlow.parse(source), AVX512, table=PASSES[:-2])
        assert precision_by_type(module) == {"f32": "highest", "f16": "high"}


def test_dots_of_different_precision_are_not_merged():
    text = f"""x = f32[3,3] parameter(0)
        a = f32[3,3] dot(x, x), {SUMS}
        b = f32[3,3] dot(x, x), {SUMS}, operand_precision={{highest}}
        r = (f32[3,3], f32[3,3]) tuple(a, b)"""
    assert len(nodes_of(simplify(module_of(text)), ops.DOT)) == 2


@pytest.mark.parametrize("machine", [AVX2, ZEN_5], ids=["avx2", "zen 5"])
@pytest.mark.parametrize("left, right", [(jnp.bfloat16, jnp.bfloat16), ("i1", "u1"), ("f4", "i1")])
def test_xla_runs_the_module_after_every_pass(machine, left, right):
    rng, wide = np.random.default_rng(0), "i4" if left == "i1" else "f4"
    x, w = rng.integers(0, 3, (8, 128)).astype(left), rng.integers(0, 3, (128, 256)).astype(right)
    function, texts = jax.jit(lambda x: x.astype(wide) @ jnp.astype(w, wide)), set()
    final = run_passes(hlow.parse(function.lower(x)), machine, observer=lambda _, m, s: texts.add(str(m)))
    assert any('hlow_op="pack"' in text for text in texts) and not nodes_of(final, ops.PACK)
    for text in texts:
        assert_identical(run_xla(text, [x]), [np.asarray(function(x))])


def test_explanations_say_why_a_packed_operand_is_stored():
    module = hlow.parse(jax.jit(lambda x, w: x @ jnp.exp(w)).lower(array(4096, 256), array(256, 2)))
    with unfused.listening() as edges:
        run_passes(module, AVX2)
    assert any("it is packed" in edge.reason for edge in edges)
