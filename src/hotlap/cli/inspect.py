"""`hotlap inspect`."""

from typing import Annotated, Any

import typer

from hotlap.cli import options as flags
from hotlap.cli.common import JsonFlag, VerboseFlag, command


@flags.taking(flags.MODULE, flags.CODE, flags.DEVICE_SETUP)
def inspect(
    model: Annotated[str, typer.Argument(help="An ONNX file, an hf:// address, a plan or a module.")],
    samples: flags.SamplesFlag = None,
    column: flags.ColumnFlag = None,
    shape: flags.ShapeFlag = None,
    batch: flags.BatchFlag = None,
    profile: Annotated[bool, typer.Option("--profile", help="Run it, and show the time by operator.")] = False,
    html: flags.HtmlFlag = None,
    device: Annotated[str | None, flags.device("Load it there, and show where its nodes run.")] = None,
    *,
    as_json: JsonFlag = False,
    verbose: VerboseFlag = False,
    **shared: Any,
) -> None:
    """Show a model's inputs, outputs, size, operators and what native takes, or a plan's recipe and evidence."""
    with command(as_json, verbose) as outcome:
        from hotlap.api.inspect import inspect as describe
        from hotlap.report.inspection import show_inspection

        outcome.document = describe(
            model,
            samples,
            profile=profile,
            html=html,
            device=device,
            columns=column,
            shapes=flags.parse_shape_flags(shape),
            batch=batch,
            **flags.keywords(shared),
        )
        if not as_json:
            show_inspection(outcome.document)
