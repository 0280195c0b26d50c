"""Inputs that share memory with one that is updated, on any call."""

import numpy as np
import pytest
import torch

pytestmark = pytest.mark.filterwarnings("ignore:hlow leaves these ops")


def update(a, b, step):
    a.add_(step)
    return a * b


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "starts", [(6, 3, 0, 1, 7, 3), (3, 6, 1, 3)], ids=["apart at first", "overlapping at first"]
)
def test_each_call_may_overlap_in_its_own_way(starts, dynamic):
    fast = torch.compile(update, backend="hlow", dynamic=dynamic)
    for start in starts:
        ours, theirs = torch.arange(13.0), torch.arange(13.0)
        found = fast(ours[:6], ours[start : start + 6], start + 0.5)
        expected = update(theirs[:6], theirs[start : start + 6], start + 0.5)
        torch.testing.assert_close((found, ours), (expected, theirs))


def test_parts_of_one_buffer_that_are_apart_compile_once(programs):
    fast, buffer = torch.compile(update, backend="hlow"), torch.ones(20)
    for start in 4, 8, 16:
        fast(buffer[:4], buffer[start : start + 4], 1)
    assert len(programs) == 1 and buffer.tolist() == [4] * 4 + [1] * 16


def test_an_input_that_is_a_view_of_a_module_s_buffer():
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.total, self.weight = torch.nn.Buffer(torch.zeros(3)), torch.nn.Parameter(torch.ones(3))

        def forward(self, x):
            self.total.add_(1)
            return (x + 1) * self.weight

    model = Counter()
    fast = torch.compile(model, backend="hlow")
    assert fast(torch.zeros(3)).tolist() == [1] * 3
    fast(model.total[:]).sum().backward()
    assert model.weight.grad.tolist() == [3] * 3


def test_two_storages_over_one_array():
    ours, theirs = np.arange(9.0), np.arange(9.0)
    with pytest.warns(UserWarning, match="leaves this call to torch"):
        found = torch.compile(update, backend="hlow")(*map(torch.from_numpy, (ours[:6], ours[3:])), 10)
    torch.testing.assert_close(found, update(*map(torch.from_numpy, (theirs[:6], theirs[3:])), 10))


def test_overlapping_views_that_have_forgotten_their_base():
    def function(x, y):
        return x.mul_(2) + y

    fast = torch.compile(function, backend="hlow")
    with torch.inference_mode():
        fast(torch.ones(6), torch.ones(6))
        ours, eagers = torch.arange(24.0), torch.arange(24.0)
        with pytest.warns(UserWarning, match="not views of one tensor"):
            got = fast(ours[:6], ours[3:9])
        torch.testing.assert_close((got, ours), (function(eagers[:6], eagers[3:9]), eagers))
