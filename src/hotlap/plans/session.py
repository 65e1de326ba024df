"""The members of ONNX Runtime's InferenceSession beside `run`, whichever backend serves a model."""

import copy
import functools
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from hotlap.backends.onnxruntime_session import cpu_options, runtime_error
from hotlap.backends.providers.provider import CPU_PROVIDER
from hotlap.backends.providers.table import provider_named
from hotlap.backends.recipe import Recipe
from hotlap.backends.request import DeviceRequest
from hotlap.backends.session_request import SessionRequest, empty_session, listed_providers
from hotlap.backends.threads import thread_count
from hotlap.errors import InputError
from hotlap.model.signature import Signature, ValueSpec
from hotlap.plans.binding import Binding, as_value, lasting, read_value, spec_named, write_value
from hotlap.plans.metadata import Metadata, SourceFacts, source_facts, source_file
from hotlap.plans.router import Router
from hotlap.system.runtimes import import_runtime

log = logging.getLogger("hotlap")

_ON_THE_SAME_DEVICE = {"openvino-native": "openvino", "mps": "coreml"}


class SessionMembers:
    """Each means what it does in ONNX Runtime. One that the backend has nothing for raises an error that names it."""

    _router: Router
    _signature: Signature
    report: dict[str, Any]
    _reopen: "Callable[[DeviceRequest], SessionMembers] | None" = None
    """Loads the same model for another request."""
    _falls_back = False

    if TYPE_CHECKING:  # Model's own

        def run(
            self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
        ) -> list[Any]: ...

        def _take_over(self, other: Any) -> None: ...

    @property
    def _here(self) -> "SessionMembers":
        """The model that answers calls. A plan from a remote target opens another."""
        return self

    @property
    def _winner(self) -> Any:
        """The fast route's session, if ONNX Runtime runs it."""
        return self._here._router.start().session

    @property
    def _only_session(self) -> Any:
        """The session that is the whole model, with no other route and no check around it."""
        plan = self._here._router.plan
        is_whole = plan.kind == "onnx" and len(plan.routes) == 1 and not plan.extra
        return self._winner if is_whole and plan.routes[0].recipe.backend == "onnxruntime" else None

    @cached_property
    def _source_facts(self) -> SourceFacts:
        return source_facts(self._router.plan)

    def _refuse(self, member: str) -> NoReturn:
        name = self._here._router.plan.routes[0].recipe.name
        raise InputError(f"{member} needs a session of ONNX Runtime, and this model runs '{name}'.")

    # What it is

    def get_inputs(self) -> list[ValueSpec]:
        return self._specs(self._signature.inputs, "get_inputs")

    def get_outputs(self) -> list[ValueSpec]:
        return self._specs(self._signature.outputs, "get_outputs")

    def get_overridable_initializers(self) -> list[ValueSpec]:
        defaults = self._signature.defaults
        return copy.deepcopy(list(defaults)) if defaults and self._source_facts.can_override else []

    def _specs(self, specs: Sequence[ValueSpec], member: str) -> list[ValueSpec]:
        asked = self._router.request.session
        if asked and asked.is_literal and (session := self._only_session):  # it infers shapes, and options fix axes
            return [ValueSpec(each.name, each.type, each.shape) for each in getattr(session, member)()]
        return copy.deepcopy(list(specs))  # callers edit shapes to make a warm-up input

    def get_modelmeta(self) -> Metadata:
        """The source's, whatever rewrote it."""
        return copy.deepcopy(self._source_facts.metadata)

    def get_providers(self) -> list[str]:
        if session := self._winner:
            return list(session.get_providers())
        return list(dict.fromkeys([provider_for(self._here._router.plan.routes[0].recipe), CPU_PROVIDER]))

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        session = self._winner
        return copy.deepcopy(session.get_provider_options()) if session else {name: {} for name in self.get_providers()}

    def get_session_options(self) -> Any:
        if session := self._winner:
            return session.get_session_options()
        router = self._here._router
        options = cpu_options(router.request.session)
        options.intra_op_num_threads = thread_count(router.plan.routes[0].recipe.options, router.request)
        return options

    def get_input_memory_infos(self) -> list[Any]:
        return self._for_each(self._signature.inputs, "get_input_memory_infos")

    def get_output_memory_infos(self) -> list[Any]:
        return self._for_each(self._signature.outputs, "get_output_memory_infos")

    def get_input_epdevices(self) -> list[Any]:
        return self._for_each(self._signature.inputs, "get_input_epdevices")

    def _for_each(self, specs: Sequence[ValueSpec], member: str) -> list[Any]:
        """Every route but a plain session takes and gives arrays on the CPU."""
        if session := self._only_session:
            return list(getattr(session, member)())
        return list(getattr(_on_the_cpu(), member)()) * len(specs)

    def get_provider_graph_assignment_info(self) -> list[Any]:
        session = self._winner or self._refuse("get_provider_graph_assignment_info")
        return list(session.get_provider_graph_assignment_info())

    # Changing it

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Load the model again, as `hotlap.load` would with these. If that fails, it stays as it was."""
        listed, model = listed_providers(providers, provider_options) or {}, self._here
        request = model._router.request
        if model._reopen:
            asked = replace(request.session or SessionRequest(), providers=listed)
            fresh = DeviceRequest(cache_dir=request.cache_dir, allow_code=request.allow_code, session=asked)
            model._take_over(model._reopen(fresh))
        elif any(listed.values()) or next(iter(listed), CPU_PROVIDER) != self.get_providers()[0]:
            raise InputError(f"set_providers cannot move {self.report['model']}. Load it again with device=.")

    def enable_fallback(self) -> None:
        """If the device fails in a call, move to the CPU for good. Until this is called, that is a DeviceError."""
        if not self._here._reopen and self.get_providers() != [CPU_PROVIDER]:
            raise InputError(f"enable_fallback cannot move {self.report['model']} to the CPU. Catch DeviceError.")
        self._here._falls_back = True

    def disable_fallback(self) -> None:
        """Calls that a route was not checked for still go to the next."""
        self._here._falls_back = False

    def set_ep_dynamic_options(self, options: dict[str, str]) -> None:
        (self._winner or self._refuse("set_ep_dynamic_options")).set_ep_dynamic_options(options)

    def get_tuning_results(self) -> list[Any]:
        """Those of ONNX Runtime's own tunable operators. hotlap's are in `report`."""
        return list(session.get_tuning_results()) if (session := self._winner) else []

    def set_tuning_results(self, results: list[Any], *, error_on_invalid: bool = False) -> None:
        if results:
            session = self._winner or self._refuse("set_tuning_results")
            session.set_tuning_results(results, error_on_invalid=error_on_invalid)

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """The graphs that hotlap records for a route are not the caller's, and stay."""
        if session := self._only_session:
            session.release_captured_graph(graph_annotation_id)

    def end_profiling(self) -> str:
        """The fast route's profile, or "" if none was asked for. Each other route that ran writes its own."""
        asked, winner = self._router.request.session, self._winner
        if not (winner and asked and asked.fields.get("enable_profiling")):
            return ""
        for session in self._here._router.sessions():
            if session is not winner:
                session.end_profiling()
        return str(winner.end_profiling())

    def get_profiling_start_time_ns(self) -> int:
        return int(session.get_profiling_start_time_ns()) if (session := self._winner) else 0

    # Other ways to run it

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any = None,
        run_options: Any = None,
    ) -> None:
        """Another thread calls `callback(outputs, user_data, error)`. The error is "", or else there are no outputs."""
        if not callable(callback):
            raise InputError(f"run_async needs a function to call, not a {type(callback).__name__}.")
        feed = dict(input_feed)
        self._signature.check_names(list(feed))

        def work() -> None:
            try:
                outputs, message = self.run(output_names, feed, run_options), ""
            except Exception as error:
                outputs, message = [], str(error) or type(error).__name__
            try:
                callback(outputs, user_data, message)
            except Exception:
                log.exception("The callback of run_async failed.")

        _background(os.getpid()).submit(work)

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        if session := self._only_session:
            return self._counted(session.run_with_ort_values(output_names, input_dict_ort_values, run_options))
        outputs = self.run(output_names, self._feed_of(input_dict_ort_values), run_options)
        return list(map(as_value, outputs, output_names or self._signature.output_names))

    def run_with_ortvaluevector(
        self,
        run_options: Any,
        feed_names: Sequence[str],
        feeds: Any,
        fetch_names: Sequence[str],
        fetches: Any,
        fetch_devices: Sequence[Any],
    ) -> None:
        if session := self._only_session:
            session.run_with_ortvaluevector(run_options, feed_names, feeds, fetch_names, fetches, fetch_devices)
            return self._counted(None)
        if len(feeds) != len(feed_names) or len(fetches) not in (0, len(fetch_names)):
            raise InputError("run_with_ortvaluevector needs one value for each name, or an empty vector of fetches.")
        if any(device.device_type() != device.cpu() for device in fetch_devices):
            raise InputError("This model's fetch_devices can only be the CPU. Use io_binding.")
        outputs = self.run(fetch_names, self._feed_of(dict(zip(feed_names, feeds, strict=True))), run_options)
        wrapped = import_runtime("onnxruntime").OrtValue
        for at, (name, output) in enumerate(zip(fetch_names, outputs, strict=True)):
            if at < len(fetches):
                write_value(wrapped(fetches[at]), output, name)
            else:
                fetches.push_back(lasting(as_value(output, name)))
        return None

    def _feed_of(self, values: Mapping[str, Any]) -> dict[str, Any]:
        specs = self._signature.inputs + self._signature.defaults
        return {name: read_value(value, spec_named(specs, name, "inputs")) for name, value in values.items()}

    def _counted(self, result: Any) -> Any:
        router = self._here._router
        router.count(len(router.calls) - 1, "they come through an onnxruntime.IOBinding")
        return result

    def create_ortvalue_from_shape_and_type(
        self, shape: Sequence[int], element_type: Any, device_type: str, device_id: int = 0, vendor_id: int = -1
    ) -> Any:
        session = self._winner or _on_the_cpu()
        return session.create_ortvalue_from_shape_and_type(shape, element_type, device_type, device_id, vendor_id)

    def io_binding(self) -> Any:
        return session.io_binding() if (session := self._only_session) else Binding(self, self._signature)

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        if isinstance(iobinding, Binding):
            if iobinding._owner is not self:
                raise InputError("An IO binding must be used with the model that made it.")
            return iobinding._run(partial(self.run, run_options=run_options))
        router = self._here._router
        if router.plan.kind != "onnx" or router.plan.extra:  # a module's export has limits, which need the inputs
            raise InputError("run_with_iobinding takes what this model's io_binding() returns.")
        if len(router.calls) > 1:
            router.warn_once(
                "Only ONNX Runtime can read an onnxruntime.IOBinding, so the source answers its calls. "
                "For the tuned speed, use run or the model's own io_binding()."
            )
        router.source_session().run_with_iobinding(iobinding, run_options)
        return self._counted(None)

    # Private in ONNX Runtime, but Optimum and others read them

    @property
    def _sess(self) -> Any:
        """For `onnxruntime.IOBinding(model)`, which needs a real session of the source."""
        router = self._here._router
        if router.plan.kind != "onnx":
            raise AttributeError("This model has no session for an onnxruntime.IOBinding. Use its io_binding().")
        return router.source_session()._sess

    @property
    def _model_path(self) -> str | None:
        name = source_file(self._router.plan)
        return str(path) if name and (path := self._router.plan.folder / name).is_file() else None

    @property
    def _model_bytes(self) -> bytes | None:
        name = None if self._model_path else source_file(self._router.plan)
        return self._router.use_file(name, Path.read_bytes) if name else None


def provider_for(recipe: Recipe) -> str:
    """The provider that runs it or, for another backend, the one that stands for its device."""
    name = recipe.options.get("provider") or recipe.options.get("device", "cpu").partition(":")[0]
    return provider_named(_ON_THE_SAME_DEVICE.get(name, name)).ort_name


def require_running(run_options: Any) -> None:
    """For the backends that never see a call's RunOptions."""
    if not hasattr(run_options, "terminate"):
        raise InputError(f"run_options must be an onnxruntime.RunOptions, not a {type(run_options).__name__}.")
    if run_options.terminate:
        raise runtime_error("Fail", "Exiting due to terminate flag being set to true.")


@functools.cache
def _on_the_cpu() -> Any:
    return empty_session()


@functools.cache
def _background(process: int) -> ThreadPoolExecutor:
    """One for each process, since a fork has none of its parent's threads."""
    return ThreadPoolExecutor(thread_name_prefix="hotlap")
