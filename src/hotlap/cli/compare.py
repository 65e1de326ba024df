"""`hotlap compare`."""

from pathlib import Path
from typing import Annotated

import typer

from hotlap.cli import options as flags
from hotlap.cli import remote as remote_flags
from hotlap.cli.common import JsonFlag, VerboseFlag, command
from hotlap.errors import CheckError


def compare(
    reference: Annotated[str, typer.Argument(help="The model that is right: an ONNX file, a plan or a module.")],
    other: Annotated[str | None, typer.Argument(help="The model to check. Without it, the reference itself.")] = None,
    samples: flags.SamplesFlag = None,
    shape: flags.ShapeFlag = None,
    batch: flags.BatchFlag = None,
    tolerance: Annotated[
        float | None, typer.Option(metavar="X", help="The relative error allowed: 0.01 with samples, 0.0001 without.")
    ] = None,
    metric: flags.MetricFlag = None,
    layers: Annotated[bool, typer.Option("--layers", help="Name the first node at which they part.")] = False,
    device: Annotated[
        list[str] | None, typer.Option(metavar="D", help="Where OTHER runs. Given twice, the first is the reference's.")
    ] = None,
    weights: Annotated[Path | None, typer.Option(metavar="FILE", help="A state dict to load into a module.")] = None,
    allow_pickle: Annotated[bool, typer.Option("--allow-pickle", help="Open pickles, which can run code.")] = False,
    provider: flags.ProviderFlag = None,
    option: flags.OptionFlag = None,
    memory: flags.MemoryFlag = None,
    vai_config: flags.VaiConfigFlag = None,
    cache_path: flags.CachePathFlag = None,
    compile_cache: flags.CompileCacheFlag = None,
    cache_dir: flags.CacheFlag = None,
    on: remote_flags.OnFlag = None,
    runner: remote_flags.RunnerFlag = None,
    runner_kind: remote_flags.RunnerKindFlag = None,
    remote_dir: remote_flags.RemoteDirFlag = None,
    remote_python: remote_flags.RemotePythonFlag = None,
    remote_timeout: remote_flags.RemoteTimeoutFlag = None,
    as_json: JsonFlag = False,
    verbose: VerboseFlag = False,
) -> None:
    """Check that two models, or one on two devices, give the same answers."""
    with command(as_json, verbose) as outcome:
        from hotlap.analysis.compare import compare as run_comparison
        from hotlap.backends.providers.choice import parse_options
        from hotlap.report.comparison import show_comparison

        result = run_comparison(
            reference,
            other,
            samples,
            tolerance=tolerance,
            metric=metric,
            layers=layers,
            device=device or "auto",
            shapes=flags.parse_shape_flags(shape),
            batch=batch,
            weights=weights,
            allow_pickle=allow_pickle,
            provider=provider,
            options=parse_options(option),
            memory=memory,
            vai_config=vai_config,
            cache_path=cache_path,
            compile_cache=compile_cache,
            cache_dir=cache_dir,
            on=on,
            runner=runner,
            runner_kind=runner_kind,
            remote_dir=remote_dir,
            remote_python=remote_python,
            remote_timeout=remote_timeout,
        )
        outcome.document = result.to_json()
        outcome.exit_status = 0 if result.passed else CheckError.exit_status
        if not as_json:
            show_comparison(outcome.document)
