import pytest
import torch
import torch.nn.functional as F
from support.torch_checks import check, compiled, doubled, random
from torch.multiprocessing.reductions import StorageWeakRef

import hlow
from hlow.compiler.executable import LoadedProgram


def test_dense_tensors_are_not_copied_in_or_out(monkeypatch):
    calls, run = [], LoadedProgram.run_unshared

    def spy(executable, arguments):
        calls.append((arguments, run(executable, arguments)))
        return calls[-1][1]

    monkeypatch.setattr(LoadedProgram, "run_unshared", spy)
    x = random(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    y = random(5, 4, dtype=torch.bfloat16).T
    results = compiled(lambda x, y: (x * 2, y + y))(x, y)
    ((arguments, arrays),) = calls
    assert [a.ctypes.data for a in (*arguments, *arrays)] == [t.data_ptr() for t in (x, y, *results)]
    torch.testing.assert_close(results, (x * 2, y + y), check_stride=True)


def test_strided_inputs_and_results():
    def function(gaps, repeats, x):
        return (
            gaps + 1,
            repeats * 2,
            x.mT.sin(),
            (x + 1)[1:, ::2],
            x.sum(0).expand(4, 5, 6),
            x.mT.contiguous(),
        )

    inputs = random(9, 8)[2::3, 1:5], random(3).expand(4, 3), random(2, 5, 6)
    torch.testing.assert_close(compiled(function)(*inputs), function(*inputs), check_stride=True)


@pytest.mark.parametrize("target", ["cpu", "reference"])
def test_results_alias_what_they_do_in_torch(target):
    def function(x):
        y = x + 1
        return x[1:].T, y, y[1], x.clone(), y.clone()

    x = random(3, 4)
    of_input, y, of_result, *copies = compiled(function, options={"target": target})(x)
    expected = [x.clone(), y.clone()]
    of_input.zero_()
    of_result.fill_(7)
    assert not x[1:].any() and x[0].all() and (y[1] == 7).all()
    torch.testing.assert_close(copies, expected)


def test_updates_in_place():
    def function(cache, total, row, place):
        cache[:, place] = row[:, None]
        cache[0, ::2].mul_(2)
        total += cache.sum(0)
        return total.relu_() + 1

    inputs = [random(3, 5), random(10)[::2], random(3), torch.tensor([3])]
    twins = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).copy_(x) for x in inputs]
    fast = compiled(function)
    for _ in range(2):
        torch.testing.assert_close((fast(*inputs), inputs), (function(*twins), twins))


def test_an_updated_input_lends_its_memory_to_no_other_result(monkeypatch):
    calls, run = [], LoadedProgram.run_checked

    def spy(executable, arguments):
        calls.append(run(executable, arguments))
        return calls[-1]

    def function(a, b, cache, place):
        before, other = a * b, a.index_fill(0, place, 5)
        b.add_(a)
        a.mul_(3)
        cache[place] = 1.0
        return before, other

    monkeypatch.setattr(LoadedProgram, "run_checked", spy)
    inputs = [random(6), random(6), random(600, 2), torch.tensor([1, 4])]
    twins = [x.clone() for x in inputs]
    torch.testing.assert_close((compiled(function)(*inputs), inputs), (function(*twins), twins))
    assert inputs[2].data_ptr() in [array.ctypes.data for array in calls[0]]
    assert inputs[2]._version > 0  # or autograd would miss the update


def test_a_result_may_be_updated_before_the_backward_pass():
    x = random(3, 4).requires_grad_()
    compiled(lambda x: x.T * 2)(x).mul_(3).sum().backward()
    assert (x.grad == 6).all()


def test_an_op_that_hlow_lacks_is_left_to_torch_with_a_warning(programs):
    def function(x):
        return doubled(x.sin().T).T * x

    x = random(4, 5).requires_grad_()
    with pytest.warns(UserWarning, match=r"tests::doubled at .*test_backend.py:\d+ \(hlow lacks this op\)"):
        result = torch.compile(function, backend="hlow")(x)
    assert len(programs) == 2
    torch.testing.assert_close(result, function(x))
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (result, function(x))))


def test_a_result_that_is_a_strided_view():
    check(lambda x: (x + 1).as_strided((6, 2), (2, 1)), random(3, 4))


