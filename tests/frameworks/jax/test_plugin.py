"""The plug-in, as a second platform of this process."""

import ctypes
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify, io_callback, layout, sparse
from numpy.testing import assert_allclose, assert_array_equal

from hlow.frameworks.jax import internals
from hlow.frameworks.jax.pjrt import abi, client, slot_names, table
from hlow.hlo import dtypes

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def on_hlow(plugin_device):
    with jax.default_device(plugin_device):
        yield


def aligned(values, offset=0):
    memory = np.zeros(values.nbytes + 128, np.uint8)
    start = -memory.ctypes.data % 64 + offset
    array = memory[start : start + values.nbytes].view(values.dtype)
    array[:] = values
    return array


increment = jax.jit(lambda x, *others: x + 1 + sum(others), donate_argnums=0)


def test_transformations_compose(plugin_device):
    def loss(w, xs):
        return jax.lax.scan(lambda total, x: (total + jnp.sin(w * x), None), 0.0, xs)[0]

    ws, xs = np.float32([0.5, 2]), np.arange(5, dtype=np.float32)
    result = jax.jit(jax.vmap(jax.grad(loss), (0, None)))(ws, xs)
    assert result.device == plugin_device
    assert_allclose(result, (xs * np.cos(np.outer(ws, xs))).sum(1), rtol=1e-5)


@pytest.mark.parametrize("name", [name for name in dtypes.BY_NAME if name != "token" and name[:2] != "f6"])
def test_every_type_goes_there_and_back(name):
    values = np.array([[1, -1, 1], [-2, 1, 1]] if name[0] == "s" else [[1, 2, 1], [2, 1, 1]])
    values = values.astype(dtypes.BY_NAME[name].numpy)
    with jax.enable_x64(True):
        for view in (values, values.T, values[::-1], values[:0], np.broadcast_to(values[0], (2, 3))):
            result = np.asarray(jax.device_put(view))
            assert (result.dtype, result.tolist()) == (view.dtype, view.tolist())


def test_numpy_shares_memory_as_it_does_with_xla():
    source = aligned(np.arange(4, dtype=np.float32))
    owner, x = weakref.ref(source.base), jax.device_put(source)
    assert np.shares_memory(np.asarray(x), source)
    del source
    gc.collect()
    assert owner() is not None
    del x
    jax.device_put(np.ones(1)), gc.collect()
    assert owner() is None

    refilled = aligned(np.arange(4, dtype=np.float32), offset=16)
    x = jax.device_put(refilled)
    refilled[:] = 7
    y = x + 1
    view = np.asarray(y)
    assert view.ctypes.data == y.unsafe_buffer_pointer()
    y.delete()
    _ = [x + 5 for _ in range(8)]
    assert_array_equal(view, [1, 2, 3, 4])


def test_dlpack_imports_copy_only_if_they_may(plugin_device):
    odd = aligned(np.arange(4, dtype=np.float32), offset=2)
    assert_array_equal(jnp.from_dlpack(odd, device=plugin_device), odd)
    with pytest.raises(ValueError, match="requires a copy"):
        jnp.from_dlpack(odd, device=plugin_device, copy=False)


def test_dlpack_exports_without_a_copy():
    x = jnp.arange(6.0).reshape(2, 3)
    assert np.from_dlpack(x).ctypes.data == x.unsafe_buffer_pointer()
    assert_array_equal(np.from_dlpack(x), [[0, 1, 2], [3, 4, 5]])


@pytest.mark.parametrize("name", ["float32", "bfloat16", "bool"])
def test_dlpack_serves_old_consumers_and_narrow_types(name):
    import torch

    x = jnp.arange(3).astype(name)
    for tensor in torch.from_dlpack(x.__dlpack__()), torch.from_dlpack(x):
        assert (tensor.dtype, tensor.tolist()) == (
            getattr(torch, name),
            np.arange(3).astype(x.dtype).tolist(),
        )
        assert tensor.data_ptr() == x.unsafe_buffer_pointer()
    assert torch.from_dlpack(x.__dlpack__(copy=True)).data_ptr() != x.unsafe_buffer_pointer()


def test_layouts_are_those_of_xla():
    def layouts(device):
        arguments = jax.device_put([np.ones(shape, "f") for shape in [(), (2,), (2, 3, 4)]], device)
        compiled = jax.jit(lambda *arrays: [x.T + 1 for x in arrays]).lower(*arguments).compile()
        formats = *compiled.input_formats[0], *compiled.output_formats, *(x.format for x in arguments)
        return [each.layout for each in formats]

    assert layouts(jnp.ones(1).device) == layouts(jax.devices("cpu")[0])


