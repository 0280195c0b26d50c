"""Ctrl-C under the plug-in and `hlow.jit`. Each signal is sent from a known place, not by a timer."""

import contextlib
import ctypes
import functools
import signal
import subprocess
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlow
from hlow.backends.cpu.loader import LoadedImage
from hlow.frameworks.jax.pjrt import buffers, dispatch, jobs, pace

pytestmark = pytest.mark.filterwarnings("error")  # so an exception that a finaliser drops is a failure

SIZE = 10_000


@pytest.fixture(autouse=True)
def on_hlow(plugin_device):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    with jax.default_device(plugin_device):
        yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture
def interrupt(monkeypatch):
    """Sends signals once, just after the function of that name has run `skipped` more times."""

    def arm(owner, name, skipped=0, signals=(signal.SIGINT,)):
        original, calls = getattr(owner, name), []

        def interrupted(*arguments):
            result = original(*arguments)
            calls.append(name)
            for number in signals if len(calls) == skipped + 1 else ():
                signal.raise_signal(number)
            return result

        monkeypatch.setattr(owner, name, interrupted)
        return calls

    return arm


def warmed(jit, **options):
    step = jit(lambda x: x + 1, **options)
    return step, step(step(step(jnp.full(SIZE, -3.0))))


def tight_loop(step, state):
    try:
        for _ in range(9):
            state = step(state)
    except KeyboardInterrupt:
        return state


def within_a_block_and_a_function(step, state):
    def train(state):
        return step(state)

    try:
        for _ in range(9):
            with contextlib.nullcontext():
                state = train(state)
    except KeyboardInterrupt:
        return state


def guarded_each_trip(step, state):
    for _ in range(9):
        try:
            state = step(state)
            jax.block_until_ready(state)
        except KeyboardInterrupt:
            return state


def only_the_call_guarded(step, state):
    for _ in range(9):
        try:
            state = step(state)
        except KeyboardInterrupt:
            return state


LOOPS = [tight_loop, within_a_block_and_a_function, guarded_each_trip]


@pytest.mark.parametrize("jit", [jax.jit, hlow.jit])
@pytest.mark.parametrize("loop", [*LOOPS, only_the_call_guarded])
def test_the_handler_runs_and_has_the_last_finished_state(loop, jit, interrupt):
    step, state = warmed(jit)
    interrupt(LoadedImage, "run_unchecked", skipped=2)
    np.testing.assert_array_equal(loop(step, state), np.full(SIZE, 2))


@pytest.mark.parametrize("jit", [jax.jit, hlow.jit])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_step_that_donates_finishes_and_is_assigned(loop, jit, interrupt):
    step, state = warmed(jit, donate_argnums=0)
    interrupt(LoadedImage, "run_unchecked", skipped=2)
    np.testing.assert_array_equal(loop(step, state), np.full(SIZE, 3))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("jit", [jax.jit, hlow.jit])
@pytest.mark.parametrize("loop, count", [(only_the_call_guarded, 1), (tight_loop, 2)])
def test_the_handler_runs_even_where_donated_state_cannot_be_kept(loop, count, jit, interrupt):
    step, state = warmed(jit, donate_argnums=0)
    interrupt(LoadedImage, "run_unchecked", skipped=2, signals=[signal.SIGINT] * count)
    state = loop(step, state)
    with pytest.raises((RuntimeError, hlow.HlowError), match="deleted"):
        state + 1


@pytest.mark.parametrize("loop", [*LOOPS, only_the_call_guarded])
def test_donated_state_that_is_only_copied_stays_whole(loop, interrupt):
    step = hlow.jit(lambda x: x + 1, donate_argnums=0)
    state = step(np.float32([-1]))
    interrupt(LoadedImage, "run_unchecked", skipped=2)
    np.testing.assert_array_equal(loop(step, state), [2])


