"""The back end of each of these targets. A call starts a process, which runs the whole program."""

from __future__ import annotations

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hlow.backends.artifact import Array, Artifact, as_blob
from hlow.backends.cpu.standalone.backend import LibraryBackend
from hlow.backends.cpu.standalone.program import Standalone
from hlow.backends.cross import driver
from hlow.backends.interface import Availability, Options, Runner, Signature
from hlow.errors import HlowError
from hlow.hlo import ops
from hlow.hlo.custom_calls import UNINITIALISED
from hlow.hlo.ir import Module, Node
from hlow.runtime.memory import check_fits
from hlow.target import cpu
from hlow.target.cross import MACHINES, OPTIONAL_FEATURES
from hlow.target.machine import Machine
from hlow.target.names import Target
from hlow.toolchain import linking

_VECTOR_UNITS = {"aarch64": "NEON", "riscv64": "RVV", "hexagon": "HVX", "wasm32": "SIMD128"}
_EMULATOR_OPTIONS = {
    "riscv64": ["-cpu", "rv64,v=true,vlen=128,vext_spec=v1.0"],
    "wasm32": [str(Path(__file__).with_name("host.js"))],
}


def _emulator(kind: str, features: frozenset[str] = frozenset()) -> list[str] | None:
    """The words before the program in the command that runs it, or None if it cannot run here."""
    if (
        kind == platform.machine() == "aarch64"
        and sys.platform == "linux"
        and features <= cpu.host().features
    ):
        return []
    names = ["node", "nodejs"] if kind == "wasm32" else [f"qemu-{kind}", f"qemu-{kind}-static"]
    found = next(filter(None, map(shutil.which, names)), None)
    return [found, *_EMULATOR_OPTIONS.get(kind, ())] if found else None


def _missing_tools(kind: str, features: frozenset[str] = frozenset()) -> str:
    missing = []
    if not linking.find_lld(MACHINES[kind]):
        missing.append(f"lld (for {linking.lld_name(MACHINES[kind])})")
    if _emulator(kind, features) is None:
        missing.append("nodejs (for node)" if kind == "wasm32" else f"qemu-user (for qemu-{kind})")
    return " and ".join(missing)


class Emulated(Runner):
    def __init__(self, command: list[str], artifact: Artifact, signature: Signature) -> None:
        self._command, self._program, self._signature = command, artifact.blobs[0], signature
        self.temp_bytes = artifact.header["temp_bytes"]

    def run(self, arguments: tuple[Any, ...]) -> list[Array]:
        shapes = self._signature.results
        (*inputs, length), (*outputs, expected) = map(driver.offsets, (self._signature.parameters, shapes))
        check_fits(self.temp_bytes + 2 * (length + expected), "its arrays and scratch in the emulator")
        stream = np.zeros(length, np.uint8)
        for start, argument in zip(inputs, arguments):
            stream[start : start + argument.nbytes] = as_blob(argument)
        with tempfile.TemporaryDirectory(prefix="hlow-") as folder:
            command = [*self._command, path := os.path.join(folder, "program")]
            with open(path, "wb") as file:
                file.write(self._program.data)
            os.chmod(path, 0o700)
            done = subprocess.run(command, input=stream.tobytes(), capture_output=True, cwd=folder)
        if done.returncode == driver.NO_MEMORY:
            raise HlowError(f"out of memory in {command[0]}")
        if done.returncode or len(done.stdout) != expected:
            cause = " ".join(done.stderr.decode(errors="replace").split())[:300]
            raise HlowError(f"{command[0]} stopped with status {done.returncode}. {cause}".strip())
        return [
            np.ndarray(shape.dims, shape.dtype.numpy, done.stdout, start).copy()
            for shape, start in zip(shapes, outputs)
        ]


class CrossBackend(LibraryBackend):
    stages = ("plan", "kernels", "llvm", "asm")
    links_custom_calls = True

    def __init__(self, target: Target) -> None:
        self.features = OPTIONAL_FEATURES.get(target.kind, ())  # type: ignore[misc]
        super().__init__(target)
        if target.chip:
            raise HlowError(f"unknown chip in {str(target)!r}: {target.kind} takes none")

    @classmethod
    def survey(cls, kind: str) -> Iterator[Availability]:
        if missing := _missing_tools(kind):
            yield Availability(kind, False, f"{_VECTOR_UNITS[kind]}; to run, install {missing}")
        else:
            where = f"under {os.path.basename(command[0])}" if (command := _emulator(kind)) else "natively"
            yield Availability(kind, True, f"{_VECTOR_UNITS[kind]}; runs {where}")

    @property
    def machine(self) -> Machine:
        base = MACHINES[self.target.kind]
        return replace(base, features=base.features | self.target.features)

    def supports(self, node: Node) -> bool:
        """LAPACK and users' functions are in this process, out of the emulator's reach."""
        return node.op is not ops.CUSTOM_CALL or node.attrs["target"] == UNINITIALISED

    def compile(self, module: Module, options: Options) -> Artifact:
        if not linking.find_lld(self.machine):
            raise self._cannot_run()
        program = Standalone(self.machine, options, freestanding=True)
        code = driver.executable(program, program.add(module), Signature.of(module))
        return Artifact({"temp_bytes": program.workspace_bytes}, [as_blob(code)])

    def load(self, artifact: Artifact, signature: Signature, options: Options) -> Runner:
        if (command := _emulator(self.target.kind, self.target.features)) is None:
            raise self._cannot_run()
        return Emulated(command, artifact, signature)

    def _cannot_run(self) -> HlowError:
        missing = _missing_tools(self.target.kind, self.target.features)
        return HlowError(f"to run programs for {self.target}, install {missing}")
