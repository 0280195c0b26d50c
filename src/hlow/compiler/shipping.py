"""Ahead of time: a program as a .hlow file, or as a C library with its header."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from hlow.backends import weights_file
from hlow.backends.c.names import library_name
from hlow.backends.c.shipment import ShippingBackend
from hlow.backends.interface import Export, Options, Signature, is_built_in
from hlow.backends.weights_file import WEIGHTS_SUFFIX
from hlow.compiler import headers, pipeline, programs, saved
from hlow.compiler.arguments import prepared
from hlow.compiler.compiled import Program
from hlow.compiler.files import is_same_file, writing
from hlow.errors import HlowError
from hlow.hlo import symbolic
from hlow.hlo.ir import Module
from hlow.hlo.rewrite import bind_parameters
from hlow.hlo.shapes import ArrayShape, leaves
from hlow.readers.source import Source
from hlow.toolchain.tools import Piece

LIBRARY_SUFFIXES = (".o", ".a", ".so", ".wasm")


def with_weights(module: Module, weights: Mapping[int, Any]) -> Module:
    """The module with these arrays as constants. Their numbers count the arrays in tuples one by one."""
    signature, values, first = Signature.of(module), {}, 0
    for number, parameter in enumerate(module.entry.parameters):
        count = len(leaves(parameter.shape))
        for n in weights.keys() & range(first, first + count):
            if not isinstance(parameter.shape, ArrayShape):
                raise HlowError(f"{signature.describe(n)} is part of a tuple, so it cannot be baked in")
            if symbolic.symbols_of([parameter.shape]):
                raise HlowError(f"{signature.describe(n)} is {parameter.shape}, so it cannot be baked in")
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


def weights_beside(path: str) -> str:
    """It keeps the file's own suffix, and so never has the name of a model's published weights."""
    return path + WEIGHTS_SUFFIX


def write_library(
    program: Program, path: str, options: Options, freestanding: bool = False, separate_weights: bool = False
) -> list[str]:
    """Gives the paths that it wrote. No file takes its place until all are complete."""
    stem, suffix = os.path.splitext(path)
    headers.check_replaceable(header_beside(path))
    if separate_weights:
        weights_file.check_replaceable(weights_beside(path))
    request = Export(library_name(os.path.basename(stem)), suffix, freestanding)
    files = _library_files(program, options, request, separate_weights)
    paths = [weights_beside(path) if ending == WEIGHTS_SUFFIX else stem + ending for ending in files]
    with ExitStack() as stack:
        for (ending, pieces), each in zip(files.items(), paths):
            file = stack.enter_context(writing(each))
            file.writelines([headers.stamped(b"".join(pieces))] if ending == ".h" else pieces)
            file.flush()
    return paths


def _library_files(
    program: Program, options: Options, request: Export, separate_weights: bool
) -> Mapping[str, Iterable[Piece]]:
    backend = program.backend
    # A back end from outside hlow may extend one of hlow's, and knows only `export`.
    if isinstance(backend, ShippingBackend) and is_built_in(type(backend)):
        from hlow.compiler.shipments import shipment_of

        return backend.ship(shipment_of(program, options, separate_weights), options, request)
    module = pipeline.runnable(next(iter(program.functions.values())).source)
    features = {
        "named functions": "" not in program.functions,
        "state": program.state,
        "sizes that vary": symbolic.is_symbolic(module),
        "its weights in a separate file": separate_weights,
    }
    if wanted := [feature for feature, is_used in features.items() if is_used]:
        raise HlowError(
            f"a library for {backend.target} cannot have {' or '.join(wanted)}: write a {saved.SUFFIX} file"
        )
    files = backend.export(pipeline.optimise(module, backend, options), options, request)
    return {ending: [content] for ending, content in files.items()}


def save(destination: str | os.PathLike[str], program: Program, separate_weights: bool) -> None:
    """A library if the name is a library's, and otherwise a file for `hlow.load`."""
    path = saved.checked_path(destination, "save")
    sources = [x.source for x in program.functions.values() if isinstance(x.source, Source)]
    # A saved file holds its program, so saving over it loses nothing.
    if any(is_same_file(path, source.origin) for source in sources) and not saved.is_saved(path):
        raise HlowError(f"cannot write {path}: it is the program")
    if any(source.captures for source in sources):
        program = _without_live_variables(program)
    options = pipeline.options_for(program.backend, relaxed=program.relaxed)
    if os.path.splitext(path)[1] in LIBRARY_SUFFIXES:
        write_library(program, path, options, separate_weights=separate_weights)
    else:
        saved.save(path, programs.built(program, options), weights_beside(path) if separate_weights else None)


def _without_live_variables(program: Program) -> Program:
    """TensorFlow's variables become weights and state, with the values that they have now."""
    if "" not in program.functions:
        raise HlowError(
            "named functions that read live variables cannot be saved: compile a SavedModel instead"
        )
    source, donated = program.functions[""].source, program.functions[""].donated
    assert isinstance(source, Source)
    snapshot = source.captures.snapshot()
    frozen = programs.declared(snapshot, program.backend, program.settings, program.bounds, program.relaxed)
    return frozen._replace(functions={"": frozen.functions[""]._replace(donated=donated)})