@pytest.mark.parametrize("order", [(2, 1, 0), (1, 2, 0), (0, 1, 2)])
def test_an_array_may_lie_in_another_order(order):
    values = np.arange(24, dtype="f").reshape(2, 3, 4)
    wanted = layout.Format(layout.Layout(order), jnp.ones(1).sharding)
    x = jax.device_put(values, wanted)
    y = jax.jit(lambda x: x * 2, out_shardings=wanted, donate_argnums=0)(jax.device_put(values, wanted))
    for array, expected in (x, values), (y, values * 2):
        assert array.format.layout.major_to_minor == order
        stored = np.ctypeslib.as_array((ctypes.c_float * 24).from_address(array.unsafe_buffer_pointer()))
        assert_array_equal(stored, expected.transpose(order).ravel())
        for seen in np.asarray(array), jax.device_get(array), array + 0, np.from_dlpack(array):
            assert_array_equal(seen, expected)


def table_function(handle, number, result, *parameters):
    """A function of the table that a handle starts with, after the table's three words of header."""
    address = table.words_at(table.words_at(handle)[0])[3 + number]
    return ctypes.CFUNCTYPE(result, *[ctypes.c_void_p] * (1 + len(parameters)))(address)(handle, *parameters)


def test_an_error_answers_through_its_own_table():
    slot = table._library().address(abi.slot_symbol(slot_names.SLOTS["Client_LookupDevice"]))
    structure = table.Words([0, 0, client.Client().handle, 7, 0])
    error = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(slot)(structure.address)
    message = table.Words([0, 0])
    table_function(error, 1, None, message.address, message.address + 8)
    assert ctypes.string_at(*message.values) == b"hlow: there is no device 7: the plug-in has 1"
    assert table_function(error, 2, ctypes.c_int) == 3  # PJRT_Error_Code_INVALID_ARGUMENT
    table_function(error, 3, None, None, None)
    table_function(error, 0, None)


def test_the_memory_keeps_user_data():
    memory = client.Client().local_devices[0].default_memory
    for key, data in (8, 1), (16, 2), (8, 3):
        table_function(memory, 1, None, key, data, None)
    assert [table_function(memory, 0, ctypes.c_void_p, key) for key in (8, 16, 24)] == [3, 2, None]


def test_an_argument_that_threads_have_shared_is_then_donated_in_place(plugin_device):
    """The threads race for its count of pins only where Python has no GIL."""
    x, total = jnp.arange(4.0) * 1, jax.jit(lambda *terms: sum(terms))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: [total(*[x] * 100) for _ in range(300)][-1], range(4)))
    address = x.unsafe_buffer_pointer()
    assert increment(x).unsafe_buffer_pointer() == address and x.is_deleted()


def test_donation_reuses_memory_and_deletes_the_argument():
    x = jnp.arange(4.0) * 2
    address, y = x.unsafe_buffer_pointer(), increment(x)
    assert x.is_deleted() and y.unsafe_buffer_pointer() == address
    assert_array_equal(y, [1, 3, 5, 7])
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        increment(x)


def test_donation_never_changes_what_others_can_see():
    source = aligned(np.zeros(4, np.float32))
    assert_array_equal(increment(source), 1)
    assert_array_equal(increment(jax.device_put(source)), 1)
    x = jnp.zeros(4) * 2
    view = np.asarray(x)
    assert_array_equal(increment(x), 1)
    assert_array_equal([source, view], 0)
    twice = jnp.arange(100.0) * 1
    assert_array_equal(jax.jit(lambda x, y: x + y[::-1], donate_argnums=0)(twice, twice), 99)


def test_ordered_effects_keep_their_order(capsys):
    def note(x):
        print("io", x)
        return x * 2

    @jax.jit
    def f(x):
        def body(n, x):
            jax.debug.print("before {}", x, ordered=True)
            return io_callback(note, x, x, ordered=True)

        x = jax.lax.fori_loop(0, 2, body, x)
        jax.lax.cond(x > 10, lambda: jax.debug.print("large", ordered=True), lambda: None)
        return x

    assert f(f(1)) == 16
    jax.effects_barrier()
    lines = [f"{word} {x}" for x in (1, 2, 4, 8) for word in ("before", "io")]
    assert capsys.readouterr().out.splitlines() == [*lines, "large"]


