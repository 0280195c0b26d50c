"""Collectives between threads of this process, against NumPy."""

import functools
import threading
import weakref

import ml_dtypes
import numpy as np
import pytest
from support import random_collectives as oracle
from support.devices import each_rank, run_on_threads
from support.gpu_targets import UNCHECKED
from support.hlo_samples import xla_fingerprint

import hlow
from hlow.compiler import lowering
from hlow.hlo import dtypes
from hlow.readers.proto import write_proto
from hlow.runtime.communicators import Group, PeerFailed, Place

GROUPS = [[4, 0, 2], [1, 5, 3]]
PAIRS = [(0, 1), (1, 2), (3, 3), (5, 0)]


def program(body, devices, type="f32", combiner="add(a, b)"):
    return f"""HloModule m, replica_count={devices}
combine {{
  a = {type}[] parameter(0)
  b = {type}[] parameter(1)
  ROOT c = {type}[] {combiner}
}}
ENTRY main {{
{body}
}}"""


def every_collective(t="f32"):
    among = f"replica_groups={oracle.show(GROUPS)}"
    body = f"""
    x = {t}[3,6] parameter(0)
    r0 = {t}[3,6] all-reduce(x), {among}, to_apply=combine
    r1 = {t}[3,18] all-gather(x), dimensions={{1}}, {among}
    r2 = {t}[3,2] reduce-scatter(x), dimensions={{1}}, {among}, to_apply=combine
    r3 = {t}[3,6] all-to-all(x), dimensions={{0}}, {among}
    r4 = {t}[3,6] collective-permute(x), source_target_pairs={oracle.show(PAIRS)}
    r5 = {t}[3,6] collective-broadcast(x), replica_groups={{{{2,0,3}},{{5,4}}}}
    ROOT all = tuple(r0, r1, r2, r3, r4, r5, u32[] replica-id())"""
    return program(body, 6, t, "or(a, b)" if t == "pred" else "add(a, b)")


def check_every_collective(executable, dtype=np.float32):
    low = 0 if dtype is np.bool_ else 1  # Totals are then exact in every type.
    x = np.random.default_rng(0).integers(0, 2 + low, (6, 3, 6)).astype(np.float32).astype(dtype)
    x = x + 1j * x[::-1] if np.iscomplexobj(x) else x
    wide = x if x.dtype.kind in "bc" else x.astype(np.float64)
    wanted = [
        oracle.all_reduce(GROUPS, wide),
        oracle.all_gather(GROUPS, wide, 1),
        oracle.reduce_scatter(GROUPS, wide, 1),
        oracle.all_to_all(GROUPS, wide, 0),
        oracle.permute(PAIRS, wide),
        oracle.permute([(2, 2), (2, 0), (2, 3), (5, 5), (5, 4)], wide),
    ]
    *results, ranks = run_on_threads(executable, x)
    assert ranks.tolist() == list(range(6))
    for got, want in zip(results, wanted, strict=True):
        assert got.dtype == x.dtype
        np.testing.assert_array_equal(got.astype(want.dtype), want)


@pytest.mark.parametrize(
    "name", ["pred", "s4", "u8", "s16", "s32", "u64", "f8e4m3fn", "bf16", "f16", "f32", "f64", "c64", "c128"]
)
def test_every_collective(name):
    check_every_collective(hlow.compile(every_collective(name)), dtypes.BY_NAME[name].numpy.type)


def test_text_protos_dumps_and_files_all_keep_the_meaning(tmp_path):
    module = hlow.parse(every_collective())
    assert xla_fingerprint(str(module)) == xla_fingerprint(every_collective())
    assert str(hlow.parse(str(module))) == str(module)
    hlow.compile(write_proto(module), dump=tmp_path / "dump").save(tmp_path / "m.hlow")
    check_every_collective(hlow.load(tmp_path / "m.hlow"))
    (lowered,) = (tmp_path / "dump").rglob("*collectives*.hlo")
    xla_fingerprint(lowered.read_text())
    check_every_collective(hlow.compile(lowered))
    with pytest.raises(hlow.HlowError, match="not one that hlow has written"):
        hlow.compile(lowered.read_text().replace("[4, 0, 2]", "[4, 0, 9]"))


@pytest.mark.filterwarnings("ignore::hlow.FallbackWarning")
def test_a_gpu_leaves_the_exchanges_to_the_cpu():
    executable = hlow.compile(every_collective(), UNCHECKED)
    assert set(executable.fallbacks) == {"custom-call hlow_exchange"}
    check_every_collective(executable)


