"""Runs the conformance kit on a target, and says what to do next."""

from __future__ import annotations

import json
import os
import select
import shlex
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from hlow.cli.porting.cases import STAGES, KitCase

FAILURES = ("wrong", "error", "crash", "hang")


class Outcome(NamedTuple):
    case: KitCase
    type: str
    verdict: str  # ok, cpu or one of the failures
    detail: str


class Worker:
    """The process that runs the cases. It is started anew after a crash or a hang."""

    def __init__(self, target: str, seconds: float) -> None:
        self._target, self._seconds = target, seconds
        self._process: subprocess.Popen[str] | None = None

    def close(self) -> None:
        if self._process:
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with any emulator that it waits for
            with suppress(OSError), self._process:
                pass
            self._process = None

    def _ask(self, case: KitCase, types: Sequence[str]) -> Sequence[str]:
        if self._process is None:
            command = [sys.executable, "-P", "-m", "hlow.cli.porting.worker", self._target]
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, process_group=0)
        process = self._process
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps([case.name, types]), file=process.stdin, flush=True)
        if not select.select([process.stdout], [], [], self._seconds)[0]:
            self.close()
            return "hang", f"there was no answer in {self._seconds:g} seconds"
        if reply := process.stdout.readline():
            return json.loads(reply)
        status = process.wait()
        self.close()
        cause = signal.strsignal(-status) if status < 0 else f"status {status}"
        return "crash", f"the process ended with {cause}"

    def run(self, case: KitCase, types: Sequence[str]) -> list[Outcome]:
        """All types in one program, and one by one only if that does not simply pass."""
        if len(types) > 1 and self._ask(case, types)[0] == "ok":
            return [Outcome(case, type, "ok", "") for type in types]
        return [Outcome(case, type, *self._ask(case, [type])) for type in types]


def advice(outcomes: Sequence[Outcome], target: str) -> Iterator[str]:
    failed = [x for x in outcomes if x.verdict in FAILURES]
    passed, on_cpu = ([x for x in outcomes if x.verdict == verdict] for verdict in ("ok", "cpu"))
    yield f"{len(passed)} ran on {target}, {len(on_cpu)} needed the CPU, and {len(failed)} failed."
    working = {x.type for x in passed}
    lacking = ", ".join(dict.fromkeys(x.type for x in failed or on_cpu if x.type not in working))
    if failed:
        first = min((x for x in failed if x.case is failed[0].case), key=lambda x: x.type != "f32")
        case, type, _, detail = first
        yield f"\nNext, fix {case.name} on {type}: {detail}\n{STAGES[case.stage]}"
        if working and lacking:
            yield f"Nothing runs on {lacking}. Leave a type out of `types` to give it to the CPU."
        again = shlex.join(["hlow", "backend", "test", target, "--only", case.name, "--types", type])
        yield f"\n{case.text(type)}\n\nTo run it alone: {again}"
        return
    needs = ({entry.partition(" ")[0] for entry in x.detail.split(", ")} for x in on_cpu if x.type in working)
    if counts := Counter(op for ops in needs for op in sorted(ops) if op):
        listed = ", ".join(f"{op} ({count})" for op, count in counts.most_common(8))
        yield f"Next, implement these ops, which keep that many cases on the CPU: {listed}."
    if lacking:
        yield f"These types are left to the CPU: {lacking}."
