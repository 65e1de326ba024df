"""Routes for a module: the ONNX ones as ever, and PyTorch's, which stay in tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from hotlap.backends import pytorch
from hotlap.backends.interface import Runner
from hotlap.backends.pytorch.build import build
from hotlap.backends.pytorch.options import Options
from hotlap.backends.recipe import Recipe
from hotlap.backends.request import DeviceRequest
from hotlap.errors import DeviceError
from hotlap.model.pytorch.tensors import to_array, to_tensor
from hotlap.model.signature import Feed
from hotlap.plans.module.eager import EagerModule, Live
from hotlap.plans.plan import Plan
from hotlap.plans.router import Router
from hotlap.system import forks


def is_plain_eager(recipe: Recipe) -> bool:
    return recipe.backend == pytorch.NAME and Options.of(recipe) == Options(recipe.options["device"])


class TorchRun:
    """A PyTorch recipe. It is also a backend's `Run`, for an ONNX route that hands a call on."""

    def __init__(self, plan: Plan, recipe: Recipe, for_shapes: Callable[..., Any]) -> None:
        self._signature, self.recipe, self._for_shapes = plan.signature, recipe, for_shapes

    def function_for(self, tensors: Sequence[Any]) -> Callable[..., Sequence[torch.Tensor]]:
        return self._for_shapes([list(tensor.shape) for tensor in tensors])

    def __call__(self, names: list[str], feed: Feed, options: Any) -> list[Any]:
        tensors = [to_tensor(feed[name]) for name in self._signature.input_names]
        with torch.no_grad():
            outputs = dict(zip(self._signature.output_names, self.function_for(tensors)(*tensors), strict=True))
        return [to_array(outputs[name]) for name in names]


class ModuleRouter(Router):
    def __init__(self, plan: Plan, request: DeviceRequest, live: Callable[[], Live] | None = None) -> None:
        super().__init__(plan, request)
        self.module_source = EagerModule(plan, live)

    def _runner(self, index: int, bucket: int | None) -> Runner:
        route = self.plan.routes[index]
        if route.recipe.backend != pytorch.NAME:
            return super()._runner(index, bucket)
        with self._lock:
            if (index, None) not in self._runners:
                options = Options.of(route.recipe)
                if self._inherited and options.device != "cpu":
                    raise DeviceError(f"'{route.recipe.name}' cannot be used in a forked process. {forks.ADVICE}")
                with forks.holding_off_forks():
                    if options.has_files:
                        built = self.plan.use(route.model, lambda path: build(self.module_source, options, path.parent))
                    else:
                        built = build(self.module_source, options, None)
                self._runners[index, None] = Runner(TorchRun(self.plan, route.recipe, built))
            return self._runners[index, None]