def test_several_operands_and_asynchronous_forms():
    body = """
    x = f32[2] parameter(0)
    y = f32[4] parameter(1)
    none = f32[0] parameter(2)
    s0 = (f32[2], f32[4], f32[0]) all-reduce-start(x, y, none), to_apply=combine
    s1 = ((f32[2], f32[4]), (f32[4], f32[8])) all-gather-start(x, y), dimensions={0}
    s2 = (f32[4], f32[4], u32[], u32[]) collective-permute-start(y), source_target_pairs={{0,1},{1,0}}
    r0 = (f32[2], f32[4], f32[0]) all-reduce-done(s0)
    r1 = (f32[4], f32[8]) all-gather-done(s1)
    r2 = f32[4] collective-permute-done(s2)
    r3 = (f32[1], f32[2]) reduce-scatter(x, y), dimensions={0}, to_apply=combine
    r4 = (f32[2], f32[2]) all-to-all(x, f32[2] negate(x))
    r5 = f32[0] all-gather(none), dimensions={0}
    r6 = f32[2] all-reduce(x), replica_groups={{0},{1}}, to_apply=combine
    ROOT all = tuple(r0, r1, r2, r3, r4, r5, r6)"""
    x, y, none = np.float32([[1, 2], [30, 40]]), np.arange(8, dtype="f").reshape(2, 4), np.ones((2, 0), "f")
    both = [[0, 1]]
    wanted = [
        *(oracle.all_reduce(both, z) for z in (x, y, none)),
        *(oracle.all_gather(both, z, 0) for z in (x, y)),
        y[::-1],
        *(oracle.reduce_scatter(both, z, 0) for z in (x, y)),
        *([z, -z] for z in x),
        none,
        x,
    ]
    for got, want in zip(run_on_threads(hlow.compile(program(body, 2)), x, y, none), wanted, strict=True):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("size", [5, 40_001])
def test_small_and_large_reductions_combine_in_the_order_of_the_group(size):
    order = [3, 0, 4, 1, 2]
    body = f"ROOT r = f32[{size}] all-reduce(f32[{size}] parameter(0)), replica_groups={oracle.show([order])}"
    x = np.random.default_rng(0).normal(size=(5, size)).astype(np.float32)
    for combiner, f in {"add(a, b)": np.add, "subtract(a, b)": np.subtract}.items():
        (got,) = run_on_threads(hlow.compile(program(f"{body}, to_apply=combine", 5, "f32", combiner)), x)
        a, b, c, d, e = x[order]
        np.testing.assert_array_equal(got, [f(f(f(a, b), f(c, d)), e)] * 5)


def test_a_sum_of_narrow_floats_is_rounded_once():
    text = program("ROOT r = bf16[] all-reduce(bf16[] parameter(0)), to_apply=combine", 3, "bf16")
    (got,) = run_on_threads(hlow.compile(text), np.array([256, 1, 1], ml_dtypes.bfloat16))
    assert got.tolist() == [258] * 3


@pytest.mark.parametrize("seed", range(16))
def test_random_programs(seed, monkeypatch):
    monkeypatch.setenv("HLOW_VERIFY", "1")
    made = oracle.RandomProgram(seed)
    executable, arguments = hlow.compile(made.text, donate=range(seed % 4)), made.arguments()
    for got, want in zip(run_on_threads(executable, *arguments), made.run(*arguments), strict=True):
        np.testing.assert_array_equal(got, want)


def test_groups_may_make_different_numbers_of_trips():
    text = """HloModule m, replica_count=4
    add { a = s32[] parameter(0)  b = s32[] parameter(1)  ROOT c = s32[] add(a, b) }
    test {
      total = s32[] all-reduce(s32[] parameter(0)), replica_groups={{0,1},{2,3}}, to_apply=add
      ROOT c = pred[] compare(total, s32[] constant(2000)), direction=LT
    }
    body { ROOT c = s32[] add(s32[] parameter(0), s32[] constant(1)) }
    ENTRY main {
      x = s32[] parameter(0)
      counted = s32[] while(x), condition=test, body=body
      total = s32[] all-reduce(x), to_apply=add
      ROOT both = tuple(counted, total)
    }"""
    ends, totals = run_on_threads(hlow.compile(text), np.int32([0, 10, 990, 1000]))
    assert ends.tolist() == [995, 1005, 995, 1005] and totals.tolist() == [2000] * 4


