"""A module made ready for a plan: studied, exported once, and the export kept in the cache."""

import contextlib
import itertools
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from hotlap.backends.pytorch import devices
from hotlap.backends.request import DeviceRequest
from hotlap.errors import CheckError, DeviceError, brief
from hotlap.measure.exports import export_tolerance, judge_within
from hotlap.model.onnx_file import OnnxFile, read_onnx
from hotlap.model.pytorch.digest import calls_digest, module_digest, weights_digest
from hotlap.model.pytorch.fingerprint import fingerprint
from hotlap.model.pytorch.interface import Call, Interface
from hotlap.model.pytorch.isolation import private_copy, seeded
from hotlap.model.pytorch.loading import Opened
from hotlap.model.pytorch.profile import ModuleProfile, profile_module
from hotlap.model.signature import Signature, ValueSpec
from hotlap.plans.carried_code import record_classes
from hotlap.plans.module.eager import FORMAT_VERSION, ONNX_FILE, PROGRAM_FILE, Live
from hotlap.sources.module.device_form import at_first_opset, for_the_device
from hotlap.system import trust
from hotlap.system.cache import LABEL_FILE, recall, writing_entry
from hotlap.system.files import json_digest, replacing_folder, seal
from hotlap.system.permissions import OWNER
from hotlap.system.pinned import PinnedFiles
from hotlap.system.runtimes import import_runtime, installed_version
from hotlap.system.settings import cache_root
from hotlap.version import __version__

log = logging.getLogger("hotlap")

_NOTE_FILE = "source/not-exported.txt"
_STUDY_SECONDS = 0.25
_CHECKS_VERSION = 2  # raise it when the checks grow stricter, so that exports which passed the old ones are made again
_WRITES_INPUTS = "The module writes into its input, so its calls run in eager mode. Have forward work on a clone."
_ELEMENTS = {"float32": "float", "float64": "double"}


@dataclass(frozen=True)
class ExportedModule:
    name: str
    profile: ModuleProfile
    live: Live
    device: str  # where eager mode runs
    gpu: str | None  # where PyTorch's GPU recipes run
    digest: str
    folder: Path
    files: dict[str, str]
    held: PinnedFiles  # the cache may be cleared while a search waits
    no_onnx: str | None  # why there is no ONNX export
    notes: list[str]
    unused_weights: list[str]
    provisional: bool  # another attempt may give more: time, memory or a package was lacking

    @property
    def source_model(self) -> str:
        return ONNX_FILE if ONNX_FILE in self.files else _NOTE_FILE

    @property
    def stand_ins(self) -> list[str]:
        return [file for file in (ONNX_FILE, PROGRAM_FILE) if file in self.files]

    @cached_property
    def onnx(self) -> OnnxFile | None:
        return None if self.no_onnx else read_onnx(self.folder / ONNX_FILE)

    @property
    def signature(self) -> Signature:
        def spec(name: str, dtype: str, shape: Any) -> ValueSpec:
            return ValueSpec(name, f"tensor({_ELEMENTS.get(dtype, dtype)})", shape)

        interface = self.live.interface
        if self.onnx:
            outputs = self.onnx.signature.outputs
        else:
            outputs = tuple(map(spec, interface.output_names, interface.output_dtypes, itertools.repeat(None)))
        return Signature(tuple(spec(port.name, port.dtype, list(port.shape)) for port in interface.inputs), outputs)

    def plan_extra(self) -> dict[str, Any]:
        extra = {
            "version": FORMAT_VERSION,
            "interface": self.live.interface.to_json(),
            "writes_inputs": self.profile.writes_inputs,
            "finite_inputs": list(self.profile.finite_inputs),
            "device": self.device,
            "gpu": self.gpu,
            "weights": weights_digest(self.live.module, self.unused_weights),
            "unused_weights": self.unused_weights,
            "fingerprint": fingerprint(private_copy(self.live.module), self.live.interface, self.profile.inputs[0]),
            "stand_ins": self.stand_ins,
            "machine": devices.describe(self.gpu),
        }
        record_classes(extra)
        return extra


