"""The one way from a program to an executable. A hit in the cache imports no parser or pass."""

from __future__ import annotations

import gc
import hashlib
import operator
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from hlow.backends import registry
from hlow.backends.artifact import Artifact
from hlow.backends.interface import Backend, Options, Runner, as_called
from hlow.compiler import adapters, cache, forks
from hlow.compiler.compiled import Compiled, Origin
from hlow.compiler.dump import request
from hlow.compiler.executable import Executable
from hlow.compiler.implicit import WithImplicit
from hlow.errors import HlowError
from hlow.hlo.ir import Module
from hlow.hlo.shapes import leaf_paths
from hlow.readers import parse
from hlow.readers.source import Source, load
from hlow.runtime import mpi
from hlow.runtime.threads import thread_count
from hlow.target import cpu
from hlow.target.machine import Machine

Donation = Literal[True] | list[int]

_CACHED_CONSTANT_BYTES = 1 << 26  # more would take as long to hash and load as to compile


def compile(
    source: object,
    target: str | None = None,
    *,
    threads: int | None = None,
    donate: bool | Iterable[int] = False,
    tune: bool = False,
    comm: Any = None,
    dump: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Executable:
    """Compile a program: a path, text, bytes, a Module, or what JAX, PyTorch or TensorFlow exports.

    `target` is one that `hlow targets` lists; the default is `HLOW_TARGET`, or else `cpu`.
    `threads` defaults to `HLOW_THREADS`, or else the cores that this process may use; 1 starts no thread.
    `donate` numbers the arguments that a call may overwrite; True takes those that the program marks.
    `tune` times several tile sizes for each large kernel, and keeps the fastest; the cache remembers them.
    `comm` is an mpi4py communicator with one rank for each device, all of which compile and call together.
    `dump` names a folder in which to write every stage; the default is `HLOW_DUMP`.
    Any other keyword is an option of the target's back end.
    """
    if comm is not None:
        from hlow.compiler import distributed

        threads = distributed.threads_for(comm, threads)
        source = distributed.for_ranks(parse(source), comm)
    with forks.held_back(), request.asking({"dump": dump}), _collector_paused(), mpi.using(comm):
        backend = backend_for(target, **settings)
        options, donate = options_for(backend, threads, tune), _donation(donate)
        source = source if isinstance(source, Module | Source) else load(source)
        if isinstance(source, Source) and source.form == "symbolic":
            same = {"threads": threads, "donate": donate, "tune": tune, "dump": dump, **settings}
            return adapters.Specialising(source.content, lambda x: compile(x, str(backend.target), **same))
        compiled = _cached_or_built(source, backend, options, donate)
        executable = loaded(compiled, backend, options)
    if isinstance(source, Source) and source.captures:
        return adapters.with_captures(executable, source.captures)
    executable._origin = Origin(source, backend, settings, compiled) if comm is None else None
    return executable


def chosen_target(target: str | None) -> str:
    return target or os.environ.get("HLOW_TARGET") or "cpu"


def backend_for(target: str | None, **settings: Any) -> Backend:
    return registry.find(chosen_target(target), **settings)


def machine_for(target: str) -> Machine:
    return backend_for(target).machine


def options_for(backend: Backend, threads: int | None = None, tune: bool = False) -> Options:
    def cached(key: str, make: Callable[[], Artifact]) -> Artifact:
        return cache.fetch(backend_digests(backend) if cache.directory() else (), key, make)

    observe = request.observer() or Options.observe
    return Options(threads=thread_count(threads), tune=bool(tune), observe=observe, cached=cached)


def identity(backend: Backend) -> str:
    """Equal for two back ends if each can load what the other compiles, with one version of hlow."""
    return repr(
        (str(backend.target), backend.machine.description(), backend.fingerprint(), backend_digests(backend))
    )


def backend_digests(backend: Backend) -> list[str]:
    names = {base.__module__.partition(".")[0] for base in type(backend).__mro__ if issubclass(base, Backend)}
    return [cache.source_digest(name) for name in sorted(names - {"hlow"})]


def _cached_or_built(
    source: Module | Source, backend: Backend, options: Options, donate: Donation
) -> Compiled:
    if (
        isinstance(source, Module)
        or cache.directory() is None
        or not backend.storable
        or request.bypasses_cache()
        or sum(constant.nbytes for constant in source.constants) > _CACHED_CONSTANT_BYTES
    ):
        return build(source, backend, options, donate)
    digests = [hashlib.sha256(np.ascontiguousarray(x).tobytes()).hexdigest() for x in source.constants]
    key = (
        identity(backend),
        cpu.host().description(),
        source.form,
        donate,
        options.tune and options.threads,
        digests,
    )
    return Compiled.unpack(
        cache.fetch(key, source.content, lambda: build(source, backend, options, donate).pack())
    )


def build(source: object, backend: Backend, options: Options, donate: Donation | None = None) -> Compiled:
    """Compiles without the cache, and without loading: the device need not be here."""
    from hlow.compiler.lowering import Lowering

    module = runnable(source)
    return Lowering(backend, replace(options, donated=_donated(module, donate or []))).compile(module)


def loaded(compiled: Compiled, backend: Backend, options: Options) -> Executable:
    signature, donated, artifact, fallbacks, implicit = compiled
    runner: Runner
    if fallbacks is None:
        runner = backend.load(artifact, signature, replace(options, donated=donated))
    else:
        from hlow.compiler.fallback import stored

        runner, donated = stored.load(compiled, backend, options), []
    if any(implicit):
        runner = WithImplicit(runner, implicit)
    return Executable(as_called(signature, implicit), runner, donated, fallbacks or ())


def runnable(source: object) -> Module:
    from hlow.compiler.distributed import warn_if_unsharded
    from hlow.hlo.verifier import check_runnable

    module = parse(source)
    check_runnable(module)
    warn_if_unsharded(module)
    return module


def optimise(module: Module, backend: Backend, options: Options) -> Module:
    """Runs the back end's passes, and refuses a program that it cannot take whole."""
    from hlow.compiler.lowering import Lowering

    return Lowering(backend, options).optimise(module)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Compiling makes many objects that live until it ends, which the collector would scan in vain."""
    if not gc.isenabled():  # Another thread may be about to enable it, and must not be undone.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _donation(donate: bool | Iterable[int]) -> Donation:
    if donate is True:
        return True
    if donate is False or donate is None:
        return []
    with suppress(TypeError):
        numbers = list(donate) if isinstance(donate, Iterable) else [donate]
        if not any(isinstance(number, bool) for number in numbers):  # A mask would read as arguments 0 and 1.
            return sorted(set(map(operator.index, numbers)))
    raise HlowError(f"donate must be True, False or the numbers of arguments, not {donate!r}")


def _donated(module: Module, donate: Donation) -> list[int]:
    places = [(n, path) for n, node in enumerate(module.entry.parameters) for path in leaf_paths(node.shape)]
    if donate is True:
        marked = {(n, ()) for n in module.donors} | {alias[1:] for alias in module.aliases}
        return [
            i
            for i, (n, path) in enumerate(places)
            if any((n, path[:k]) in marked for k in range(len(path) + 1))
        ]
    for number in donate:
        if not 0 <= number < len(places):
            raise HlowError(f"cannot donate argument {number}: the program takes {len(places)}")
    return donate
