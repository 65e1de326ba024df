"""`hotlap.load`: a plan as it was tuned, or a model as it is. It never searches."""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from hotlap.backends.request import DeviceRequest, device_request
from hotlap.backends.session_request import SessionRequest, is_session_options
from hotlap.errors import InputError, import_extra
from hotlap.model.pytorch import is_module
from hotlap.plans.load import open_plan
from hotlap.plans.model import Model
from hotlap.plans.session_settings import on_first_provider
from hotlap.remote.target import Remote
from hotlap.sources.kinds import open_source
from hotlap.sources.source import InputRequest, Source
from hotlap.system.settings import StrPath

_ABOUT_ONE_DEVICE = ("device", "provider", "options", "memory", "vai_config", "cache_path", "compile_cache")
_FOR_THIS_PROCESS = (
    "sess_options", "providers", "provider_options", "threads", "module", "disabled_optimizers", "enable_fallback",
    "read_config_from_model",
)  # fmt: skip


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
    on: str | None = None,
    runner: StrPath | None = None,
    runner_kind: str | None = None,
    remote_dir: StrPath | None = None,
    remote_python: StrPath | None = None,
    remote_timeout: float | None = None,
    path_or_bytes: Any = None,
    disabled_optimizers: Iterable[str] | None = None,
    enable_fallback: bool | int | None = None,
    read_config_from_model: bool | int | None = None,
) -> Model:
    """Open a plan as it was tuned, or a model at full precision on the best device that works.

    A PyTorch module is exported with `samples`. For a plan that was made from one, `module` is that module: it runs
    the calls that the plan does not cover, and the recipes that cannot be stored without it. `allow_code` runs
    the code in a plan that you did not make on this machine.

    With `on`, the model is sent to that target once, and every call runs there.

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
    if remote := Remote.among(given):
        given["sess_options"] = sess_options
        if here := [name for name in _FOR_THIS_PROCESS if given[name] is not None]:
            raise InputError(f"{here[0]}= cannot go to {remote}. Leave it out; device= and options= set up the target.")
        source = open_source(path_or_bytes if model is None else model, weights, allow_pickle, if_random="refuse")
        return _on_target(source, InputRequest(samples, to_inputs=to_inputs), device_request(given), remote)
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


def _on_target(source: Source, inputs: InputRequest, request: DeviceRequest, remote: Remote) -> Model:
    from hotlap.remote.loaded import RemoteModel
    from hotlap.remote.runner_lookup import with_runner

    source = source.fetched(request)
    remote = with_runner(remote, [source])
    if source.kind != "module":
        feeds = [] if inputs.samples is None else source.read_calls(inputs).feeds[:1]
        return RemoteModel(source.portable_for(feeds, request)[0], source.name, feeds, request, remote)
    if remote.runner:
        raise InputError("A runner takes a program. Make one: hotlap.export(module, samples, 'model.pte').")
    from hotlap.remote.loaded_module import RemoteModule

    with tempfile.TemporaryDirectory(prefix="hotlap-") as scratch:
        return RemoteModule(*source.portable(inputs, Path(scratch)), request, remote)
