"""One program serves every size. Each test compiles many ops as one graph, since tracing has a fixed cost."""

import io

import pytest
import torch
import torch.nn.functional as F
from support.torch_checks import check_sizes, compiled, exported, random, tensors
from torch.export import Dim
from torch.utils.checkpoint import checkpoint

import hlow
from hlow.compiler.executable import LoadedProgram
from hlow.frameworks.torch import segment
from hlow.hlo import symbolic

ANY = Dim.DYNAMIC


def variables(*shapes):
    return [random(*dims, dtype=torch.float64).requires_grad_() for dims in shapes]


def test_views_and_reductions_with_their_gradients(programs):
    def function(x):
        rows, columns = x.shape[:2]
        moved = [x[1:, ::2], x[-1], x[:, -2:], x.flip(1), x.transpose(0, 1).flatten(0, 1), x.repeat(2, 1, 1)]
        joined = [
            torch.cat([x, x[:, 1:]], 1),
            F.pad(x, (0, 0, 1, rows)),
            x.roll(1, 1),
            x.flatten().view(-1, 2),
        ]
        totals = [x.mean(1), x.var((0, 1)), x.cumsum(1), x.amax(0), x.log_softmax(1), F.layer_norm(x, [4])]
        numbers = [x * columns**-0.5, x / (rows + columns), x[..., 0] + torch.arange(rows, rows + columns)]
        return [y * 2 for y in moved], joined, totals, numbers

    check_sizes(function, [variables((rows, columns, 4)) for rows, columns in [(5, 7), (3, 12), (9, 5)]])
    assert len(programs) == 2


def test_images_of_any_size_with_their_gradients(programs):
    def function(x, kernel):
        y = F.conv2d(x, kernel, stride=2, padding=1)
        pooled = F.max_pool2d(y, 2), F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)
        return pooled, F.adaptive_avg_pool2d(x, (3, 2)), F.conv_transpose2d(y, kernel, stride=2)

    (kernel,) = variables((4, 3, 3, 3))
    torch._dynamo.mark_static(kernel)
    shapes = (2, 3, 13, 18), (5, 3, 16, 11)
    check_sizes(function, [(x, kernel) for x in variables(*shapes)])
    assert len(programs) == 2


def test_masked_attention_over_embeddings(programs):
    def function(table, ids):
        x = F.embedding(ids, table).unflatten(2, (2, 4)).transpose(1, 2)
        return F.scaled_dot_product_attention(x, x, x, (ids > 0)[:, None, None])

    (table,) = variables((10, 8))
    torch._dynamo.mark_static(table)
    check_sizes(function, [(table, torch.randint(10, dims)) for dims in [(3, 5), (6, 19), (2, 7)]])
    assert len(programs) == 2


def test_generating_with_a_growing_cache(programs):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=2, initializer_range=0.5, **sizes)
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.randint(3, 64, (1, 5))
    settings = {"max_new_tokens": 40, "min_new_tokens": 40, "do_sample": False}
    expected = model.generate(prompt, **settings)
    model.forward = torch.compile(model.forward, backend="hlow")
    assert model.generate(prompt, **settings).equal(expected)
    # The prompt, the first step, and all other steps, whose four cached tensors have one length.
    assert [len(symbolic.argument_symbols(hlow.parse(text))) for text in programs] == [0, 0, 1]


def test_like_sizes_are_one_until_they_differ(programs):
    fast, counts = compiled(lambda x, y: torch.cat([x, y]).cumsum(0)), []
    for lengths in (3, 4), (5, 5), (7, 7), (6, 9), (8, 8), (9, 2):
        x, y = map(random, lengths)
        torch.testing.assert_close(fast(x, y), torch.cat([x, y]).cumsum(0))
        counts.append(len(programs))
    assert counts == [1, 2, 2, 3, 3, 3]


def test_integer_arguments(programs):
    def function(x, factor, count):
        return x * factor + factor // 4 + factor % 3, x.tril(factor), x.new_ones(count + 1) / count

    check_sizes(function, [(random(3, 3), factor, count) for factor, count in [(5, 4), (2, 9), (2**40, 70)]])
    assert len(programs) == 1


def test_arithmetic_on_arguments_is_pythons(programs):
    def function(x, n):
        return x * ((n * 6364136223846793005 + 1) % 1000), x * (n**30 / (n + 1) ** 30)

    check_sizes(function, [(random(3), n) for n in (5, 77)])
    assert len(programs) == 1


