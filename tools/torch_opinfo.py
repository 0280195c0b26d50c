"""Runs torch's OpInfo database on hlow, and compares values, gradients and errors with eager torch.

python tools/torch_opinfo.py [--ops N] [--each N] [--seed N] [--dtypes float32,int64]
                            [--export] [--dynamic] [--left] [PATTERN]
"""

import argparse
import collections
import itertools
import logging
import math
import random
import re
import sys
import warnings
from typing import NamedTuple

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import hlow
from hlow.frameworks.torch.backend import backend
from hlow.readers.aten.types import to_array, to_tensor

DTYPES = "float32,float64,bfloat16,float16,int64,int32,uint8,bool,complex64"
# The relative and absolute tolerances that `torch.testing.assert_close` has by default.
TOLERANCES = {
    torch.float64: (1e-7, 1e-7),
    torch.float32: (1.3e-6, 1e-5),
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
}
MOST_SAMPLES = 300  # to choose from, of each kind: some ops have tens of thousands
# Ops whose integer tensors are indices that eager checks. With a bad one, others would corrupt memory.
INDEXING = re.compile(
    r"(__getitem__|gather|take|put|scatter|index_"
    r"|nn.functional.(embedding$|nll_loss|cross_entropy|one_hot|multi.*_margin_loss|max_unpool.d$))"
)
# Differences that docs/pytorch.md explains, as patterns for the op and the kind of case.
EXPLAINED = {
    "an infinite or NaN weight meets padding": r"nn.functional.conv\w+ edge",
    "eager's order of steps decides between infinity and NaN": (
        r"((var|std)_mean\S*|\S*(layer|batch|instance|group)_norm\S*|_softmax_backward_data) edge"
    ),
    "the order of equals is unspecified": (
        r"(kthvalue|mode) edge|(msort|sort|argsort|topk|kthvalue|mode) \w+ \d+ \('(?!float32|float64)"
    ),
    "an algorithm's order of steps decides how far an infinity or NaN spreads": (
        r"(fft\.|i?stft|linalg\.|cholesky|lu|qr|geqrf|ormqr|svd|pinverse|logdet|triangular_solve)\S* edge"
    ),
    "the sign of an eigenvector or a singular vector is free": r"((linalg\.)?svd|linalg\.eigh?) (?!error)",
    "eager multiplies by alpha = 1 + 0i, so an infinity gives NaN": r"(add|r?sub) \w+ \d+ \('complex",
    "tracing converts to the type of `out`": r"(aminmax|complex|kthvalue|multinomial) error .*'out'",
    "eager attends to nothing from a NaN query": r"\S*scaled_dot_product_attention edge",
    "C++ leaves a float that no integer holds undefined": (
        r"(byte|char|short|int|long) \w+ \d+ \('(b?float|complex)|\S*grid_sample\S* edge"
    ),
}
VERDICTS = "agree", "raise as eager does", "are left to torch", "differ as explained", "differ"
AGREES, RAISES, LEFT, KNOWN, DIFFERS = VERDICTS


class Case(NamedTuple):
    op: object
    kind: str  # sample, reference, edge, index, gradient or error
    number: int
    arguments: tuple  # the input, the other arguments and the keywords

    def __str__(self):
        def brief(x):
            return f"{str(x.dtype)[6:]}{list(x.shape)}" if isinstance(x, torch.Tensor) else x

        leaves, structure = tree_flatten(self.arguments)
        return (
            f"{self.op.full_name} {self.kind} {self.number} {tree_unflatten(map(brief, leaves), structure)}"
        )


