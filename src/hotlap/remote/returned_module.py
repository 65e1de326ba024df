"""What `tune(module, on=...)` returns: the target's plan, called as the module was."""

from collections.abc import Sequence
from typing import Any

import torch

from hotlap.backends.request import DeviceRequest
from hotlap.errors import InputError, brief
from hotlap.model.pytorch.profile import ModuleProfile
from hotlap.model.pytorch.tensors import to_array, to_tensor
from hotlap.model.pytorch.trees import Mismatch, rebuild
from hotlap.plans.module.drop_in import DropIn, call_eagerly, callers_device
from hotlap.plans.plan import Plan
from hotlap.remote.returned import ReturnedModel


class CalledThroughRun(DropIn):
    """A module's calls, answered by the `run` of a model of its export."""

    def __init__(self, profile: ModuleProfile) -> None:
        DropIn.__init__(self, profile.interface, profile.writes_inputs, profile.finite_inputs)
        self._eager = profile.portable

    def _module(self) -> torch.nn.Module:
        return self._eager.module

    def _covered(self, leaves: Sequence[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if mismatch := self._not_finite(leaves):
            return self._outside(mismatch, args, kwargs)
        try:
            arrays = self.run(None, dict(zip(self._signature.input_names, map(to_array, leaves), strict=True)))
        except InputError as error:
            mismatch = Mismatch(brief(error))
        else:
            home = callers_device(leaves)
            return rebuild(self._interface.result, (x if home is None else to_tensor(x).to(home) for x in arrays))
        return self._outside(mismatch, args, kwargs)  # if the input is at fault, this raises the module's own error

    def _in_eager_mode(self, mismatch: Mismatch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return call_eagerly(self._eager.module, self._eager.device, args, kwargs)


class ReturnedModule(CalledThroughRun, ReturnedModel):
    def __init__(self, plan: Plan, request: DeviceRequest, profile: ModuleProfile) -> None:
        CalledThroughRun.__init__(self, profile)
        ReturnedModel.__init__(self, plan, request)

    __repr__ = ReturnedModel.__repr__