def test_sizes_that_depend_on_data():
    def function(x):
        return x[x > 0].sqrt().sum() + torch.fft.rfft(x).abs()

    fast = torch.compile(function, backend="hlow", fullgraph=True)
    with pytest.warns(UserWarning, match="index.Tensor.*depends on data"):
        for x in (random(9), random(9).abs(), -random(9).abs()):
            torch.testing.assert_close(fast(x), function(x))


def test_dropout_follows_the_seed_and_masks_the_gradient():
    fast = compiled(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25)))
    x = torch.ones(100, 200, requires_grad=True)
    torch.manual_seed(1)
    (first, second), (later, _) = fast(x), fast(x)
    torch.manual_seed(1)
    assert fast(x)[0].equal(first)
    torch.testing.assert_close(first.unique(), torch.tensor([0, 4 / 3]))
    for other in second, later:
        assert ((first == 0) & (other == 0)).float().mean() == pytest.approx(1 / 16, abs=0.01)
    assert torch.autograd.grad(first.sum(), x)[0].equal(first)


def test_random_numbers_have_their_distributions():
    from scipy.stats import kstest

    uniform, normal = compiled(lambda x: (torch.rand_like(x), torch.randn(5000)))(torch.empty(5000).double())
    assert kstest(uniform.numpy(), "uniform").pvalue > 0.01 and kstest(normal.numpy(), "norm").pvalue > 0.01


def test_tensors_filled_at_random_in_place():
    from scipy.stats import kstest

    uniform, normal = compiled(lambda x: (x.clone().uniform_(2, 5), x.clone().normal_(1, 3)))(random(5000))
    assert kstest(uniform.numpy(), "uniform", (2, 3)).pvalue > 0.01
    assert kstest(normal.numpy(), "norm", (1, 3)).pvalue > 0.01


def test_checkpointing_and_autocast():
    def function(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            return torch.utils.checkpoint.checkpoint(lambda x: (x @ w).tanh(), x, use_reentrant=False)

    check(function, random(4, 8).requires_grad_(), random(8, 3).requires_grad_(), rtol=0.02, atol=0.02)


def test_source_lines_are_kept(programs):
    def function(x):
        return x.tanh()

    compiled(function)(random(3))
    (tanh,) = (node for node in hlow.parse(programs[0]).entry.nodes if node.op.name == "tanh")
    assert tanh.metadata[1:] == ("aten::tanh", __file__, function.__code__.co_firstlineno + 1)


def test_the_disk_cache_serves_a_second_compilation(tmp_path, monkeypatch):
    def function(x):
        return x.exp()

    monkeypatch.setenv("HLOW_CACHE_DIR", str(tmp_path))
    check(function, random(3))
    torch.compiler.reset()
    monkeypatch.delattr("hlow.compiler.lowering.Lowering")
    check(function, random(3))


def test_the_environment_picks_the_target(monkeypatch):
    monkeypatch.setenv("HLOW_TARGET", "abacus")
    with pytest.raises(hlow.HlowError, match="abacus"):
        compiled(lambda x: x + 1)(random(3))


def test_an_unknown_option_is_refused():
    with pytest.raises(Exception, match="unknown option 'max_autotune'"):
        compiled(lambda x: x + 1, options={"max_autotune": True})(random(3))


def test_the_back_end_may_be_called_outside_torch_compile():
    graph, x = torch.fx.symbolic_trace(lambda x: (x.sin() + 1,)), torch.arange(3.0)
    torch.testing.assert_close(torch._dynamo.lookup_backend("hlow")(graph, [x])(x)[0], x.sin() + 1)


def test_a_weight_may_change_move_and_be_freed():
    model, x = torch.nn.Linear(4, 4, bias=False).requires_grad_(False), random(2, 4)
    fast = compiled(model)
    for change in torch.Tensor.neg_, lambda w: setattr(w, "data", random(4, 4)), torch.Tensor.exp_:
        fast(x)
        change(model.weight)
        torch.testing.assert_close(fast(x), model(x))
    memory = StorageWeakRef(model.weight.untyped_storage())
    model.weight.data = random(4, 4)
    assert memory.expired()
