"""XLA as a second opinion, and the comparisons that tests share."""

import re

import ml_dtypes
import numpy as np

from hlow.hlo import build, dtypes, ops
from hlow.hlo.rewrite import rewrite_module

_TOLERANCES = {"f64": 1e-10, "f32": 1e-4, "f16": 1e-2, "bf16": 6e-2}


def flatten(value):
    """The arrays of a nested tuple or list, depth first."""
    if isinstance(value, tuple | list):
        return [leaf for item in value for leaf in flatten(item)]
    return [np.asarray(value)]


def run_xla(program, arguments):
    """Runs a Module, HLO text or StableHLO text on XLA's CPU. Gives one array, or a flat tuple of them.

    The way into XLA loses layouts, so a `bitcast` means nothing here. XLA also flushes subnormals.
    """
    import jax
    import jax.extend.backend
    from jaxlib import _hlo, _jax

    text = str(program)
    if text.lstrip().startswith("HloModule"):
        # A fusion without its layouts can abort XLA.
        text = re.sub(r",\s*kind=k\w+", "", text).replace(" fusion(", " call(").replace("calls=", "to_apply=")
        text = _jax.mlir.hlo_to_stablehlo(_hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto())
    options = _jax.CompileOptions()
    options.env_option_overrides = [("xla_allow_excess_precision", False)]
    client = jax.extend.backend.get_backend("cpu")
    with jax.enable_x64():
        executable = client.compile_and_load(text, _jax.DeviceList((client.devices()[0],)), options)
        results = flatten(executable.execute(jax.device_put(flatten(arguments))))
    return results[0] if len(results) == 1 else tuple(results)


def with_wide_sums(module):
    """Spells out that reductions of narrow floats add in f32. Left alone, XLA rounds after every term."""

    def widen(node):
        if node.op not in (ops.REDUCE, ops.REDUCE_WINDOW) or node.is_tuple or not node.dtype.is_narrow_float:
            return None
        if node.attrs["to_apply"].root.op is not ops.ADD:
            return None
        operands = [build.convert(x, dtypes.F32) for x in node.operands]
        attrs = {**node.attrs, "to_apply": build.combiner(ops.ADD, dtypes.F32)}
        return build.convert(build.make(node.op, *operands, **attrs), node.dtype)

    return rewrite_module(module, widen)


def default_tolerance(dtype):
    """Room for a few approximated or reordered ops in a NumPy type, as a fraction of the largest element."""
    element = dtypes.from_numpy(np.dtype(dtype)).real
    if not element.is_float:
        return 0
    return _TOLERANCES.get(element.name, float(ml_dtypes.finfo(element.numpy).eps))


def assert_close(got, want, tolerance=None):
    """Floats differ by at most `tolerance` times their array's largest finite element. All else is equal."""
    for index, (g, w) in enumerate(_pairs(got, want)):
        fraction = default_tolerance(w.dtype) if tolerance is None else tolerance
        sizes = abs(_wide(w))
        _assert_none(_beyond(g, w, fraction * sizes[np.isfinite(sizes)].max(initial=0)), index, g, w)


def assert_within(got, want, bounds):
    """Floats differ by at most their bounds: a number or an array for each result. All else is equal."""
    for index, ((g, w), bound) in enumerate(zip(_pairs(got, want), bounds, strict=True)):
        _assert_none(_beyond(g, w, bound), index, g, w)


def assert_identical(got, want):
    """Every element is equal, with the same sign if it is zero. Any NaN matches any other."""
    for index, (g, w) in enumerate(_pairs(got, want)):
        wrong = _beyond(g, w, 0)
        for part in (np.real, np.imag):
            a, b = part(_wide(g)), part(_wide(w))
            wrong = wrong | ((b == 0) & (np.signbit(a) != np.signbit(b)))
        _assert_none(wrong, index, g, w)


def _pairs(got, want):
    got, want = flatten(got), flatten(want)
    assert len(got) == len(want), f"{len(got)} results, expected {len(want)}"
    for index, (g, w) in enumerate(zip(got, want)):
        assert (g.dtype, g.shape) == (w.dtype, w.shape), (
            f"result {index} is {g.dtype}{g.shape}, expected {w.dtype}{w.shape}"
        )
    return list(zip(got, want))


def _wide(x):
    with np.errstate(invalid="ignore"):
        return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def _beyond(got, want, bound):
    if not dtypes.from_numpy(want.dtype).real.is_float:
        return got != want
    wrong = np.zeros(want.shape, np.bool_)
    for part in (np.real, np.imag) if want.dtype.kind == "c" else (np.real,):
        g, w = part(_wide(got)), part(_wide(want))
        with np.errstate(all="ignore"):
            wrong |= ~((g == w) | (np.isnan(g) & np.isnan(w)) | (abs(g - w) <= bound))
    return wrong


def _assert_none(wrong, index, got, want):
    if wrong.any():
        at = tuple(map(int, np.argwhere(wrong)[0]))
        raise AssertionError(
            f"result {index}, {want.dtype}{list(want.shape)}: {wrong.sum()} elements are wrong; "
            f"{list(at)} is {got[at]}, expected {want[at]}"
        )
