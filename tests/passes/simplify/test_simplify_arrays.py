"""Rewrites of views, slices, indexing, reductions and empty arrays: one example of each, before and after."""

import pytest
from support.pass_checks import check, module_of, nodes_of, transformed

from hlow.hlo import build, ops
from hlow.hlo.dtypes import S32
from hlow.hlo.ir import Module
from hlow.hlo.shapes import ArrayShape
from hlow.passes.layout.dot_transposes import absorb_transposes
from hlow.passes.simplify import simplify

CALLEES = """
add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT r = f32[] add(a, b) }
max { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT r = f32[] maximum(a, b) }
set { a = f32[] parameter(0)  ROOT b = f32[] parameter(1) }
"""

# name: (the lines that both share, before, after)
EXAMPLES = {
    "plumbing": (
        "x = f32[3] parameter(0)",
        """c = f32[3] copy(x)
        t = (f32[3], f32[3]) tuple(c, x)
        g = f32[3] get-tuple-element(t), index=0
        r = f32[3] negate(g)""",
        "r = f32[3] negate(x)",
    ),
    "keepdims": (
        "x = f32[4] parameter(0)",
        """a = f32[4,1] broadcast(x), dimensions={0}
        s = f32[4,1] rsqrt(a)
        b = f32[4] reshape(s)
        c = f32[4,5] broadcast(b), dimensions={0}
        r = f32[2,4,5] broadcast(c), dimensions={1,2}""",
        "s = f32[4] rsqrt(x)\nr = f32[2,4,5] broadcast(s), dimensions={1}",
    ),
    "unordered broadcast": (
        "x = f32[2,3] parameter(0)",
        "r = f32[3,4,2] broadcast(x), dimensions={2,0}",
        "t = f32[3,2] transpose(x), dimensions={1,0}\nr = f32[3,4,2] broadcast(t), dimensions={0,2}",
    ),
    "reshapes": (
        "x = f32[6] parameter(0)",
        "a = f32[2,3] reshape(x)\nr = f32[3,2] reshape(a)",
        "r = f32[3,2] reshape(x)",
    ),
    "reshape of broadcast": (
        "x = f32[6] parameter(0)",
        "b = f32[4,5,6] broadcast(x), dimensions={2}\nr = f32[20,2,3] reshape(b)",
        "s = f32[2,3] reshape(x)\nr = f32[20,2,3] broadcast(s), dimensions={1,2}",
    ),
    "reshape that tiles": (
        "x = f32[6] parameter(0)",
        "b = f32[4,6] broadcast(x), dimensions={1}\nr = f32[24] reshape(b)",
        None,
    ),
    "transposes cancel across elementwise ops": (
        "x = f32[2,3] parameter(0)\ny = f32[3] parameter(1)",
        """t = f32[3,2] transpose(x), dimensions={1,0}
        b = f32[3,2] broadcast(y), dimensions={0}
        m = f32[3,2] multiply(t, b)
        r = f32[2,3] transpose(m), dimensions={1,0}""",
        "b = f32[2,3] broadcast(y), dimensions={1}\nr = f32[2,3] multiply(x, b)",
    ),
    "reshapes cancel across elementwise ops": (
        "x = f32[6,4] parameter(0)\ny = f32[4] parameter(1)",
        """t = f32[2,3,4] reshape(x)
        b = f32[2,3,4] broadcast(y), dimensions={2}
        m = f32[2,3,4] add(t, b)
        r = f32[6,4] reshape(m)""",
        "b = f32[6,4] broadcast(y), dimensions={1}\nr = f32[6,4] add(x, b)",
    ),
    "transpose of unit dimensions": (
        "x = f32[1,3] parameter(0)",
        "r = f32[3,1] transpose(x), dimensions={1,0}",
        "r = f32[3,1] reshape(x)",
    ),
    "reversals": (
        "x = f32[2,3] parameter(0)",
        "a = f32[2,3] reverse(x), dimensions={0,1}\nr = f32[2,3] reverse(a), dimensions={0}",
        "r = f32[2,3] reverse(x), dimensions={1}",
    ),
    "slices": (
        "x = f32[20] parameter(0)",
        "a = f32[6] slice(x), slice={[2:19:3]}\nr = f32[3] slice(a), slice={[1:6:2]}",
        "r = f32[3] slice(x), slice={[5:18:6]}",
    ),
    "slice of concatenate": (
        "x = f32[3] parameter(0)\ny = f32[4] parameter(1)",
        "c = f32[7] concatenate(x, y), dimensions={0}\nr = f32[2] slice(c), slice={[4:6]}",
        "r = f32[2] slice(y), slice={[1:3]}",
    ),
    "slice of pad": (
        "x = f32[4] parameter(0)\nf = f32[] parameter(1)",
        "p = f32[10] pad(x, f), padding=2_1_1\nr = f32[2] slice(p), slice={[4:7:2]}",
        "r = f32[2] slice(x), slice={[1:3]}",
    ),
    "slice that reaches the padding": (
        "x = f32[4] parameter(0)\nf = f32[] parameter(1)",
        "p = f32[7] pad(x, f), padding=0_3\nr = f32[3] slice(p), slice={[2:5]}",
        None,
    ),
    "pad that crops": (
        "x = f32[6] parameter(0)\nf = f32[] parameter(1)",
        "r = f32[3] pad(x, f), padding=-1_-2",
        "r = f32[3] slice(x), slice={[1:4]}",
    ),
    "neighbouring slices": (
        "x = f32[9] parameter(0)",
        """a = f32[2] slice(x), slice={[1:3]}
        b = f32[4] slice(x), slice={[3:7]}
        r = f32[6] concatenate(a, b), dimensions={0}""",
        "r = f32[6] slice(x), slice={[1:7]}",
    ),
    "constant start": (
        "x = f32[9] parameter(0)",
        "i = s32[] constant(100)\nr = f32[4] dynamic-slice(x, i), dynamic_slice_sizes={4}",
        "r = f32[4] slice(x), slice={[5:9]}",
    ),
    "constant update": (
        "x = f32[9] parameter(0)\nu = f32[2] parameter(1)",
        "i = s32[] constant(-3)\nr = f32[9] dynamic-update-slice(x, u, i)",
        "i = s32[] constant(0)\nr = f32[9] dynamic-update-slice(x, u, i)",
    ),
    "dynamic slices clamp twice": (
        "x = f32[20] parameter(0)\ni = s32[] parameter(1)\nj = s32[] parameter(2)",
        """a = f32[6] dynamic-slice(x, i), dynamic_slice_sizes={6}
        r = f32[2] dynamic-slice(a, j), dynamic_slice_sizes={2}""",
        None,
    ),
    "update read back": (
        "x = f32[9] parameter(0)\nu = f32[2] parameter(1)\ni = s32[] parameter(2)",
        """d = f32[9] dynamic-update-slice(x, u, i)
        s = f32[2] dynamic-slice(d, i), dynamic_slice_sizes={2}
        r = f32[2] negate(s)""",
        "r = f32[2] negate(u)",
    ),
    "gather of one window": (
        "x = f32[9] parameter(0)\ni = s32[1] parameter(1)",
        "r = f32[3] gather(x, i), offset_dims={0}, collapsed_slice_dims={}, start_index_map={0}, "
        "index_vector_dim=0, slice_sizes={3}",
        "s = s32[] reshape(i)\nr = f32[3] dynamic-slice(x, s), dynamic_slice_sizes={3}",
    ),
    "scatter of one window": (
        "x = f32[9] parameter(0)\nu = f32[3] parameter(1)",
        "i = s32[1] constant({2})\n"
        "r = f32[9] scatter(x, i, u), update_window_dims={0}, inserted_window_dims={}, "
        "scatter_dims_to_operand_dims={0}, index_vector_dim=0, to_apply=add",
        """s = f32[3] slice(x), slice={[2:5]}
        a = f32[3] add(s, u)
        i = s32[] constant(2)
        r = f32[9] dynamic-update-slice(x, a, i)""",
    ),
    "reduce of transpose": (
        "x = f32[2,3,4] parameter(0)\nz = f32[] parameter(1)",
        "t = f32[4,2,3] transpose(x), dimensions={2,0,1}\n"
        "r = f32[2,3] reduce(t, z), dimensions={0}, to_apply=max",
        "r = f32[2,3] reduce(x, z), dimensions={2}, to_apply=max",
    ),
    "sum of one element keeps its zero": (
        "x = f32[5,1] parameter(0)\nz = f32[] constant(0)",
        "r = f32[5] reduce(x, z), dimensions={1}, to_apply=add",
        "s = f32[5] reshape(x)\nb = f32[5] broadcast(z), dimensions={}\nr = f32[5] add(s, b)",
    ),
    "sum of one sum": (
        "x = f32[2,5] parameter(0)\nz = f32[] constant(0)\n"
        "s = f32[5] reduce(x, z), dimensions={0}, to_apply=add",
        "k = f32[1,5] reshape(s)\nr = f32[5] reduce(k, z), dimensions={0}, to_apply=add",
        "",
    ),
    "dot of transpose": (
        "x = s32[3,2] parameter(0)\ny = s32[3,4] parameter(1)",
        """t = s32[2,3] transpose(x), dimensions={1,0}
        r = s32[2,4] dot(t, y), lhs_contracting_dims={1}, rhs_contracting_dims={0}""",
        "r = s32[2,4] dot(x, y), lhs_contracting_dims={0}, rhs_contracting_dims={0}",
    ),
    "dot of broadcast": (
        "x = s32[3] parameter(0)\ny = s32[3,4] parameter(1)",
        """b = s32[9,3] broadcast(x), dimensions={1}
        r = s32[9,4] dot(b, y), lhs_contracting_dims={1}, rhs_contracting_dims={0}""",
        """d = s32[4] dot(x, y), lhs_contracting_dims={0}, rhs_contracting_dims={0}
        r = s32[9,4] broadcast(d), dimensions={1}""",
    ),
    "outer product": (
        "x = s32[3] parameter(0)\ny = s32[4] parameter(1)",
        "r = s32[3,4] dot(x, y)",
        """a = s32[3,4] broadcast(x), dimensions={0}
        b = s32[3,4] broadcast(y), dimensions={1}
        r = s32[3,4] multiply(a, b)""",
    ),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name):
    shared, before, after = EXAMPLES[name]
    check([simplify], f"{shared}\n{before}", None if after is None else f"{shared}\n{after}", CALLEES)


