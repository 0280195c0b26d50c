"""Each test compiles many ops as one graph, since tracing has a fixed cost."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.torch_checks import check, compiled, exported, random

EDGES = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 1.5, 2.5, -2.5, 7.0, math.inf, -math.inf, math.nan, -math.nan]
INTEGERS = [torch.uint8, torch.int8, torch.int32, torch.int64]


def variable(*dims):
    return random(*dims, dtype=torch.float64).requires_grad_()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int32], ids=str)
def test_unary(dtype):
    names = """
        abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc erfinv exp exp2 expm1 floor isinf isnan
        log log10 log1p log2 logical_not neg reciprocal relu round rsqrt sigmoid sign signbit sin sinh sqrt
        tan tanh trunc
    """
    functions = {name: getattr(torch, name) for name in names.split()}
    x = random(19, dtype=dtype)
    x = torch.cat([x, torch.tensor(EDGES[:-1], dtype=dtype)]) if dtype.is_floating_point else x
    check(lambda x: {name: function(x) for name, function in functions.items()}, x)


def test_binary_on_special_values():
    def function(x, y):
        plain = [f(x, y) for f in (torch.maximum, torch.minimum, torch.atan2, torch.pow, torch.copysign)]
        divisions = [x / y, x // y, x % y, torch.fmod(x, y), torch.div(x, y, rounding_mode="trunc")]
        powers = [x**n for n in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.7)]
        return plain, divisions, powers, x.clamp(y, y * 2), x.clamp(max=1), torch.logical_xor(x, y), 2**x

    check(function, torch.tensor(EDGES)[:, None], torch.tensor(EDGES))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers(dtype):
    def function(x, y):
        divisions = [x // y, x % y, torch.fmod(x, y), torch.div(x, y, rounding_mode="trunc"), x / y, x // 3]
        bits = [x & y, x | 5, x ^ y, ~x, x << 2, x >> (y & 3)]
        totals = [x.sum(), x.prod(0), x.cumsum(1), x.amax(0), x.argmin(1), x.any(1), x.all(), x @ x.T]
        return divisions, bits, totals, x ** (y % 4), x * 100, torch.sub(x, y, alpha=3), x.float().mean()

    check(function, random(5, 7, dtype=dtype), random(7, dtype=dtype) | 1)


def test_type_promotion():
    def function(*tensors):
        pairs = [(x, y) for x in tensors for y in (*tensors, 2, 2.5, True)]
        return [(x + y, x * y, x < y) for x, y in pairs], torch.cat(tensors[:4])

    arrays = [random(6, dtype=t) for t in (torch.bool, torch.uint8, torch.int32, torch.float16)]
    check(function, *arrays, torch.tensor(1.5, dtype=torch.float64), torch.tensor(3))


def test_activations_and_losses():
    def function(x, labels):
        activations = [f(x) for f in (F.gelu, F.silu, F.elu, F.relu6, F.softplus, F.leaky_relu, F.glu)]
        loss = F.cross_entropy(x, labels, label_smoothing=0.1)
        return activations, F.gelu(x, approximate="tanh"), x.softmax(0), loss, F.normalize(x)

    check(function, variable(4, 6), torch.tensor([5, -100, 0, 2]))


def test_reductions():
    def function(x):
        totals = [x.sum(), x.sum((0, -1), keepdim=True), x.mean(1), x.amin((0, 2)), x.max(), x.logsumexp(1)]
        spreads = [x.var(1), x.std((0, 1), correction=0), torch.var_mean(x, 2, keepdim=True)]
        return (
            totals,
            spreads,
            x.cumsum(1),
            x[:0].sum(0),
            x[0, 0, 0].sum(0),
            *x.max(1),
            *x.topk(2, 1),
            *x.sort(0),
        )

    check(function, variable(3, 5, 4))


def test_nan_is_the_extreme_and_the_first_of_equals_wins():
    def function(x):
        orders = [*x.sort(stable=True), *x.sort(dim=0, descending=True, stable=True)]
        return orders, *x.max(1), *x.min(0), x.argmax(), x.topk(5).values, x.topk(5, largest=False).values

    x = torch.tensor([EDGES, EDGES[::-1], [1.0, 3.0] * 7, [-math.inf] * 14])
    check(function, x)


def test_views():
    def function(x):
        views = [
            x.mT,
            x[1:, ::2, -3:],
            x[-1],
            x[:, None].expand(3, 2, 5, 4),
            x.flatten(1),
            *x.split([1, 3], 2),
        ]
        views += [x.diagonal(1, 2, 0), x.diagonal(-2, 1, 2), x.unfold(1, 3, 2), x[:, 4:2], x.flip(0, 2)]
        views += [(x + 1).as_strided((3, 4), (7, 2), 5), (x.mT + 1).as_strided((4, 15), (1, 4))]
        built = [x.repeat(2, 1, 2, 1), F.pad(x, (1, -1, 2, 0), value=3), F.pad(x, (2, 1), "reflect")]
        return [y * 2 for y in views], built, x.roll(2, 1), x.tril(), torch.stack([x, -x], 2)

    check(function, variable(3, 5, 4))


def test_indexing():
    def function(x, rows, columns, places):
        picked = [x[rows], x[:, rows, columns], x[rows, :, columns - 4], x.index_select(1, rows)]
        part = x[:2, :3, :2].cos()
        put = [x.scatter(1, places, 7.0), x.scatter_add(1, places, part), x.index_add(0, rows, x * 2)]
        put += [x.index_put((rows, rows), x[0, 0], accumulate=True), x.index_put((x > 0,), x.new_ones(()))]
        reduced = x.detach().scatter_reduce(1, places, part.detach(), "amax", include_self=False)
        put.append(x.detach().masked_scatter(x[0] > 0, x.detach().mT.exp()))
        return picked, put, reduced, x.gather(1, places), F.embedding(places, x[0], padding_idx=1)

    check(
        function,
        variable(3, 5, 4),
        torch.tensor([2, 0, 2]),
        torch.tensor([[1], [3]]),
        random(2, 3, 2, dtype=torch.int64) % 5,
    )


def test_creation():
    def function(x):
        ranges = [
            torch.arange(5),
            torch.arange(9, -3, -4),
            torch.arange(0.5, 2, 0.3),
            torch.linspace(0, 1, 7),
        ]
        return (
            ranges,
            torch.eye(3, 4),
            torch.full_like(x, 2.5),
            x.new_zeros(0, 2),
            x + torch.tensor([1, 2, 3]),
        )

    check(function, random(2, 3))


def test_products():
    def function(x, w, b):
        scaled = torch.addmm(x[0] @ w.T, x[1], w.T, beta=0.5, alpha=2)
        return F.linear(x, w, b), scaled, x @ x.mT, w @ x[0, 0], b @ b, torch.einsum("bij,kj->kbi", x, w)

    check(function, variable(2, 3, 5), variable(4, 5), variable(4))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolutions(rank):
    plain, transposed = getattr(F, f"conv{rank}d"), getattr(F, f"conv_transpose{rank}d")

    def function(x, w, b):
        return [
            plain(x, w, b, stride=2, padding=1),
            plain(x, w[:, :2], padding=5, dilation=2, groups=2),
            plain(x, w[:, :1], stride=3, groups=4),
            transposed(x, w, b, stride=2, padding=1, output_padding=1),
            transposed(x, w[:, :1], dilation=2, output_padding=1, groups=2),
        ]

    check(function, variable(2, 4, *(7, 6, 4)[:rank]), variable(4, 4, *(3, 2, 2)[:rank]), variable(4))


def test_pooling_and_resizing():
    def function(x):
        return [
            *F.max_pool2d(x, 3, 2, 1, return_indices=True),
            F.max_pool2d(x[0], (2, 3), dilation=2, ceil_mode=True),
            F.max_pool3d(x, 2),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, (2, 3), padding=1, count_include_pad=False),
            F.avg_pool3d(x, 2, divisor_override=3),
            F.adaptive_avg_pool2d(x, (3, 11)),
            F.adaptive_avg_pool2d(x, 1),
            F.interpolate(x, scale_factor=2),
            F.interpolate(x, (5, 9), mode="bilinear"),
        ]

    check(function, variable(2, 3, 7, 8))


def test_normalisation():
    def function(x, w, b):
        running = F.batch_norm(x, b.detach(), w.detach().exp(), w, b)
        batch = F.batch_norm(x, None, None, w, b, training=True)
        return running, batch, F.layer_norm(x, [4], w, b), F.layer_norm(x, [3, 4]), F.group_norm(x, 2, w, b)

    check(function, variable(2, 4, 3, 4), variable(4), variable(4))


def test_attention():
    def function(q, k, v, mask):
        attend = F.scaled_dot_product_attention
        shared = attend(q, k[:, :2], v[:, :2], enable_gqa=True)
        return attend(q, k, v, mask, scale=0.3), attend(q, k, v, is_causal=True), shared

    mask = random(2, 1, 5, 6, dtype=torch.bool)
    mask[0, 0, 2] = False
    check(function, variable(2, 4, 5, 8), variable(2, 4, 6, 8), variable(2, 4, 6, 8), mask)


def test_a_remainder_rounds_its_scalar_to_a_narrow_float():
    check(lambda x: (x % 0.3, x.fmod(0.3), 100.1 % x), random(9, dtype=torch.float16) * 50, rtol=0, atol=0)


def test_gradients_through_updates_of_views():
    def function(x):
        y = x.sin()
        y[:, 1:3] += x[:, :2]
        y.t()[0].zero_()
        return y.fill_diagonal_(3)

    check(function, variable(4, 6))


def test_narrow_floats_add_up_in_f32():
    x = torch.ones(3, 1000, dtype=torch.bfloat16)
    check(lambda x: (x.sum(1), x.mean(), x @ x.T, x.softmax(1), x.cumsum(1)), x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_narrow_scatters_add_up_in_f32(dtype):
    def function(zeros, rows, ones):
        places = rows[:, None].expand_as(ones)
        along = zeros.scatter_add(0, places, ones), zeros.scatter_reduce(0, places, ones, "sum")
        return *along, zeros.index_add(0, rows, ones), zeros.index_put((rows,), ones, accumulate=True)

    inputs = torch.zeros(2, 3, dtype=dtype), torch.zeros(4096).long(), torch.ones(4096, 3, dtype=dtype)
    for total in compiled(function)(*inputs):
        assert total.dtype is dtype and total.tolist() == [[4096] * 3, [0] * 3]


def test_digamma_at_its_poles():
    check(lambda x: x.digamma(), torch.tensor([*EDGES, -2.0, 1e-30]))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear"])
def test_resizing_by_a_fraction(mode):
    def function(*images):
        return [
            F.interpolate(
                x, scale_factor=scales[: x.ndim - 2], mode=linear[x.ndim] if mode == "linear" else mode
            )
            for x in images
            for scales in ((1.15, 2.5, 0.7), (2.19, 1.1, 1.3))
        ]

    linear = {3: "linear", 4: "bilinear", 5: "trilinear"}
    # Eager picks its kernel by the rank, the size and the layout.
    images = random(1, 2, 5), random(1, 2, 5, 6), random(1, 2, 5, 130), random(1, 2, 5, 6, 4)
    channels_last = random(1, 4, 5, 130).contiguous(memory_format=torch.channels_last)
    check(function, *images, channels_last, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        [torch.from_numpy(x) for x in exported(function, images[1])(images[1])], function(images[1])
    )


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_bytes_are_resized_in_fixed_point(mode):
    def function(x):
        return F.interpolate(x, scale_factor=1.7, mode=mode), F.interpolate(x, (5, 4), mode=mode)

    check(function, torch.randint(256, (2, 3, 9, 11), dtype=torch.uint8))


def test_an_infinite_pixel_stays_infinite_when_resized():
    check(lambda x: F.interpolate(x, 5, mode="linear"), torch.tensor([[[1, 2, math.inf]]]))
    check(lambda x: F.interpolate(x, 4, mode="linear"), torch.tensor([[[1, -math.inf, 2, 3, 4, 5, 6]]]))


def test_max_pooling_points_to_the_last_nan():
    x = torch.tensor([[[math.nan, 1, 2, 2], [math.nan, 3, 2, 0]]])
    check(lambda x: F.max_pool2d(x, 2, return_indices=True), x)


def test_margin_losses():
    def function(x, labels):
        several = [F.multilabel_margin_loss(x, labels, reduction=each) for each in ("none", "mean", "sum")]
        return several, F.multi_margin_loss(x[0], labels[0, 0], reduction="none")

    check(function, variable(3, 4), torch.tensor([[3, 1, -1, 2], [-1, 0, 0, 0], [2, 2, 0, -1]]))


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_sampling_with_points_and_pixels_that_are_not_finite(mode):
    x, grid = random(2, 2, 3, 4), random(2, 5, 6, 2)
    x[0, 0, 0, 0], grid[1, 0, 0, 0], grid[1, 1, 0, 1] = math.inf, math.nan, math.inf
    check(
        lambda x, grid: [F.grid_sample(x, grid, mode, align_corners=each) for each in (False, True)], x, grid
    )


def test_a_margin_that_is_nan_counts_as_met():
    x, labels = torch.tensor([[1, math.nan, 2], [0.5, 1, 3]]), torch.tensor([0, 1])
    check(lambda x, labels, weight: F.multi_margin_loss(x, labels, 2, weight=weight), x, labels, random(3))
