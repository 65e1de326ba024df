"""The object that `tune` and `load` return."""

import copy
import pkgutil
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import numpy as np

from hotlap.backends.interface import InPlace, Run
from hotlap.backends.onnxruntime_session import plain_message, runtime_error
from hotlap.backends.providers.provider import CPU_PROVIDER
from hotlap.backends.request import DeviceRequest
from hotlap.errors import DeviceError, HotlapError, InputError
from hotlap.model.signature import Feed, Shapes, shapes_of
from hotlap.plans.calling import like_the_inputs
from hotlap.plans.plan import DamagedPlan, Plan
from hotlap.plans.router import Router
from hotlap.plans.session import SessionMembers, require_running
from hotlap.plans.stream import Stream
from hotlap.system import forks
from hotlap.system.settings import StrPath

_REMEMBERED_SHAPES = 4096
_UNPACK = "hotlap.plans.pickling:unpack"  # a pickle names it, as its way to open any kind of plan


class Model(SessionMembers):
    """A model ready to run. Get one from `hotlap.tune` or `hotlap.load`. Safe to call from many threads."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._signature = router.plan.signature
        self._output_names = self._signature.output_names
        self._default_names = {spec.name for spec in self._signature.defaults}
        self._known: dict[tuple[Any, ...], Run] = {}
        device = router.plan.routes[0].recipe.device
        self.report: dict[str, Any] = {"device": device, **copy.deepcopy(router.plan.report), **router.start().details}
        """How the model was chosen and checked. docs/reference.md lists the keys."""
        forks.notify_after_fork(self)

    def _after_fork(self) -> None:
        self._known = {}

    def _take_over(self, other: "Model") -> None:
        kept = {key: self.report[key] for key in ("plan", "cached") if key in self.report}
        self._router, self.report, self._known = other._router, other.report | kept, {}

    @classmethod
    def _from_plan(cls, plan: Plan, request: DeviceRequest | None = None) -> "Model":
        return cls(Router(plan, request or DeviceRequest()))

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """As `InferenceSession.run`: the named outputs, or all of them for None."""
        if run_options is not None:
            require_running(run_options)
            if self._default_names:
                return self._run_carefully(output_names, input_feed, run_options)
        # The hot path: names, types and shapes that were valid once need no second look.
        try:
            key: tuple[Any, ...] = ()
            for name, value in input_feed.items():
                key += (name, value.dtype, value.shape)
            return self._known[key](output_names or self._output_names, input_feed, run_options)  # type: ignore[arg-type]
        except Exception:
            pass  # the careful path takes every valid form, and explains the rest
        return self._run_carefully(output_names, input_feed, run_options)

    def _run_carefully(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], options: Any
    ) -> list[Any]:
        names = list(output_names or self._output_names)
        try:
            self._signature.check_output_names(output_names)
            feed = self._signature.coerce(self._by_column_names(input_feed))
        except InputError as error:
            raise runtime_error("InvalidArgument", str(error)) from error.__cause__
        # Only the source still has its initializers to override, which an adapter hidden in the options may do.
        adapts = options is not None and self._default_names and self._source_facts.can_override
        first = len(self._router.calls) - 1 if adapts or self._default_names & feed.keys() else 0
        run = self._router.choose(shapes_of(feed), first)
        try:
            outputs = run(names, feed, options)
        except Exception as error:
            return self._run_source_instead(error, names, feed, options)
        if not adapts:
            self._remember(input_feed, feed, run)
        return outputs

    def _by_column_names(self, feed: Mapping[str, Any]) -> Mapping[str, Any]:
        if not (isinstance(feed, Mapping) and any(hasattr(value, "columns") for value in feed.values())):
            return feed
        from hotlap.model.raw.samples import by_column_names

        return by_column_names(feed, self._signature, self._router.plan.preprocessing)

    def _remember(self, given: Mapping[str, Any], feed: Feed, run: Run) -> None:
        # Strings are never remembered: an object array can hold bytes, which must be decoded.
        if all(isinstance(feed.get(name), np.ndarray) and feed[name].dtype.kind != "O" for name in given):
            if len(self._known) >= _REMEMBERED_SHAPES:
                self._known = {}
            self._known[tuple(part for name in given for part in (name, feed[name].dtype, feed[name].shape))] = run

    def _run_source_instead(self, error: Exception, names: list[str], feed: Feed, options: Any) -> list[Any]:
        if options is not None:
            require_running(options)
        if isinstance(error, DeviceError) and self._falls_back:
            self._router.warn_once(f"{str(error).rstrip('.')}. The model runs on the CPU from now on.")
            failed = {"device": self.report["device"], "provider": self.report.get("provider"), "reason": str(error)}
            self.set_providers([CPU_PROVIDER])
            self.report["fallbacks"], self._falls_back = [failed], False
            return self._run_carefully(names, feed, options)
        if isinstance(error, HotlapError):
            raise error
        # A plan with no files of its own is a trial's, whose failures the source must not hide.
        if (last := len(self._router.calls) - 1) and self._router.plan.files:
            try:
                outputs = self._router.source()(names, feed, options)
            except DamagedPlan:
                raise
            except Exception as source_error:
                error = source_error
            else:
                self._router.warn_once(f"The tuned path failed ({plain_message(error)}), so the source answered.")
                self._router.count(last)
                return outputs
        raise runtime_error(
            type(error).__name__, f"The model cannot run on this input: {plain_message(error)}"
        ) from error

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Inputs by position or name. One output gives one, several a tuple; tensors in give tensors out."""
        feed = self._signature.bind(args, kwargs)
        return like_the_inputs(self.run(None, feed), feed)

    def stream(self, initial: Mapping[str, Any] | None = None) -> Stream:
        """Calls in a row, with the state kept between them. It starts as `initial`, by input name, or as zeros."""
        if not (state := self._router.plan.state).links:
            raise InputError(
                "This model has no state. Tune it with state={'output': 'input'}, or --state OUTPUT=INPUT."
            )
        return Stream(self._here, state, initial)  # type: ignore[arg-type]

    def _step(self, feed: Feed) -> list[Any]:
        """A stream's call: every output, in the form in which the next call takes it most cheaply."""
        return self.run(None, feed)

    def _as_array(self, output: Any) -> Any:
        """One of those as `run` gives it."""
        return output

    def _in_place(self, shapes: Shapes) -> InPlace | None:
        return self._router.in_place(shapes)

    def _timed_call(self, feed: Feed) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """The call as users make it, with its arguments."""
        return self.run, (None, feed)

    @property
    def calls(self) -> dict[str, int]:
        """How many calls each route has answered, by its recipe's name. The first is the fast route."""
        counts: Counter[str] = Counter()
        for route, count in zip(self._router.plan.routes, self._router.calls, strict=True):
            counts[route.recipe.name] += count
        return dict(counts)

    def save(self, path: StrPath) -> Path:
        """Write the plan as a self-contained folder. Only an earlier plan is ever replaced."""
        return self._router.plan.copy_to(Path(path)).folder

    def preprocess(self, samples: Any) -> Feed:
        """The feed for `run`, with a row for each text, pair of texts, picture, sound file or row of a table."""
        from hotlap.model.raw.samples import one_call

        return one_call(samples, self._signature, self._router.plan.preprocessing, self._router.warn_once)

    def __reduce__(self) -> tuple[Any, ...]:
        """By value, with the plan's files, so that the pickle outlives the plan's folder and can leave this machine."""
        return pkgutil.resolve_name(_UNPACK), _pack(self)

    def __copy__(self) -> Self:
        return self  # its sessions are shared

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __repr__(self) -> str:
        recipe = self._router.plan.routes[0].recipe
        return f"<hotlap.Model: {recipe.name} on {self.report.get('device', recipe.device)}>"


def _pack(model: Model) -> tuple[dict[str, bytes], dict[str, Any]]:
    """The plan's files by name, and the keywords that it was loaded with."""
    request = model._router.request
    if request.session and request.session.options is not None:
        raise TypeError("A model with sess_options cannot be pickled, as they cannot. Save it, and load it with them.")
    with tempfile.TemporaryDirectory(prefix="hotlap-") as scratch:
        folder = model.save(Path(scratch, "model.lap"))
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    return files, asdict(request)
