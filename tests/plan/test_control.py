"""The two walks of control flow must agree with each other, and with the steps' meaning."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
from support.kernel_runner import compile_kernel

from hlow.backends.artifact import Artifact, pack, unpack
from hlow.codegen.control import StepEmitter
from hlow.kernel.ir import I32
from hlow.plan.control import Repeat, StepRunner, Switch, WhileLoop, lines


@dataclass
class Cell:
    number: int
    nbytes: int


@dataclass
class Add:
    number: int
    amount: int


class Running(StepRunner):
    def __init__(self, cells):
        self.cells = cells

    def read(self, cell):
        return int(self.cells[cell.number])

    def perform(self, step):
        self.cells[step.number] += step.amount


class Emitting(StepEmitter):
    def __init__(self, b, cells):
        self.b, self.cells = b, cells

    def read(self, cell, type):
        return self.b.load(type, self.b.offset(self.cells, cell.number, I32))

    def perform(self, step):
        self.b.store(self.b.load(I32, self.cells, step.number) + step.amount, self.cells, step.number)


BRANCHES = [[Add(1, 10)], [Add(1, 20)], [Add(1, 30)]]
NESTED = [WhileLoop([Add(0, -1)], Cell(0, 1), [Repeat(3, [Switch(Cell(0, 4), BRANCHES)])])]


@pytest.mark.parametrize(
    "steps, given, total",
    [
        *(([Switch(Cell(0, 4), BRANCHES)], n, x) for n, x in [(0, 10), (1, 20), (2, 30), (3, 30), (-2, 30)]),
        *(([Switch(Cell(0, 1), BRANCHES[:2])], truth, x) for truth, x in [(1, 10), (0, 20)]),
        ([Repeat(0, [Add(1, 1)])], 0, 0),
        (NESTED, 1, 0),
        (NESTED, 3, 3 * (30 + 20)),
    ],
)
def test_both_walks_take_the_same_way(steps, given, total):
    in_python, natively = np.array([[given, 0]] * 2, np.int32)
    Running(in_python).run_steps(steps)
    compile_kernel(lambda b, cells: Emitting(b, cells).emit_steps(steps), 1)(natively)
    assert in_python[1] == natively[1] == total


def test_steps_come_back_from_json():
    stored = Artifact(json.loads(json.dumps(pack(NESTED).header)), [])
    steps = unpack(stored, [Cell, Add, Repeat, Switch, WhileLoop])
    assert list(lines(steps, str)) == list(lines(NESTED, str))
