"""`hotlap run`."""

from pathlib import Path
from typing import Annotated

import typer

from hotlap.cli import options as flags
from hotlap.cli import remote as remote_flags
from hotlap.cli.common import JsonFlag, VerboseFlag, command


def run(
    model: Annotated[str, typer.Argument(help="A plan, an ONNX or .pte file, a module or an hf:// address.")],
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
    on: remote_flags.OnFlag = None,
    runner: remote_flags.RunnerFlag = None,
    runner_kind: remote_flags.RunnerKindFlag = None,
    remote_dir: remote_flags.RemoteDirFlag = None,
    remote_python: remote_flags.RemotePythonFlag = None,
    remote_timeout: remote_flags.RemoteTimeoutFlag = None,
    cache_dir: flags.CacheFlag = None,
    as_json: JsonFlag = False,
    verbose: VerboseFlag = False,
) -> None:
    """Run a model or plan on samples, and save its outputs."""
    with command(as_json, verbose) as outcome:
        from hotlap.backends.providers.choice import parse_options
        from hotlap.backends.request import DeviceRequest
        from hotlap.model.results import check_results_path, save_results
        from hotlap.model.samples import check_batch
        from hotlap.remote.running import run_here, run_remotely
        from hotlap.remote.target import Remote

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
        remote = Remote.of(on, runner, runner_kind, remote_dir, remote_python, remote_timeout)
        ran = run_remotely(model, samples, batch, where, remote) if remote else run_here(model, samples, batch, where)
        arrays, facts = ran.arrays, ran.facts
        save_results(output, arrays)
        outcome.document = {
            "output": str(output),
            **facts,
            "outputs": [{"name": name, "dtype": str(a.dtype), "shape": list(a.shape)} for name, a in arrays.items()],
        }
        if not as_json:
            place = facts["device"] + ("" if facts["provider"] in (None, "cpu") else f" ({facts['provider']})")
            place += f" of {facts['target']}" if remote else ""
            print(f"Ran {facts['calls']:,} call(s) on {place}, and wrote {len(arrays)} array(s) to {output}")
