"""What each op of the op table means, in words. `hlow explain` and docs/ops.md are made from this."""

from __future__ import annotations

from typing import NamedTuple


class OpEntry(NamedTuple):
    group: str
    summary: str
    # An instruction without its name. An elementwise op has none: its row of the op table makes one.
    example: str = ""
    # {0}, {1}: the operands; {all}; {shape}; {dtype}; an attribute. `explain.numpy_form` has the harder ones.
    numpy: str = ""


def _each(what: str, numpy: str) -> tuple[str, str, str]:
    return f"{what}, element by element.", "", numpy


_BATCH_NORM = "epsilon=0.001, feature_index=1"

_GROUPS: dict[str, dict[str, tuple[str, ...]]] = {
    "Sources": {
        "parameter": (
            "An argument of the computation. It computes nothing: it gives a name to a value that the caller "
            "passes in.",
            "f32[2,3] parameter(0)",
            "arguments[{number}]",
        ),
        "constant": ("A value that is written in the program.", "f32[2] constant({1, 2})"),
        "iota": (
            "Counts 0, 1, 2 and so on along one dimension, and repeats that along the others.",
            "s32[2,3] iota(), iota_dimension=1",
            "np.indices({shape}, {dtype})[{dimension}]",
        ),
    },
    "Exact elementwise ops": {
        "add": _each("The sum", "{0} + {1}"),
        "subtract": _each("The difference", "{0} - {1}"),
        "multiply": _each("The product", "{0} * {1}"),
        "divide": ("The quotient, element by element. Integers round towards zero, and x / 0 is -1.",),
        "remainder": _each("What is left after division, with the sign of the dividend", "np.fmod({0}, {1})"),
        "fma": _each("A product plus a third value, rounded once", "{0} * {1} + {2}"),
        "mulhi": ("The upper half of the double-width product of two integers, element by element.",),
        "maximum": _each("The larger of two values, or NaN if either is", "np.maximum({0}, {1})"),
        "minimum": _each("The smaller of two values, or NaN if either is", "np.minimum({0}, {1})"),
        "clamp": _each("The second operand held between the first and the third", "np.clip({1}, {0}, {2})"),
        "negate": _each("The value with its sign flipped", "-{0}"),
        "sign": _each("-1, 0 or 1 by the value's sign", "np.sign({0})"),
        "sqrt": _each("The square root", "np.sqrt({0})"),
        "floor": _each("The value rounded down", "np.floor({0})"),
        "ceil": _each("The value rounded up", "np.ceil({0})"),
        "round-nearest-afz": _each(
            "The nearest whole number, with halves going away from zero",
            "np.trunc({0}) + np.trunc(2 * np.modf({0})[0])",
        ),
        "round-nearest-even": _each("The nearest whole number, with halves going to even", "np.rint({0})"),
        "and": _each("Logical or bitwise and", "{0} & {1}"),
        "or": _each("Logical or bitwise or", "{0} | {1}"),
        "xor": _each("Logical or bitwise exclusive or", "{0} ^ {1}"),
        "not": _each("Logical or bitwise not", "~{0}"),
        "shift-left": _each("The bits moved left", "{0} << {1}"),
        "shift-right-logical": _each(
            "The bits moved right and filled with zeros",
            "({0}.view({unsigned}) >> {1}.view({unsigned})).view({dtype})",
        ),
        "shift-right-arithmetic": _each(
            "The bits moved right and filled with the top bit",
            "({0}.view({signed}) >> {1}.view({signed})).view({dtype})",
        ),
        "popcnt": _each("The number of bits that are set", "np.bitwise_count({0}.view({unsigned}))"),
        "count-leading-zeros": ("The number of zero bits above the highest set bit, element by element.",),
        "abs": _each("The magnitude", "np.abs({0})"),
        "real": _each("The real part", "np.real({0})"),
        "imag": _each("The imaginary part", "np.imag({0})"),
        "complex": (
            "Pairs real and imaginary parts into complex numbers.",
            "c64[4] complex(f32[4] x, f32[4] y)",
            "{0} + 1j * {1}",
        ),
        "is-finite": (
            "True where a value is neither infinite nor NaN.",
            "pred[4] is-finite(f32[4] x)",
            "np.isfinite({0})",
        ),
        "compare": (
            "Compares two arrays, element by element.",
            "pred[4] compare(f32[4] x, f32[4] y), direction=LT",
        ),
        "select": (
            "Takes the second operand where the first is true, and the third elsewhere. Both are computed.",
            "f32[4] select(pred[4] p, f32[4] x, f32[4] y)",
            "np.where({0}, {1}, {2})",
        ),
        "convert": (
            "The same numbers in another type. A float that becomes an integer rounds towards zero, and "
            "saturates.",
            "s32[4] convert(f32[4] x)",
            "{0}.astype({dtype})",
        ),
        "bitcast-convert": (
            "The same bits read as another type. Between widths it adds or drops a last dimension.",
            "u8[4,4] bitcast-convert(f32[4] x)",
            "np.ravel({0}).view({dtype}).reshape({shape})",
        ),
        "reduce-precision": (
            "Rounds to a float with fewer bits, but keeps the type.",
            "f32[4] reduce-precision(f32[4] x), exponent_bits=5, mantissa_bits=10",
        ),
    },
    "Approximated elementwise ops": {
        "exponential": _each("e to the power of the value", "np.exp({0})"),
        "exponential-minus-one": _each("exp(x) - 1, accurate near zero", "np.expm1({0})"),
        "log": _each("The natural logarithm", "np.log({0})"),
        "log-plus-one": _each("log(1 + x), accurate near zero", "np.log1p({0})"),
        "logistic": _each("The sigmoid function", "1 / (1 + np.exp(-{0}))"),
        "power": _each("The first operand to the power of the second", "{0} ** {1}"),
        "rsqrt": _each("One over the square root", "1 / np.sqrt({0})"),
        "cbrt": _each("The cube root", "np.cbrt({0})"),
        "sine": _each("The sine of an angle in radians", "np.sin({0})"),
        "cosine": _each("The cosine of an angle in radians", "np.cos({0})"),
        "tan": _each("The tangent of an angle in radians", "np.tan({0})"),
        "tanh": _each("The hyperbolic tangent", "np.tanh({0})"),
        "atan2": _each("The angle of the point whose y and x are the operands", "np.arctan2({0}, {1})"),
        "erf": _each("The error function", "scipy.special.erf({0})"),
        "asin": _each("The inverse sine", "np.arcsin({0})"),
        "acos": _each("The inverse cosine", "np.arccos({0})"),
        "sinh": _each("The hyperbolic sine", "np.sinh({0})"),
        "cosh": _each("The hyperbolic cosine", "np.cosh({0})"),
        "asinh": _each("The inverse hyperbolic sine", "np.arcsinh({0})"),
        "acosh": _each("The inverse hyperbolic cosine", "np.arccosh({0})"),
        "atanh": _each("The inverse hyperbolic tangent", "np.arctanh({0})"),
    },
    "Data movement": {
        "broadcast": (
            "Repeats an array along new dimensions. Other ops never broadcast by themselves.",
            "f32[2,3] broadcast(f32[2] x), dimensions={0}",
        ),
        "reshape": (
            "The same elements, in row-major order, under other dimensions.",
            "f32[3,2] reshape(f32[6] x)",
            "{0}.reshape({shape})",
        ),
        "transpose": (
            "Puts the dimensions in another order.",
            "f32[4,2,3] transpose(f32[2,3,4] x), dimensions={2,0,1}",
            "{0}.transpose({dimensions})",
        ),
        "reverse": (
            "Reverses the order of the elements along some dimensions.",
            "f32[2,3] reverse(f32[2,3] x), dimensions={1}",
            "np.flip({0}, {dimensions})",
        ),
        "slice": (
            "Cuts out a block whose place is fixed.",
            "f32[2,3] slice(f32[4,6] x), slice={[1:3], [0:6:2]}",
        ),
        "pad": (
            "Puts the second operand, a scalar, around and between the elements of the first.",
            "f32[5,3] pad(f32[2,3] x, f32[] fill), padding=1_2x0_0",
        ),
        "concatenate": (
            "Joins arrays along one dimension.",
            "f32[5] concatenate(f32[2] x, f32[3] y), dimensions={0}",
            "np.concatenate([{all}], axis={dimension})",
        ),
        "dynamic-slice": (
            "Cuts out a block whose start is known only at run time, from one scalar operand for each "
            "dimension. A start that would put the block out of bounds is moved until it fits.",
            "f32[2] dynamic-slice(f32[8] x, s32[] i), dynamic_slice_sizes={2}",
        ),
        "dynamic-update-slice": (
            "The first operand, with the second written over a block of it. The other operands are the "
            "block's start, which is moved until it fits. It runs in place if the old value is dead.",
            "f32[8] dynamic-update-slice(f32[8] x, f32[2] update, s32[] i)",
        ),
        "gather": (
            "Cuts a block out of the first operand at each start in the second, and stacks the blocks. "
            "Starts are moved until the block fits.",
            "f32[2,3] gather(f32[8,3] x, s32[2,1] rows), offset_dims={1}, collapsed_slice_dims={0}, "
            "start_index_map={0}, index_vector_dim=1, slice_sizes={1,3}",
        ),
        "scatter": (
            "The first operand, with blocks of the last combined into it at the starts in the second. "
            "Blocks that are out of bounds are dropped.",
            "f32[8,3] scatter(f32[8,3] x, s32[2,1] rows, f32[2,3] updates), update_window_dims={1}, "
            "inserted_window_dims={0}, scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply=add",
        ),
        "copy": (
            "The same value in memory of its own, perhaps with another layout.",
            "f32[4] copy(f32[4] x)",
            "{0}.copy()",
        ),
        "pack": (
            "hlow's own op, which its passes add: a transpose that is stored, as a matmul's weights are in "
            "panels. It is printed as a `transpose` with a note, so that XLA can read it.",
            "f32[3,2] pack(f32[2,3] x), dimensions={1,0}",
            "{0}.transpose({dimensions}).copy()",
        ),
        "bitcast": (
            "The same bytes seen through another shape and layout: a reshape or transpose that is free.",
            "f32[3,2]{1,0} bitcast(f32[2,3]{0,1} x)",
        ),
    },
    "Reductions and contractions": {
        "reduce": (
            "Folds some dimensions away with a function of two scalars, in any order. The first half of the "
            "operands are the arrays, and the second half their initial values.",
            "f32[2] reduce(f32[2,3] x, f32[] initial), dimensions={1}, to_apply=add",
        ),
        "reduce-window": (
            "Slides a window over an array and reduces what is under it: pooling, or a running sum.",
            "f32[3] reduce-window(f32[6] x, f32[] initial), window={size=2 stride=2}, to_apply=maximum",
        ),
        "select-and-scatter": (
            "Picks one element in each window of the first operand, and adds that window's element of the "
            "second at its place: the gradient of max pooling.",
            "f32[6] select-and-scatter(f32[6] x, f32[3] source, f32[] initial), window={size=2 stride=2}, "
            "select=greater, scatter=add",
        ),
        "map": (
            "Applies a function of scalars to each element.",
            "f32[4] map(f32[4] x, f32[4] y), dimensions={0}, to_apply=add",
            "np.vectorize({to_apply})({all})",
        ),
        "dot": (
            "A matrix product, generalised: sums products over the contracting dimensions. The result has "
            "the batch dimensions, then the left operand's others, then the right operand's.",
            "f32[2,4] dot(f32[2,3] x, f32[3,4] y), lhs_contracting_dims={1}, rhs_contracting_dims={0}",
        ),
        "convolution": (
            "Slides the second operand, the filter, over the first, and sums products over the window and "
            "the input features. The filter is not flipped.",
            "f32[1,6,4] convolution(f32[1,8,2] x, f32[3,2,4] w), window={size=3}, dim_labels=b0f_0io->b0f",
        ),
    },
    "Whole-array algorithms": {
        "sort": (
            "Sorts along one dimension by a comparison. Several operands are rearranged together.",
            "f32[2,3] sort(f32[2,3] x), dimensions={1}, to_apply=less",
        ),
        "topk": (
            "The k largest or smallest values along the last dimension, in order, and their indices.",
            "(f32[2], s32[2]) topk(f32[8] x), k=2, largest=true",
        ),
        "fft": (
            "The discrete Fourier transform over the last dimensions, or its inverse.",
            "c64[5] fft(f32[8] x), fft_type=RFFT, fft_length={8}",
        ),
        "cholesky": (
            "The triangular factor of a positive definite matrix.",
            "f32[3,3] cholesky(f32[3,3] x), lower=true",
        ),
        "triangular-solve": (
            "Solves a x = b or x a = b, where the first operand, a, is triangular.",
            "f32[3,2] triangular-solve(f32[3,3] a, f32[3,2] b), left_side=true, lower=true",
        ),
        "batch-norm-inference": (
            "Normalises each feature by a given mean and variance, then scales and shifts it.",
            "f32[4,3] batch-norm-inference(f32[4,3] x, f32[3] scale, f32[3] offset, f32[3] mean, "
            f"f32[3] variance), {_BATCH_NORM}",
        ),
        "batch-norm-training": (
            "Normalises each feature by its own mean and variance, and returns those too.",
            "(f32[4,3], f32[3], f32[3]) batch-norm-training(f32[4,3] x, f32[3] scale, f32[3] offset), "
            + _BATCH_NORM,
        ),
        "batch-norm-grad": (
            "The gradients of batch normalisation for its input, scale and offset.",
            "(f32[4,3], f32[3], f32[3]) batch-norm-grad(f32[4,3] x, f32[3] scale, f32[3] mean, "
            f"f32[3] variance, f32[4,3] gradient), {_BATCH_NORM}",
        ),
        "rng": (
            "Random numbers from a hidden state: uniform between the operands, or normal with that mean and "
            "standard deviation. Each call of the program draws fresh ones.",
            "f32[4] rng(f32[] a, f32[] b), distribution=rng_uniform",
            "np.random.{distribution}({0}, {1}, {shape})",
        ),
        "rng-get-and-update-state": (
            "Gives the hidden random state, a 128-bit counter with its low word first, and advances it. Each "
            "call of the program starts from a fresh state.",
            "u64[2] rng-get-and-update-state(), delta=4",
        ),
        "rng-bit-generator": (
            "Takes a generator's state, and gives the next state and an array of random bits.",
            "(u64[2], u32[4]) rng-bit-generator(u64[2] state), algorithm=rng_three_fry",
        ),
    },
    "Structure and control": {
        "tuple": (
            "Bundles values, as for returning several. It moves no data.",
            "(f32[2], s32[]) tuple(f32[2] x, s32[] i)",
            "({all},)",
        ),
        "get-tuple-element": (
            "Takes one value out of a tuple. It moves no data.",
            "s32[] get-tuple-element((f32[2], s32[]) t), index=1",
            "{0}[{index}]",
        ),
        "call": (
            "Runs another computation on the operands.",
            "f32[] call(f32[] x, f32[] y), to_apply=add",
            "{to_apply}({all})",
        ),
        "fusion": (
            "A call whose whole body becomes one kernel, so that the values inside it need not go to main "
            "memory and back. The compiler makes these. The operands become the body's parameters, in order.",
            "f32[] fusion(f32[] x, f32[] y), kind=kLoop, calls=add",
            "{to_apply}({all})",
        ),
        "while": (
            "A loop. The operand is the first state, and the body makes the next for as long as the "
            "condition holds. The result is the last state.",
            "f32[] while(f32[] x), condition=is_small, body=double",
            "{result} = {0}\nwhile {condition}({result}): {result} = {body}({result})",
        ),
        "conditional": (
            "Runs one branch, which the first operand chooses, on that branch's own operand. True takes the "
            "first branch, and an index out of range the last.",
            "f32[] conditional(pred[] p, f32[] x, f32[] y), true_computation=double, "
            "false_computation=double",
        ),
        "opt-barrier": (
            "Passes its operand on. What reads it waits for all of it, and is not merged with equal work "
            "before it, so `jax.checkpoint` saves memory.",
            "f32[4] opt-barrier(f32[4] x)",
            "{0}",
        ),
        "after-all": (
            "Makes a token, a value without data that puts side effects in order.",
            "token[] after-all()",
        ),
        "add-dependency": (
            "Passes its first operand on, once the second has been computed.",
            "f32[4] add-dependency(f32[4] x, token[] t)",
            "{0}",
        ),
        "custom-call": (
            "Calls a function outside HLO by name, such as a LAPACK routine or your own code.",
            'f32[4] custom-call(f32[4] x), custom_call_target="my_function"',
        ),
    },
    "Several devices, and the host": {
        "all-gather": ("Gives each device the operands of all devices, joined along a dimension.",),
        "all-reduce": (
            "Gives each device the operands of all devices, combined element by element in their order.",
        ),
        "all-to-all": ("Each device cuts its operand into pieces, and sends one piece to each device.",),
        "reduce-scatter": ("Combines the operands of all devices, and gives each device one piece.",),
        "ragged-all-to-all": ("An all-to-all whose pieces have sizes that are known only at run time.",),
        "collective-broadcast": ("Gives each device of a group the first device's operand.",),
        "collective-permute": (
            "Sends the operand from device to device, along fixed pairs. The rest get zeros.",
        ),
        "replica-id": ("The number of this copy of the program.",),
        "partition-id": ("The number of this device's share of a partitioned program.",),
        "infeed": ("Reads a value from the host's queue.",),
        "outfeed": ("Writes a value to the host's queue.",),
        "send": ("Starts to send a value over a channel.",),
        "send-done": ("Waits until a send has finished.",),
        "recv": ("Starts to receive a value over a channel.",),
        "recv-done": ("Waits until a recv has finished, and gives its value.",),
    },
    "Sizes at run time": {
        "get-dimension-size": ("The size of one dimension, as a scalar.",),
        "set-dimension-size": ("Marks how much of a dimension is in use, by a size known at run time.",),
        "dynamic-reshape": ("A reshape to sizes that are known only at run time.",),
        "size": ("hlow's own op: the value of a formula in the sizes that vary, as a scalar.",),
        "mask": (
            "hlow's own op, which padding adds: puts its third operand in place of the padding along one "
            "dimension. With one operand, it only says that nothing needs that padding.",
        ),
        "split-rows": (
            "hlow's own op, which padding adds: a reshape of one dimension into several whose sizes vary.",
        ),
        "merge-rows": ("hlow's own op, which padding adds: the inverse of `split-rows`.",),
    },
    "Other ops in XLA's dumps": {
        "ragged-dot": ("A dot in which each run of rows has a right-hand matrix of its own.",),
        "scan": ("Runs a computation along one dimension, and carries values from each step to the next.",),
        "domain": ("Passes its operand on, and marks a border between two shardings.",),
        "async-start": ("Starts a computation that other work may overlap.",),
        "async-update": ("Passes on a computation that is under way.",),
        "async-done": ("Waits for a computation that is under way, and gives its result.",),
    },
}

ENTRIES = {name: OpEntry(group, *row) for group, rows in _GROUPS.items() for name, row in rows.items()}
