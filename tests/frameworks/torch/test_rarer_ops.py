"""Each test compiles several ops as one graph, since tracing has a fixed cost."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.torch_checks import check, compiled, exported, random

import hlow


def variable(*dims):
    return random(*dims, dtype=torch.float64).requires_grad_()


def with_ties_and_nan(*dims):
    x = torch.randint(-2, 3, dims).double()
    x[0, [1, 4]], x[1, :2] = math.nan, -math.inf
    return x.requires_grad_()


def test_order_statistics():
    def function(x, y):
        medians = x.median(1), x.nanmedian(1, True), x.median(), x.nanmedian(), y.median(0)
        return medians, x[1:].mode(1), y.kthvalue(2, 0), x.kthvalue(7).values.detach()

    check(function, with_ties_and_nan(5, 8), variable(4, 3))


def test_running_totals():
    x = with_ties_and_nan(4, 40)
    check(
        lambda x, y: (x.cummax(1), x.cummin(0), x.detach().logcumsumexp(1), y.logcumsumexp(0)), x, variable(9)
    )


@pytest.mark.parametrize("length", [0, 7, 300])
def test_searching(length):
    def function(rows, order, values):
        sides = [torch.searchsorted(rows, values, right=right, sorter=order) for right in (False, True)]
        return (
            sides,
            torch.bucketize(values, rows[0, order[0]], out_int32=True),
            torch.searchsorted(rows[1], 0.5),
        )

    rows, values = random(2, length, dtype=torch.int32), random(2, 30, dtype=torch.int32) / 2
    values[0, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    check(function, rows, rows.argsort(), values)


def test_bags():
    def function(table, indices, offsets, weights):
        modes = [
            F.embedding_bag(indices, table, offsets, mode=mode, padding_idx=2) for mode in ("mean", "max")
        ]
        weighted = F.embedding_bag(
            indices, table, F.pad(offsets, (0, 1), value=8), mode="sum", per_sample_weights=weights,
            include_last_offset=True,
        )  # fmt: skip
        return modes, weighted, F.embedding_bag(indices.view(2, 4), table.detach(), mode="max")

    indices, offsets = torch.tensor([1, 2, 4, 1, 2, 0, 3, 1]), torch.tensor([0, 0, 4, 5, 8])
    check(function, variable(5, 3).detach().round().requires_grad_(), indices, offsets, variable(8))


def test_bad_bags():
    table = random(5, 3)
    executable = exported(lambda i, o: F.embedding_bag(i, table, o), torch.arange(3), torch.arange(2))
    for indices, offsets, complaint in (
        ([0, 1, 5], [0, 1], "range"),
        ([0] * 3, [1, 1], "first"),
        ([0] * 3, [0, 4], "beyond"),
    ):
        with pytest.raises(hlow.HlowError, match=complaint):
            executable(np.array(indices), np.array(offsets))


def test_distances():
    def function(x, y):
        between = [torch.cdist(x, y, p) for p in (0, 0.5, 1, 2, 3, math.inf)]
        return between, F.pdist(x[0]), F.pdist(y, 1.5)

    x = variable(2, 4, 3)
    check(function, x, torch.cat([x[0, :1].detach(), variable(4, 3).detach()]).requires_grad_())


def test_uneven_pooling():
    def function(x, draws):
        adaptive = F.adaptive_max_pool2d(x, (3, 4), True), F.adaptive_max_pool3d(x, (2, 9, 2), True)
        return adaptive, F.fractional_max_pool2d(
            x, (2, 3), (4, 3), return_indices=True, _random_samples=draws
        )

    x = with_ties_and_nan(6, 56).detach().view(2, 3, 7, 8).requires_grad_()
    check(function, x, torch.rand(2, 3, 2, dtype=torch.float64))


def test_antialiased_resizing():
    def function(x):
        linear = F.interpolate(x, (4, 15), mode="bilinear", antialias=True, align_corners=True)
        return linear, F.interpolate(x, scale_factor=(0.3, 0.7), mode="bicubic", antialias=True)

    check(function, variable(1, 2, 11, 9))


@pytest.mark.parametrize(
    "rank, mode, padding, aligned",
    [(2, "bilinear", "border", True), (2, "nearest", "zeros", False), (3, "bilinear", "reflection", False)],
)
def test_sampling(rank, mode, padding, aligned):
    grid = random(2, *[3] * rank, rank, dtype=torch.float64)
    grid.view(-1)[:2] = torch.tensor([-1, 1])
    x = variable(2, 2, *[4, 5, 3][:rank])
    check(lambda x, grid: F.grid_sample(x, grid, mode, padding, aligned), x, grid.requires_grad_())


def test_scatters_and_counts():
    def function(x, y, index):
        means = x.index_reduce(0, index, y, "mean"), x.index_reduce(0, index, y, "amax", include_self=False)
        placed = x.put(index - 2, y[:, 0], True), x.masked_scatter(x > 0, y)
        return means, placed, x.detach().histc(4), torch.nonzero_static(x > 0, size=10)

    check(function, variable(3, 4), variable(4, 4), torch.tensor([2, 0, 2, 2]))


def test_the_gradient_of_replicated_edges():
    check(lambda x: F.pad(x, (2, 1, -1, 3), "replicate"), variable(2, 3, 4))


def test_fake_quantisation():
    def function(x, scales, zeros):
        by_channel = torch.fake_quantize_per_channel_affine(x, scales, zeros, 0, -8, 7)
        return by_channel, torch.fake_quantize_per_tensor_affine(x, 0.25, 3, 0, 7)

    x = torch.cat([random(2, 20), torch.tensor([[0.125, 0.375, math.nan], [-0.625, 9, -9]])], 1)
    check(function, x.requires_grad_(), torch.tensor([0.25, 0.1]), torch.tensor([1, -2], dtype=torch.int32))


def test_products():
    def function(x, w, n):
        return F.bilinear(x, x[:, :2], w), torch.addbmm(x[0], w, w.mT, alpha=2), torch._int_mm(n, n.T)

    check(function, variable(5, 3), variable(4, 3, 2), random(3, 40, dtype=torch.int8) * 9)


def test_the_parts_of_floats():
    def function(x, n):
        return torch.frexp(x), torch.ldexp(x, n), x.nextafter(-x), x.hypot(x.flip(0)), x.round(decimals=1)

    x = torch.tensor([0.0, -0.0, 1e-41, -3.14, 3e30, math.inf, math.nan, 0.75])
    check(function, x, torch.tensor([500, 1, 200, -3, -200, -500, 0, 128]), rtol=1e-6, atol=0)


def test_special_functions():
    def function(x):
        windows = [torch.kaiser_window(*each, dtype=x.dtype) for each in ((1,), (6,), (7, False, 30.0))]
        return (
            x.i0(),
            torch.special.i1e(x),
            x.abs().digamma(),
            torch.special.zeta(2.5, x.detach().abs()),
            windows,
        )

    check(lambda x: (x.polygamma(2), x.polygamma(3)), torch.tensor([0, -2, -0.3, 4, math.inf, -math.inf]))
    x = torch.tensor([0.01, -1.5, 7, 19.9, 20, -300], dtype=torch.float64)
    check(function, x.requires_grad_(), rtol=1e-7, atol=0)
    torch.testing.assert_close(compiled(torch.i0)(x.detach()), x.detach().i0(), rtol=1e-14, atol=0)


def test_integers():
    def function(x, y):
        return x.gcd(y), x.lcm(y), torch.triu_indices(3, 4, 1), x.scatter(0, y % 9, 2, reduce="multiply")

    check(function, random(30, dtype=torch.int64) * 6, random(30, dtype=torch.int64) * 4)


def test_as_strided_of_an_input():
    x = random(3, 6)
    check(lambda x: x.as_strided((3, 2), (1, 2)) * 2, x[1])
    found = exported(lambda x: x.as_strided((3, 2), (1, 2), 4) * 2, x)(x.numpy())
    np.testing.assert_array_equal(found, x.as_strided((3, 2), (1, 2), 4) * 2)
    with pytest.raises(Exception, match="hlow leaves"):  # It reads the next row.
        compiled(lambda x: x.as_strided((8,), (1,)) * 2)(x[1])


@pytest.mark.filterwarnings("error::hlow.RecompilationWarning")
def test_one_export_serves_every_batch_and_length():
    class Model(torch.nn.Module):
        def forward(self, x):
            rows, square = x.flatten(1), x.mT @ x + torch.eye(3)
            found = (
                torch.searchsorted(rows.sort().values, rows),
                rows.median(1).values,
                rows.cummax(1).indices,
            )
            return *found, torch.cdist(x, x, 1), torch.linalg.inv(square), torch.fft.rfft(x)

    axes = {0: torch.export.Dim("batch", max=4), 1: torch.export.Dim("length", min=2, max=9)}
    executable = hlow.compile(torch.export.export(Model(), (random(2, 5, 3),), dynamic_shapes=[axes]))
    for x in random(3, 4, 3), random(4, 7, 3):
        torch.testing.assert_close(tuple(map(torch.as_tensor, executable(x.numpy()))), Model()(x))
