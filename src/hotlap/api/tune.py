"""`hotlap.tune`."""

import logging
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hotlap.backends.keywords import device_request
from hotlap.backends.providers.backend import require
from hotlap.errors import InputError, import_extra
from hotlap.hardware.power import power_mode
from hotlap.measure.error import Metric
from hotlap.model.generate import ShapeRequest, generate_samples, parse_shapes
from hotlap.model.onnx_file import read_onnx
from hotlap.model.pytorch import is_module
from hotlap.model.samples import MAX_EXAMPLES, Samples, read_samples
from hotlap.model.signature import Signature, format_shape
from hotlap.plans.load import open_plan
from hotlap.plans.model import Model
from hotlap.plans.plan import is_plan
from hotlap.remote.target import Remote
from hotlap.report import destinations
from hotlap.report.progress import TerminalProgress
from hotlap.search.request import Request
from hotlap.search.run import Tuned, search
from hotlap.search.state import Progress
from hotlap.sources.staged import StagedOnnx
from hotlap.system.settings import StrPath

log = logging.getLogger("hotlap")


def tune(
    model: Any,
    samples: Any = None,
    *,
    tolerance: float | None = None,
    goal: str = "latency",
    device: str = "auto",
    batch: int | None = None,
    shapes: ShapeRequest | None = None,
    budget: float | None = None,
    metric: Metric = None,
    on: str | None = None,
    runner: StrPath | None = None,
    runner_kind: str | None = None,
    chipset: str | None = None,
    remote_dir: StrPath | None = None,
    remote_python: StrPath | None = None,
    remote_timeout: float | None = None,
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
    html: StrPath | None = None,
) -> Model:
    """Find the fastest way to run `model` whose error on `samples` stays within `tolerance`.

    The result is cached, and `Model.save` keeps it. docs/tuning.md describes the arguments.
    """
    asked = dict(locals())
    page = None if html is None else destinations.check(html, ".html")
    remote, where = Remote.among(asked), device_request(asked)
    request = Request(tolerance, goal, batch, shapes, budget, metric, where)
    with TerminalProgress(only_live=True) as progress:
        tuned = tune_to_plan(
            model, samples, request, progress, to_inputs, weights=weights, allow_pickle=allow_pickle, remote=remote
        ).as_private_as(model, weights)
    for note in tuned.plan.report.get("notes", []):
        log.warning(note)
    result = tuned.open(where) if hasattr(tuned, "open") else open_plan(tuned.plan, where)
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
    *,
    weights: StrPath | None = None,
    allow_pickle: bool = False,
    remote: Remote | None = None,
    started: float | None = None,
) -> Tuned:
    """The budget counts from `started`, by time.monotonic."""
    if remote:
        from hotlap.remote.tuning import Given, tune_remotely

        return tune_remotely(Given(model, samples, to_inputs, weights, allow_pickle), request, remote, progress)
    started = started or time.monotonic()
    if is_module(model):
        import_extra("torch", "torch")
        from hotlap.search.module_tune import tune_module

        with power_mode(request.device.pmode):
            return tune_module(model, samples, request, progress, started, to_inputs, weights, allow_pickle)
    if weights is not None:
        raise InputError("A weights file is for a PyTorch module. An ONNX model names its own.")
    if not isinstance(model, str | os.PathLike):
        raise InputError(
            f"A model is a torch.nn.Module, an ONNX path or an hf:// address, not a {type(model).__name__}."
        )
    if is_plan(Path(model)):
        raise InputError(f"{model} is already a plan. Tune the model that it was made from.")
    require(request.device.choice)
    progress.stage("Reading the model")
    source = read_onnx(model)
    calls = samples_for(source.signature, source.facts.table_sizes, samples, request, to_inputs)
    with power_mode(request.device.pmode):
        return search(StagedOnnx(source), calls, request, progress, started)


def samples_for(
    signature: Signature,
    table_sizes: dict[str, int],
    samples: Any,
    request: Request,
    to_inputs: Callable[[Any], Any] | None = None,
) -> Samples:
    if samples is None:
        return generate_samples(signature, table_sizes, shapes=request.shapes, batch=request.batch)
    calls = read_samples(samples, signature, batch=request.batch, to_inputs=to_inputs, most=MAX_EXAMPLES)
    for name, shape in parse_shapes(request.shapes, signature).items():
        if all(getattr(feed.get(name), "shape", None) != shape for feed in calls.feeds):
            raise InputError(f"No sample has the shape {format_shape(shape)} given for '{name}'. Leave the shape out.")
    if overridden := {spec.name for spec in signature.defaults} & {name for feed in calls.feeds for name in feed}:
        raise InputError(
            f"'{min(overridden)}' is a weight of the model, which tuning fixes. Leave it out of the samples."
        )
    return calls
