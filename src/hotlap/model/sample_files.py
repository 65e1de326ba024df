"""Reading sample files: .npz, .npy and ONNX test data. Nothing is ever unpickled."""

import math
import re
import zipfile
import zlib
from pathlib import Path
from typing import IO

import numpy as np

from hotlap.errors import InputError, brief
from hotlap.model.signature import Feed, Signature, quoted

MAX_BYTES = 8 << 30


def calls_in_folder(folder: Path) -> list[Path]:
    """The files, or test_data_set_N folders, that each hold one call, in natural order."""
    if any(folder.glob("input_*.pb")):
        return [folder]
    entries = [entry for entry in folder.iterdir() if not entry.name.startswith(".")]
    calls = [
        entry
        for entry in entries
        if entry.suffix.lower() in (".npz", ".npy") or (entry.is_dir() and entry.name.startswith("test_data_set_"))
    ]
    if not calls:
        raise InputError(f"{folder} holds no .npz or .npy files and no test_data_set_N folders.")
    _check_size(sum(call.stat().st_size for call in calls), folder)
    return sorted(calls, key=_natural_order)


def read_call(path: Path, signature: Signature) -> Feed:
    """One file's arrays, by input name."""
    if path.is_dir():
        return _read_test_data(path, signature)
    if not path.exists():
        raise InputError(f"The samples {path} do not exist.")
    try:
        with path.open("rb") as file:
            start = file.read(6)
            file.seek(0)
            if start == np.lib.format.MAGIC_PREFIX:
                return name_arrays({"arr_0": _read_array(file, path)}, signature)
            if not start.startswith(b"PK"):
                kind = "empty" if not start else "a pickle, which hotlap never opens" if start[0] == 0x80 else "not one"
                raise InputError(f"Samples must be a .npz or .npy file, and {path} is {kind}. Save with numpy.savez.")
            return name_arrays(_read_archive(file, path), signature)
    except InputError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"The samples {path} are damaged or cut off ({brief(error, 100)}).") from error


def name_arrays(arrays: Feed, signature: Signature) -> Feed:
    """Arrays saved without names go to the inputs in order."""
    unnamed = [f"arr_{index}" for index in range(len(arrays))]
    if set(arrays) != set(unnamed) or set(arrays) == set(signature.input_names):
        return arrays
    required = [spec for spec in signature.inputs if not spec.optional]
    if not len(required) <= len(arrays) <= len(signature.inputs):
        raise InputError(
            f"The samples hold {len(arrays)} unnamed array(s), but the model's inputs are "
            f"{quoted(signature.input_names)}. Save one array for each with numpy.savez(file, name=array, ...)."
        )
    return signature.bind(tuple(arrays[name] for name in unnamed), {})


def _read_archive(file: IO[bytes], path: Path) -> Feed:
    with zipfile.ZipFile(file) as archive:
        members = [member for member in archive.infolist() if not member.filename.startswith("__MACOSX/")]
        members = [member for member in members if member.filename.endswith(".npy")]
        if not members:
            raise InputError(f"{path} is an archive with no NumPy arrays in it. Save samples with numpy.savez.")
        _check_size(sum(member.file_size for member in members), path)
        arrays = {}
        for member in members:
            with archive.open(member) as content:
                arrays[member.filename.removesuffix(".npy")] = _read_array(content, path)
        return arrays


def _read_array(file: IO[bytes], path: Path) -> np.ndarray:
    form = np.lib.format
    read_header = form.read_array_header_1_0 if form.read_magic(file) == (1, 0) else form.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise InputError(
            f"{path} holds a pickled object array, which hotlap never opens. "
            "Save plain arrays; calls of different shapes go in a folder, one file each."
        )
    _check_size(math.prod(shape) * dtype.itemsize, path)
    file.seek(0)
    return form.read_array(file, allow_pickle=False)


def _read_test_data(folder: Path, signature: Signature) -> Feed:
    import onnx
    from google.protobuf.message import DecodeError

    files = sorted(folder.glob("input_*.pb"), key=_natural_order)
    if not files or len(files) > len(signature.inputs):
        raise InputError(f"{folder} has {len(files)} input_N.pb files for the inputs {quoted(signature.input_names)}.")
    feed: Feed = {}
    for spec, file in zip(signature.inputs, files, strict=False):
        try:
            if spec.type.startswith("seq"):
                feed[spec.name] = onnx.numpy_helper.to_list(onnx.SequenceProto.FromString(file.read_bytes()))
                continue
            tensor = onnx.load_tensor(file)
            name = tensor.name if tensor.name in signature.input_names else spec.name
            feed[name] = onnx.numpy_helper.to_array(tensor, str(folder))
        except (DecodeError, TypeError, ValueError, KeyError) as error:
            raise InputError(f"{file} is not an ONNX tensor ({brief(error, 100)}).") from error
    return feed


def _check_size(size: int, path: Path) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{path} holds {size / 2**30:,.0f} GiB of samples, and the limit is {MAX_BYTES >> 30} GiB.")


def _natural_order(path: Path) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", path.name)]
