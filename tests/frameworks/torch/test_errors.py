"""Where eager torch raises, so do `torch.compile` and an exported program. C gets a status."""

import ctypes
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.torch_checks import check, compiled, doubled, exported, random
from torch import tensor

import hlow
from hlow.passes.implicit import make_explicit
from hlow.passes.pipeline import run_passes
from hlow.target import cpu


def asserting(x, i):
    torch._assert_async(i[0] > 0, "not positive")
    return x + 1


def checking(x, i):
    torch._check((i[0].item() + 1) % 4 != 0)
    torch._check(x.sum().item() < 1e9)
    return x + 1


# A function of a 4 x 4 matrix and two integers, then values that eager refuses for the first of these.
CASES = {
    "embedding": (lambda x, i: F.embedding(i, x), 99, -1),
    "index": (lambda x, i: x[i], 4, -5, 2**32),
    "gather": (lambda x, i: x.gather(1, i[None]), 4, -1),
    "scatter": (lambda x, i: x.scatter(1, i[None], 1.0), 4, -1),
    "index_put": (lambda x, i: x.index_put((i,), x[0]), 4, -5),
    "index_add": (lambda x, i: x.index_add(1, i, x[:, :2]), 4, -1),
    "index_copy": (lambda x, i: x.index_copy(0, i, x[:2]), 4, -1),
    "index_fill": (lambda x, i: x.index_fill(0, -i, 7), 5, -4),
    "take": (lambda x, i: x.take(i), 16, -17),
    "cross_entropy": (lambda x, i: F.cross_entropy(x[:2], i), 4, -1),
    "one_hot": (lambda x, i: F.one_hot(i, 4), 4, -1),
    "max_unpool": (lambda x, i: F.max_unpool1d(x[:2, :1], i[:, None], 4), 4, -1),
    "labels": (lambda x, i: F.multilabel_margin_loss(x[0], F.pad(i, (0, 2), value=-1)), 4, -2),
    "probability": (lambda x, i: F.binary_cross_entropy(i / 4, x[0, :2].sigmoid()), 5, -1),
    "quantile": (lambda x, i: x.quantile(i / 20), -1, 21),
    "floor_divide": (lambda x, i: 7 // i, 0),
    "remainder": (lambda x, i: 7 % i, 0),
    "assert_async": (asserting, 0),
    "check": (checking, 3, -1),
}


@pytest.mark.parametrize("through", ["compile", "export"])
@pytest.mark.parametrize("name", CASES)
def test_what_eager_refuses_is_refused(name, through):
    function, *refused = CASES[name]
    x, good = random(4, 4), tensor([1, 2])
    ours = exported(function, x, good) if through == "export" else compiled(function)
    for value in refused:
        with pytest.raises((RuntimeError, IndexError)):
            function(x, tensor([value, 2]))
        # Under `torch.compile`, Python numbers stay in torch.
        with pytest.raises(RuntimeError if (name, through) == ("check", "compile") else hlow.HlowError):
            ours(x, tensor([value, 2]))
    torch.testing.assert_close(torch.as_tensor(ours(x, good)), function(x, good))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, u: x.masked_fill(x > 0, -1e9),
        lambda x, u: torch.full((2,), 1e9, dtype=x.dtype),
        lambda x, u: F.pad(u, (1, 1), value=300),
        lambda x, u: u.clamp(max=300),
        lambda x, u: torch.where(x > 0, u, 300),
        lambda x, u: u.add(u, alpha=256),
        lambda x, u: u // 256,
        lambda x, u: u.long() ** -1,
    ],
)
def test_a_scalar_that_its_type_cannot_take(function):
    inputs = random(3, dtype=torch.float16), random(3, dtype=torch.uint8)
    for run in function, compiled(function), lambda *inputs: exported(function, *inputs)(*inputs):
        with pytest.raises((RuntimeError, hlow.HlowError), match="overflow|[dD]ivision|negative integer"):
            run(*inputs)


def test_scalars_that_just_fit():
    def function(x, u):
        floats = x.masked_fill(x > 0, -65504), x.clamp(max=torch.inf), torch.where(x > 0, x, 1e9)
        floats += (torch.full((), -1e9, dtype=x.dtype), x.float().nan_to_num(0, 1e300))
        return floats, torch.full_like(u, -1), u + 300, u.clamp(max=300.5), torch.full_like(x > 0, 7)

    check(function, random(3, dtype=torch.float16), random(3, dtype=torch.uint8))


def test_an_error_names_the_op_and_the_line():
    with pytest.raises(hlow.HlowError, match=r"embedding at .*test_errors.py:\d+: .* out of range .* size 5"):
        compiled(lambda table, ids: F.embedding(ids, table))(random(5, 2), tensor([0, 5]))


def test_a_graph_that_only_asserts():
    fast = compiled(lambda x: torch._assert_async(x.sum() > 0, "no mass"))
    fast(torch.ones(3))
    for kind in hlow.HlowError, RuntimeError:
        with pytest.raises(kind, match="no mass"):
            fast(torch.zeros(3))


@pytest.mark.filterwarnings("ignore:hlow leaves")
@pytest.mark.parametrize(
    "lookup",
    [
        lambda table, i: table[i],
        lambda table, i: table[(table @ table).argmax() * 0 + i],
        lambda table, i: doubled(table)[i],
    ],
    ids=["a cheap check", "a costly check", "a check after an op of torch's"],
)
def test_a_call_that_fails_leaves_its_inputs_as_they_were(lookup):
    def function(cache, count, table, i):
        cache[count] = 1.0
        count += 1
        return lookup(table, i)

    fast, table = torch.compile(function, backend="hlow"), random(4, 4)
    cache, count = torch.zeros(50, 8), tensor([0])
    with pytest.raises(hlow.HlowError, match="out of range"):
        fast(cache, count, table, tensor([4]))
    assert not cache.any() and count == 0
    torch.testing.assert_close(fast(cache, count, table, tensor([3])), lookup(table, tensor([3])))
    assert cache.sum(1).tolist() == [8] + [0] * 49 and count == 1


def test_indices_that_are_known_are_not_checked_at_run_time(programs):
    def function(table, x):
        return F.embedding(torch.arange(512)[None], table), F.interpolate(x, scale_factor=1.5)

    compiled(function)(random(600, 4), random(1, 2, 90, 90))
    module, _ = make_explicit(hlow.parse(programs[0]))
    nodes = [node for each in run_passes(module, cpu.host()).computations for node in each.nodes]
    assert not [node for node in nodes if node.op.name == "and" and node.rank]


def test_a_c_library_returns_a_status(tmp_path):
    table = random(4, 2)
    exported(lambda ids: F.embedding(ids, table), tensor([0, 1])).save(tmp_path / "model.hlow")
    command = [sys.executable, "-m", "hlow", "compile", "model.hlow", "-o", "model.so"]
    subprocess.run(command, cwd=tmp_path, check=True)
    library, rows, workspace = ctypes.CDLL(tmp_path / "model.so"), np.empty((2, 2), "f"), np.empty(1 << 16)

    def status(*ids):
        arrays = np.array(ids), rows, workspace
        return library.model_run(*(ctypes.c_void_p(x.ctypes.data) for x in arrays), 1)

    assert status(99, 0) < 0 and status(3, 0) == 0
    np.testing.assert_array_equal(rows, table[[3, 0]])
