"""Feeds and outputs as one file that any Python and NumPy can read: JSON, then the arrays' bytes. No pickle."""

import json
from pathlib import Path
from typing import Any

import numpy as np


def write_values(path: Path, values: Any) -> None:
    arrays: list[np.ndarray] = []

    def encode(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            if value.dtype.kind in "OU":
                return {"text": value.ravel().tolist(), "shape": value.shape}
            arrays.append(np.asarray(value))
            return {"dtype": value.dtype.name, "shape": value.shape}
        if isinstance(value, dict):
            return {"items": [[encode(key), encode(item)] for key, item in value.items()]}
        return [encode(item) for item in value] if isinstance(value, list | tuple) else value

    with path.open("wb") as file:
        file.write(json.dumps(encode(values)).encode() + b"\n")
        for array in arrays:
            file.write(array.astype(array.dtype.newbyteorder("=")).tobytes())


def read_values(path: Path) -> Any:
    import ml_dtypes  # noqa: F401 - it teaches NumPy the names of its types

    with path.open("rb") as file:

        def decode(value: Any) -> Any:
            if isinstance(value, list):
                return [decode(item) for item in value]
            if not isinstance(value, dict):
                return value
            if "items" in value:
                return {decode(key): decode(item) for key, item in value["items"]}
            if "text" in value:
                return np.array(value["text"], dtype=object).reshape(value["shape"])
            array = np.empty(value["shape"], value["dtype"])
            if file.readinto(array.reshape(-1).view(np.uint8).data) != array.nbytes:
                raise EOFError(f"{path} is cut off")
            return array

        return decode(json.loads(file.readline()))
