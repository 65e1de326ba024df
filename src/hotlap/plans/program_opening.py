"""A .pte file, or a plan that holds one, as a Model on this machine."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from hotlap.backends.interface import Runner
from hotlap.backends.recipe import Recipe
from hotlap.backends.request import DeviceRequest
from hotlap.errors import DeviceError
from hotlap.files import file_digest
from hotlap.model.executorch import is_program
from hotlap.model.executorch.program import Program, read_program
from hotlap.model.executorch.runtime import HostProgram
from hotlap.plans.carried_code import record_as_own, refuse_foreign_code
from hotlap.permissions import readers_of
from hotlap.plans.loose import LooseRouter
from hotlap.plans.model import Model
from hotlap.plans.plan import Plan, is_plan, read_plan
from hotlap.plans.route import Route
from hotlap.plans.router import Router
from hotlap.settings import StrPath

KIND = "executorch"
PROGRAM_FILE, _GUARDED_FILE = "source/model.pte", "model-lossy/model.pte"


def program_of(model: object, request: DeviceRequest) -> Program | None:
    """The program in a .pte file or in a plan. None for any other model."""
    if not isinstance(model, str | Path):
        return None
    if is_plan(path := Path(model).expanduser().absolute()):
        if (plan := read_plan(path)).kind != KIND:
            return None
        refuse_foreign_code(plan, [replace(plan.routes[0], model=PROGRAM_FILE)], request)
        return read_program(plan.checked_path(PROGRAM_FILE))
    return read_program(path) if is_program(path) else None


def write_program_plan(
    folder: Path, program: Program, recipe: Recipe, guarded: tuple[Route, Program] | None = None
) -> Plan:
    """A plan in `folder`, short of its manifest. `guarded` is a faster program, with the calls that it may take."""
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


def open_program_plan(plan: Plan, request: DeviceRequest) -> Model:
    return Model(_PlanRouter(plan, request))
