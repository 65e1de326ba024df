"""`hotlap compare`."""

from typing import Annotated, Any

import typer

from hotlap.cli import options as flags
from hotlap.cli import remote as remote_flags
from hotlap.cli.common import JsonFlag, VerboseFlag, command
from hotlap.errors import CheckError


@flags.taking(flags.MODULE, flags.CODE, flags.DEVICE_SETUP, remote_flags.TARGET, remote_flags.RUNNER)
def compare(
    reference: Annotated[str, typer.Argument(help="The model that is right: an ONNX file, a plan or a module.")],
    other: Annotated[str | None, typer.Argument(help="The model to check. Without it, the reference itself.")] = None,
    samples: flags.SamplesFlag = None,
    column: flags.ColumnFlag = None,
    shape: flags.ShapeFlag = None,
    batch: flags.BatchFlag = None,
    tolerance: flags.ToleranceFlag = None,
    metric: flags.MetricFlag = None,
    layers: Annotated[bool, typer.Option("--layers", help="Name the first node at which they part.")] = False,
    device: Annotated[
        list[str] | None, flags.device("Where OTHER runs. Given twice, the first is the reference's.")
    ] = None,
    *,
    as_json: JsonFlag = False,
    verbose: VerboseFlag = False,
    **shared: Any,
) -> None:
    """Check that two models, or one on two devices, give the same answers."""
    with command(as_json, verbose) as outcome:
        from hotlap.api.compare import compare as run_comparison
        from hotlap.report.comparison import show_comparison

        result = run_comparison(
            reference,
            other,
            samples,
            tolerance=tolerance,
            metric=metric,
            layers=layers,
            device=device or "auto",
            columns=column,
            shapes=flags.parse_shape_flags(shape),
            batch=batch,
            **flags.keywords(shared),
        )
        outcome.document = result.to_json()
        outcome.exit_status = 0 if result.passed else CheckError.exit_status
        if not as_json:
            show_comparison(outcome.document)
