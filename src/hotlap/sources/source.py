"""What every command needs of a model, whatever its kind."""

import math
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hotlap.backends.registry import backend_of
from hotlap.backends.request import DeviceRequest
from hotlap.errors import InputError
from hotlap.executors.candidate import Candidate
from hotlap.executors.opening import Build, candidate_of
from hotlap.measure.error import OutputKind, output_kinds_of
from hotlap.model.generate import ShapeRequest, generate_samples, parse_shapes
from hotlap.model.raw.preprocessing import Preprocessing
from hotlap.model.raw.samples import RawSamples, is_raw, listed, read_raw
from hotlap.model.samples import MAX_CALLS, MAX_EXAMPLES, Samples, has_batch_axis, read_samples
from hotlap.model.signature import Feed, Shapes, Signature, format_shape, quoted, shapes_of
from hotlap.model.state import Links, with_optional_state
from hotlap.plans.model import Model
from hotlap.plans.plan import Plan
from hotlap.sources.request import Progress, Request

if TYPE_CHECKING:
    from hotlap.model.onnx_file import OnnxFile
    from hotlap.sources.staged import StagedSource

Opener = Callable[[], Candidate]
"""Loads the model. It is pickled to a worker, unless the model is `in_process`."""


@dataclass(frozen=True)
class InputRequest:
    """Where the calls come from."""

    samples: Any = None
    shapes: ShapeRequest | None = None
    batch: int | None = None
    integer_range: tuple[int, int] | None = None
    to_inputs: Callable[[Any], Any] | None = None
    columns: str | Sequence[str] | None = None
    """Those of a table that are the model's inputs."""
    count: int = 8
    """Of generated calls."""
    table_sizes: dict[str, int] = field(default_factory=dict)
    whole: bool = False
    """No sample may be left out."""
    most: int | None = None
    labels: Any = None
    """The name of a column or an array among the samples, a file, or the labels themselves."""
    state: Links | None = None

    def __post_init__(self) -> None:
        if self.labels is not None and self.samples is None:
            raise InputError("Labels need the samples that they belong to. Give --samples too.")

    @property
    def most_to_tune_on(self) -> int:
        """A random pick would break a stream."""
        return MAX_CALLS if self.state else MAX_EXAMPLES


class Portable(NamedTuple):
    """What a target with no torch is sent."""

    source: "Source"
    module: Any = None
    """The `ProfiledModule` that it was exported from, if any."""