def test_each_program_calls_its_own_function_for_as_long_as_it_lives():
    class Scale:
        def __init__(self, factor):
            self.factor = factor

        def __call__(self, x):
            return {"y": np.asarray(x) * self.factor, "n": self.factor}

    def compiled(scale):
        types = {"y": x, "n": jax.ShapeDtypeStruct((), np.int32)}
        return jax.jit(lambda x: jax.pure_callback(scale, types, x)).lower(x).compile()

    x = np.float32([1, 2])
    programs = [compiled(Scale(factor)) for factor in (2, 3)]
    jax.clear_caches(), gc.collect()
    assert [jax.tree.map(lambda x: x.tolist(), f(x)) for f in programs] == [
        {"y": [2, 4], "n": 2},
        {"y": [3, 6], "n": 3},
    ]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: 1 // 0, "ZeroDivisionError"),
        (lambda x: np.zeros(3, "f"), r"Expected: \(2,\), Actual: \(3,\)"),
        (lambda x: np.zeros(2, "i"), "Expected: float32, Actual: int32"),
    ],
)
def test_a_failed_callback_reaches_the_caller(function, message):
    x = jnp.ones(2)
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        jax.jit(lambda x: jax.pure_callback(function, x, x))(x)
    assert_array_equal(x + 1, 2)


def test_sparse_products_and_solves():
    matrix, vector = np.float32([[2, 0, 1], [0, 3, 0], [0, 0, 4]]), np.float32([1, 2, 3])
    rows = sparse.BCSR.fromdense(matrix)
    assert_array_equal(rows @ vector, matrix @ vector)
    assert_allclose(sparse.linalg.spsolve(rows.data, rows.indices, rows.indptr, matrix @ vector), vector)


def test_checkify():
    error, _ = checkify.checkify(jax.jit(lambda x: x[5]), checkify.index_checks)(jnp.ones(3))
    assert "out-of-bounds" in error.get()


def test_a_refusal_names_its_cause():
    with pytest.raises(jax.errors.JaxRuntimeError, match="hlow: unknown custom calls: 'absent'"):
        jax.ffi.ffi_call("absent", jnp.ones(2))(jnp.ones(2))


def test_a_buffer_may_go_while_an_exception_is_pending():
    with pytest.raises(ZeroDivisionError):
        _ = [jnp.ones(3) + 1, 1 // 0]


def test_threads_compile_and_run_at_once(plugin_device):
    def work(size):
        with jax.default_device(plugin_device):
            x = jnp.zeros(size)
            for _ in range(200):
                x = increment(x)
            return x.tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, [1, 2, 3, 3])) == [[200] * size for size in (1, 2, 3, 3)]


def test_a_jax_that_does_not_fit_is_refused(monkeypatch):
    monkeypatch.delattr("jax._src.config.trace_context")
    with pytest.raises(internals.HlowError, match="does not fit jax .*trace_context.* from 0.10.2"):
        internals.trace_settings()
    monkeypatch.setattr(jax, "__version_info__", (0, 9, 0))
    with pytest.raises(internals.HlowError, match="too old"):
        internals.checked_jax()


def test_a_dump_keeps_the_source_lines(tmp_path, monkeypatch):
    x = jnp.ones(3)
    monkeypatch.setenv("HLOW_DUMP", str(tmp_path))
    jax.jit(lambda x: jnp.tanh(x))(x)
    assert any(b"test_plugin.py" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_threads_of_jax_drop_programs_without_waiting_for_the_gil():
    """One that waited at exit would be ended by Python, and JAX would wait for it for ever."""
    libc = ctypes.PyDLL(None)  # keeps the GIL during its calls
    slot = table._library().address(abi.slot_symbol(slot_names.SLOTS["LoadedExecutable_Destroy"]))
    owners = [table.forever(np.zeros(1)) for _ in range(50)]
    records = [table.Words([id(owner)]) for owner in owners]
    structures = [table.Words([0, 0, record.address]) for record in records]
    watched = list(map(weakref.ref, owners))
    del owners
    threads = [ctypes.c_void_p() for _ in structures]
    for thread, structure in zip(threads, structures, strict=True):
        start = ctypes.c_void_p(slot), ctypes.c_void_p(structure.address)
        assert libc.pthread_create(ctypes.byref(thread), None, *start) == 0
    assert [libc.pthread_join(thread, None) for thread in threads] == [0] * 50
    assert all(owner() is not None for owner in watched)
    assert jnp.float32(1) + 1 == 2
    assert all(owner() is None for owner in watched)
