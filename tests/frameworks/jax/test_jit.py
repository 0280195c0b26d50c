import copy
import functools
import gc
import itertools
import pickle
import re
import runpy
import subprocess
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ROOT

import hlow

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def agrees(function, *args, options=None, **kwargs):
    ours, theirs = (jit(function, **options or {})(*args, **kwargs) for jit in (hlow.jit, jax.jit))
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for actual, expected in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs)):
        np.testing.assert_array_equal(actual, np.asarray(expected), strict=True)


def test_pytrees_keywords_and_unused_arguments():
    def f(tree, unused, *, scale):
        return {"sum": tree["a"] + tree["b"][0] * scale, "same": (tree["a"], None), "constant": 3}

    agrees(f, {"a": jnp.asarray(X), "b": [X[::-1], None]}, np.ones(4), scale=2)


@pytest.mark.parametrize("result", [None, (), (1.5,)])
def test_few_arguments_and_results(result):
    agrees(lambda: result)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    "value", [2, 2.5, True, 1j, np.float64(2.5), np.int8(3), np.full(3, 0.5), np.arange(3), jnp.asarray(2.0)]
)
def test_scalars_weak_types_and_wide_arrays_promote_as_in_jax(value, x64):
    with jax.enable_x64(x64):
        agrees(lambda x, y: (x * y, y), X.astype(jnp.bfloat16), value)


def test_one_trace_for_each_signature():
    traces = []
    f = hlow.jit(lambda x: traces.append(x.dtype) or x + 1)
    for x in X, jnp.asarray(X), X.astype(np.float64), f(X):
        np.testing.assert_array_equal(f(x), np.asarray(x) + 1)
    assert traces == [np.float32]
    with jax.enable_x64(True):
        assert f(X.astype(np.float64)).dtype == np.float64
    assert f(X[0]).shape == (3,) and len(traces) == 3


def python_calls(function, *args, **kwargs):
    function(*args, **kwargs)
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    function(*args, **kwargs)
    sys.setprofile(None)
    return events.count("call")


@pytest.mark.parametrize("make", [np.array, jnp.array])
def test_a_call_runs_a_few_python_functions_however_many_arrays_it_has(make):
    f, calls = hlow.jit(lambda tree: jax.tree.map(jnp.negative, tree)), set()
    gc.collect()  # JAX has a Python hook on collections.
    gc.disable()
    try:
        for count in 1, 30:
            calls.add(python_calls(f, tree={n: make(X) for n in range(count)}))
    finally:
        gc.enable()
    assert len(calls) == 1 and calls.pop() <= 4


def test_one_program_takes_every_form_of_its_arguments_in_any_order():
    f, expected = hlow.jit(lambda x, y: x - 2 * y), -X
    forms = [X, jnp.asarray(X), np.asfortranarray(X), X.astype(np.float64), pickle.loads(pickle.dumps(X))]
    for x, y in [*itertools.product(forms, repeat=2)] * 2:
        np.testing.assert_array_equal(f(x, y), expected, strict=True)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.float16, np.complex64, jnp.bfloat16, jnp.int4])
@pytest.mark.parametrize("shape", [(), (0, 2), (3,)])
def test_jax_arrays_of_each_kind_are_read(dtype, shape):
    agrees(lambda x: x, jnp.ones(shape, dtype))


