"""A tuned generator, in memory and on disk. Its large weights stay the module's, so it is small."""

import json
import tempfile
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hotlap.backends.request import DeviceRequest
from hotlap.backends.threads import thread_count
from hotlap.errors import InputError, brief
from hotlap.generation import MANIFEST
from hotlap.generation.quality import Sample
from hotlap.generation.weights import ModuleWeights
from hotlap.hardware.cpu import cpu_info
from hotlap.native.codegen.targets import available
from hotlap.native.decoder import SOURCE, SOURCE_MASK, STAGES, Decoder, Feed
from hotlap.native.runner import NOT_FOR_THESE_SHAPES
from hotlap.system.files import read_sealed, seal

_VERSION = 1
_PROBED, _LOOSE_SETTINGS = 24, {"transformers_version", "use_cache", "dtype", "architectures", "task_specific_params"}


def machine() -> list[Any]:
    return [cpu_info().name, cpu_info().cores]


def read_stages(folder: Path, names: Iterable[str]) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in names if name in STAGES}


def _write_stages(stages: dict[str, bytes], folder: Path) -> None:
    for name, content in stages.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def open_decoder(model: Any, stages: dict[str, bytes], precisions: dict[str, str], request: DeviceRequest) -> Decoder:
    threads = min(thread_count({}, request), torch.get_num_threads())
    with tempfile.TemporaryDirectory() as folder:
        _write_stages(stages, Path(folder))
        return Decoder(Path(folder), ModuleWeights(model), precisions, available()[0], threads)


def _settings(model: Any) -> dict[str, Any]:
    settings = json.loads(model.config.to_json_string(use_diff=False))
    loose = {name for name in settings if name[0] == "_" or name.endswith("_token_id")} | _LOOSE_SETTINGS
    return {name: value for name, value in settings.items() if name not in loose}


def _probe(model: Any, source_shape: list[int] | None) -> list[float]:
    """Some of the module's logits for made-up tokens. They show a change to its code that its weights do not."""
    random, source = np.random.default_rng(0), {}
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    tokens = random.integers(min(len(each.weight) for each in tables), size=(1, _PROBED))
    if source_shape is not None:
        source[SOURCE] = random.standard_normal((1, *source_shape), np.float32) if source_shape else tokens
        source[SOURCE_MASK] = np.ones((1, source[SOURCE].shape[-1]), np.int64)
    with torch.no_grad():
        logits = Sample.of(tokens[:, : _PROBED // 2], 1, source).logits_of(model)[0].float()
    return logits.log_softmax(-1)[:, tokens[0]].flatten().tolist()


@dataclass(eq=False)
class Generator:
    stages: dict[str, bytes]
    record: dict[str, Any]
    decoder: Decoder
    report: dict[str, Any] = field(init=False)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def __post_init__(self) -> None:
        self.report = self.record["report"] | {"steps": {"fast": 0, "left": {}}}
        self.report |= {"tuned_elsewhere": True} if self.report["machine"] != machine() else {}

    def count(self, reason: str | None) -> None:
        with self._lock:
            steps = self.report["steps"]
            table, key = (steps["left"], reason) if reason else (steps, "fast")
            table[key] = table.get(key, 0) + 1

    @classmethod
    def of(
        cls,
        model: Any,
        stages: dict[str, bytes],
        precisions: dict[str, str],
        decoder: Decoder,
        source: Feed,
        report: dict[str, Any],
    ) -> "Generator":
        shape = list(source[SOURCE].shape[1:] if source[SOURCE].dtype.kind == "f" else ()) if source else None
        record = {"format_version": _VERSION, "precisions": precisions, "report": report, "source_shape": shape}
        return cls(stages, record | {"settings": _settings(model), "probe": _probe(model, shape)}, decoder)

    def save(self, folder: Path) -> None:
        _write_stages(self.stages, folder)
        seal(folder, MANIFEST, self.record)

    @classmethod
    def load(cls, model: Any, folder: Path, request: DeviceRequest) -> "Generator":
        """The caller has compared the weights."""
        if (record := read_sealed(folder, MANIFEST)) is None:
            raise InputError(f"{folder} is damaged, or holds other files than were saved. Copy it again.")
        if record["format_version"] > _VERSION:
            raise InputError(f"{folder} was saved by a newer hotlap. Upgrade, or accelerate the program again.")
        stages, then = read_stages(folder, record.pop("files")), record["settings"]
        if changed := [name for name, value in _settings(model).items() if then.get(name, value) != value]:
            raise InputError(f"The model's {changed[0]} is not what {folder} was made for. Accelerate it again.")
        before, now = np.array(record["probe"]), np.array(_probe(model, record["source_shape"]))
        if not np.abs(now - before).mean() <= max(1e-3, 32 * torch.finfo(model.dtype).eps):
            raise InputError(f"The model computes otherwise than when {folder} was made. Accelerate it again.")
        try:
            return cls(stages, record, open_decoder(model, stages, record["precisions"], request))
        except (*NOT_FOR_THESE_SHAPES, KeyError, TypeError) as error:
            raise InputError(f"{folder} cannot be loaded ({brief(error)}). Accelerate the program again.") from error
