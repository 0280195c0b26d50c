"""Compares hlow's PyTorch back end with eager torch."""

import warnings

import torch
from torch.utils._pytree import tree_leaves

import hlow
from hlow.hlo import ops
from hlow.hlo.iteration import CONTRACTIONS
from hlow.passes.implicit import make_explicit
from hlow.passes.layout.matmuls import unit_of
from hlow.passes.pipeline import run_passes
from hlow.readers.aten.types import to_array, to_tensor

torch.set_num_threads(1)


@torch.library.custom_op("tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    """An op that hlow will always lack."""
    return x * 2


doubled.register_fake(lambda x: x * 2)
doubled.register_autograd(lambda context, gradient: gradient * 2)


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


def export(function, *examples, dynamic_shapes=None):
    return torch.export.export(_Function(function), examples, dynamic_shapes=dynamic_shapes)


def exported(function, *examples, dynamic_shapes=None):
    return hlow.compile(export(function, *examples, dynamic_shapes=dynamic_shapes))


def run(executable, *inputs):
    """On tensors, giving one or a list of them."""
    results = executable(*map(to_array, inputs))
    return list(map(to_tensor, results)) if isinstance(results, tuple | list) else to_tensor(results)


class ExportDecisions:
    """What the compiler makes of an exported program, for a CPU with units for int8 and bf16."""

    def __init__(self, program):
        from support.decisions import ZEN_5

        module = run_passes(make_explicit(hlow.parse(program))[0], ZEN_5, verify=True)
        products = [node for node in module.nodes if node.op in CONTRACTIONS]
        self.products = [tuple(x.dtype.name for x in (*node.operands, node)) for node in products]
        self.units = [unit_of(node, ZEN_5).instruction for node in products]
        self.weights = [str(x.shape) for x in module.nodes if x.op is ops.CONSTANT and x.array.size > 8192]
        reductions = [node for node in module.nodes if node.op is ops.REDUCE and not node.is_tuple]
        self.integer_reductions = [node for node in reductions if node.dtype.is_integer]


def tensors(arrays):
    return [torch.from_numpy(x) for x in tree_leaves(arrays)]


def gradients(results, inputs):
    outputs = [x for x in tree_leaves(results) if x.requires_grad]
    if not outputs:
        return ()
    weights = [torch.arange(x.numel()).cos().view(x.shape).to(x.dtype) for x in outputs]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "hlow leaves")
        return torch.autograd.grad(
            outputs, [x for x in inputs if getattr(x, "requires_grad", False)], weights, allow_unused=True
        )


def _compare(ours, function, inputs, parameters=(), **tolerance):
    expected, actual = function(*inputs), ours(*inputs)
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance)
    found, wanted = (gradients(results, [*inputs, *parameters]) for results in (actual, expected))
    torch.testing.assert_close(found, wanted, equal_nan=True, **tolerance)


def check(function, *inputs, parameters=(), **tolerance):
    """Values, types and sizes, and the gradients of whatever requires them."""
    _compare(compiled(function), function, inputs, parameters, **tolerance)


def check_sizes(function, calls):
    """As `check`, for each call's inputs in turn, through one dynamic graph."""
    ours = compiled(function, dynamic=True)
    for inputs in calls:
        _compare(ours, function, inputs)
