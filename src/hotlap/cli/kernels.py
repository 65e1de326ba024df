"""`hotlap kernels`: rank kernel configurations, train the model that does it, and collect its timings."""

import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from hotlap.cli.common import JsonFlag, VerboseFlag, command
from hotlap.cli.options import choice
from hotlap.errors import InputError

app = typer.Typer(
    help="Pick the best kernel configuration without timing them all.", no_args_is_help=True, rich_markup_mode=None
)


def _columns(flag: str, help: str) -> Any:
    return typer.Option(flag, metavar="COLUMNS", help=f"{help} Separate them with commas.")


Tables = Annotated[list[Path], typer.Argument(metavar="TABLE...", help="Parquet, CSV, workbooks or JSON, or folders.")]
ProblemColumns = Annotated[list[str] | None, _columns("--problem", "More columns that describe the problem.")]
ConfigColumns = Annotated[list[str] | None, _columns("--config", "Columns that are options, whatever their names.")]
IgnoredColumns = Annotated[list[str] | None, _columns("--ignore", "Columns to leave out.")]
TimeColumn = Annotated[
    str | None, typer.Option(metavar="COLUMN", help="The kernel's time. COLUMN:us gives its unit too.")
]


@app.command()
def rank(
    names: Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", help="Kernels to rank, by name.")] = None,
    model_dir: Annotated[
        Path | None,
        typer.Option(
            "--model-dir", "--model_dir", help="A folder from `train`, or CK's. Default: the Hopper GEMM model."
        ),
    ] = None,
    m: Annotated[int | None, typer.Option("--m", help="Rows of the result.")] = None,
    n: Annotated[int | None, typer.Option("--n", help="Columns of the result.")] = None,
    k: Annotated[int | None, typer.Option("--k", help="The summed dimension.")] = None,
    layout: Annotated[str | None, choice("--layout", "LAYOUT", "rcr rrr crr ccr", "rcr, rrr, crr or ccr.")] = None,
    dtype: Annotated[str | None, typer.Option(help="Such as fp16, bf16 or fp8. Default: the model's.")] = None,
    extra: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="Another part of the problem, such as split_k=4."),
    ] = None,
    candidates: Annotated[
        Path | None, typer.Option(help="A table of configurations, or a file of CK names. Default: the model's own.")
    ] = None,
    top: Annotated[int, typer.Option(min=0, help="How many to show; 0 shows all.")] = 10,
    runnable_only: Annotated[bool, typer.Option("--runnable-only", help="Leave out kernels that cannot run.")] = False,
    as_json: JsonFlag = False,
    verbose: VerboseFlag = False,
) -> None:
    """Rank kernel configurations for one problem, best first."""
    with command(as_json, verbose) as outcome:
        from hotlap.kernels.choice import SHIPPED_MODEL
        from hotlap.kernels.predictor import Predictor
        from hotlap.kernels.values import ExtrapolationWarning
        from hotlap.report.kernels import show_ranking

        given = {"m": m, "n": n, "k": k, "layout": layout and layout.lower(), "dtype": dtype}
        problem = {**_pairs(extra or []), **{name: value for name, value in given.items() if value is not None}}
        predictor = Predictor(model_dir or SHIPPED_MODEL)
        configs = _candidates(predictor, candidates, names or [], problem)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ExtrapolationWarning)
            ranking = predictor.rank_kernels(problem, configs, runnable_only=runnable_only)
            if not ranking:
                raise InputError("No candidate can run this problem.")
            doubts = [str(warning.message) for warning in caught]
            known = predictor.predict_all(problem, (configs or predictor.candidates)[0])
        field = "tflops" if "tflops" in known else "calls_per_ms" if "latency_ms" in known else "calls_per_unit"
        shown = ranking[: top or None]
        outcome.document = {
            "problem": problem,
            "candidates": len(ranking),
            "ranking": [{"kernel_name": name, field: speed} for name, speed in shown],
            "warnings": doubts,
        }
        for doubt in doubts:
            _note(doubt)
        if not as_json:
            show_ranking(outcome.document)


@app.command()
def train(
    tables: Tables,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The model folder to write.")],
    format: Annotated[
        str, choice("--format", "FORMAT", "hotlap ck", "hotlap, or ck for Composable Kernel's own format.")
    ] = "hotlap",
    problem: ProblemColumns = None,
    config: ConfigColumns = None,
    ignore: IgnoredColumns = None,
    time: TimeColumn = None,
    folds: Annotated[int, typer.Option(help="Folds of held-out layers; 0 skips validation.")] = 5,
    compute_units: Annotated[
        int | None,
        typer.Option(help="The GPU's SMs or CUs, if no hw_num_cus column says. Default: 132, or 256 for CK."),
    ] = None,
    as_json: JsonFlag = False,
    verbose: VerboseFlag = False,
) -> None:
    """Train a model on kernel timings, and validate it on layers that it has not seen."""
    with command(as_json, verbose) as outcome:
        from hotlap.kernels import training
        from hotlap.report.kernels import show_scores

        outcome.document = report = training.train(
            tables,
            output,
            format=format,
            problem=problem or (),
            config=config or (),
            ignore=ignore or (),
            time=time,
            folds=folds,
            compute_units=compute_units,
            progress=_note,
        )
        if folds and report["validation"] is None:
            _note("The tables hold one layer, so none could be held out: the model is not validated.")
        if not as_json:
            show_scores(report)
            print(f"\nWrote {output}")


