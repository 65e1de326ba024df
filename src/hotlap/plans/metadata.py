"""What a plan's source says about itself. It is read from the source's own file, so no rewrite can lose it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hotlap.errors import InputError
from hotlap.plans.confinement import outline
from hotlap.plans.plan import Plan
from hotlap.system.files import file_digest

_NO_VERSION = 2**63 - 1  # as ONNX Runtime reports it
_FIRST_TO_OVERRIDE = 4  # before this IR version every initializer was listed as an input


@dataclass(frozen=True)
class Metadata:
    """It reads as ONNX Runtime's ModelMetadata does."""

    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = _NO_VERSION
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class SourceFacts:
    metadata: Metadata = field(default_factory=Metadata)
    initializers: tuple[str, ...] = ()
    can_override: bool = False


def source_file(plan: Plan) -> str | None:
    """The source as ONNX. A module may have no export, and an ExecuTorch program has none."""
    if plan.kind == "onnx":
        return plan.routes[-1].model
    return next((file for file in plan.files if file.startswith("source/") and file.endswith(".onnx")), None)


def source_facts(plan: Plan) -> SourceFacts:
    """Only the graph's file is read, so weights that are stored in pieces are not put together."""
    if not (name := source_file(plan)):
        return SourceFacts()

    def read(folder: Path) -> SourceFacts:
        if not (plan.held.is_untouched(plan.folder, name) or file_digest(folder / name) == plan.files.get(name)):
            raise InputError(f"{plan.folder / name} has changed since it was loaded. Load it again.")
        return _read(folder / name)

    return plan.held.use(plan.folder, [name], read)


def _read(path: Path) -> SourceFacts:
    model = outline(path.read_bytes())
    texts = (model.producer_name, model.graph.name, model.domain, model.doc_string, model.graph.doc_string)
    producer, graph, domain, description, graph_description = map(_text, texts)
    version = model.model_version if model.HasField("model_version") else _NO_VERSION
    custom = {_text(entry.key): _text(entry.value) for entry in model.metadata_props}
    return SourceFacts(
        Metadata(producer, graph, domain, description, graph_description, version, custom),
        tuple(_text(tensor.name) for tensor in model.graph.tensors),
        model.ir_version >= _FIRST_TO_OVERRIDE,
    )


def _text(raw: bytes) -> str:
    return raw.decode(errors="replace")


def write_into(model: Any, metadata: Metadata) -> None:
    """Give an onnx.ModelProto this metadata in place of its own."""
    model.producer_name, model.domain, model.doc_string = metadata.producer_name, metadata.domain, metadata.description
    model.graph.name, model.graph.doc_string = metadata.graph_name or model.graph.name, metadata.graph_description
    model.ClearField("model_version")
    if metadata.version != _NO_VERSION:
        model.model_version = metadata.version
    del model.metadata_props[:]
    for key, value in metadata.custom_metadata_map.items():
        model.metadata_props.add(key=key, value=value)
