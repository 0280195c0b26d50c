"""An exported program's mutated buffers are state, which is compared here with the eager module's."""

import copy
import os
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim, export

import hlow
from hlow.compiler.executable import program_of
from hlow.readers.source import load

ROWS = 512


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)
        self.register_buffer("keys", torch.zeros(2, ROWS, 64), persistent=False)
        self.register_buffer("length", torch.tensor(3))

    def forward(self, x):
        self.keys.index_copy_(1, torch.arange(x.shape[1]) + self.length, self.layer(x))
        self.length.add_(x.shape[1])
        return self.keys.sum(1)


class Peek(nn.Module):
    """Only reads the cache, and has another name for it."""

    def __init__(self, cache):
        super().__init__()
        self.inner = cache

    def forward(self, x):
        return self.inner.layer(x) + self.inner.keys.amax(1)


def rows(count):
    return torch.randn(2, count, 64, generator=torch.Generator().manual_seed(count))


def assert_close(actual, expected):
    np.testing.assert_allclose(np.asarray(actual), expected.detach(), rtol=1e-4, atol=1e-5)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def compiled():
    with torch.no_grad():
        model = Cache()
        return model, hlow.compile(export(model, (rows(2),)))


@pytest.fixture
def pair(compiled):
    return copy.deepcopy(compiled[0]), compiled[1].with_state()


@pytest.mark.parametrize("target", ["cpu", "reference", "cuda:sm_90+sim"])
def test_calls_update_the_state_and_leave_the_module_alone(target):
    model = Cache()
    executable = hlow.compile(export(model, (rows(2),)), target)
    found = [np.asarray(executable(rows(2) * n)) for n in range(3)]
    assert model.length == 3
    for n in range(3):
        assert_close(found[n], model(rows(2) * n))
    assert sorted(executable.state) == ["keys", "length"] and executable.state["length"] == 9
    assert_close(executable.state["keys"], model.keys)


def test_the_cache_is_updated_in_place(pair):
    _, executable = pair
    steps = program_of(executable).runner._inner.runner.inner.image.steps.values()
    assert executable.memory.temp_bytes < ROWS * 64
    assert not [step for step in steps if step.name == "copy" and step.nbytes > ROWS * 64]
    executable(rows(2))
    before = executable.state._values["keys"].ctypes.data
    executable(rows(2))
    assert executable.state._values["keys"].ctypes.data == before


def test_state_is_read_written_copied_and_reset(pair):
    model, executable = pair
    first = executable(rows(2))
    assert_close(first, model(rows(2)))
    branch, seen = executable.with_state(executable.state.copy()), executable.state["keys"]
    second = executable(rows(2))
    assert_close(seen, model.keys)
    assert executable.state["length"] == 7 and branch.state["length"] == 5
    np.testing.assert_array_equal(branch(rows(2)), second)

    given = np.ones((2, ROWS, 64), np.float32)
    executable.state["keys"], executable.state["length"] = given, 0
    model.keys.fill_(1), model.length.zero_()
    assert_close(executable(rows(2)), model(rows(2)))
    assert (given == 1).all()
    executable.state.reset()
    np.testing.assert_array_equal(executable(rows(2)), first)


def test_calls_on_one_state_take_turns(pair):
    model, executable = pair
    x = rows(2).numpy()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: executable(x), range(200)))
    for _ in range(200):
        model(rows(2))
    assert executable.state["length"] == model.length
    assert_close(executable.state["keys"], model.keys)


def test_mistakes_are_refused(pair):
    model, executable = pair
    with pytest.raises(hlow.HlowError, match=r"the state 'keys' is f32\[2,512,64\], but the argument is f64"):
        executable.state["keys"] = np.zeros(3)
    with pytest.raises(hlow.HlowError, match="no array 'key'; it has 'keys', 'length'"):
        executable.state["key"] = 0
    with pytest.raises(hlow.HlowError, match="another program's: 'keys' is absent"):
        executable.with_state(hlow.compile(export(nn.ReLU(), (rows(1),))).state)
    with pytest.raises(hlow.HlowError, match="takes 1 argument, not 2"):
        executable(rows(2), model.keys)
    with pytest.raises(hlow.HlowError, match="cannot be pickled"):
        pickle.dumps(executable.state)
    assert executable.state == executable.state.fresh()
    assert_close(executable(rows(2)), model(rows(2)))
    assert executable.state != executable.state.fresh()


