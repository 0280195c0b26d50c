"""The program of a worker process, which runs one `LlvmRequest` after another: see `workers.py`.

Each request is a line of JSON on standard input. Each reply is a line, with a word and a length, and then
that many bytes. The first reply is empty, and says that the worker is ready. It imports nothing of hlow, so
that it starts quickly.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import queue
import sys
import threading

_IDLE_SECONDS = 300  # after which it gives its memory back


def _listen(requests: queue.SimpleQueue[bytes]) -> None:
    """Input ends when the parent does, in whatever way. The worker must then end too, even inside LLVM."""
    for line in sys.stdin.buffer:
        requests.put(line)
    os._exit(0)


def _serve() -> None:
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=[requests], daemon=True).start()
    with contextlib.suppress(AttributeError, OSError):  # On Linux: never wake up in the parent's place.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing else can be taken for a reply
    sys.path.append(os.path.dirname(__file__))
    driver = importlib.import_module("llvm_driver")

    def reply(word: str, data: bytes) -> None:
        replies.write(f"{word} {len(data)}\n".encode() + data)
        replies.flush()

    reply("ready", b"")
    while True:
        try:
            processor, *rest = json.loads(requests.get(timeout=_IDLE_SECONDS))
        except queue.Empty:
            os._exit(0)
        try:
            reply("made", driver.run(driver.LlvmRequest(driver.Processor(*processor), *rest)))
        except (RuntimeError, OSError) as error:
            reply("failed", str(error).encode(errors="replace"))


if __name__ == "__main__":
    _serve()
