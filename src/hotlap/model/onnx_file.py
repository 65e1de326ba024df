"""An ONNX file as the user gave it: found, read, checked and fingerprinted."""

import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

import onnx
from google.protobuf.message import DecodeError

from hotlap.errors import InputError, brief
from hotlap.model import hub
from hotlap.model.dataflow import GraphFacts, all_nodes, read_facts, subgraphs
from hotlap.model.signature import Signature, ValueSpec
from hotlap.system.files import file_digest, json_digest, replacing_folder
from hotlap.system.settings import StrPath

_PROTOBUF_LIMIT = 2**31
_IMPOSTORS = {
    b"version https://git-lfs": "a Git LFS pointer, not the model. Fetch the model with `git lfs pull`",
    b"<!doctype": "a web page, not an ONNX model. Download the raw file",
    b"<html": "a web page, not an ONNX model. Download the raw file",
    b"<?xml": "an XML file, not an ONNX model",
    b"pk\x03\x04": "a zip archive, such as a PyTorch checkpoint or a .npz file, not an ONNX model",
    b"\x1f\x8b": "a gzip archive, not an ONNX model. Unpack it first",
    b"\x93numpy": "a NumPy array, not an ONNX model",
    b"{": "a JSON file, not an ONNX model",
}


@dataclass(frozen=True)
class OnnxFile:
    path: Path
    """Never resolved: external weights lie beside a symbolic link, not beside its target."""
    weight_files: tuple[str, ...]
    signature: Signature
    facts: GraphFacts
    ir_version: int
    opset: int

    @property
    def files(self) -> list[Path]:
        return [self.path, *(self.path.parent / name for name in self.weight_files)]

    @cached_property
    def digest(self) -> str:
        return _digest(self.files)

    def copy_to(self, folder: Path) -> Path:
        """Copy the model and its weights as plain files, which every runtime accepts. Returns the model's path."""
        target = folder / self.copy_name
        for origin, copy in zip(self.files, [target, *(folder / name for name in self.weight_files)], strict=True):
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(origin, copy)
        return target

    def ensure_copy(self, folder: Path) -> None:
        """Leave a copy in `folder` that matches the digest, whatever was there before."""

        def matches(where: Path) -> bool:
            files = [where / name for name in (self.copy_name, *self.weight_files)]
            return all(file.is_file() for file in files) and _digest(files) == self.digest

        if not matches(folder):
            with replacing_folder(folder) as scratch:
                self.copy_to(scratch)
                if not matches(scratch):
                    raise InputError(f"{self.path} changed while it was being read. Try again.")

    @property
    def copy_name(self) -> str:
        return "source.onnx" if "model.onnx" in self.weight_files else "model.onnx"


def _digest(files: list[Path]) -> str:
    return json_digest([file_digest(file) for file in files])


