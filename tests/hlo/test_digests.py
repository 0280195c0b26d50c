import dataclasses
from inspect import signature

import numpy as np
import pytest
from support.random_programs import random_case

import hlow
from hlow.hlo import build, digests, dtypes, ops, sizes
from hlow.hlo.digests import UnknownValue, digest_of
from hlow.hlo.ir import Alias, Computation, Devices, Implicit, Metadata, Module, Node, Varying
from hlow.hlo.shapes import ArrayShape, TupleShape
from hlow.hlo.weights import snapshot


def digest(value, threads=1):
    return digest_of(value, threads).value


def of_root(root, *parameters):
    return Module("m", Computation("e", parameters, root))


def others(x, random):
    """Values that each differ from this one in one place."""
    if isinstance(x, bool):
        yield not x
    elif isinstance(x, int | float | np.integer):
        yield x + 1
    elif isinstance(x, str):
        yield x + "x"
    elif x is None:
        yield ()
    elif isinstance(x, dtypes.DType):
        yield dtypes.U32 if x is not dtypes.U32 else dtypes.S32
    elif isinstance(x, np.ndarray):
        yield x[None]
        if x.size:
            changed = x.copy(order="C")
            bits = changed.reshape(-1).view(np.uint8)
            bits[random.integers(bits.size)] ^= 1 << int(random.integers(8))
            yield changed
    elif isinstance(x, dict):
        yield from ({**x, key: other} for key in x for other in others(x[key], random))
    elif isinstance(x, tuple):
        make = getattr(x, "_make", tuple)
        yield from (
            make((*x[:n], other, *x[n + 1 :])) for n in range(len(x)) for other in others(x[n], random)
        )
        if type(x) is tuple:
            yield x[:-1] if x else (0,)
    elif isinstance(x, ArrayShape | TupleShape):
        yield from (dataclasses.replace(x, **changed) for changed in others(fields_of(x), random))
    else:
        assert isinstance(x, Computation), x


def fields_of(record):
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def mutations(node, computation, random):
    yield "op", ops.ADD if node.op is not ops.ADD else ops.MULTIPLY
    for slot in "shape", "attrs", "name", "metadata":
        yield from ((slot, other) for other in others(getattr(node, slot), random))
    for n, operand in enumerate(node.operands):
        if (other := computation.nodes[0]) is not operand:
            yield "operands", (*node.operands[:n], other, *node.operands[n + 1 :])


def test_the_digest_knows_all_that_nodes_and_computations_are_made_from():
    assert list(signature(Node).parameters) == ["op", "shape", "operands", "attrs", "name", "metadata"]
    assert list(signature(Computation).parameters) == ["name", "parameters", "root", "keep"]


@pytest.mark.parametrize("seed", range(25))
def test_any_mutation_of_a_random_program_changes_its_digest(seed):
    module, again = (random_case(seed, every_type=True).module for _ in range(2))
    original, random = digest(module), np.random.default_rng(seed)
    assert digest(again) == original
    every = [(x, *change) for c in module.computations for x in c.nodes for change in mutations(x, c, random)]
    for number in random.permutation(len(every))[:60]:
        node, slot, other = every[number]
        before = getattr(node, slot)
        setattr(node, slot, other)
        assert digest(module) != original, (node, slot, other)
        setattr(node, slot, before)
    assert digest(module) == original


def test_the_digest_covers_a_modules_own_fields():
    x, y = (build.parameter(n, ArrayShape(dtypes.F32, (3,))) for n in range(2))
    module = of_root(x, x, y)
    changes = {
        "name": "other",
        "entry": Computation("e", [x, y], y),
        "aliases": (Alias((), 0),),
        "donors": (0,),
        "devices": Devices(2),
        "implicit": Implicit(takes_seed=True),
        "varying": Varying(0, {}, {}),
    }
    assert changes.keys() == fields_of(module).keys()
    modules = [dataclasses.replace(module, **{name: value}) for name, value in changes.items()]
    modules += [module, Module("m", Computation("other", [x, y], x))]
    modules += [Module("m", Computation("e", [x, y], x, keep=[build.make(ops.NEGATE, y)]))]
    assert len(set(map(digest, modules))) == len(modules)


