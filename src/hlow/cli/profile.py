"""Where a program's time goes, kernel by kernel."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

from hlow.backends.cpu.loader import LoadedImage
from hlow.cli import peaks
from hlow.compiler.arguments import Array
from hlow.compiler.executable import LoadedProgram
from hlow.compiler.implicit import WithImplicit
from hlow.compiler.pipeline import backend_for
from hlow.runtime.image import StepInfo

_SOURCES_SHOWN = 3


@dataclass
class KernelTime:
    info: StepInfo
    seconds: float
    calls: int

    @property
    def bits(self) -> int:
        """The width of its arithmetic, going by its results: narrow types compute in f32."""
        return 64 if re.search(r"\b(?:[fsu]64|c128)\[", self.info.name) else 32


class BareCall(NamedTuple):
    """A program's code, with a seed among its arguments if it takes one. A check that fails is ignored."""

    runner: LoadedImage
    arguments: tuple[Array, ...]

    def run(self) -> object:
        return self.runner.run(self.arguments)


def bare_call(program: LoadedProgram, arguments: tuple[Array, ...]) -> BareCall | None:
    """None unless it all runs on this CPU."""
    runner = program.runner
    if isinstance(runner, WithImplicit):
        arguments, runner = runner.completed(arguments), runner.inner
    return BareCall(runner, arguments) if isinstance(runner, LoadedImage) else None


def measure(call: BareCall, runs: int) -> list[KernelTime]:
    """The mean of several runs, slowest kernel first."""
    runner, arguments = call
    times = sum((runner.profile(arguments) for _ in range(runs - 1)), runner.profile(arguments))
    kernels: list[KernelTime] = []
    for step, info in sorted(runner.image.steps.items()):
        seconds, calls = times[step, 0] / runs / 1e9, int(times[step, 1]) // runs
        if kernels and not info.nbytes and info.name == kernels[-1].info.name:  # one more launch of it
            kernels[-1].seconds += seconds
        else:
            kernels.append(KernelTime(info, seconds, calls))
    return sorted((x for x in kernels if x.calls and x.seconds), key=lambda x: -x.seconds)


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.2f} {unit}"


def report(kernels: list[KernelTime], top: int, target: str, threads: int) -> tuple[str, list[list[str]]]:
    """The machine's peaks in words, and the rows of the table."""
    shown, rest = (kernels[:top], kernels[top:]) if top else (kernels, [])
    widths = sorted({x.bits for x in shown})
    flops = {bits: peaks.flops_per_second(backend_for(target).machine, bits, threads) for bits in widths}
    bandwidth = peaks.bytes_per_second(target, threads)
    total = sum(x.seconds for x in kernels)

    def rate(amount: int, kernel: KernelTime, peak: float) -> list[str]:
        reached = amount * kernel.calls / kernel.seconds
        return [f"{reached / 1e9:.1f}", f"{reached / peak:.0%}"] if amount else ["-", "-"]

    rows = [["time", "share", "calls", "GFLOP/s", "of peak", "GB/s", "of peak", "kernel", "source"]]
    for x in shown:
        lines = [line.rpartition("/")[2] for line in x.info.sources]
        name = x.info.name if len(x.info.name) <= 48 else x.info.name[:45] + "..."
        rows.append(
            [duration(x.seconds), f"{x.seconds / total:.1%}", f"{x.calls:,}"]
            + rate(x.info.flops, x, flops[x.bits])
            + rate(x.info.nbytes, x, bandwidth)
            + [name, " ".join(lines[:_SOURCES_SHOWN]) + " ..." * (len(lines) > _SOURCES_SHOWN)]
        )
    if rest:
        seconds = sum(x.seconds for x in rest)
        rows.append([duration(seconds), f"{seconds / total:.1%}", *[""] * 5, f"{len(rest):,} more", ""])
    words = [f"{peak / 1e9:.0f} GFLOP/s in f{bits}" for bits, peak in flops.items()]
    return ", ".join([*words, f"{bandwidth / 1e9:.1f} GB/s to memory"]), rows
