"""The files that a named model is stored in."""

import mmap
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from hotlap.errors import InputError
from hotlap.model.pytorch import is_module, split_reference
from hotlap.system.permissions import OWNER, readers_of


def is_in_memory(model: Any) -> bool:
    """Whether it is an ONNX model's bytes, or a ModelProto. Imports nothing."""
    name = getattr(getattr(type(model), "DESCRIPTOR", None), "full_name", None)
    return isinstance(model, bytes | bytearray | memoryview) or name == "onnx.ModelProto"


def is_self_contained(path: Path) -> bool:
    """An ONNX file that names no external weights need not be parsed here, which would double the time to load it."""
    if path.suffix.lower() != ".onnx" or not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(b"location") < 0  # the key under which a tensor names its file


def source_readers(model: Any, *others: Any) -> int:
    """Who may read all of a model's files, and `others`, such as its weights. What is no path limits nothing.

    An ONNX model in memory may have been decrypted, so it is its owner's alone.
    """
    if is_in_memory(model):
        return OWNER
    paths = [Path(other).expanduser() for other in others if isinstance(other, str | os.PathLike)]
    # An index stands for its shards, which lie beside it.
    paths += [shard for path in paths if path.suffix == ".json" for shard in path.parent.glob("*-of-*")]
    if isinstance(model, str | os.PathLike):
        reference = split_reference(os.fspath(model))
        if reference and not reference[0].endswith(".py"):  # an installed package's
            return readers_of(*paths)
        paths.append(path := Path(reference[0] if reference else model).expanduser())
        if path.is_file() and not is_module(model) and not is_self_contained(path):
            from hotlap.model.onnx_file import read_onnx

            with suppress(InputError):  # a .pte has no other files
                paths += read_onnx(path).files
    return readers_of(*paths)