def test_it_matters_which_computation_is_called():
    text = """HloModule m
    a { x = f32[] parameter(0)  ROOT y = f32[] negate(x) }
    b { x = f32[] parameter(0)  ROOT y = f32[] abs(x) }
    ENTRY e {
      x = f32[] parameter(0)
      p = f32[] call(x), to_apply=a
      q = f32[] call(p), to_apply=b
      ROOT r = f32[] call(q), to_apply=WHICH
    }"""
    first, second = (hlow.parse(text.replace("WHICH", name)) for name in "ab")
    assert digest(first) != digest(second)


def test_values_that_compare_equal_or_print_alike_differ():
    quiet, other = np.array([0x7FC00000, 0x7FC00001], np.uint32).view(np.float32)
    zeros = [np.zeros(4, each.numpy) for each in dtypes.BY_NAME.values() if each is not dtypes.TOKEN]
    values = [
        0,
        False,
        0.0,
        -0.0,
        "0",
        None,
        (),
        (0,),
        [0],
        ((0,),),
        ("a,b",),
        ("a", "b"),
        np.int64(0),
        *zeros,
    ]
    values += [float(quiet), float(other), np.array(quiet), np.array(other), -np.zeros(4, np.float32)]
    values += [np.broadcast_to(np.float32(0), 4), np.zeros((2, 2), np.float32), np.zeros(4, ">f4")]
    values += [sizes.symbol("n", 0, 8), sizes.symbol("n", 1, 8), sizes.symbol("n", 0, 9)]
    values += [sizes.symbol("n", 0, high) // 2 for high in (8, 9)]
    values += [ArrayShape(dtypes.F32, (2, 2), layout) for layout in (None, (0, 1), (1, 0))]
    values += [Metadata(source_line=1), Metadata(source_line=2)]
    assert len(set(map(digest, values))) == len(values)


def test_an_arrays_place_in_memory_does_not_matter():
    array = np.arange(6.0).reshape(2, 3)
    assert digest(array) == digest(np.asfortranarray(array)) == digest(np.repeat(array, 2, 1)[:, ::2])


@pytest.mark.parametrize("dtype", [dtypes.F32, dtypes.BF16, dtypes.S4])
def test_every_piece_of_a_weight_counts_on_any_number_of_threads(dtype, monkeypatch):
    monkeypatch.setattr(digests, "_PIECE_BYTES", 1000)
    array = np.random.default_rng(0).integers(1, 8, (128, 128)).astype(dtype.numpy)
    found = {digest(snapshot(array), threads) for threads in (1, 3)}
    assert len(found) == 1
    for place in range(1, array.size, 200):
        changed = array.copy()
        changed.flat[place] = 0
        found.add(digest(snapshot(changed), 2))
    weight = snapshot(array)
    found |= {digest(x) for x in (weight.transpose((1, 0)), weight.reshape([-1]), snapshot(weight, True))}
    assert len(found) == 4 + len(range(1, array.size, 200))


def test_a_weight_is_not_taken_for_another_that_lies_like_it():
    array = np.arange(128 * 128, dtype=np.float32).reshape(128, 128)
    first, second = snapshot(array), snapshot(array.T)
    assert first.transpose((1, 0)).laid_out().tobytes() == second.laid_out().tobytes()
    assert digest(first) != digest(second)


@pytest.mark.parametrize("value", [object(), {1, 2}, np.array([None]), len])
def test_an_unknown_value_is_refused(value):
    with pytest.raises(UnknownValue):
        digest(of_root(Node(ops.CONSTANT, ArrayShape(dtypes.F32), (), {"value": value})))