def test_jax_arrays_that_are_not_one_dense_block_are_gathered():
    script = """if True:
        import jax, numpy as np, hlow
        from jax.experimental.layout import Format, Layout
        jax.config.update("jax_num_cpu_devices", 2)
        x, same = np.arange(6, dtype=np.float32).reshape(2, 3), hlow.jit(lambda x: x)
        by_columns = Format(Layout(major_to_minor=(1, 0)), jax.device_put(x).sharding)
        by_rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "rows"), jax.P("rows"))
        for place in None, by_columns, by_rows:
            np.testing.assert_array_equal(same(jax.device_put(x, place)), x)
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_jax_array_is_waited_for():
    slow, same = jax.jit(lambda x: jax.lax.fori_loop(0, 200, lambda _, x: x + 1, x)), hlow.jit(lambda x: x)
    same(x := jnp.zeros(100_000))
    assert (same(slow(x)) == 200).all()


def test_a_call_lets_go_of_jax_arrays_even_if_it_fails():
    f, x, deleted = hlow.jit(jnp.add), jnp.array(X), jnp.array(X)
    references = sys.getrefcount(x)
    f(x, deleted)
    deleted.delete()
    with pytest.raises(hlow.HlowError, match="cannot read.*deleted"):
        f(x, deleted)
    gc.collect()
    assert sys.getrefcount(x) == references


@pytest.mark.parametrize("options", [{"static_argnums": 1}, {"static_argnames": "axis"}])
def test_static_arguments_by_position_and_keyword(options):
    agrees(lambda x, axis: x.sum(axis), X, 0, options=options)
    agrees(lambda x, axis: x.sum(axis), X, axis=1, options=options)


def test_a_negative_number_counts_from_the_last_parameter():
    total = hlow.jit(lambda x, axis=0: x.sum(axis), static_argnums=-1)
    np.testing.assert_array_equal(total(X), X.sum(0))
    np.testing.assert_array_equal(total(X, axis=1), X.sum(1))


def test_equal_static_values_of_different_types_are_told_apart():
    f = hlow.jit(lambda x, value: jnp.asarray(value), static_argnums=-1)
    assert [f(X, value).dtype for value in (1, 1.0, True)] == [np.int32, np.float32, bool]


def test_decorators_methods_and_nesting():
    @hlow.jit(static_argnames="power", threads=1)
    def inner(x, power):
        return x**power

    class Model:
        scale = 3

        @functools.partial(hlow.jit, static_argnums=0, target="reference")
        def slope(self, x):
            return jax.grad(lambda x: inner(x, 2).sum() * self.scale)(x)

    np.testing.assert_array_equal(Model().slope(X), 6 * X)
    assert inner.__name__ == "inner"


def test_a_nested_function_sees_numpy_arguments_as_jax_arrays():
    clear = hlow.jit(lambda table, row: table.at[row].set(0))
    np.testing.assert_array_equal(hlow.jit(lambda row: clear(X, row))(1), clear(X, 1))


def test_a_model_that_holds_a_compiled_function_can_be_copied():
    model = {"step": hlow.jit(jnp.negative)}
    model["step"](X)
    np.testing.assert_array_equal(copy.deepcopy(model)["step"](X), -X)


def test_an_error_in_tracing_names_the_users_file():
    with pytest.raises(jax.errors.TracerBoolConversionError, match=r"<lambda> at \S*test_jit.py"):
        hlow.jit(lambda x, flag: x if flag else -x)(X, True)


def test_jax_is_not_needed_until_jit_is_called():
    script = "import sys; sys.modules['jax'] = None; from hlow import *; print('imported'); jit(abs)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "imported\n" and done.stderr.endswith("install hlow[jax]\n")


def test_typed_keys_go_in_and_come_out():
    def f(key):
        key, other = jax.random.split(key)
        return key, jax.random.bits(other, (5,))

    (key, bits), (expected_key, expected_bits) = hlow.jit(f)(jax.random.key(1)), f(jax.random.key(1))
    assert key == expected_key
    np.testing.assert_array_equal(bits, expected_bits)


def test_closed_over_constants():
    table, other, key = np.arange(3000.0), jnp.arange(3000), jax.random.split(jax.random.key(2), 50)
    agrees(
        lambda i: (jnp.asarray(table)[i] + other[i], jax.random.bits(key[i])),
        7,
        options={"donate_argnums": 0},
    )


def test_gradients_with_respect_to_integers():
    assert hlow.jit(jax.grad(lambda n, x: n * x, allow_int=True))(2, 3.0).dtype == jax.dtypes.float0


SIZE = 10_000  # enough for donation to reuse memory
TARGETS = ["cpu", "reference", "cuda:sm_90+sim"]


@functools.cache
def marker(target="cpu"):
    return hlow.jit(
        lambda state, i: jax.tree.map(lambda x: x.at[i].add(1), state), donate_argnums=0, target=target
    )


def zeros(dtype=np.float32):
    return np.zeros(4 * SIZE // np.dtype(dtype).itemsize, dtype)


def address(array):
    return array.ctypes.data if isinstance(array, np.ndarray) else array.address


@pytest.mark.parametrize("make", [np.array, jnp.array, hlow.jit(jnp.copy)])
def test_donation_overwrites_only_earlier_results(make):
    start = make(zeros())
    state = marker()(start, 0)
    place = address(state)
    state = marker()(state, 1)
    np.testing.assert_array_equal(state, np.arange(SIZE) < 2)
    assert address(state) == place and not start.any()


class Decoder:
    def __init__(self, step, cache):
        self.step, self.cache = step, cache

    def directly(self, i):
        self.cache = self.step(self.cache, i)

    def in_a_tree(self, i):
        self.cache = self.step({"layers": [self.cache]}, i)["layers"][0]

    def through_a_function(self, i):
        def decode(cache):
            return self.step(cache, i)

        self.cache = decode(self.cache)

    def by_keyword(self, i):
        self.cache = self.step(state=self.cache, i=i)


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90+sim"])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("way", ["directly", "in_a_tree", "through_a_function", "by_keyword"])
def test_a_loop_updates_its_cache_in_place(way, dtype, target):
    decoder, places = Decoder(marker(target), zeros(dtype)), set()
    for i in range(5):
        getattr(decoder, way)(i)
        places.add(address(decoder.cache))
    assert len(places) == 1
    assert np.flatnonzero(np.asarray(decoder.cache)).tolist() == [0, 1, 2, 3, 4]


USES = [str, float, pickle.dumps, lambda x: x + 1, lambda x: x == 1, lambda x: x.sum() * 2, hlow.jit(abs)]


@pytest.mark.parametrize("target", TARGETS)
def test_a_donated_result_that_is_still_named_fails_on_use(target):
    params = marker(target)({"w": zeros()}, 0)
    best = params
    params = marker(target)(params, 1)
    for use in USES:
        with pytest.raises(hlow.HlowError, match="deleted: it was donated"):
            use(np.asarray(best["w"]))
    with pytest.raises(hlow.HlowError, match="deleted: it was donated"):
        marker(target)(best, 2)
    np.testing.assert_array_equal(params["w"], np.arange(SIZE) < 2)


def as_tensor(array):
    import torch

    return torch.from_numpy(array)


@pytest.mark.parametrize(
    "share", [lambda x: x[:][:], memoryview, np.from_dlpack, jnp.asarray, jax.device_put, as_tensor]
)
@pytest.mark.parametrize("size", [4, SIZE])
def test_donation_spares_what_shares_a_results_memory(size, share):
    state = marker()(np.zeros(size, np.float32), 0)
    kept = share(state)
    for i in 1, 2:
        state = marker()(state, i)
    np.testing.assert_array_equal(np.asarray(kept), np.arange(size) < 1)
    np.testing.assert_array_equal(state, np.arange(size) < 3)


@pytest.mark.parametrize("share", [lambda x: x[:], jax.device_put, as_tensor, np.ctypeslib.as_ctypes])
def test_nor_does_a_closure_or_a_temporary_hide_what_shares_it(share):
    step = marker()
    state, table = step(zeros(), 0), {"state": step(zeros(), 0)}
    kept = [share(state), share(table["state"])]

    def train():
        nonlocal state
        state = step(state, 1)

    train()
    table["state"] = step(table.pop("state"), 1)
    np.testing.assert_array_equal(list(map(np.asarray, kept)), [np.arange(SIZE) < 1] * 2)
    np.testing.assert_array_equal([state, table["state"]], [np.arange(SIZE) < 2] * 2)
    place = address(state)
    train()
    assert address(state) == place


def test_a_large_tree_is_updated_in_place():
    step = marker()
    state = step({n: {"layer": [zeros()]} for n in range(100)}, 0)
    places = list(map(address, jax.tree.leaves(state)))
    assert list(map(address, jax.tree.leaves(step(state, 1)))) == places


def test_donation_keeps_no_variable_of_the_caller_alive():
    data, state = np.zeros(3), marker()(zeros(), 0)
    watched = weakref.ref(data)
    state = marker()(state, 1)
    del data
    assert watched() is None


def test_a_refused_call_leaves_its_donated_argument():
    state = marker()(zeros(), 0)
    with pytest.raises(hlow.HlowError, match="cannot read"):
        marker()(state, 2**40)
    np.testing.assert_array_equal(state, np.arange(SIZE) < 1)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("size", [6, SIZE])
def test_a_donated_array_may_be_passed_twice(size, target):
    f = hlow.jit(lambda x, y: x + y[::-1], donate_argnames="x", target=target)
    x = np.arange(size, dtype=np.float32)
    once = f(x, x * x)
    np.testing.assert_array_equal(f(once, once), (x + x[::-1] ** 2) + (x[::-1] + x**2))


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90+sim"])
@pytest.mark.parametrize(
    "setting, bad, message",
    [(jax.debug_nans, -1, r"\(nan\) encountered in log"), (jax.debug_infs, 0, r"\(inf\) encountered in log")],
)
def test_debug_settings_name_the_operation(setting, bad, message, target):
    f = hlow.jit(lambda x, n: (n, jnp.log(x) * 2), donate_argnums=0, target=target)
    assert not np.isfinite(f(np.float32([1, bad]), 1)[1]).all()
    with setting(True):
        np.testing.assert_array_equal(f(np.float32([1, 1]), 1)[1], 0)
        with pytest.raises(FloatingPointError, match=message):
            f(np.float32([1, bad]), 1)


@pytest.mark.parametrize("transform", [jax.grad, jax.vmap, jax.jit])
def test_outer_transformations_are_refused(transform):
    for function in hlow.jit(jnp.sum), lambda x: hlow.jit(lambda: x.sum())():
        with pytest.raises(hlow.HlowError, match="outermost"):
            transform(function)(X)


@pytest.mark.parametrize(
    "action, message",
    [
        (lambda: hlow.jit(3), "takes a function"),
        (lambda: hlow.jit(lambda x: x)("text"), "static_argnums"),
        (lambda: hlow.jit(lambda x: x)(np.ma.masked_less(X, 2)), "mask of a masked array"),
        (lambda: hlow.jit(lambda x: x)(2**40), "int"),
        (lambda: hlow.jit(lambda x: 1, static_argnums=0)([]), "hashable"),
        (lambda: hlow.jit(lambda x: x, static_argnums=1), "no parameter 1"),
        (lambda: hlow.jit(lambda x: x, static_argnums="x"), "one int or several"),
        (lambda: hlow.jit(lambda x: x, donate_argnames="y"), "no parameter 'y'"),
        (lambda: hlow.jit(lambda x: x, static_argnums=0, donate_argnums=0), "both"),
        (lambda: hlow.jit(lambda x: jax.debug.print("{}", x))(X), "side effects"),
        (lambda: hlow.jit(lambda x: jax.pure_callback(np.sin, x, x))(X), "callbacks"),
        (lambda: hlow.jit(lambda x: x[...])(jax.new_ref(jnp.ones(2))), "a Ref is not one"),
        (lambda: hlow.jit(lambda x: x)(jax.ShapeDtypeStruct((), "f")), "a ShapeDtypeStruct is not one"),
        (lambda: hlow.jit(lambda x: x, target="abacus")(X), "unknown target"),
    ],
)
def test_mistakes_are_named(action, message):
    with pytest.raises(hlow.HlowError, match=message):
        action()


def test_the_examples_of_the_jax_page_run(tmp_path):
    page = (ROOT / "docs/jax.md").read_text()
    (tmp_path / "page.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    names = runpy.run_path(str(tmp_path / "page.py"))
    np.testing.assert_allclose(names["softmax"](np.ones((3, 4), np.float32)), 0.25)
    np.testing.assert_allclose(names["weights"]["matrix"], 1 / 8, rtol=1e-3)
