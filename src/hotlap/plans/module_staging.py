"""A module made ready for a plan: studied, exported once, and the export kept in the cache."""

import contextlib
import itertools
import json
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from hotlap import __version__
from hotlap.backends.request import DeviceRequest
from hotlap.errors import CheckError, DeviceError, InputError, brief
from hotlap.files import folder_digests, json_digest, replacing_folder, write_json
from hotlap.model.pytorch.digest import calls_digest, module_digest, weights_digest
from hotlap.model.pytorch.interface import Call, Interface
from hotlap.model.pytorch.isolation import private_copy
from hotlap.model.pytorch.loading import Opened
from hotlap.model.pytorch.study import Study, study_module
from hotlap.model.signature import Signature, ValueSpec
from hotlap.plans.cache import LABEL_FILE, entry_lock
from hotlap.plans.module_export import export_tolerance, judge_within
from hotlap.plans.module_source import ONNX_FILE, PROGRAM_FILE, Live
from hotlap.runtimes import installed_version
from hotlap.settings import cache_root

log = logging.getLogger("hotlap")

FORMAT_VERSION = 1
_NOTE_FILE = "source/not-exported.txt"
_STUDY_SECONDS = 1.0
_ELEMENTS = {"float32": "float", "float64": "double"}


@dataclass(frozen=True)
class Staged:
    name: str
    study: Study
    live: Live
    device: str  # where eager mode runs
    digest: str
    folder: Path
    files: dict[str, str]
    no_onnx: str | None  # why there is no ONNX export
    notes: list[str]

    @property
    def source_model(self) -> str:
        return ONNX_FILE if ONNX_FILE in self.files else _NOTE_FILE

    @property
    def signature(self) -> Signature:
        def spec(name: str, dtype: str, shape: Any) -> ValueSpec:
            return ValueSpec(name, f"tensor({_ELEMENTS.get(dtype, dtype)})", shape)

        interface = self.live.interface
        if self.no_onnx is None:
            from hotlap.model.source import open_source

            outputs = open_source(self.folder / ONNX_FILE).signature.outputs
        else:
            outputs = tuple(map(spec, interface.output_names, interface.output_dtypes, itertools.repeat(None)))
        return Signature(tuple(spec(port.name, port.dtype, list(port.shape)) for port in interface.inputs), outputs)

    def plan_extra(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "interface": self.live.interface.to_json(),
            "writes_inputs": self.study.writes_inputs,
            "device": self.device,
            "weights": weights_digest(self.live.module),
            "stand_ins": [file for file in (ONNX_FILE, PROGRAM_FILE) if file in self.files],
            "machine": torch_machine(self.device),
        }


def torch_machine(device: str) -> dict[str, Any]:
    """What PyTorch's recipes depend on, beyond what every plan does."""
    there = device.startswith("cuda") and (torch.device(device).index or 0) < torch.cuda.device_count()
    return {"torch": str(torch.__version__), "gpu": torch.cuda.get_device_name(device) if there else None}


def eager_device(request: DeviceRequest, home: torch.device) -> str:
    """Where the module is, unless another device that torch can use was asked for."""
    kind, _, number = request.device.partition(":")
    if kind == "cpu":
        return "cpu"
    if kind in ("gpu", "cuda", "rocm") and torch.cuda.is_available():
        if kind == "gpu" and number:
            from hotlap.hardware.detect import chip_for

            ordinals = chip.ordinals if (chip := chip_for(request.device)) else {}
            number = str(ordinals.get("cuda", ordinals.get("hip", "none")))
        number = number or str(home.index if home.type == "cuda" else torch.cuda.current_device())
        if not number.isdigit() or int(number) >= torch.cuda.device_count():
            raise DeviceError(f"torch finds no {request.device} here: it has {torch.cuda.device_count()} GPU(s).")
        return f"cuda:{number}"
    if kind in ("gpu", "igpu", "mps") and torch.backends.mps.is_available():
        return "mps:0"
    return str(home)


def stage(opened: Opened, calls: Sequence[Call], request: DeviceRequest) -> Staged:
    # Running a module may change it, so each step gets a copy.
    digest = module_digest(private_copy(opened.module), calls)
    study = study_module(private_copy(opened.module), calls, seconds=_STUDY_SECONDS)
    device = eager_device(request, study.device)
    versions = [__version__, str(torch.__version__), *map(installed_version, ("onnxscript", "onnxruntime"))]
    key = [FORMAT_VERSION, digest, calls_digest(calls), study.interface.to_json(), device != "cpu", versions]
    folder = cache_root(request.cache_dir) / "exports" / json_digest(key)[:24]
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with entry_lock(folder):
            record = _recall(folder) or _export(opened.name, study, folder, on_gpu=device != "cpu")
    except OSError as error:
        raise InputError(
            f"The cache {folder.parent.parent} cannot be written ({error.strerror}). "
            "Set HOTLAP_CACHE to another folder."
        ) from error
    stored = Interface.from_json(record["interface"], [])
    study = study.narrowed(replace(study.interface, inputs=stored.inputs, limits=stored.limits), None)
    module = opened.module.to(study.portable.device) if study.portable.device != study.device else opened.module
    study = replace(study, module=study.portable.module)  # lets go of the copy on the GPU
    notes = [*opened.notices, *record["notices"]]
    identity = json_digest([key, record["interface"], device, torch_machine(device)])
    live = Live(module, study.interface)
    return Staged(opened.name, study, live, device, identity, folder, record["files"], record["no_onnx"], notes)


def _recall(folder: Path) -> dict[str, Any] | None:
    try:
        record = json.loads((folder / LABEL_FILE).read_bytes())
        if record.pop("checksum") != json_digest(record) or record["files"] != folder_digests(folder, "source"):
            return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    with contextlib.suppress(OSError):
        os.utime(folder)
    return record


def _export(name: str, study: Study, folder: Path, on_gpu: bool) -> dict[str, Any]:
    from hotlap.model.pytorch.conversion import convert
    from hotlap.model.pytorch.programs import write_program

    judge, no_onnx = judge_within(export_tolerance(study)), None
    with replacing_folder(folder) as scratch:
        (scratch / ONNX_FILE).parent.mkdir()
        try:
            study = convert(study, scratch / ONNX_FILE, judge, narrow=True).study
        except CheckError as error:
            no_onnx = str(error)
            (scratch / _NOTE_FILE).write_text(no_onnx + "\n", encoding="utf-8")
        if (no_onnx or on_gpu) and not study.obstacle:
            try:
                write_program(study, scratch / PROGRAM_FILE, judge)
            except OSError:
                raise
            except Exception as error:
                log.debug("No exported program: %s", brief(error))
                (scratch / PROGRAM_FILE).unlink(missing_ok=True)
        record = {
            "model": name,
            "interface": study.interface.to_json(),
            "notices": list(study.notices),
            "no_onnx": no_onnx,
            "files": folder_digests(scratch, "source"),
        }
        write_json(scratch / LABEL_FILE, {**record, "checksum": json_digest(record)})
    return record
