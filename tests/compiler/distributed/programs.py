"""Writes sharded JAX programs and XLA's answers to a folder. Four devices need a process of their own."""

import os
import sys
from pathlib import Path

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

MESH = Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b"))
rng = np.random.default_rng(0)


def whole(*shape):
    return rng.integers(-9, 10, shape).astype(np.float32)


def save(name, program, inputs, outputs, steps=1):
    """Each array has one entry for each rank."""
    Path(sys.argv[1], f"{name}.program").write_bytes(
        program if isinstance(program, bytes) else program.encode()
    )
    arrays = {f"in{n}": x for n, x in enumerate(inputs)} | {f"out{n}": x for n, x in enumerate(outputs)}
    np.savez(Path(sys.argv[1], name), inputs=len(inputs), steps=steps, **arrays)


def everywhere(arrays):
    return [np.stack([x] * 4) for x in jax.tree.leaves(arrays)]


def shards(arrays):
    in_order = (
        sorted(x.addressable_shards, key=lambda shard: shard.device.id) for x in jax.tree.leaves(arrays)
    )
    return [np.stack([shard.data for shard in each]) for each in in_order]


def both_forms(name, function, *inputs):
    lowered = jax.jit(function).lower(*inputs)
    compiled = lowered.compile()
    placed = jax.device_put(inputs, compiled.input_shardings[0])
    outputs = compiled(*placed)
    save(name, lowered.as_text(), everywhere(inputs), everywhere(outputs))
    save(f"{name}_partitioned", compiled.as_text(), shards(placed), shards(outputs))


def sharded(function, in_specs, out_specs):
    return jax.shard_map(function, mesh=MESH, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def every_collective(x):
    ring = lax.fori_loop(
        0, 20, lambda _, y: lax.ppermute(y, ("a", "b"), [(n, (n + 1) % 4) for n in range(4)]) + x, x
    )
    return (
        lax.psum(x, "b"),
        lax.pmax(x, "a"),
        lax.psum(x.astype(np.int8), ("a", "b")),
        lax.all_gather(x, ("b", "a"), axis=1, tiled=True),
        lax.psum_scatter(x, ("a", "b"), tiled=True),
        lax.all_to_all(x, "b", 0, 1, tiled=True),
        lax.all_to_all(x, "a", 1, 0, tiled=True),
        lax.ppermute(x, "a", [(0, 1)]) + lax.axis_index("b"),
        ring,
    )


def train_step(w, b, v, x, y, total=lambda x: x):
    def loss(w, b, v):
        return ((jnp.tanh(x @ w + b) @ v - y) ** 2).sum() / 64

    return tuple(p - 0.05 * total(g) for p, g in zip((w, b, v), jax.grad(loss, (0, 1, 2))(w, b, v)))


def data_parallel():
    inputs = [whole(*shape) / 9 for shape in [(10, 32), (32,), (32, 3), (64, 10), (64, 3)]]
    rows = P(("a", "b"))
    step = sharded(
        lambda *x: train_step(*x, lambda g: lax.psum(g, ("a", "b"))), (P(), P(), P(), rows, rows), P()
    )
    alone = inputs[:3]
    for _ in range(20):
        alone = jax.jit(train_step)(*alone, *inputs[3:])
    save("training", jax.jit(step).lower(*inputs).as_text(), everywhere(inputs), everywhere(alone), steps=20)


specs = (P("a"), P(None, "b"), P(), P(), P(("a", "b")), P("b", "a"), *[P("a", "b")] * 3)
both_forms("collectives", sharded(every_collective, P("a", "b"), specs), whole(8, 12))
both_forms(
    "automatic", lambda x: (x @ x.T).sum(0), jax.device_put(whole(8, 6), NamedSharding(MESH, P("a", "b")))
)
with jax._src.config.use_shardy_partitioner(False):
    x = jax.device_put(whole(8, 6), NamedSharding(MESH, P(("b", "a"))))
    gram = jax.jit(lambda x: (x.T @ x, -x), out_shardings=(NamedSharding(MESH, P(None, "b")), x.sharding))
    save("automatic_before_shardy", gram.lower(x).as_text(), everywhere(x), everywhere(gram(x)))
    old, x = jax.jit(sharded(every_collective, P("a", "b"), specs)), whole(8, 12)
    lowered = old.lower(x)
    assert "SPMDFullToShardShape" in lowered.as_text()
    proto = lowered.compiler_ir("hlo").as_serialized_hlo_module_proto()
    for form, program in {"mlir": lowered.as_text(), "hlo": lowered.as_text("hlo"), "proto": proto}.items():
        save(f"before_shardy_{form}", program, everywhere(x), everywhere(old(x)))
mapped, x = jax.pmap(lambda x: x - lax.pmean(x, "i"), "i"), whole(4, 3)
save("pmap", mapped.lower(x).as_text(), everywhere(x), everywhere(x - x.mean(0)))
data_parallel()
