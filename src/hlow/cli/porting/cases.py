"""The conformance kit's programs, easiest first. `T` stands for the element type.

A parameter's name chooses its values: `i` and `j` are indices, some out of range; `c` is true or false.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from hlow.hlo import dtypes, ops
from hlow.hlo.ir import Op

TYPES = ("pred", "s8", "u8", "s32", "u32", "s64", "f16", "bf16", "f32", "f64", "c64")

_FLOATS = ("float",)
_REALS = ("signed", "unsigned", "float")
_NUMBERS = (*_REALS, "complex")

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
    name: str
    stage: str
    body: str
    kinds: tuple[str, ...] = ()  # of the types that it applies to; empty means all
    exact: bool = True  # on real numbers
    only: tuple[str, ...] = ()  # the types, if fewer

    def applies(self, type: str) -> bool:
        dtype = dtypes.BY_NAME[type]
        return type in self.only if self.only else not self.kinds or dtype.kind in self.kinds

    def text(self, type: str) -> str:
        helpers = [
            f"{name} {{\n{text}\n}}"
            for name, text in _HELPERS.items()
            if re.search(rf"[={{ ]{name}\b(?! =)", self.body)
        ]
        lines = "\n".join([*helpers, f"ENTRY main {{\n{self.body}\n}}"]).replace("; ", "\n").splitlines()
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
_ZERO = "zero = T[] constant(0)"


def _given(**shapes: str) -> str:
    return "; ".join(f"{name} = {shape} parameter({n})" for n, (name, shape) in enumerate(shapes.items()))


def _case(stage: str, name: str, body: str, kinds: tuple[str, ...] = (), /, **shapes: str) -> KitCase:
    is_exact = stage in ("buffers", "elementwise", "movement", "control") or name in ("sort", "topk")
    return KitCase(name, stage, f"{_given(**shapes)}; {body}", kinds, is_exact)


def _elementwise(op: Op) -> KitCase:
    names, result = "xyz"[: op.arity], "R" if op in (ops.ABS, ops.REAL, ops.IMAG) else "T"
    body = f"ROOT r = {'pred' if op is ops.IS_FINITE else result}[37] {op.name}({', '.join(names)})"
    kinds = op.kinds or (("pred", *_REALS) if op in (ops.MAXIMUM, ops.MINIMUM, ops.CLAMP) else ())
    case = _case("elementwise", op.name, body, kinds, **dict.fromkeys(names, "T[37]"))
    return case._replace(exact=ops.APPROXIMATE not in op.traits)


def _model(name: str, body: str, **shapes: str) -> KitCase:
    return _case("models", name, body, **shapes)._replace(only=("f32",))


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
    _case("buffers", "copy", "ROOT r = T[37] copy(x)", x="T[37]"),
    _case(
        "buffers",
        "constant",
        "k = T[3] constant({1, 0, 1}); ROOT r = (T[3], T[]) tuple(k, x)",
        _REALS,
        x="T[]",
    ),
    _case("buffers", "tuple", "ROOT r = (T[5], T[0,3], T[5]) tuple(x, y, x)", x="T[5]", y="T[0,3]"),
    *(_elementwise(ops.BY_NAME[name]) for name in _PLAIN_OPS.split()),
    _case(
        "elementwise",
        "compare",
        "ROOT r = pred[37] compare(x, y), direction=LE",
        _REALS,
        x="T[37]",
        y="T[37]",
    ),
    _case("elementwise", "select", "ROOT r = T[37] select(c, x, y)", c="pred[37]", x="T[37]", y="T[37]"),
    _case(
        "elementwise",
        "convert",
        "a = f32[37] convert(x); b = s32[37] convert(x); d = T[37] convert(y)\n"
        "ROOT r = (f32[37], s32[37], T[37]) tuple(a, b, d)",
        ("pred", *_REALS),
        x="T[37]",
        y="f32[37]",
    ),
    _case(
        "movement",
        "iota",
        "n = T[3,11] iota(), iota_dimension=1; ROOT r = T[3,11] add(n, x)",
        _REALS,
        x="T[3,11]",
    ),
    _case("movement", "broadcast", "ROOT r = T[3,7,5] broadcast(x), dimensions={0,2}", x="T[3,5]"),
    _case("movement", "transpose", "ROOT r = T[35,3,37] transpose(x), dimensions={2,0,1}", x="T[3,37,35]"),
    _case(
        "movement",
        "reshape",
        "t = T[10,6] transpose(x), dimensions={1,0}; ROOT r = T[4,15] reshape(t)",
        x="T[6,10]",
    ),
    _case("movement", "reverse", "ROOT r = T[5,9] reverse(x), dimensions={0,1}", x="T[5,9]"),
    _case("movement", "slice", "ROOT r = T[3,6] slice(x), slice={[1:4], [2:19:3]}", x="T[5,20]"),
    _case("movement", "pad", "ROOT r = T[7,12] pad(x, y), padding=1_2x-1_4_1", x="T[4,5]", y="T[]"),
    _case(
        "movement",
        "concatenate",
        "ROOT r = T[3,16] concatenate(x, y), dimensions={1}",
        x="T[3,5]",
        y="T[3,11]",
    ),
    _case(
        "movement",
        "dynamic-slice",
        "ROOT r = T[2,5] dynamic-slice(x, i, j), dynamic_slice_sizes={2,5}",
        x="T[6,19]",
        i="s32[]",
        j="s32[]",
    ),
    _case(
        "movement",
        "dynamic-update-slice",
        "ROOT r = T[6,19] dynamic-update-slice(x, y, i, j)",
        x="T[6,19]",
        y="T[2,5]",
        i="s32[]",
        j="s32[]",
    ),
    _case(
        "movement",
        "gather",
        "ROOT r = T[13,5] gather(x, i), offset_dims={1}, collapsed_slice_dims={0}, start_index_map={0}, "
        "index_vector_dim=1, slice_sizes={1,5}",
        x="T[9,5]",
        i="s32[13]",
    ),
    _case(
        "reductions",
        "reduce, rows",
        f"{_ZERO}; ROOT r = T[5] reduce(x, zero), dimensions={{1}}, to_apply=sum",
        _REALS,
        x="T[5,300]",
    ),
    _case(
        "reductions",
        "reduce, columns",
        "ROOT r = T[37] reduce(x, y), dimensions={0}, to_apply=greatest",
        ("pred", *_REALS),
        x="T[70,37]",
        y="T[]",
    ),
    _case(
        "reductions",
        "reduce-window",
        "ROOT r = T[4,5] reduce-window(x, y), window={size=3x2 stride=2x2 pad=1_0x0_1}, to_apply=greatest",
        _REALS,
        x="T[8,9]",
        y="T[]",
    ),
    _case(
        "reductions",
        "cumulative sum",
        f"{_ZERO}; ROOT r = T[3,70] reduce-window(x, zero), window={{size=1x70 pad=0_0x69_0}}, to_apply=sum",
        _REALS,
        x="T[3,70]",
    ),
    _case(
        "reductions",
        "scatter",
        "ROOT r = T[9,5] scatter(x, i, y), update_window_dims={1}, inserted_window_dims={0}, "
        "scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply=sum",
        _NUMBERS,
        x="T[9,5]",
        i="s32[13]",
        y="T[13,5]",
    ),
    _case(
        "contractions", "dot", f"ROOT r = T[19,21] dot(x, y), {_MATMUL}", _NUMBERS, x="T[19,35]", y="T[35,21]"
    ),
    _case(
        "contractions",
        "dot, batched",
        f"ROOT r = T[3,6] dot(x, y), {_BATCHED}, rhs_contracting_dims={{1}}",
        _REALS,
        x="T[3,6,17]",
        y="T[3,17]",
    ),
    _case(
        "contractions",
        "convolution",
        "ROOT r = T[2,4,7,5] convolution(x, y), window={size=3x3 stride=2x1 pad=1_1x1_1}, "
        "dim_labels=b01f_01io->b01f",
        _REALS,
        x="T[2,7,7,3]",
        y="T[3,3,3,5]",
    ),
    _case(
        "control",
        "while",
        "s = (s32[], T[9]) tuple(i, x); ROOT r = (s32[], T[9]) while(s), condition=goes_on, body=trip",
        _REALS,
        i="s32[]",
        x="T[9]",
    ),
    _case(
        "control",
        "conditional",
        "a = T[9] conditional(c, x, x), true_computation=doubled, false_computation=flipped\n"
        "ROOT r = T[9] conditional(i, a, a), branch_computations={flipped, doubled}",
        c="pred[]",
        i="s32[]",
        x="T[9]",
    ),
    _case(
        "algorithms", "sort", "ROOT r = T[3,50] sort(x), dimensions={1}, to_apply=before", _REALS, x="T[3,50]"
    ),
    _case(
        "algorithms", "topk", "ROOT r = (T[3,4], s32[3,4]) topk(x), k=4, largest=true", _FLOATS, x="T[3,50]"
    ),
    _case(
        "algorithms",
        "fft",
        "ROOT r = T[3,32] fft(x), fft_type=FFT, fft_length={32}",
        ("complex",),
        x="T[3,32]",
    ),
    _case(
        "algorithms",
        "rng-bit-generator",
        "ROOT r = (u64[2], T[37]) rng-bit-generator(x), algorithm=rng_three_fry",
        x="u64[2]",
    )._replace(only=("u32",)),
    _model(
        "long vector",
        f"{_ZERO}; p = T[300001] multiply(x, x)\n"
        "s = T[] reduce(p, zero), dimensions={0}, to_apply=sum\n"
        "ROOT r = (T[300001], T[]) tuple(p, s)",
        x="T[300001]",
    ),
    _model("softmax", _softmax("x", "33,200", "33", 1), x="T[33,200]"),
    _model(
        "perceptron",
        f"""p = T[24,64] dot(x, w), {_MATMUL}; bias = T[24,64] broadcast(b), dimensions={{1}}
           q = T[24,64] add(p, bias); h = T[24,64] tanh(q); ROOT r = T[24,10] dot(h, v), {_MATMUL}""",
        x="T[24,100]",
        w="T[100,64]",
        b="T[64]",
        v="T[64,10]",
    ),
    _model(
        "attention",
        f"""s = T[2,40,40] dot(q, k), {_BATCHED}, rhs_contracting_dims={{2}}
           {_softmax("s", "2,40,40", "2,40", 2)}
           ROOT r = T[2,40,16] dot(soft, v), {_BATCHED}, rhs_contracting_dims={{1}}""",
        q="T[2,40,16]",
        k="T[2,40,16]",
        v="T[2,40,16]",
    ),
    _model(
        "convolutional net",
        f"""a = T[2,10,10,8] convolution(x, w), window={{size=3x3}}, dim_labels=b01f_01io->b01f; {_ZERO}
           p = T[2,5,5,8] reduce-window(a, zero), window={{size=1x2x2x1 stride=1x2x2x1}}, to_apply=greatest
           flat = T[2,200] reshape(p); ROOT r = T[2,10] dot(flat, v), {_MATMUL}""",
        x="T[2,12,12,3]",
        w="T[3,3,3,8]",
        v="T[200,10]",
    ),
    _model(
        "recurrent net",
        f"s = {_CELL} tuple(i, x, w); ROOT r = {_CELL} while(s), condition=more_cells, body=cell",
        i="s32[]",
        x="T[4,16]",
        w="T[16,16]",
    ),
]