def stage(
    opened: Opened,
    calls: Sequence[Call],
    request: DeviceRequest,
    before_export: Callable[[str], None] | None = None,
    *,
    check_all: bool = False,
    one_shape: bool = False,
    deadline: float = math.inf,
) -> ExportedModule:
    """`before_export` is told eager mode's device, unless the export is in the cache.

    Without `check_all`, the export is checked on the samples that run in a quarter of a second, and on a few at least.
    Steps that would end after `deadline`, by time.monotonic, are left out: at worst, the export itself.
    """
    # Running a module may change it, so each step gets a copy.
    seconds = math.inf if check_all else min(_STUDY_SECONDS, (deadline - time.monotonic()) / 20)
    profile = profile_module(private_copy(opened.module), calls, seconds=seconds)
    profile, opsets = for_the_device(profile, request, one_shape)
    with seeded(0) if profile.portable.seed is not None else contextlib.nullcontext():
        digest = module_digest(private_copy(opened.module), calls)
    device, gpu = devices.eager_device(request, profile.device), devices.requested_gpu(request, profile.device)
    wants_onnx = device == "cpu" or _has_gpu_provider()
    versions = [__version__, str(torch.__version__), *map(installed_version, ("onnxscript", "onnxruntime"))]
    key = [
        FORMAT_VERSION,
        _CHECKS_VERSION,
        check_all,
        opsets,
        digest,
        calls_digest(calls),
        profile.interface.to_json(),
        device != "cpu",
        wants_onnx,
        versions,
    ]
    folder = cache_root(request.cache_dir) / "exports" / json_digest(key)[:24]
    with writing_entry(folder):
        if not (record := _recall(folder)) and before_export:
            before_export(device)
        record = record or _export(opened.name, profile, folder, wants_onnx, device != "cpu", deadline, opsets)
        held = PinnedFiles()
        held.hold(folder, record["files"])
    stored = Interface.from_json(record["interface"], [])
    profile = profile.narrowed(replace(profile.interface, inputs=stored.inputs, limits=stored.limits), None)
    module = opened.module.to(profile.portable.device) if profile.portable.device != profile.device else opened.module
    profile = replace(profile, module=profile.portable.module)  # lets go of the copy on the GPU
    notes = [*opened.notices, *record["notices"], *[_WRITES_INPUTS] * profile.writes_inputs]
    outcome = [record["interface"], sorted(record["files"])]  # a search without the export is another search
    return ExportedModule(
        name=opened.name,
        profile=profile,
        live=Live(module, profile.interface),
        device=device,
        gpu=gpu,
        digest=json_digest(
            [key, outcome, str(profile.device), device, devices.describe(gpu), gpu and request.choice.memory]
        ),
        folder=folder,
        files=record["files"],
        held=held,
        no_onnx=record["no_onnx"],
        notes=notes,
        unused_weights=record.get("unused_weights", []),
        provisional=record["provisional"],
    )


def _has_gpu_provider() -> bool:
    built_in = import_runtime("onnxruntime").get_available_providers()
    return bool(set(built_in) - {"CPUExecutionProvider", "AzureExecutionProvider"})


def _recall(folder: Path) -> dict[str, Any] | None:
    if not (record := recall(folder)) or record["provisional"]:
        return None
    return None if PROGRAM_FILE in record["files"] and not trust.is_recorded(record["files"][PROGRAM_FILE]) else record


def _export(
    name: str, profile: ModuleProfile, folder: Path, wants_onnx: bool, on_gpu: bool, deadline: float, opsets: list[int]
) -> dict[str, Any]:
    from hotlap.model.pytorch.checking import OutOfTime, require_time
    from hotlap.model.pytorch.conversion import CAPTURE_SECONDS, convert
    from hotlap.model.pytorch.exporters import is_repairable
    from hotlap.model.pytorch.programs import write_program
    from hotlap.model.pytorch.unused import unused_weights

    judge, no_onnx, provisional = judge_within(export_tolerance(profile)), None, False
    with replacing_folder(folder, OWNER) as scratch:
        (scratch / ONNX_FILE).parent.mkdir()
        try:
            if not wants_onnx:
                raise CheckError("The module runs on a GPU, and this build of ONNX Runtime has no GPU provider.")
            converted = at_first_opset(
                opsets, partial(convert, profile, scratch / ONNX_FILE, judge, narrow=True, deadline=deadline)
            )
            profile, provisional = converted.profile, converted.cut_short
        except (CheckError, DeviceError) as error:
            provisional = isinstance(error, DeviceError)
            deadline = 0 if isinstance(error, OutOfTime) else deadline  # a program takes as long
            for unchecked in (scratch / ONNX_FILE).parent.iterdir():
                unchecked.unlink()
            no_onnx = str(error)
            (scratch / _NOTE_FILE).write_text("The module has no ONNX export. The report says why.\n", encoding="utf-8")
        if (no_onnx or on_gpu) and not profile.obstacle:
            try:
                require_time(deadline, 2 * CAPTURE_SECONDS)
                write_program(profile, scratch / PROGRAM_FILE, judge)
            except OSError:
                raise
            except Exception as error:
                provisional |= is_repairable(error)
                log.debug("No exported program: %s", brief(error))
                (scratch / PROGRAM_FILE).unlink(missing_ok=True)
        record = {
            "model": name,
            "interface": profile.interface.to_json(),
            "notices": list(profile.notices),
            "no_onnx": no_onnx,
            "unused_weights": [] if no_onnx else unused_weights(profile, scratch / ONNX_FILE),
            "provisional": provisional,
        }
        return seal(scratch, LABEL_FILE, record)
