"""Custom calls that users register, on the CPU and in the reference evaluator."""

import ctypes
import gc
import threading

import jax
import numpy as np
import pytest

import hlow

both_targets = pytest.mark.parametrize("target", ["cpu", "reference"])
Addresses = ctypes.POINTER(ctypes.c_void_p)
c_function = ctypes.CFUNCTYPE(ctypes.c_int, Addresses, Addresses)
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def one_call(name, result="f32[2,3]", attributes=""):
    return f"""HloModule m
    ENTRY main {{
      x = f32[2,3] parameter(0)
      ROOT the_call = {result} custom-call(x), custom_call_target="{name}"{attributes}
    }}"""


def floats(address):
    return np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_float)), X.shape)


@both_targets
def test_python_function_with_nested_operands_and_results(target):
    def function(pair, empty):
        x, n = pair
        assert not x.flags.writeable and empty.shape == (0, 4)
        return x.T * n, (x.sum().astype(np.float64), empty)

    hlow.register_custom_call("nested", function)
    text = """HloModule m
    ENTRY main {
      x = f32[2,3] parameter(0)
      n = s8[] constant(3)
      empty = f32[0,4] iota(), iota_dimension=1
      pair = (f32[2,3], s8[]) tuple(x, n)
      call = (f32[3,2], (f64[], f32[0,4])) custom-call(pair, empty), custom_call_target="nested"
      scaled = f32[3,2] get-tuple-element(call), index=0
      rest = (f64[], f32[0,4]) get-tuple-element(call), index=1
      total = f64[] get-tuple-element(rest), index=0
      ROOT result = (f32[3,2], f64[]) tuple(scaled, total)
    }"""
    scaled, total = hlow.compile(text, target=target)(X)
    np.testing.assert_array_equal(scaled, 3 * X.T)
    assert total == 15


@both_targets
@pytest.mark.parametrize("by_address", [False, True])
def test_c_function(target, by_address):
    @c_function
    def double(operands, results):
        floats(results[0])[...] = 2 * floats(operands[0])
        return 0

    hlow.register_custom_call("double", ctypes.cast(double, ctypes.c_void_p).value if by_address else double)
    np.testing.assert_array_equal(hlow.compile(one_call("double"), target=target)(X), 2 * X)


@both_targets
def test_an_aliased_result_starts_out_as_its_operand(target):
    @c_function
    def increment(operands, results):
        floats(results[0])[0, 0] += 1
        return 0

    hlow.register_custom_call("increment", increment)
    text = one_call("increment", attributes=", output_to_operand_aliasing={{}: (0, {})}")
    x = X.copy()
    np.testing.assert_array_equal(hlow.compile(text, target=target)(x), [[1, 1, 2], [3, 4, 5]])
    np.testing.assert_array_equal(x, X)


@both_targets
def test_a_nonzero_status_is_an_error(target):
    hlow.register_custom_call("refuse", c_function(lambda operands, results: 7))
    with pytest.raises(hlow.HlowError, match="'refuse'.* status 7"):
        hlow.compile(one_call("refuse"), target=target)(X)


@both_targets
@pytest.mark.parametrize(
    ("result", "shape", "message"),
    [
        (X.T, "f32[2,3]", r"float32\[3, 2\] for f32\[2,3\]"),
        (X.astype(np.float64), "f32[2,3]", "float64"),
        (None, "f32[2,3]", "NoneType"),
        ((X,), "(f32[2,3], f32[2,3])", "1 values"),
        (X, "(f32[3], f32[3])", "ndarray"),
    ],
)
def test_a_wrong_result_is_an_error(target, result, shape, message):
    hlow.register_custom_call("wrong", lambda x: result)
    with pytest.raises(hlow.HlowError, match=f"'wrong'.* returned .*{message}"):
        hlow.compile(one_call("wrong", shape), target=target)(X)


EFFECTS = """HloModule m
more {
  i = s32[] parameter(0)
  limit = s32[] constant(3)
  ROOT below = pred[] compare(i, limit), direction=LT
}
step {
  i = s32[] parameter(0)
  one = s32[] constant(1)
  invariant = s32[] constant(-1)
  first = () custom-call(i), custom_call_target="log", custom_call_has_side_effect=true
  second = () custom-call(invariant), custom_call_target="log", custom_call_has_side_effect=true
  ROOT next = s32[] add(i, one)
}
ENTRY main {
  x = s32[] parameter(0)
  zero = s32[] constant(0)
  square = s32[] multiply(x, x)
  early = () custom-call(square), custom_call_target="log", custom_call_has_side_effect=true
  once = () custom-call(x), custom_call_target="log", custom_call_has_side_effect=true
  twice = () custom-call(x), custom_call_target="log", custom_call_has_side_effect=true
  unused = s32[] while(zero), condition=more, body=step
  late = () custom-call(zero), custom_call_target="log", custom_call_has_side_effect=true
  ROOT result = s32[] negate(x)
}"""


@both_targets
def test_effects_run_once_each_and_in_order(target):
    log = []
    hlow.register_custom_call("log", log.append)
    assert hlow.compile(EFFECTS, target=target)(np.int32(7)) == -7
    assert log == [49, 7, 7, 0, -1, 1, -1, 2, -1, 0]


@both_targets
def test_an_exception_stops_the_program_and_the_next_run_is_clean(target):
    log, forbidden = [], [1]

    def function(x):
        if x in forbidden:
            raise ValueError("not that one")
        log.append(x)

    hlow.register_custom_call("log", function)
    program = hlow.compile(EFFECTS, target=target)
    with pytest.raises(hlow.HlowError, match="'log'.*ValueError: not that one") as caught:
        program(np.int32(7))
    assert isinstance(caught.value.__cause__, ValueError)
    assert log == [49, 7, 7, 0, -1]
    forbidden.clear()
    assert program(np.int32(7)) == -7


