"""Handlers that are compiled against jaxlib's headers and registered with `jax.ffi`. XLA is the oracle."""

import ctypes
import gc
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import sparse
from numpy.testing import assert_allclose, assert_array_equal

import hlow
from hlow.hlo import dtypes
from hlow.runtime.ffi import abi

SOURCE = Path(__file__).parents[2] / "support" / "ffi_handlers.cc"
PLAIN = """scale attributes describe copy_bytes add_place fail square meet where scratch with_stream with_data
    count"""
X = np.arange(6, dtype=np.float32).reshape(2, 3)
INT, TEXT = jax.ShapeDtypeStruct((), np.int32), jax.ShapeDtypeStruct((2000,), np.uint8)
FAILURE = hlow.HlowError, jax.errors.JaxRuntimeError, ValueError  # JAX's fast path raises the last.


def compile_cxx(source, output, *flags):
    command = ["g++", "-std=c++17", "-w", "-I", jax.ffi.include_dir(), *flags, source, "-o", output]
    subprocess.run(command, check=True)


@pytest.fixture(scope="module", autouse=True)
def library(tmp_path_factory):
    compile_cxx(SOURCE, path := tmp_path_factory.mktemp("ffi") / "handlers.so", "-shared", "-fPIC")
    jax.devices()  # Started later, XLA would get the handlers before their types, and refuse them.
    library = ctypes.CDLL(path)
    library.type_part.restype = ctypes.c_void_p

    def capsule(name):
        return jax.ffi.pycapsule(library[name])

    for n in range(2):
        type_id, info = (jax.ffi.pycapsule(library.type_part(2 * n + part)) for part in range(2))
        jax.ffi.register_ffi_type(f"counter {n}", {"type_id": type_id, "type_info": info})
    for name in PLAIN.split():
        jax.ffi.register_ffi_target(f"test_{name}", capsule(name))
    for name in "old_difference", "old_pair", "old_text":
        jax.ffi.register_ffi_target(f"test_{name}", capsule(name), api_version=0)
    jax.ffi.register_ffi_target(
        "test_counter", {"instantiate": capsule("start"), "execute": capsule("count")}
    )
    stages = {"instantiate": "start", "prepare": "prepare", "initialize": "initialize", "execute": "report"}
    jax.ffi.register_ffi_target("test_stages", {stage: capsule(name) for stage, name in stages.items()})
    return library


def call(name, result, **options):
    return jax.ffi.ffi_call(f"test_{name}", result, **options)


def compiled(function, *arguments, **options):
    return hlow.compile(jax.jit(function, keep_unused=True).lower(*arguments), **options)


@pytest.fixture(params=["plug-in", "hlow.jit", "reference"])
def run(request, plugin_device):
    def run(function, *arguments):
        if request.param == "plug-in":
            with jax.default_device(plugin_device):
                return jax.tree.map(np.asarray, jax.jit(function)(*arguments))
        return hlow.jit(function, target="reference" if request.param == "reference" else "cpu")(*arguments)

    return run


def text(array):
    return np.asarray(array).tobytes().rstrip(b"\0").decode()


def test_a_handler_among_other_work(run):
    def f(x):
        return jax.lax.fori_loop(0, 3, lambda n, x: call("scale", x)(x + 1, by=np.float32(2)), x).T

    assert_array_equal(run(f, X), (8 * X + 14).T)


def test_attributes_arrive_as_they_do_from_xla(run):
    numbers = [f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)] + ["f4", "f8"]
    attributes = {f"scalar_{name}": np.dtype(name).type(100) for name in numbers}
    attributes |= {f"array_{name}": np.arange(3, dtype=name) for name in numbers}
    attributes |= {"Z": True, "int": -5, "float": 0.1, "text": 'hé"\n', "bytes": b"\0\xff", "blank": ""}
    attributes |= {"inner": {"b": 1, "a": "deep"}, "same": np.ones(5, "f4"), "none": np.arange(0)}

    def f():
        return call("attributes", TEXT)(**attributes)

    assert "int=scalar S64 fb.ff." in text(run(f)) == text(jax.jit(f)())


def test_a_list_is_refused_as_an_attribute(run):
    with pytest.raises(FAILURE, match="'test_attributes'.* no form for the attribute 'sizes'"):
        run(lambda: call("attributes", TEXT)(sizes=(1, 2)))


