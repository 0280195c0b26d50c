"""The one way from a program to loaded code. A hit in the cache imports no parser or pass."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from hlow.backends import registry
from hlow.backends.artifact import Artifact, pack, unpack
from hlow.backends.interface import Backend, Options, Runner, as_called
from hlow.compiler import cache, lent_weights, progress
from hlow.compiler.compiled import COMPILED_CLASSES, Compiled, Outline
from hlow.compiler.dump import request
from hlow.compiler.executable import LoadedProgram
from hlow.compiler.implicit import WithImplicit
from hlow.compiler.mapped import CheckingWeights, checks_of
from hlow.errors import HlowError
from hlow.hlo.digests import Digest, UnknownValue, digest_of
from hlow.hlo.ir import Module
from hlow.hlo.shapes import leaf_paths
from hlow.hlo.weights import snapshot
from hlow.readers import parse
from hlow.readers.source import Source
from hlow.runtime.threads import thread_count
from hlow.target import cpu

Donation = Literal[True] | list[int]
_Record = TypeVar("_Record")


class Unprinted(NamedTuple):
    """The content of a `Source` whose text is slow to make, and is not needed for a hit in the cache."""

    digest: str  # of the text
    text: Callable[[], str]


def chosen_target(target: str | None) -> str:
    return target or os.environ.get("HLOW_TARGET") or "cpu"


def backend_for(target: str | None, **settings: Any) -> Backend:
    return registry.find(chosen_target(target), **settings)


def chosen_relaxed(relaxed: bool | None) -> bool:
    """Only a plain yes counts, so that "off" or "no" cannot change a program's values."""
    if isinstance(relaxed, bool | np.bool_):
        return bool(relaxed)
    if relaxed is not None:
        raise HlowError(f"relaxed must be True or False, not {relaxed!r}")
    text = os.environ.get("HLOW_RELAXED", "")
    if text.lower() not in ("", "0", "false", "1", "true"):
        raise HlowError(f"HLOW_RELAXED must be 1 or 0, not {text!r}")
    return text.lower() in ("1", "true")


def options_for(
    backend: Backend, threads: int | None = None, tune: bool = False, relaxed: bool = False
) -> Options:
    def fetch(key: str, make: Callable[[], Artifact]) -> Artifact:
        return cache.fetch(backend_digests(backend) if cache.directory() else (), key, make)

    observe = Options.observe
    if dumps := request.wanted():
        from hlow.compiler.dump.writer import Dumper

        observe = Dumper(dumps)
    return Options(
        threads=thread_count(threads),
        tune=bool(tune),
        relaxed=relaxed,
        observe=progress.reporting(request.checked(observe)),
        cached=fetch,
        store=cache.DiskStore(),
        progress=progress.report,
    )


def identity(backend: Backend) -> str:
    """Equal for two back ends if each can load what the other compiles, with one version of hlow."""
    return repr(
        (str(backend.target), backend.machine.description(), backend.fingerprint(), backend_digests(backend))
    )


def backend_digests(backend: Backend) -> list[str]:
    names = {base.__module__.partition(".")[0] for base in type(backend).__mro__ if issubclass(base, Backend)}
    return [cache.source_digest(name) for name in sorted(names - {"hlow"})]


def with_own_weights(source: Source | Module) -> Source | Module:
    """The source with its large constants as they are now, so that its key stays true of what is compiled."""
    if isinstance(source, Module):
        from hlow.hlo.rewrite import with_weights

        return with_weights(source)
    # Those of the saved form are weights already, or bytes that nobody else holds.
    return (
        source
        if source.form == "saved"
        else source._replace(constants=tuple(map(snapshot, source.constants)))
    )


def cached(
    source: object, backend: Backend, options: Options, key: object, make: Callable[[], _Record]
) -> _Record:
    """What `make` gives, or gave for this source and key in an earlier process."""
    if cache.directory() is None or not backend.storable or request.bypasses_cache():
        return make()
    try:
        digest, stores = _digest(source, options.threads)
    except UnknownValue:
        return make()
    whole_key = (
        identity(backend),
        cpu.host().description(),
        key,
        options.tune and options.threads,
        options.relaxed,
        digest,
    )
    made: list[_Record] = []

    def make_entry() -> Artifact:
        made.append(make())
        return lent_weights.without_weights(pack(made[0]), stores)

    content = source.content if isinstance(source, Source) else b""
    entry = cache.fetch(whole_key, content.digest if isinstance(content, Unprinted) else content, make_entry)
    return made[0] if made else unpack(lent_weights.with_weights(entry, stores), COMPILED_CLASSES)


