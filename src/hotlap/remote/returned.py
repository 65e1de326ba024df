"""What `tune(on=...)` returns: the target's plan, which this machine opens only if it is called."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from hotlap.backends.request import DeviceRequest
from hotlap.plans.load import open_plan
from hotlap.plans.model import Model
from hotlap.plans.plan import Plan
from hotlap.plans.router import Router


class ReturnedModel(Model):
    """`report` and `save` are the target's, even where this machine has to run the plan another way."""

    def __init__(self, plan: Plan, request: DeviceRequest) -> None:
        # The device that was asked for is the target's.
        self._router = Router(plan, DeviceRequest(cache_dir=request.cache_dir))
        self._signature = plan.signature
        self.report = dict(plan.report)

    @cached_property
    def _here(self) -> Model:
        return open_plan(self._router.plan, self._router.request)

    @property
    def calls(self) -> dict[str, int]:
        return self._here.calls

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        return self._here.run(output_names, input_feed, run_options)