@pytest.mark.parametrize("index", ["s8", "u8", "s64"])
@pytest.mark.parametrize("combiner", ["add", "set"])
def test_a_scatter_turned_update_still_skips_what_is_out_of_range(index, combiner):
    text = f"""
        x = f32[200,5] parameter(0)
        i = {index}[2] parameter(1)
        u = f32[3] parameter(2)
        r = f32[200,5] scatter(x, i, u), update_window_dims={{0}}, inserted_window_dims={{0}}, \
            scatter_dims_to_operand_dims={{1,0}}, index_vector_dim=0, to_apply={combiner}
    """
    assert not nodes_of(transformed([simplify], module_of(text, CALLEES), trials=60), ops.SCATTER)


@pytest.mark.parametrize(
    "line",
    [
        "f32[0,3] exponential(none)",
        "f32[3,4] pad(none, z), padding=2_1_3x-1_0_1",
        "f32[3] reduce(none, z), dimensions={0}, to_apply=max",
        "f32[2,3] reduce-window(none, z), window={size=2x1 pad=1_2x0_0}, to_apply=max",
        "f32[3,3] dot(none, none), lhs_contracting_dims={0}, rhs_contracting_dims={0}",
        "f32[2,3] concatenate(none, x, none), dimensions={0}",
        "f32[2,3] dynamic-update-slice(x, none, i, i)",
        "(f32[0,3], s32[0,3]) topk(none), k=3",
        "f32[2,3] scatter(x, nowhere, none), update_window_dims={1}, inserted_window_dims={0}, "
        "scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply=add",
        "f32[2,3] scatter(x, nowhere, x), update_window_dims={0,1}, inserted_window_dims={}, "
        "scatter_dims_to_operand_dims={}, index_vector_dim=0, to_apply=add",
        "f32[1,2] gather(x, nowhere), offset_dims={0,1}, collapsed_slice_dims={}, start_index_map={}, "
        "index_vector_dim=0, slice_sizes={1,2}",
    ],
)
def test_no_op_is_left_with_an_empty_array(line):
    text = f"""
        none = f32[0,3] parameter(0)
        nowhere = s32[0] parameter(1)
        x = f32[2,3] parameter(2)
        z = f32[] parameter(3)
        i = s32[] parameter(4)
        r = {line}
    """
    for node in nodes_of(transformed([simplify], module_of(text, CALLEES))):
        assert node.op in (ops.CONSTANT, ops.TUPLE) or all(x.array.size for x in (node, *node.operands))


