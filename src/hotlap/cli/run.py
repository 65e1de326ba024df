"""`hotlap run`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from hotlap.cli import options as flags
from hotlap.cli import remote as remote_flags
from hotlap.cli.common import JsonFlag, VerboseFlag, command


@flags.taking(flags.MODULE, flags.CODE, flags.DEVICE_SETUP, flags.POWER, remote_flags.TARGET, remote_flags.RUNNER)
def run(
    model: Annotated[str, typer.Argument(help="A plan, an ONNX or .pte file, a module or an hf:// address.")],
    samples: Annotated[Path, typer.Option(metavar="PATH", help=f"The inputs: {flags.SAMPLE_KINDS}")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT.npz", help="Gets one array for each output.")],
    column: flags.ColumnFlag = None,
    batch: flags.BatchFlag = None,
    device: flags.DeviceFlag = "auto",
    *,
    as_json: JsonFlag = False,
    verbose: VerboseFlag = False,
    **shared: Any,
) -> None:
    """Run a model or plan on samples, and save its outputs."""
    with command(as_json, verbose) as outcome:
        from hotlap.api.run import run as run_samples
        from hotlap.backends.request import device_request
        from hotlap.model.results import check_results_path, save_results
        from hotlap.model.samples import check_batch
        from hotlap.model.stored import source_readers
        from hotlap.remote.target import Remote
        from hotlap.sources.kinds import open_source

        check_batch(batch)
        check_results_path(output, samples)
        where, remote = device_request(flags.keywords(shared), device=device), Remote.among(shared)
        source = open_source(model, shared["weights"], shared["allow_pickle"], if_random="refuse")
        ran = run_samples(source, samples, batch, where, remote, column)
        arrays, facts = ran.arrays, ran.facts
        save_results(output, arrays, source_readers(model, samples, shared.get("weights")))
        outcome.document = {
            "output": str(output),
            **facts,
            "outputs": [{"name": name, "dtype": str(a.dtype), "shape": list(a.shape)} for name, a in arrays.items()],
        }
        if not as_json:
            place = facts["device"] + ("" if facts["provider"] in (None, "cpu") else f" ({facts['provider']})")
            place += f" of {facts['target']}" if remote else ""
            print(f"Ran {facts['calls']:,} call(s) on {place}, and wrote {len(arrays)} array(s) to {output}")
