"""Which calls return before their programs have run, and that nobody can tell by the values.

Nothing is timed. Every program counts as long, and the devices' threads wait at a gate.
"""

import gc
import random
import signal
import threading
import weakref
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_array_equal

import hlow
from hlow.backends.cpu.loader import LoadedImage
from hlow.frameworks.jax.pjrt import jobs, pace, programs

pytestmark = pytest.mark.filterwarnings("error")

VALUES = np.arange(8, dtype=np.float32)
PATIENCE = 60  # seconds, for what would otherwise be a hang


@pytest.fixture(autouse=True)
def devices(plugin_device, monkeypatch):
    monkeypatch.setattr(pace, "_LONG_SECONDS", -1)
    with jax.default_device(plugin_device):
        yield jax.devices("hlow")


@pytest.fixture
def gate(monkeypatch):
    """Open at first. The next program to pass raises one of its `failures`."""
    event, run_into = threading.Event(), LoadedImage.run_into
    event.failures = []

    def gated(*arguments):
        assert event.wait(PATIENCE)
        if event.failures:
            raise event.failures.pop()
        return run_into(*arguments)

    monkeypatch.setattr(LoadedImage, "run_into", gated)
    event.set()
    yield event
    event.set()


def put(values=VALUES, place=None):
    """A copy, which no NumPy array shares."""
    return jax.block_until_ready(jnp.copy(jax.device_put(values, place)))


def warmed(function, *arguments, **options):
    jitted = jax.jit(function, **options)
    jax.block_until_ready(jitted(*(arguments or [put()])))
    return jitted


def found_short(function, **options):
    with mock.patch.object(pace, "_LONG_SECONDS", PATIENCE):
        return warmed(function, **options)


def test_a_long_program_runs_behind_its_caller(gate):
    double, x = warmed(lambda x: x * 2), put()
    gate.clear()
    y = double(double(x))
    assert not y.is_ready()
    y.copy_to_host_async()
    gate.set()
    assert_array_equal(y, VALUES * 4)
    assert y.is_ready() and np.asarray(y).ctypes.data == y.unsafe_buffer_pointer()


def test_a_counted_loop_runs_behind_its_caller_once_it_has_run(gate):
    total, x = warmed(lambda x: jax.lax.fori_loop(0, 3, lambda n, x: x * 2, x)), put()
    gate.clear()
    y = total(x)
    assert not y.is_ready()
    gate.set()
    assert_array_equal(y, VALUES * 8)


def test_a_short_program_skips_python_s_planning_unless_its_argument_is_unfinished(gate):
    long, x = warmed(lambda x: x * 2), put()
    short = found_short(lambda x: x + 1)
    gate.clear()
    unfinished = short(long(x))
    with mock.patch.object(jobs, "wait_for", side_effect=AssertionError):
        assert_array_equal(short(x), VALUES + 1)
    assert not unfinished.is_ready()
    gate.set()
    assert_array_equal(unfinished, VALUES * 2 + 1)


def test_a_donation_waits_for_those_that_read_the_array(gate, devices):
    read, x = warmed(lambda x: x * 2), put()
    overwrite, address = found_short(lambda x: x + 100, donate_argnums=0), x.unsafe_buffer_pointer()
    gate.clear()
    doubled = read(x)
    overwritten = overwrite(x)
    elsewhere = jax.device_put(overwritten, devices[2])
    again = overwrite(overwritten)
    gate.set()
    assert again.unsafe_buffer_pointer() == address
    assert_array_equal([doubled, elsewhere, again], [VALUES * 2, VALUES + 100, VALUES + 200])


def test_an_unfinished_array_may_be_both_donated_and_read(gate):
    double, add = warmed(lambda x: x * 2), warmed(jnp.add, put(), put(), donate_argnums=0)
    x = put()
    gate.clear()
    y = double(x)
    threading.Timer(0.05, gate.set).start()
    assert_array_equal(add(y, y), VALUES * 4)