class Source:
    """A model that the user named, read but not loaded. A new kind is a subclass, and a line in `open_source`."""

    name: str
    kind: str
    in_process = False
    """It was given as an object, so it cannot be opened again in a worker."""
    plan: Plan | None = None
    packages: tuple[str, ...] = ()
    """What a target needs to run it, beyond what hotlap does."""

    @property
    def graph(self) -> "OnnxFile | None":
        return None

    @property
    def signature(self) -> Signature | None:
        """None for a module, whose inputs only its samples can tell."""
        return None

    @cached_property
    def preprocessing(self) -> Preprocessing | None:
        return self.plan.preprocessing if self.plan else None

    @property
    def most_tokens(self) -> int | None:
        return self.preprocessing.most_tokens if self.preprocessing else None

    def fetched(self, request: DeviceRequest, say: Callable[[str], None] = lambda _: None) -> "Source":
        """Ready to be asked about. Only a repository has work to do first."""
        return self

    def load(self, inputs: InputRequest, request: DeviceRequest) -> Model:
        """For `hotlap.load`."""
        raise NotImplementedError

    def opener(self, request: DeviceRequest, feeds: list[Feed], *, as_reference: bool = False) -> Opener:
        """For `bench`, `compare` and `inspect`."""
        return partial(open_file, type(self), self.path, feeds[:1] or None, request)

    def require_tunable(self) -> None:
        raise InputError(f"{self.name} is already a {self.kind}. Tune the model that it was made from.")

    def stage(
        self, inputs: InputRequest, request: Request, progress: Progress, started: float
    ) -> AbstractContextManager[tuple["StagedSource", Samples]]:
        """For `tune`, whose budget counts from `started`."""
        raise NotImplementedError

    @property
    def path(self) -> Path:
        raise NotImplementedError

    def files(self) -> dict[str, Path]:
        """All that it is stored in, by their paths from the folder that holds `path`."""
        return {self.path.name: self.path}

    def portable(self, inputs: InputRequest, folder: Path, seconds: float = math.inf) -> Portable:
        """For a target that will give it any input. A module's samples are run for `seconds`."""
        return Portable(self)

    def portable_for(self, feeds: list[Feed], request: DeviceRequest) -> tuple["Source", list[str]]:
        """For a target that will give it only these calls, with notes for the report."""
        return self, []

    def build_for(self, feeds: list[Feed], facts: dict[str, Any]) -> Build:
        """The graph that ran the first feed, and how. `facts` are the loaded model's."""
        feed, shapes = feeds[0], shapes_of(feeds[0])
        route, path = next(
            (pair for pair in facts["routes"] if pair[0].takes(shapes) and not pair[0].out_of_bounds(feed)),
            facts["routes"][-1],
        )
        if backend_of(route.recipe).takes != "onnx" or not path.is_file():
            raise InputError(f"{self.name} runs '{route.recipe.name}', which has no ONNX graph to look into.")
        return Build(self.plan.checked_path(route.model) if self.plan else path, route.recipe)

    @property
    def input_names(self) -> list[str]:
        assert self.signature
        return self.signature.input_names

    @property
    def table_sizes(self) -> dict[str, int]:
        return self.graph.facts.table_sizes if self.graph else {}

    def output_kinds(self, names: list[str]) -> dict[str, OutputKind]:
        return output_kinds_of(self.graph.facts) if self.graph else dict.fromkeys(names, "derived")

    def takes_as_raw(self, inputs: InputRequest) -> bool:
        """Whether the samples are text, a table, pictures or sound, which this model can make its inputs of."""
        return bool(self.signature) and not inputs.to_inputs and is_raw(inputs.samples, self.preprocessing)

    def preprocessing_for(self, calls: Samples) -> Preprocessing | None:
        """What a plan that is tuned on these calls keeps."""
        return calls.preprocessing if isinstance(calls, RawSamples) else self.preprocessing

    def read_calls(self, inputs: InputRequest) -> Samples:
        signature = self.signature
        assert signature
        if self.preprocessing:
            inputs = replace(inputs, samples=listed(inputs.samples))
        if self.takes_as_raw(inputs):
            if inputs.shapes:
                raise InputError("The samples set the shapes here, so leave out --shape. --batch sets a call's rows.")
            columns = [inputs.columns] if isinstance(inputs.columns, str) else list(map(str, inputs.columns or ()))
            limits: dict[str, Any] = {"batch": inputs.batch, "most": inputs.most, "whole": inputs.whole}
            return read_raw(inputs.samples, signature, self.preprocessing, columns, inputs.labels, **limits)
        if inputs.columns:
            raise InputError("--column is for samples that are a table.")
        shapes = parse_shapes(inputs.shapes, signature)
        if inputs.samples is not None:
            calls = read_samples(
                inputs.samples,
                with_optional_state(signature, inputs.state),
                batch=inputs.batch,
                to_inputs=inputs.to_inputs,
                most=inputs.most,
                labels=inputs.labels,
            )
            for name, shape in shapes.items():
                if all(getattr(feed.get(name), "shape", None) != shape for feed in calls.feeds):
                    raise InputError(f"No sample has the shape {format_shape(shape)} given for '{name}'. Leave it out.")
            return calls
        _check_range(signature, inputs.integer_range)
        shapes = shapes or self._usual_shapes()
        batched = [spec.name for spec in signature.inputs if spec.name in shapes and has_batch_axis(spec)]
        shapes |= {name: (inputs.batch, *shapes[name][1:]) for name in batched if inputs.batch}
        tables = self.table_sizes | inputs.table_sizes
        return generate_samples(
            signature,
            tables,
            shapes=shapes,
            batch=inputs.batch,
            count=inputs.count,
            integer_range=inputs.integer_range,
            longest=self.most_tokens,
        )

    def adopt_calls(self, calls: Samples) -> Samples:
        """Another model's calls as this one's: by name, or by position where the names have nothing in common."""
        signature, names, given = self.signature, self.input_names, list(calls.feeds[0])
        assert signature
        if set(names) & set(given):
            known = {spec.name for spec in signature.inputs + signature.defaults}
            feeds = [{name: value for name, value in feed.items() if name in known} for feed in calls.feeds]
        elif len(names) == len(given):
            feeds = [dict(zip(names, feed.values(), strict=False)) for feed in calls.feeds]
        else:
            raise InputError(f"Its inputs are {quoted(names)}, not {quoted(given)}.")
        return replace(calls, feeds=[signature.coerce(feed) for feed in feeds])

    def _usual_shapes(self) -> Shapes:
        """Those that a plan was tuned for."""
        buckets = self.plan.routes[0].buckets if self.plan else []
        return {name: tuple(shape) for name, shape in buckets[0].items() if shape and all(shape)} if buckets else {}


