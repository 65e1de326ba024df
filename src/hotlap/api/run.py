"""Running a model over a file of samples, here or on a target."""

import logging
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hotlap.backends.request import DeviceRequest
from hotlap.errors import DeviceError, InputError
from hotlap.executors.opening import device_facts
from hotlap.hardware.power import power_mode
from hotlap.model.raw.samples import RawSamples
from hotlap.model.results import join_results
from hotlap.model.samples import Samples, read_samples
from hotlap.plans.model import Model
from hotlap.remote.job import RESULTS, Job, perform
from hotlap.remote.runner_lookup import with_runner
from hotlap.remote.shipping import add_model, add_samples
from hotlap.remote.target import Remote
from hotlap.remote.workspace import open_workspace
from hotlap.sources.source import InputRequest, Source

log = logging.getLogger("hotlap")


@dataclass(frozen=True)
class Ran:
    arrays: dict[str, np.ndarray]
    facts: dict[str, Any]
    """The number of calls, and where they ran."""


def run(
    source: Source,
    samples: Path,
    batch: int | None,
    request: DeviceRequest,
    remote: Remote | None,
    columns: Sequence[str] | None = None,
) -> Ran:
    source, inputs = source.fetched(request), InputRequest(samples, batch=batch, columns=columns, whole=True)
    if source.takes_as_raw(inputs):
        return _run_raw(source, source.read_calls(inputs), request, remote)
    if columns:
        raise InputError("--column is for samples that are a table.")
    if remote is None:
        return run_here(source, samples, batch, request)
    remote = with_runner(remote, [source])
    return (_with_runner if remote.runner else _with_python)(source, samples, batch, request, remote)


def run_here(source: Source, samples: Path, batch: int | None, request: DeviceRequest) -> Ran:
    with power_mode(request.pmode):
        model = source.load(InputRequest(samples), request)
        return _answer(model, read_samples(samples, model._signature, batch=batch))


def _run_raw(source: Source, calls: Samples, request: DeviceRequest, remote: Remote | None) -> Ran:
    """They are decoded here, so that a target needs no tokenizer or processor."""
    for note in calls.notes:
        log.warning("%s", note)
    if remote is None:
        with power_mode(request.pmode):
            return _answer(source.load(InputRequest(calls.feeds), request), calls)
    from hotlap.remote.comparing import OnTarget

    target = OnTarget(source, remote).opener(request, calls.feeds)()
    details = target.details
    facts = {"calls": len(calls.feeds), "device": details["device"], **details["device_facts"]}
    return Ran(join_results(details["output_names"], calls, target.outputs(calls.feeds)), facts)


def _answer(model: Model, calls: Samples) -> Ran:
    outputs = []
    for index, feed in enumerate(calls.feeds):
        try:
            outputs.append(model.run(None, feed))
        except InputError as error:
            place = calls.place(index) if isinstance(calls, RawSamples) else f"Sample {index}"
            raise InputError(f"{place}: {error}") from error
    facts = {"calls": len(outputs), **device_facts(model.report)}
    return Ran(join_results(model._signature.output_names, calls, outputs), facts)


def _with_python(source: Source, samples: Path, batch: int | None, request: DeviceRequest, remote: Remote) -> Ran:
    job = Job("run")
    with tempfile.TemporaryDirectory(prefix="hotlap-") as scratch:
        sent = source.portable(InputRequest(samples, batch=batch), Path(scratch)).source
        job.arguments = {
            "model": add_model(job, sent, source.name),
            "samples": add_samples(job, samples),
            "batch": batch,
        }
        job.add_device(request)
        with open_workspace(remote) as workspace:
            answer = perform(job, workspace, remote)
            try:
                with np.load(answer.folder / RESULTS) as stored:
                    arrays = {name: stored[f"{name}.npy"] for name in answer.document.pop("arrays")}
            except Exception as error:
                raise DeviceError(f"The outputs from {workspace.address} arrived damaged. Try again.") from error
            return Ran(arrays, {**answer.document, "target": workspace.address})


def _with_runner(source: Source, samples: Path, batch: int | None, request: DeviceRequest, remote: Remote) -> Ran:
    from hotlap.remote.programs import Programs
    from hotlap.remote.runner import DeviceRunner

    programs = Programs.of(source, request)
    signature = programs.fastest.signature
    calls = read_samples(samples, signature, batch=batch)
    with open_workspace(remote) as workspace:
        outputs = programs.outputs(DeviceRunner(workspace, remote), calls.feeds)
    facts = {"calls": len(outputs), "device": programs.device, "provider": "executorch", "target": workspace.address}
    return Ran(join_results(signature.output_names, calls, outputs), facts)
