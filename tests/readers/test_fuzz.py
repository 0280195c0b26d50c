"""Damaged programs are either refused with an HlowError, or are valid through and through."""

import math
import random
import re

import numpy as np
import pytest
from support.hlo_samples import BODIES, RUNNABLE, SAMPLES, module_of

import hlow
from hlow import HlowError
from hlow.hlo import ops
from hlow.hlo.shapes import ArrayShape, leaves
from hlow.hlo.verifier import verify
from hlow.readers.proto import write_proto
from hlow.readers.proto.schema import message_class
from hlow.reference import evaluate

TOKEN = re.compile(r"\d+|[A-Za-z_][\w-]*|\s+|.")
NUMBERS = [0, 1, 2, 3, 4, -1, 7, 2**31, 2**63 - 1]
OPCODES = [
    *ops.BY_NAME,
    "scan",
    "ragged-dot",
    "exp2",
    "log2",
    "copy-start",
    "add-start",
    "async-done",
    "domain",
]
STRAYS = [*"(){}[],=\"'#%\\/*?x_:", "()", "{}", "...", "token[]", "9" * 5000, "\0", "é", "\ud800", "ROOT "]


def damage_text(text, rng):
    tokens = TOKEN.findall(text)
    for _ in range(rng.choice([1, 1, 2])):
        at = rng.randrange(len(tokens) - 1)
        if tokens[at].isdigit():
            tokens[at] = str(rng.choice(NUMBERS))
        elif tokens[at + 1] == "(":
            tokens[at] = rng.choice(OPCODES)
        elif tokens[at + 1] == "[":
            tokens[at] = rng.choice(["pred", "s32", "u8", "f64", "c64", "token", ""])
        else:
            tokens[at] = rng.choice(["", rng.choice(tokens), rng.choice(STRAYS)])
    return "".join(tokens)


def damage_message(message, rng):
    field, value = rng.choice(message.ListFields() or [(None, None)])
    if field is None:
        return
    if rng.random() < 0.1:
        message.ClearField(field.name)
    elif field.message_type:
        damage_message(value if hasattr(value, "ListFields") else rng.choice(value), rng)
    elif isinstance(value, str | bytes):
        setattr(message, field.name, rng.choice(OPCODES) if isinstance(value, str) else value[1:])
    elif isinstance(value, int | float):
        setattr(message, field.name, type(value)(rng.choice(NUMBERS[:7])))
    elif isinstance(value[0], int):
        value[rng.randrange(len(value)) : rng.randrange(len(value) + 1)] = [rng.choice(NUMBERS[:5])]


def damage_proto(data, rng):
    if rng.random() < 0.3:
        at = rng.randrange(len(data))
        return data[:at] + rng.randbytes(1) + data[at + rng.randrange(2) :]
    message = message_class("Module").FromString(data)
    damage_message(rng.choice([message, *message.computations[-1].instructions]), rng)
    return message.SerializeToString()


def survives(program, runnable):
    """Whether the program is accepted. If so, it must print, and a small one must run."""
    try:
        module = hlow.parse(program)
    except HlowError:
        return False
    verify(module)
    text = str(module)
    assert str(hlow.parse(text)) == text
    nodes = [node for computation in module.computations for node in computation.nodes]
    small = all(math.prod(leaf.dims) < 1000 for node in nodes for leaf in leaves(node.shape))
    shapes = [parameter.shape for parameter in module.entry.parameters]
    if runnable and small and all(isinstance(shape, ArrayShape) for shape in shapes):
        try:
            evaluate(module.entry, [np.ones(shape.dims, shape.dtype.numpy) for shape in shapes])
        except HlowError:
            return False
    return True


@pytest.mark.parametrize("name", SAMPLES)
def test_damaged_text(name, rounds=300):
    rng = random.Random(name)
    programs = [module_of(damage_text(BODIES[name], rng)) for _ in range(rounds)]
    programs += [damage_text(SAMPLES[name], rng) for _ in range(rounds // 3)]
    assert 0 < sum(survives(program, name in RUNNABLE[:-1]) for program in programs) < len(programs)


@pytest.mark.parametrize("name", SAMPLES)
def test_damaged_protos(name, rounds=300):
    rng, data = random.Random(name), write_proto(hlow.parse(SAMPLES[name]))
    assert 0 < sum(survives(damage_proto(data, rng), name in RUNNABLE[:-1]) for _ in range(rounds)) < rounds