class Call(torch.nn.Module):
    """A case as a function of its tensors alone."""

    def __init__(self, case):
        super().__init__()
        self.function = case.op.op
        self.leaves, self.structure = tree_flatten(case.arguments)

    def forward(self, *tensors):
        given = iter(tensors)
        leaves = [next(given) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        first, others, keywords = tree_unflatten(leaves, self.structure)
        return self.function(first, *others, **keywords)


class Unrepeatable(TorchDispatchMode):
    """Notices random numbers, which have no one right value."""

    found = False

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        before = torch.get_rng_state() if torch.Tag.nondeterministic_seeded in op.tags else None
        result = op(*arguments, **keywords or {})
        self.found |= before is not None and not before.equal(torch.get_rng_state())
        return result


def with_edge_values(x, chance):
    if not isinstance(x, torch.Tensor) or not x.is_floating_point() or x.layout != torch.strided:
        return x
    edges = chance.choice([[math.nan], [math.inf], [-math.inf], [0.0, -0.0], [math.inf, -math.inf, math.nan]])
    x = x.clone(memory_format=torch.contiguous_format)
    for place in chance.sample(range(x.numel()), min(x.numel(), chance.choice([0, 1, 1 + x.numel() // 4]))):
        x.view(-1)[place] = chance.choice(edges)
    return x


def with_an_odd_index(x, chance):
    if not isinstance(x, torch.Tensor) or x.dtype not in (torch.int32, torch.int64) or not x.numel():
        return x
    x = x.clone(memory_format=torch.contiguous_format)
    x.view(-1)[chance.randrange(x.numel())] = chance.choice([-1, -1, -1000, 1000, int(x.max()) + 1])
    return x


def cases_of(op, dtype, each, seed):
    """At most `each` of every kind."""
    chance = random.Random(f"{seed} {op.full_name} {dtype}")

    def chosen(kind, samples):
        numbered = list(enumerate(itertools.islice(samples, MOST_SAMPLES)))
        for number, sample in chance.sample(numbered, min(each, len(numbered))):
            arguments = sample.input, sample.args, sample.kwargs
            if alter := {"edge": with_edge_values, "index": with_an_odd_index}.get(kind):
                leaves, structure = tree_flatten(arguments)
                arguments = tree_unflatten([alter(x, chance) for x in leaves], structure)
            yield Case(op, kind, number, arguments)

    if dtype in op.supported_backward_dtypes("cpu"):
        yield from chosen("gradient", op.sample_inputs("cpu", dtype, requires_grad=True))
    else:
        yield from chosen("sample", op.sample_inputs("cpu", dtype))
    if op.reference_inputs_func:
        yield from chosen("reference", op.reference_inputs("cpu", dtype))
    if dtype.is_floating_point:
        yield from chosen("edge", op.sample_inputs("cpu", dtype))
        if INDEXING.match(op.full_name):
            yield from chosen("index", op.sample_inputs("cpu", dtype))


def error_cases_of(op):
    for number, error in enumerate(op.error_inputs("cpu") if op.error_inputs_func else ()):
        sample = error.sample_input
        yield Case(op, "error", number, (sample.input, sample.args, sample.kwargs))


def tensors_of(case, in_float64=False):
    """Copies with the same strides. An error may lie in what tensors share, so its case has the originals."""

    def copy(x):
        if in_float64 and x.is_floating_point():
            return x.detach().double().requires_grad_(x.requires_grad)
        if case.kind == "error" or x.layout != torch.strided:
            return x
        storage = x.untyped_storage().clone()
        twin = x.new_empty(0).detach().set_(storage, x.storage_offset(), x.shape, x.stride())
        return twin.requires_grad_(x.requires_grad)

    return [copy(x) for x in tree_leaves(case.arguments) if isinstance(x, torch.Tensor)]


def outcome(function, tensors):
    """The results, the arguments afterwards, and the gradients of a weighted sum of the results."""
    results = tree_leaves(function(*tensors))
    outputs = [x for x in results if isinstance(x, torch.Tensor) and x.requires_grad]
    variables = [x for x in tensors if x.requires_grad]
    if not outputs or not variables:
        return [*results, *tensors]
    # Quarters, which every type holds exactly.
    weights = [((torch.arange(x.numel()) * 5 % 11 - 4) / 4).view(x.shape).to(x.dtype) for x in outputs]
    found = torch.autograd.grad(outputs, variables, weights, allow_unused=True, materialize_grads=True)
    return [*results, *tensors, *found]


def errors(x, right, dtype):
    """Each element's distance from the right value, in tolerances."""
    relative, absolute = TOLERANCES[dtype]
    x, right = x.double(), right.double()
    same = (x == right) | (x.isnan() & right.isnan())
    distance = (x - right).abs() / (absolute + relative * right.abs())
    return torch.where(same, 0, distance.nan_to_num(math.inf, math.inf))


def difference(ours, eager, exact):
    """Where a float is not near eager's, it may be at most twice as far from float64's as eager's are."""
    if ours.layout != torch.strided or ours.is_complex():
        return None if torch.allclose(ours.to_dense(), eager.to_dense(), 1e-4, 1e-4, True) else "values"
    if ours.dtype in TOLERANCES:
        wrong = errors(ours, eager, ours.dtype) > 1
        if wrong.any() and (right := exact()) is not None and right.shape == ours.shape:
            eagers_worst = errors(eager, right, ours.dtype).nan_to_num(posinf=0).max()
            wrong &= errors(ours, right, ours.dtype) > max(1, 2 * eagers_worst)
    else:
        wrong = ours != eager
    if not wrong.any():
        return None
    return (
        f"{int(wrong.sum())} of {wrong.numel()}: {ours[wrong][:3].tolist()} for {eager[wrong][:3].tolist()}"
    )


def compare(case, found, expected, has_values):
    def exact(number):
        try:
            return outcome(Call(case), tensors_of(case, in_float64=True))[number].detach()
        except Exception:
            return None

    if len(found) != len(expected):
        return f"{len(found)} values for {len(expected)}"
    for number, (ours, eager) in enumerate(zip(found, expected)):
        if not isinstance(eager, torch.Tensor):
            complaint = has_values and repr(ours) != repr(eager) and f"{ours} for {eager}"
        elif (ours.dtype, ours.shape) != (eager.dtype, eager.shape):
            complaint = f"{ours.dtype}{list(ours.shape)} for {eager.dtype}{list(eager.shape)}"
        else:
            complaint = has_values and difference(ours.detach(), eager.detach(), lambda n=number: exact(n))
        if complaint:
            return f"value {number}: {complaint}"
    return None


class LeftToTorch(Exception):
    pass


def through_compile(case, tensors, dynamic=False):
    call, graphs = Call(case), []

    @torch.compiler.allow_in_graph  # or Dynamo would break its graph at the database's wrappers
    def whole(*tensors):
        return call.forward(*tensors)

    def counting(graph, inputs):
        graphs.append(graph)
        return backend(graph, inputs)

    torch.compiler.reset()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "hlow leaves")
            found = outcome(torch.compile(lambda *x: whole(*x), backend=counting, dynamic=dynamic), tensors)
    except Exception as error:
        # Dynamo would break its graph at a size that depends on data, if it could see inside.
        cause = getattr(error, "inner_exception", None)
        depends_on_data = isinstance(cause, DataDependentOutputException | DynamicOutputShapeException)
        if depends_on_data or "hlow leaves" in str(error):
            raise LeftToTorch(cause or error) from None
        raise
    if not graphs:
        raise LeftToTorch
    return found


def through_export(case, tensors, dynamic=False):
    axes = (tuple([torch.export.Dim.AUTO] * x.ndim for x in tensors),) if dynamic and tensors else None
    try:
        executable = hlow.compile(torch.export.export(Call(case), tuple(tensors), dynamic_shapes=axes))
    except Exception as error:
        if isinstance(error, hlow.HlowError) and "cannot compile this exported" not in str(error):
            raise
        raise LeftToTorch(error) from None
    return [*(to_tensor(x) for x in tree_leaves(executable(*map(to_array, tensors)))), *tensors]


def differing(case, complaint):
    is_explained = any(re.match(pattern, str(case)) for pattern in EXPLAINED.values())
    return KNOWN if is_explained else DIFFERS, complaint


def judge(case, through=through_compile, dynamic=False):
    """The verdict, and what differs."""
    if through is through_export:
        leaves, structure = tree_flatten(case.arguments)
        leaves = [x.detach() if isinstance(x, torch.Tensor) else x for x in leaves]
        case = case._replace(arguments=tree_unflatten(leaves, structure))
    try:
        with Unrepeatable() as randomness:
            Call(case)(*tensors_of(case))
        expected = outcome(Call(case), tensors_of(case))
    except Exception as error:
        expected = error
    try:
        found = through(case, tensors_of(case), dynamic)
    except LeftToTorch as reason:
        return LEFT, str(reason)
    except Exception as error:
        if isinstance(expected, Exception):
            return RAISES, None
        return DIFFERS, f"raises {type(error).__name__}: {error}"
    if isinstance(expected, Exception):
        return differing(case, f"does not raise {type(expected).__name__}: {expected}")
    complaint = compare(case, found, expected, not randomness.found and "empty" not in case.op.name)
    return differing(case, complaint) if complaint else (AGREES, None)


def chosen_ops(pattern="", count=None, seed=0):
    ops = [op for op in op_db if re.search(pattern, op.full_name)]
    return random.Random(seed).sample(ops, min(count, len(ops))) if count else ops


def all_cases_of(op, dtypes, each, seed, with_errors=True):
    cases = list(error_cases_of(op)) if with_errors else []
    for dtype in dtypes:
        if dtype in op.supported_dtypes("cpu"):
            cases += cases_of(op, dtype, each, seed)
    return cases


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the ops' names")
    parser.add_argument("--ops", type=int, help="take only this many ops, at random")
    parser.add_argument("--each", type=int, default=2, help="cases of each kind, for each op and type")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtypes", default=DTYPES)
    parser.add_argument("--no-errors", action="store_true", help="leave out the error inputs")
    parser.add_argument("--export", action="store_true", help="go through torch.export, not torch.compile")
    parser.add_argument("--dynamic", action="store_true", help="make every size symbolic")
    parser.add_argument("--left", action="store_true", help="also list the cases that are left to torch")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    dtypes = [getattr(torch, name) for name in options.dtypes.split(",") if name]
    ops = chosen_ops(options.pattern, options.ops, options.seed)

    through = through_export if options.export else through_compile
    counts = collections.Counter()
    for op in ops:
        for case in all_cases_of(op, dtypes, options.each, options.seed, not options.no_errors):
            verdict, complaint = judge(case, through, options.dynamic)
            counts[verdict] += 1
            if verdict == DIFFERS or verdict == LEFT and options.left:
                print(f"{str(case)[:300]}: {' '.join(complaint.split())[:300]}", flush=True)
    summary = ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS)
    print(f"Of {counts.total()} cases of {len(ops)} ops, {summary}")
    return counts[DIFFERS] > 0


if __name__ == "__main__":
    sys.exit(main())
