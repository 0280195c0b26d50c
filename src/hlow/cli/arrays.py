"""A command's arguments, from files or at random, and its results to a file."""

from __future__ import annotations

import io
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import click
import ml_dtypes
import numpy as np

from hlow.cli.outputs import writing
from hlow.compiler.arguments import Array, Signature, prepare
from hlow.errors import HlowError
from hlow.hlo import dtypes, sizes, symbolic
from hlow.hlo.ir import Module
from hlow.hlo.shapes import ArrayShape
from hlow.runtime.memory import check_fits

_KEY_PREFIXES = ("in", "arr_", "out")
_MADE_UP_SIZE = 8
_SAFETENSORS_TYPES = {"BOOL": "pred", "F8_E4M3": "f8e4m3fn", "F8_E8M0": "f8e8m0fnu"}


def arguments_for(
    signature: Signature, paths: Sequence[str], bounds: Collection[str] = ()
) -> tuple[Array, ...]:
    """Made-up arrays are as large as the `bounds` of these names allow, and small in other sizes."""
    if not paths:
        return _random_arguments(_with_made_up_sizes(signature, bounds))
    arrays: list[Array] = []
    for path in paths:
        content = _read(path)
        if isinstance(content, np.ndarray):
            arrays.append(content)
        elif len(paths) == 1:
            arrays = _by_key(content, signature, path)
        else:
            raise HlowError(f"{path} holds named arrays, so it must be the only input")
    arrays[: len(signature.parameters)] = map(_retyped, arrays, signature.parameters)
    return prepare(arrays, signature)


def with_sizes_of(module: Module, arguments: Sequence[Array]) -> Module:
    signature = Signature.of(module)
    values = symbolic.solve(signature.parameters, [x.shape for x in arguments], signature.describe)
    return symbolic.substituted(module, values) if values else module


def _is_foreign(dtype: np.dtype[np.generic]) -> bool:
    """NumPy's files have no name for such a type, and hold its raw bytes."""
    return dtype.type.__module__ != "numpy"


def _retyped(array: Array, shape: ArrayShape) -> Array:
    is_raw = array.dtype == np.dtype(f"V{shape.dtype.itemsize}")
    return array.view(shape.dtype.numpy) if is_raw and _is_foreign(shape.dtype.numpy) else array


def _read(path: str) -> Array | dict[str, Array]:
    try:
        with open(path, "rb") as opened:
            file = opened if opened.seekable() else io.BytesIO(opened.read())
            start = file.read(9)
            file.seek(0)
            if start.startswith(b"\x93NUMPY"):
                return np.load(file, allow_pickle=False)
            if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
                with np.load(file, allow_pickle=False) as archive:
                    return {key: x for key, x in archive.items() if isinstance(x, np.ndarray)}
            if start[8:] == b"{":
                return _read_safetensors(file.read())
    except Exception as error:  # Damaged files raise errors of many libraries, with no base in common.
        raise HlowError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    raise HlowError(f"{path} is not a .npy, .npz or .safetensors file")


def _read_safetensors(data: bytes) -> dict[str, Array]:
    try:
        import safetensors
    except ImportError:
        raise HlowError("it needs the safetensors package: pip install safetensors") from None
    arrays = {}
    for key, tensor in safetensors.deserialize(data):
        given = tensor["dtype"]
        name = _SAFETENSORS_TYPES.get(given) or given.lower().replace("_", "").replace("i", "s")
        if name not in dtypes.BY_NAME:
            raise HlowError(f"{key!r} has the unsupported type {given}")
        arrays[key] = np.frombuffer(tensor["data"], dtypes.BY_NAME[name].numpy).reshape(tensor["shape"])
    return arrays


