"""Kernels that call MPI. Communicators, peers and handles are externals, looked up when a rank loads them."""

from __future__ import annotations

import json

from hlow.codegen.kernels import External, Status, Task
from hlow.hlo.ir import Node
from hlow.kernel.ir import I8, I32, I64, Value

_STATUS_WORDS = 16  # room for any library's MPI_Status


def emit(b: Task, node: Node) -> None:
    config = json.loads(node.attrs["backend_config"])
    kind, groups, nbytes = config["kind"], config["groups"], node.array.nbytes

    def ask(*question: object) -> Value:
        return b.resource(External("mpi", json.dumps(question)))

    def number(*question: object) -> Value:
        return b.cast("trunc", b.cast("ptrtoint", ask(*question), I64), I32)

    def call(name: str, *args: Value | int) -> None:
        status = b.call_pointer(
            ask("function", name), I32, *(b.constant(x, I32) if isinstance(x, int) else x for x in args)
        )
        with b.if_(status.ne(0), unlikely=True):
            b.store(b.constant(1, I32), b.resource(Status()))

    def clear_unless(receives: Value) -> None:
        with b.if_(receives.eq(0)), b.loop(0, nbytes) as n:
            b.store(b.constant(0, I8), b.result(), n)

    if kind == "rank":
        b.store(number("rank"), b.result())
    elif kind == "sum":
        types = ask("type", node.dtype.name), ask("handle", "SUM")
        call("MPI_Allreduce", b.operand(0), b.result(), node.array.size, *types, ask("group", groups))
    elif kind == "broadcast":
        b.copy(b.result(), b.operand(0), nbytes)
        call("MPI_Bcast", b.result(), nbytes, ask("handle", "BYTE"), 0, ask("group", groups))
        clear_unless(number("is-among", sum(groups, [])))
    elif kind == "permute":
        message = nbytes, ask("handle", "BYTE")
        sent = b.operand(0), *message, number("peer", groups), 0
        received = b.result(), *message, number("peer", [pair[::-1] for pair in groups]), 0
        call("MPI_Sendrecv", *sent, *received, ask("everyone"), b.local(I64, _STATUS_WORDS))
        clear_unless(number("is-among", [target for _, target in groups]))
    else:
        block = nbytes // len(groups[0]), ask("handle", "BYTE")
        function = {"all-gather": "MPI_Allgather", "all-to-all": "MPI_Alltoall"}[kind]
        call(function, b.operand(0), *block, b.result(), *block, ask("group", groups))
    b.launch()
