"""`hotlap.load`: a plan as it was tuned, or a model as it is. It never searches."""

from collections.abc import Callable
from typing import Any

from hotlap.backends.request import device_request
from hotlap.errors import InputError, import_extra
from hotlap.model.pytorch import is_module
from hotlap.plans.load import open_plan
from hotlap.plans.model import Model
from hotlap.sources.kinds import open_source
from hotlap.sources.source import InputRequest
from hotlap.system.settings import StrPath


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
    opset: int | None = None,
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
    if opset is not None and not is_module(model):
        raise InputError("opset= is for exporting a PyTorch module. An ONNX file or a plan keeps its own.")
    if module is None:
        source = open_source(model, weights, allow_pickle, if_random="refuse")
        return source.load(InputRequest(samples, to_inputs=to_inputs), request)
    if not (plan := open_source(model).plan):
        raise InputError("module= goes with a plan. To load a module itself, use hotlap.load(module, samples).")
    import_extra("torch", "torch")
    from hotlap.model.pytorch.loading import open_module

    # The plan shows whether its weights are the right ones.
    return open_plan(plan, request, open_module(module, weights, allow_pickle, if_random="ignore"), samples, to_inputs)
