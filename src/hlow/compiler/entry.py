"""`hlow.compile` and `hlow.load`: from what a user passes to an executable."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from hlow.compiler import forks, pipeline, programs
from hlow.compiler.compiled import Program
from hlow.compiler.dump import request
from hlow.compiler.executable import Executable
from hlow.compiler.working import compiling
from hlow.errors import HlowError
from hlow.readers.functions import load_any
from hlow.readers.source import Source

if TYPE_CHECKING:
    from hlow.compiler.saved import Saved


def compile(
    source: object,
    target: str | None = None,
    *,
    threads: int | None = None,
    donate: bool | Iterable[int] = False,
    tune: bool = False,
    relaxed: bool | None = None,
    bounds: Mapping[str, int] | None = None,
    comm: Any = None,
    dump: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Executable:
    """Compile a program: a path, text, bytes, a Module, or what JAX, PyTorch or TensorFlow exports.

    A dict of them gives named functions, which share their weights and their state.
    `target` is one that `hlow targets` lists; the default is `HLOW_TARGET`, or else `cpu`.
    `threads` defaults to `HLOW_THREADS`, or else the cores that this process may use; 1 starts no thread.
    `donate` numbers the arguments that a call may overwrite; True takes those that the program marks.
    `tune` times several tile sizes for each large kernel, and keeps the fastest; the cache remembers them.
    `relaxed` allows quicker products that change values a little; the default is `HLOW_RELAXED`, or else no.
    `bounds` gives the greatest value of sizes that vary, by their names. A C library needs one for each.
    `comm` is an mpi4py communicator with one rank for each device, all of which compile and call together.
    `dump` names a folder in which to write every stage; the default is `HLOW_DUMP`.
    Any other keyword is an option of the target's back end.
    """
    adapt = None
    if comm is not None:
        from hlow.compiler import distributed, ranks

        adapt = partial(ranks.as_rank, group=(group := ranks.group_for(comm)))
        if isinstance(source := load_any(source), Source) and source.state:
            raise HlowError("a program with state cannot run on several ranks")
        source = distributed.for_ranks(source, group.transport)
    with compiling(), request.asking({"dump": dump}):
        backend = pipeline.backend_for(target, **settings)
        options = pipeline.options_for(backend, threads, tune, pipeline.chosen_relaxed(relaxed))
        donate = _donation(donate)
        source = load_any(source)
        program = programs.declared(source, backend, settings, {}, options.relaxed)
        program = program._replace(bounds=programs.check_bounds(program, bounds))
        program = programs.built(program, options, donate)
        return programs.executable(program, options, _save if comm is None else None, adapt)


def load(
    path: str | os.PathLike[str], target: str | None = None, *, threads: int | None = None
) -> Executable:
    """Load what `Executable.save` or `hlow compile` wrote. This runs the file's code, so trust its source.

    It compiles only if the file is from another hlow or for another chip, or if `target` names another.
    """
    from hlow.compiler.saved import Saved

    with forks.held_back():
        return load_saved(Saved.read(path), target, threads)


def load_saved(saved: Saved, target: str | None, threads: int | None = None) -> Executable:
    target, settings = saved.target_and_settings(target)
    backend = pipeline.backend_for(target, **settings)
    options = pipeline.options_for(backend, threads, relaxed=saved.relaxed)
    with compiling():
        return programs.executable(programs.built(saved.program(backend, settings), options), options, _save)


def _save(program: Program, path: str | os.PathLike[str], separate_weights: bool) -> None:
    from hlow.compiler import shipping

    shipping.save(path, program, separate_weights)


def _donation(donate: bool | Iterable[int]) -> pipeline.Donation:
    if donate is True:
        return True
    if donate is False or donate is None:
        return []
    with suppress(TypeError):
        numbers = list(donate) if isinstance(donate, Iterable) else [donate]
        if not any(isinstance(number, bool) for number in numbers):  # A mask would read as arguments 0 and 1.
            return sorted(set(map(operator.index, numbers)))
    raise HlowError(f"donate must be True, False or the numbers of arguments, not {donate!r}")