def _by_key(content: Mapping[str, Array], signature: Signature, path: str) -> list[Array]:
    """One way of naming holds for the whole file, since a parameter 0 may well be named in1."""
    count = len(signature.parameters)
    schemes = [list(signature.parameter_names), *([f"{x}{n}" for n in range(count)] for x in _KEY_PREFIXES)]
    keys = max(schemes, key=lambda keys: len(set(keys) & content.keys()))
    for n, key in enumerate(keys):
        if key not in content and signature.parameters[n].dtype is not dtypes.TOKEN:
            held = ", ".join(map(repr, list(content)[:10])) + ", ..." * (len(content) > 10)
            raise HlowError(
                f"{path} has no array for {signature.describe(n)}: key the arrays in0..., arr_0... "
                f"or by parameter name; it holds {held or 'nothing'}"
            )
    if any(keys == scheme and f"{x}{count}" in content for x, scheme in zip(("in", "arr_"), schemes[1:])):
        raise HlowError(f"{path} holds more inputs than the {count} that {signature.name} takes")
    return [content.get(key, np.zeros((), bool)) for key in keys]


def weights_for(signature: Signature, paths: Sequence[str]) -> dict[int, Array]:
    """Arrays for some of the parameters, by number. A key is a parameter's name, or else in0, in1..."""
    count, weights = len(signature.parameters), {}
    numbers = {f"in{n}": n for n in range(count)} | {
        name: n for n, name in enumerate(signature.parameter_names)
    }
    for path in paths:
        if isinstance(content := _read(path), np.ndarray):
            raise HlowError(f"{path} holds one unnamed array; weights come in a .npz or .safetensors file")
        for key, array in content.items():
            if key not in numbers:
                known = ", ".join(filter(None, signature.parameter_names[:10])) + ", ..." * (count > 10)
                raise HlowError(
                    f"{path} holds {key!r}, which is no parameter of {signature.name}: "
                    f"key the arrays by position (in0, in1...) or by name ({known})"
                )
            if (n := numbers[key]) in weights:
                raise HlowError(f"{path} gives {signature.describe(n)} a second time, as {key!r}")
            weights[n] = _retyped(array, signature.parameters[n])
    return weights


def _with_made_up_sizes(signature: Signature, bounds: Collection[str]) -> Signature:
    values = {
        x: x.high if x.name in bounds else min(max(x.low, _MADE_UP_SIZE), x.high)
        for x in symbolic.symbols_of(signature.parameters)
    }
    shapes = (
        ArrayShape(x.dtype, tuple(sizes.substitute(n, values) for n in x.dims)) for x in signature.parameters
    )
    return signature._replace(parameters=tuple(shapes)) if values else signature


def _random_arguments(signature: Signature) -> tuple[Array, ...]:
    needed = sum(shape.nbytes for shape in signature.parameters)
    check_fits(needed, "its inputs")
    if needed:
        click.echo("no inputs given: using seeded random ones", err=True)
    generator = np.random.default_rng(0)
    return prepare([_random(generator, shape) for shape in signature.parameters], signature)


def _random(generator: np.random.Generator, shape: ArrayShape) -> Array:
    """Integers are small enough to be indices and trip counts, and matrices keep a vector's magnitude."""
    dtype, dims = shape.dtype, shape.dims
    if not dtype.real.is_float:
        most = min(ml_dtypes.iinfo(dtype.numpy).max, 9) if dtype.is_integer else 1
        least = int(dtype.is_integer and not dims)
        return np.asarray(generator.integers(least, most + 1, dims, np.int8)).astype(dtype.numpy)
    if not dims:
        return np.asarray(generator.uniform(0.5, 1.5)).astype(dtype.numpy)
    values: Array = generator.standard_normal(dims, np.float64 if dtype.real.bits == 64 else np.float32)
    if dtype.is_complex:
        values = values + 1j * generator.standard_normal(dims, values.dtype)
    if len(dims) > 1 and dtype.bits > 8:
        values /= math.sqrt(max(*dims[-2:], 1))
    return (np.abs(values) if dtype is dtypes.F8E8M0FNU else values).astype(dtype.numpy, copy=False)


def save(path: str, values: Sequence[Array]) -> None:
    keyed: dict[str, Any] = {
        f"out{n}": x.view(f"V{x.itemsize}") if _is_foreign(x.dtype) else x for n, x in enumerate(values)
    }
    with writing(path) as file:
        np.savez(file, **keyed)
