import re

import pytest
from support.hlo_samples import BODIES, SAMPLES, module_of

import hlow
from hlow import HlowError
from hlow.hlo import build, dtypes, ops
from hlow.hlo.ir import Attrs, Computation, Limits, Module, Node
from hlow.hlo.shapes import ArrayShape
from hlow.hlo.verifier import check_runnable, verify

SCALAR = ArrayShape(dtypes.F32)

# (sample, a piece of it, what it is changed to, part of the message)
DAMAGE = [
    ("movement", "[0:6:2]", "[0:7:2]", "does not fit"),
    ("movement", "1_1_0x-1_2_1", "1_1_0", "padding for each"),
    ("movement", "1_1_0x", f"{2**62}_{2 - 2**62}_0x", "padding must stay within"),
    ("movement", "sizes={2,4}", "sizes={2,5}", "larger than"),
    ("movement", "(r, i, i)", "()", "needs an array"),
    ("movement", "(r, d, i, i)", "(r, d, i, zero)", "integer scalars"),
    ("movement", "concatenate(u, d)", "concatenate()", "at least one"),
    ("movement", "multiply(c, n)", "multiply(c)", "takes 2 operands"),
    ("movement", "multiply(c, n)", "and(c, n)", "does not take elements"),
    ("movement", "exponent_bits=5", "exponent_bits=0", "exponent bit"),
    ("movement", "n = f32[8,4]", "n = (f32[8,4])", "must be an array"),
    ("indexing", "slice_sizes={1,1,3}", "slice_sizes={1,1,4}", "does not fit"),
    ("indexing", "slice_sizes={1,1,3}", "slice_sizes={1,2,3}", "1 wide"),
    ("indexing", "slice_sizes={1,1,3}", "slice_sizes={1,0,3}", "empty slice"),
    ("indexing", "start_index_map={1}", "start_index_map={1,2}", "an index has 1"),
    ("indexing", "start_index_map={1}", "start_index_map={0}", "must be distinct"),
    ("indexing", "offset_dims={2}", "offset_dims={3}", "window dimensions"),
    (
        "indexing",
        "start_indices_batching_dims={0}",
        "start_indices_batching_dims={1}",
        "batching dimensions of",
    ),
    ("indexing", "update_window_dims={2}", "update_window_dims={1}", "one window for each"),
    ("indexing", "scatter(x, i, g)", "scatter(x, g, g)", "must be integers"),
    ("indexing", "to_apply=add", "to_apply=ge", "must return f32[]"),
    ("windows", "feature_group_count=2", "feature_group_count=1", "input features"),
    ("windows", "feature_group_count=2", "feature_group_count=0", "group count"),
    ("windows", "size=3 stride=2", "size=2 stride=2", "that of the kernel"),
    ("windows", "size=3 stride=2", "size=3 stride=0", "must be positive"),
    ("windows", "b0f_oi0->fb0", "b01f_oi01->fb01", "each dimension once"),
    ("windows", "size=2x1x1 stride=2x1x1", "size=2x1 stride=2x1", "has 2 dimensions"),
    ("windows", "size=2x1x1 stride=2x1x1", "size=2x1x1", "one element for each"),
    ("windows", "select=ge", "select=add", "must return pred[]"),
    ("windows", "lhs_contracting_dims={2}", "lhs_contracting_dims={0}", "contracting dimensions"),
    ("windows", "map(d, d)", "map(d, w)", "equal dimensions"),
    ("windows", "reduce(m, zero)", "reduce(m, m)", "initial value"),
    ("windows", "reduce(m, zero)", "reduce(m)", "initial value"),
    ("algorithms", "sort(x)", "sort(x, x)", "must take"),
    ("algorithms", "k=2", "k=5", "k must be"),
    ("algorithms", "fft_length={4}", "fft_length={5}", "does not fit"),
    ("algorithms", "fft_type=RFFT", "fft_type=FFT", "does not take"),
    ("algorithms", "cholesky(a)", "cholesky(x)", "square"),
    ("algorithms", "left_side=true", "left_side=false", "linear system"),
    ("algorithms", "0.125, feature_index=0", "0.125, feature_index=1", "for each feature"),
    ("algorithms", "grad(y, v, v, v, x)", "grad(y, v, v, v, a)", "gradient"),
    ("algorithms", "generator(state)", "generator(v)", "the state must be"),
    ("algorithms", "cholesky(a)", "cholesky(t)", "takes arrays"),
    ("control", "condition=small", "condition=double", "must return pred[]"),
    ("control", "body=negated", "body=small", "must return f32[4]"),
    ("control", "(i, c, x, w)", "(p, c, x, w)", "selector must be"),
    ("control", "(i, c, x, w)", "(i, c, x)", "an operand for each"),
    ("control", "index=0", "index=2", "no element 2"),
    ("control", "call(e)", "call(e, e)", "must take"),
    ("effects", "rng(zero, one)", "rng(zero, x)", "must be scalars"),
    ("effects", "{0}: (0, {})", "{1}: (0, {})", "cannot alias"),
    ("effects", "{0,1}, f32[4]{0}}", "{0,1}}", "a layout for each"),
    ("effects", "add-dependency(f, order)", "add(order, order)", "takes arrays"),
]


@pytest.mark.parametrize("name", SAMPLES)
def test_valid_modules_pass(name):
    module = hlow.parse(SAMPLES[name])
    verify(module)
    assert len(module.entry.nodes) == len(re.findall(r"\w = [(a-z]", BODIES[name]))


@pytest.mark.parametrize(("name", "old", "new", "message"), DAMAGE)
def test_ill_typed_instructions_are_refused(name, old, new, message):
    assert old in BODIES[name]
    with pytest.raises(HlowError, match=rf"^<text>:\d+:\d+: .*{re.escape(message)}"):
        hlow.parse(module_of(BODIES[name].replace(old, new, 1)))


def test_a_pass_cannot_leave_a_wrong_shape():
    x = build.parameter(0, SCALAR)
    wrong = Node(ops.NEGATE, ArrayShape(dtypes.F64), (x,), {}, "n")
    with pytest.raises(HlowError, match=r"in main, n = f64\[\] negate: negate gives f32\[\]"):
        verify(Module("m", Computation("main", [x], wrong)))


def test_a_computation_must_be_closed():
    x, outer = build.parameter(0, SCALAR), build.parameter(0, SCALAR)
    with pytest.raises(HlowError, match="parameters of main"):
        verify(Module("m", Computation("main", [x], build.make(ops.ADD, x, outer))))


@pytest.mark.parametrize(
    "aliases", ["{}: (2, {})", "{0}: (0, {})", "{}: (1, {})", "{}: (0, {}), {}: (0, {})"]
)
def test_bad_aliases(aliases):
    body = "y = f32[5] parameter(1)\nROOT x = f32[4] parameter(0)"
    with pytest.raises(HlowError, match="alias"):
        hlow.parse(module_of(body, f"HloModule m, input_output_alias={{ {aliases} }}"))


def test_all_that_cannot_run_is_listed():
    module = hlow.parse(module_of(BODIES["devices"] + "big = f32[99] constant({...})"))
    with pytest.raises(HlowError, match=r"(?s)outfeed.*%big.*xla_dump_large_constants"):
        check_runnable(module)


def test_every_attribute_in_the_op_table_has_a_type():
    listed = {name for op in ops.BY_NAME.values() for name in (*op.required, *op.defaults)}
    assert listed == Attrs.__annotations__.keys() - Limits.__annotations__.keys()
