"""What is sent between devices, and when. Nothing here runs."""

import pytest
from support.decisions import AVX512, DESCRIBED, Decisions

from hlow.hlo import ops
from hlow.plan.verifier import verify_plan


def decide(body, devices=2, machine=AVX512):
    text = f"""HloModule m, replica_count={devices}
    add {{ a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }}
    ENTRY main {{ {body} }}"""
    decisions = Decisions(text, machine=machine)
    verify_plan(decisions.plan)
    return decisions


def sent(decisions):
    return [(run.schedule.kind, run.schedule.block_bytes) for run in decisions.runs if run.phase == "post"]


def outline(decisions):
    """Posts, waits and matmuls, in order."""
    steps = (run.phase or ("dot" if "dot" in run.node.name else None) for run in decisions.runs)
    return " ".join(filter(None, steps))


def matmul(x, y, size=256):
    return f"f32[{size},{size}] dot({x}, {y}), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}"


@pytest.mark.parametrize(
    "devices, size, want",
    [
        (2, 1 << 20, [("share", 4 << 20)]),
        (4, 100, [("share", 400)]),
        (4, 1 << 20, [("scatter", 1 << 20), ("complete", 1 << 20)]),
        (4, 1 << 32, [("scatter", 1 << 32), ("complete", 1 << 32)]),
    ],
)
def test_an_all_reduce_copies_nothing_and_fuses_its_sum(devices, size, want):
    body = (
        f"ROOT r = f32[{size}] tanh(s)\n s = f32[{size}] all-reduce(f32[{size}] parameter(0)), to_apply=add"
    )
    decisions = decide(body, devices)
    assert sent(decisions) == want and decisions.copied_bytes == 0
    large = [run for run in decisions.runs if run.node.op is ops.FUSION and run.results[0].nbytes > 100]
    assert len(large) == len(want)


def test_small_independent_arrays_share_a_message():
    decisions = decide("""
        a = f32[10] all-reduce(f32[10] parameter(0)), to_apply=add
        b = f32[3,5] all-reduce(f32[3,5] tanh(f32[3,5] parameter(1))), to_apply=add
        large = f32[100000] all-reduce(f32[100000] parameter(2)), to_apply=add
        later = f32[10] all-reduce(f32[10] tanh(a)), to_apply=add
        c = f32[4] all-gather(f32[2] parameter(3)), dimensions={0}
        d = f32[2,8] all-gather(f32[2,4] parameter(4)), dimensions={1}
        ROOT all = tuple(b, large, later, c, d)""")
    assert sorted(sent(decisions)) == [("gather", 40), ("share", 40), ("share", 100), ("share", 400000)]


def test_work_that_needs_no_message_goes_between_a_post_and_its_wait():
    decisions = decide(f"""
        x = f32[256,256] parameter(0)
        y = f32[256,256] parameter(1)
        first = {matmul("x", "x")}
        total = f32[256,256] all-reduce(first), to_apply=add
        second = {matmul("y", "y")}
        ROOT both = tuple(f32[256,256] tanh(total), second)""")
    assert outline(decisions) == "dot post dot wait"


def test_each_weight_is_gathered_only_a_little_ahead_of_its_use():
    lines = ["h0 = f32[2048,2048] parameter(0)"]
    for n in range(1, 13):
        lines.append(f"w{n} = f32[2048,2048] all-gather(f32[1024,2048] parameter({n})), dimensions={{0}}")
        lines.append(f"h{n} = {matmul(f'w{n}', f'h{n - 1}', 2048)}")
    decisions = decide("\n".join(lines))
    assert decisions.plan.arena_bytes <= 5.5 * 4 * 2048**2
    assert outline(decisions) == "post " + "post wait dot " * 11 + "wait dot"


@pytest.mark.parametrize(
    "starts, kind", [("{0, 128}", "scatter"), ("{128, 0}", "share"), ("{0, 0}", "share")]
)
def test_a_sharded_gradient_is_scattered_from_where_its_dot_wrote_it(starts, kind):
    decisions = decide(f"""
        x = f32[256,256] parameter(0)
        y = f32[256,256] parameter(1)
        gradient = f32[256,256] dot(x, y), lhs_contracting_dims={{0}}, rhs_contracting_dims={{0}}
        total = f32[256,256] all-reduce(gradient), to_apply=add
        start = s32[1] dynamic-slice(s32[2] constant({starts}), u32[] replica-id()), dynamic_slice_sizes={{1}}
        own = f32[256,128] dynamic-slice(total, s32[] constant(0), s32[] reshape(start)),
            dynamic_slice_sizes={{256,128}}
        ROOT r = f32[128,256] transpose(own), dimensions={{1,0}}""")
    assert [each for each, _ in sent(decisions)] == [kind]
    assert kind == "share" or not any(ops.TRANSPOSE in each.ops for each in decisions.module.computations)


def test_gradients_leave_as_they_are_made_and_in_one_order_on_every_machine():
    """The root lists them the other way round, and their sizes tell them apart."""
    lines = ["g0 = f32[256,256] parameter(0)"]
    for n in range(1, 6):
        lines.append(f"g{n} = {matmul(f'g{n - 1}', f'f32[256,256] parameter({n})')}")
        lines.append(f"p{n} = f32[{40 * n},256] slice(g{n}), slice={{[0:{40 * n}], [0:256]}}")
        lines.append(f"s{n} = f32[{40 * n},256] all-reduce(p{n}), to_apply=add")
    for machine in DESCRIBED.values():
        decisions = decide("\n".join([*lines, "ROOT all = tuple(s5, s4, s3, s2, s1)"]), machine=machine)
        assert sent(decisions) == [("share", 40 * n * 1024) for n in range(1, 6)]
