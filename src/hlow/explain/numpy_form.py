"""The NumPy that computes what an instruction does, where a line or two can say it."""

from __future__ import annotations

import keyword
import re
import string
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from hlow.explain.op_reference import ENTRIES
from hlow.hlo.attributes import IndexingDims
from hlow.hlo.shapes import ArrayShape, Shape, leaves

_UFUNCS = {"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"}
_UFUNCS |= {name: name for name in ("add", "multiply", "maximum", "minimum")}
_RELATIONS = {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}


class PastedOp(NamedTuple):
    """An instruction, which may have been pasted without its module."""

    name: str
    opcode: str
    shape: Shape
    operands: Sequence[str]
    operand_shapes: Sequence[Shape | None]
    attrs: Mapping[str, Any]  # with names in place of computations
    combiner: str = ""  # the one op that `to_apply` applies to its parameters; a comparison's direction

    @property
    def array(self) -> ArrayShape:
        return leaves(self.shape)[0]

    def given(self, position: int) -> ArrayShape | None:
        shape = self.operand_shapes[position]
        return shape if isinstance(shape, ArrayShape) else None

    @property
    def ufunc(self) -> str:
        if self.combiner in _UFUNCS:
            return f"np.{_UFUNCS[self.combiner]}"
        return f"np.frompyfunc({_identifier(self.attrs['to_apply'])}, 2, 1)"


def _identifier(name: str) -> str:
    text = re.sub(r"\W", "_", name)
    return text + "_" * (keyword.iskeyword(text) or text == "np")


def _type(shape: ArrayShape) -> str:
    scalar = shape.dtype.numpy.type
    return f"{'np' if scalar.__module__ == 'numpy' else 'ml_dtypes'}.{scalar.__name__}"


def _index(parts: Iterable[str]) -> str:
    return f"[{', '.join(parts) or '()'}]"


def _constant(c: PastedOp) -> str | None:
    value = c.attrs["value"]
    if not isinstance(c.shape, ArrayShape) or value is None or value.size > 16:
        return None
    numbers = str(value.tolist()).replace("inf", "np.inf").replace("nan", "np.nan")
    return f"np.array({numbers}, {_type(c.array)})"


def _divide(c: PastedOp, x: str, y: str) -> str:
    return f"({x} - np.fmod({x}, {y})) // {y}" if c.array.dtype.is_integer else f"{x} / {y}"


def _broadcast(c: PastedOp, x: str) -> str:
    kept = list(c.attrs["dimensions"])
    if kept != sorted(kept):
        x += f".transpose({tuple(map(kept.index, sorted(kept)))})"
    if kept and min(kept) != c.array.rank - len(kept):
        x += _index(":" if d in kept else "None" for d in range(c.array.rank))
    return f"np.broadcast_to({x}, {c.array.dims})"


def _slice(c: PastedOp, x: str) -> str:
    ranges = zip(c.attrs["starts"], c.attrs["limits"], c.attrs["strides"])
    return x + _index(f"{a}:{b}" + f":{step}" * (step != 1) for a, b, step in ranges)


def _pad(c: PastedOp, x: str, fill: str) -> str | None:
    padding = c.attrs["padding"]
    if any(min(edge.low, edge.high) < 0 for edge in padding):
        return None
    if not any(edge.interior for edge in padding):
        return f"np.pad({x}, {[edge[:2] for edge in padding]}, constant_values={fill})"
    place = _index(f"{e.low}:{size - e.high}:{e.interior + 1}" for e, size in zip(padding, c.array.dims))
    return f"{c.name} = np.full({c.array.dims}, {fill})\n{c.name}{place} = {x}"


def _dynamic_slice(c: PastedOp, x: str, *starts: str) -> str:
    return x + _index(f"{start}:{start} + {size}" for start, size in zip(starts, c.attrs["sizes"]))


def _dynamic_update_slice(c: PastedOp, x: str, update: str, *starts: str) -> str:
    place = _index(f"{start}:{start} + {update}.shape[{d}]" for d, start in enumerate(starts))
    return f"{c.name} = {x}.copy()\n{c.name}{place} = {update}"