def test_a_second_compile_is_a_hit_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HLOW_CACHE_DIR", str(tmp_path))
    hlow.compile(every_collective())
    monkeypatch.delattr(lowering.Lowering, "compile")
    check_every_collective(hlow.compile(every_collective()))


@functools.cache
def total_of(size, devices=3):
    body = f"ROOT r = f32[{size}] all-reduce(f32[{size}] parameter(0)), to_apply=combine"
    return functools.partial(hlow.compile(program(body, devices)), np.ones(size, np.float32))


def kinds(outcomes):
    return [type(outcome) for outcome in outcomes]


def test_calls_without_the_right_devices_are_refused():
    with pytest.raises(hlow.HlowError, match="m is written for 3 devices, and was called on one alone"):
        total_of(4)()
    assert all("3 devices, but 2 are running it" in str(x) for x in each_rank(2, lambda _: total_of(4)()))


def test_a_library_is_refused(tmp_path):
    with pytest.raises(hlow.HlowError, match="needs 3 devices, and a library runs on one"):
        total_of(4).func.save(tmp_path / "m.o")


def test_the_others_notice_a_rank_that_raises_or_leaves():
    total = total_of(4)
    assert kinds(each_rank(3, lambda rank: total() if rank else 1 / 0)) == [
        ZeroDivisionError,
        *[PeerFailed] * 2,
    ]
    assert kinds(each_rank(3, lambda rank: total() if rank else 0)) == [int, *[PeerFailed] * 2]
    assert all(x.tolist() == [3] * 4 for x in each_rank(3, lambda _: total()))


def test_a_waiting_rank_can_be_stopped_from_outside():
    total, ends = total_of(4), Group([Place(0, device) for device in range(3)]).ends()
    threading.Timer(0.05, ends[0].fail).start()
    with pytest.raises(PeerFailed), ends[0]:
        total()


def test_different_programs_give_an_error_and_overrun_nothing():
    programs = [total_of(4, 2), total_of(5000, 2)]
    outcomes = each_rank(2, lambda rank: programs[rank]())
    assert all(isinstance(x, hlow.HlowError) for x in outcomes) and "wrong length" in str(outcomes)


def test_a_rank_that_fails_with_messages_in_flight_is_left_alone():
    """It overwrites what it was sending as soon as it has failed, and its peer must never see that."""
    size = 4_000_000
    body = f"""
    x = f32[{size}] parameter(0)
    moved = f32[{size}] collective-permute(x), source_target_pairs={{{{0,1}},{{1,0}}}}
    checked = f32[] custom-call(f32[] parameter(1)), custom_call_target="refuse_zero"
    ROOT all = tuple(moved, checked)"""

    def refuse_zero(x):
        return np.float32(1 / float(x))

    hlow.register_custom_call("refuse_zero", refuse_zero)
    executable = hlow.compile(program(body, 2))

    def work(rank):
        x = np.ones(size, np.float32)
        try:
            return executable(x, np.float32(rank))[0]
        finally:
            x[::-1024] = 0

    for _ in range(10):
        failed, other = each_rank(2, work)
        assert "division by zero" in str(failed) and (isinstance(other, PeerFailed) or other.all())


@pytest.mark.parametrize(
    "line, complaint",
    [
        ("f32[4] all-reduce(x), replica_groups={{0,2}}, to_apply=combine", "names device 2 of 2"),
        ("f32[4] all-reduce(x), replica_groups={{0}}, to_apply=combine", "leaves out a device"),
        ("f32[4] all-reduce(x), replica_groups={{0,0}}, to_apply=combine", "names a device twice"),
        ("f32[4] all-reduce(x), replica_groups=[3,1]<=[2], to_apply=combine", "cannot read replica_groups"),
        ("f32[12] all-gather(x), dimensions={0}", r"it gives f32\[8\] on these devices"),
        ("f32[8] all-gather(x), dimensions={1}", "dimension"),
        ("(f32[4]) all-to-all(x)", "one operand for each device"),
        ("f32[4] collective-permute(x), source_target_pairs={{0,1},{1,1}}", "distinct targets"),
    ],
)
def test_bad_collectives(line, complaint):
    with pytest.raises(hlow.HlowError, match=complaint):
        hlow.compile(program(f"x = f32[4] parameter(0)\nROOT r = {line}", 2))


def test_programs_on_the_same_devices_share_a_group_while_any_lasts():
    places = [Place(0, device) for device in (7, 5, 6)]
    group = Group.of(places)
    assert Group.of(list(places)) is group
    assert Group.of(places[::-1]).places == tuple(places[::-1])
    gone = weakref.ref(group)
    del group
    assert gone() is None
