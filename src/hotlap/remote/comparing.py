"""`compare` with the other model on a target. The reference runs here."""

from typing import Any

from hotlap.backends.request import DeviceRequest
from hotlap.errors import InputError
from hotlap.executors.candidate import Candidate
from hotlap.model.onnx_file import OnnxFile
from hotlap.model.samples import Samples
from hotlap.model.signature import Feed, Signature
from hotlap.remote.programs import Programs
from hotlap.remote.runner_lookup import with_runner
from hotlap.remote.target import Remote
from hotlap.remote.visits import Answered, PythonVisit, RunnerVisit
from hotlap.remote.workspace import open_workspace
from hotlap.sources.source import InputRequest, Opener, Source


class OnTarget(Source):
    """A model whose calls are all made on the target, in one visit, when it is opened."""

    in_process = True

    def __init__(self, model: Source, remote: Remote) -> None:
        self._model, self._remote = model, with_runner(remote, [model])
        self.name, self.kind, self.plan = model.name, model.kind, model.plan
        self.preprocessing = model.preprocessing

    @property
    def graph(self) -> OnnxFile | None:
        return self._model.graph

    @property
    def signature(self) -> Signature | None:
        return self._model.signature

    @property
    def input_names(self) -> list[str]:
        return self._model.input_names

    def read_calls(self, inputs: InputRequest) -> Samples:
        return self._model.read_calls(inputs)

    def adopt_calls(self, calls: Samples) -> Samples:
        return self._model.adopt_calls(calls)

    def build_for(self, feeds: list[Feed], facts: dict[str, Any]) -> Any:
        raise InputError("Nodes are compared only on this machine. Run compare on the target itself.")

    def opener(self, request: DeviceRequest, feeds: list[Feed], *, as_reference: bool = False) -> Opener:
        outputs, details = (self._with_runner if self._remote.runner else self._with_python)(request, feeds)
        answers = dict(zip(map(id, feeds), outputs, strict=True))
        return lambda: Candidate(lambda feed: answers[id(feed)], details=details)

    def _with_runner(self, request: DeviceRequest, feeds: list[Feed]) -> Answered:
        programs = Programs.of(self._model, request)
        with open_workspace(self._remote) as workspace:
            return RunnerVisit(programs, workspace, self._remote).answer(feeds)

    def _with_python(self, request: DeviceRequest, feeds: list[Feed]) -> Answered:
        sent, notes = self._model.portable_for(feeds, request)
        with open_workspace(self._remote) as workspace:
            outputs, details = PythonVisit("compare", sent, self.name, request, workspace, self._remote).answer(feeds)
        return outputs, {**details, "notes": [*details["notes"], *notes]}
