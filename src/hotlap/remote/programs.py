"""A .pte file, or a plan of them, on a device's runner."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from hotlap.backends.executorch import AS_IT_IS
from hotlap.backends.request import DeviceRequest
from hotlap.errors import DeviceError, InputError
from hotlap.model.executorch.program import Program, read_program
from hotlap.model.signature import Feed
from hotlap.plans.carried_code import refuse_foreign_code
from hotlap.plans.plan import Plan
from hotlap.plans.route import Route, require_finite
from hotlap.remote.runner import DeviceRunner, device_of
from hotlap.sources.source import Source

log = logging.getLogger("hotlap")


@dataclass(frozen=True)
class Programs:
    routes: list[tuple[Route, Program]]
    finite_inputs: Sequence[str] = ()

    @classmethod
    def of_plan(cls, plan: Plan, finite_inputs: Sequence[str] = ()) -> Self:
        return cls([(route, read_program(plan.checked_path(route.model))) for route in plan.routes], finite_inputs)

    @classmethod
    def of(cls, source: Source, request: DeviceRequest) -> Self:
        if source.kind == "program":
            programs = cls([(Route(AS_IT_IS, source.path.name), read_program(source.path))])
        elif (plan := source.plan) and plan.kind == "executorch":
            refuse_foreign_code(plan, plan.routes, request)
            programs = cls.of_plan(plan, plan.finite_inputs)
        else:
            raise InputError(
                f"A runner takes a .pte program, which {source.name} is not. Make one: hotlap export -o model.pte"
            )
        if request.provider or request.options or request.device not in ("auto", programs.device):
            raise DeviceError(
                f"{source.name} is lowered for the {programs.device}, and a runner cannot move it. "
                "Leave out --device and --provider, or export it for another backend."
            )
        return programs

    @property
    def fastest(self) -> Program:
        return self.routes[0][1]

    @property
    def device(self) -> str:
        return device_of(self.fastest)

    def for_call(self, feed: Feed) -> Program:
        require_finite(self.finite_inputs, feed)
        return next((program for route, program in self.routes if not route.out_of_bounds(feed)), self.routes[-1][1])

    def routed_outputs(self, runner: DeviceRunner, feeds: list[Feed]) -> tuple[list[list[Any]], list[bool]]:
        """Each call's outputs, and whether the first route gave them. A program's calls are uploaded together."""
        chosen, answers = list(map(self.for_call, feeds)), dict[int, list[Any]]()
        for program in {id(each): each for each in chosen}.values():
            taken = [at for at, each in enumerate(chosen) if each is program]
            answers.update(zip(taken, runner.outputs(program, [feeds[at] for at in taken]), strict=True))
        return [answers[at] for at in range(len(feeds))], [each is self.fastest for each in chosen]

    def outputs(self, runner: DeviceRunner, feeds: list[Feed]) -> list[list[Any]]:
        outputs, fast = self.routed_outputs(runner, feeds)
        if missed := fast.count(False):
            log.warning(f"{missed} of {len(feeds)} calls are unlike the samples, so an exact program ran on the CPU.")
        return outputs
