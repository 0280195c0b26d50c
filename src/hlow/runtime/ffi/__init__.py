"""Calls handlers that were written for XLA's foreign function interface, from native code.

A compiled program does not know what kind of function a custom call's target is. All that is particular to a
handler is set up when the program is loaded, so one cached program serves whatever is registered.

| File | Job |
|---|---|
| `abi.py` | The records and numbers of XLA's `c_api.h` |
| `records.py` | hlow's own records, which are opaque to a handler |
| `services.py`, `tasks.py` | The functions that a handler may call |
| `invocation.py`, `staging.py` | The function that kernels call, and the copies that it may need |
| `frames.py`, `handlers.py` | A call site's frame and state, made in Python |
| `callers.py` | Which device a thread is running a program for |
"""
