"""`bench` on a target: hotlap's own harness where there is Python, and otherwise the runner's timings."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from hotlap.backends.request import DeviceRequest
from hotlap.errors import InputError
from hotlap.model.samples import feed_digest
from hotlap.remote.job import BASELINE, FEEDS, Job, perform
from hotlap.remote.shipping import add_model, add_samples
from hotlap.remote.target import KEYWORDS, Remote
from hotlap.remote.wire import write_values
from hotlap.remote.workspace import open_workspace
from hotlap.sources.source import InputRequest, Source, calls_for

Measured = tuple[list[dict[str, Any]], dict[str, Any]]
"""A `Benchmark`'s results and machine."""
_SECONDS = 3600
_FOR_THE_HOST = {"model", "samples", "columns", "to_inputs", "weights", "allow_pickle", "html", "csv", "progress"} | {
    *KEYWORDS,
    "prompt_tokens",
    "new_tokens",
    "plans",
}


def bench_remotely(models: list[Source], inputs: InputRequest, asked: dict[str, Any], remote: Remote) -> Measured:
    """`asked` has the keywords of `hotlap.bench` as they were given."""
    asked = {key: value for key, value in asked.items() if key not in _FOR_THE_HOST}
    job, notes = Job("bench"), []
    request = DeviceRequest(cache_dir=asked.pop("cache_dir"))
    if are_raw := any(model.takes_as_raw(inputs) for model in models):
        if _count(asked["batch"]) > 1:
            raise InputError("With raw samples, a target times one --batch at a time.")
        inputs = replace(inputs, batch=_listed(asked["batch"])[0])
    # A module's generated inputs, raw samples and Python objects can be made into calls only here.
    in_files = isinstance(inputs.samples, str | os.PathLike) and not are_raw
    made_here = not in_files and (inputs.samples is not None or any(model.kind == "module" for model in models))
    needs_calls = made_here or any(model.kind == "module" for model in models)
    calls = calls_for(models, inputs, must_share=made_here) if needs_calls else []
    if are_raw and len({tuple(map(feed_digest, each.feeds)) for each in calls}) > 1:
        raise InputError("These models prepare the samples differently, so a target times them one at a time.")
    paths = []
    for index, model in enumerate(models):
        sent, its_notes = model.portable_for(calls[index].feeds if calls else [], request)
        paths.append(add_model(job, sent, model.name, f"model{index:03}"))
        notes.append(its_notes)
    for key, name in (("baseline", BASELINE), ("vai_config", "vai-config.json")):
        if asked[key] is not None:
            if not (file := Path(asked[key]).expanduser()).is_file():
                raise InputError(f"{file} is not a file.")
            job.files[name], job.names[name], asked[key] = file, str(file), name
    asked["options"] = {key: str(value) for key, value in (asked["options"] or {}).items()}
    samples = add_samples(job, Path(inputs.samples)) if in_files else None
    generated = made_here and calls[0].layout == "generated"
    if made_here and not generated:
        samples = FEEDS
    elif generated:  # the export declares the types; its sizes must be the module's
        asked["shapes"] = {name: value.shape for name, value in calls[0].feeds[0].items() if value.shape}
    named = dict(zip(paths, (model.name for model in models), strict=True))
    job.arguments = {"models": named, "samples": samples, "asked": json.loads(json.dumps(asked, default=_plain))}
    lanes = len(models) * _count(asked["device"]) * _count(asked["batch"]) * _count(asked["threads"])
    job.seconds = _SECONDS + 4 * lanes * (asked["duration"] or (asked["inferences"] or 0) / (asked["rate"] or 100))
    with open_workspace(remote) as workspace:
        if samples == FEEDS:
            job.files[FEEDS] = workspace.scratch / FEEDS
            write_values(job.files[FEEDS], calls[0].feeds)
        document = perform(job, workspace, remote).document
    said = {model.name: its_notes for model, its_notes in zip(models, notes, strict=True)}
    for result in document["results"]:
        result.update(target=workspace.address, notes=[*result["notes"], *said.get(result["model"], [])])
        result["notes"].append(f"Timed on {workspace.address}.")
    return document["results"], document["machine"]


def _count(value: Any) -> int:
    return len(_listed(value))


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | range) else [value]


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else list(value) if isinstance(value, range) else os.fspath(value)
