"""Reads and writes DLPack capsules that NumPy cannot: of a device's memory, or of a narrow float."""

from __future__ import annotations

import ctypes
import math
from typing import Any, NamedTuple

import numpy as np

from hlow.hlo import dtypes
from hlow.hlo.shapes import ArrayShape

CPU, CUDA, ROCM = 1, 2, 10

_KINDS = {"signed": 0, "unsigned": 1, "float": 2, "complex": 5, "pred": 6}
_EIGHT_BIT_FLOATS = "e3m4 e4m3 e4m3b11fnuz e4m3fn e4m3fnuz e5m2 e5m2fnuz e8m0fnu".split()  # noqa: SIM905
# Type -> code and bits. DLPack packs types below a byte, and we do not.
_TYPES = {
    dtype: (_KINDS[dtype.kind], 8 * dtype.itemsize)
    for dtype in dtypes.BY_NAME.values()
    if dtype is dtypes.PRED or dtype.kind in _KINDS and dtype.bits >= 8
}
_TYPES[dtypes.BF16] = 4, 16
_TYPES |= {dtypes.BY_NAME[f"f8{name}"]: (code, 8) for code, name in enumerate(_EIGHT_BIT_FLOATS, 7)}


class _Tensor(ctypes.Structure):
    """DLTensor, with which a DLManagedTensor starts."""

    _fields_ = [
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    ]


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _tensor(capsule: Any) -> _Tensor:
    return _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))


def _type_of(tensor: _Tensor) -> dtypes.DType:
    dtype = next((dtype for dtype, pair in _TYPES.items() if pair == (tensor.code, tensor.bits)), None)
    if dtype is None or tensor.lanes != 1:
        raise ValueError(f"hlow has no type with DLPack's code {tensor.code} and {tensor.bits} bits")
    return dtype


class _StandIn:
    """Has NumPy make the capsule, since its deleter must be native code. NumPy never reads the memory."""

    def __init__(self, owner: object, address: int, shape: ArrayShape) -> None:
        self.owner = owner
        kind = "c" if shape.dtype.is_complex else "u"
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": shape.dims,
            "typestr": f"<{kind}{shape.dtype.itemsize}",
        }


def export(owner: object, address: int, shape: ArrayShape, device: tuple[int, int]) -> Any:
    """A capsule that keeps `owner` alive."""
    if shape.dtype not in _TYPES:
        raise BufferError(f"DLPack cannot describe {shape.dtype} as hlow stores it")
    capsule = np.asarray(_StandIn(owner, address, shape)).__dlpack__()
    tensor = _tensor(capsule)
    tensor.device_type, tensor.device_id = device
    tensor.code, tensor.bits = _TYPES[shape.dtype]
    return capsule


def export_numpy(array: np.ndarray[Any, Any], **options: Any) -> Any:
    """`__dlpack__` of a dense array. NumPy's refuses narrow floats, and read-only memory to old consumers."""
    is_versioned = (options.get("max_version") or (0, 0))[0] >= 1
    is_for_host = tuple(options.get("dl_device") or (CPU, 0)) == (CPU, 0)
    if is_versioned and array.dtype.isbuiltin == 1 or not is_for_host:
        return array.__dlpack__(**options)
    lent = array.copy() if options.get("copy") else array
    return export(lent, lent.ctypes.data, ArrayShape(dtypes.from_numpy(lent.dtype), lent.shape), (CPU, 0))


class Borrowed(NamedTuple):
    capsule: Any  # Left unconsumed, so that dropping it releases the memory.
    address: int
    shape: ArrayShape


def borrow(value: Any, stream: int | None) -> Borrowed:
    """The producer orders its work before `stream`. Raises ValueError unless the array is row-major."""
    capsule = value.__dlpack__(stream=stream)
    tensor = _tensor(capsule)
    dims = tuple(tensor.shape[: tensor.ndim])
    dtype = _type_of(tensor)
    if tensor.strides and math.prod(dims):
        for axis, size in enumerate(dims):
            if size > 1 and tensor.strides[axis] != math.prod(dims[axis + 1 :]):
                raise ValueError("an array on the device must be contiguous and row-major")
    return Borrowed(capsule, tensor.data + tensor.byte_offset, ArrayShape(dtype, dims))


class _AsUnsigned:
    """Offers an array's bits as integers, which NumPy takes whatever their true type."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._value.__dlpack__()
        tensor = _tensor(capsule)
        self.dtype = _type_of(tensor)
        if not self.dtype.is_complex:
            tensor.code = _KINDS["unsigned"]
        return capsule


def to_numpy(value: Any) -> np.ndarray[Any, Any]:
    """A view of an array on the host, whose type may be one that `np.from_dlpack` lacks, such as bf16."""
    try:
        return np.from_dlpack(value)
    except (RuntimeError, BufferError):  # Which one depends on NumPy's version.
        bits = _AsUnsigned(value)
        return np.from_dlpack(bits).view(bits.dtype.numpy)
