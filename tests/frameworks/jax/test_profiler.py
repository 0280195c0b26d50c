"""Kernels in the traces of `jax.profiler`."""

import gzip
import itertools
import json
import re
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hlow.backends.cpu import loader
from hlow.frameworks.jax.pjrt.tools import trace_events

X = np.linspace(0, 1, 64 * 64, dtype=np.float32).reshape(64, 64)


@pytest.fixture(autouse=True)
def on_hlow(plugin_device):
    with jax.default_device(plugin_device):
        yield


class Trace:
    def read(self, folder):
        (self.path,) = folder.glob("**/*.xplane.pb")
        host = jax.profiler.ProfileData.from_file(str(self.path)).find_plane_with_name("/host:CPU")
        events = [(line.name, event) for line in host.lines for event in line.events]
        self.host = {event.name: event for line, event in events if not line.startswith("hlow")}
        ours = [event for line, event in events if line.startswith("hlow device 0")]
        self.kernels = [event for event in ours if "hlo_op" in dict(event.stats)]
        self.programs = [event for event in ours if "hlo_op" not in dict(event.stats)]


@pytest.fixture
def tracing(tmp_path):
    numbers = itertools.count()

    @contextmanager
    def trace(perfetto=False, **settings):
        options, found, folder = jax.profiler.ProfileOptions(), Trace(), tmp_path / str(next(numbers))
        for name, value in {"python_tracer_level": 0, **settings}.items():
            setattr(options, name, value)
        with jax.profiler.trace(folder, create_perfetto_trace=perfetto, profiler_options=options):
            yield found
        found.read(folder)

    return trace


def model(x):
    with jax.named_scope("first"):
        x = jnp.sort(jnp.tanh(x @ x))
    with jax.named_scope("second"):
        return jnp.cumsum(x @ x, 0)


def test_kernels_have_true_times_and_the_names_in_the_hlo(tracing):
    before = jax.jit(model).lower(X).compile()
    with tracing(perfetto=True) as trace:
        with jax.profiler.TraceAnnotation("around"):
            before(X).block_until_ready()
        jax.jit(lambda x: x + 1)(X).block_until_ready()
    whole, compiled_meanwhile = trace.programs
    assert (whole.name, compiled_meanwhile.name) == ("jit_model", "jit__lambda")
    assert trace.host["around"].start_ns < whole.start_ns < whole.end_ns < trace.host["around"].end_ns
    kernels = [x for x in trace.kernels if dict(x.stats)["hlo_module"] == "jit_model"]
    assert [x.start_ns for x in kernels] == [whole.start_ns, *(x.end_ns for x in kernels[:-1])]
    named = re.findall(r"%(\S+) = .* (?:fusion|sort)\(", before.as_text())
    assert {dict(x.stats)["hlo_op"] for x in kernels} == set(named) and len(named) > 2
    scopes = [dict(x.stats)["tf_op"].split("/")[1] for x in kernels]
    assert [scope for scope, _ in itertools.groupby(scopes)] == ["first", "second"]
    assert sum(dict(x.stats)["flops"] for x in kernels) >= 4 * 64**3
    with gzip.open(trace.path.with_name("perfetto_trace.json.gz")) as file:
        assert set(named) <= {x.get("args", {}).get("hlo_op") for x in json.load(file)["traceEvents"]}


def test_a_long_loop_is_summed_and_what_follows_keeps_its_place(tracing, monkeypatch):
    monkeypatch.setattr(loader, "_LISTED_REPEATS", 20)
    function = jax.jit(lambda x: jnp.sort(jax.lax.fori_loop(0, 300, lambda _, y: jnp.tanh(y @ x), x)))
    with tracing() as trace:
        function(np.tile(X, (3, 3))).block_until_ready()
    products = [dict(x.stats) for x in trace.kernels if dict(x.stats)["flops"] >= 2 * 192**3]
    assert sum(stats.get("launches", 1) for stats in products) == 300 and len(trace.kernels) < 50
    assert trace.kernels[-1].name.startswith("sort") and trace.kernels[-1].end_ns == trace.programs[0].end_ns


def test_nothing_is_logged_outside_a_trace(tracing, monkeypatch):
    function = jax.jit(lambda x: x * 3)
    with tracing() as trace:
        function(X).block_until_ready()
    assert len(trace.kernels) == 1
    monkeypatch.setattr(loader, "StepLog", None)
    assert function(X).sum() == pytest.approx(3 * X.sum())
    with tracing() as trace:
        pass
    assert not trace.kernels


def test_a_full_trace_still_lists_each_run(tracing, monkeypatch):
    monkeypatch.setattr(trace_events, "_MOST_KERNEL_EVENTS", 3)
    with tracing(enable_hlo_proto=False) as trace:
        for _ in range(5):
            jax.jit(jnp.negative)(X).block_until_ready()
    assert (len(trace.kernels), [dict(x.stats)["run_id"] for x in trace.programs]) == (3, [0, 1, 2, 3, 4])
    assert b"Hlo Proto" not in trace.path.read_bytes()
