import copy
import gc
import pickle
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hlow
from hlow.runtime import memory


def subtract(dims="4", header="HloModule m"):
    return f"""{header}
    ENTRY e {{
      left = f32[{dims}] parameter(0)
      right = f32[{dims}] parameter(1)
      ROOT r = f32[{dims}] subtract(left, right)
    }}"""


def normal(*dims, seed=0):
    return np.random.default_rng(seed).standard_normal(dims, np.float32)


@pytest.fixture(scope="module", params=["cpu", "reference"])
def small(request):
    return hlow.compile(subtract(), request.param)


@pytest.mark.parametrize(
    "rest, message",
    [
        ([], r"takes 2 arguments, not 1: parameter 1 \(right\) is missing"),
        ([normal(4), normal(4)], "takes 2 arguments, not 3"),
        ([normal(5)], r"parameter 1 \(right\) is f32\[4\], but the argument is f32\[5\]"),
        ([normal(4, 1)], r"\(right\).*f32\[4,1\]"),
        ([np.zeros(4)], r"\(right\).*f64\[4\]"),
        ([np.zeros(4, np.int32)], r"\(right\).*s32\[4\]"),
        ([None], r"\(right\).*NoneType"),
        (["four"], r"\(right\).*str"),
        ([np.array(["four"], np.dtypes.StringDType())], r"\(right\).*String"),
        ([[[1], [2, 3]]], r"\(right\)"),
        ([np.ma.masked_less(normal(4), 0)], r"\(right\).*mask of a masked array"),
        ([[np.ma.masked_array(np.float32(1), True)] * 4], r"\(right\).*mask of a masked array"),
    ],
)
def test_a_wrong_argument_is_named(small, rest, message):
    with pytest.raises(hlow.HlowError, match=message):
        small(normal(4), *rest)


@pytest.mark.parametrize("type, fitting, too_large", [("s4", -8, 8), ("u4", 15, -1), ("s8", 127, 128)])
def test_a_python_number_must_fit_its_type(type, fitting, too_large):
    run = hlow.compile(f"x = {type}[] parameter(0)\nROOT y = s32[] convert(x)", "reference")
    assert run(fitting) == fitting
    with pytest.raises(hlow.HlowError, match=rf"is {type}\[\], and cannot take"):
        run(too_large)


def test_an_executable_is_saved_to_a_path_and_not_pickled(small):
    with pytest.raises(hlow.HlowError, match="hlow.load"):
        pickle.dumps(small)
    with pytest.raises(hlow.HlowError, match="takes the path"):
        small.save(None)
    assert copy.copy(small)(normal(4), normal(4)).tolist() == [0] * 4


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


FORMS = {
    "strided": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "column-major": np.asfortranarray,
    "unaligned": lambda x: np.ndarray(x.shape, x.dtype, bytearray(b"." + x.tobytes()), 1),
    "read-only": lambda x: np.ndarray(x.shape, x.dtype, x.tobytes()),
    "big-endian": lambda x: x.astype(">f4"),
    "dlpack": lambda x: OnlyDLPack(x.copy()),
}


@pytest.mark.parametrize("donate", [False, [0]])
@pytest.mark.parametrize("form", FORMS)
def test_arguments_of_any_form(form, donate):
    x, y = normal(5, 19), normal(5, 19, seed=1)
    result = hlow.compile(subtract("5,19"), donate=donate)(FORMS[form](x), FORMS[form](y))
    np.testing.assert_array_equal(result, x - y)


@pytest.mark.parametrize("target", ["cpu", "reference", "cuda:sm_90+sim"])
@pytest.mark.parametrize(
    "name, torch_name", [("bf16", "bfloat16"), ("f8e4m3fn", "float8_e4m3fn"), ("f8e5m2", "float8_e5m2")]
)
def test_torch_tensors_of_types_that_numpy_lacks(name, torch_name, target):
    import torch

    widen = hlow.compile(f"x = {name}[3,3] parameter(0)\nROOT y = f32[3,3] convert(x)", target)
    x = torch.from_numpy(normal(4, 3)).to(getattr(torch, torch_name))
    for view in x[:3], x[1:], x[:3].T, x[0].expand(3, 3):
        np.testing.assert_array_equal(widen(view), view.float().numpy())
        np.testing.assert_array_equal(widen(OnlyDLPack(view)), view.float().numpy())
    with pytest.raises(hlow.HlowError, match=rf"the argument is {name}\[4,3\]"):
        widen(x)


def test_arguments_are_neither_changed_nor_returned():
    update = hlow.compile("""
        x = f32[8] parameter(0)
        y = f32[2] parameter(1)
        i = s32[] constant(3)
        z = f32[8] dynamic-update-slice(x, y, i)
        ROOT r = (f32[8], f32[2]) tuple(z, y)""")
    x, y = np.zeros(8, np.float32), np.ones(2, np.float32)
    z, same = update(x, y)
    assert z.tolist() == [0, 0, 0, 1, 1, 0, 0, 0] and same.tolist() == [1, 1]
    assert not x.any() and not np.shares_memory(same, y)


@pytest.mark.parametrize("size", [8, 100_000])
@pytest.mark.parametrize("hold", [lambda x: x, lambda x: x[:][:], memoryview, np.from_dlpack])
def test_a_held_result_is_never_overwritten(size, hold):
    run, x, y = hlow.compile(subtract(size)), normal(size), normal(size, seed=1)
    held = hold(run(x, y))
    gc.collect(0)
    for _ in range(4):
        run(y, x)
    np.testing.assert_array_equal(np.asarray(held), x - y)