DOT = """
    x = s32[2,3] parameter(0)
    y = s32[3,4] parameter(1)
    d = s32[2,4] dot(x, y), lhs_contracting_dims={1}, rhs_contracting_dims={0}
    t = s32[4,2] transpose(d), dimensions={1,0}
"""


def test_a_dot_absorbs_the_transpose_of_its_result():
    after = """
        x = s32[2,3] parameter(0)
        y = s32[3,4] parameter(1)
        r = s32[4,2] dot(y, x), lhs_contracting_dims={0}, rhs_contracting_dims={1}
    """
    check([absorb_transposes], DOT, after)


def test_a_dot_with_another_user_is_not_computed_twice():
    check([absorb_transposes, simplify], DOT + "r = (s32[2,4], s32[4,2]) tuple(d, t)")


def test_layouts_that_a_bitcast_reads_are_left_alone():
    text = """
        x = f32[2,3]{1,0} parameter(0)
        c = f32[2,3]{0,1} copy(x)
        r = f32[6]{0} bitcast(c)
    """
    check([simplify], text)


def test_a_check_that_always_holds_leaves_no_reduction():
    def body(x):
        in_range = build.compare("GE", build.iota((5000,), 0, S32), build.full((5000,), 0, S32))
        return build.select(build.reduce(ops.AND, in_range, True, [0]), x, build.full_like(x, 0))

    entry = simplify(Module("m", build.computation("main", [ArrayShape(S32)], body))).entry
    assert entry.root is entry.parameters[0]
