"""XLA's bounded sizes: each program runs at real sizes, and NumPy says what it should give."""

import numpy as np
import pytest
from jaxlib import _hlo
from support.random_programs import random_case

import hlow
from hlow import HlowError
from hlow.hlo import custom_calls, ops
from hlow.hlo.verifier import verify
from hlow.readers.bounded.inference import with_sizes

random = np.random.default_rng(0)

ADD = "add {\n a = f32[] parameter(0)\n b = f32[] parameter(1)\n ROOT c = f32[] add(a, b)\n}\n"
MAX = ADD.replace("add", "maximum")
LESS = ADD.replace("f32[] add(a, b)", "pred[] compare(a, b), direction=LT").replace("add", "less")
MATRIX = "x = f32[<=6,4] parameter(0)\n zero = f32[] constant(0)\n one = s32[] constant(1)\n"


def module(body, *others):
    return f"HloModule m\n{''.join(others)}ENTRY main {{\n{body}\n}}"


def values(*dims):
    return random.standard_normal(dims, np.float32)


def assert_equal(got, want):
    assert np.shape(got) == np.shape(want)
    np.testing.assert_allclose(got, want, atol=1e-5)


def checks(text):
    return sum(map(custom_calls.is_check, hlow.parse(text).nodes))


OPS = {
    "r = f32[<=6,4] negate(x)": lambda x: -x,
    "r = f32[4] reduce(x, zero), dimensions={0}, to_apply=add": lambda x: x.sum(0),
    "r = s32[] get-dimension-size(x), dimensions={0}": len,
    "r = f32[4,4] dot(x, x), lhs_contracting_dims={0}, rhs_contracting_dims={0}": lambda x: x.T @ x,
    "r = f32[<=6,<=6] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={1}": lambda x: x @ x.T,
    "r = f32[<=12,4] concatenate(x, x), dimensions={0}": lambda x: np.vstack([x, x]),
    "r = f32[<=6,4] reverse(x), dimensions={0}": lambda x: x[::-1],
    "r = f32[<=6,4] sort(x), dimensions={0}, to_apply=less": lambda x: np.sort(x, 0),
    "r = f32[<=24] reshape(x)": np.ravel,
    "r = f32[<=12,2] reshape(x)": lambda x: x.reshape(-1, 2),
    "r = f32[2,<=12] reshape(x)": lambda x: x.reshape(2, 2 * len(x)),
    "r = f32[1,<=6,1,4] reshape(x)": lambda x: x[None, :, None],
    "r = f32[<=6,2] slice(x), slice={[0:6], [1:3]}": lambda x: x[:, 1:3],
    "r = f32[<=9,4] pad(x, zero), padding=1_2x0_0": lambda x: np.pad(x, [(1, 2), (0, 0)]),
    "r = f32[<=4,4] pad(x, zero), padding=-2_0x0_0": lambda x: x[2:],
    "r = f32[2,<=6,4] broadcast(x), dimensions={1,2}": lambda x: np.stack([x, x]),
    "r = f32[<=6,2] dynamic-slice(x, one, one), dynamic_slice_sizes={6,2}": lambda x: x[:, 1:3],
    "r = f32[<=6,4] reduce-window(x, zero), window={size=6x1 pad=5_0x0_0}, to_apply=add": lambda x: x.cumsum(
        0
    ),
    # A static dimension of the bound's size follows the one that varies.
    "i = f32[6,4] iota(), iota_dimension=0\n r = f32[6,4] add(i, x)": lambda x: (
        x + np.arange(len(x))[:, None]
    ),
    "u = f32[1,4] broadcast(zero), dimensions={}\n r = f32[<=6,4] dynamic-update-slice(x, u, one, one)": (
        lambda x: np.where(np.arange(len(x))[:, None] == 1, 0, x)
    ),
    """i = s32[2] constant({3, 0})
    r = f32[<=6,2] gather(x, i), offset_dims={0}, collapsed_slice_dims={1}, start_index_map={1},
        index_vector_dim=1, slice_sizes={6,1}""": lambda x: x[:, [3, 0]],
    """i = s32[6] constant({1, 0, 1, 1, 0, 1})
    z = f32[2,4] broadcast(zero), dimensions={}
    r = f32[2,4] scatter(z, i, x), update_window_dims={1}, inserted_window_dims={0},
        scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply=add""": (
        lambda x: np.eye(2)[[1, 0, 1, 1, 0, 1][: len(x)]].T @ x
    ),
    """n = s32[] get-dimension-size(x), dimensions={0}
    t = f32[4,<=6] transpose(x), dimensions={1,0}
    r = f32[<=12,2] dynamic-reshape(t, s32[] add(n, n), s32[] add(one, one))""": lambda x: x.T.reshape(-1, 2),
    """p = (f32[6,4], s32[], s32[]) custom-call(x), custom_call_target="PadToStatic"
    y = f32[6,4] negate(p#0)
    r = f32[<=6,4] custom-call(y, p#1, p#2), custom_call_target="SliceToDynamic" """: lambda x: -x,
}


