"""`hotlap tune`."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hotlap.cli import options as flags
from hotlap.cli import remote as remote_flags
from hotlap.cli.common import JsonFlag, Outcome, VerboseFlag, command
from hotlap.errors import HotlapError, InputError

if TYPE_CHECKING:
    from hotlap.remote.target import Remote
    from hotlap.search.run import Tuned
    from hotlap.sources.request import Request
    from hotlap.sources.source import InputRequest, Source


@flags.taking(
    flags.MODULE,
    flags.CODE,
    flags.DEVICE_SETUP,
    flags.POWER,
    remote_flags.TARGET,
    remote_flags.RUNNER,
    remote_flags.CHIPSET,
)
def tune(
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL...", help="ONNX files, hf:// addresses, modules (file.py:name, .pt2) or folders."
        ),
    ],
    samples: flags.SamplesFlag = None,
    column: flags.ColumnFlag = None,
    shape: flags.ShapeFlag = None,
    batch: flags.BatchFlag = None,
    tolerance: flags.ToleranceFlag = None,
    metric: flags.MetricFlag = None,
    labels: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="The samples' labels, for accuracy: a column, a file, or subfolders."),
    ] = None,
    max_drop: Annotated[
        float | None, typer.Option(metavar="POINTS", help="The accuracy that may be lost on the labels, such as 0.5.")
    ] = None,
    state: Annotated[
        list[str] | None,
        typer.Option(metavar="OUTPUT=INPUT", help="An output that feeds the next call, or none. By default, as found."),
    ] = None,
    goal: Annotated[
        str, flags.choice("--goal", "G", "latency throughput memory energy", "latency, throughput, memory or energy.")
    ] = "latency",
    device: flags.DeviceFlag = "auto",
    budget: Annotated[float | None, typer.Option(metavar="SECONDS", help="Time to spend on each model.")] = None,
    without: Annotated[
        list[str] | None, typer.Option(metavar="BACKEND", help="Leave out a backend, such as native or openvino.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="PLAN", help="Where to save; a folder for several models.")
    ] = None,
    html: flags.HtmlFlag = None,
    *,
    as_json: JsonFlag = False,
    verbose: VerboseFlag = False,
    **shared: Any,
) -> None:
    """Find the fastest way to run a model within the tolerance, and keep it as a plan."""
    starts = iter([time.monotonic()])  # the first model's budget pays for the imports
    with command(as_json, verbose) as outcome:
        from hotlap.api.tune import check_labels_stay_here, tune_to_plan
        from hotlap.backends.request import device_request
        from hotlap.remote.target import Remote
        from hotlap.report import destinations
        from hotlap.sources.request import Request
        from hotlap.sources.source import InputRequest

        page = html and destinations.check(html, ".html")
        where = device_request(flags.keywords(shared), device=device)
        shapes = flags.parse_shape_flags(shape)
        links = flags.parse_state_flags(state)
        request = Request(tolerance, goal, batch, shapes, budget, metric, where, without or (), max_drop, links)
        found = [model for argument in models for model in _expand(argument, samples, output)]
        remote, loading = Remote.among(shared), {name: shared[name] for name in flags.MODULE}

        def search(model: str, progress: Any) -> "Tuned":
            began = next(starts, None)
            return tune_to_plan(
                model,
                samples,
                request,
                progress,
                remote=remote,
                started=began,
                labels=labels,
                columns=column,
                **loading,
            )

        check_labels_stay_here(labels, request, remote)
        if remote and remote.scheme == "ray":
            inputs = InputRequest(samples, shapes, batch, columns=column, state=links)
            _tune_fleet(found, found == models[:1], inputs, loading, request, remote, output, outcome, as_json)
        elif found == models[:1]:
            outcome.document = _tune_one(found[0], search, output, as_json)
        else:
            _tune_several(found, search, output, outcome, as_json)
        if page:
            from hotlap.report.page.tuning import tuning_page

            destinations.write(page, tuning_page(outcome.document))


def _expand(argument: str, samples: Path | None, output: Path | None) -> list[str]:
    from hotlap.model.hub import is_repository
    from hotlap.model.sample_files import holds_arrays
    from hotlap.plans.plan import is_plan

    path = Path(argument)
    if not path.is_dir() or is_plan(path):
        return [argument]
    files = sorted(
        str(file) for file in path.iterdir() if file.suffix.lower() in (".onnx", ".pt2") and file.name[0] != "."
    )
    # A Hugging Face folder may hold ONNX files too. With nothing to show that it is meant whole, each is a model.
    as_one = not files or (samples and not holds_arrays(samples)) or (output and output.suffix == ".lap")
    if as_one and is_repository(path):
        return [argument]
    if not files:
        raise InputError(f"{path} is a folder with no .onnx or .pt2 files in it, and no config.json beside weights.")
    return files


def _destinations(models: list[str], folder: Path | None) -> list[Path | None]:
    from hotlap.model.pytorch import name_of

    if folder is None:
        return [None] * len(models)
    names = [name_of(model) + ".lap" for model in models]
    if len({name.lower() for name in names}) < len(names):
        raise InputError("Two of the models have the same name, so their plans would too. Tune them one at a time.")
    if folder.suffix == ".lap" or folder.is_file():
        raise InputError(f"With several models or kinds of hardware, -o names a folder, which {folder} is not.")
    return [folder / name for name in names]


def _tune_one(model: str, search: Callable[..., "Tuned"], output: Path | None, quiet: bool) -> dict[str, Any]:
    from hotlap.plans.plan import check_destination
    from hotlap.report.progress import TerminalProgress
    from hotlap.report.tuning import show_tuning

    if output:
        check_destination(output)  # before the minutes of work
    with TerminalProgress() as progress:
        tuned = search(model, progress=progress)
    report = _saved(tuned, output)
    if not quiet:
        show_tuning(report)
    return report


def _tune_several(
    models: list[str], search: Callable[..., "Tuned"], output: Path | None, outcome: Outcome, quiet: bool
) -> None:
    from hotlap.report.tuning import show_overview

    results = []
    for model, destination in zip(models, _destinations(models, output), strict=True):
        try:
            results.append(_tune_one(model, search, destination, quiet))
        except HotlapError as error:  # one failure does not stop the rest
            results.append({"model": model, "failure": str(error), "exit_status": error.exit_status})
            outcome.exit_status = max(outcome.exit_status, error.exit_status)
    outcome.document = {"results": results}
    if not quiet:
        show_overview(results)


def _saved(tuned: "Tuned", output: Path | None) -> dict[str, Any]:
    if output:
        tuned.plan.copy_to(output)
    return {**tuned.plan.report, "plan": str(output or tuned.plan.folder), "cached": tuned.cached}


def _tune_fleet(
    models: list[str],
    named_alone: bool,
    inputs: "InputRequest",
    loading: dict[str, Any],
    request: "Request",
    remote: "Remote",
    output: Path | None,
    outcome: Outcome,
    quiet: bool,
) -> None:
    """Plans go to OUTPUT/HARDWARE/MODEL.lap as they finish, so an interruption keeps those that are done."""
    from hotlap.api.tune import open_tunable
    from hotlap.plans.plan import check_destination
    from hotlap.remote.ray.connect import open_cluster
    from hotlap.remote.ray.fleet import tune_fleet
    from hotlap.remote.target import tell
    from hotlap.report.fleet import show_fleet
    from hotlap.sources.request import Progress

    with open_cluster(remote) as cluster:
        kinds, failures = cluster.kinds()
        for failure in failures:
            tell(f"A node is left out. {failure}")
        single = named_alone and len(kinds) == 1
        places = {kinds[0].name: [output]}
        if not (single and output and output.suffix == ".lap"):
            paths = _destinations(models, output)
            places = {kind.name: [path and path.parent / kind.name / path.name for path in paths] for kind in kinds}
        for path in (path for paths in places.values() for path in paths if path):
            check_destination(path)
        rows: dict[tuple[int, str], dict[str, Any]] = {}

        def opened(model: str) -> "Source":
            return open_tunable(model, **loading).fetched(request.device)

        sources = [partial(opened, model) for model in models]
        for result in tune_fleet(cluster, kinds, sources, inputs, request, Progress()):
            index, hardware = result.index, result.kind.name
            if isinstance(result.outcome, HotlapError):
                error = result.outcome
                failures.append(error)
                row = {"model": Path(models[index]).name, "failure": str(error), "exit_status": error.exit_status}
            else:
                row = _saved(result.outcome.as_private_as(models[index], loading["weights"]), places[hardware][index])
            rows[index, hardware] = {**row, "hardware": hardware}
    results = [rows[key] for key in sorted(rows)]
    outcome.document = {**(results[0] if single else {}), "results": results, "fleet": [k.to_json() for k in kinds]}
    outcome.exit_status = max((failure.exit_status for failure in failures), default=0)
    if not quiet:
        show_fleet(results)
