"""Calling an exported library from Python, to check it."""

import ctypes
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx

BAD_VALUES = 3


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("bytes", ctypes.c_size_t),
        ("type", ctypes.c_int),
        ("rank", ctypes.c_int),
        ("shape", ctypes.c_int64 * 8),
    )

    @classmethod
    def of(cls, array: np.ndarray) -> "Tensor":
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        return cls(array.ctypes.data, array.nbytes, kind, array.ndim, array.shape)


class Library:
    def __init__(self, path: Path, name: str, output_count: int) -> None:
        self._library, self._name, self._output_count = ctypes.CDLL(str(path)), name, output_count
        self._model = ctypes.c_void_p()
        weights = os.fsencode(path.with_name(f"{name}.weights"))
        self.status: int = self._call("open", weights, 0, ctypes.byref(self._model))
        """Of the last call."""

    def _call(self, function: str, *arguments: Any) -> Any:
        return getattr(self._library, f"{self._name}_{function}")(*arguments)

    def answers(self, arrays: list[np.ndarray]) -> list[np.ndarray] | None:
        arrays = [np.asarray(array, order="C") for array in arrays]
        inputs, outputs = (Tensor * len(arrays))(*map(Tensor.of, arrays)), (Tensor * self._output_count)()
        arguments = (self._model, inputs, ctypes.c_size_t(len(inputs)), outputs, ctypes.c_size_t(len(outputs)))
        self.status = self._call("output_shapes", *arguments)
        if self.status:
            return None
        results = [np.empty(x.shape[: x.rank], onnx.helper.tensor_dtype_to_np_dtype(x.type)) for x in outputs]
        outputs[:] = [*map(Tensor.of, results)]
        self.status = self._call("run", *arguments)
        return None if self.status else results

    def close(self) -> None:
        self._call("close", self._model)