class Buffers(nn.Module):
    """Its `forward` is `step(self, *arguments)`."""

    def __init__(self, step, **buffers):
        super().__init__()
        self.step = step
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def forward(self, *arguments):
        return self.step(self, *arguments)


def checked_early(m, x, at):
    before = m.total.clone()  # a result that may take the state's memory
    m.total.add_(x.sum(0))
    m.cache[2:4] = x[0]
    m.cache.index_copy_(0, at + torch.arange(x.shape[0]), x)
    return before, m.cache.sum(0)


def checked_late(m, x, at):
    m.cache[1] = x[0] * 0 + at
    m.total.add_(x.sum(0))
    return m.total.clone(), m.cache[m.cache[:2].amax().long().reshape(1)]


def checked_in_a_branch(m, x, at):
    m.cache[1] = x[0]
    m.total.add_(x.sum(0))
    rows = torch.cond(at > 0, lambda c, n: c[n.reshape(1)], lambda c, n: c[:1] * 2, (m.cache.clone(), at))
    return m.total.clone(), rows


@pytest.mark.parametrize(
    "step, target, varies",
    [
        (checked_early, "cpu", False),
        (checked_early, "cpu", True),
        (checked_early, "cuda:sm_90+sim", True),
        (checked_late, "cpu", True),
        (checked_in_a_branch, "cpu", True),
    ],
)
def test_a_failed_check_leaves_the_state_as_it_was(step, target, varies):
    model, x = Buffers(step, cache=torch.zeros(32, 64), total=torch.ones(64)), rows(3)[0]
    shapes = [({0: Dim("n", min=1, max=4)} if varies else None, None)]
    executable = hlow.compile(export(model, (x, torch.tensor(4)), dynamic_shapes=shapes), target)
    for at in map(torch.tensor, (5, 9)):
        for found, expected in zip(executable(x * at, at), model(x * at, at)):
            assert_close(found, expected)
        with pytest.raises(hlow.HlowError, match="index"):
            executable(-x, torch.tensor(31 if step is checked_early else 32))
        for name, buffer in model.named_buffers():
            assert_close(executable.state[name], buffer)


def test_the_state_never_lies_in_a_donated_argument():
    def delay(m, x):
        before = m.last.clone()
        m.last.copy_(x)
        return before

    executable = hlow.compile(export(Buffers(delay, last=torch.zeros(4)), (torch.ones(4),)), donate=[0])
    x, seen = np.empty(4, np.float32), []
    for n in 1, 2, 3:
        x[:] = n
        seen.append(executable(x)[0])
    assert seen == [0, 1, 2]


def test_a_state_moves_between_targets():
    model, x = Buffers(lambda m, x: m.total.add_(x).sum(), total=torch.zeros(4)), torch.ones(4)
    on_gpu = hlow.compile(export(model, (x,)), "cuda:sm_90+sim")
    on_cpu = hlow.compile(export(model, (x,))).with_state(on_gpu.state)
    assert [np.asarray(each(x.numpy())) for each in (on_gpu, on_cpu, on_gpu)] == [4, 8, 12]


def test_a_child_must_reset_a_state_that_was_in_use_when_it_forked(pair):
    _, executable = pair
    with executable.state._lock:  # as another thread's call does
        if (child := os.fork()) == 0:
            signal.alarm(20)
            try:
                with pytest.raises(hlow.HlowError, match="when the process forked"):
                    executable.state["length"]
                executable.state.reset()
                os._exit(int(executable.state["length"]))
            finally:
                os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3


def test_a_returned_buffer_is_not_the_state():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(2000))

        def forward(self):
            return self.count.add_(1)

    executable = hlow.compile(export(Counter(), ()))
    assert [x[0] for x in [executable() for _ in range(3)]] == [1, 2, 3]