def open_file(kind: Callable[[Path], Source], path: Path, samples: Any, request: DeviceRequest) -> Candidate:
    return candidate_of(kind(path).load(InputRequest(samples), request))


def calls_for(models: list[Source], inputs: InputRequest, *, must_share: bool) -> list[Samples]:
    """The same calls for every model. Unless they `must_share`, one with other inputs gets calls of its own."""
    tables: dict[str, int] = {}
    for name, rows in (entry for model in models for entry in model.table_sizes.items()):
        tables[name] = min(rows, tables.get(name, rows))
    in_python = inputs.samples is not None and not isinstance(inputs.samples, str | os.PathLike)

    if any(model.preprocessing for model in models):
        inputs = replace(inputs, samples=listed(inputs.samples))
    # Each knows its own tokens, or the order of its own columns.
    readers = [model for model in models if model.preprocessing and model.takes_as_raw(inputs)]
    readers = readers or [model for model in models if model.takes_as_raw(inputs)]

    def claim(model: Source) -> tuple[bool, ...]:
        # Only a module knows its own nested arguments. Otherwise the model that says most about its inputs leads.
        if model.signature is None:
            return (in_python,)
        return False, not model.signature.is_dynamic, model.plan is not None

    leader = max(readers or models, key=claim)
    shared = leader.read_calls(replace(inputs, table_sizes=tables))

    def calls_of(model: Source) -> Samples:
        if model in readers:
            return model.read_calls(inputs)
        alike = model.signature is None or set(model.input_names) == set(shared.feeds[0])
        try:
            if must_share or alike or inputs.samples is not None:
                return model.adopt_calls(shared)
        except InputError as error:
            if must_share or in_python:
                raise InputError(f"{model.name} does not take the inputs of {leader.name}. {error}") from error
        return model.read_calls(inputs)

    return [shared if model is leader else calls_of(model) for model in models]


def _check_range(signature: Signature, integer_range: tuple[int, int] | None) -> None:
    for spec in signature.inputs:
        if integer_range and spec.is_tensor and spec.dtype.kind in "iu":
            check_integers(spec.name, spec.dtype, integer_range)


def check_integers(name: str, dtype: np.dtype, integer_range: tuple[int, int]) -> None:
    limits, (lowest, highest) = np.iinfo(dtype), integer_range
    if lowest < limits.min or highest > limits.max:
        raise InputError(f"Input '{name}' is {dtype.name}, which cannot hold the values {lowest} to {highest}.")
