"""A model that has been sent to a target, and answers calls there: through its Python, or through a runner."""

import shutil
from typing import Any, Protocol

from hotlap.backends.request import DeviceRequest
from hotlap.model.signature import Feed
from hotlap.remote.job import FEEDS, OUTPUTS, Job, send, start
from hotlap.remote.programs import Programs
from hotlap.remote.runner import DeviceRunner
from hotlap.remote.shipping import add_model
from hotlap.remote.target import Remote
from hotlap.remote.wire import read_values, write_values
from hotlap.remote.workspace import Workspace
from hotlap.sources.source import Source

Answered = tuple[list[list[Any]], dict[str, Any]]
"""Each call's outputs, and the details that a `Candidate` has."""


class Visit(Protocol):
    def answer(self, feeds: list[Feed]) -> Answered:
        """The feeds must be valid."""

    def forget(self) -> None:
        """Remove the calls and their outputs from the target."""


class RunnerVisit:
    def __init__(self, programs: Programs, workspace: Workspace, remote: Remote) -> None:
        self._programs, self._workspace, self._runner = programs, workspace, DeviceRunner(workspace, remote)

    def send_every_program(self) -> None:
        """Otherwise each goes when a call first needs it."""
        for _, program in self._programs.routes:
            self._runner.send(program)

    def answer(self, feeds: list[Feed]) -> Answered:
        programs, address = self._programs, self._workspace.address
        return programs.outputs(self._runner, feeds), {
            "device": programs.device,
            "output_names": programs.fastest.signature.output_names,
            "recipe": f"executorch on {address}",
            "device_facts": {"provider": "executorch", "target": address},
        }

    def forget(self) -> None:
        self._workspace.run("rm -rf calls*", doing="Clearing up")


class PythonVisit:
    def __init__(
        self, task: str, model: Source, name: str, request: DeviceRequest, workspace: Workspace, remote: Remote
    ) -> None:
        self._job, self._workspace, self._remote = Job(task), workspace, remote
        self._job.arguments["model"] = add_model(self._job, model, name)
        self._job.add_device(request)
        self._command = send(self._job, workspace, remote)

    def answer(self, feeds: list[Feed]) -> Answered:
        workspace = self._workspace
        write_values(file := workspace.scratch / FEEDS, feeds)
        try:
            workspace.put({FEEDS: file})
        finally:
            file.unlink()
        answer = start(self._command, self._job, workspace, self._remote)
        outputs, details = read_values(answer.folder / OUTPUTS), answer.document
        shutil.rmtree(answer.folder)
        details["device_facts"]["target"] = workspace.address
        details["recipe"] += f" on {workspace.address}"
        return outputs, details

    def forget(self) -> None:
        self._workspace.run(f"rm -rf {FEEDS} out tmp", doing="Clearing up")
