"""Compares hlow's PyTorch back end with eager torch."""

import warnings

import torch
from torch.utils._pytree import tree_leaves

import hlow

torch.set_num_threads(1)


def random(*dims, dtype=torch.float32):
    """Draws from torch's generator, which the tests seed."""
    if dtype.is_floating_point:
        return torch.randn(dims).to(dtype)
    return torch.randint(-9, 10, dims).to(dtype) if dtype is not torch.bool else torch.rand(dims) < 0.5


def compiled(function, **settings):
    """The function as one graph, of which no op may be left to torch."""
    inner = torch.compile(function, backend="hlow", fullgraph=True, **settings)

    def call(*arguments, **keywords):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "hlow leaves")
            return inner(*arguments, **keywords)

    return call


class _Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def exported(function, *examples):
    return hlow.compile(torch.export.export(_Function(function), examples))


def gradients(results, inputs):
    outputs = [x for x in tree_leaves(results) if x.requires_grad]
    if not outputs:
        return ()
    weights = [torch.arange(x.numel()).cos().view(x.shape).to(x.dtype) for x in outputs]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "hlow leaves")
        return torch.autograd.grad(
            outputs, [x for x in inputs if x.requires_grad], weights, allow_unused=True
        )


def check(function, *inputs, parameters=(), **tolerance):
    """Values, types and sizes, and the gradients of whatever requires them."""
    expected, actual = function(*inputs), compiled(function)(*inputs)
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance)
    found, wanted = (gradients(results, [*inputs, *parameters]) for results in (actual, expected))
    torch.testing.assert_close(found, wanted, equal_nan=True, **tolerance)