def test_any_number_of_arrays_of_every_type_with_tokens(run):
    arrays = [np.ones((2, n % 3), dtypes.BY_NAME[name].numpy) for n, name in enumerate(abi.DATA_TYPES)]
    arrays.append(np.arange(9, dtype=np.float32)[1:])  # not aligned

    def f(*arrays):
        token = jax.lax.create_token()
        results = call("describe", [TEXT, jax.typeof(token), X, INT], has_side_effect=True)(token, *arrays)
        return results[0]

    with jax.enable_x64(True):
        assert "unaligned" not in text(run(f, *arrays)) == text(jax.jit(f)(*arrays))


@pytest.mark.parametrize("name", ["s2", "u4", "s4", "f4e2m1fn", "u8", "bf16", "f32", "f64", "c128"])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_memory_is_ordered_and_packed_as_by_xla(run, name, order):
    dtype = dtypes.BY_NAME[name]
    x = np.random.default_rng(0).integers(0, 2 if dtype.bits == 2 else 5, (3, 70, 4)).astype(dtype.numpy)
    raw = jax.ShapeDtypeStruct((x.size * dtype.bits // 8,), np.uint8)

    def f(x):
        memory = call("copy_bytes", raw, input_layouts=[order])(x, count=raw.size)
        return memory, call("copy_bytes", x, output_layouts=order)(memory, count=raw.size)

    with jax.enable_x64(True):
        memory, back = run(f, x)
        assert_array_equal(memory, jax.jit(f)(x)[0])
    assert back.tobytes() == x.tobytes()


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_an_aliased_result_is_its_operand(run, order):
    add = call("add_place", X, input_output_aliases={0: 0}, input_layouts=[order], output_layouts=order)
    x, places = X.copy(), np.arange(6).reshape(X.shape, order="C" if order == (0, 1) else "F")
    assert_array_equal(run(lambda x: (add(add(x)), x * 2), x), [X + 2 * places, 2 * X])
    assert_array_equal(x, X)


def test_an_error_has_its_code_and_message(run):
    def f(code):
        return call("fail", INT)(code) + 1

    for code in abi.Code.NOT_FOUND, abi.Code.DATA_LOSS:
        with pytest.raises(FAILURE, match=f"'test_fail'.* {code.name}: as asked") as caught:
            run(f, np.int32(code))
        assert getattr(caught.value, "code", None) == code or str(caught.value).startswith(code.name)
    assert run(f, np.int32(0)) == 8
    with pytest.raises(FAILURE, match="INVALID_ARGUMENT.*Wrong number of attributes"):
        run(lambda x: call("scale", x)(x), X)


def test_each_site_has_its_own_state_for_as_long_as_its_program(library):
    alive, count = ctypes.c_int.in_dll(library, "alive"), call("counter", INT, has_side_effect=True)
    gc.collect()
    before = alive.value
    program = compiled(lambda: (count(start=np.int32(5)), count(start=np.int32(5))))
    assert [tuple(program()) for _ in range(2)] == [(5, 5), (6, 6)]
    assert alive.value == before + 2
    del program
    gc.collect()
    assert alive.value == before
    with pytest.raises(hlow.HlowError, match="OUT_OF_RANGE: a negative start"):
        compiled(lambda: count(start=np.int32(-1)))


def test_the_middle_stages_have_state_for_one_call(library):
    alive = ctypes.c_int.in_dll(library, "alive")
    program = compiled(lambda: call("stages", INT)(start=np.int32(20)))
    gc.collect()
    before = alive.value
    assert [program(), program(), alive.value] == [41, 41, before]


def test_a_future_is_waited_for(run):
    x, f = np.arange(40, dtype=np.float32), lambda x: call("square", x)(x) + 1
    with pytest.raises(FAILURE, match="INVALID_ARGUMENT: a negative element"):
        run(f, -x)
    assert_array_equal(run(f, x), x * x + 1)


def test_threads_share_a_program_and_hold_no_gil():
    def f(x, party):
        squares = call("square", x, input_layouts=[(1, 0)], output_layouts=(1, 0))(x)
        return squares, call("meet", INT)(party)

    program = compiled(f, X, np.int32(4))
    with ThreadPoolExecutor(4) as pool:
        for n, (squares, met) in enumerate(pool.map(lambda n: program(X + n, np.int32(4)), range(40))):
            assert_array_equal(squares, (X + n) ** 2)
            assert met == 4


def test_long_programs_with_handlers_run_beside_each_other(plugin_device):
    @jax.jit
    def f(x, party):
        return x @ x, call("meet", INT)(party)

    # A call waits if it reads memory that is borrowed from NumPy or XLA.
    make = jax.jit(lambda n: (jnp.full((512, 512), n, "f"), n + 3))
    arguments = [make(jax.device_put(1, device)) for device in jax.devices("hlow")]
    programs = [f.lower(*each).compile() for each in arguments]
    results = [program(*each) for program, each in zip(programs, arguments)]
    assert [int(met) for _, met in results] == [4] * 4


def test_an_aliased_operand_may_be_donated(plugin_device):
    add, places = call("add_place", X, input_output_aliases={0: 0}), np.arange(6).reshape(X.shape)
    f = jax.jit(lambda x, y: (add(x), x + 1, add(y)), donate_argnums=0)
    with jax.default_device(plugin_device):
        x, y = jnp.array(X), jnp.array(X)
        assert_array_equal([*f(x, y), y], [X + places, X + 1, X + places, X])
    assert x.is_deleted()


def test_a_signal_stops_a_loop_of_slow_handlers():
    def trip(n, state):
        return call("counter", INT, has_side_effect=True)(start=np.int32(0)), call("square", x)(state[1])

    def stop(*_):
        raise InterruptedError

    x = np.ones(100, np.float32)  # Each element takes 50 microseconds.
    program = compiled(lambda trips: jax.lax.fori_loop(0, trips, trip, (0, x)), np.int32(0))
    usual = signal.signal(signal.SIGUSR1, stop)
    try:
        with pytest.raises(InterruptedError):
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGUSR1)).start()
            program(np.int32(5000))
    finally:
        signal.signal(signal.SIGUSR1, usual)
    assert program(np.int32(1))[0] < 5000


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_starts_its_own_workers():
    program = compiled(call("square", X), X)
    program(X)
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(not np.array_equal(program(X), X * X))
    assert os.waitpid(child, 0)[1] == 0


