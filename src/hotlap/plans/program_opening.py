"""A .pte file, or a plan that holds one, as a Model on this machine."""

import tempfile
from dataclasses import replace
from pathlib import Path

from hotlap.backends.interface import Runner
from hotlap.backends.recipe import Recipe
from hotlap.backends.request import DeviceRequest
from hotlap.errors import DeviceError
from hotlap.files import folder_digests
from hotlap.model.executorch import is_program
from hotlap.model.executorch.program import Program, read_program
from hotlap.model.executorch.runtime import HostProgram
from hotlap.permissions import readers_of
from hotlap.plans.loose import LooseRouter
from hotlap.plans.model import Model
from hotlap.plans.plan import Plan, is_plan, read_plan
from hotlap.plans.route import Route
from hotlap.plans.router import Router
from hotlap.settings import StrPath

KIND = "executorch"
PROGRAM_FILE = "source/model.pte"


def program_of(model: object) -> Program | None:
    """The program in a .pte file or in a plan. None for any other model."""
    if not isinstance(model, str | Path):
        return None
    if is_plan(path := Path(model).expanduser().absolute()):
        plan = read_plan(path)
        return read_program(plan.checked_path(PROGRAM_FILE)) if plan.kind == KIND else None
    return read_program(path) if is_program(path) else None


def write_program_plan(folder: Path, program: Program, recipe: Recipe) -> Plan:
    """A plan in `folder`, short of its manifest."""
    (folder / PROGRAM_FILE).parent.mkdir(parents=True, exist_ok=True)
    (folder / PROGRAM_FILE).write_bytes(program.path.read_bytes())
    return Plan(folder, program.signature, [Route(recipe, PROGRAM_FILE)], KIND, folder_digests(folder, "source"))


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
