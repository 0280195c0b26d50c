"""Ahead of time: a program as a .hlow file, or as a C library with its header."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from hlow.backends.c_library.names import c_identifier
from hlow.backends.interface import Backend, Export, Options, Signature
from hlow.compiler import pipeline, saved
from hlow.compiler.arguments import prepared
from hlow.compiler.files import replacing
from hlow.errors import HlowError
from hlow.hlo.ir import Module
from hlow.hlo.rewrite import bind_parameters
from hlow.hlo.shapes import ArrayShape, leaves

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


def _check_replaceable(path: str, header: str) -> None:
    for each in (path, header):
        if os.path.exists(each) and not os.path.isfile(each):
            raise HlowError(f"cannot write {each}: it is not a regular file")
    if os.path.exists(header):
        with open(header, "rb") as file:
            start = file.read(1024)
        if start and b"by hlow" not in start:
            raise HlowError(f"cannot write {header}: a header that hlow did not write has that name")


def write_library(
    module: Module, path: str, backend: Backend, options: Options, freestanding: bool
) -> list[str]:
    """Gives the paths that it wrote. No file takes its place until all are complete."""
    stem, suffix = os.path.splitext(path)
    _check_replaceable(path, stem + ".h")
    request = Export(c_identifier(os.path.basename(stem)), suffix, freestanding)
    files = backend.export(pipeline.optimise(module, backend, options), options, request)
    try:
        with ExitStack() as stack:
            for ending, content in files.items():
                file = stack.enter_context(replacing(os.path.realpath(stem + ending)))
                file.write(content)
                file.flush()
    except OSError as error:
        raise HlowError(f"cannot write {path}: {error.strerror or error}") from None
    return [stem + ending for ending in files]