def read_onnx(model: StrPath, fetch: Callable[[str], Path] | None = None) -> OnnxFile:
    """Read an ONNX path or an hf:// address. `fetch` puts a weights file of the given name beside it."""
    text = os.fspath(model)
    if (address := hub.meant_address(text)) and not Path(text).exists():
        raise InputError(f"The model {text} does not exist as a file. For the one on Hugging Face, write {address}")
    path = hub.download(text) if text.startswith(hub.SCHEME) else Path(text).expanduser().absolute()
    proto = read_graph(path)
    weights = _weight_files(proto, path)
    for name, needed in weights.items():
        if text.startswith(hub.SCHEME):
            file = hub.download(text, beside=name)
        else:
            file = fetch(name) if fetch else path.parent / name
        if not file.is_file():
            raise InputError(f"{path.name} keeps its weights in {name}, which is missing from {path.parent}.")
        if file.stat().st_size < needed:
            raise InputError(f"The weights file {file} is cut off: {file.stat().st_size:,} of {needed:,} bytes.")
    try:
        signature, facts = _read_signature(proto.graph), read_facts(proto)
    except (IndexError, ValueError, RuntimeError, onnx.checker.ValidationError) as error:
        raise InputError(f"{path.name} is not a valid ONNX model: {_flaw(path, error)}") from error
    opset = max((entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")), default=0)
    return OnnxFile(path, tuple(sorted(weights)), signature, facts, proto.ir_version, opset)


def _flaw(path: Path, symptom: Exception) -> str:
    try:
        onnx.checker.check_model(path)
    except onnx.checker.ValidationError as error:
        return brief(error)
    return brief(symptom)


def read_graph(path: Path) -> onnx.ModelProto:
    """The model without its external weights, or an error that says what the file is instead."""
    if path.is_dir():
        raise InputError(f"{path} is a folder, and neither an ONNX file nor a plan.")
    if not path.exists():
        raise InputError(f"The model {path} does not exist.")
    if path.suffix.lower() == ".safetensors":
        raise InputError(f"{path} holds only weights. Name the folder that also has its config.json: {path.parent}")
    with path.open("rb") as file:
        start = file.read(64).removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for mark, kind in _IMPOSTORS.items():
        if start.startswith(mark):
            raise InputError(f"{path} is {kind}.")
    if start[4:8] == b"ortm":
        raise InputError(f"{path} is in ONNX Runtime's own format. Give the .onnx file that it was converted from.")
    if not path.stat().st_size:
        raise InputError(f"{path} is empty.")
    if path.stat().st_size >= _PROTOBUF_LIMIT:
        raise InputError(f"{path} is over 2 GB, which no ONNX file can be. Save its weights as external data.")
    try:
        proto = onnx.ModelProto.FromString(path.read_bytes())
    except DecodeError as error:
        raise InputError(f"{path} is not an ONNX model, or it is cut off or damaged.") from error
    if not proto.graph.output or (proto.ir_version >= 3 and not proto.opset_import):
        raise InputError(f"{path} is not an ONNX model, or it is cut off: it lacks outputs or an opset.")
    return proto


def _tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from proto.graph.initializer
    for nodes in (proto.graph.node, *(function.node for function in proto.functions)):
        for node in all_nodes(nodes):
            for graph in subgraphs(node):
                yield from graph.initializer
            for attribute in node.attribute:
                yield from (attribute.t, *attribute.tensors)
    for sparse in proto.graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)


def _weight_files(proto: onnx.ModelProto, path: Path) -> dict[str, int]:
    """Each external file, with the least size that it must have."""
    files: dict[str, int] = {}
    for tensor in _tensors(proto):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            entry = {pair.key: pair.value for pair in tensor.external_data}
            location = PurePosixPath(entry.get("location", "").replace("\\", "/"))
            if location.is_absolute() or ".." in location.parts or ":" in str(location) or not location.parts:
                raise InputError(f"{path.name} names weights outside its own folder ({location}), which ONNX forbids.")
            end = int(entry.get("offset") or 0) + int(entry.get("length") or 0)
            files[str(location)] = max(end, files.get(str(location), 0))
    return files


def _read_signature(graph: onnx.GraphProto) -> Signature:
    constants = {tensor.name for tensor in graph.initializer} | {s.values.name for s in graph.sparse_initializer}
    return Signature(
        inputs=tuple(_spec(value) for value in graph.input if value.name not in constants),
        outputs=tuple(_spec(value) for value in graph.output),
        defaults=tuple(_spec(value) for value in graph.input if value.name in constants),
    )


def _spec(value: onnx.ValueInfoProto) -> ValueSpec:
    def element(code: int) -> str:
        return onnx.TensorProto.DataType.Name(code or onnx.TensorProto.FLOAT).lower()

    def read(kind: onnx.TypeProto) -> tuple[str, list[int | str | None] | None]:
        for container, label in (("sequence_type", "seq"), ("optional_type", "optional")):
            if kind.HasField(container):
                inner, shape = read(getattr(kind, container).elem_type)
                return f"{label}({inner})", shape
        if kind.HasField("map_type"):
            return f"map({element(kind.map_type.key_type)},{read(kind.map_type.value_type)[0]})", None
        sparse = kind.HasField("sparse_tensor_type")
        tensor = kind.sparse_tensor_type if sparse else kind.tensor_type
        axes = [
            axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else axis.dim_param or None
            for axis in tensor.shape.dim
        ]
        return f"{'sparse_' * sparse}tensor({element(tensor.elem_type)})", axes if tensor.HasField("shape") else None

    return ValueSpec(value.name, *read(value.type))