def test_a_run_has_one_id_and_its_threads():
    where = call("where", jax.ShapeDtypeStruct((3,), np.int32))
    program = compiled(lambda x: jnp.stack([where(x), where(-x)]), X, threads=3)
    (first, again), (second, _) = program(X).tolist(), program(X).tolist()
    assert first == again and first[0] != second[0] and first[1:] == second[1:] == [0, 3]


def test_scratch_memory_is_aligned_or_refused(run):
    assert run(lambda: call("scratch", INT)(size=100_000)) == 0
    assert run(lambda: call("scratch", INT)(size=2**62)) == -1


@pytest.mark.parametrize(
    ("name", "complaint"),
    [("with_stream", "no stream"), ("with_data", "no user data"), ("count", "set a state")],
)
def test_a_missing_service_is_named(run, name, complaint):
    with pytest.raises(FAILURE, match=f"(?s)test_{name}.*{complaint}"):
        run(lambda: call(name, INT)())


def test_the_three_untyped_conventions(run):
    difference = call("old_difference", X, custom_call_api_version=1, input_layouts=[(0, 1), (1, 0)])
    assert_array_equal(run(difference, X, X * X), X - (X * X).T.reshape(X.shape))
    pair = call("old_pair", [INT, INT], custom_call_api_version=2)
    assert list(run(pair, np.int32(5))) == [6, 4]
    with pytest.raises(FAILURE, match="INTERNAL: a negative operand, .* own room"):
        run(pair, np.int32(-1))
    three = jax.ShapeDtypeStruct((3,), np.uint8)
    assert (
        text(run(call("old_text", three, custom_call_api_version=3, legacy_backend_config="a\0c"))) == "a\0c"
    )


def test_a_call_of_the_wrong_version_is_refused(run):
    with pytest.raises(FAILURE, match="'test_old_pair'.* registered with api_version=1"):
        run(call("old_pair", INT), X)
    with pytest.raises(FAILURE, match="'test_scale'.* registered with api_version=0"):
        run(call("scale", X, custom_call_api_version=2), X)


def test_jaxlib_s_own_way_to_register_keeps_its_keywords(library, run):
    from jaxlib import _jax

    handler = jax.ffi.pycapsule(library.fail)
    _jax.register_custom_call_target(fn_name="test_by_keyword", fn=handler, platform="cpu", api_version=1)
    assert run(call("by_keyword", INT), np.int32(0)) == 7


