"""A torch.nn.Module inside a program."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn.modules import module as every_module

from hotlap.backends.request import DeviceRequest
from hotlap.model.pytorch.eager import are_equal
from hotlap.model.pytorch.examples import try_call
from hotlap.model.pytorch.holdings import HOOKS
from hotlap.model.pytorch.interface import Arguments, Call, Tensors, forward_signature
from hotlap.model.pytorch.isolation import device_of, draws_undone, in_training_mode, private_copy, shallow_copy
from hotlap.model.pytorch.loading import Opened
from hotlap.model.pytorch.tensors import to_array, to_tensor
from hotlap.model.pytorch.trees import Mismatch, describe, gather, nodes, rebuild, tensors_in
from hotlap.model.signature import Feed
from hotlap.plans.load import open_plan
from hotlap.plans.model import Model
from hotlap.plans.module.drop_in import needs_gradients
from hotlap.plans.plan import Plan
from hotlap.programs.site import Answer, Site, Untunable, remove_overrides
from hotlap.programs.snapshot import Snapshot, is_models_own
from hotlap.sources.source import Source

_MOST_KINDS = 16


@dataclass(frozen=True, eq=False)
class _Kind:
    """Calls with the same arguments and constants, whose tensors have the same types, ranks and devices."""

    arguments: Arguments
    tensors: list[tuple[torch.dtype, int, torch.device]]

    def call(self, feed: Feed) -> Call:
        pairs = zip(feed.values(), self.tensors, strict=True)
        return self.arguments.unflatten(to_tensor(array).to(device, copy=True) for array, (*_, device) in pairs)


class ModuleSite(Site):
    """Only `forward` is replaced, so the module keeps its class, weights, methods and own hooks."""

    kind, method = "module", "forward"

    def __init__(self, name: str, target: Any) -> None:
        super().__init__(name, target)
        self._kinds: list[_Kind] = []
        self._settled: Snapshot | None = None
        self._differentiable: dict[Any, list[bool]] = {}  # by the model and its learning weights: which outputs are

    @property
    def is_on_the_cpu(self) -> bool:  # type: ignore[override]
        return device_of(self.target) in (None, torch.device("cpu"))

    @cached_property
    def _signature(self) -> inspect.Signature:
        return forward_signature(self.bare())

    def bare(self) -> torch.nn.Module:
        """The module as `forward` sees it, with the same layers and weights."""
        module = getattr(self.target, "_orig_mod", self.target)
        if isinstance(module, torch.jit.ScriptModule):  # it can be neither taken apart nor given hooks
            return module
        bare = shallow_copy(module)
        remove_overrides(vars(bare))
        if inspect.ismethod(vars(bare).get("forward")) and bare.forward.__self__ is module:
            vars(bare)["forward"] = bare.forward.__func__.__get__(bare)
        vars(bare).update({name: OrderedDict() for name in HOOKS})
        return bare

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Hashable, Feed]:
        if mode := special_mode():
            raise Untunable(f"is called {mode}")
        for kind in self._kinds:
            try:
                leaves = kind.arguments.flatten(args, kwargs)
            except Mismatch:
                continue
            if _forms(leaves) == kind.tensors:
                break
        else:
            if len(self._kinds) == _MOST_KINDS:
                raise Untunable("is called with ever other constants, or arguments of ever another structure")
            arguments = Arguments.of(self._signature, Call(args, kwargs))
            leaves = arguments.flatten(args, kwargs)
            self._kinds.append(kind := _Kind(arguments, _forms(leaves)))
        if needs_gradients(leaves):
            raise Untunable("is given inputs that require gradients. Run the program under torch.no_grad()")
        return kind, dict(zip(kind.arguments.tensor_names(), map(to_array, leaves), strict=False))

    def watch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[Any], None]:
        tree, before = describe((args, kwargs)), tensors_in((args, kwargs))

        def check(result: Any) -> None:
            after: list[Any] = []
            try:
                gather(tree, (args, kwargs), after, "")
            except Mismatch:
                after = []
            if [*map(id, after)] != [*map(id, before)]:
                raise Untunable("changes the arguments that it is given")
            if not any(map(torch.is_tensor, tensors_in(result))):
                raise Untunable("returns no tensor")

        return check

    def settle(self) -> None:
        self._settled = Snapshot(self.target)

    def obstacle(self) -> str | None:
        if any(not is_models_own(hook, self.target) for hook in self._inner_hooks()):
            return "has hooks on its layers, which a tuned model would not call"
        if self._settled and not self._settled.holds():
            advice = ". It is in training mode, so call eval() on it" * in_training_mode(self.target)
            return f"changes its own weights or attributes as the program runs{advice}"
        return None

    def _inner_hooks(self) -> list[Any]:
        layers = (layer for layer in self.target.modules() if layer is not self.target)
        return [hook for layer in layers for name in HOOKS for hook in getattr(layer, name).values()]

    def check_call(self, kind: Any, feed: Feed) -> None:
        if not in_training_mode(self.target):
            return
        results = []
        for module in (self.bare(), private_copy(self.bare())):
            args, kwargs = kind.call(feed)
            with torch.no_grad(), draws_undone():
                results.append(tensors_in(module(*args, **kwargs)))
        if not are_equal(results[0], results[1], slack=1e-5):
            raise Untunable("is in training mode, which changes its answers. Call eval() on it")
        self.may_train = True

    def constants(self, kind: Any) -> list[Any]:
        every = (node.value for tree in kind.arguments.trees.values() for node in nodes(tree))
        return [value for value in every if isinstance(value, str | bytes)]

    def accepts(self, kind: Any, feed: Feed) -> bool:
        # On a GPU, an input that the module refuses can end the process.
        module = self.bare() if self.is_on_the_cpu else self._copy_on_cpu
        return try_call(module, kind.call(feed)) is None

    @cached_property
    def _copy_on_cpu(self) -> torch.nn.Module:
        return private_copy(self.bare()).cpu()

    def source(self, kind: Any, feeds: list[Feed]) -> tuple[Source, list[Any]]:
        from hotlap.sources.module.source import ModuleSource

        vars(self).pop("_copy_on_cpu", None)
        opened = Opened(private_copy(self.bare()), type(self.target).__name__, ())
        return ModuleSource(opened, None, False, "ignore"), [kind.call(feed) for feed in feeds]

    def open(self, plan: Plan, request: DeviceRequest) -> Model:
        """It shares the program's weights, and is called only while they are as they were."""
        return open_plan(plan, request, Opened(self.bare(), type(self.target).__name__, ()))

    def answer_with(self, models: Sequence[Any]) -> Answer:
        original, snapshot = self.original, Snapshot(self.target, self.may_train)

        def answer(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if special_mode():
                return original(*args, **kwargs)
            if not snapshot.holds():
                self.warn_once("its weights, layers, hooks, attributes or training mode are not as they were tuned")
                return original(*args, **kwargs)
            for model in models:
                try:
                    leaves = model._interface.arguments.flatten(args, kwargs)
                    if not all(type(leaf) is torch.Tensor for leaf in leaves) or needs_gradients(leaves):
                        raise Mismatch("an input requires a gradient, or is no plain tensor")
                    model._interface.sizes(leaves)
                except Mismatch as mismatch:
                    reason = str(mismatch)
                    continue
                if torch.is_grad_enabled():
                    return self._with_gradients(model, original, snapshot, leaves, Call(args, kwargs))
                return model._covered(leaves, args, kwargs)
            self.warn_once("some calls are unlike those that were recorded", reason)
            result = original(*args, **kwargs)
            snapshot.take_in_growth(in_its_own_call=True)
            return result

        return answer

    def _with_gradients(self, model: Any, original: Any, snapshot: Snapshot, leaves: list[Any], call: Call) -> Any:
        """Many programs never switch gradients off, and some do use them. `backward` runs the module itself."""
        interface, weights = model._interface, [each for each in snapshot.tensors if each.requires_grad]
        key = (id(model), *map(id, weights))
        if weights and key not in self._differentiable:  # forward may switch them off, or detach a result
            result = original(*call.args, **call.kwargs)
            snapshot.take_in_growth(in_its_own_call=True)
            self._differentiable[key] = [output.requires_grad for output in interface.flatten_result(result)]
            return result
        if not (weights and any(self._differentiable[key])):
            return model._covered(leaves, *call)
        inputs = [leaf.clone() for leaf in leaves]

        def again() -> Tensors:
            if not snapshot.holds():
                raise RuntimeError(f"{self.name} has changed since its forward pass. To train it, call undo().")
            args, kwargs = interface.arguments.unflatten(inputs)
            return interface.flatten_result(original(*args, **kwargs))

        def fast() -> Tensors:
            return interface.flatten_result(model._covered(leaves, *call))

        return rebuild(interface.result, iter(_Recomputed.apply(fast, again, self._differentiable[key], *weights)))


def _forms(leaves: list[Any]) -> list[tuple[torch.dtype, int, torch.device]]:
    if not leaves:
        raise Untunable("takes no tensor")
    if not all(type(leaf) is torch.Tensor and leaf.layout is torch.strided and not leaf.is_nested for leaf in leaves):
        raise Untunable("takes arrays that are no plain tensors")
    return [(leaf.dtype, leaf.ndim, leaf.device) for leaf in leaves]


def special_mode() -> str | None:
    """One in which the caller wants more of a call than its result."""
    if torch.compiler.is_compiling() or torch._C._is_tracing():
        return "by torch.compile or a tracer"
    if torch._C._is_any_autocast_enabled():
        return "under torch.autocast"
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return "under a torch.func transform"
    if every_module._global_forward_hooks or every_module._global_forward_pre_hooks:
        return "with hooks on every module"
    return None


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, fast: Any, again: Any, differentiable: list[bool], *weights: Any) -> Tensors:
        context.again, outputs = again, fast()
        context.save_for_backward(*weights)
        context.mark_non_differentiable(
            *(each for each, is_so in zip(outputs, differentiable, strict=True) if not is_so)
        )
        return outputs

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        weights, twice = context.saved_tensors, torch.is_grad_enabled()
        with torch.enable_grad():
            pairs = [pair for pair in zip(context.again(), gradients, strict=True) if pair[0].requires_grad]
        outputs, given = zip(*pairs, strict=True)
        return None, None, None, *torch.autograd.grad(outputs, weights, given, create_graph=twice, allow_unused=True)
