"""An array in a device's memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from hlow.backends.artifact import Array
from hlow.backends.gpu import dlpack
from hlow.backends.gpu.device import Address, Device
from hlow.backends.gpu.memory import Allocation, pool_of
from hlow.errors import HlowError
from hlow.hlo.shapes import ArrayShape

DELETED_MESSAGE = "this array has been deleted: it was donated to a function under hlow.jit"


class DeviceArray:
    """What a program on a GPU returns. Pass it to the next call, to `np.asarray` or to any `from_dlpack`."""

    is_reusable = False  # `hlow.jit` may overwrite it when it is donated

    def __init__(self, device: Device, owner: object, address: Address, shape: ArrayShape) -> None:
        self.on, self.owner, self.address, self.array_shape = device, owner, address, shape
        self.shape, self.dtype = shape.dims, shape.dtype.numpy
        self.ndim, self.nbytes = len(shape.dims), shape.nbytes

    def delete(self) -> None:
        """Gives up the memory, which a result has taken over."""
        del self.owner, self.address

    def __getattr__(self, name: str) -> Any:
        if name in ("owner", "address"):
            raise HlowError(DELETED_MESSAGE)
        raise AttributeError(f"an array on a device has no attribute {name!r}")

    def __repr__(self) -> str:
        return f"<hlow array {self.array_shape} on {self.on.name}>"

    def __reduce__(self) -> Any:
        """Pickling and the module `copy` give a NumPy array: a copy of the address would own no memory."""
        return np.asarray, (np.asarray(self),)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array on a device cannot be read without a copy")
        array = np.empty(self.shape, self.dtype)
        if array.size:
            with pool_of(self.on).held():
                self.on.read(self.address, array.reshape(-1).view(np.uint8))
        return array if dtype is None else array.astype(dtype, copy=False)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.on.dlpack or (dlpack.CPU, 0)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """No stream need wait: a call returns only when its results are ready."""
        wanted = tuple(dl_device or self.__dlpack_device__())
        if wanted == (dlpack.CPU, 0):
            if copy is False:
                raise BufferError(f"an array on {self.on.name} reaches the host only as a copy")
            array = np.asarray(self)
            return dlpack.export(array, array.ctypes.data, self.array_shape, (dlpack.CPU, 0))
        if wanted != self.on.dlpack:
            raise BufferError(f"an array on {self.on.name} cannot move to DLPack's device {wanted}")
        lent = self.copy() if copy else self
        if isinstance(lent.owner, Allocation):
            lent.owner.lend()
        return dlpack.export(lent, lent.address, self.array_shape, self.__dlpack_device__())

    def copy(self) -> DeviceArray:
        with pool_of(self.on).held():
            allocation = pool_of(self.on).take(self.nbytes)
            result = DeviceArray(self.on, allocation, allocation.address, self.array_shape)
            if self.nbytes:
                self.on.copy(result.address, self.address, self.nbytes)
                self.on.synchronise()
        return result