def test_an_integer_too_large_for_a_size_may_set_one():
    check_sizes(lambda x, n: x.new_ones(n // 2**30 + 2) * n, [(random(3), n) for n in (2**30, 2**35, 7)])


def test_an_integer_argument_that_overflows_its_type_is_refused(programs):
    fast, x = compiled(lambda x, n: x.masked_fill(x > 0, n), dynamic=True), random(9, dtype=torch.int8)
    for n in 3, -128, 127:
        assert fast(x, n).equal(x.masked_fill(x > 0, n))
    assert len(programs) == 1
    with pytest.raises(RuntimeError, match="overflow"):
        fast(x, 128)


def test_a_float_that_changes_may_divide(programs):
    check_sizes(lambda x, rate: x * (1 / rate), [(random(3), rate) for rate in (0.5, 2.25, -1.5)])
    assert len(programs) == 1


@torch._dynamo.config.patch(capture_scalar_outputs=True)
def test_a_slice_up_to_a_number_from_the_data_is_left_to_torch():
    def function(x, n):
        return x[: n.item()] * 2

    fast, x = torch.compile(function, backend="hlow", fullgraph=True), random(5)
    with pytest.warns(UserWarning, match="slice.*depends on data"):
        for n in torch.tensor([3, 0, 1, -2, 9]):
            torch.testing.assert_close(fast(x, n), function(x, n))


def test_steps_that_are_sizes(programs):
    def function(x):
        y = x.flatten().clone()
        y[:: x.shape[1]] = x[:, 1]
        return x.diagonal(1) * 2, y

    check_sizes(function, [(random(*dims),) for dims in [(4, 7), (5, 9)]])
    assert len(programs) == 1


def test_a_result_whose_size_a_variant_fixes():
    run = torch.compile(lambda step: torch.arange(0, 20, step), backend="hlow", dynamic=True)
    for step in 2, 3, 19, 20, 50:
        assert run(step).tolist() == list(range(0, 20, step))


def test_sizes_that_are_no_polynomials(programs):
    def function(x, n):
        return F.interpolate(x[None], scale_factor=1.1), x.new_ones(n % 3 + 2)

    check_sizes(function, [(random(2, length), n) for length, n in [(30, 7), (50, 11), (19, 6)]])
    assert len(programs) == 1


def test_strides_and_updates_in_place(programs):
    def function(cache, rows, start):
        cache[start : start + len(rows)] = rows
        return cache.T * 2, rows.T.contiguous()

    fast = compiled(function, dynamic=True)
    for length, count, start in (20, 3, 4), (31, 7, 2), (17, 4, 9):
        cache, rows = random(5, length).T, random(count, 10)[:, ::2]
        twin = cache.clone()
        found, expected = (fast(cache, rows, start), cache), (function(twin, rows, start), twin)
        torch.testing.assert_close(found, expected, check_stride=True)
    assert len(programs) == 1


def test_a_fixed_cache_takes_any_number_of_rows_in_its_own_memory(monkeypatch):
    calls, run = [], LoadedProgram.run_checked
    monkeypatch.setattr(LoadedProgram, "run_checked", lambda *given: calls.append(run(*given)) or calls[-1])
    fast = compiled(lambda cache, places, rows: cache.index_copy_(0, places, rows).sum())
    cache = torch.zeros(900, 3)
    for count in 2, 5, 70:
        assert fast(cache, torch.arange(count) * 2, torch.ones(count, 3)) == 3 * count
        assert cache.data_ptr() in [array.ctypes.data for array in calls[-1]]
    with pytest.raises(hlow.HlowError, match="out of range"):
        fast(cache, torch.tensor([1, 3, 900]), torch.ones(3, 3))
    assert cache.sum() == 3 * 70


def test_dropout_and_checkpoints(programs):
    fast = compiled(lambda x: checkpoint(lambda y: F.dropout(y, 0.5), x, use_reentrant=False), dynamic=True)
    for dims in (30, 70), (90, 40):
        x = torch.ones(dims, requires_grad=True)
        y = fast(x)
        assert y.mean().item() == pytest.approx(1, abs=0.1) and torch.autograd.grad(y.sum(), x)[0].equal(y)
    assert len(programs) == 2


def test_sizes_that_torch_assumes_equal_are_checked():
    fast = compiled(F.scaled_dot_product_attention, dynamic=True)
    with pytest.raises(hlow.HlowError, match="sizes do not fit"):
        fast(random(1, 2, 3, 8), random(1, 2, 9, 8), random(1, 2, 5, 8))


def test_an_op_that_needs_fixed_numbers_compiles_for_each_and_says_so_once(programs, monkeypatch):
    monkeypatch.setattr(segment, "KEPT_VERSIONS", 2)

    fast, counts, x = compiled(lambda x, slope: F.leaky_relu(x, slope), dynamic=True), [], random(9)
    with pytest.warns(
        hlow.RecompilationWarning, match=r"leaky_relu at .*test_dynamic_sizes.py.*run time"
    ) as said:
        for slope in 3, 5, 3, 7, 3, 5:
            torch.testing.assert_close(fast(x, slope), F.leaky_relu(x, slope))
            counts.append(len(programs))
    assert counts == [1, 2, 2, 3, 3, 4]
    assert [each.category for each in said].count(hlow.RecompilationWarning) == 1


def test_fixed_numbers_are_told_apart_by_their_bits(programs):
    def function(x, slope):
        return 1 / F.leaky_relu(x, slope.item())

    fast, x = compiled(function, dynamic=True), -torch.ones(3)
    with torch._dynamo.config.patch(capture_scalar_outputs=True), pytest.warns(hlow.RecompilationWarning):
        for slope in torch.tensor([0.0, -0.0, torch.nan, torch.nan]):
            torch.testing.assert_close(fast(x, slope), function(x, slope), equal_nan=True)
    assert len(programs) == 3


def test_exported_sizes_have_their_names_and_ranges():
    def function(x, y):
        return x.softmax(1).sum(0), y * x.shape[0]

    batch = Dim("batch", max=9)
    shapes = {0: batch, 1: ANY}, {0: 2 * Dim("pairs", min=3)}
    executable = exported(function, random(4, 5), random(8), dynamic_shapes=shapes)
    assert "(f32[batch,x_dim1], f32[2*pairs]) -> f32[x_dim1], f32[2*pairs]" in repr(executable)
    for rows, columns, count in (9, 7, 6), (1, 1, 20), (0, 3, 6), (2, 0, 8):
        inputs = random(rows, columns), random(count)
        torch.testing.assert_close(tensors(executable(*inputs)), list(function(*inputs)))
    for rows, count, complaint in (10, 6, "batch 10.*at most 9"), (2, 4, "at least 3"), (2, 7, r"2\*pairs"):
        with pytest.raises(hlow.HlowError, match=complaint):
            executable(random(rows, 3), random(count))


@pytest.mark.parametrize(
    ("function", "least"),
    [
        (lambda x: x.sum(0), 0),
        (lambda x: x[-1] + 1, 1),
        (lambda x: x.amax(0), 1),
        (lambda x: x[:2] + 1, 2),
        (lambda x: x.squeeze(0) + 1, 2),
    ],
)
def test_an_export_admits_sizes_below_two_where_its_trace_holds(function, least):
    executable, x = exported(function, random(5, 3), dynamic_shapes=({0: ANY},)), random(least, 3)
    torch.testing.assert_close(tensors(executable(x)), [function(x)])
    if least:
        with pytest.raises(hlow.HlowError, match=f"at least {least}"):
            executable(x[1:])


class Pairs(torch.nn.Module):
    def forward(self, given):
        return given["x"].view(-1, 2).sum(1)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_an_exports_guards_are_checked(is_loaded):
    program = torch.export.export(Pairs(), ({"x": random(8)},), dynamic_shapes=({"x": {0: ANY}},))
    if is_loaded:
        torch.export.save(program, file := io.BytesIO())
        program = torch.export.load(io.BytesIO(file.getvalue()))
    executable, x = hlow.compile(program), random(14)
    torch.testing.assert_close(tensors(executable(x)), [x.view(-1, 2).sum(1)])
    with pytest.raises(hlow.HlowError, match=r"given_x.shape\[0\] % 2\) == 0"):
        executable(random(9))


def test_an_exports_integer_arguments():
    def function(x, factor, count):
        return x * factor, x.sum().expand(count) + 1

    x = random(3)
    executable = exported(function, x, 3, 5, dynamic_shapes=(None, ANY, ANY))
    torch.testing.assert_close(tensors(executable(x, 2**40, 9)), list(function(x, 2**40, 9)))


@pytest.mark.parametrize("shapes", [None, ({0: ANY},)], ids=["fixed", "dynamic"])
def test_exported_sizes_that_depend_on_data(shapes):
    def function(x):
        count, y = (x[0] > 0).sum().item(), x.clone()
        torch._check(count >= 0)
        torch._check(count <= 6)
        y[x > 0] = x[x > 0].cumsum(0)
        picked = x.nonzero(), x[x > 0].mean(), x[x[:, 0] > 0], x.masked_select(x[0] > 0), x[:, :count] * count
        return *picked, y, torch.arange(count), *x.unique(return_inverse=True, return_counts=True)

    executable = exported(function, random(4, 6), dynamic_shapes=shapes)
    rows = 7 if shapes else 4
    for x in random(rows, 6).round(), torch.zeros(rows, 6), torch.ones(4, 6):
        torch.testing.assert_close(tensors(executable(x)), list(function(x)), equal_nan=True)


def test_the_median_of_what_turns_out_to_be_empty_is_nan():
    def function(x):
        return x[x > 0].median(), x.nanmedian()

    executable = exported(function, random(5), dynamic_shapes=({0: ANY},))
    for x in torch.arange(6.0), -torch.ones(4), random(0):
        torch.testing.assert_close(tensors(executable(x)), list(function(x)), equal_nan=True)


def test_a_size_from_a_number_needs_a_limit():
    with pytest.raises(hlow.HlowError, match="sets a size.*torch._check"):
        exported(lambda n: torch.ones(n.item()), torch.tensor(3))
