"""hf://owner/repo, or a folder in that layout, as a source."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from hotlap.backends.request import DeviceRequest
from hotlap.model.hub import short_name
from hotlap.model.samples import Samples
from hotlap.plans.model import Model
from hotlap.sources.onnx import OnnxSource
from hotlap.sources.request import Progress, Request
from hotlap.sources.source import InputRequest, Source
from hotlap.sources.staged import StagedSource
from hotlap.system.runtimes import import_runtime
from hotlap.system.settings import StrPath


class RepositorySource(Source):
    """Only a name, until `fetched` makes an ONNX source of it."""

    kind = "repository"

    def __init__(self, model: StrPath, allow_pickle: bool) -> None:
        self.name, self._allow_pickle = os.fspath(model), allow_pickle

    def fetched(self, request: DeviceRequest, say: Callable[[str], None] = lambda _: None) -> Source:
        import_runtime("onnx")
        from hotlap.sources.hub.conversion import convert

        converted = convert(self.name, request.cache_dir, self._allow_pickle, request.allow_code, say)
        source = ConvertedSource(converted.path)
        source.name, source.preprocessing, source.notes = self.name, converted.preprocessing, converted.notes
        return source

    def require_tunable(self) -> None:
        pass

    def load(self, inputs: InputRequest, request: DeviceRequest) -> Model:
        return self.fetched(request).load(inputs, request)


class ConvertedSource(OnnxSource):
    notes: list[str] = []  # noqa: RUF012 - never changed

    def read_calls(self, inputs: InputRequest) -> Samples:
        calls = super().read_calls(inputs)
        return replace(calls, notes=[*self.notes, *calls.notes])

    def load(self, inputs: InputRequest, request: DeviceRequest) -> Model:
        model, name = super().load(inputs, request), {"model": short_name(self.name)}
        model._router.plan.report.update(name)
        model.report.update(name)
        return model

    @contextmanager
    def stage(
        self, inputs: InputRequest, request: Request, progress: Progress, started: float
    ) -> Iterator[tuple[StagedSource, Samples]]:
        with super().stage(inputs, request, progress, started) as (staged, calls):
            staged.name = short_name(self.name)
            yield staged, calls
