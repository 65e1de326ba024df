"""What a repository holds, judged from its small files, before any weights are fetched."""

import logging
import re
from dataclasses import dataclass, replace
from typing import Any

from hotlap.errors import InputError
from hotlap.model.hub import CONFIG, SCHEME, Repository
from hotlap.plans.confinement import files_named_by
from hotlap.sources.hub.embedding import Embedding, read_embedding

log = logging.getLogger("hotlap")

_GENERATES = re.compile(r"(ForCausalLM|LMHeadModel|ConditionalGeneration|EncoderDecoderModel|ForTextToSpeech)$")
_OWN_ONNX = ("onnx/model.onnx", "model.onnx")
_WEIGHTS = re.compile(r"model(-[^/]+)?\.safetensors|pytorch_model(-[^/]+)?\.bin")
_LOWER_PRECISION = re.compile(r"quant|int\d|fp\d?[468]|bf16|bnb|_q\d|_o4|half", re.IGNORECASE)
_OF_A_TOKENIZER = re.compile(r"(tokenizer|vocab|merges|special_tokens|added_tokens)[^/]*\.(json|txt)|[^/]+\.model")


@dataclass(frozen=True)
class Contents:
    repository: Repository
    config: dict[str, Any]
    kind: str
    """Of its samples."""
    processor: dict[str, Any]
    embedding: Embedding | None
    onnx: str | None
    """Its own file at full precision. Without one, it is exported."""
    weights: list[str]
    runs_code: bool

    @property
    def is_timm(self) -> bool:
        return _is_timm(self.config)

    @property
    def is_pickled(self) -> bool:
        return any(name.endswith(".bin") for name in self.weights)

    @property
    def has_other_weights(self) -> bool:
        return any(name.endswith((".safetensors", ".bin")) and "/" not in name for name in self.repository.names)

    @property
    def classes(self) -> list[str]:
        names = self.config.get("id2label") or self.config.get("label_names") or []
        if isinstance(names, dict):
            names = [names.get(str(at), "") for at in range(len(names))]
        return [] if self.embedding else list(map(str, names))


def read_contents(repository: Repository, allow_pickle: bool, allow_code: bool) -> Contents:
    """It leaves every file that the model is made from in `repository.used`."""
    config, address = repository.document(CONFIG), repository.address
    processor = repository.document("preprocessor_config.json")
    parts = {} if processor else repository.document("processor_config.json")
    processor = processor or parts.get("image_processor") or parts.get("feature_extractor") or {}
    embedding, architecture = read_embedding(repository, allow_pickle), architecture_of(config)
    if not embedding and is_generating(config):
        raise InputError(
            f"{address} is a {architecture}, which generates its answer step by step, so it has no plan of its own. "
            "Load it with transformers, and speed it up with hotlap.accelerate: see docs/generation.md. "
            "`hotlap bench` times it by this name."
        )
    if "text_config" in config and {"vision_config", "audio_config"} & config.keys():
        raise InputError(f"{address} takes two kinds of input at once. Tune one of its halves, as a module.")
    kind = "sound" if "sampling_rate" in processor else "pictures" if processor or _is_timm(config) else "text"
    if kind == "text" and not has_tokenizer(repository):
        raise InputError(f"{address} has no tokenizer or processor. Save that beside the model, with save_pretrained.")
    onnx = None if _is_timm(config) else _own_onnx(repository)
    if onnx and _has_newer_weights(repository, onnx):
        log.warning("The weights in %s are newer than its %s, so they are used instead.", address, onnx)
        onnx = None
    if onnx:
        for name in files_named_by(repository.path(onnx), onnx):
            repository.path(name)
        return Contents(repository, config, kind, processor, embedding, onnx, [], runs_code=False)
    return replace(
        read_weights(repository, allow_pickle, allow_code), kind=kind, processor=processor, embedding=embedding
    )


def read_weights(repository: Repository, allow_pickle: bool, allow_code: bool) -> Contents:
    """Only what loading the model itself takes."""
    config, address = repository.document(CONFIG), repository.address
    if (runs_code := "auto_map" in config) and not allow_code:
        raise InputError(
            f"{address} is defined by its own Python code, which hotlap runs only if asked. "
            "If you trust its maker, add --allow-code (allow_code=True)."
        )
    if "quantization_config" in config:
        raise InputError(f"{address} holds quantised weights. Name the repository that it was made from.")
    weights = _weights(repository, allow_pickle)
    for name in (*weights, *(name for name in repository.names if runs_code and name.endswith(".py"))):
        repository.path(name)
    if "generation_config.json" in repository.names and is_generating(config):
        repository.path("generation_config.json")
    return Contents(repository, config, "text", {}, None, None, weights, runs_code)


def has_tokenizer(repository: Repository) -> bool:
    """Its files are fetched."""
    return bool([repository.path(name) for name in repository.names if _OF_A_TOKENIZER.fullmatch(name)])


def is_generating(config: dict[str, Any]) -> bool:
    architecture = architecture_of(config)
    is_bare_pair = config.get("is_encoder_decoder") and re.search(r"(?<!Encoder)Model$", architecture)
    return bool(_GENERATES.search(architecture) or is_bare_pair)


def architecture_of(config: dict[str, Any]) -> str:
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def _is_timm(config: dict[str, Any]) -> bool:
    return "architecture" in config and "architectures" not in config


def _own_onnx(repository: Repository) -> str | None:
    if usual := [name for name in _OWN_ONNX if name in repository.names]:
        return usual[0]
    files = [name for name in repository.names if name.endswith(".onnx") and not _LOWER_PRECISION.search(name)]
    # Beside weights, a file of another name could be any part of the model, or any version.
    has_weights = any(name.endswith(".safetensors") for name in repository.names)
    return files[0] if len(files) == 1 and not has_weights else None


def _has_newer_weights(repository: Repository, onnx: str) -> bool:
    """save_pretrained leaves an earlier export in place. On the hub, a file's time is only that of its download."""
    if repository.address.startswith(SCHEME):
        return False
    exported = (repository.folder / onnx).stat().st_mtime
    weights = filter(_WEIGHTS.fullmatch, repository.names)
    return any((repository.folder / name).stat().st_mtime > exported for name in weights)


def _weights(repository: Repository, allow_pickle: bool) -> list[str]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if name not in repository.names and f"{name}.index.json" not in repository.names:
            continue
        if name.endswith(".bin") and not allow_pickle:
            raise InputError(
                f"{repository.address} keeps its weights only in a pickle, {name}, which can run code. "
                "If you trust its maker, add --allow-pickle (allow_pickle=True)."
            )
        if name in repository.names:
            return [name]
        shards = sorted(set(map(str, repository.document(f"{name}.index.json").get("weight_map", {}).values())))
        if strays := [shard for shard in shards if not shard.endswith(name[name.rindex(".") :])]:
            raise InputError(f"{name}.index.json of {repository.address} names a file of another kind: {strays[0]}")
        return shards
    others = [name for name in repository.names if name.endswith(".onnx")]
    hint = f" To tune one of its files as it is, name it: {repository.address}/{others[0]}" if others else ""
    raise InputError(f"{repository.address} has no model.safetensors and no model.onnx at full precision.{hint}")
