"""Gets a program's object files: from this process's memory, from the disk cache, or from LLVM."""

from __future__ import annotations

import functools
import hashlib
from collections import OrderedDict
from contextlib import suppress

from hlow.backends.artifact import Artifact, as_blob
from hlow.backends.interface import Options
from hlow.toolchain.llvm_driver import LlvmRequest
from hlow.toolchain.workers import Batch

_MOST_RECENT = 1024  # object files, of about 10 KiB each

_RECENT: OrderedDict[str, bytes] = OrderedDict()


class Objects:
    def __init__(self, batch: Batch, options: Options) -> None:
        self._batch, self._options = batch, options
        self._wanted: set[str] = set()
        self._made: dict[str, bytes] = {}

    def want(self, request: LlvmRequest) -> str:
        """Gives its key. A request decides its result, so no cache can change a program."""
        key = hashlib.sha256((repr(request._replace(text="")) + request.text).encode()).hexdigest()
        if key in self._wanted:
            return key
        self._wanted.add(key)
        if (code := _RECENT.pop(key, None)) is not None:
            self._note(key, code)
        elif stored := self._options.store.find(key):
            self._note(key, stored.blobs[0].tobytes())
        else:
            self._batch.add(request, functools.partial(self._keep, key))
        return key

    def attend(self) -> None:
        self._batch.attend()

    def all(self) -> dict[str, bytes]:
        """By key, once all are ready."""
        self._batch.drain()
        return self._made

    def _keep(self, key: str, code: bytes) -> None:
        self._options.store.keep(key, Artifact({}, [as_blob(code)]))
        self._note(key, code)

    def _note(self, key: str, code: bytes) -> None:
        self._made[key] = _RECENT[key] = code
        if len(_RECENT) > _MOST_RECENT:
            with suppress(KeyError):
                _RECENT.popitem(last=False)
        self._options.progress(f"machine code, part {len(self._made)} of {len(self._wanted)}")
