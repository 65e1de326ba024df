"""Many calls' outputs as one .npz file."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from hotlap.errors import InputError
from hotlap.model.raw.samples import RawSamples
from hotlap.model.samples import Samples
from hotlap.model.signature import format_shape, is_native
from hotlap.model.tables.formats import SUFFIXES
from hotlap.system.files import replacing_file
from hotlap.system.permissions import ANYONE

_OTHER_FORMATS = {*SUFFIXES, ".txt", ".html", ".xml", ".yaml", ".yml", ".feather", ".arrow", ".h5", ".hdf5", ".mat"}
_OTHER_FORMATS |= {".pkl", ".pickle", ".pt", ".pth", ".safetensors", ".onnx", ".png", ".jpg", ".jpeg", ".wav", ".gz"}


def check_results_path(path: Path, samples: Path) -> None:
    if samples.is_dir() and path.resolve().parent == samples.resolve():
        raise InputError(f"{path} is in the samples' folder, where it would be read as one. Choose another place.")
    if path.exists() and (path.is_dir() or path.resolve() == samples.resolve() or not _holds_arrays(path)):
        raise InputError(f"{path} exists and is not an earlier output, so it was left alone. Choose another name.")
    if path.suffix.lower() in _OTHER_FORMATS:
        raise InputError(f"The outputs are NumPy arrays, and not {path.suffix}. Write to {path.with_suffix('.npz')}.")
    if not path.absolute().parent.is_dir():
        raise InputError(f"Cannot write {path}: the folder {path.parent} does not exist.")


def _holds_arrays(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return path.suffix.lower() == ".npz" or not path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        return all(name.endswith(".npy") for name in archive.namelist())


def join_results(names: list[str], samples: Samples, outputs: list[list[Any]]) -> dict[str, np.ndarray]:
    """Join the calls as the samples were. Where shapes differ, each call gets its own array, NAME/0 and so on."""
    arrays: dict[str, np.ndarray] = {}
    for position, name in enumerate(names):
        values = [call[position] for call in outputs]
        if all(isinstance(value, list) and value and isinstance(value[0], dict) for value in values):  # ZipMap
            keys = list(values[0][0])
            arrays[f"{name}/keys"] = np.array(keys)
            values = [np.array([[row[key] for key in keys] for row in value], np.float32) for value in values]
        if not all(isinstance(value, np.ndarray) for value in values):
            for call, value in enumerate(values):
                items = value if isinstance(value, list) else [] if value is None else [value]
                arrays.update({f"{name}/{call}/{index}": np.asarray(item) for index, item in enumerate(items)})
        elif samples.layout == "rows" and len(values) == 1:
            arrays[name] = values[0]
        elif samples.layout == "rows" and len({value.shape[1:] for value in values}) == 1:
            _check_rows(name, samples, values)
            arrays[name] = np.concatenate(values)
        elif isinstance(samples, RawSamples):  # so that NAME/5 is the sixth sample's, whatever the batch
            _check_rows(name, samples, values)
            rows = (value[at : at + 1] for value in values for at in range(len(value)))
            arrays.update({f"{name}/{row}": value for row, value in enumerate(rows)})
        elif len({value.shape for value in values}) == 1:
            arrays[name] = np.stack(values)
        else:
            arrays.update({f"{name}/{call}": value for call, value in enumerate(values)})
    if isinstance(samples, RawSamples) and samples.files:
        arrays["samples/files"] = np.array(samples.files)
    if isinstance(samples, RawSamples) and samples.lines:
        arrays["samples/lines"] = np.array(samples.lines)
    return {name: _storable(array) for name, array in arrays.items()}


def _check_rows(name: str, samples: Samples, values: list[np.ndarray]) -> None:
    for feed, value in zip(samples.feeds, values, strict=True):
        rows = len(next(iter(feed.values())))
        if value.shape[:1] != (rows,):
            raise InputError(
                f"Output '{name}' has shape {format_shape(value.shape)} for {rows} input row(s), so axis 0 is no batch "
                "axis. Give the samples one more leading axis (a stack of calls), or a folder with a file a call."
            )


def _storable(array: np.ndarray) -> np.ndarray:
    """A .npy file holds objects only by pickling, and has no name for bfloat16 and its kin."""
    if array.dtype.kind == "O":
        return array.astype(str)
    if not is_native(array.dtype):
        return array.astype(np.float32 if "float" in array.dtype.name else np.int8)
    return array


def save_results(path: Path, arrays: dict[str, np.ndarray], readers: int = ANYONE) -> None:
    # Not numpy.savez, whose own keywords ("file") are names that an output can have.
    with replacing_file(path, readers) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