def test_a_buffer_may_be_updated_through_another_object():
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.cache = SimpleNamespace(total=torch.zeros(3))
            self.register_buffer("total", self.cache.total, persistent=False)

        def forward(self, x):
            return self.cache.total.add_(x).sum()

    program = export(Wrapper(), (torch.ones(3),), strict=False)
    before, executable = str(program), hlow.compile(program)
    executable.state["total"] = np.ones(3, np.float32)
    assert [executable(torch.ones(3)) for _ in range(2)] == [6, 9] and str(program) == before


def test_batch_norm_keeps_its_running_statistics():
    model, x = nn.BatchNorm1d(3), rows(3)
    executable = hlow.compile(export(model, (x,)))
    for _ in range(2):
        assert_close(executable(x), model(x))
    for name, buffer in model.named_buffers():
        assert_close(executable.state[name], buffer)


@pytest.mark.parametrize("donate", [False, True])
def test_an_updated_input_comes_back_as_a_last_result(donate):
    class Doubling(nn.Module):
        def forward(self, x, total):
            return total.add_(x).sum()

    executable = hlow.compile(export(Doubling(), (torch.ones(3), torch.ones(3))), donate=donate)
    x, total = np.ones(3, np.float32), np.full(3, 2, np.float32)
    assert [each.tolist() for each in executable(x, total)] == [9, [3, 3, 3]]
    assert (x[0], total[0]) == (1, 3 if donate else 2)


def test_functions_share_their_state_and_their_weights(tmp_path):
    model, x = Cache(), rows(1)[:, 0]
    programs = {
        "add": export(model, (rows(2),), dynamic_shapes=[{1: Dim("n", max=40)}]),
        "peek": export(Peek(model), (x,)),
    }
    executable = hlow.compile(programs)
    executable.save(tmp_path / "cache.hlow")
    for each in executable, hlow.load(tmp_path / "cache.hlow"), executable.with_state():
        eager = copy.deepcopy(model)
        for count in 5, 1, 33:
            assert_close(each.functions["add"](rows(count)), eager(rows(count)))
            assert_close(each.functions["peek"](x), Peek(eager)(x))
        with pytest.raises(hlow.HlowError, match="n 41, but it must be at most 40"):
            each.functions["add"](rows(41))
        assert each.state["length"] == 42
    with pytest.raises(hlow.HlowError, match="one of 'add', 'peek'"):
        executable(x)


def test_state_of_one_name_must_agree():
    first, second = Cache(), Cache()
    second.length += 1
    with pytest.raises(hlow.HlowError, match="'length' starts with other values in 'b'"):
        hlow.compile({"a": export(first, (rows(1),)), "b": export(second, (rows(1),))})


def test_tied_weights_are_one_parameter():
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False))
    model[1].weight = nn.Parameter(model[0].weight.data)
    x = torch.ones(2, 8)
    source = load(export(model, (x,)))
    assert len(source.constants) == 1
    assert_close(hlow.compile(source)(x), model(x))


def test_a_conjugate_view_is_another_weight():
    w, x = torch.tensor([1 + 2j, 3 - 1j]), torch.ones(2)
    model = Buffers(lambda m, x: (m.w + m.flipped) * x, w=w, flipped=w.conj())
    assert hlow.compile(export(model, (x,)))(x).tolist() == [2, 6]


def test_tensors_that_cannot_be_told_apart_as_state_are_refused():
    whole, x = torch.zeros(4, 2), torch.ones(4)
    add = export(Buffers(lambda m, x: m.a.add_(x).sum(), a=whole[:, 0]), (x,))

    def with_reader(**buffers):
        reader = Buffers(lambda m, x: sum(m.buffers()).sum() * x, **buffers)
        return hlow.compile({"add": add, "read": export(reader, (x,))}).functions

    with pytest.raises(hlow.HlowError, match="two tensors, c and a, that would both be the state 'a'"):
        with_reader(c=whole[:, 0], a=torch.ones(4))
    with pytest.raises(hlow.HlowError, match="a is updated, and c is another view of its memory"):
        with_reader(c=whole)
    functions = with_reader(c=whole[:, 1])
    assert functions["add"](x) == 4 and functions["read"](x).tolist() == [0] * 4