def test_a_numpy_argument_may_be_refilled_after_the_call(gate):
    memory = np.zeros(40, np.float32)
    batch = memory[-memory.ctypes.data % 64 // 4 :][:8]
    double = warmed(lambda x: x * 2, batch)
    batch[:] = VALUES
    gate.clear()
    y = double(batch)
    batch[:] = -1
    gate.set()
    assert_array_equal(y, VALUES * 2)


def test_a_failure_reaches_all_that_depends_on_it_and_nothing_else(gate, devices):
    double, x = warmed(lambda x: x * 2), put()
    gate.clear()
    gate.failures.append(MemoryError("no room"))
    failed = double(x)
    later, moved, apart = double(failed), jax.device_put(failed, devices[1]), double(x)
    gate.set()
    uses = [
        failed.block_until_ready,
        later.tolist,
        moved.tolist,
        lambda: double(failed).tolist(),
        lambda: float(failed.max()),
    ]
    for use in uses:
        with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED.*no room"):
            use()
    assert_array_equal(apart, VALUES * 2)


def test_a_program_and_its_arrays_outlive_their_names_and_then_go(gate):
    double, x = warmed(lambda x: x * 3), put()
    gate.clear()
    y = double(x)
    (job,) = map(weakref.ref, jobs.UNFINISHED.values())
    x.delete()
    del double
    jax.clear_caches(), gc.collect()
    gate.set()
    assert_array_equal(y, VALUES * 3)
    warmed(jnp.negative)(y).block_until_ready()
    assert job() is None


def test_a_caller_cannot_get_far_ahead(gate, monkeypatch):
    monkeypatch.setattr(jobs, "_MOST_JOBS", 3)
    step, x, counts = warmed(lambda x: x + 1), put(), []
    gate.clear()
    threading.Timer(0.05, gate.set).start()
    for _ in range(20):
        x = step(x)
        counts.append(len(jobs.UNFINISHED))
    assert max(counts) <= 3
    assert_array_equal(x, VALUES + 20)


def test_devices_run_at_the_same_time(devices, monkeypatch):
    sharded = put(VALUES, NamedSharding(Mesh(devices, "d"), P("d")))
    apart = [put(VALUES, device) for device in devices]
    negate = jax.jit(jnp.negative)
    jax.block_until_ready([negate(x) for x in (sharded, *apart)])
    meeting, run_into = threading.Barrier(len(devices), timeout=PATIENCE), LoadedImage.run_into
    monkeypatch.setattr(LoadedImage, "run_into", lambda *arguments: (meeting.wait(), run_into(*arguments))[1])
    for result in [negate(x) for x in (sharded, *apart)]:
        assert_array_equal(result, -VALUES)


def test_a_device_that_fails_does_not_leave_the_others_waiting(gate, devices):
    x = put(VALUES, NamedSharding(Mesh(devices, "d"), P("d")))
    total = warmed(jnp.sum, x)
    gate.failures.append(MemoryError("no room"))
    with pytest.raises(jax.errors.JaxRuntimeError, match="no room"):
        total(x).block_until_ready()
    assert total(x) == 28


def test_a_first_call_goes_by_the_work_in_the_program(gate, monkeypatch):
    monkeypatch.setattr(pace, "_LONG_SECONDS", 1e-3)
    small, large = put(np.ones((8, 8), "f")), put(np.ones((600, 600), "f"))
    gate.clear()
    squares = [jax.jit(lambda x: x @ x)(x) for x in (small, large)]
    assert [x.is_ready() for x in squares] == [True, False]
    gate.set()
    assert np.asarray(squares[1]).min() == 600


def test_hlow_jit_waits_for_an_unfinished_argument(gate):
    double, negate, x = warmed(lambda x: x * 2), hlow.jit(jnp.negative), put()
    negate(x)
    gate.clear()
    threading.Timer(0.05, gate.set).start()
    assert_array_equal(negate(double(x)), VALUES * -2)


def test_ctrl_c_ends_an_open_loop_even_after_a_call_that_finished(devices):
    def climb(x):
        return jax.lax.while_loop(lambda x: x[0] < 2, lambda x: x * 2, x)

    mesh = Mesh(devices, "d")
    ones, zeros = (put(np.full(8, n, "f"), NamedSharding(mesh, P("d"))) for n in (1, 0))
    looped = warmed(jax.shard_map(climb, mesh=mesh, in_specs=P("d"), out_specs=P("d")), ones)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
            looped(zeros)
            pytest.fail("the call returned")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert_array_equal(looped(ones), np.full(8, 2))


@pytest.mark.parametrize(
    ("function", "has_loop", "is_open"),
    [
        (jnp.sin, False, False),
        (lambda x: jax.lax.fori_loop(0, 9, lambda n, x: x * 2, x), True, False),
        (lambda x: jax.lax.scan(lambda total, y: (total + y, total), 0.0, x), True, False),
        (lambda x: jax.lax.fori_loop(0, x[0].astype(int), lambda n, x: x * 2, x), True, True),
        (lambda x: jax.lax.while_loop(lambda y: y < 3, jnp.sin, x[0]), True, True),
        (lambda x: jax.lax.while_loop(lambda n: n < 3, lambda n: n * n, x[0].astype(int)), True, True),
        (lambda x: jax.lax.fori_loop(0, 9, lambda n, x: jnp.sort(jax.lax.map(jnp.sin, x)), x), True, False),
        (lambda x: jax.random.normal(jax.random.key(x[0].astype(int))), True, False),
    ],
)
def test_counted_loops_are_told_from_open_ones(function, has_loop, is_open, monkeypatch):
    loaded = []  # What the plug-in receives is not the text that JAX prints.
    monkeypatch.setattr(programs, "LISTENERS", [loaded.append])
    jax.jit(lambda x: function(x)).lower(VALUES).compile()
    found = loaded[-1].compilation.traits
    assert (found.has_loop, found.has_open_loop) == (has_loop, is_open)


@pytest.mark.parametrize("seed", range(3))
def test_random_calls_copies_and_donations_give_what_numpy_does(devices, seed):
    places = [
        *devices[:2],
        NamedSharding(Mesh(devices, "d"), P("d")),
        NamedSharding(Mesh(devices[1:3], "d"), P()),
    ]

    def mix(x, y):
        return (x * 3 + y[::-1]) % 101

    plain, donating, chance = jax.jit(mix), jax.jit(mix, donate_argnums=0), random.Random(seed)
    pool = [(put(VALUES + n, place), VALUES + n) for n, place in enumerate(places)]
    for _ in range(300):
        (x, x_values), (y, y_values) = pool.pop(chance.randrange(len(pool))), chance.choice(pool)
        y = jax.device_put(y, x.sharding, may_alias=False)
        result = chance.choice([plain, donating])(x, y), mix(x_values, y_values)
        if chance.random() < 0.3:
            result = jax.device_put(result[0], chance.choice(places)), result[1]
        pool.append(result)
        if chance.random() < 0.1:
            assert_array_equal(*chance.choice(pool))
    for array, values in pool:
        assert_array_equal(array, values)
