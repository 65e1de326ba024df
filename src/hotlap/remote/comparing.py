"""`compare` with the other model on a target. The reference runs here."""

from typing import Any

from hotlap.backends.request import DeviceRequest
from hotlap.errors import InputError
from hotlap.executors.candidate import Candidate
from hotlap.model.onnx_file import OnnxFile
from hotlap.model.samples import Samples
from hotlap.model.signature import Feed, Signature
from hotlap.remote.job import FEEDS, OUTPUTS, Job, perform
from hotlap.remote.programs import Programs
from hotlap.remote.runner import DeviceRunner, device_of
from hotlap.remote.shipping import add_model
from hotlap.remote.target import Remote
from hotlap.remote.wire import read_values, write_values
from hotlap.remote.workspace import open_workspace
from hotlap.sources.source import InputRequest, Opener, Source

Answered = tuple[list[list[Any]], dict[str, Any]]


class OnTarget(Source):
    """A model whose calls are all made on the target, in one visit, when it is opened."""

    in_process = True

    def __init__(self, model: Source, remote: Remote) -> None:
        self._model, self._remote = model, remote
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
        program = programs.fastest
        with open_workspace(self._remote) as workspace:
            outputs = programs.outputs(DeviceRunner(workspace, self._remote), feeds)
        details = {"device": device_of(program), "output_names": program.signature.output_names}
        facts = {"provider": "executorch", "target": workspace.address}
        return outputs, {**details, "recipe": f"executorch on {workspace.address}", "device_facts": facts}

    def _with_python(self, request: DeviceRequest, feeds: list[Feed]) -> Answered:
        job = Job("compare")
        sent, notes = self._model.portable_for(feeds, request)
        job.arguments["model"] = add_model(job, sent, self.name)
        job.add_device(request)
        with open_workspace(self._remote) as workspace:
            job.files[FEEDS] = workspace.scratch / FEEDS
            write_values(job.files[FEEDS], feeds)
            answer = perform(job, workspace, self._remote)
            outputs, details = read_values(answer.folder / OUTPUTS), answer.document
        details["device_facts"]["target"] = workspace.address
        details["recipe"] += f" on {workspace.address}"
        return outputs, {**details, "notes": [*details["notes"], *notes]}
