"""Checkpointing and the activation memory budget."""

import pytest
import torch
import torch._functorch.config
import torch.nn.functional as F
from support.torch_checks import check, compiled, random
from torch.utils.checkpoint import checkpoint

import hlow

NOISES = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "rand": lambda x: x * torch.rand_like(x),
    "randn": lambda x: x * torch.randn(x.shape),
    "bernoulli": lambda x: x * torch.empty_like(x).bernoulli_(0.5),
}


def assert_one_draw(function):
    """The function is x * x * noise."""
    for rows in 64, 48:  # The second makes the sizes dynamic.
        x = torch.ones(rows, 64, requires_grad=True)
        y = function(x)
        y.sum().backward()
        assert y.std() > 0.1
        torch.testing.assert_close(x.grad, 2 * y.detach())


@pytest.mark.parametrize("budget", [0.0, 0.1])
@pytest.mark.parametrize("name", NOISES)
def test_a_memory_budget_draws_nothing_twice(name, budget):
    with torch._functorch.config.patch(activation_memory_budget=budget):
        assert_one_draw(compiled(lambda x: NOISES[name](x) * x))


@pytest.mark.filterwarnings("ignore:hlow leaves")
def test_nor_does_it_repeat_a_draw_that_is_left_to_torch():
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        assert_one_draw(torch.compile(lambda x: x * torch.poisson(x.detach() * 3) * x, backend="hlow"))


def test_a_checkpoint_saves_the_seed_of_a_dropout_mask_and_not_the_mask():
    fast = compiled(lambda x: checkpoint(lambda x: F.dropout(x, 0.5) * x, x, use_reentrant=False))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
        fast(torch.ones(64, 64, requires_grad=True))
    assert sorted(saved) == [1, 64 * 64]
    assert_one_draw(fast)


def test_checkpointed_attention_is_compiled():
    def attend(x):
        return F.scaled_dot_product_attention(x.sin(), x, x).tanh()

    check(lambda x: checkpoint(attend, x, use_reentrant=False), random(2, 2, 5, 8).requires_grad_())


def test_checkpointed_layers_are_recomputed_one_at_a_time(programs):
    layers, rows, hidden = 12, 256, 512

    def layer(x, up, down):
        return F.layer_norm(x + (x @ up).tanh() @ down, [8])

    def model(x, *weights):
        for up, down in zip(weights[::2], weights[1::2]):
            x = checkpoint(layer, x, up, down, use_reentrant=False)
        return x

    weights = [random(*dims).double() / 20 for _ in range(layers) for dims in ((8, hidden), (hidden, 8))]
    check(model, random(rows, 8).double(), *(each.requires_grad_() for each in weights))
    forward, backward = (hlow.compile(text, threads=1).memory for text in programs)
    assert programs[1].count(" opt-barrier(") >= layers
    activation = rows * hidden * 8
    assert forward.result_bytes < activation and backward.temp_bytes < 5 * activation


def test_what_torch_repeats_unasked_has_no_barrier(programs):
    check(lambda x, w: F.gelu((x @ w).sin() @ w).cos(), random(4, 4), random(4, 4).requires_grad_())
    assert "opt-barrier" not in programs[1]


@pytest.mark.filterwarnings("ignore:hlow leaves")
def test_dropout_in_a_branch_that_torch_runs():
    def function(x):
        return torch.cond(x.sum() > 0, lambda y: F.dropout(y, 0.25), lambda y: y * 2, (x,))

    fast = torch.compile(function, backend="hlow")
    first, second = (fast(torch.full((4000,), 3.0)) for _ in range(2))
    assert set(first.tolist()) == {0, 4} and not torch.equal(first, second)
    assert abs((first == 0).float().mean() - 0.25) < 0.04
