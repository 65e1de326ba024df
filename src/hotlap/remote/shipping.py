"""Adding a model and its samples to a job."""

from pathlib import Path

from hotlap.errors import InputError
from hotlap.model import sample_files
from hotlap.plans.carried_code import own_digests
from hotlap.remote.job import TRUSTED, Job
from hotlap.sources.source import Source
from hotlap.system import trust


def add_model(job: Job, source: Source, called: str, folder: str = "model") -> str:
    """Returns its path in the job's folder."""
    files = {f"{folder}/{name}": file for name, file in source.files().items()}
    trusted = own_digests(source.plan) if source.plan else ()
    job.files |= files | {f"{TRUSTED}/{digest}": trust.folder() / digest for digest in trusted}
    job.packages = tuple(dict.fromkeys((*job.packages, *source.packages)))
    job.models += files
    job.names[f"{folder}/{source.path.name}"] = called
    return f"{folder}/{source.path.name}"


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
