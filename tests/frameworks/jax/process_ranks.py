"""What each process of the tests' `jax.distributed` jobs runs: `process_ranks.py FOLDER CHECK...`.

It knows nothing of hlow, and passes on XLA:CPU too.
"""

import atexit
import os
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback, multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

FOLDER = Path(sys.argv[1])
LOCAL_DEVICES = 2


def reversed_ranks():
    from mpi4py.MPI import COMM_WORLD as world

    index = world.size - 1 - world.rank
    jax.distributed.initialize(None, world.size, index, cluster_detection_method="deactivate")
    assert jax.process_index() == index


def detected():
    jax.config.update("jax_cpu_collectives_implementation", "mpi")
    jax.distributed.initialize(cluster_detection_method="mpi4py")


def told():
    """Only hlow then starts MPI."""
    count, index = int(os.environ["PMI_SIZE"]), int(os.environ["PMI_RANK"])
    jax.distributed.initialize(None, count, index, cluster_detection_method="deactivate")


def by_hand():
    jax.distributed.initialize(None, 2, int(os.environ["INDEX"]), cluster_detection_method="deactivate")


def spread(array, mesh, spec):
    return jax.make_array_from_callback(
        array.shape, NamedSharding(mesh, spec), array.__getitem__, array.dtype
    )


def expect(array, want):
    assert array.shape == want.shape and array.addressable_shards
    for shard in array.addressable_shards:
        np.testing.assert_allclose(shard.data, want[shard.index], rtol=1e-5, atol=1e-5)


def row():
    return Mesh(np.array(jax.devices()), ("i",))


def devices():
    own, count = jax.process_index(), jax.process_count()
    places = [(process, n) for process in range(count) for n in range(LOCAL_DEVICES)]
    assert [(d.process_index, d.id) for d in jax.devices()] == [(p, 2048 * p + n) for p, n in places]
    assert jax.local_devices() == jax.devices()[LOCAL_DEVICES * own :][:LOCAL_DEVICES]
    assert all(d.platform == "cpu" for d in jax.devices())
    assert (jnp.arange(3) + own).tolist() == [own, own + 1, own + 2]


def host_utilities():
    own, count = jax.process_index(), jax.process_count()
    multihost_utils.sync_global_devices("start")
    assert multihost_utils.process_allgather(np.int32(own)).tolist() == list(range(count))
    assert multihost_utils.broadcast_one_to_all(np.float32([own + 5, 1])).tolist() == [5, 1]
    whole = np.arange(count * 12, dtype=np.float32).reshape(-1, 3)
    array = jax.make_array_from_process_local_data(NamedSharding(row(), P("i")), whole[4 * own :][:4])
    assert np.array_equal(multihost_utils.process_allgather(array, tiled=True), whole)
    expect(jax.device_put(whole, NamedSharding(row(), P("i"))), whole)
    expect(jax.device_put(array, NamedSharding(row(), P())), whole)


def automatic():
    """Data parallel within each process, and tensor parallel across them."""
    mesh, rng = (
        Mesh(np.array(jax.devices()).reshape(-1, LOCAL_DEVICES), ("model", "data")),
        np.random.default_rng(0),
    )
    x, up, down = (rng.standard_normal(shape, np.float32) / 3 for shape in [(8, 6), (6, 12), (12, 6)])
    gradient = jax.jit(jax.grad(lambda up, down, x: (jnp.tanh(x @ up) @ down).sum() ** 2))
    got = gradient(
        spread(up, mesh, P(None, "model")), spread(down, mesh, P("model")), spread(x, mesh, P("data"))
    )
    hidden = np.tanh(x.astype(np.float64) @ up)
    expect(got, 2 * (hidden @ down).sum() * x.T @ ((1 - hidden**2) * down.sum(1)))


def manual():
    count = jax.device_count()
    x = np.arange(count * count, dtype=np.float32).reshape(count, count)

    def collectives(x):
        turned = jax.lax.ppermute(x, "i", [(n, (n + 1) % count) for n in range(count)])
        return (
            turned,
            jax.lax.all_to_all(x, "i", 1, 1, tiled=True),
            jax.lax.psum(x, "i") + jax.lax.axis_index("i"),
        )

    got = jax.jit(jax.shard_map(collectives, mesh=row(), in_specs=P("i"), out_specs=P("i")))(
        spread(x, row(), P("i"))
    )
    for array, want in zip(got, [np.roll(x, 1, 0), x.T, x.sum(0) + np.arange(count)[:, None]]):
        expect(array, want)
    own = x[LOCAL_DEVICES * jax.process_index() :][:LOCAL_DEVICES]
    assert np.array_equal(jax.pmap(lambda x: jax.lax.pmax(x, "i"), "i")(own), x[[-1] * LOCAL_DEVICES])


def subset():
    """One device of the last process and one of the first, and then only that. Others call with no part."""
    x = np.float32([1, 2, 3, 4])
    for mesh in (
        Mesh(np.array([jax.devices()[-1], jax.devices()[0]]), ("i",)),
        Mesh(jax.devices()[:1], ("i",)),
    ):
        totals = jax.jit(jnp.cumsum)(spread(x, mesh, P("i"))).block_until_ready()
        assert len(totals.addressable_shards) == len(mesh.local_devices)
        if mesh.local_devices:
            expect(totals, np.cumsum(x))
    multihost_utils.sync_global_devices("after")


def megabytes():
    """Each process needs 8 MiB from each other."""
    x = np.arange(jax.process_count() << 21, dtype=np.int32)
    gathered = jax.jit(jnp.negative, out_shardings=NamedSharding(row(), P()))(spread(x, row(), P("i")))
    assert np.array_equal(gathered, -x)


def unawaited():
    """The script ends with steps still to run, and one process has not yet begun them."""
    x = spread(np.ones((jax.device_count() * 64, 256), np.float32), row(), P("i"))
    step = jax.jit(lambda x: jnp.tanh(x @ (x.T @ x)), out_shardings=x.sharding)
    for _ in range(20):
        x = step(x)


def at_exit():
    """It must come before JAX first computes, so that it runs after any handler of the back end's."""
    atexit.register(lambda: print(f"total at exit: {total()}"))


def shut_down_by_one():
    if jax.process_index() == 0:
        jax.distributed.shutdown()


def total(extra=lambda x: x):
    summed = jax.shard_map(lambda x: jax.lax.psum(extra(x), "i"), mesh=row(), in_specs=P("i"), out_specs=P())
    return float(jax.jit(summed)(spread(np.ones(jax.device_count(), np.float32), row(), P("i")))[0])


def fault():
    """Process 1 fails as FAULT says, while the others go on to a collective."""
    assert total() == jax.device_count()
    how = os.environ["FAULT"] if jax.process_index() == 1 else None

    def callback(x):
        if how == "callback":
            raise ValueError("a bad batch")
        return x

    def extra(x):
        if how == "compile":
            return jax.ffi.ffi_call("nobody_has_this", jax.typeof(x))(x)
        return x + 0 * io_callback(callback, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    if how == "raise":
        raise ValueError("a bad batch")
    if how == "exit":
        sys.exit()
    total(extra)


jax.config.update("jax_num_cpu_devices", LOCAL_DEVICES)
for name in sys.argv[2:]:
    globals()[name]()
(FOLDER / f"done{jax.process_index()}").touch()
