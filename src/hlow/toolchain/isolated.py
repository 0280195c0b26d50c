"""`native`'s work in a process of its own, for Hexagon: that part of LLVM aborts on some valid input."""

from __future__ import annotations

import dataclasses
import json
import subprocess
import sys

import llvmlite.binding as llvm

from hlow.errors import HlowError
from hlow.target.machine import Machine
from hlow.toolchain import native

_OPTIONS = [
    # These track single bits, which is slow and fails on vectors of predicates.
    "-hexagon-bit=false",
    "-hexagon-insert=false",
    "-hexagon-loop-resched=false",
    # Its search for fixed-point idioms mixes up types.
    "-hexagon-vector-combine=false",
    # Its masked load reads the lanes that are off.
    "-hexagon-masked-vmem=false",
]


def _ask(form: str, text: str, machine: Machine) -> bytes:
    fields = dataclasses.asdict(machine) | {"features": sorted(machine.features)}
    start = f"import sys; sys.path = sys.argv[1:]; import {__name__} as worker; worker.serve()"
    done = subprocess.run(
        [sys.executable, "-c", start, *sys.path],
        input=json.dumps([form, text, fields]).encode(),
        capture_output=True,
    )
    if done.returncode:
        cause = " ".join(done.stderr.decode(errors="replace").split())[-300:]
        raise HlowError(f"LLVM could not compile this program for {machine.chip}: {cause}")
    return done.stdout


def to_object(text: str, machine: Machine) -> bytes:
    return _ask("object", text, machine)


def to_assembly(text: str, machine: Machine) -> str:
    return _ask("assembly", text, machine).decode()


def serve() -> None:
    form, text, fields = json.load(sys.stdin.buffer)
    machine = Machine(**fields | {"features": frozenset(fields["features"])})
    for option in _OPTIONS:
        llvm.set_option("hlow", option)
    output = (
        native.to_object(text, machine) if form == "object" else native.to_assembly(text, machine).encode()
    )
    sys.stdout.buffer.write(output)