@pytest.mark.parametrize("lines", OPS)
def test_an_op_at_every_size(lines):
    text = module(MATRIX + lines, ADD, LESS)
    parsed = hlow.parse(text)
    verify(parsed)
    assert str(hlow.parse(str(parsed))) == str(parsed)
    assert checks(text) == 0
    run = hlow.compile(text, "reference")
    for rows in (0, 1, 3, 6):
        x = values(rows, 4)
        assert_equal(run(x), OPS[lines](x))


@pytest.mark.parametrize("seed", range(25))
def test_any_program_means_the_same_at_its_bounds(seed):
    case = random_case(seed)
    every_axis = {(n, 0, axis) for n, x in enumerate(case.module.entry.parameters) for axis in range(x.rank)}
    results = hlow.compile(with_sizes(case.module, every_axis), "reference")(*case.arguments)
    case.check(results if isinstance(results, tuple) else (results,))


def test_a_proto_gives_the_same_module_as_its_text():
    text = module(MATRIX + "r = f32[2,<=12] reshape(x)")
    proto = _hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto()
    assert (
        str(hlow.parse(proto).entry.root.shape) == str(hlow.parse(text).entry.root.shape) == "f32[2,2*x_dim0]"
    )


def test_a_size_above_its_bound_is_refused():
    with pytest.raises(HlowError, match="x_dim0 7, but it must be at most 6"):
        hlow.compile(module(MATRIX + "r = f32[<=6,4] negate(x)"))(values(7, 4))


def test_arguments_that_must_be_equally_long_get_one_symbol():
    text = "x = f32[<=6] parameter(0)\n y = f32[<=6] parameter(1)\n r = f32[<=6] add(x, y)"
    assert checks(text) == 0
    add, x = hlow.compile(text), values(4)
    assert_equal(add(x, x), 2 * x)
    with pytest.raises(HlowError, match="x_dim0 = 4"):
        add(x, x[:3])


SET = """x = f32[6] parameter(0)
n = s32[] parameter(1)
some = f32[<=6] set-dimension-size(x, n), dimensions={0}
"""


def test_a_result_has_the_size_that_the_data_sets():
    run, x = hlow.compile(SET + "r = f32[<=12] concatenate(some, x), dimensions={0}"), values(6)
    for count in (0, 2, 6):
        assert_equal(run(x, count), np.concatenate([x[:count], x]))
    for count in (-1, 7):
        with pytest.raises(HlowError):
            run(x, count)


def test_one_count_sets_one_size():
    text = SET + "i = f32[6] iota(), iota_dimension=0\n"
    text += "j = f32[<=6] set-dimension-size(i, n), dimensions={0}\n r = f32[<=6] add(some, j)"
    nodes = hlow.parse(text).nodes
    assert [node.op for node in nodes].count(ops.SET_DIMENSION_SIZE) == 1 and checks(text) == 0
    assert all(node.dims != (6,) for node in nodes if node.op is ops.IOTA)  # It is made at the real size.


def test_sizes_from_the_data_are_checked_where_they_must_be_equal():
    text = SET + "m = s32[] parameter(2)\n more = f32[<=6] set-dimension-size(x, m), dimensions={0}\n"
    run, x = hlow.compile(text + "sum = f32[<=6] add(some, more)"), values(6)
    assert_equal(run(x, 3, 3), 2 * x[:3])
    with pytest.raises(HlowError, match="sum: the sizes some_size and more_size must be equal"):
        run(x, 3, 4)


def test_setting_a_size_to_the_bound_gives_the_elements_back():
    text = SET + "all = f32[6] set-dimension-size(some, s32[] constant(6)), dimensions={0}"
    x = values(6)
    assert_equal(hlow.compile(text, "reference")(x, 2), x)


LOOP = """
more {
  s = (f32[<=6], s32[]) parameter(0)
  ROOT r = pred[] compare(s#1, s32[] constant(0)), direction=GT
}
body {
  s = (f32[<=6], s32[]) parameter(0)
  one = s32[] constant(1)
  n = s32[] get-dimension-size(s#0), dimensions={0}
  back = f32[<=6] reverse(s#0), dimensions={0}
  y = f32[<=6] set-dimension-size(back, SIZE), dimensions={0}
  ROOT r = (f32[<=6], s32[]) tuple(y, s32[] subtract(s#1, one))
}
ENTRY main {
  x = f32[<=6] parameter(0)
  trips = s32[] parameter(1)
  done = (f32[<=6], s32[]) while((f32[<=6], s32[]) tuple(x, trips)), condition=more, body=body
  ROOT r = f32[<=6] get-tuple-element(done), index=0
}"""


