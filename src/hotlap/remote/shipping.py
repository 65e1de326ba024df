"""Adding a model and its samples to a job."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from hotlap.backends.request import DeviceRequest
from hotlap.errors import InputError
from hotlap.model import sample_files
from hotlap.model.executorch import is_program
from hotlap.model.signature import Feed
from hotlap.model.stored import is_self_contained
from hotlap.plans.carried_code import own_digests
from hotlap.plans.manifest import MANIFEST
from hotlap.plans.plan import is_plan, read_plan
from hotlap.remote.job import TRUSTED, Job
from hotlap.system import trust

if TYPE_CHECKING:
    from hotlap.sources.source import Source

_FOR_PLANS = {"module": ("torch",), "executorch": ("torch", "executorch")}


def add_model(job: Job, model: Any, folder: str = "model", called: str | None = None) -> str:
    """An ONNX file with its weights, a plan or a .pte. Returns its path in the job's folder."""
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"With on=, a model is a file, a plan's folder or a module, not a {type(model).__name__}.")
    path, kind = Path(model).expanduser().resolve(), "onnx"
    if is_plan(path):
        plan = read_plan(path)
        files, kind = {f"{path.name}/{name}": path / name for name in (MANIFEST, *plan.files)}, plan.kind
        job.files.update({f"{TRUSTED}/{digest}": trust.folder() / digest for digest in own_digests(plan)})
    elif is_program(model):
        from hotlap.model.executorch.program import read_program

        path, kind = read_program(Path(model)).path, "executorch"
        files = {path.name: path}
    elif is_self_contained(path):
        path = Path(model).expanduser().absolute()
        files = {path.name: path}
    else:
        from hotlap.model.onnx_file import read_onnx

        source = read_onnx(model)
        path = source.path
        files = dict(zip((path.name, *source.weight_files), source.files, strict=True))
    job.packages = tuple(dict.fromkeys((*job.packages, *_FOR_PLANS.get(kind, ()))))
    job.files.update({f"{folder}/{name}": file for name, file in files.items()})
    job.models += [f"{folder}/{name}" for name in files]
    job.names[f"{folder}/{path.name}"] = called or os.fspath(model)
    return f"{folder}/{path.name}"


def add_samples(job: Job, samples: Path) -> str:
    """A file or a folder of them, as they are. Returns its path in the job's folder."""
    path = samples.expanduser()
    if not path.exists():
        raise InputError(f"The samples {path} do not exist.")
    if path.is_dir():
        name = "samples"
        for call in sample_files.calls_in_folder(path):
            for file in filter(Path.is_file, call.iterdir()) if call.is_dir() else [call]:
                job.files[f"{name}/{file.relative_to(path).as_posix()}"] = file
    else:
        name = f"samples/{path.name}"
        job.files[name] = path
    job.names[name] = str(samples)
    return name


def file_of(model: "Source", feeds: list[Feed], request: DeviceRequest) -> tuple[Path, list[str]]:
    """What to send for a model that `bench` or `compare` was given, and notes for the report."""
    if model.kind != "module":
        return model.plan.folder if model.plan else model.source.path if model.source else Path(model.name), []
    path = cast(Any, model).export(feeds, DeviceRequest("cpu", cache_dir=request.cache_dir))
    return path, [f"{model.name} went to the target as its ONNX export, so that the target needs no torch."]
