"""`hotlap.load`: a plan as it was tuned, or a model as it is. It never searches."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hotlap.backends.keywords import device_request
from hotlap.backends.request import DeviceRequest
from hotlap.errors import InputError, import_extra
from hotlap.model.executorch import is_program
from hotlap.model.pytorch import is_module
from hotlap.plans.carried_code import refuse_foreign_code
from hotlap.plans.model import Model
from hotlap.plans.opening import Opening
from hotlap.plans.plan import Plan, is_plan, read_plan
from hotlap.system.settings import StrPath

if TYPE_CHECKING:
    from hotlap.model.pytorch.loading import IfRandom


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
    weights: StrPath | None = None,
    allow_pickle: bool = False,
    allow_code: bool = False,
) -> Model:
    """Open a plan as it was tuned, or a model at full precision on the best device that works.

    A PyTorch module is exported with `samples`. For a plan that was made from one, `module` is that module: it runs
    the calls that the plan does not cover, and the recipes that cannot be stored without it. `allow_code` runs
    the code in a plan that you did not make on this machine.
    """
    request = device_request(locals())
    if module is None:
        model = with_weights(model, weights, allow_pickle)
    else:  # the plan shows whether its weights are the right ones
        module = _opened(module, weights, allow_pickle, "ignore")
    return open_model(model, samples, request, module, to_inputs)


def with_weights(model: Any, weights: StrPath | None, allow_pickle: bool) -> Any:
    """A module, opened and fit to give answers. Any other model as it is."""
    if is_module(model) and not (isinstance(model, str | os.PathLike) and is_plan(Path(model).expanduser())):
        return _opened(model, weights, allow_pickle, "refuse")
    if weights is not None:
        raise InputError(f"A weights file is for a PyTorch module, and {model} has its own.")
    return model


def _opened(module: Any, weights: StrPath | None, allow_pickle: bool, if_random: "IfRandom") -> Any:
    import_extra("torch", "torch")
    from hotlap.model.pytorch.loading import open_module

    return open_module(module, weights, allow_pickle, if_random=if_random)


def open_model(
    model: Any, samples: Any, request: DeviceRequest, module: Any = None, to_inputs: Callable[[Any], Any] | None = None
) -> Model:
    if isinstance(model, str | os.PathLike) and is_plan(path := Path(model).expanduser().absolute()):
        return open_plan(read_plan(path), request, module, samples, to_inputs)
    if module is not None:
        raise InputError("module= goes with a plan. To load a module itself, use hotlap.load(module, samples).")
    if is_program(model):
        from hotlap.plans.program_opening import open_program

        return open_program(Path(model), request)
    if is_module(model):
        import_extra("torch", "torch")
        from hotlap.sources.module.untuned import open_untuned_module

        return open_untuned_module(model, samples, request, to_inputs)
    if not isinstance(model, str | os.PathLike):
        kind = type(model).__name__
        raise InputError(f"A model is a plan, a torch.nn.Module, an ONNX path or an hf:// address, not a {kind}.")
    from hotlap.plans.untuned import open_untuned

    return open_untuned(model, request, samples)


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

        return ModuleOpening(plan, request, module, samples, to_inputs).open()
    if plan.kind == "executorch":
        from hotlap.plans.program_opening import ProgramOpening

        refuse_foreign_code(plan, plan.routes, request)
        return ProgramOpening(plan, request).open()
    if plan.kind != "onnx":
        raise InputError(f"{plan.folder} is a plan of kind '{plan.kind}', which this version cannot open.")
    if module is not None:
        raise InputError(f"{plan.folder} was made from an ONNX file, so it takes no module.")
    return Opening(plan, request).open()
