"""`hotlap.tune`."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from hotlap.backends.request import device_request
from hotlap.errors import InputError
from hotlap.hardware.power import power_mode
from hotlap.measure.error import Metric
from hotlap.model.generate import ShapeRequest
from hotlap.model.hub import is_repository
from hotlap.model.raw.rows import SUBFOLDERS
from hotlap.plans.model import Model
from hotlap.remote.target import Remote
from hotlap.report import destinations
from hotlap.report.progress import TerminalProgress
from hotlap.search.run import Tuned, search
from hotlap.sources.kinds import open_source
from hotlap.sources.request import Progress, Request
from hotlap.sources.source import InputRequest, Source
from hotlap.system.settings import StrPath

log = logging.getLogger("hotlap")


def tune(
    model: Any,
    samples: Any = None,
    *,
    tolerance: float | None = None,
    labels: Any = None,
    max_drop: float | None = None,
    state: dict[str, str] | None = None,
    goal: str = "latency",
    device: str = "auto",
    batch: int | None = None,
    shapes: ShapeRequest | None = None,
    budget: float | None = None,
    metric: Metric = None,
    without: str | Sequence[str] = (),
    on: str | None = None,
    runner: StrPath | None = None,
    runner_kind: str | None = None,
    chipset: str | None = None,
    remote_dir: StrPath | None = None,
    remote_python: StrPath | None = None,
    remote_timeout: float | None = None,
    columns: str | Sequence[str] | None = None,
    to_inputs: Callable[[Any], Any] | None = None,
    provider: str | None = None,
    options: dict[str, Any] | None = None,
    memory: str | int | None = None,
    cache_dir: StrPath | None = None,
    vai_config: StrPath | None = None,
    cache_path: StrPath | None = None,
    compile_cache: bool | None = None,
    pmode: str | None = None,
    weights: StrPath | None = None,
    allow_pickle: bool = False,
    allow_code: bool = False,
    html: StrPath | None = None,
) -> Model:
    """Find the fastest way to run `model` whose error on `samples` stays within `tolerance`.

    The result is cached, and `Model.save` keeps it. docs/reference.md describes the arguments.
    """
    asked = dict(locals())
    page = None if html is None else destinations.check(html, ".html")
    remote, where = Remote.among(asked), device_request(asked)
    request = Request(tolerance, goal, batch, shapes, budget, metric, where, without, max_drop, state)
    with TerminalProgress(only_live=True) as progress:
        tuned = tune_to_plan(
            model, samples, request, progress, to_inputs, weights, allow_pickle, remote, labels=labels, columns=columns
        )
    for note in tuned.plan.report.get("notes", []):
        log.warning(note)
    result = tuned.open(where)
    result.report.update(plan=str(tuned.plan.folder), cached=tuned.cached)
    if page:
        from hotlap.report.page.tuning import tuning_page

        destinations.write(page, tuning_page(result.report))
    return result


def tune_to_plan(
    model: Any,
    samples: Any,
    request: Request,
    progress: Progress,
    to_inputs: Callable[[Any], Any] | None = None,
    weights: StrPath | None = None,
    allow_pickle: bool = False,
    remote: Remote | None = None,
    started: float | None = None,
    labels: Any = None,
    columns: str | Sequence[str] | None = None,
) -> Tuned:
    """The budget counts from `started`, by time.monotonic."""
    started = started or time.monotonic()
    check_labels_stay_here(labels, request, remote)
    progress.stage("Reading the model")
    path = Path(samples).expanduser() if isinstance(samples, str | os.PathLike) else None
    if path and is_repository(model) and not path.exists():  # before the download
        raise InputError(f"The samples {path} do not exist. Give a file or a folder, or in Python a list.")
    source = open_tunable(model, weights, allow_pickle).fetched(request.device, progress.stage)
    inputs = InputRequest(
        samples, request.shapes, request.batch, to_inputs=to_inputs, columns=columns, labels=labels, state=request.state
    )
    if labels is None and request.max_drop is not None and path and path.is_dir() and source.takes_as_raw(inputs):
        inputs = replace(inputs, labels=SUBFOLDERS)
    if remote:
        return _tune_remotely(source, inputs, request, remote, progress, started).as_private_as(model, weights)
    with power_mode(request.device.pmode), source.stage(inputs, request, progress, started) as (staged, calls):
        staged.keep(source.preprocessing_for(calls))
        return search(staged, calls, request, progress, started).as_private_as(model, weights)


def check_labels_stay_here(labels: Any, request: Request, remote: Remote | None) -> None:
    if remote and (labels is not None or request.max_drop is not None):
        raise InputError("--labels and --max-drop do not work with --on. Run hotlap tune on the target itself.")


def open_tunable(model: Any, weights: StrPath | None, allow_pickle: bool) -> Source:
    source = open_source(model, weights, allow_pickle)
    source.require_tunable()
    return source


def _tune_remotely(
    source: Source, inputs: InputRequest, request: Request, remote: Remote, progress: Progress, started: float
) -> Tuned:
    if remote.runner:
        if source.kind != "module":
            raise InputError(
                "With a runner, tune takes a PyTorch module, which it lowers to ExecuTorch in several ways."
            )
        from hotlap.remote.runner_search import tune_with_runner

        return tune_with_runner(cast(Any, source), inputs, request, remote, progress, started)
    if remote.scheme == "ray":
        from hotlap.remote.ray.fleet import tune_on_one_kind

        return tune_on_one_kind(source, inputs, request, remote, progress)
    from hotlap.remote.tuning import tune_on_target

    return tune_on_target(source, inputs, request, remote, progress)
