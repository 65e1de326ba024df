"""Keeping a plan, which may come from anywhere, from naming anything outside its own folder."""

import functools
import mmap
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from hotlap.errors import InputError

_HUB_REPOSITORY = re.compile("(models|datasets|spaces)--")

# The fields of onnx.proto that lead to a file's name, a tensor's bytes or the metadata, as (number, type).
# * marks a repeated one.
_WAYS_TO_A_FILE = {
    "Model": {
        **{"graph": (7, "Graph"), "functions": (25, "*Function"), "metadata_props": (14, "*Entry")},
        **{"ir_version": (1, "INT64"), "producer_name": (2, "BYTES"), "domain": (4, "BYTES")},
        **{"model_version": (5, "INT64"), "doc_string": (6, "BYTES")},
    },
    "Function": {"nodes": (7, "*Node"), "attributes": (11, "*Attribute")},
    "Graph": {
        **{"nodes": (1, "*Node"), "tensors": (5, "*Tensor"), "sparse": (15, "*Sparse")},
        **{"name": (2, "BYTES"), "doc_string": (10, "BYTES")},
    },
    "Node": {"attributes": (5, "*Attribute")},
    "Attribute": {
        **{"name": (1, "BYTES"), "number": (3, "INT64"), "text": (4, "BYTES"), "t": (5, "Tensor"), "g": (6, "Graph")},
        **{"tensors": (10, "*Tensor"), "graphs": (11, "*Graph"), "sparse": (22, "Sparse"), "sparses": (23, "*Sparse")},
    },
    "Sparse": {"values": (1, "Tensor"), "indices": (2, "Tensor")},
    "Tensor": {
        **{"dims": (1, "*INT64"), "float_data": (4, "BYTES"), "name": (8, "BYTES"), "raw_data": (9, "BYTES")},
        **{"external_data": (13, "*Entry"), "data_location": (14, "INT32")},
    },
    "Entry": {"key": (1, "BYTES"), "value": (2, "BYTES")},
}


def check_name(folder: Path, name: str) -> None:
    """Raise unless the name, and any link on the way to it, stays within the folder."""
    if {"..", ".", ""} & set(name.split("/")) or re.search(r"[\\:\0]", name):
        raise not_its_own(folder, name)
    try:
        target, home = (folder / name).resolve(), folder.resolve()
    except (OSError, RuntimeError, ValueError):  # a loop of links, or a name that no file can have
        raise not_its_own(folder, name) from None
    if not any(map(target.is_relative_to, [home, *_blob_folders(home)])):
        raise InputError(f"In the plan {folder}, {name} is a link out of it. If you trust it, copy it with cp -rL.")


def _blob_folders(folder: Path) -> list[Path]:
    """Where the files of a Hugging Face snapshot lie: with its repository, or in the store that the cache shares.

    They are not resolved, so a `blobs` that is itself a link leads nowhere.
    """
    repositories = [parent.parent for parent in folder.parents if parent.name == "snapshots"]
    caches = [repository.parent for repository in repositories if _HUB_REPOSITORY.match(repository.name)]
    return [place / "blobs" for place in (*repositories, *caches)]


def not_its_own(folder: Path, name: str) -> InputError:
    return InputError(f"The plan {folder} names a file that is not its own: {name[:200]!r}")


def files_named_by(path: Path, name: str) -> list[str]:
    """The other files that the model at `path`, called `name` in its plan, would have a runtime read."""
    home = PurePosixPath(name).parent
    named = [path.with_suffix(".bin").name] if path.suffix.lower() == ".xml" or path.name == "model.json" else []
    named += _external_files(path)
    return [str(home / file.replace("\\", "/")) for file in named]


def _external_files(path: Path) -> list[str]:
    with path.open("rb") as file:
        if not path.stat().st_size:
            return []
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if content.find(b"location") < 0 and content.find(b"ep_cache_context") < 0:
                return []
            names = [name for message in _messages_of(content[:]) for name in _names_in(message)]
    return [name.decode(errors="replace") for name in dict.fromkeys(names)]


def tensors_in(content: bytes) -> Iterator[Any]:
    """Those of an ONNX file, in the order in which protobuf writes them."""
    return (message for message in _messages_of(content) if message.DESCRIPTOR.name == "Tensor")


def outline(content: bytes) -> Any:
    """An ONNX file, with only the fields above."""
    return _model_class().FromString(content)


def _messages_of(content: bytes) -> Iterator[Any]:
    from google.protobuf.message import DecodeError

    try:
        return _messages_in(outline(content))
    except DecodeError:  # not ONNX, so no runtime will read it as that
        return iter(())


def _names_in(message: Any) -> Iterator[bytes]:
    kind = message.DESCRIPTOR.name
    if kind == "Tensor":
        yield from (
            entry.value for entry in message.external_data if entry.key == b"location" and message.data_location
        )
    if kind == "Node" and any(each.name == b"embed_mode" and not each.number for each in message.attributes):
        yield from (each.text for each in message.attributes if each.name == b"ep_cache_context" and each.text)


def _messages_in(message: Any) -> Iterator[Any]:
    yield message
    kind = message.DESCRIPTOR.name
    for field, value in message.ListFields() if kind != "Tensor" else ():  # listing would copy a tensor's bytes
        if field.message_type:
            for item in value if _WAYS_TO_A_FILE[kind][field.name][1].startswith("*") else [value]:
                yield from _messages_in(item)


@functools.cache
def _model_class() -> Any:
    """Just enough of ONNX's schema: importing the onnx package would add half again to the time that a load takes."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    schema, types = descriptor_pb2.FileDescriptorProto(name="files.proto"), descriptor_pb2.FieldDescriptorProto
    for message, fields in _WAYS_TO_A_FILE.items():
        entry = schema.message_type.add(name=message)
        for name, (number, kind) in fields.items():
            label = types.LABEL_REPEATED if kind.startswith("*") else types.LABEL_OPTIONAL
            if scalar := getattr(types, f"TYPE_{kind.removeprefix('*')}", None):
                entry.field.add(name=name, number=number, label=label, type=scalar)
            else:
                entry.field.add(name=name, number=number, label=label, type_name=kind.removeprefix("*"))
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model"))
