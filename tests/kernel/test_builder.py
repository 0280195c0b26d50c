import numpy as np
from support.kernel_runner import compile_kernel

from hlow.kernel.builder import Builder
from hlow.kernel.ir import F32, I32, I64, Loop, Unit
from hlow.target import cpu


def test_masked_tail_touches_nothing_beyond_it():
    def build(b, x, y):
        with b.loop(0, 21, 8) as i:
            mask = b.first_lanes(21 - i, 8)
            b.store(b.load(F32.times(8), x, i, mask) * 2.0 + 1.0, y, i, mask)

    x, y = np.arange(21, dtype=np.float32), np.zeros(24, np.float32)
    compile_kernel(build, 2)(x, y)
    np.testing.assert_array_equal(y, [*(2 * x + 1), 0, 0, 0])


def test_variables_branches_and_open_loops():
    def collatz_steps(b, numbers):
        n, steps = b.variable(b.load(I64, numbers)), b.variable(0)
        with b.forever():
            b.leave_if(n.get().eq(1))
            with b.if_((n.get() & 1).eq(0)):
                n.set(n.get() >> 1)
            with b.else_():
                n.set(n.get() * 3 + 1)
            steps.set(steps.get() + 1)
        b.store(steps.get(), numbers, 1)

    numbers = np.array([27, 0])
    compile_kernel(collatz_steps, 1)(numbers)
    assert numbers[1] == 111


def test_gather_from_a_table_and_scatter():
    def build(b, y):
        squares = b.table((np.arange(8, dtype=np.int32) ** 2).tobytes())
        b.scatter(b.gather(I32, squares, b.vector([7, 1, 2, 3], I32)), y, b.vector([3, 2, 1, 0], I32))

    y = np.zeros(4, np.int32)
    compile_kernel(build, 1)(y)
    assert list(y) == [9, 4, 1, 49]


def test_pure_work_is_hoisted_and_shared():
    b = Builder(Unit(cpu.host()), "f", [I64])
    with b.loop(0, 10) as i:
        scaled = b.parameters[0] * 3
        assert scaled + i is b.parameters[0] * 3 + i
    hoisted, loop = b.function.body.statements
    assert hoisted is scaled and isinstance(loop, Loop) and len(loop.body.statements) == 1
