"""What `tune(module, on=...)` returns: the target's plan, called as the module was."""

import logging
from typing import Any, NoReturn, Self

import torch

from hotlap.backends.request import DeviceRequest
from hotlap.model.pytorch.study import Study
from hotlap.model.pytorch.tensors import to_array, to_tensor
from hotlap.model.pytorch.trees import Mismatch, map_tensors, rebuild, tensors_in
from hotlap.plans.plan import Plan
from hotlap.remote.returned import ReturnedModel

log = logging.getLogger("hotlap")


class ReturnedModule(torch.nn.Module, ReturnedModel):
    def __init__(self, plan: Plan, request: DeviceRequest, study: Study) -> None:
        torch.nn.Module.__init__(self)
        ReturnedModel.__init__(self, plan, request)
        self.training = False
        self._study, self._told_of_eager = study, False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        interface, eager = self._study.interface, self._study.portable
        homes = [leaf.device for leaf in tensors_in((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        try:
            leaves = interface.arguments.flatten(args, kwargs)
            interface.sizes(leaves)
        except Mismatch as mismatch:
            if not self._told_of_eager:
                self._told_of_eager = True
                log.warning("A call is outside what was tuned (%s). Such calls run in eager mode.", mismatch)
            args, kwargs = map_tensors(lambda leaf: to_tensor(leaf).to(eager.device), (args, kwargs))
            with torch.no_grad():
                result = eager.module(*args, **kwargs)
        else:
            feed = dict(zip(self._signature.input_names, map(to_array, leaves), strict=True))
            result = rebuild(interface.result, map(to_tensor, self.run(None, feed)))
        return map_tensors((lambda tensor: tensor.to(homes[0])) if homes else to_array, result)

    def train(self, mode: bool = True) -> Self:
        return self

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError("A tuned module cannot be pickled. Use its save(path), and hotlap.load(path).")

    __repr__ = ReturnedModel.__repr__
