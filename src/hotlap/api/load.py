"""`hotlap.load`: a plan as it was tuned, or a model as it is. It never searches."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from hotlap.backends.request import device_request
from hotlap.backends.session_request import SessionRequest, is_session_options
from hotlap.errors import InputError, import_extra
from hotlap.model.pytorch import is_module
from hotlap.plans.load import open_plan
from hotlap.plans.model import Model
from hotlap.plans.session_settings import on_first_provider
from hotlap.sources.kinds import open_source
from hotlap.sources.source import InputRequest
from hotlap.system.settings import StrPath

_ABOUT_ONE_DEVICE = ("device", "provider", "options", "memory", "vai_config", "cache_path", "compile_cache")


def load(
    model: Any = None,
    samples: Any = None,
    providers: Sequence[str | tuple[str, dict[Any, Any]]] | None = None,
    provider_options: Sequence[dict[Any, Any]] | None = None,
    *,
    sess_options: Any = None,
    threads: int | None = None,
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
    path_or_bytes: Any = None,
    disabled_optimizers: Iterable[str] | None = None,
    enable_fallback: bool | int | None = None,
    read_config_from_model: bool | int | None = None,
) -> Model:
    """Open a plan as it was tuned, or a model at full precision on the best device that works.

    A PyTorch module is exported with `samples`. For a plan that was made from one, `module` is that module: it runs
    the calls that the plan does not cover, and the recipes that cannot be stored without it. `allow_code` runs
    the code in a plan that you did not make on this machine.

    It also takes the arguments of `onnxruntime.InferenceSession`, in their order: `sess_options` may stand in the
    place of `samples`. Each is honoured, or refused by name.
    """
    given = dict(locals())
    if (model is None) == (path_or_bytes is None):
        raise InputError("Give one model to load.")
    if is_session_options(samples):
        if sess_options is not None:
            raise InputError("sess_options were given both by position and by name.")
        samples, sess_options = None, samples
    if providers is not None and (others := [name for name in _ABOUT_ONE_DEVICE if given[name] not in (None, "auto")]):
        raise InputError(f"providers= and {others[0]}= both set up the device. Leave one out.")
    keywords = {"disabled_optimizers": disabled_optimizers, "read_config_from_model": read_config_from_model}
    session = SessionRequest.of(sess_options, providers, provider_options, threads, enable_fallback, **keywords)
    model, request = path_or_bytes if model is None else model, device_request(given, session=session)
    if opset is not None and not is_module(model):
        raise InputError("opset= is for exporting a PyTorch module. An ONNX file or a plan keeps its own.")
    if module is None:
        source = open_source(model, weights, allow_pickle, if_random="refuse")
        inputs = InputRequest(samples, to_inputs=to_inputs)
        if source.kind == "module":
            return on_first_provider(request, partial(source.load, inputs))
        return source.load(inputs, request)
    if not (plan := open_source(model).plan):
        raise InputError("module= goes with a plan. To load a module itself, use hotlap.load(module, samples).")
    import_extra("torch", "torch")
    from hotlap.model.pytorch.loading import open_module

    # The plan shows whether its weights are the right ones.
    return open_plan(plan, request, open_module(module, weights, allow_pickle, if_random="ignore"), samples, to_inputs)
