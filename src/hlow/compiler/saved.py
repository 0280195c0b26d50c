""".hlow files. Each holds its functions as code for one hlow and one chip, and as HLO for all others.

The two forms share their weights. Every later hlow reads these keys of the header, where a blob is a number:

    "saved_version", "target", "settings", "uses_host", "made_for"
    "relaxed"      whether the program may be compiled with relaxed numerics; false if it is absent
    "bounds"       {the name of a size: its bound}
    "state"        [{"name", "type", "dims", "initial": a blob, or null for zeros}]
    "functions"    [{"name", "text": a blob, "constants": blobs, "state": names, "donated": numbers}]

`readers/saved_form.py` describes the text. "compiled", and the blobs that only it names, are for the hlow
that wrote them. In version 1, the first blob was the one function's HloModuleProto, and "donated" was a key.
"""

from __future__ import annotations

import json
import os
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from hlow.backends import artifact, container, weights_file
from hlow.backends.artifact import Array, Artifact, as_blob
from hlow.backends.cpu import loader
from hlow.backends.interface import Backend
from hlow.compiler import cache, pipeline
from hlow.compiler.compiled import COMPILED_CLASSES, Compiled, Function, Outline, Program
from hlow.compiler.files import writing
from hlow.errors import HlowError
from hlow.hlo import dtypes
from hlow.hlo.shapes import ArrayShape
from hlow.hlo.weight_store import Lease
from hlow.hlo.weights import Weight
from hlow.readers import parse
from hlow.readers.source import Source
from hlow.readers.state import StateArray
from hlow.target import cpu
from hlow.target.names import Target

VERSION = 2
SUFFIX = ".hlow"


def made_for(backend: Backend, uses_host: bool) -> list[Any]:
    """Caches and cores are left out: code that was shaped for others is still right."""
    machines = [backend.machine, *[cpu.host()] * uses_host]
    processors = [[machine.triple, machine.chip, sorted(machine.features)] for machine in machines]
    code = [cache.source_digest("hlow"), *pipeline.backend_digests(backend)]
    return [str(backend.target), *processors, backend.fingerprint(), *code]


def checked_path(path: object, function: str) -> str:
    if not isinstance(path, str | os.PathLike):
        raise HlowError(f"{function} takes the path of a {SUFFIX} file, not a {type(path).__name__}")
    return os.fsdecode(path)


def save(path: str, program: Program, weights_path: str | None = None) -> None:
    """`weights_path` names a .safetensors file in the same folder, to hold the weights."""
    if weights_path is not None:
        weights_file.check_replaceable(weights_path)
    content = _content(program)
    with ExitStack() as stack:
        file = stack.enter_context(writing(path))
        beside = None
        if weights_path is not None:
            other = stack.enter_context(writing(weights_path))
            beside = container.Beside(os.path.basename(weights_path), other)
        container.write(file, content, beside)
        file.flush()  # The weights take their place first, and only if this file is complete too.


def _content(program: Program) -> Artifact:
    backend = program.backend
    try:
        settings = json.loads(json.dumps(program.settings, default=os.fspath))
    except TypeError:
        raise HlowError(f"cannot save the options {program.settings!r}: they must be plain data") from None
    built = [_built(function) for function in program.functions.values()] if backend.storable else []
    uses_host = any(map(_uses_host, built))
    runtimes = [loader.runtime_code(pipeline.options_for(backend))] if backend.target.kind == "cpu" else []
    code = artifact.pack((built, runtimes))
    blobs = _Blobs(code)
    header = {
        "saved_version": VERSION,
        "target": str(backend.target),
        "settings": settings,
        "uses_host": uses_host,
        "made_for": made_for(backend, uses_host) if backend.storable else None,
        "relaxed": program.relaxed,
        "bounds": program.bounds,
        "state": [_state_entry(array, blobs) for array in program.state],
        "functions": [_function_entry(name, function, blobs) for name, function in program.functions.items()],
        "compiled": code.header,
    }
    return Artifact(header, blobs.all)


def _built(function: Function) -> tuple[Compiled | None, Outline | None, dict[Any, Any] | None]:
    if function.varying:
        function.varying.build_for_a_file()
    # Another thread may be adding a variant.
    return (
        function.compiled,
        function.outline,
        None if function.variants is None else function.variants.copy(),
    )


def _uses_host(built: object) -> bool:
    if isinstance(built, Compiled):
        return built.fallbacks is not None
    members = built.values() if isinstance(built, dict) else built if isinstance(built, tuple) else ()
    return any(map(_uses_host, members))


class _Blobs:
    """Those of the code, and then the others."""

    def __init__(self, code: Artifact) -> None:
        self.all = list(code.blobs)
        leases = filter(None, map(Lease.behind, self.all))
        self._orders = {lease.store: lease.order for lease in leases}

    def add(self, data: bytes | Array | Weight) -> int:
        """A weight is stored in whatever order the code reads it, and so takes no more room."""
        if isinstance(data, Weight):
            data = data.store.laid_out(self._orders.setdefault(data.store, data.store.order))
        self.all.append(as_blob(data))
        return len(self.all) - 1


