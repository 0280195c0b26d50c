"""Runs single elementwise ops through kernel IR, at a chosen lane count and on a chosen machine."""

import numpy as np

from hlow.hlo import dtypes
from hlow.kernel import elementwise, formats
from hlow.kernel.ir import I64
from hlow.target import cpu
from support.kernel_runner import compile_kernel


def machines():
    """The host, and the older chips that it can stand in for."""
    host = cpu.host()
    older = [chip for chip in ("haswell", "x86-64") if cpu.X86_CHIPS[chip] <= host.features]
    return {"host": host} | {chip: cpu.named(chip) for chip in older}


def run(op, *operands, result=None, lanes=8, machine=None, **attrs):
    """Operands are flat arrays of one length, or NumPy scalars, which become constants."""
    types = [dtypes.from_numpy(x.dtype) for x in operands]
    result = result or types[-1]
    count = max(x.size for x in operands)
    padded = -(-count // lanes) * lanes

    def build(b, size, out, *pointers):
        with b.loop(0, b.load(I64, size), lanes) as i:
            args = [
                formats.decode(b, b.load(formats.storage_type(dtype).times(lanes), pointer, i), dtype)
                if x.ndim
                else formats.constant(b, x, dtype)
                for x, dtype, pointer in zip(operands, types, pointers)
            ]
            value = elementwise.apply(b, op, op.defaults | attrs, types[-1], result, args)
            b.store(formats.encode(b, value, result), out, i)

    out = np.empty(padded, result.numpy)
    arrays = [np.resize(x, padded if x.ndim else 1) for x in operands]
    compile_kernel(build, 2 + len(operands), machine)(np.array([padded], np.int64), out, *arrays)
    return out[:count]
