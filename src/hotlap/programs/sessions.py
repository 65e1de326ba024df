"""An InferenceSession inside a program."""

import contextlib
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from hotlap.backends.request import DeviceRequest
from hotlap.errors import HotlapError
from hotlap.model.signature import Feed
from hotlap.plans.load import open_plan
from hotlap.plans.model import Model
from hotlap.plans.plan import Plan
from hotlap.programs.site import Answer, Site, Untunable
from hotlap.sources.kinds import open_source
from hotlap.sources.source import Source


def _arguments(output_names: Any, input_feed: Any, run_options: Any = None) -> tuple[Any, Any, Any]:
    return output_names, input_feed, run_options


class SessionSite(Site):
    """Only `run` is replaced. IO binding and the rest stay the session's own."""

    kind, method = "session", "run"

    is_as_its_baseline = False  # its options are the program's

    @cached_property
    def _source(self) -> Source:
        # ONNX Runtime has no public way to ask a session for its model, and keeps these to build it again.
        return open_source(self.target._model_path or self.target._model_bytes)

    def digest(self) -> str:
        assert self._source.graph
        return self._source.graph.digest

    def obstacle(self) -> str | None:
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
            return None, self._source.signature.coerce(feed)  # type: ignore[union-attr]
        except HotlapError:
            raise Untunable(self.obstacle() or "is given values that are no arrays") from None

    @cached_property
    def _input_names(self) -> set[str]:
        return {each.name for each in self.target.get_inputs()}

    def accepts(self, kind: Hashable, feed: Feed) -> bool:
        import onnxruntime

        quiet = onnxruntime.RunOptions()
        quiet.log_severity_level = 4
        try:
            self.original(None, feed, quiet)
        except Exception:
            return False
        return True

    def source(self, kind: Hashable, feeds: list[Feed]) -> tuple[Source, list[Any]]:
        return self._source, feeds

    def open(self, plan: Plan, request: DeviceRequest) -> Model:
        return open_plan(plan, request)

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
