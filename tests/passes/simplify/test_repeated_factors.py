"""A factor that repeats along a sum of integers multiplies the sum once."""

import pytest
from support.pass_checks import module_of, nodes_of, transformed

from hlow.hlo import ops
from hlow.passes.simplify import simplify

DOT = """
    z = {0}[3] parameter(0)
    w = {0}[40,5] parameter(1)
    b = {0}[3,40] broadcast(z), dimensions={{0}}
    r = {1}
"""
LEFT = "[3,5] dot(b, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}"
RIGHT = "[5,3] dot(w, b), lhs_contracting_dims={0}, rhs_contracting_dims={1}"
CONVOLUTION = """
    z = s8[2] parameter(0)
    w = s8[3,{0},4] parameter(1)
    b = s8[2,7,6] broadcast(z), dimensions={{0}}
    r = s32[2,7,4] convolution(b, w), window={{size=3 pad=1_1}}, dim_labels=b0f_0io->b0f, {1}
"""


@pytest.mark.parametrize("dot", [LEFT, RIGHT])
@pytest.mark.parametrize(("factors", "total"), [("s8", "s32"), ("u8", "s32"), ("s32", "s32"), ("f32", "f32")])
def test_only_a_dot_of_floats_stays(factors, total, dot):
    module = transformed([simplify], module_of(DOT.format(factors, total + dot)))
    assert bool(nodes_of(module, ops.DOT)) == (total == "f32")


@pytest.mark.parametrize(("groups", "features"), [(1, 1), (2, 3)])
def test_a_convolution_without_groups_keeps_one_input_feature(groups, features):
    text = CONVOLUTION.format(6 // groups, f"feature_group_count={groups}")
    module = transformed([simplify], module_of(text))
    (convolution,) = nodes_of(module, ops.CONVOLUTION)
    assert convolution.operands[1].dims == (3, features, 4)
