"""What AOTAutograd traces is kept in the disk cache. `torch.compiler.reset` stands for a new process."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from support.torch_checks import check, compiled, doubled, random
from torch.nn.attention import SDPBackend, sdpa_kernel

import hlow
from hlow.compiler.lowering import Lowering
from hlow.frameworks.torch import backend


@pytest.fixture
def traces(tmp_path, monkeypatch):
    monkeypatch.setenv("HLOW_CACHE_DIR", str(tmp_path))
    calls, trace = [], backend.aot_autograd
    monkeypatch.setattr(backend, "aot_autograd", lambda **given: calls.append(None) or trace(**given))
    return calls


def afresh(function, *inputs, **settings):
    torch.compiler.reset()
    return torch.compile(function, backend="hlow", **settings)(*inputs)


def agree(function, *inputs, **tolerance):
    found, expected = afresh(function, *inputs), function(*inputs)
    torch.testing.assert_close(found, expected, check_stride=True, equal_nan=True, **tolerance)


def test_a_hit_neither_traces_nor_compiles_and_reads_the_new_weights(traces, monkeypatch):
    def model():
        layers = torch.nn.Conv1d(4, 4, 3), torch.nn.GELU(), torch.nn.LayerNorm(6), torch.nn.MaxPool1d(2)
        return torch.nn.Sequential(*layers).eval()

    with torch.no_grad():
        agree(model(), random(2, 4, 8))
        monkeypatch.delattr(Lowering, "compile")
        agree(model(), random(2, 4, 8))
    assert len(traces) == 1


def test_every_kind_of_argument_comes_back(traces, programs):
    def function(x, n):
        y = x[..., 1:, None].to(torch.bfloat16).float() + torch.tensor([1.0, -2.0])
        masked = x.masked_fill(x > 0, -torch.inf) * torch.tensor(0.5, dtype=torch.bfloat16)
        made = torch.full_like(x, -0.0, memory_format=torch.contiguous_format), torch.arange(3, device="cpu")
        return y, masked, x * (1 + 2j), x.sort(1).indices, (x + 1).T[1:], x[:, n], *made

    for _ in range(2):
        agree(function, random(3, 4), torch.tensor([3, 0]))
    assert len(traces) == 1 and programs[: len(programs) // 2] == programs[len(programs) // 2 :]


def test_numbers_that_compare_equal_are_told_apart(traces):
    for number in [0, 0.0, -0.0, False] * 2:
        function = functools.partial(lambda x, n: x.new_ones(2) / (x * n), n=number)
        agree(function, torch.tensor([1, 2]))
    assert len(traces) == 4


def test_types_sizes_and_strides_are_in_the_key(traces):
    def function(x):
        return x.reshape(-1) * 2, x + 1

    x = random(4, 4)
    for each in [x, x.T, x.double(), x[:2], x[0].expand(4, 4)] * 2:
        agree(function, each)
    assert len(traces) == 5


@contextlib.contextmanager
def in_doubles():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def test_torchs_settings_are_in_the_key(traces):
    def function(x):
        return F.scaled_dot_product_attention(x, x, x) @ x.mT, torch.ones(2) / 3

    x = random(1, 2, 4, 8)
    settings = [
        contextlib.nullcontext,
        torch.inference_mode,
        in_doubles,
        lambda: sdpa_kernel(SDPBackend.MATH),
    ]
    settings += [functools.partial(torch.autocast, "cpu", dtype) for dtype in (torch.bfloat16, torch.float16)]
    for setting in settings * 2:
        with setting():
            agree(function, x, atol=0.1, rtol=0.05)
    assert len(traces) == len(settings)


def test_training_is_traced_each_time_and_never_takes_the_trace_for_inference(traces):
    model, x = torch.nn.Linear(3, 2), random(4, 3)
    for _ in range(2):
        with torch.no_grad():
            agree(model, x)
        torch.compiler.reset()
        check(model, x, parameters=list(model.parameters()))
    assert len(traces) == 3


def test_a_function_that_turns_gradients_off_gives_none_on_a_hit(traces):
    def function(x):
        with torch.no_grad():
            return x * 2

    for _ in range(2):
        assert not afresh(function, random(3).requires_grad_()).requires_grad and torch.is_grad_enabled()
    assert len(traces) == 1


def updating(x):
    return x.mul_(2) + 1


def viewing(x):
    return x[1:], x + 1


def leaving_gradients_off(x):
    torch.set_grad_enabled(False)
    return x + 1


@pytest.mark.parametrize("function", [updating, viewing, leaving_gradients_off])
def test_a_graph_that_does_more_than_give_results_is_traced_each_time(traces, function):
    def outcome(run, x):
        with torch.enable_grad():
            results = run(x)
            return results, x, torch.is_grad_enabled(), results[0]._base is x

    for _ in range(2):
        x = random(3, 4)
        expected = outcome(function, copy.deepcopy(x))
        torch.testing.assert_close(outcome(functools.partial(afresh, function), x), expected)
    assert len(traces) == 2


def test_sizes_that_vary_are_traced_each_time_and_compiled_once(traces, monkeypatch):
    for _ in range(2):
        torch.compiler.reset()
        function = compiled(lambda x: x.softmax(0), dynamic=True)
        for x in random(5), random(9):
            torch.testing.assert_close(function(x), x.softmax(0))
        monkeypatch.setattr(Lowering, "compile", None)
    assert len(traces) == 2


def test_a_users_function_may_change_under_its_name(traces):
    for factor in 2, 3:

        @torch.compiler.allow_in_graph
        @torch.no_grad()
        @functools.wraps(F.silu)
        def scaled(x, factor=factor):
            return x * factor

        agree(lambda x, scaled=scaled: scaled(x), random(3))
    assert len(traces) == 2


def test_a_custom_op_may_change_under_its_name(traces):
    for factor in 2, 3:
        with torch.library._scoped_library("cached_traces", "FRAGMENT") as library:
            library.define("scaled(Tensor x) -> Tensor")
            library.impl("scaled", lambda x, factor=factor: x * factor, "CompositeImplicitAutograd")
            agree(lambda x: torch.ops.cached_traces.scaled(x), random(3))
    with pytest.warns(UserWarning, match="leaves these ops"):
        agree(doubled, random(3))


def test_a_hit_leaves_the_same_ops_to_torch(traces):
    for _ in range(2):
        with pytest.warns(UserWarning, match="leaves these ops to torch: aten::as_strided"):
            agree(lambda x: (x[1:] * 2).sin()[::2].as_strided((2,), (1,), 1) + 1, random(9))
    assert len(traces) == 1


def test_a_hit_names_its_own_line_in_an_error(traces):
    functions = [
        lambda x, n: x[n],
        lambda x, n: x[n],
    ]
    for function in functions * 2:
        with pytest.raises(hlow.HlowError, match=f"traces.py:{function.__code__.co_firstlineno}:"):
            afresh(function, random(3), torch.tensor([7]))
    assert len(traces) == 2


def test_a_hit_draws_new_random_numbers(traces):
    def draw(seed):
        torch.manual_seed(seed)
        return afresh(lambda x: x + torch.rand_like(x), torch.zeros(8))

    assert torch.equal(draw(0), draw(0)) and not torch.equal(draw(0), draw(1)) and len(traces) == 1


def test_torchs_own_switch_turns_it_off(traces):
    with torch.compiler.config.patch(force_disable_caches=True):
        for _ in range(2):
            agree(lambda x: x + 1, random(3))
    assert len(traces) == 2
