"""An ONNX file, or an hf:// address of one, as a source."""

import contextlib
import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from hotlap.backends.providers.backend import require
from hotlap.backends.request import DeviceRequest
from hotlap.errors import InputError
from hotlap.executors.opening import open_unoptimized
from hotlap.model.generate import generate_samples
from hotlap.model.raw.rows import is_about_reading
from hotlap.model.samples import Samples
from hotlap.model.signature import Feed, Signature
from hotlap.model.stored import is_self_contained
from hotlap.plans.model import Model
from hotlap.sources.request import Progress, Request
from hotlap.sources.source import InputRequest, Opener, Source, open_file
from hotlap.sources.staged import StagedOnnx, StagedSource
from hotlap.system.runtimes import import_runtime
from hotlap.system.settings import StrPath

if TYPE_CHECKING:
    from hotlap.model.onnx_file import OnnxFile

log = logging.getLogger("hotlap")

_CALLS_TO_CHECK_A_DEVICE = 16


class OnnxSource(Source):
    kind = "onnx"

    def __init__(self, model: StrPath) -> None:
        self.name = self._address = os.fspath(model)
        self._given = Path(model).expanduser().absolute()

    @cached_property
    def graph(self) -> "OnnxFile":
        import_runtime("onnx")  # a server of plans may be without it
        from hotlap.model.onnx_file import read_onnx

        return read_onnx(self._address)

    @property
    def signature(self) -> Signature:
        return self.graph.signature

    @property
    def path(self) -> Path:
        return self._given if self._given.is_file() else self.graph.path

    def files(self) -> dict[str, Path]:
        if is_self_contained(self._given):
            return super().files()
        return dict(zip((self.graph.path.name, *self.graph.weight_files), self.graph.files, strict=True))

    def load(self, inputs: InputRequest, request: DeviceRequest) -> Model:
        from hotlap.plans.untuned import open_untuned

        samples, preprocessing = inputs.samples, self.preprocessing
        if self.takes_as_raw(inputs):
            calls = self.read_calls(replace(inputs, most=_CALLS_TO_CHECK_A_DEVICE))
            samples, preprocessing = calls.feeds, self.preprocessing_for(calls)
            for note in filter(is_about_reading, calls.notes):
                log.warning("%s", note)
        model = open_untuned(self.graph, request, samples)
        model._router.plan.attach(preprocessing)
        return model

    def opener(self, request: DeviceRequest, feeds: list[Feed], *, as_reference: bool = False) -> Opener:
        if as_reference and request.choice.is_plain_cpu:
            return partial(open_unoptimized, self.path, self.signature)
        return partial(open_file, OnnxSource, self.path, feeds[:1] or None, request)

    def require_tunable(self) -> None:
        pass

    @contextlib.contextmanager
    def stage(
        self, inputs: InputRequest, request: Request, progress: Progress, started: float
    ) -> Iterator[tuple[StagedSource, Samples]]:
        require(request.device.choice)
        yield StagedOnnx(self.graph), self.calls_to_tune_on(inputs)

    def calls_to_tune_on(self, inputs: InputRequest) -> Samples:
        if inputs.samples is None:
            return generate_samples(
                self.signature, self.table_sizes, shapes=inputs.shapes, batch=inputs.batch, longest=self.most_tokens
            )
        calls = self.read_calls(replace(inputs, most=inputs.most_to_tune_on))
        if overridden := {spec.name for spec in self.signature.defaults} & {
            name for feed in calls.feeds for name in feed
        }:
            raise InputError(
                f"'{min(overridden)}' is a weight of the model, which tuning fixes. Leave it out of the samples."
            )
        return calls
