"""The one way to open a plan, of any kind."""

from collections.abc import Callable
from functools import partial
from typing import Any

from hotlap.backends.request import DeviceRequest
from hotlap.errors import InputError, import_extra
from hotlap.plans.model import Model
from hotlap.plans.opening import Opening
from hotlap.plans.plan import Plan
from hotlap.plans.session_settings import open_as_asked


def open_plan(
    plan: Plan,
    request: DeviceRequest,
    module: Any = None,
    samples: Any = None,
    to_inputs: Callable[[Any], Any] | None = None,
) -> Model:
    """`module` is the one that was tuned, and `samples` are calls to check it with."""
    if plan.kind == "module":
        import_extra("torch", "torch")
        from hotlap.plans.module.opening import ModuleOpening

        return open_as_asked(plan, request, lambda each: ModuleOpening(plan, each, module, samples, to_inputs).open())
    if plan.kind not in ("onnx", "executorch"):
        raise InputError(f"{plan.folder} is a plan of kind '{plan.kind}', which this version cannot open.")
    if module is not None:
        raise InputError(f"{plan.folder} runs without the module that it may have come from, so it takes no module.")
    return open_as_asked(plan, request, lambda each: _reopenable(Opening(plan, each).open(), plan))


def _reopenable(model: Model, plan: Plan) -> Model:
    model._reopen = partial(open_plan, plan)
    return model