def test_a_dropped_result_lends_its_memory_to_the_next():
    run, x = hlow.compile(subtract(100_000)), normal(100_000)
    place = run(x, x).ctypes.data
    taken_meanwhile = np.ones_like(x)
    assert run(taken_meanwhile, x).ctypes.data == place


def test_dropped_results_are_kept_only_up_to_the_limit(monkeypatch):
    monkeypatch.setattr(memory, "spares", memory._Spares())
    memory.spares.limit = 1 << 22
    run, x = hlow.compile(subtract(1 << 18)), normal(1 << 18)
    results = [run(x, x) for _ in range(10)]
    blocks = [weakref.ref(result.base.on_drop.args[0][0].owner) for result in results]
    del results
    assert 1 <= sum(block() is not None for block in blocks) <= 4


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90+sim"])
def test_dropping_a_result_or_an_executable_runs_no_python_code(target):
    """Python would raise a waiting Ctrl-C there, and then ignore it."""
    run, events = hlow.compile(subtract(100_000), target), []
    results = [run(normal(100_000), normal(100_000)), hlow.compile(subtract())]
    sys.setprofile(lambda frame, event, argument: events.append(event))
    results.clear()
    sys.setprofile(None)
    assert "c_call" in events and "call" not in events


ALIASED = subtract(header="HloModule m, input_output_alias={ {}: (0, {}, may-alias) }")


@pytest.mark.parametrize(
    "program, donate, reused",
    [
        (subtract(), [0], True),
        (subtract(), np.array([0]), True),
        (ALIASED, True, True),
        (ALIASED, False, False),
        (subtract(), True, False),
    ],
    ids=["listed", "array", "marked", "not asked", "not marked"],
)
def test_donation(program, donate, reused):
    x, y = normal(4), normal(4, seed=1)
    result = hlow.compile(program, donate=donate)(x, y)
    np.testing.assert_array_equal(result, normal(4) - y)
    assert np.shares_memory(result, x) == reused


def test_a_donated_array_that_is_also_another_argument_survives():
    program = subtract(1000).replace("ROOT r", "back = f32[1000] reverse(right), dimensions={0}\nROOT r")
    x = normal(1000)
    result = hlow.compile(program.replace("left, right", "left, back"), donate=[0])(x, x)
    np.testing.assert_array_equal(x, normal(1000))
    np.testing.assert_array_equal(result, x - x[::-1])


def test_a_read_only_donation_is_left_alone():
    x = normal(4)
    x.flags.writeable = False
    assert not hlow.compile(subtract(), donate=[0])(x, normal(4)).any()
    np.testing.assert_array_equal(x, normal(4))


@pytest.mark.parametrize(
    "options",
    [
        {"donate": [2]},
        {"donate": [-1]},
        {"donate": 1.5},
        {"donate": "0"},
        {"donate": [False, True]},
        {"threads": 0},
        {"target": "abacus"},
    ],
    ids=str,
)
def test_bad_options_are_refused(options):
    with pytest.raises(hlow.HlowError, match=next(iter(options))):
        hlow.compile(subtract(), **options)


def test_results_do_not_depend_on_the_thread_count():
    program = """
    add { a = f32[] parameter(0)
          b = f32[] parameter(1)
          ROOT c = f32[] add(a, b) }
    ENTRY e {
      x = f32[1001,515] parameter(0)
      zero = f32[] constant(0)
      all = f32[] reduce(x, zero), dimensions={0,1}, to_apply=add
      columns = f32[515] reduce(x, zero), dimensions={0}, to_apply=add
      gram = f32[515,515] dot(x, x), lhs_contracting_dims={0}, rhs_contracting_dims={0}
      ROOT r = (f32[], f32[515], f32[515,515]) tuple(all, columns, gram)
    }"""
    x = normal(1001, 515)
    first, *others = [hlow.compile(program, threads=n)(x) for n in (1, 2, 3, 4)]
    wide = x.astype(np.float64)
    for got, wanted in zip(first, (wide.sum(), wide.sum(0), wide.T @ wide)):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-3)
    for results in others:
        assert [r.tobytes() for r in results] == [r.tobytes() for r in first]


def test_eight_threads_compile_and_call_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("HLOW_CACHE_DIR", str(tmp_path))
    shared = hlow.compile(subtract(300_000), threads=2)

    def work(n):
        own, x, y = hlow.compile(subtract(1000 + n % 4)), normal(300_000, seed=n), normal(300_000, seed=9)
        for _ in range(20):
            assert np.array_equal(shared(x, y), x - y)
            assert np.array_equal(own(x[: 1000 + n % 4], y[: 1000 + n % 4]), (x - y)[: 1000 + n % 4])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert gc.isenabled()


@pytest.mark.parametrize("target", ["cpu", "reference"])
def test_an_impossible_allocation_is_refused(target):
    with pytest.raises(hlow.HlowError, match="bytes"):
        hlow.compile("ROOT x = f32[1000000,10000000] iota(), iota_dimension=1", target)()


@pytest.mark.parametrize("donate", [False, [1]])
def test_unaligned_weights_are_read_in_place(donate):
    product = hlow.compile(
        """
        w = f32[600,500] parameter(0)
        x = f32[7,600] parameter(1)
        ROOT y = f32[7,500] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}""",
        donate=donate,
    )
    w, x = FORMS["unaligned"](normal(600, 500)), normal(7, 600, seed=1)
    product(w, x.copy())
    tracemalloc.start()
    result = product(w, x.copy())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(result, x.astype(np.float64) @ w, atol=1e-3)
    assert peak < w.nbytes / 2