def _digest(source: object, threads: int) -> Digest:
    """Of a module, or of all but the content of a source that is yet to be parsed."""
    if isinstance(source, Source):
        return digest_of((source.form, source.constants, len(source.state), source.shares_weights), threads)
    return digest_of(source, threads)


def cached_or_built(
    source: Module | Source,
    backend: Backend,
    options: Options,
    donate: Donation,
    state_count: int = 0,
    bounds: Mapping[str, int] | None = None,
) -> Compiled | Outline:
    """A program whose sizes vary is only outlined, as its variants are built when they are needed."""

    def make() -> Compiled | Outline:
        from hlow.compiler.varying.bounds import outlined
        from hlow.hlo.symbolic import is_symbolic

        module = runnable(source)
        donated = donated_numbers(module, donate or [], state_count)
        if is_symbolic(module):
            return outlined(module, bounds or {}, backend, donated)
        return _compiled(module, backend, options, donated)

    return cached(source, backend, options, (donate, state_count, sorted((bounds or {}).items())), make)


def _compiled(module: Module, backend: Backend, options: Options, donated: list[int]) -> Compiled:
    from hlow.compiler.lowering import Lowering

    return Lowering(backend, replace(options, donated=donated)).compile(module)


def build(
    source: object, backend: Backend, options: Options, donate: Donation | None = None, state_count: int = 0
) -> Compiled:
    """Compiles without the cache, and without loading: the device need not be here."""
    module = runnable(source)
    return _compiled(module, backend, options, donated_numbers(module, donate or [], state_count))


def loaded(compiled: Compiled, backend: Backend, options: Options) -> LoadedProgram:
    signature, donated, artifact, fallbacks, implicit = compiled
    runner: Runner
    if fallbacks is None:
        runner = backend.load(artifact, signature, replace(options, donated=donated))
    else:
        from hlow.compiler.fallback.runner import SplitRunner, warn_of_fallbacks

        runner, donated = SplitRunner(artifact, backend, options), []
        warn_of_fallbacks(compiled, backend)
    if checks := checks_of(artifact):
        runner = CheckingWeights(runner, checks)
    if any(implicit):
        runner = WithImplicit(runner, implicit)
    return LoadedProgram(as_called(signature, implicit), runner, donated, tuple(fallbacks or ()))


def runnable(source: object) -> Module:
    from hlow.compiler.distributed import warn_if_unsharded
    from hlow.compiler.rollback import keeping_state_on_failure
    from hlow.hlo.rewrite import with_weights
    from hlow.hlo.symbolic import is_symbolic
    from hlow.hlo.verifier import check_runnable

    progress.report("reading the program")
    if isinstance(source, Source) and isinstance(source.content, Unprinted):
        source = source._replace(content=source.content.text())
    module = parse(source)
    check_runnable(module)
    warn_if_unsharded(module)
    shares_weights = isinstance(source, Source) and source.shares_weights
    if isinstance(source, Source) and source.state:
        module = keeping_state_on_failure(module, len(source.state))
    return with_weights(module, are_shared=shares_weights or is_symbolic(module))


def optimise(module: Module, backend: Backend, options: Options) -> Module:
    """Runs the back end's passes, and refuses a program that it cannot take whole."""
    from hlow.compiler.lowering import Lowering

    return Lowering(backend, options).optimise(module)


def donated_numbers(module: Module, donate: Donation, state_count: int = 0) -> list[int]:
    """The arguments that the user gives up, and then the state."""
    places = [(n, path) for n, node in enumerate(module.entry.parameters) for path in leaf_paths(node.shape)]
    count = len(places) - state_count
    state = range(count, len(places))
    if donate is True:
        marked = {(alias.parameter, alias.parameter_path) for alias in module.aliases}
        marked |= {(n, ()) for n in module.donors}

        def is_marked(parameter: int, path: tuple[int, ...]) -> bool:
            """A mark on a tuple covers every array in it."""
            return any((parameter, path[:depth]) in marked for depth in range(len(path) + 1))

        return [*(number for number in range(count) if is_marked(*places[number])), *state]
    for number in donate:
        if not 0 <= number < count:
            raise HlowError(f"cannot donate argument {number}: the program takes {count}")
    return [*donate, *state]