def _state_entry(array: StateArray, blobs: _Blobs) -> dict[str, Any]:
    initial = None if array.initial is None else blobs.add(array.initial)
    return {"name": array.name, "type": array.shape.dtype.name, "dims": array.shape.dims, "initial": initial}


def _function_entry(name: str, function: Function, blobs: _Blobs) -> dict[str, Any]:
    from hlow.readers.saved_form import write_saved_form

    source = function.source
    if isinstance(source, Source) and source.form == "saved":
        text, constants = source.content, source.constants
    else:
        text, constants = write_saved_form(parse(source))
    return {
        "name": name,
        "text": blobs.add(text.encode(errors="surrogatepass")),
        "constants": list(map(blobs.add, constants)),
        "state": function.state,
        "donated": function.donated,
    }


class Saved(NamedTuple):
    path: str
    content: Artifact

    @staticmethod
    def read(path: str | os.PathLike[str]) -> Saved:
        path = checked_path(path, "hlow.load")
        try:
            with open(path, "rb") as file:
                content = container.read(file, may_map=True)
        except (OSError, ValueError) as error:
            raise HlowError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
        if (version := content.header.get("saved_version")) is None:
            raise HlowError(f"{path} is not a saved program")
        if version not in range(1, VERSION + 1):
            raise HlowError(
                f"{path} has version {version}, and this hlow reads up to version {VERSION}: upgrade hlow"
            )
        return Saved(path, content)

    @property
    def relaxed(self) -> bool:
        return self.content.header.get("relaxed") is True

    def source(self) -> Source:
        """Of its lone function, or else of the form "functions"."""
        sources: dict[str, Any] = {name: function.source for name, function in self._functions().items()}
        return sources[""] if "" in sources else Source("functions", sources, self.path)

    def target_and_settings(self, target: str | None) -> tuple[str, dict[str, Any]]:
        """What to load it for. The saved options apply only to the saved kind of target."""
        saved, settings = Target.parse(self.content.header["target"]), self.content.header["settings"]
        if target:
            return target, settings if Target.parse(target).kind == saved.kind else {}
        try:
            pipeline.backend_for(str(saved), **settings).machine.description()
        except HlowError:  # This machine cannot stand in for the saved chip, so take its own.
            saved = saved._replace(chip="")
        return str(saved), settings

    def program(self, backend: Backend, settings: dict[str, Any]) -> Program:
        """Its functions have their saved code, unless that is from another hlow or for another chip."""
        header, blobs = self.content
        functions = self._functions()
        if header["made_for"] == made_for(backend, header["uses_host"]):
            built, runtimes = artifact.unpack(Artifact(header["compiled"], blobs), COMPILED_CLASSES)
            loader.RUNTIME_CODE.update(runtimes)
            for name, (compiled, outline, variants) in zip(functions, built):
                functions[name] = functions[name]._replace(
                    compiled=compiled, outline=outline, variants=variants
                )
        state = tuple(self._state().values())
        return Program(functions, state, header.get("bounds", {}), backend, settings, self.relaxed)

    def _state(self) -> dict[str, StateArray]:
        header, blobs = self.content
        return {
            entry["name"]: StateArray(
                entry["name"],
                ArrayShape(dtypes.BY_NAME[entry["type"]], tuple(entry["dims"])),
                None if entry["initial"] is None else blobs[entry["initial"]],
            )
            for entry in header.get("state", ())
        }

    def _functions(self) -> dict[str, Function]:
        header, blobs = self.content
        if header["saved_version"] == 1:
            source = Source("proto", blobs[0].tobytes(), self.path)
            return {"": Function(source, donated=tuple(header["donated"]))}
        functions, state = {}, self._state()
        for entry in header["functions"]:
            source = Source(
                "saved",
                blobs[entry["text"]].tobytes().decode(errors="surrogatepass"),
                self.path,
                tuple(_constant(blobs[number]) for number in entry["constants"]),
                state=tuple(state[name] for name in entry["state"]),
                shares_weights=len(header["functions"]) > 1,
            )
            functions[entry["name"]] = Function(
                source, tuple(entry["state"]), donated=tuple(entry["donated"])
            )
        return functions


def _constant(blob: Array) -> Weight | Array:
    lease = Lease.behind(blob)
    return Weight.of(lease.store, [lease.store.size]) if lease else blob


def is_saved(path: str) -> bool:
    """By its name, or else by how it starts. A pipe is left unread."""
    if path.endswith(SUFFIX):
        return True
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return file.read(len(container.MAGIC)) == container.MAGIC


def weights_of(path: str) -> str | None:
    """The other file that loading this one reads. What is wrong with either is for loading to report."""
    with suppress(OSError, HlowError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return container.weights_path(file)
    return None
