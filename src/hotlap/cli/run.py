"""`hotlap run`."""

from pathlib import Path
from typing import Annotated

import typer

from hotlap.cli import options as flags
from hotlap.cli.common import JsonFlag, VerboseFlag, command


def run(
    model: Annotated[str, typer.Argument(help="A plan, an ONNX file or an hf:// address.")],
    samples: Annotated[
        Path, typer.Option(metavar="PATH", help="The inputs: a .npz or .npy file, or a folder of them.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT.npz", help="Gets one array for each output.")],
    batch: flags.BatchFlag = None,
    device: flags.DeviceFlag = "auto",
    provider: flags.ProviderFlag = None,
    option: flags.OptionFlag = None,
    memory: flags.MemoryFlag = None,
    pmode: flags.PmodeFlag = None,
    vai_config: flags.VaiConfigFlag = None,
    cache_path: flags.CachePathFlag = None,
    compile_cache: flags.CompileCacheFlag = None,
    cache_dir: flags.CacheFlag = None,
    as_json: JsonFlag = False,
    verbose: VerboseFlag = False,
) -> None:
    """Run a model or plan on samples, and save its outputs."""
    with command(as_json, verbose) as outcome:
        from hotlap.backends.providers.choice import parse_options
        from hotlap.backends.request import DeviceRequest
        from hotlap.hardware.power import power_mode
        from hotlap.model.results import check_results_path, join_results, save_results
        from hotlap.model.samples import check_batch
        from hotlap.plans.batch_run import run_samples
        from hotlap.report.devices import device_facts

        check_batch(batch)
        check_results_path(output, samples)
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
        with power_mode(pmode):
            done = run_samples(model, samples, batch, where)
        arrays = join_results(done.output_names, done.samples, done.outputs)
        save_results(output, arrays)
        outcome.document = {
            "output": str(output),
            "calls": len(done.outputs),
            **device_facts(done.report),
            "outputs": [{"name": name, "dtype": str(a.dtype), "shape": list(a.shape)} for name, a in arrays.items()],
        }
        if not as_json:
            provider = done.report.get("provider", "cpu")
            place = done.device if provider == "cpu" else f"{done.device} ({provider})"
            print(f"Ran {len(done.outputs):,} call(s) on {place}, and wrote {len(arrays)} array(s) to {output}")
