"""`hotlap export`: modules to checked ONNX files, or a plan's winner to files for another runtime."""

from pathlib import Path
from typing import Annotated, Any

import typer

from hotlap.cli import options as flags
from hotlap.cli.common import JsonFlag, VerboseFlag, command
from hotlap.cli.remote import CHIPSET
from hotlap.errors import HotlapError, InputError, brief

_CPUS = "avx512-vnni avx512 avx-vnni avx2 arm64 neon-dot neon portable"


@flags.taking(flags.MODULE, CHIPSET)
def export(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="MODULE...|PLAN",
            help="file.py:name, package.module:name, a .pt2 file or a folder of them; or a plan.",
            show_default=False,
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="OUT.onnx, OUT.pte, or a folder for several modules or a plan.")
    ],
    form: Annotated[str | None, flags.choice("--format", "c", "c", "Write a plan as a C library.")] = None,
    cpu: Annotated[
        str | None,
        flags.choice("--cpu", "SET", _CPUS, "The library's instruction set, or arm64.  [default: this CPU's]"),
    ] = None,
    name: Annotated[str | None, typer.Option(help="The library's name, which starts its functions' too.")] = None,
    samples: flags.SamplesFlag = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=1x128", help="An input's shape. For a C library also ranges, as in NAME=*x1-128."),
    ] = None,
    opset: Annotated[int | None, typer.Option(help="The ONNX opset.  [default: 18]")] = None,
    backend: Annotated[
        str | None,
        flags.choice("--backend", "xnnpack|portable|enn", "xnnpack portable enn", "For a .pte.  [default: xnnpack]"),
    ] = None,
    input_name: Annotated[list[str] | None, typer.Option(help="Rename the inputs. Repeat, in order.")] = None,
    output_name: Annotated[list[str] | None, typer.Option(help="Rename the outputs. Repeat, in order.")] = None,
    static: Annotated[bool, typer.Option("--static", help="Fix every axis, the batch included.")] = False,
    tolerance: Annotated[float | None, typer.Option(help="The error allowed.  [default: 1e-4 for float32]")] = None,
    *,
    as_json: JsonFlag = False,
    verbose: VerboseFlag = False,
    **shared: Any,
) -> None:
    """Export PyTorch modules to ONNX or ExecuTorch, checked against eager mode; or a plan as plain files or for C."""
    with command(as_json, verbose) as outcome:
        from hotlap.report.export import show_exports

        is_plan = any((Path(source) / "plan.json").is_file() for source in sources)
        if form is not None and form.lower() != "c":
            raise InputError(f"--format takes c, not {form!r}. Leave it out for the files of the winner's own runtime.")
        if form and not is_plan:
            raise InputError(f"{sources[0]} is no plan, which a C library is made from. Run hotlap tune -o PLAN first.")
        if not form and (cpu is not None or name is not None):
            raise InputError("--cpu and --name are for a C library. Add --format c.")
        options = {
            "samples": samples,
            "shapes": None if form else flags.parse_shape_flags(shape),
            "opset": opset,
            "backend": backend,
            "input_names": input_name or None,
            "output_names": output_name or None,
            "dynamic": False if static else None,
            "tolerance": tolerance,
            **{key: value or None for key, value in shared.items()},
        }
        options = {key: value for key, value in options.items() if value is not None}
        if is_plan:
            if len(sources) > 1 or options:
                raise InputError("A plan is exported by itself, as it was tuned: hotlap export PLAN -o FOLDER.")
            if output.suffix.lower() in (".onnx", ".xml", ".pte", ".so", ".dylib", ".a", ".c") and not output.is_dir():
                raise InputError(f"A plan is exported as several files, so -o takes a folder, not {output}.")
            library = {"cpu": cpu, "name": name, "shapes": shape or ()} if form else None
            outcome.document = _export_plan(Path(sources[0]), output, library, as_json)
            return
        results = _export_modules(
            _targets(sources, output, ".pte" if backend or shared["chipset"] else ".onnx"), options, verbose
        )
        outcome.document = {**(results[0] if len(results) == 1 else {}), "results": results}
        outcome.exit_status = max(result.get("exit_status", 0) for result in results)
        if not as_json:
            show_exports(results)


def _export_plan(plan: Path, folder: Path, library: dict[str, Any] | None, as_json: bool) -> dict[str, Any]:
    from hotlap.plans.export.folder import export_plan
    from hotlap.report.export import show_exported_plan

    if library:
        from hotlap.plans.export.c.library import export_library

        exported = export_library(plan, folder, **library)
    else:
        exported = export_plan(plan, folder)
    document = {**vars(exported), "plan": str(plan), "files": [str(file) for file in exported.files]}
    if not as_json:
        show_exported_plan(document)
    return document


def _targets(sources: list[str], output: Path, suffix: str) -> list[tuple[str, Path]]:
    """Each module, with the file that it becomes."""
    from hotlap.model.pytorch import name_of

    modules = []
    for source in sources:
        if not Path(source).is_dir():
            modules.append(source)
        elif programs := sorted(file for file in Path(source).glob("*.pt2") if not file.name.startswith(".")):
            modules += map(str, programs)
        else:
            raise InputError(f"The folder {source} is no plan, and holds no .pt2 files.")
    if output.suffix.lower() in (".onnx", ".pte") and not output.is_dir():
        if len(modules) > 1:
            raise InputError(f"{len(modules)} modules cannot go into one file. Give -o a folder.")
        return [(modules[0], output)]
    if output.is_file() or (output.suffix and not output.is_dir() and len(modules) == 1):
        raise InputError(f"-o takes a file ending in .onnx or .pte, or a folder, not {output}.")
    targets: dict[str, tuple[str, Path]] = {}
    for module in modules:
        name, number = name_of(module), 1
        while name.lower() in targets:
            number += 1
            name = f"{name_of(module)}-{number}"
        targets[name.lower()] = (module, output / f"{name}{suffix}")
    return list(targets.values())


def _export_modules(targets: list[tuple[str, Path]], options: dict[str, Any], verbose: bool) -> list[dict[str, Any]]:
    import sys
    import traceback
    from dataclasses import asdict

    from hotlap.api.export import export as export_module

    results = []
    for source, path in targets:
        print(f"Exporting {source}", file=sys.stderr)
        try:
            result = export_module(source, path=path, **options)
        except Exception as error:
            if len(targets) == 1:
                raise
            if verbose:
                traceback.print_exc()
            known = isinstance(error, HotlapError)
            status = error.exit_status if isinstance(error, HotlapError) else InputError.exit_status
            reason = str(error) if known else f"{type(error).__name__}: {brief(error)}"
            results.append({"module": source, "status": "failed", "reason": reason, "exit_status": status})
        else:
            results.append({"module": source, "status": "ok", **asdict(result), "path": str(result.path)})
    return results