def test_no_routine_of_jaxlib_is_called():
    from jaxlib.cpu import _sparse

    jax.ffi.register_ffi_target("test_borrowed", _sparse.registrations()["cpu_csr_sparse_dense_ffi"])
    with pytest.raises(hlow.HlowError, match="'test_borrowed' is a routine of jaxlib"):
        compiled(call("borrowed", X), X)


def test_hlow_has_its_own_form_of_every_routine_of_jaxlib():
    from hlow.frameworks.jax import internals
    from hlow.frameworks.jax.pjrt import callbacks
    from hlow.hlo.custom_calls import BUILT_IN_TARGETS
    from hlow.passes.expand.custom_calls import _BY_TARGET

    theirs = {name for name in internals.ffi_targets() if not name.startswith("test_")}
    assert "lapack_sgetrf_ffi" in theirs <= {*BUILT_IN_TARGETS, *_BY_TARGET, *callbacks._TARGETS}


@pytest.mark.parametrize(("dtype", "columns"), [(np.float32, ()), (np.int32, (3,)), (np.complex64, (2,))])
def test_a_sparse_product(run, dtype, columns):
    random = np.random.default_rng(0)
    matrix = (random.integers(1, 9, (7, 5)) * (random.random((7, 5)) < 0.4)).astype(dtype)
    matrix[[0, 3, 4, 6]] = 0
    dense = random.integers(-9, 9, (5, *columns)).astype(dtype)
    for nse in np.count_nonzero(matrix), 30:  # The second is padded.
        assert_allclose(
            run(lambda a, x: a @ x, sparse.BCSR.fromdense(matrix, nse=nse), dense), matrix @ dense
        )


@pytest.mark.parametrize("size", [3, 9])  # The smaller is expanded.
@pytest.mark.parametrize("orders", [((0, 1, 2), (0, 1, 2)), ((0, 2, 1), (2, 0, 1))])
def test_lapack_is_called_on_memory_in_the_layouts_that_are_named(run, size, orders):
    x = np.random.default_rng(0).normal(size=(2, size, size)).astype(np.float32)
    jax.lax.linalg.lu(x)  # XLA finds its LAPACK only when it lowers such a call.
    types = x, jax.ShapeDtypeStruct((2, size), np.int32), jax.ShapeDtypeStruct((2,), np.int32)
    layouts = {"input_layouts": orders[:1], "output_layouts": [orders[1], None, None]}
    factor = jax.ffi.ffi_call("lapack_sgetrf_ffi", types, **layouts)
    for found, expected in zip(run(factor, x), factor(x), strict=True):
        assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def test_a_malformed_sparse_product_is_refused():
    product = jax.ffi.ffi_call("cpu_csr_sparse_dense_ffi", jax.ShapeDtypeStruct((4,), np.float32))
    with pytest.raises(hlow.HlowError, match="4 rows need one more start"):
        compiled(product, X[0], np.zeros(4, "i"), np.zeros(3, "i"), X[0])


def test_another_target_leaves_a_handler_to_the_cpu():
    with pytest.warns(hlow.FallbackWarning, match="test_scale"):
        program = compiled(
            lambda x: call("scale", x)(x + 1, by=np.float32(3)) - 1, X, target="cuda:sm_80+sim"
        )
    assert_array_equal(program(X), 3 * X + 2)


SCRIPT = """
import ctypes, sys, jax, numpy as np, hlow
library, capsule = ctypes.CDLL(sys.argv[1]), jax.ffi.pycapsule
library.type_part.restype = ctypes.c_void_p
if sys.argv[2] == "late":
    jax.devices()
    sys.modules["hlow.backends.cpu.build"] = None  # Everything is in the cache.
type_id, info = capsule(library.type_part(0)), capsule(library.type_part(1))
jax.ffi.register_ffi_type("counter", {"type_id": type_id, "type_info": info})
stages = {"instantiate": capsule(library.start), "execute": capsule(library.count)}
jax.ffi.register_ffi_target("counter", stages)
f = jax.jit(lambda: jax.ffi.ffi_call("counter", jax.ShapeDtypeStruct((), "i"))(start=np.int32(3)))
allowed = [jax.export.DisabledSafetyCheck.custom_call("counter")]
exported = hlow.compile(jax.export.export(f, platforms=["cpu"], disabled_checks=allowed)().serialize())
print(f(), f(), exported())
"""


