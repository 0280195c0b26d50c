"""Every way in, through the same cases: a donated argument is overwritten only if nobody could tell."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.gpu_targets import UNCHECKED

import hlow
from hlow.backends.gpu.arrays import DeviceArray
from hlow.hlo.shapes import ArrayShape

pytestmark = pytest.mark.filterwarnings("ignore:hlow leaves these ops")

SIZE = 1 << 13  # `hlow.jit` copies anything smaller
VALUES = np.arange(SIZE + 64, dtype=np.float32)


def add_reversed(x, y):
    """Wrong if it writes over `x` while `y` is the same memory."""
    return x + y[::-1]


LOWERED = jax.jit(add_reversed).lower(VALUES[:SIZE], VALUES[:SIZE])


class Compiled:
    """A way in. `own` makes an array that is the caller's to give, and `call` donates its first argument."""

    target = "cpu"

    def __init__(self):
        self.call = hlow.compile(LOWERED, self.target, donate=[0])

    def own(self, values):
        return values.copy()

    def address(self, x):
        return x.address if isinstance(x, DeviceArray) else x.ctypes.data

    def part(self, x, start):
        return x[start : start + SIZE]

    def not_given(self, values):
        array = values.copy()
        array.flags.writeable = False
        return array


class CompiledForGpu(Compiled):
    target = UNCHECKED

    def own(self, values):
        return hlow.compile(jax.jit(lambda x: -x).lower(values), self.target)(-values)

    def part(self, x, start):
        return DeviceArray(x.on, x.owner, x.address + 4 * start, ArrayShape(x.array_shape.dtype, (SIZE,)))


class Jit(Compiled):
    def __init__(self):
        self.call = hlow.jit(add_reversed, donate_argnums=0, target=self.target)

    def own(self, values):
        return hlow.jit(lambda x: -x, donate_argnums=0, target=self.target)(-values)

    def not_given(self, values):
        return values.copy()

    def view(self, x):
        return x[:]


class JitForGpu(Jit, CompiledForGpu):
    def view(self, x):
        x.owner.lend()  # as DLPack does, on a device that has it
        return self.part(x, 0)


class Plugin:
    def __init__(self):
        self.call = jax.jit(add_reversed, donate_argnums=0)

    def own(self, values):
        return -jnp.asarray(-values)

    def address(self, x):
        return x.unsafe_buffer_pointer()

    def part(self, x, start):
        return np.asarray(x)[start : start + SIZE]

    def not_given(self, values):
        memory = np.zeros(SIZE + 16, np.float32)
        start = -memory.ctypes.data % 64 // 4  # so that the plug-in borrows it
        memory[start : start + SIZE] = values
        return memory[start : start + SIZE]

    def view(self, x):
        return np.asarray(x)


class Torch:
    """torch donates by updating, so the caller always sees the change, and only the result is at stake."""

    def __init__(self):
        self.torch = pytest.importorskip("torch")
        self.call = self.torch.compile(lambda x, y: x.add_(y.flip(0)), backend="hlow")

    def own(self, values):
        return self.torch.tensor(values)

    def address(self, x):
        return x.data_ptr()

    def part(self, x, start):
        return x[start : start + SIZE]


@pytest.fixture
def way(request, plugin_device):
    with jax.default_device(plugin_device if request.param is Plugin else None):
        way = request.param()
        yield way
    if request.param is Torch:
        way.torch.compiler.reset()


def through(*ways):
    return pytest.mark.parametrize("way", ways, indirect=True)


PURE = (Compiled, CompiledForGpu, Jit, JitForGpu, Plugin)
X = VALUES[:SIZE]


@through(*PURE, Torch)
def test_an_argument_that_nothing_shares_is_overwritten(way):
    x, y = way.own(X), way.own(2 * X)
    address = way.address(x)
    result = way.call(x, y)
    assert way.address(result) == address
    assert_array_equal(result, add_reversed(X, 2 * X))
    assert_array_equal(y, 2 * X)


@through(*PURE, Torch)
def test_an_argument_that_is_passed_twice(way):
    x = way.own(X)
    assert_array_equal(way.call(x, x), add_reversed(X, X))
    if type(way) in PURE:
        assert_array_equal(x, X)


@through(*PURE, Torch)
@pytest.mark.parametrize("starts", [(0, 64), (64, 0)])
def test_arguments_that_overlap(way, starts):
    whole = way.own(VALUES)
    result = way.call(*[way.part(whole, start) for start in starts])
    assert_array_equal(result, add_reversed(*[VALUES[start : start + SIZE] for start in starts]))
    if type(way) in PURE:
        assert_array_equal(whole, VALUES)


@through(*PURE)
def test_an_argument_that_is_not_the_callers_to_give(way):
    x = way.not_given(X)
    assert_array_equal(way.call(x, way.own(X)), add_reversed(X, X))
    assert_array_equal(x, X)


@through(Jit, JitForGpu, Plugin)
def test_an_argument_with_a_live_view(way):
    x = way.own(X)
    view = way.view(x)
    assert_array_equal(way.call(x, way.own(X)), add_reversed(X, X))
    assert_array_equal(view, X)


@through(Jit, JitForGpu)
def test_an_argument_that_is_donated_twice(way):
    x = way.own(X)
    assert_array_equal(hlow.jit(add_reversed, donate_argnums=(0, 1), target=way.target)(x, x), X + X[::-1])
    assert_array_equal(x, X)
