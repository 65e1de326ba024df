"""What `load(on=...)` returns: a model that stays on a target, and is called there."""

import contextlib
import copy
import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Self

from hotlap.backends.request import DeviceRequest
from hotlap.errors import DeviceError, InputError
from hotlap.model.signature import Feed, Signature, ValueSpec
from hotlap.plans.model import Model
from hotlap.plans.session import require_running
from hotlap.remote.programs import Programs
from hotlap.remote.target import Remote
from hotlap.remote.visits import PythonVisit, RunnerVisit, Visit
from hotlap.remote.workspace import open_workspace
from hotlap.sources.source import Source


class RemoteModel(Model):
    """Threads take turns. It holds the connection until it is closed or collected, or the process ends."""

    def __init__(self, model: Source, name: str, feeds: list[Feed], request: DeviceRequest, remote: Remote) -> None:
        """`feeds` are run at once, to show that the device works."""
        assert model.signature
        self._signature: Signature = model.signature
        self._turn, self._process, self._must_forget = threading.Lock(), os.getpid(), False
        self.report = {"model": name}  # and not a plan's own figures, which may be another machine's
        programs = Programs.of(model, request) if remote.runner else None
        self._visit: Visit
        with contextlib.ExitStack() as stack:
            workspace = stack.enter_context(open_workspace(remote))
            if programs:
                self._visit = visit = RunnerVisit(programs, workspace, remote)
                visit.send_every_program()
                self.report["runner"] = str(remote.runner)
            else:
                self._visit = PythonVisit("load", model, name, request, workspace, remote)
            self._answer(feeds)
            self._leave = weakref.finalize(self, _close_if_ours, stack.pop_all(), self._process)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        if run_options is not None:
            require_running(run_options)
        self._signature.check_output_names(output_names)
        every = self._signature.output_names
        feed = self._valid(input_feed)
        if os.getpid() != self._process:
            raise InputError(f"A fork cannot share the connection to {self.report['target']}. Load the model again.")
        with self._turn:
            if not self._leave.alive:
                raise InputError(f"The connection to {self.report['target']} is closed. Load the model again.")
            outputs = dict(zip(every, self._answer([feed])[0], strict=True))
        return [outputs[name] for name in output_names or every]

    def _valid(self, feed: Mapping[str, Any]) -> Feed:
        return self._signature.coerce(feed)

    def _answer(self, feeds: list[Feed]) -> list[list[Any]]:
        if self._must_forget:  # an interrupted call's answer must not pass for this one's
            self._visit.forget()
        self._must_forget = True
        try:
            outputs, details = self._visit.answer(feeds)
        finally:
            with contextlib.suppress(DeviceError):
                self._visit.forget()
                self._must_forget = False
        self.report.update(details["device_facts"], device=details["device"], recipe=details["recipe"])
        return outputs

    def close(self) -> None:
        """Remove the model's folder from the target, and end the connection."""
        with self._turn:
            self._leave()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _specs(self, specs: Sequence[ValueSpec], member: str) -> list[ValueSpec]:
        return copy.deepcopy(list(specs))

    @property
    def _only_session(self) -> None:
        return None

    @property
    def _router(self) -> NoReturn:  # type: ignore[override]
        """Whatever needs the model's files or sessions comes here."""
        raise InputError(
            f"{self.report['model']} is loaded on {self.report['target']}, so it can only be called. "
            "For anything else, load it without on=, or give its file and on= to bench or compare."
        )

    def __reduce__(self) -> NoReturn:
        raise TypeError("A model on a remote target cannot be pickled, as its connection cannot. Load it again.")

    def __repr__(self) -> str:
        return f"<hotlap.Model: {self.report['model']} on the {self.report['device']} of {self.report['target']}>"


def _close_if_ours(stack: contextlib.ExitStack, process: int) -> None:
    if os.getpid() == process:  # and not a fork of it
        stack.close()
