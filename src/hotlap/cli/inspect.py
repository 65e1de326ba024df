"""`hotlap inspect`."""

from pathlib import Path
from typing import Annotated

import typer

from hotlap.cli import options as flags
from hotlap.cli.common import JsonFlag, VerboseFlag, command


def inspect(
    model: Annotated[str, typer.Argument(help="An ONNX file, a plan or a module.")],
    samples: flags.SamplesFlag = None,
    shape: flags.ShapeFlag = None,
    batch: flags.BatchFlag = None,
    profile: Annotated[bool, typer.Option("--profile", help="Run it, and show the time by operator.")] = False,
    device: Annotated[
        str | None, typer.Option(metavar="D", help="Load it there, and show where its nodes run.")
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
    as_json: JsonFlag = False,
    verbose: VerboseFlag = False,
) -> None:
    """Show a model's inputs, outputs, size and operators, or a plan's recipe and evidence."""
    with command(as_json, verbose) as outcome:
        from hotlap.analysis.inspect import inspect as describe
        from hotlap.backends.providers.choice import parse_options
        from hotlap.report.inspection import show_inspection

        outcome.document = describe(
            model,
            samples,
            profile=profile,
            device=device,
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
        )
        if not as_json:
            show_inspection(outcome.document)
