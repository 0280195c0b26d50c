"""Ahead of time: a program as a .hlow file, or as a C library with its header."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from hlow.backends.c.names import library_name
from hlow.backends.interface import Backend, Export, Options, Signature
from hlow.compiler import headers, pipeline, saved
from hlow.compiler.arguments import prepared
from hlow.compiler.compiled import Origin
from hlow.compiler.files import is_same_file, writing
from hlow.errors import HlowError
from hlow.hlo.ir import Module
from hlow.hlo.rewrite import bind_parameters
from hlow.hlo.shapes import ArrayShape, leaves
from hlow.readers.source import Source

LIBRARY_SUFFIXES = (".o", ".a", ".so", ".wasm")


def with_weights(module: Module, weights: Mapping[int, Any]) -> Module:
    """The module with these arrays as constants. Their numbers count the arrays in tuples one by one."""
    signature, values, first = Signature.of(module), {}, 0
    for number, parameter in enumerate(module.entry.parameters):
        count = len(leaves(parameter.shape))
        for n in weights.keys() & range(first, first + count):
            if not isinstance(parameter.shape, ArrayShape):
                raise HlowError(f"{signature.describe(n)} is part of a tuple, so it cannot be baked in")
            values[number] = prepared(weights[n], signature, n)
        first += count
    return bind_parameters(module, values) if values else module


def suffix_of(path: str) -> str:
    suffix = os.path.splitext(path)[1]
    if suffix not in (saved.SUFFIX, *LIBRARY_SUFFIXES):
        raise HlowError(f"cannot write {path}: the name must end in .hlow, {', '.join(LIBRARY_SUFFIXES)}")
    return suffix


def header_beside(library: str) -> str:
    return os.path.splitext(library)[0] + ".h"


def write_library(
    module: Module, path: str, backend: Backend, options: Options, freestanding: bool
) -> list[str]:
    """Gives the paths that it wrote. No file takes its place until all are complete."""
    stem, suffix = os.path.splitext(path)
    headers.check_replaceable(header_beside(path))
    request = Export(library_name(os.path.basename(stem)), suffix, freestanding)
    files = backend.export(pipeline.optimise(module, backend, options), options, request)
    with ExitStack() as stack:
        for ending, content in files.items():
            file = stack.enter_context(writing(stem + ending))
            file.write(headers.stamped(content) if ending == ".h" else content)
            file.flush()
    return [stem + ending for ending in files]


def save(destination: str | os.PathLike[str], origin: Origin) -> None:
    """A library if the name is a library's, and otherwise a file for `hlow.load`."""
    path, source, backend = saved.checked_path(destination, "save"), origin.source, origin.backend
    # A saved file holds its program, so saving over it loses nothing.
    if isinstance(source, Source) and is_same_file(path, source.origin) and not saved.is_saved(path):
        raise HlowError(f"cannot write {path}: it is the program")
    if os.path.splitext(path)[1] not in LIBRARY_SUFFIXES:
        return saved.save(path, origin)
    module = pipeline.runnable(source.source() if isinstance(source, saved.Saved) else source)
    write_library(module, path, backend, pipeline.options_for(backend), freestanding=False)
