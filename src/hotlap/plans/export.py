"""A plan's winner as plain files, for a program that has no hotlap in it."""

import json
import shutil
from pathlib import Path, PurePosixPath
from typing import Any

from hotlap.errors import InputError
from hotlap.files import replacing_folder, write_json
from hotlap.plans.plan import Plan, read_plan
from hotlap.plans.route import Route
from hotlap.runtimes import import_runtime
from hotlap.settings import StrPath

SETTINGS = "settings.json"
FORMAT, FORMAT_VERSION = "hotlap-export", 1


def export_plan(plan_path: StrPath, folder: StrPath) -> list[Path]:
    """Write the model as ONNX or OpenVINO IR, and the settings to run it with. Returns the files."""
    plan, folder = read_plan(Path(plan_path).expanduser().absolute()), Path(folder).expanduser()
    route = plan.routes[0]
    if route.recipe.backend not in ("onnxruntime", "openvino", "providers", "executorch"):
        raise InputError(f"This plan's winner, '{route.recipe.name}', runs only in Python. Open it with hotlap.load.")
    _check_destination(folder)
    with replacing_folder(folder.resolve(), plan.readers) as scratch:
        write = {"openvino": _write_openvino, "executorch": _write_program}.get(route.recipe.backend, _write_onnx)
        settings = write(plan, route, scratch)
        report = plan.report
        document = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "recipe": route.recipe.name,
            **settings,
            **{part: specs for part, specs in plan.signature.to_json().items() if part != "defaults"},
            # hotlap sends other calls to the source; without hotlap, that is the caller's job.
            "checked_for": {
                "fixed_shapes": route.buckets,
                "sizes": route.sizes,
                "longest": route.longest,
                "value_bounds": route.bounds,
                "column_bounds": route.columns,
            },
            "evidence": {key: report.get(key) for key in ("speedup", "speedup_interval", "error", "tolerance")},
            "machine": plan.machine,
            "files": sorted(path.relative_to(scratch).as_posix() for path in scratch.rglob("*") if path.is_file()),
        }
        write_json(scratch / SETTINGS, document)
    return [folder / name for name in (*document["files"], SETTINGS)]  # type: ignore[misc]


def _check_destination(folder: Path) -> None:
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    try:
        earlier = json.loads((folder / SETTINGS).read_bytes())
        own = {SETTINGS, *earlier["files"]} if earlier["format"] == FORMAT else set()
    except (OSError, ValueError, KeyError, TypeError):
        own = set()
    if not own or any(path.relative_to(folder).as_posix() not in own for path in folder.rglob("*") if path.is_file()):
        raise InputError(
            f"{folder} holds files that are not an earlier export, so it was left alone. Choose a new folder."
        )


def _write_program(plan: Plan, route: Route, folder: Path) -> dict[str, Any]:
    shutil.copyfile(plan.checked_path(route.model), folder / "model.pte")
    return {"runtime": "executorch", "model": "model.pte", "device": route.recipe.device}


def _write_openvino(plan: Plan, route: Route, folder: Path) -> dict[str, Any]:
    from hotlap.backends.openvino import properties

    ov = import_runtime("openvino")
    model = ov.Core().read_model(str(plan.checked_path(route.model)))
    ov.save_model(model, str(folder / "model.xml"), compress_to_fp16=False)
    return {"runtime": "openvino", "model": "model.xml", "device": "CPU", "properties": properties(route.recipe)}


def _write_onnx(plan: Plan, route: Route, folder: Path) -> dict[str, Any]:
    from hotlap.backends.interface import Target
    from hotlap.backends.onnxruntime_session import session_settings

    main, home = plan.checked_path(route.model), PurePosixPath(route.model).parent
    for name in map(PurePosixPath, plan.files):
        if name.is_relative_to(home):
            copy = folder / name.relative_to(home)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(main.parent / name.relative_to(home), copy)
    options = route.recipe.options
    shapes = {name: tuple(shape) for name, shape in route.buckets[0].items()} if route.buckets else None
    return {
        "runtime": "onnxruntime",
        "model": main.name,
        "device": route.recipe.device,
        "provider": options.get("provider", "cpu"),
        "provider_options": options.get("options", {}),
        **session_settings(Target(main, plan.signature, shapes), options),
    }
