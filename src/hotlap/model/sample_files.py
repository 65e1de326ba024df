"""Reading sample files: .npz, .npy and ONNX test data. Nothing is ever unpickled."""

import contextlib
import math
import re
import zipfile
from pathlib import Path
from typing import IO

import numpy as np

from hotlap.errors import InputError, brief
from hotlap.model.signature import Feed, Signature, quoted
from hotlap.system.limits import available_memory

MAX_BYTES = 8 << 30
"""Of all the arrays, unpacked."""
_ALWAYS_FITS = 64 << 20


def calls_in_folder(folder: Path) -> list[Path]:
    """The files, or test_data_set_N folders, that each hold one call, in natural order."""
    if any(folder.glob("input_*.pb")):
        check_size(_unpacked_size(folder), folder)
        return [folder]
    if not (calls := list(filter(_is_a_call, folder.iterdir()))):
        raise InputError(
            f"{folder} holds no .npz or .npy files and no test_data_set_N folders. Pictures and sound need the "
            "model's processor, so name its Hugging Face folder or hf://owner/repo."
        )
    check_size(sum(map(_unpacked_size, calls)), folder)
    return sorted(calls, key=natural_order)


def _is_a_call(entry: Path) -> bool:
    is_arrays = entry.suffix.lower() in (".npz", ".npy") or (entry.name.startswith("test_data_set_") and entry.is_dir())
    return is_arrays and not entry.name.startswith(".")


def holds_arrays(path: Path) -> bool:
    """Whether a file or a folder is meant as one of the kinds that are read here."""
    if path.is_dir():
        return any(path.glob("input_*.pb")) or any(map(_is_a_call, path.iterdir()))
    if path.suffix.lower() in (".npz", ".npy") or not path.is_file():
        return path.suffix.lower() in (".npz", ".npy")
    with path.open("rb") as file:
        return file.read(6).startswith((np.lib.format.MAGIC_PREFIX, b"PK\x03\x04"))


def read_call(path: Path, signature: Signature) -> Feed:
    """One file's arrays, by input name."""
    return _read_test_data(path, signature) if path.is_dir() else name_arrays(read_arrays(path), signature)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """The arrays of a .npz file or, as "arr_0", that of a .npy file."""
    if not path.exists():
        raise InputError(f"The samples {path} do not exist.")
    if not path.is_file():
        raise InputError(f"The samples {path} are a pipe or a device. Save them as a file.")
    with path.open("rb") as file:
        start = file.read(6)
        file.seek(0)
        if start != np.lib.format.MAGIC_PREFIX and not start.startswith(b"PK"):
            kind = "empty" if not start else "a pickle, which hotlap never opens" if start[0] == 0x80 else "not one"
            raise InputError(f"Samples must be a .npz or .npy file, and {path} is {kind}. Save with numpy.savez.")
        try:
            if start.startswith(b"PK"):
                return _read_archive(file, path)
            return {"arr_0": _read_array(file, path.stat().st_size, path)}
        except InputError:
            raise
        except Exception as error:  # the zip reader, each decompressor and the header's parser have their own kinds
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
        members = _members(archive)
        if not members:
            raise InputError(f"{path} is an archive with no NumPy arrays in it. Save samples with numpy.savez.")
        check_size(sum(member.file_size for member in members), path)
        arrays = {}
        for member in members:
            with archive.open(member) as content:
                arrays[member.filename.removesuffix(".npy")] = _read_array(content, member.file_size, path)
        return arrays


def _members(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    return [m for m in archive.infolist() if m.filename.endswith(".npy") and not m.filename.startswith("__MACOSX/")]


def _unpacked_size(call: Path) -> int:
    if call.is_dir():
        return sum(file.stat().st_size for file in call.glob("input_*.pb"))
    if not call.is_file():
        return 0
    with contextlib.suppress(Exception), zipfile.ZipFile(call) as archive:  # reading it says what is wrong
        return sum(member.file_size for member in _members(archive))
    return call.stat().st_size


def _read_array(file: IO[bytes], stored_size: int, path: Path) -> np.ndarray:
    form = np.lib.format
    read_header = form.read_array_header_1_0 if form.read_magic(file) == (1, 0) else form.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise InputError(
            f"{path} holds a pickled object array, which hotlap never opens. "
            "Save plain arrays; calls of different shapes go in a folder, one file each."
        )
    # An axis or an element of no size would let the others be any size at all.
    check_size(math.prod(max(abs(size), 1) for size in shape) * max(dtype.itemsize, 1), path)
    if (needed := file.tell() + math.prod(shape) * dtype.itemsize) > stored_size:
        raise EOFError(f"{stored_size:,} of {needed:,} bytes")
    file.seek(0)
    return form.read_array(file, allow_pickle=False)


def _read_test_data(folder: Path, signature: Signature) -> Feed:
    import onnx
    from google.protobuf.message import DecodeError

    files = sorted(folder.glob("input_*.pb"), key=natural_order)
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
        except (DecodeError, TypeError, ValueError, KeyError, onnx.checker.ValidationError) as error:
            raise InputError(f"{file} is not an ONNX tensor ({brief(error, 100)}).") from error
    return feed


def check_size(size: int, path: Path | str) -> None:
    amount = f"{min(size, 1 << 90) / 2**30:,.1f} GiB of samples"
    if size > MAX_BYTES:
        raise InputError(f"{path} holds {amount}, and the limit is {MAX_BYTES >> 30} GiB. Use fewer.")
    if size > _ALWAYS_FITS and size > (free := available_memory()):
        raise InputError(f"{path} holds {amount}, and {free / 2**30:.1f} GiB of memory is free. Use fewer.")


def natural_order(path: Path) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", path.name)]
