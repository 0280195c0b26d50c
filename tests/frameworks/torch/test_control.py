import pytest
import torch
from support.torch_checks import check, check_sizes, compiled, doubled, exported, random, tensors
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.utils._pytree import tree_leaves

import hlow

ROWS = ({0: torch.export.Dim.DYNAMIC},)


def branches_and_loops(x):
    by_data = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x * x.shape[0], (x,))
    by_size = torch.cond(x.shape[0] > 4, lambda: x + 1, lambda: x - 1)
    trips, grown = torch.while_loop(lambda i, y: y.abs().sum() < 500, lambda i, y: (i + 1, y * 2 + i), (0, x))
    scanned = scan(lambda total, row: (total / 2 + row, (total * row).sum()), x[0].clone(), x)
    return by_data, by_size, grown * trips, scanned, map_rows(lambda row, y: row.softmax(0) * y, x, x[0] + 1)


def inputs():
    return [(random(rows, 6) + shift,) for rows, shift in [(3, 1), (7, -1), (5, 40)]]


def test_compiled_control_flow_is_one_program(programs):
    check_sizes(branches_and_loops, inputs())
    assert len(programs) == 1


def test_exported_control_flow():
    executable = exported(branches_and_loops, random(4, 6), dynamic_shapes=ROWS)
    for (x,) in inputs():
        torch.testing.assert_close(tensors(executable(x)), tree_leaves(branches_and_loops(x)))


def test_the_gradient_of_a_branch():
    def function(x, w):
        return torch.cond(x.sum() > 0, lambda x: (x @ w).tanh(), lambda x: x @ w.exp(), (x,))

    for shift in 2, -2:
        check(function, (random(3, 4) + shift).requires_grad_(), random(4, 4).requires_grad_())


def test_branches_may_give_different_sizes():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x[:2] + 1, lambda x: x * 2, (x,)).cumsum(0)

    executable = exported(function, random(4, 6), dynamic_shapes=ROWS)
    for (x,) in inputs():
        torch.testing.assert_close(tensors(executable(x)), [function(x)])


def test_only_the_branch_that_is_taken_checks_its_indices():
    fast = compiled(lambda x, i: torch.cond(i.sum() < 9, lambda: x[i], lambda: x[:1].clone()))
    x = random(4)
    assert fast(x, torch.tensor([9])) == x[0]
    with pytest.raises(hlow.HlowError, match="out of range"):
        fast(x, torch.tensor([4]))


def test_each_trip_draws_other_numbers():
    def function(x):
        def trip(i, x):
            return i + 1, torch.cat([x[1:], torch.rand(1, 50)])

        return torch.while_loop(lambda i, x: i < 4, trip, (torch.tensor(0), x))[1], torch.rand(1, 50)

    assert len(torch.cat(compiled(function)(torch.zeros(4, 50))).unique()) == 250


def test_a_branch_with_an_op_that_hlow_lacks_is_left_to_torch():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: doubled(x), lambda x: x + 1, (x,)) * 2

    x = random(5).abs()
    with pytest.warns(UserWarning, match="cond at .* holds tests::doubled"):
        torch.testing.assert_close(torch.compile(function, backend="hlow")(x), function(x))