def test_registering_before_or_after_the_client_starts_with_the_disk_cache(library, tmp_path):
    for when in "early", "late":
        settings = os.environ | {"JAX_PLATFORMS": "hlow", "HLOW_CACHE_DIR": str(tmp_path)}
        command = [sys.executable, "-c", SCRIPT, library._name, when]
        done = subprocess.run(command, env=settings, capture_output=True, text=True)
        assert done.stdout == "3 4 3\n", done.stderr


ON_DEVICES = """
import ctypes, sys, jax, numpy as np
jax.ffi.register_ffi_target("where", jax.ffi.pycapsule(ctypes.CDLL(sys.argv[1]).where))
where, devices = jax.ffi.ffi_call("where", jax.ShapeDtypeStruct((3,), "i")), jax.devices()
alone, together = jax.jit(where), jax.pmap(where, devices=[devices[2], devices[0]])
for _ in range(3):
    print(*np.asarray(alone(jax.device_put(0, devices[1]))), *np.asarray(together(np.zeros(2))).flat)
"""


def test_a_handler_knows_its_device_and_the_run_that_devices_share(library):
    settings = os.environ | {"JAX_PLATFORMS": "hlow", "JAX_NUM_CPU_DEVICES": "3"}
    output = subprocess.check_output([sys.executable, "-c", ON_DEVICES, library._name], env=settings)
    ids, ordinals, _ = np.array(output.split(), int).reshape(3, 3, 3).transpose(2, 0, 1)
    assert ordinals.tolist() == [[1, 2, 0]] * 3
    assert_array_equal(ids[:, 1], ids[:, 2])
    assert len(np.unique(ids)) == 6


def test_records_and_numbers_are_those_of_the_header(tmp_path):
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    names = [
        "Api",
        "Array",
        "Args",
        "Attrs",
        "Buffer",
        "ByteSpan",
        "CallFrame",
        "Metadata",
        "Scalar",
        "TypeInfo",
    ]
    records = [(getattr(abi, name), name) for name in names]
    records += [(abi.Version, "Api_Version"), (abi.MetadataExtension, "Metadata_Extension")]
    records += [(abi.StateGet, "State_Set_Args"), (abi.FutureCreate, "Future_SetAvailable_Args")]
    renamed = {"Error_GetDetails": "Error_GetMessage", "InvokeContext_Get": "ExecutionContext_Get"}
    facts = {}
    for place, service in enumerate(abi.SERVICES):
        name = service if f"(XLA_FFI_{service})" in header else renamed.get(service)
        if name is None:
            assert place > abi.SERVICES.index("DeviceOrdinal_Get")  # added since this header
            continue
        facts[f"offsetof(XLA_FFI_Api, XLA_FFI_{name})"] = abi.Api.services.offset + 8 * place
        if record := getattr(abi, service.replace("_", ""), None):
            records.append((record, f"{name}_Args"))
    absent = {"Api.services", "Error_GetMessage_Args.errc"}
    for record, name in records:
        for member, field in record.FIELDS.items():
            if f"{name}.{member}" not in absent:
                is_in_base = name == "Metadata_Extension" and member != "metadata"
                member = f"extension_base.{member}" if is_in_base else member
                facts[f"offsetof(XLA_FFI_{name}, {member})"] = field.offset
                facts[f"sizeof(((XLA_FFI_{name} *)0)->{member})"] = field.type.nbytes * field.count
    facts |= {f"XLA_FFI_DataType_{name.upper()}": number for name, number in abi.DATA_TYPES.items()}
    for prefix, kind in (
        ("Error_Code", abi.Code),
        ("ExecutionStage", abi.Stage),
        ("AttrType", abi.AttributeKind),
    ):
        facts |= {f"XLA_FFI_{prefix}_{each.name}": each.value for each in kind}
    facts |= {"XLA_FFI_CallFrame_STRUCT_SIZE": abi.CALL_FRAME_SIZE, "XLA_FFI_API_MAJOR": abi.MAJOR_VERSION}
    facts |= {"sizeof(XLA_FFI_Rets)": abi.Args.SIZE, "offsetof(XLA_FFI_Rets, rets)": abi.Args.args.offset}
    facts |= {"XLA_FFI_ArgType_BUFFER": abi.BUFFER, "XLA_FFI_Extension_Metadata": abi.METADATA_EXTENSION}
    lines = [f"static_assert({expression} == {value});" for expression, value in facts.items()]
    (tmp_path / "facts.cc").write_text("\n".join(['#include "xla/ffi/api/c_api.h"', *lines]))
    compile_cxx(tmp_path / "facts.cc", tmp_path / "facts.o", "-c", "-fpermissive")
