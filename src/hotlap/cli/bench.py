"""`hotlap bench`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from hotlap.cli import options as flags
from hotlap.cli import remote as remote_flags
from hotlap.cli.common import JsonFlag, VerboseFlag, command
from hotlap.errors import CheckError, InputError


@flags.taking(flags.MODULE, flags.CODE, flags.DEVICE_SETUP, flags.POWER, remote_flags.TARGET, remote_flags.RUNNER)
def bench(
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL...", help="ONNX files, hf:// addresses, plans or modules. Several race each other."
        ),
    ],
    samples: flags.SamplesFlag = None,
    column: flags.ColumnFlag = None,
    shape: flags.ShapeFlag = None,
    device: Annotated[
        list[str] | None, flags.device("auto, cpu, gpu, igpu, npu, cuda:1, ... Repeat it to race.")
    ] = None,
    inferences: Annotated[
        int | None, typer.Option(metavar="N", help="Timed calls, over all callers.  [default: 100; 10 to generate]")
    ] = None,
    warmup_runs: Annotated[
        int | None, typer.Option(metavar="N", help="Untimed calls before them.  [default: 10; 2 to generate]")
    ] = None,
    duration: Annotated[float | None, typer.Option(metavar="SECONDS", help="Time for this long instead.")] = None,
    threads: Annotated[
        list[str] | None, typer.Option(metavar="N[,N]", help="Concurrent callers; several are swept.  [default: 1]")
    ] = None,
    batch: Annotated[list[str] | None, typer.Option(metavar="N[,N]", help="Rows in a call; several are swept.")] = None,
    rate: Annotated[
        float | None, typer.Option(metavar="QPS", help="Poisson arrivals, each timed from when it was due.")
    ] = None,
    max_latency: Annotated[
        float | None, typer.Option(metavar="MS", help="Find the highest rate with this p99; with --rate, check it.")
    ] = None,
    lowest_int_value: Annotated[int | None, typer.Option(metavar="N", help="The least generated integer.")] = None,
    highest_int_value: Annotated[int | None, typer.Option(metavar="N", help="The greatest generated integer.")] = None,
    prompt_tokens: Annotated[
        int | None, typer.Option(metavar="N", help="A generated prompt's length.  [default: 128]")
    ] = None,
    new_tokens: Annotated[
        int | None, typer.Option(metavar="N", help="Tokens to generate in a call.  [default: 64]")
    ] = None,
    plans: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For a model that generates: what hotlap.accelerate saved.")
    ] = None,
    baseline: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An earlier --json. Exit 1 on a regression from it.")
    ] = None,
    threshold: Annotated[float, typer.Option(metavar="X", help="The slowdown that --baseline allows.")] = 0.1,
    html: flags.HtmlFlag = None,
    csv: Annotated[bool, typer.Option("--csv", help="Write CSV to stdout, or to a FILE.csv that follows.")] = False,
    *,
    as_json: JsonFlag = False,
    verbose: VerboseFlag = False,
    **shared: Any,
) -> None:
    """Measure latency, throughput, tokens a second, memory and energy, or race several models or devices."""
    with command(as_json, verbose) as outcome:
        from contextlib import redirect_stdout

        from hotlap.api.bench import bench as run_benchmark
        from hotlap.report.benchmark_csv import benchmark_csv
        from hotlap.report.benchmark_terminal import show_benchmark, show_summary, show_warnings
        from hotlap.report.status import status

        sheet = next((name for name in models if csv and name.lower().endswith(".csv")), None)
        if csv and as_json and not sheet:
            raise InputError("--json and --csv cannot share stdout. Name a file: --csv FILE.csv")
        with status() as progress, redirect_stdout(sys.stderr):  # a module's own file may print
            result = run_benchmark(
                [name for name in models if name != sheet],
                samples,
                device=device or "auto",
                columns=column,
                shapes=flags.parse_shape_flags(shape),
                batch=_numbers("--batch", batch) or None,
                threads=_numbers("--threads", threads) or 1,
                inferences=inferences,
                warmup_runs=warmup_runs,
                duration=duration,
                rate=rate,
                max_latency=max_latency,
                lowest_int_value=lowest_int_value,
                highest_int_value=highest_int_value,
                prompt_tokens=prompt_tokens,
                new_tokens=new_tokens,
                plans=plans,
                baseline=baseline,
                threshold=threshold,
                html=html,
                csv=sheet,
                progress=progress,
                **flags.keywords(shared),
            )
        outcome.document = result.to_json()
        outcome.exit_status = 0 if result.passed else CheckError.exit_status
        if csv and not sheet:
            sys.stdout.buffer.write(benchmark_csv(outcome.document).encode(errors="replace"))
        if as_json or (csv and not sheet):
            show_summary(outcome.document)
        else:
            show_benchmark(outcome.document)
        show_warnings(outcome.document)


def _numbers(flag: str, values: list[str] | None) -> list[int]:
    try:
        return list(dict.fromkeys(int(part) for value in values or () for part in value.split(",")))
    except ValueError:
        raise InputError(f"{flag} takes whole numbers, such as 4 or 1,2,4, not {','.join(values or ())!r}.") from None
