"""`hotlap.load`: a plan as it was tuned, or a model as it is. It never searches."""

import os
from pathlib import Path
from typing import Any

from hotlap.backends.request import DeviceRequest
from hotlap.errors import InputError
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
) -> Model:
    """Open a plan as it was tuned, or an ONNX file at full precision on the best device that works."""
    request = DeviceRequest(device, provider, options or {}, memory, cache_dir)
    return open_model(model, samples, request)


def open_model(model: Any, samples: Any, request: DeviceRequest) -> Model:
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"A model is a plan, an ONNX path or an hf:// address, not a {type(model).__name__}.")
    path = Path(model).expanduser().absolute()
    if is_plan(path):
        return open_plan(read_plan(path), request)
    from hotlap.plans.untuned import open_untuned

    return open_untuned(model, request)


def open_plan(plan: Plan, request: DeviceRequest) -> Model:
    if plan.kind != "onnx":
        raise InputError(f"{plan.folder} is a plan of kind '{plan.kind}', which this version cannot open.")
    return open_onnx_plan(plan, request)