def test_a_loop_that_keeps_a_size_keeps_its_symbol():
    text, x = LOOP.replace("SIZE", "n"), values(4)
    assert str(hlow.parse(text).entry.root.shape) == "f32[x_dim0]"
    assert_equal(hlow.compile(text)(x, 3), x[::-1])


def test_a_loop_may_change_a_size():
    run, x = hlow.compile(LOOP.replace("SIZE", "s32[] subtract(n, one)")), values(5)
    assert_equal(run(x, 0), x)
    assert_equal(run(x, 2), x[::-1][:-1][::-1][:-1])
    with pytest.raises(HlowError, match="from 0 to its bound"):
        run(x, 6)


def test_branches_and_calls_may_give_other_sizes():
    whole = "whole {\n s = (f32[6], s32[]) parameter(0)\n ROOT r = f32[6] negate(s#0)\n}\n"
    cut = f"cut {{\n{SET}}}\n"
    part = "part {\n s = (f32[6], s32[]) parameter(0)\n ROOT r = f32[<=6] call(s#0, s#1), to_apply=cut\n}\n"
    body = """x = f32[6] parameter(0)
    n = s32[] parameter(1)
    p = pred[] parameter(2)
    s = (f32[6], s32[]) tuple(x, n)
    r = f32[<=6] conditional(p, s, s), true_computation=part, false_computation=whole"""
    run, x = hlow.compile(module(body, whole, cut, part)), values(6)
    assert_equal(run(x, 2, True), x[:2])
    assert_equal(run(x, 9, False), -x)


def test_an_op_with_no_meaning_below_its_bound_still_runs_at_it():
    text, x = "x = f32[<=8] parameter(0)\n r = c64[5] fft(x), fft_type=RFFT, fft_length={8}", values(8)
    assert_equal(hlow.compile(text, "reference")(x), np.fft.rfft(x))
    with pytest.raises(HlowError, match=r"is f32\[8\]"):
        hlow.compile(text, "reference")(x[:7])


def test_same_padding_follows_the_size():
    body = """x = f32[<=7] parameter(0)
    r = f32[<=4] custom-call(x, f32[] constant(-inf)), window={size=3 stride=2},
        called_computations={maximum}, custom_call_target="DynamicReduceWindowSamePadding" """
    run = hlow.compile(module(body, MAX), "reference")
    for size, padding in ((4, (0, 1)), (5, (1, 1)), (7, (1, 1))):
        x = values(size)
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, padding, constant_values=-np.inf), 3)
        assert_equal(run(x), windows[::2].max(1))


def test_dimensions_with_no_bound():
    text = """x = f32[?,3] parameter(0)
    y = f32[?,3] parameter(1)
    w = f32[3,?] parameter(2)
    both = f32[?,3] concatenate(x, f32[?,3] add(x, y)), dimensions={0}
    r = f32[?,?] dot(both, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}"""
    assert str(hlow.parse(text).entry.root.shape) == "f32[2*x_dim0,w_dim1]"
    x, y, w = values(70, 3), values(70, 3), values(3, 2)
    assert_equal(hlow.compile(text, "reference")(x, y, w), np.vstack([x, x + y]) @ w)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("r = f32[?] iota(), iota_dimension=0", "nothing tells its result's size"),
        ("r = f32[?] broadcast(zero), dimensions={}", "nothing tells its result's size"),
        ("r = f32[?] dynamic-reshape(x, one)", "needs a bound"),
        ("r = f32[<=24] dynamic-reshape(x, zero)", "an integer scalar for each dimension"),
        ("r = f32[<=24] dynamic-reshape(x)", "takes 2 arrays"),
        ("r = f32[<=5,4] set-dimension-size(x, one), dimensions={0}", "keeps its operand's bounds"),
        ('r = f32[6,4] custom-call(x), custom_call_target="PadToStatic"', "and its sizes"),
        ('r = f32[<=6,4] custom-call(), custom_call_target="SliceToDynamic"', "must be an array"),
        ('r = s32[] custom-call(x), custom_call_target="get-dimension-size"', "no custom call"),
        ('r = f32[3,4] custom-call(x, zero), custom_call_target="DynamicReduceWindowSamePadding"', "window"),
        ("r = f32[?,5] negate(x)", r"gives f32\[6,4\]"),
    ],
)
def test_refusals(lines, message):
    with pytest.raises(HlowError, match=message):
        hlow.parse(MATRIX + lines)