def _whole_rows(dims: IndexingDims, rank: int, indices: str) -> str | None:
    """The index for the common case, in which each start picks one place along the first dimension."""
    batch = rank - len(dims.window)
    if dims != IndexingDims(tuple(range(batch, rank)), (0,), (0,), batch):
        return None
    return f"{indices}.reshape({indices}.shape[:{batch}])"


def _gather(c: PastedOp, x: str, indices: str) -> str | None:
    rows = _whole_rows(c.attrs["dims"], c.array.rank, indices)
    return rows and x + _index([rows, *(f":{size}" for size in c.attrs["sizes"][1:])])


def _scatter(c: PastedOp, x: str, *rest: str) -> str | None:
    dims, updates = c.attrs["dims"], c.given(-1)
    rows = _whole_rows(dims, dims.index_vector_dim + len(dims.window), rest[0])
    is_partial = updates and updates.dims[dims.index_vector_dim :] != c.array.dims[1:]
    if len(rest) != 2 or not rows or is_partial:
        return None
    return f"{c.name} = {x}.copy()\n{c.ufunc}.at({c.name}, {rows}, {rest[1]})"


def _bitcast(c: PastedOp, x: str) -> str | None:
    if not (source := c.given(0)) or source.dtype is not c.array.dtype:
        return None
    before, after = source.minor_to_major[::-1], c.array.minor_to_major[::-1]
    x += f".transpose({before})" * (list(before) != sorted(before))
    back = f".transpose({tuple(map(after.index, sorted(after)))})" * (list(after) != sorted(after))
    return f"{x}.reshape({tuple(c.array.dims[d] for d in after)}){back}"


def _reduce(c: PastedOp, x: str, *rest: str) -> str | None:
    return (
        f"{c.ufunc}.reduce({x}, axis={c.attrs['dimensions']}, initial={rest[0]})" if len(rest) == 1 else None
    )


def _windows(x: str, window: Sequence[Any], axes: Sequence[int], rank: int, fill: str) -> str | None:
    """A view with the window's dimensions after the array's."""
    if any(w.base_dilation != 1 or w.dilation != 1 or w.reversed or min(w.low, w.high) < 0 for w in window):
        return None
    along = dict(zip(axes, window))
    if any(w.low or w.high for w in window):
        edges = [(along[d].low, along[d].high) if d in along else (0, 0) for d in range(rank)]
        x = f"np.pad({x}, {edges}, constant_values={fill})"
    view = f"np.lib.stride_tricks.sliding_window_view({x}, {tuple(w.size for w in window)}, {tuple(axes)})"
    steps = _index(f"::{along[d].stride}" if d in along else ":" for d in range(rank))
    return view + steps * any(w.stride != 1 for w in window)


def _reduce_window(c: PastedOp, x: str, *rest: str) -> str | None:
    rank = c.array.rank
    view = _windows(x, c.attrs["window"], range(rank), rank, rest[0]) if len(rest) == 1 else None
    return view and f"{c.ufunc}.reduce({view}, axis={tuple(range(rank, 2 * rank))}, initial={rest[0]})"


def _convolution(c: PastedOp, x: str, w: str) -> str | None:
    d, rank = c.attrs["dims"], c.array.rank
    view = _windows(x, c.attrs["window"], d.input_spatial, rank, "0")
    if not view or c.attrs["feature_group_count"] * c.attrs["batch_group_count"] != 1 or rank > 5:
        return None

    def labels(letters: str, *axes: int) -> str:
        return "".join(letter for _, letter in sorted(zip(axes, letters)))

    left = labels("bixyz", d.input_batch, d.input_feature, *d.input_spatial) + "uvw"[: rank - 2]
    right = labels("iouvw", d.kernel_input, d.kernel_output, *d.kernel_spatial)
    result = labels("boxyz", d.output_batch, d.output_feature, *d.output_spatial)
    return f'np.einsum("{left},{right}->{result}", {view}, {w})'