@app.command()
def evaluate(
    tables: Tables,
    model_dir: Annotated[
        Path | None,
        typer.Option("--model-dir", "--model_dir", help="The model to score. Default: cross-validate a new one."),
    ] = None,
    problem: ProblemColumns = None,
    config: ConfigColumns = None,
    ignore: IgnoredColumns = None,
    time: TimeColumn = None,
    as_json: JsonFlag = False,
    verbose: VerboseFlag = False,
) -> None:
    """Score a model's picks against measured timings."""
    with command(as_json, verbose) as outcome:
        from hotlap.kernels import evaluation
        from hotlap.kernels.predictor import is_model_folder
        from hotlap.report.kernels import show_scores

        if model_dir is None and is_model_folder(tables[0]):
            model_dir, *tables = tables
        outcome.document = report = evaluation.evaluate(
            tables,
            model_dir,
            problem=problem or (),
            config=config or (),
            ignore=ignore or (),
            time=time,
            progress=_note,
        )
        if seen := report["trained_on_shapes"]:
            _note(
                f"{seen} of {report['shapes']} shapes are from layers that the model was trained on: this flatters it."
            )
        if far := report["extrapolated_shapes"]:
            _note(f"{far} of {report['shapes']} shapes lie outside what the model was trained on.")
        if not as_json:
            show_scores(report)


@app.command()
def collect(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="TABLE", help="A .parquet or .csv file; resumed.")],
    shape: Annotated[list[str] | None, typer.Option(metavar="MxNxK", help="A shape to time. May be repeated.")] = None,
    shapes: Annotated[
        Path | None, typer.Option(help="A table with m, n and k. Default: about 1,000 transformer and random shapes.")
    ] = None,
    dtype: Annotated[str, choice("--dtype", "DTYPE", "bf16 fp16", "bf16 or fp16.")] = "bf16",
    budget: Annotated[float | None, typer.Option(metavar="SECONDS", help="Start no new shape after this long.")] = None,
    as_json: JsonFlag = False,
    verbose: VerboseFlag = False,
) -> None:
    """Check and time every configuration of hotlap's Triton GEMM on this GPU."""
    with command(as_json, verbose) as outcome:
        from hotlap.kernels import sweep

        wanted: list[Any] = [text.lower().replace("×", "x").replace(",", "x").split("x") for text in shape or []]
        wanted += sweep.read_shapes(shapes) if shapes else []
        outcome.document = report = sweep.collect(output, wanted or None, dtype=dtype, budget=budget, progress=_note)
        if not as_json:
            print(
                f"Timed {report['shapes_timed']} shapes on {report['device']}; {report['shapes_resumed']} were there."
            )
            print(f"{output} has {report['rows']:,} rows, of which {report['failed_rows']:,} failed.")
            if report["shapes_left"]:
                print(f"{report['shapes_left']} shapes are left: run the command again to go on.")


def _pairs(settings: list[str]) -> dict[str, Any]:
    if bad := [setting for setting in settings if "=" not in setting]:
        raise InputError(f"--set takes NAME=VALUE, such as split_k=4, not {bad[0]!r}.")
    pairs = (setting.split("=", 1) for setting in settings)
    return {name: int(value) if value.isdecimal() and len(value) < 20 else value for name, value in pairs}


def _candidates(predictor: Any, table: Path | None, names: list[str], problem: dict[str, Any]) -> list[Any] | None:
    from hotlap.kernels.ck.names import is_built_for, is_kernel_name, parse_kernel_name
    from hotlap.kernels.values import dtype_name

    listed = None
    if table:
        from hotlap.kernels.tables.candidates import read_candidates

        listed = list(read_candidates(table, tuple(problem)))
    if not names:
        # A table may hold kernels compiled for several dtypes and layouts.
        dtype, layout = problem.get("dtype") and dtype_name(problem["dtype"]), problem.get("layout", "rcr")
        for wanted in ((dtype, None), (None, layout)):
            listed = [c for c in listed or () if is_built_for(c["kernel_name"], *wanted)] or listed
        return listed
    if listed is None and all(map(is_kernel_name, names)):
        return names
    try:
        known = {config["kernel_name"]: config for config in listed or predictor.candidates}
    except InputError:  # the folder lists none, so each name must spell out its configuration
        known = {}
    return [known.get(name) or parse_kernel_name(name) for name in names]


def _note(text: str) -> None:
    from hotlap.report.text import plain

    print(plain(text), file=sys.stderr)
