"""`compare` with the other model on a target. The reference runs here."""

from pathlib import Path
from typing import Any

from hotlap.backends.request import DeviceRequest
from hotlap.errors import InputError
from hotlap.model.samples import Samples
from hotlap.model.signature import Feed
from hotlap.remote.job import Job, perform
from hotlap.remote.runner import DeviceRunner, device_of
from hotlap.remote.running import programs_for_runner
from hotlap.remote.shipping import add_model, file_of
from hotlap.remote.target import Remote
from hotlap.remote.wire import read_values, write_values
from hotlap.remote.workspace import open_workspace
from hotlap.sources.source import Inputs, Opener, Source
from hotlap.sources.staged import Handle

_FEEDS, _OUTPUTS = "feeds.bin", "outputs.bin"
Answered = tuple[list[list[Any]], dict[str, Any]]


class OnTarget(Source):
    """A model whose calls are all made on the target, in one visit, when it is opened."""

    in_process = True

    def __init__(self, model: Source, remote: Remote) -> None:
        self._model, self._remote = model, remote
        self.name, self.kind, self.signature = model.name, model.kind, model.signature
        self.source, self.plan = model.source, model.plan

    @property
    def input_names(self) -> list[str]:
        return self._model.input_names

    def read_calls(self, inputs: Inputs) -> Samples:
        return self._model.read_calls(inputs)

    def adopt_calls(self, calls: Samples) -> Samples:
        return self._model.adopt_calls(calls)

    def build_for(self, feeds: list[Feed], facts: dict[str, Any]) -> Any:
        raise InputError("Nodes are compared only on this machine. Run compare on the target itself.")

    def opener(self, request: DeviceRequest, feeds: list[Feed], *, as_reference: bool = False) -> Opener:
        outputs, details = (self._with_runner if self._remote.runner else self._with_python)(request, feeds)
        answers = dict(zip(map(id, feeds), outputs, strict=True))

        def answer(feed: Feed) -> list[Any]:
            return answers[id(feed)]

        return lambda: Handle(answer, lambda feed: (answer, (feed,)), details)

    def _with_runner(self, request: DeviceRequest, feeds: list[Feed]) -> Answered:
        programs = programs_for_runner(self.plan.folder if self.plan else self.name, request)
        program = programs.fastest
        with open_workspace(self._remote) as workspace:
            outputs = programs.outputs(DeviceRunner(workspace, self._remote).outputs, feeds)
        details = {"device": device_of(program), "output_names": program.signature.output_names}
        facts = {"provider": "executorch", "target": workspace.address}
        return outputs, {**details, "recipe": f"executorch on {workspace.address}", "device_facts": facts}

    def _with_python(self, request: DeviceRequest, feeds: list[Feed]) -> Answered:
        job = Job("compare")
        path, notes = file_of(self._model, feeds, request)
        job.arguments["model"] = add_model(job, path, called=self.name)
        job.add_device(request)
        with open_workspace(self._remote) as workspace:
            job.files[_FEEDS] = workspace.scratch / _FEEDS
            write_values(job.files[_FEEDS], feeds)
            answer = perform(job, workspace, self._remote)
            outputs, details = read_values(answer.folder / _OUTPUTS), answer.document
        details["device_facts"]["target"] = workspace.address
        details["recipe"] += f" on {workspace.address}"
        return outputs, {**details, "notes": [*details["notes"], *notes]}


def on_target(model: str, request: dict[str, Any]) -> dict[str, Any]:
    from hotlap.analysis.hosted import open_path

    feeds = read_values(Path(_FEEDS))
    handle = open_path(Path(model).absolute(), feeds[:1], DeviceRequest(**request))
    write_values(Path("out", _OUTPUTS), [handle.outputs(feed) for feed in feeds])
    return {key: value for key, value in handle.details.items() if key != "routes"}
