"""A .pte file, or a plan that holds one, as a Model on this machine."""

import logging
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hotlap.backends.interface import Runner
from hotlap.backends.recipe import Recipe
from hotlap.backends.request import DeviceRequest
from hotlap.errors import DeviceError
from hotlap.model.executorch import is_program
from hotlap.model.executorch.program import Program, read_program
from hotlap.model.executorch.runtime import HostProgram
from hotlap.model.signature import Feed
from hotlap.plans.carried_code import record_as_own, refuse_foreign_code
from hotlap.plans.loose import LooseRouter
from hotlap.plans.model import Model
from hotlap.plans.opening import Opening
from hotlap.plans.plan import Plan, is_plan, read_plan
from hotlap.plans.route import Route, require_finite
from hotlap.plans.router import Router
from hotlap.system.files import file_digest
from hotlap.system.permissions import readers_of
from hotlap.system.settings import StrPath

log = logging.getLogger("hotlap")

KIND = "executorch"
PROGRAM_FILE, _GUARDED_FILE = "source/model.pte", "model-lossy/model.pte"


@dataclass(frozen=True)
class Programs:
    exact: Program
    guarded: tuple[Route, Program] | None = None
    """A faster program, with the calls that it may take."""
    finite_inputs: Sequence[str] = ()

    @property
    def fastest(self) -> Program:
        return self.guarded[1] if self.guarded else self.exact

    def for_call(self, feed: Feed) -> Program:
        require_finite(self.finite_inputs, feed)
        return self.guarded[1] if self.guarded and not self.guarded[0].out_of_bounds(feed) else self.exact

    def outputs(self, run: Callable[[Program, list[Feed]], list[list[Any]]], feeds: list[Feed]) -> list[list[Any]]:
        """Each call's outputs, from a function that runs one program on several."""
        chosen, answers = list(map(self.for_call, feeds)), dict[int, list[Any]]()
        if self.guarded and (missed := sum(each is self.exact for each in chosen)):
            log.warning(f"{missed} of {len(feeds)} calls are unlike the samples, so the exact program ran on the CPU.")
        for program in {each.path: each for each in chosen}.values():
            taken = [at for at, each in enumerate(chosen) if each is program]
            answers.update(zip(taken, run(program, [feeds[at] for at in taken]), strict=True))
        return [answers[at] for at in range(len(feeds))]


def programs_of(model: object, request: DeviceRequest) -> Programs | None:
    """What a .pte file or a plan of them holds. None for any other model."""
    if not isinstance(model, str | Path):
        return None
    if is_plan(path := Path(model).expanduser().absolute()):
        if (plan := read_plan(path)).kind != KIND:
            return None
        refuse_foreign_code(plan, plan.routes, request)
        *guarded, last = [(route, read_program(plan.checked_path(route.model))) for route in plan.routes]
        return Programs(last[1], next(iter(guarded), None), plan.finite_inputs)
    return Programs(read_program(path)) if is_program(path) else None


def write_program_plan(
    folder: Path, program: Program, recipe: Recipe, guarded: tuple[Route, Program] | None = None
) -> Plan:
    """A plan in `folder`, short of its manifest."""
    programs = [(replace(guarded[0], model=_GUARDED_FILE), guarded[1])] if guarded else []
    programs.append((Route(recipe, PROGRAM_FILE), program))
    for route, each in programs:
        (folder / route.model).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(each.path, folder / route.model)
    files = {route.model: file_digest(folder / route.model) for route, _ in programs}
    return record_as_own(Plan(folder, program.signature, [route for route, _ in programs], KIND, files))


class _PlanRouter(Router):
    def _build(self, route: Route, bucket: int | None) -> Runner:
        if not self.request.allows_cpu:
            raise DeviceError(
                f"On this machine an ExecuTorch program runs on the CPU, not on {self.request.choice}. "
                "Run it on its device, with --on TARGET --runner PATH."
            )
        return self._with_file(route.model, _runner)


class _FileRouter(_PlanRouter, LooseRouter):
    pass


def _runner(path: Path) -> Runner:
    program = read_program(path)
    return Runner(HostProgram(program).run, {"device": "cpu", "delegates": list(program.delegates)})


class _ProgramFile(Model):
    _router: _FileRouter

    def save(self, path: StrPath) -> Path:
        plan = self._router.plan
        with tempfile.TemporaryDirectory(prefix="hotlap-") as scratch:
            folder, recipe = Path(scratch), plan.routes[0].recipe
            written = self._router.use(lambda file: write_program_plan(folder, read_program(file), recipe))
            return replace(written, report=plan.report, readers=plan.readers).copy_to(Path(path)).folder


def open_program(path: Path, request: DeviceRequest) -> Model:
    program = read_program(path)
    routes = [Route(Recipe("executorch", KIND), program.path.name)]
    report = {"model": program.path.name, "tuned": False}
    plan = Plan(program.path.parent, program.signature, routes, KIND, report=report, readers=readers_of(program.path))
    return _ProgramFile(_FileRouter(plan, request))


class ProgramOpening(Opening):
    """A program is the same on any machine that has its delegate, and was timed on a device anyway."""

    def keep_to_the_device(self) -> None:
        pass

    def changes(self) -> list[str]:
        return []

    def _start(self) -> Model:
        while True:
            try:
                return Model(_PlanRouter(replace(self.plan, report=self._report(), stored=self.stored), self.request))
            except DeviceError as error:
                if not (self.routes and self.request.allows_cpu):
                    raise
                self.note(f"runs its exact program here: {error}")
                self.drop(self.first.__eq__, str(error))
