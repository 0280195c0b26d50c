"""The conformance kit's programs, easiest first. `T` stands for the element type.

An operand that is written with its shape is a parameter. Its name chooses its values: `i` and `j` are
indices, some out of range; `c` is true or false.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from hlow.hlo import dtypes, ops

TYPES = ("pred", "s8", "u8", "s32", "u32", "s64", "f16", "bf16", "f32", "f64", "c64")

_FLOATS = ("float",)
_REALS = ("signed", "unsigned", "float")
_NUMBERS = (*_REALS, "complex")
_ORDERED = ("pred", *_REALS)
_PARAMETER = re.compile(r"(\w+\[[\d,]*\]) (\w+)(?=[,)])")

# Stage -> where to look when it fails.
STAGES = {
    "buffers": "Start with moving data: `load`, `Runner.run`, and a device's allocate, write, read and copy.",
    "elementwise": "Check how scalar ops are rendered: signedness, widths, NaN, and no fast math.",
    "movement": "Check index arithmetic: 64-bit offsets, division and remainder, and masked accesses.",
    "reductions": "Check loops, variables, and on a GPU barriers, shared memory, shuffles and atomics.",
    "contractions": "Check scratch or shared memory, and fused multiply-add.",
    "control": "Check copies within the device, and reading a predicate back in order.",
    "algorithms": "These may be left to the CPU: refuse them in `supports`.",
    "models": "Each op works alone, so check large launches, buffers that share memory, and the workspace.",
}


class KitCase(NamedTuple):
    stage: str
    name: str
    body: str
    types: tuple[str, ...] = ()  # that it applies to, by kind or by name; empty means all

    @property
    def exact(self) -> bool:
        """On real numbers."""
        if self.stage == "elementwise":
            return ops.APPROXIMATE not in ops.BY_NAME[self.name].traits
        return self.stage in ("buffers", "movement", "control") or self.name in ("sort", "topk")

    def applies(self, type: str) -> bool:
        return not self.types or type in self.types or dtypes.BY_NAME[type].kind in self.types

    def text(self, type: str) -> str:
        helpers = [
            f"{name} {{\n{text}\n}}"
            for name, text in _HELPERS.items()
            if re.search(rf"[={{ ]{name}\b(?! =)", self.body)
        ]
        given = enumerate(dict.fromkeys(_PARAMETER.findall(self.body)))
        parameters = [f"{name} = {shape} parameter({n})" for n, (shape, name) in given]
        entry = ["ENTRY main {", *parameters, _PARAMETER.sub(r"\2", self.body), "}"]
        lines = "\n".join(helpers + entry).replace("; ", "\n").splitlines()
        text = "\n".join("  " * (" = " in line) + line.strip() for line in lines)
        text = re.sub(r"\bR\[", dtypes.BY_NAME[type].real.name + "[", text)
        return re.sub(r"\bT\[", f"{type}[", text)


_PAIR = "a = T[] parameter(0); b = T[] parameter(1); ROOT r = "
_STATE = "s = (s32[], T[9]) parameter(0); n = s32[] get-tuple-element(s), index=0"
_CELL = "(s32[], T[4,16], T[16,16])"
_HELPERS = {
    "sum": _PAIR + "T[] add(a, b)",
    "greatest": _PAIR + "T[] maximum(a, b)",
    "before": _PAIR + "pred[] compare(a, b), direction=LT",
    "doubled": "a = T[9] parameter(0); ROOT r = T[9] add(a, a)",
    "flipped": "a = T[9] parameter(0); ROOT r = T[9] reverse(a), dimensions={0}",
    "goes_on": f"{_STATE}; end = s32[] constant(20); ROOT r = pred[] compare(n, end), direction=LT",
    "trip": f"""{_STATE}; v = T[9] get-tuple-element(s), index=1; one = s32[] constant(1)
        next = s32[] add(n, one); w = T[9] reverse(v), dimensions={{0}}; u = T[9] maximum(v, w)
        ROOT r = (s32[], T[9]) tuple(next, u)""",
    "more_cells": f"""s = {_CELL} parameter(0); n = s32[] get-tuple-element(s), index=0
        end = s32[] constant(12); ROOT r = pred[] compare(n, end), direction=LT""",
    "cell": f"""s = {_CELL} parameter(0); n = s32[] get-tuple-element(s), index=0
        h = T[4,16] get-tuple-element(s), index=1; w = T[16,16] get-tuple-element(s), index=2
        p = T[4,16] dot(h, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
        new = T[4,16] logistic(p); one = s32[] constant(1); next = s32[] add(n, one)
        ROOT r = {_CELL} tuple(next, new, w)""",
}

_MATMUL = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"
_BATCHED = "lhs_batch_dims={0}, rhs_batch_dims={0}, lhs_contracting_dims={2}"
_FILTER = "window={size=3x3}, dim_labels=b01f_01io->b01f"
_ZERO = "zero = T[] constant(0)"


def _elementwise(name: str) -> KitCase:
    op = ops.BY_NAME[name]
    result = {ops.ABS: "R", ops.REAL: "R", ops.IS_FINITE: "pred"}.get(op, "T")
    operands = ", ".join(f"T[37] {x}" for x in "xyz"[: op.arity])
    kinds = op.kinds or (_ORDERED if op in (ops.MAXIMUM, ops.MINIMUM, ops.CLAMP) else ())
    return KitCase("elementwise", name, f"ROOT r = {result}[37] {name}({operands})", kinds)


def _model(name: str, body: str) -> KitCase:
    return KitCase("models", name, body, ("f32",))


def _softmax(x: str, dims: str, rows: str, axis: int) -> str:
    kept = ",".join(map(str, range(axis)))
    return f"""{_ZERO}; low = T[] constant(-inf)
        top = T[{rows}] reduce({x}, low), dimensions={{{axis}}}, to_apply=greatest
        tops = T[{dims}] broadcast(top), dimensions={{{kept}}}; d = T[{dims}] subtract({x}, tops)
        e = T[{dims}] exponential(d); total = T[{rows}] reduce(e, zero), dimensions={{{axis}}}, to_apply=sum
        totals = T[{dims}] broadcast(total), dimensions={{{kept}}}; soft = T[{dims}] divide(e, totals)"""


_PLAIN_OPS = """add subtract multiply divide remainder negate abs sign maximum minimum clamp and or xor not
    shift-left shift-right-logical shift-right-arithmetic popcnt count-leading-zeros sqrt floor ceil
    round-nearest-even is-finite real exponential log logistic tanh sine cosine rsqrt power atan2 erf"""

CASES = [
    KitCase("buffers", "copy", "ROOT r = T[37] copy(T[37] x)"),
    KitCase(
        "buffers", "constant", "k = T[3] constant({1, 0, 1}); ROOT r = (T[3], T[]) tuple(k, T[] x)", _REALS
    ),
    KitCase("buffers", "tuple", "ROOT r = (T[5], T[0,3], T[5]) tuple(T[5] x, T[0,3] y, x)"),
    *map(_elementwise, _PLAIN_OPS.split()),
    KitCase("elementwise", "compare", "ROOT r = pred[37] compare(T[37] x, T[37] y), direction=LE", _REALS),
    KitCase("elementwise", "select", "ROOT r = T[37] select(pred[37] c, T[37] x, T[37] y)"),
    KitCase(
        "elementwise",
        "convert",
        "a = f32[37] convert(T[37] x); b = s32[37] convert(x); d = T[37] convert(f32[37] y)\n"
        "ROOT r = (f32[37], s32[37], T[37]) tuple(a, b, d)",
        _ORDERED,
    ),
    KitCase(
        "movement", "iota", "n = T[3,11] iota(), iota_dimension=1; ROOT r = T[3,11] add(n, T[3,11] x)", _REALS
    ),
    KitCase("movement", "broadcast", "ROOT r = T[3,7,5] broadcast(T[3,5] x), dimensions={0,2}"),
    KitCase("movement", "transpose", "ROOT r = T[35,3,37] transpose(T[3,37,35] x), dimensions={2,0,1}"),
    KitCase(
        "movement",
        "reshape",
        "t = T[10,6] transpose(T[6,10] x), dimensions={1,0}; ROOT r = T[4,15] reshape(t)",
    ),
    KitCase("movement", "reverse", "ROOT r = T[5,9] reverse(T[5,9] x), dimensions={0,1}"),
    KitCase("movement", "slice", "ROOT r = T[3,6] slice(T[5,20] x), slice={[1:4], [2:19:3]}"),
    KitCase("movement", "pad", "ROOT r = T[7,12] pad(T[4,5] x, T[] y), padding=1_2x-1_4_1"),
    KitCase("movement", "concatenate", "ROOT r = T[3,16] concatenate(T[3,5] x, T[3,11] y), dimensions={1}"),
    KitCase(
        "movement",
        "dynamic-slice",
        "ROOT r = T[2,5] dynamic-slice(T[6,19] x, s32[] i, s32[] j), dynamic_slice_sizes={2,5}",
    ),
    KitCase(
        "movement",
        "dynamic-update-slice",
        "ROOT r = T[6,19] dynamic-update-slice(T[6,19] x, T[2,5] y, s32[] i, s32[] j)",
    ),
    KitCase(
        "movement",
        "gather",
        "ROOT r = T[13,5] gather(T[9,5] x, s32[13] i), offset_dims={1}, collapsed_slice_dims={0}, "
        "start_index_map={0}, index_vector_dim=1, slice_sizes={1,5}",
    ),
    KitCase(
        "reductions",
        "reduce, rows",
        f"{_ZERO}; ROOT r = T[5] reduce(T[5,300] x, zero), dimensions={{1}}, to_apply=sum",
        _REALS,
    ),
    KitCase(
        "reductions",
        "reduce, columns",
        "ROOT r = T[37] reduce(T[70,37] x, T[] y), dimensions={0}, to_apply=greatest",
        _ORDERED,
    ),
    KitCase(
        "reductions",
        "reduce-window",
        "ROOT r = T[4,5] reduce-window(T[8,9] x, T[] y), window={size=3x2 stride=2x2 pad=1_0x0_1}, "
        "to_apply=greatest",
        _REALS,
    ),
    KitCase(
        "reductions",
        "cumulative sum",
        f"{_ZERO}; ROOT r = T[3,70] reduce-window(T[3,70] x, zero), window={{size=1x70 pad=0_0x69_0}}, "
        "to_apply=sum",
        _REALS,
    ),
    KitCase(
        "reductions",
        "scatter",
        "ROOT r = T[9,5] scatter(T[9,5] x, s32[13] i, T[13,5] y), update_window_dims={1}, "
        "inserted_window_dims={0}, scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply=sum",
        _NUMBERS,
    ),
    KitCase("contractions", "dot", f"ROOT r = T[19,21] dot(T[19,35] x, T[35,21] y), {_MATMUL}", _NUMBERS),
    KitCase(
        "contractions",
        "dot, batched",
        f"ROOT r = T[3,6] dot(T[3,6,17] x, T[3,17] y), {_BATCHED}, rhs_contracting_dims={{1}}",
        _REALS,
    ),
    KitCase(
        "contractions",
        "convolution",
        "ROOT r = T[2,4,7,5] convolution(T[2,7,7,3] x, T[3,3,3,5] y), "
        "window={size=3x3 stride=2x1 pad=1_1x1_1}, dim_labels=b01f_01io->b01f",
        _REALS,
    ),
    KitCase(
        "control",
        "while",
        "s = (s32[], T[9]) tuple(s32[] i, T[9] x)\n"
        "ROOT r = (s32[], T[9]) while(s), condition=goes_on, body=trip",
        _REALS,
    ),
    KitCase(
        "control",
        "conditional",
        "a = T[9] conditional(pred[] c, T[9] x, x), true_computation=doubled, false_computation=flipped\n"
        "ROOT r = T[9] conditional(s32[] i, a, a), branch_computations={flipped, doubled}",
    ),
    KitCase(
        "algorithms", "sort", "ROOT r = T[3,50] sort(T[3,50] x), dimensions={1}, to_apply=before", _REALS
    ),
    KitCase("algorithms", "topk", "ROOT r = (T[3,4], s32[3,4]) topk(T[3,50] x), k=4, largest=true", _FLOATS),
    KitCase(
        "algorithms", "fft", "ROOT r = T[3,32] fft(T[3,32] x), fft_type=FFT, fft_length={32}", ("complex",)
    ),
    KitCase(
        "algorithms",
        "rng-bit-generator",
        "ROOT r = (u64[2], T[37]) rng-bit-generator(u64[2] x), algorithm=rng_three_fry",
        ("u32",),
    ),
    _model(
        "long vector",
        f"{_ZERO}; p = T[300001] multiply(T[300001] x, x)\n"
        "s = T[] reduce(p, zero), dimensions={0}, to_apply=sum\n"
        "ROOT r = (T[300001], T[]) tuple(p, s)",
    ),
    _model("softmax", _softmax("T[33,200] x", "33,200", "33", 1)),
    _model(
        "perceptron",
        f"""p = T[24,64] dot(T[24,100] x, T[100,64] w), {_MATMUL}
           bias = T[24,64] broadcast(T[64] b), dimensions={{1}}; q = T[24,64] add(p, bias)
           h = T[24,64] tanh(q); ROOT r = T[24,10] dot(h, T[64,10] v), {_MATMUL}""",
    ),
    _model(
        "attention",
        f"""s = T[2,40,40] dot(T[2,40,16] q, T[2,40,16] k), {_BATCHED}, rhs_contracting_dims={{2}}
           {_softmax("s", "2,40,40", "2,40", 2)}
           ROOT r = T[2,40,16] dot(soft, T[2,40,16] v), {_BATCHED}, rhs_contracting_dims={{1}}""",
    ),
    _model(
        "convolutional net",
        f"""a = T[2,10,10,8] convolution(T[2,12,12,3] x, T[3,3,3,8] w), {_FILTER}; {_ZERO}
           p = T[2,5,5,8] reduce-window(a, zero), window={{size=1x2x2x1 stride=1x2x2x1}}, to_apply=greatest
           flat = T[2,200] reshape(p); ROOT r = T[2,10] dot(flat, T[200,10] v), {_MATMUL}""",
    ),
    _model(
        "recurrent net",
        f"""s = {_CELL} tuple(s32[] i, T[4,16] x, T[16,16] w)
           ROOT r = {_CELL} while(s), condition=more_cells, body=cell""",
    ),
]
