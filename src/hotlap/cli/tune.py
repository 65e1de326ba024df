"""`hotlap tune`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hotlap.cli import options as flags
from hotlap.cli.common import JsonFlag, VerboseFlag, command
from hotlap.errors import HotlapError, InputError

if TYPE_CHECKING:
    from hotlap.search.request import Request


def tune(
    models: Annotated[
        list[str], typer.Argument(metavar="MODEL...", help="ONNX files, folders of them, or hf:// addresses.")
    ],
    samples: flags.SamplesFlag = None,
    shape: flags.ShapeFlag = None,
    batch: flags.BatchFlag = None,
    tolerance: Annotated[
        float | None, typer.Option(metavar="X", help="The relative error allowed: 0.01 with samples, 0.0001 without.")
    ] = None,
    metric: flags.MetricFlag = None,
    goal: Annotated[str, typer.Option(metavar="G", help="latency, throughput, memory or energy.")] = "latency",
    device: flags.DeviceFlag = "auto",
    provider: flags.ProviderFlag = None,
    option: flags.OptionFlag = None,
    memory: flags.MemoryFlag = None,
    pmode: flags.PmodeFlag = None,
    vai_config: flags.VaiConfigFlag = None,
    cache_path: flags.CachePathFlag = None,
    compile_cache: flags.CompileCacheFlag = None,
    budget: Annotated[float | None, typer.Option(metavar="SECONDS", help="Time to spend on each model.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="PLAN", help="Where to save; a folder for several models.")
    ] = None,
    cache_dir: flags.CacheFlag = None,
    as_json: JsonFlag = False,
    verbose: VerboseFlag = False,
) -> None:
    """Find the fastest way to run a model within the tolerance, and keep it as a plan."""
    with command(as_json, verbose) as outcome:
        from hotlap.backends.providers.choice import parse_options
        from hotlap.backends.request import DeviceRequest
        from hotlap.search.request import Request

        where = DeviceRequest(
            device,
            provider,
            parse_options(option),
            memory,
            cache_dir,
            vai_config=vai_config,
            cache_path=cache_path,
            compile_cache=compile_cache,
            pmode=pmode,
        )
        request = Request(tolerance, goal, batch, flags.parse_shape_flags(shape), budget, metric, where)
        found = [model for argument in models for model in _expand(argument)]
        if found == models[:1]:
            outcome.document = _tune_one(found[0], samples, request, output, as_json)
            return
        from hotlap.report.tuning import show_overview

        results = []
        for model, destination in zip(found, _destinations(found, output), strict=True):
            try:
                results.append(_tune_one(model, samples, request, destination, as_json))
            except HotlapError as error:  # one failure does not stop the rest
                results.append({"model": model, "failure": str(error), "exit_status": error.exit_status})
                outcome.exit_status = max(outcome.exit_status, error.exit_status)
        outcome.document = {"results": results}
        if not as_json:
            show_overview(results)


def _expand(argument: str) -> list[str]:
    from hotlap.plans.plan import is_plan

    path = Path(argument)
    if not path.is_dir() or is_plan(path):
        return [argument]
    files = sorted(str(file) for file in path.iterdir() if file.suffix.lower() == ".onnx" and file.name[0] != ".")
    if not files:
        raise InputError(f"{path} is a folder with no .onnx files in it.")
    return files


def _destinations(models: list[str], folder: Path | None) -> list[Path | None]:
    if folder is None:
        return [None] * len(models)
    names = [Path(model).stem + ".lap" for model in models]
    if len({name.lower() for name in names}) < len(names):
        raise InputError("Two of the models have the same name, so their plans would too. Tune them one at a time.")
    if folder.suffix == ".lap" or folder.is_file():
        raise InputError(f"With several models, -o names a folder for their plans, which {folder} is not.")
    return [folder / name for name in names]


def _tune_one(model: str, samples: Path | None, request: "Request", output: Path | None, quiet: bool) -> dict[str, Any]:
    from hotlap.plans.plan import check_destination
    from hotlap.report.progress import TerminalProgress
    from hotlap.report.tuning import show_tuning
    from hotlap.search.tune import tune_to_plan

    if output:
        check_destination(output)  # before the minutes of work
    with TerminalProgress() as progress:
        tuned = tune_to_plan(model, samples, request, progress)
    if output:
        tuned.plan.copy_to(output)
    report = {**tuned.plan.report, "plan": str(output or tuned.plan.folder), "cached": tuned.cached}
    if not quiet:
        show_tuning(report)
    return report