@pytest.mark.parametrize("jit", [jax.jit, hlow.jit])
def test_a_handler_of_sigterm_sees_donated_state_whole(jit, interrupt):
    (step, state), saved = warmed(jit, donate_argnums=0), []
    previous = signal.signal(signal.SIGTERM, lambda *_: saved.append(np.array(state).max()))
    try:
        interrupt(LoadedImage, "run_unchecked", skipped=2, signals=[signal.SIGTERM])
        for _ in range(5):
            state = step(state)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert saved == [3]


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("is_late", [False, True])
def test_a_step_that_runs_in_the_background_is_assigned(loop, is_late, monkeypatch):
    monkeypatch.setattr(pace, "_LONG_SECONDS", -1)
    (step, state), references = warmed(jax.jit, donate_argnums=0), []
    in_background = dispatch.Dispatcher._in_background

    class Signal(weakref.ref):
        _as_parameter_ = signal.SIGINT

    def signalling(dispatcher, arrays, inputs):
        # Native code drops this set once Python has returned. A callback in C runs no handler.
        is_due = len(references) == 2
        references.append(
            Signal(inputs, ctypes.pythonapi.PyErr_SetInterruptEx if is_due and is_late else None)
        )
        if is_due and not is_late:
            signal.raise_signal(signal.SIGINT)
        return in_background(dispatcher, arrays, set(inputs))

    monkeypatch.setattr(dispatch.Dispatcher, "_in_background", signalling)
    np.testing.assert_array_equal(loop(step, state), np.full(SIZE, 3))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_nothing_is_donated_until_what_numpy_can_see_is_copied(interrupt):
    step = jax.jit(lambda x, y: (x + 1, y + 1), donate_argnums=(0, 1))
    state = step(*step(jnp.zeros(SIZE), jnp.zeros(SIZE)))
    view = np.asarray(state[1])
    interrupt(jobs, "wait_for")
    with pytest.raises(KeyboardInterrupt):
        state = step(*state)
    np.testing.assert_array_equal([*state, view], np.full((3, SIZE), 2))


def test_a_handler_may_start_a_program_while_another_is_being_started(interrupt, monkeypatch):
    monkeypatch.setattr(pace, "_LONG_SECONDS", -1)
    (step, state), saved = warmed(jax.jit), []
    signal.signal(signal.SIGINT, lambda *_: saved.append(np.asarray(step(state))))
    interrupt(jobs, "_queue_of")
    np.testing.assert_array_equal([step(state), *saved], np.ones((2, SIZE)))


def test_an_interrupted_transfer_reaches_the_handler(interrupt):
    negate = jax.jit(jnp.negative)
    for transfer in jax.device_put, negate, negate:
        interrupt(buffers, "_view")
        with pytest.raises(KeyboardInterrupt):
            transfer(np.ones(3, np.float32))


@pytest.mark.parametrize("exception", [KeyboardInterrupt(), SystemExit(143)])
def test_an_interrupt_in_a_callback_reaches_the_caller_as_it_is(exception):
    def callback(x):
        if x == 2:
            raise exception
        return x

    step, x = jax.jit(lambda x: jax.pure_callback(callback, x, x) + 1), jnp.float32(0)
    with pytest.raises(type(exception)) as caught:
        for _ in range(9):
            x = step(x)
    assert caught.value is exception and x == 2


def test_a_donating_call_leaves_a_handler_that_c_code_installed():
    script = """if True:
        import faulthandler, signal, numpy as np, hlow
        faulthandler.register(signal.SIGINT)
        hlow.jit(lambda x: x + 1, donate_argnums=0)(np.zeros(3, np.float32))
        signal.raise_signal(signal.SIGINT)"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and "most recent call first" in done.stderr


@pytest.mark.parametrize("jit", [jax.jit, hlow.jit])
def test_a_loop_in_c_stops_before_its_next_donating_call(jit, interrupt):
    step, batches = jit(lambda x, _: x + 1, donate_argnums=0), range(50)
    state = step(step(jnp.zeros(SIZE), 0), 0)
    runs = interrupt(LoadedImage, "run_unchecked", skipped=2)
    with pytest.raises(KeyboardInterrupt):
        functools.reduce(step, batches, state)
    assert len(runs) == 3
