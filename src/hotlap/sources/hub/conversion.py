"""A repository's ONNX file and preprocessing, made once and kept in the cache."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from hotlap.errors import DeviceError, HotlapError, InputError, brief, import_extra
from hotlap.model.dataflow import all_nodes
from hotlap.model.hub import Repository, short_name
from hotlap.model.onnx_file import OnnxFile, read_graph, read_onnx
from hotlap.model.raw.preprocessing import Preprocessing
from hotlap.sources.hub import preprocessing as kept
from hotlap.sources.hub.contents import Contents, read_contents
from hotlap.sources.hub.embedding import add_embedding
from hotlap.system.cache import filled_entry
from hotlap.system.files import file_digest, json_digest
from hotlap.system.runtimes import installed_version, switch_telemetry_off
from hotlap.system.settings import StrPath, cache_root
from hotlap.version import __version__

_VERSION = 1  # raise it when a conversion changes
_FOLDER = "source"
_QUANTISED = {"DequantizeLinear", "DynamicQuantizeLinear", "MatMulInteger", "ConvInteger", "MatMulNBits"}


@dataclass(frozen=True)
class Converted:
    path: Path
    preprocessing: Preprocessing
    notes: list[str]


def convert(
    model: str, cache_dir: StrPath | None, allow_pickle: bool, allow_code: bool, say: Callable[[str], None]
) -> Converted:
    switch_telemetry_off()
    root, repository = cache_root(cache_dir), Repository(model)
    try:
        contents = read_contents(repository, allow_pickle, allow_code)
        if contents.onnx and not _is_full_precision(repository.path(contents.onnx)):
            repository.names.remove(contents.onnx)
            contents = read_contents(repository, allow_pickle, allow_code)
        source = read_onnx(repository.path(contents.onnx)) if contents.onnx else None
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(f"The settings of {model} are not as transformers writes them ({brief(error)}).") from error
    versions = [__version__, *map(installed_version, ("transformers", "tokenizers", "torch", "timm"))]
    digests = {name: file_digest(path) for name, path in repository.used.items()}
    folder = root / "exports" / json_digest([_VERSION, versions, digests, contents.onnx, allow_code])[:24]

    def write(scratch: Path) -> dict[str, Any]:
        say(f"{'Reading' if source else 'Exporting'} {short_name(model)}")
        return _write(contents, source, scratch, allow_code)

    record = filled_entry(folder, write)
    preprocessing = Preprocessing.read(lambda name: (folder / name).read_bytes())
    return Converted(folder / _FOLDER / record["file"], preprocessing, record["notes"])


def _is_full_precision(path: Path) -> bool:
    graph = read_graph(path).graph
    halves = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
    is_half = any(tensor.data_type in halves for tensor in graph.initializer)
    return not is_half and not any(node.op_type in _QUANTISED for node in all_nodes(graph.node))


def _write(contents: Contents, source: OnnxFile | None, folder: Path, allow_code: bool) -> dict[str, Any]:
    (folder / _FOLDER).mkdir()
    address, path = contents.repository.address, folder / _FOLDER / "model.onnx"
    try:
        if source:
            path = source.copy_to(path.parent)
            preprocessing = _preprocessing_for(contents, source, allow_code)
            notes = [f"The source is the repository's own {contents.onnx}."] * contents.has_other_weights
        else:
            import_extra("torch", "torch")
            from hotlap.sources.hub.export import export

            preprocessing, notes = export(contents, path, allow_code)
        if contents.embedding:
            add_embedding(path, contents.embedding)
    except HotlapError:
        raise
    except ImportError as error:
        raise DeviceError(f"{address} needs a package that is missing: {brief(error)}") from error
    except Exception as error:  # the libraries raise every kind, and OSError for a damaged file
        if getattr(error, "errno", None):
            raise
        raise InputError(f"{address} cannot be loaded: {type(error).__name__}: {brief(error)}") from error
    preprocessing.write(folder)
    return {"model": short_name(address), "file": path.name, "notes": notes}


def _preprocessing_for(contents: Contents, source: OnnxFile, allow_code: bool) -> Preprocessing:
    if contents.kind != "text":
        return kept.media_preprocessing(contents)
    shape = next((spec.shape for spec in source.signature.inputs if spec.name == "input_ids"), None)
    length = shape[-1] if shape and isinstance(shape[-1], int) else None
    return kept.text_preprocessing(contents, allow_code, length)[0]
