"""`run`, here or on a target."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hotlap.backends.request import DeviceRequest
from hotlap.errors import DeviceError, InputError
from hotlap.model.pytorch import is_module
from hotlap.model.results import join_results, save_results
from hotlap.remote.job import Job, perform
from hotlap.remote.shipping import add_model, add_samples
from hotlap.remote.target import Remote
from hotlap.remote.workspace import open_workspace

if TYPE_CHECKING:
    from hotlap.plans.program_opening import Programs

_OUTPUTS = "outputs.npz"


@dataclass(frozen=True)
class Ran:
    arrays: dict[str, np.ndarray]
    facts: dict[str, Any]
    """The number of calls, and where they ran."""


def run_here(model: Any, samples: Path, batch: int | None, request: DeviceRequest) -> Ran:
    from hotlap.hardware.power import power_mode
    from hotlap.plans.batch_run import run_samples
    from hotlap.report.placement import device_facts

    with power_mode(request.pmode):
        done = run_samples(model, samples, batch, request)
    facts = {"calls": len(done.outputs), **device_facts(done.report)}
    return Ran(join_results(done.output_names, done.samples, done.outputs), facts)


def run_remotely(model: Any, samples: Path, batch: int | None, request: DeviceRequest, remote: Remote) -> Ran:
    if remote.runner:
        return _with_runner(programs_for_runner(model, request), samples, batch, remote)
    job = Job("run")
    with tempfile.TemporaryDirectory(prefix="hotlap-") as scratch:
        shipped: str | Path = model
        if is_module(model):
            from hotlap.remote.modules import export_for_target

            shipped = export_for_target(model, samples, Path(scratch), batch=batch).path
        job.arguments = {"model": add_model(job, shipped, called=str(model)), "samples": add_samples(job, samples)}
        job.arguments["batch"] = batch
        job.add_device(request)
        with open_workspace(remote) as workspace:
            answer = perform(job, workspace, remote)
            try:
                with np.load(answer.folder / _OUTPUTS) as stored:
                    arrays = {name: stored[f"{name}.npy"] for name in answer.document.pop("arrays")}
            except Exception as error:
                raise DeviceError(f"The outputs from {workspace.address} arrived damaged. Try again.") from error
            return Ran(arrays, {**answer.document, "target": workspace.address})


def on_target(model: str, samples: str, batch: int | None, request: dict[str, Any]) -> dict[str, Any]:
    ran = run_here(str(Path(model).absolute()), Path(samples).absolute(), batch, DeviceRequest(**request))
    save_results(Path("out", _OUTPUTS), ran.arrays)
    return {**ran.facts, "arrays": list(ran.arrays)}


def programs_for_runner(model: Any, request: DeviceRequest) -> "Programs":
    from hotlap.plans.program_opening import programs_of
    from hotlap.remote.runner import device_of

    programs = programs_of(model, request)
    if programs is None:
        raise InputError(f"A runner takes a .pte program, which {model} is not. Make one: hotlap export -o model.pte")
    program = programs.fastest
    if request.provider or request.options or request.device not in ("auto", device_of(program)):
        raise DeviceError(
            f"{program.path.name} is lowered for the {device_of(program)}, and a runner cannot move it. "
            "Leave out --device and --provider, or export it for another backend."
        )
    return programs


def _with_runner(programs: "Programs", samples: Path, batch: int | None, remote: Remote) -> Ran:
    from hotlap.model.samples import read_samples
    from hotlap.remote.runner import DeviceRunner, device_of

    program = programs.fastest
    calls = read_samples(samples, program.signature, batch=batch)
    with open_workspace(remote) as workspace:
        outputs = programs.outputs(DeviceRunner(workspace, remote).outputs, calls.feeds)
    facts = {"calls": len(outputs), "device": device_of(program), "provider": "executorch"}
    return Ran(join_results(program.signature.output_names, calls, outputs), {**facts, "target": workspace.address})
