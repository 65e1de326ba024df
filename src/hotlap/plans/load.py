"""`hotlap.load`: a plan as it was tuned, or a model as it is. It never searches."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hotlap.backends.keywords import device_request
from hotlap.backends.request import DeviceRequest
from hotlap.errors import InputError, brief, import_extra
from hotlap.model.executorch import is_program
from hotlap.model.pytorch import is_module
from hotlap.plans.manifest import invalid
from hotlap.plans.model import Model
from hotlap.plans.opening import open_onnx_plan
from hotlap.plans.plan import Plan, is_plan, read_plan
from hotlap.settings import StrPath


def load(
    model: Any,
    samples: Any = None,
    *,
    device: str = "auto",
    provider: str | None = None,
    options: dict[str, Any] | None = None,
    memory: str | int | None = None,
    cache_dir: StrPath | None = None,
    vai_config: StrPath | None = None,
    cache_path: StrPath | None = None,
    compile_cache: bool | None = None,
    module: Any = None,
    to_inputs: Callable[[Any], Any] | None = None,
) -> Model:
    """Open a plan as it was tuned, or a model at full precision on the best device that works.

    A PyTorch module is exported with `samples`. For a plan that was made from one, `module` is that module: it runs
    the calls that the plan does not cover, and the recipes that cannot be stored without it.
    """
    return open_model(model, samples, device_request(locals()), module, to_inputs)


def open_model(
    model: Any, samples: Any, request: DeviceRequest, module: Any = None, to_inputs: Callable[[Any], Any] | None = None
) -> Model:
    if isinstance(model, str | os.PathLike) and is_plan(path := Path(model).expanduser().absolute()):
        return open_plan(read_plan(path), request, module)
    if module is not None:
        raise InputError("module= goes with a plan. To load a module itself, use hotlap.load(module, samples).")
    if is_program(model):
        from hotlap.plans.program_opening import open_program

        return open_program(Path(model), request)
    if is_module(model):
        import_extra("torch", "torch")
        from hotlap.plans.module_untuned import open_untuned_module

        return open_untuned_module(model, samples, request, to_inputs)
    if not isinstance(model, str | os.PathLike):
        kind = type(model).__name__
        raise InputError(f"A model is a plan, a torch.nn.Module, an ONNX path or an hf:// address, not a {kind}.")
    from hotlap.plans.untuned import open_untuned

    return open_untuned(model, request, samples)


def open_plan(plan: Plan, request: DeviceRequest, module: Any = None) -> Model:
    if plan.kind == "module":
        import_extra("torch", "torch")
        from hotlap.plans.module_opening import open_module_plan

        _check_interface(plan)
        return open_module_plan(plan, request, module)
    if plan.kind == "executorch":
        from hotlap.plans.program_opening import open_program_plan

        return open_program_plan(plan, request)
    if plan.kind != "onnx":
        raise InputError(f"{plan.folder} is a plan of kind '{plan.kind}', which this version cannot open.")
    if module is not None:
        raise InputError(f"{plan.folder} was made from an ONNX file, so it takes no module.")
    return open_onnx_plan(plan, request)


def _check_interface(plan: Plan) -> None:
    """Its nested trees are beyond the manifest's own check, so they are read once here."""
    from hotlap.model.pytorch.interface import Interface
    from hotlap.plans.module_source import FORMAT_VERSION

    if plan.extra["version"] != FORMAT_VERSION:
        return
    try:
        interface = Interface.from_json(plan.extra["interface"], [])
    except Exception as error:
        raise invalid(plan.folder, f"extra.interface cannot be read ({brief(error)})") from error
    if [port.name for port in interface.inputs] != plan.signature.input_names:
        raise invalid(plan.folder, "extra.interface and the signature have different inputs")
