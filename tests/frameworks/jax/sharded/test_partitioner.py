"""What the partitioner decides. These programs are lowered for devices that the process does not have."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxlib import xla_client

import hlow
from hlow.compiler.partitioning import apart, xla
from hlow.compiler.partitioning.records import Settings

MESH = AbstractMesh((2, 4), ("a", "b"))
FREE = Settings(8, True, (True,), (True,))


def array(shape, *spec, mesh=MESH):
    return jax.ShapeDtypeStruct(shape, np.float32, sharding=NamedSharding(mesh, P(*spec)))


def text_of(function, *arguments, **options):
    return jax.jit(function, **options).trace(*arguments).lower(lowering_platforms=("cpu",)).as_text()


def local(function, *arguments, settings=FREE, **options):
    return hlow.parse(xla.partition(text_of(function, *arguments, **options), settings).proto)


def op_counts(module):
    return Counter(node.op.name for node in module.nodes)


def collectives(module):
    kinds = ("all-", "collective-", "reduce-scatter")
    return {name: count for name, count in op_counts(module).items() if name.startswith(kinds)}


def tiles(sharding, shape):
    (message := xla_client.OpSharding()).ParseFromString(sharding)
    whole = xla_client.Shape.array_shape(np.dtype(np.float32), shape)
    return xla_client.HloSharding.from_proto(message).tile(whole).dimensions()


def layers(x, first, second):
    return jnp.tanh(x @ first) @ second


def convolve(image, kernel):
    return lax.conv(image, kernel, (1, 1), "SAME")


ROWS = array((16, 32), "a")


@pytest.mark.parametrize(
    "function, arguments, shapes, want",
    [
        (layers, [ROWS, array((32, 64)), array((64, 8))], [(8, 32), (32, 64), (64, 8), (8, 8)], {}),
        (
            layers,
            [ROWS, array((32, 64), None, "b"), array((64, 8), "b")],
            [(8, 32), (32, 16), (16, 8), (8, 8)],
            {"all-reduce": 1},
        ),
        (
            convolve,
            [array((1, 2, 16, 16), None, None, "b"), array((3, 2, 3, 3))],
            [(1, 2, 4, 16), (3, 2, 3, 3), (1, 3, 4, 16)],
            {"collective-permute": 2},  # the halos
        ),
        (lax.erf, [ROWS], [(8, 32), (8, 32)], {}),
        (jnp.linalg.cholesky, [array((8, 5, 5), "b")], [(2, 5, 5), (2, 5, 5)], {}),
        (lambda x: x + jax.random.uniform(jax.random.key(0), x.shape), [ROWS], [(8, 32), (8, 32)], {}),
    ],
)
def test_a_device_holds_its_shards_and_sends_what_it_must(function, arguments, shapes, want):
    module = local(function, *arguments)
    assert [x.dims for x in (*module.entry.parameters, module.entry.root)] == shapes
    assert collectives(module) == want
    assert module.devices.count == 8


def test_gspmd_chooses_only_the_free_shardings():
    with jax._src.config.use_shardy_partitioner(False):
        text = text_of(lambda x, y: (x + y, x - 1), ROWS, jax.ShapeDtypeStruct((16, 32), np.float32))
    for is_free, rows in [(True, 8), (False, 16)]:
        _, parameters, results = xla.partition(text, Settings(8, False, (False, is_free), (is_free,)))
        assert [tiles(each, (16, 32))[0] for each in parameters + results] == [8, rows, rows, rows]


def test_a_mesh_may_be_far_larger_than_the_machine():
    x = array((1024, 3), "a", mesh=AbstractMesh((512,), ("a",)))
    module = local(lambda x: x.sum(0), x, settings=FREE._replace(partitions=512))
    assert module.entry.parameters[0].dims == (2, 3) and collectives(module) == {"all-reduce": 1}


def test_the_arithmetic_stays_as_written():
    def function(x):
        narrow = lax.optimization_barrier(x / 3 + 0).astype(jnp.bfloat16)
        return jnp.log(jnp.exp(narrow.astype(np.float32))) * 1 * lax.sin(np.float32(3)) + lax.erf(lax.sinh(x))

    written, kept = op_counts(hlow.parse(text_of(function, ROWS))), op_counts(local(function, ROWS))
    for name in [
        "divide",
        "add",
        "multiply",
        "convert",
        "log",
        "sine",
        "sinh",
        "exponential",
        "erf",
        "opt-barrier",
    ]:
        assert kept[name] == written[name] > 0, name


def test_a_donation_is_kept_if_a_result_can_take_it():
    module = local(lambda w, x, y: x + y + w, array((32,)), ROWS, ROWS, donate_argnums=(0, 1, 2))
    assert {*module.donors, *(alias.parameter for alias in module.aliases)} == {1}


def test_the_users_own_compiles_go_on():
    local(jnp.sin, ROWS)
    assert jax.jit(lambda x: x * 3 + 4)(1) == 7


def test_another_process_gives_the_same_bytes_whatever_xla_flags_say(monkeypatch, tmp_path):
    text = text_of(lambda x: jnp.sort(x, 0), ROWS)
    flags = f"--xla_disable_hlo_passes=cse --xla_dump_to={tmp_path} --xla_dump_hlo_module_re=other"
    here = xla.partition(text, FREE)
    monkeypatch.setenv("XLA_FLAGS", flags)
    assert apart.partition(text, FREE) == here


def test_a_refusal_gives_its_reason():
    with pytest.raises(hlow.HlowError, match="JAX cannot read the program"):
        xla.partition("module {", FREE)
    with pytest.raises(hlow.HlowError, match="cannot partition jit_sin: "):
        xla.partition(text_of(jnp.sin, ROWS).replace("@main", "@other"), FREE)