@both_targets
def test_an_interrupt_stays_an_interrupt(target):
    def function(x):
        raise KeyboardInterrupt

    hlow.register_custom_call("interrupted", function)
    with pytest.raises(KeyboardInterrupt):
        hlow.compile(one_call("interrupted"), target=target)(X)


@both_targets
def test_tokens_need_no_value(target):
    hlow.register_custom_call("ordered", lambda token, x: (None, x + 1))
    text = """HloModule m
    ENTRY main {
      x = f32[2,3] parameter(0)
      start = token[] after-all()
      call = (token[], f32[2,3]) custom-call(start, x), custom_call_target="ordered"
      ROOT result = f32[2,3] get-tuple-element(call), index=1
    }"""
    np.testing.assert_array_equal(hlow.compile(text, target=target)(X), X + 1)


@both_targets
def test_a_program_keeps_the_function_that_it_was_compiled_with(target):
    hlow.register_custom_call("changing", lambda x: x + 1)
    old = hlow.compile(one_call("changing"), target=target)
    hlow.register_custom_call("changing", lambda x: x + 2)
    new = hlow.compile(one_call("changing"), target=target)
    gc.collect()
    np.testing.assert_array_equal([old(X), new(X)], [X + 1, X + 2])


def test_a_function_runs_on_the_callers_thread_and_may_call_hlow():
    threads = []
    hlow.register_custom_call("inner", lambda x: threads.append(threading.get_ident()) or -x)
    hlow.register_custom_call("outer", hlow.compile(one_call("inner")))
    np.testing.assert_array_equal(hlow.compile(one_call("outer"))(X), -X)
    assert threads == [threading.get_ident()]


def test_unknown_targets_are_all_named_when_compiling():
    text = one_call("unknown_one").replace("ROOT", "")[:-1]
    text += 'ROOT other = f32[] custom-call(the_call), custom_call_target="unknown_two" }'
    with pytest.raises(hlow.HlowError, match="(?s)unknown_one.*unknown_two"):
        hlow.compile(text)


@pytest.mark.parametrize(
    ("name", "function"),
    [("", abs), (1, abs), ("f", 0), ("f", -1), ("f", True), ("f", "abs"), ("lapack_dpotrf_ffi", abs)],
)
def test_a_bad_registration_is_refused(name, function):
    with pytest.raises(hlow.HlowError):
        hlow.register_custom_call(name, function)


def with_attributes(name, target, dialect="stablehlo", **attributes):
    call = jax.ffi.ffi_call(name, jax.ShapeDtypeStruct(X.shape, X.dtype))
    return hlow.compile(jax.jit(lambda x: call(x, **attributes)).lower(X).as_text(dialect), target)(X)


@both_targets
@pytest.mark.parametrize("dialect", ["stablehlo", "hlo"])
def test_attributes_arrive_as_they_were_given(target, dialect):
    given = {
        **{
            "count": -1,
            "rate": 0.1,
            "on": True,
            "text": 'hé"\n}',
            "nested": {"z": 1, "y": np.float32("inf")},
        },
        **{"f32": np.float32(0.1), "f16": np.float16(3), "u8": np.uint8(200), "u64": np.uint64(2**62)},
        **{"few": np.arange(3, dtype=np.int32), "many": np.arange(120, dtype=np.float32) / 7},
        **{
            "same": np.ones((2, 2), np.float32),
            "wide": np.arange(2),
            "none": np.arange(0),
            "flags": np.arange(120) % 3 == 0,
        },
    }
    got = {}
    hlow.register_custom_call("keep", lambda x, **attributes: got.update(attributes) or x)
    with_attributes("keep", target, dialect, **given)
    assert jax.tree.structure(got) == jax.tree.structure(given)
    for value, want in zip(jax.tree.leaves(got), jax.tree.leaves(given)):
        assert type(value) is type(want)
        np.testing.assert_array_equal(value, want, strict=True)


@both_targets
def test_which_python_functions_get_attributes(target):
    hlow.register_custom_call("scale", lambda x, factor=1: x * factor)
    np.testing.assert_array_equal(with_attributes("scale", target, factor=3.0), X * 3)
    with pytest.raises(hlow.HlowError, match="unexpected keyword argument 'factr'"):
        with_attributes("scale", target, factr=3.0)
    np.testing.assert_array_equal(
        hlow.compile(one_call("scale", attributes=', backend_config="2"'), target)(X), X
    )
    hlow.register_custom_call("scale", lambda x, backend_config: x * int(backend_config))
    np.testing.assert_array_equal(
        hlow.compile(one_call("scale", attributes=', backend_config="2"'), target)(X), X * 2
    )
    hlow.register_custom_call("scale", lambda x: -x)
    np.testing.assert_array_equal(with_attributes("scale", target, unused=3.0), -X)


@both_targets
def test_a_c_function_finds_attributes_after_its_operands(target):
    @c_function
    def affine(operands, results):
        factor, offset = ctypes.c_float.from_address(operands[1]), ctypes.c_int64.from_address(operands[3])
        floats(results[0])[...] = floats(operands[0]) * factor.value + offset.value
        return ctypes.string_at(operands[2]) != b"exact"

    hlow.register_custom_call("affine", affine)
    got = with_attributes("affine", target, offset=-5, factor=np.float32(3), mode="exact")
    np.testing.assert_array_equal(got, X * 3 - 5)


def test_a_result_with_masked_elements_is_refused():
    hlow.register_custom_call("masked", lambda x: np.ma.masked_less(x, 2))
    with pytest.raises(hlow.HlowError, match="returned a MaskedArray"):
        hlow.compile(one_call("masked"))(X)