def _dot(c: PastedOp, x: str, y: str) -> str | None:
    d, letters = c.attrs["dims"], iter(string.ascii_letters)
    if not d.lhs_batch:
        if d.lhs_contracting == (1,) and d.rhs_contracting == (0,) and c.array.rank == 2:
            ranks = {shape.rank for n in range(2) if (shape := c.given(n))}
            if ranks == {2}:
                return f"{x} @ {y}"
        return f"np.tensordot({x}, {y}, axes=({d.lhs_contracting}, {d.rhs_contracting}))"
    if not (lhs := c.given(0)) or not (rhs := c.given(1)):
        return None
    left = [next(letters) for _ in lhs.dims]
    paired = dict(zip(d.rhs_batch + d.rhs_contracting, d.lhs_batch + d.lhs_contracting))
    right = [left[paired[n]] if n in paired else next(letters) for n in range(rhs.rank)]
    result = [left[n] for n in d.lhs_batch + d.lhs_free(lhs.rank)] + [right[n] for n in d.rhs_free(rhs.rank)]
    return f'np.einsum("{"".join(left)},{"".join(right)}->{"".join(result)}", {x}, {y})'


def _sort(c: PastedOp, x: str, *rest: str) -> str | None:
    return f"np.sort({x}, axis={c.attrs['dimension']})" if c.combiner == "LT" and not rest else None


def _topk(c: PastedOp, x: str) -> str:
    order = f'np.argsort({"-" * c.attrs["largest"]}{x}, kind="stable")[..., :{c.attrs["k"]}]'
    return f"order = {order}\n{c.name} = np.take_along_axis({x}, order, -1), order"


def _fft(c: PastedOp, x: str) -> str:
    lengths = c.attrs["lengths"]
    return f"np.fft.{c.attrs['kind'].lower()}n({x}, {lengths}, {tuple(range(-len(lengths), 0))})"


def _triangular_solve(c: PastedOp, a: str, b: str) -> str | None:
    if c.attrs["unit_diagonal"] or c.attrs["transpose_a"] != "NO_TRANSPOSE":
        return None
    inverse = f"np.linalg.inv(np.{'tril' if c.attrs['lower'] else 'triu'}({a}))"
    return f"{inverse} @ {b}" if c.attrs["left_side"] else f"{b} @ {inverse}"


def _conditional(c: PastedOp, selector: str, *values: str) -> str:
    calls = [f"{_identifier(branch)}({x})" for branch, x in zip(c.attrs["branches"], values)]
    if (kind := c.given(0)) and kind.dtype.kind == "pred":
        return f"{calls[0]} if {selector} else {calls[1]}"
    return "".join(f"{call} if {selector} == {n} else " for n, call in enumerate(calls[:-1])) + calls[-1]


_RULES: dict[str, Callable[..., str | None]] = {
    "constant": _constant,
    "divide": _divide,
    "compare": lambda c, x, y: f"{x} {_RELATIONS[c.attrs['direction']]} {y}",
    "broadcast": _broadcast,
    "slice": _slice,
    "pad": _pad,
    "dynamic-slice": _dynamic_slice,
    "dynamic-update-slice": _dynamic_update_slice,
    "gather": _gather,
    "scatter": _scatter,
    "bitcast": _bitcast,
    "reduce": _reduce,
    "reduce-window": _reduce_window,
    "convolution": _convolution,
    "dot": _dot,
    "sort": _sort,
    "topk": _topk,
    "fft": _fft,
    "cholesky": lambda c, x: f"np.linalg.cholesky({x}, upper={not c.attrs['lower']})",
    "triangular-solve": _triangular_solve,
    "conditional": _conditional,
}


def _filled(template: str, c: PastedOp) -> str:
    fields = {key: _identifier(x) if isinstance(x, str) else x for key, x in c.attrs.items()}
    if leaves(c.shape):
        bits = 8 * c.array.dtype.itemsize
        fields |= {"shape": c.array.dims, "dtype": _type(c.array)}
        fields |= {"signed": f"np.int{bits}", "unsigned": f"np.uint{bits}"}
    text = template.format(*c.operands, all=", ".join(c.operands), result=c.name, **fields)
    return text.replace("(,)", "()")


def numpy_form(call: PastedOp) -> str | None:
    """Python statements that leave the value in a variable of the instruction's name."""
    c = call._replace(name=_identifier(call.name), operands=[_identifier(x) for x in call.operands])
    try:
        rule = _RULES.get(c.opcode)
        text = rule(c, *c.operands) if rule else _filled(ENTRIES[c.opcode].numpy, c)
    except (TypeError, LookupError, StopIteration):  # Nothing has verified a pasted instruction.
        return None
    return (text if "\n" in text else f"{c.name} = {text}") if text else None
