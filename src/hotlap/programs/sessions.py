"""An InferenceSession inside a program."""

import contextlib
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from hotlap.backends.request import DeviceRequest
from hotlap.backends.session_request import SessionRequest
from hotlap.backends.threads import thread_count
from hotlap.errors import HotlapError, InputError
from hotlap.measure.error import GUARD, measure_accuracy
from hotlap.model.generate import generate_samples
from hotlap.model.signature import Feed
from hotlap.plans import probes
from hotlap.plans.load import open_plan
from hotlap.plans.model import Model
from hotlap.plans.plan import Plan
from hotlap.programs.site import Answer, Site, Untunable, log
from hotlap.sources.kinds import open_source
from hotlap.sources.source import Source
from hotlap.system.files import file_digest, json_digest

_ROUNDING = 1e-3


def _arguments(output_names: Any, input_feed: Any, run_options: Any = None) -> tuple[Any, Any, Any]:
    return output_names, input_feed, run_options


class SessionSite(Site):
    """Only `run` is replaced. IO binding and the rest stay the session's own."""

    kind, method = "session", "run"

    is_as_its_baseline = False  # its options are the program's

    def _source(self) -> Source:
        # ONNX Runtime has no public way to ask a session for its model, and keeps these to build it again.
        return open_source(self.target._model_path or self.target._model_bytes)

    @cached_property
    def _signature(self) -> Any:
        return self._source().signature

    @cached_property
    def _digest(self) -> str:
        source = self._source()  # it may own the file
        return json_digest([file_digest(file) for file in source.files().values()])

    def digest(self) -> str:
        return self._digest

    def obstacle(self) -> str | None:
        if not getattr(self.original, "__module__", "").startswith("onnxruntime.") or hasattr(
            self.original, "__wrapped__"
        ):
            return "has a run of its own, which a tuned model would skip"
        try:
            self.digest()
        except HotlapError as error:
            return f"has a model that cannot be read again. {error}".rstrip(".")
        return None

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Hashable, Feed]:
        try:
            feed = dict(_arguments(*args, **kwargs)[1])
        except (TypeError, ValueError):
            raise Untunable("is called with other arguments than InferenceSession.run's") from None
        if feed.keys() - self._input_names:
            raise Untunable("is given other weights with each call")
        try:
            return None, self._signature.coerce(feed)
        except HotlapError:
            raise Untunable(self.obstacle() or "has a model or inputs that hotlap cannot read") from None

    @cached_property
    def _input_names(self) -> set[str]:
        return {each.name for each in self.target.get_inputs()}

    def accepts(self, kind: Hashable, feed: Feed) -> bool:
        return self._attempt(feed) is not None

    def _attempt(self, feed: Feed) -> list[Any] | None:
        import onnxruntime

        quiet = onnxruntime.RunOptions()
        quiet.log_severity_level = 4
        try:
            return self.original(None, feed, quiet)
        except Exception:
            return None

    def source(self, kind: Hashable, feeds: list[Feed]) -> tuple[Source, list[Any]]:
        return self._source(), feeds

    def open(self, plan: Plan, request: DeviceRequest) -> Model:
        """On no more threads than the program gave its session."""
        threads = self.target.get_session_options().intra_op_num_threads
        if 0 < threads < thread_count(plan.routes[0].recipe.options):
            request = replace(request, session=SessionRequest.of(threads=threads))
        model = open_plan(plan, request)
        self._require_the_same(model, plan)
        return model

    def _require_the_same(self, model: Model, plan: Plan) -> None:
        """A session's options can replace weights, and its file may have changed since it was read."""
        feeds, errors = list[Feed](), plan.probes.get("errors", [])
        with contextlib.suppress(HotlapError):
            is_probed = probes.FILE in plan.files
            feeds = probes.read_probes(plan) if is_probed else generate_samples(plan.signature, {}, count=2).feeds
        answered = [(feed, outputs) for feed in feeds[:2] if (outputs := self._attempt(feed)) is not None]
        feeds, theirs = [feed for feed, _ in answered], [outputs for _, outputs in answered]
        if not feeds:
            log.warning("%s takes no generated input, so only its file was compared with the plan.", self.name)
        ours = [model.run(None, feed) for feed in feeds]
        kinds = dict.fromkeys(plan.report.get("unverifiable", ()), "unverifiable") | plan.probes.get("kinds", {})
        found = measure_accuracy(plan.signature.output_names, theirs, ours, kinds).error
        if found > GUARD * max(_ROUNDING, *(error or 0.0 for error in [0.0, *errors])):
            raise InputError(f"{self.name} has other weights than its model's file: its answers differ by {found:.2g}.")

    def answer_with(self, models: Sequence[Model]) -> Answer:
        original = self.original
        types = {spec.name: spec.dtype for spec in models[0].get_inputs() if spec.is_tensor and spec.dtype.kind != "O"}
        has_adapters = bool(self.target.get_overridable_initializers())  # run options can then change the weights

        def answer(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            # Whatever is wrong with a call, the session says so in its own words, and with its own class of error.
            with contextlib.suppress(Exception):
                names, feed, options = _arguments(*args, **kwargs)
                as_declared = all(
                    value.dtype == types.get(name, value.dtype)
                    for name, value in feed.items()
                    if type(value) is np.ndarray
                )
                if as_declared and (options is None or not (has_adapters or options.terminate)):
                    return models[0].run(names, feed, options)
            return original(*args, **kwargs)

        return answer
