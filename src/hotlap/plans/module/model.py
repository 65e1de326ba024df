"""What `tune` and `load` return for a PyTorch module."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.autograd import forward_ad

from hotlap.backends.interface import InPlace, Run, Runner
from hotlap.backends.pytorch import devices
from hotlap.backends.pytorch.bound import Shortcut, shortcut
from hotlap.backends.pytorch.build import TorchRun
from hotlap.backends.pytorch.options import Options, is_plain_eager, options_if_torch
from hotlap.backends.request import DeviceRequest
from hotlap.errors import HotlapError, InputError, brief
from hotlap.measure.timing import Call as Timed
from hotlap.model.pytorch.interface import Arguments, Call, Interface
from hotlap.model.pytorch.isolation import tf32
from hotlap.model.pytorch.tensors import dtype_name, to_array, to_tensor, written_back
from hotlap.model.pytorch.trees import Mismatch, rebuild
from hotlap.model.signature import Feed, Shapes
from hotlap.plans.model import Model
from hotlap.plans.module.drop_in import CPU, DropIn, call_eagerly, callers_device
from hotlap.plans.module.eager import ONNX_FILE, EagerModule, Live, eager_options, stand_in, without_module
from hotlap.plans.plan import Plan
from hotlap.plans.router import Router
from hotlap.plans.session import require_running
from hotlap.system.settings import StrPath

log = logging.getLogger("hotlap")

_REMEMBERED_SHAPES = 4096
_MOST_SHORTCUTS = 3  # each costs the calls that it does not take a fraction of a microsecond
_is_tracing, _grad_enabled = torch._C._is_tracing, torch.is_grad_enabled
_Path = Callable[[Sequence[Any], tuple[Any, ...], dict[str, Any]], Any]
"""(the call's tensors, its args, its kwargs) -> the result in the module's own form"""


class TunedModule(DropIn, Model):
    """Call it as the module was called. It has no parameters, and is safe in many threads."""

    def __init__(
        self,
        plan: Plan,
        request: DeviceRequest,
        interface: Interface,
        live: Callable[[], Live] | None,
        runner: Runner | None = None,
    ) -> None:
        """`runner` is the first route's, if that is built already."""
        self._source = EagerModule(plan, live)
        router = Router(plan, request, self._source)
        if runner:
            router.adopt(runner)
        only_eager = is_plain_eager(router.plan.routes[0].recipe)
        needs_eager = self._source.writes_inputs and not (only_eager and self._source.has_module)
        # PyTorch's own recipes keep NaN.
        in_torch = all(options_if_torch(route.recipe) for route in router.plan.routes)
        in_torch &= self._source.has_module or stand_in(router.plan, router.plan.extra["device"]) != ONNX_FILE
        finite_inputs = () if in_torch else router.plan.extra.get("finite_inputs", ())
        DropIn.__init__(self, interface, needs_eager, finite_inputs)
        Model.__init__(self, router)
        self._paths: dict[tuple[Any, ...], _Path] = {}
        self._shortcuts: list[Shortcut] = []
        self._eager = eager_options(router.plan)
        self._told_of_eager = only_eager  # then nothing is lost
        # Where no graph stands for the module, a branch that no sample took may write.
        self._may_write = self._source.writes_inputs or not router.plan.extra["stand_ins"]
        arguments = interface.arguments
        plain = all(tree.kind == "tensor" for tree in arguments.trees.values())
        in_order = (
            arguments.by_position == len(arguments.trees)
            or tuple(arguments.trees) == arguments.parameters[: len(arguments.trees)]
        )
        self._plain_count = len(arguments.trees) if plain and in_order else -1

    def _after_fork(self) -> None:
        self._paths, self._shortcuts = {}, []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The hot path: types, shapes and devices that were valid once need no second look.
        if not (
            self._forward_hooks
            or self._forward_pre_hooks
            or self._writes_inputs
            or _is_tracing()
            or forward_ad._current_level >= 0
        ):
            if plain := len(args) == self._plain_count and not kwargs:
                for attempt in self._shortcuts:
                    if (result := attempt(args[0])) is not None:
                        self._router.calls[0] += 1
                        return result
            try:
                leaves = args if plain else self._interface.arguments.flatten(args, kwargs)
                key: tuple[Any, ...] = ()
                for leaf in leaves:
                    if getattr(leaf, "requires_grad", False) and _grad_enabled():
                        raise KeyError
                    key += (leaf.dtype, leaf.shape, getattr(leaf, "device", None))
                path = self._paths[key]
            except (Mismatch, KeyError, AttributeError):
                pass
            else:
                return path(leaves, args, kwargs)
        return super().__call__(*args, **kwargs)

    def _module(self) -> torch.nn.Module | None:
        return self._source.module if self._source.has_module else None

    def _covered(self, leaves: Sequence[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        key = tuple(part for leaf in leaves for part in (leaf.dtype, leaf.shape, getattr(leaf, "device", None)))
        if (path := self._paths.get(key)) is None:
            if len(self._paths) >= _REMEMBERED_SHAPES:
                self._paths.clear()
            shapes = {port.name: tuple(leaf.shape) for port, leaf in zip(self._interface.inputs, leaves, strict=True)}
            path = self._paths[key] = self._for_finite(self._routed_path(shapes, leaves))
        return path(leaves, args, kwargs)

    def _for_finite(self, path: _Path) -> _Path:
        def if_finite(leaves: Sequence[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            mismatch = self._not_finite(leaves)
            return self._outside(mismatch, args, kwargs) if mismatch else path(leaves, args, kwargs)

        return if_finite if self._finite_inputs else path

    def _routed_path(self, shapes: Shapes, like: Sequence[Any], first: int = 0) -> _Path:
        router = self._router
        index = router.route_for(shapes, first)
        route, run = router.plan.routes[index], router.bare_run(index, shapes)
        if not isinstance(run, TorchRun) and router.looks_at_values(index):
            return self._path(router.choose(shapes, first), like, None)
        path, names = self._path(run, like, index), self._signature.input_names
        if not route.guarded_inputs:
            return path
        on_a_gpu = any(getattr(leaf, "is_cuda", False) for leaf in like)
        places, otherwise = {name: names.index(name) for name in route.guarded_inputs}, list[_Path]()

        def within_limits(leaves: Sequence[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if on_a_gpu and torch.cuda.is_current_stream_capturing():
                return self._outside(Mismatch("a CUDA graph is being recorded, and cannot check values"), args, kwargs)
            if not router.refuses(index, {name: to_array(leaves[at]) for name, at in places.items()}):
                return path(leaves, args, kwargs)
            if not otherwise:
                otherwise.append(self._routed_path(shapes, leaves, index + 1))
            return otherwise[0](leaves, args, kwargs)

        return within_limits

    def _source_path(self, like: Sequence[Any]) -> _Path:
        return self._path(self._router.source(), like, len(self._router.calls) - 1, is_last=True)

    def _path(self, run: Run, like: Sequence[Any], index: int | None, is_last: bool = False) -> _Path:
        """The shortest way from inputs like these to the result. `index` is the route, unless `run` counts itself."""
        count = (lambda: None) if index is None else partial(self._router.count, index)
        home, all_tensors = callers_device(like), all(isinstance(leaf, torch.Tensor) for leaf in like)
        if isinstance(run, TorchRun) and is_plain_eager(run.recipe) and self._source.has_module:
            options = Options.of(run.recipe)
            module = self._source.module_on(home) if all_tensors and home == torch.device(options.device) else None

            def in_eager_mode(leaves: Sequence[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
                if module is None:
                    result = self._eagerly(args, kwargs, options)
                else:
                    result = call_without_gradients(module, leaves, args, kwargs)
                count()
                return result

            return in_eager_mode
        tree, inputs, outputs = self._interface.result, self._signature.input_names, self._signature.output_names
        single, from_numpy = tree.kind == "tensor", torch.from_numpy

        def through_onnx_on_cpu(leaves: Sequence[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            try:
                feed = {}
                for name, leaf in zip(inputs, leaves):  # noqa: B905 - the keyword alone costs 0.3 µs
                    feed[name] = leaf.detach().numpy() if leaf.requires_grad else leaf.numpy()
                arrays = run(outputs, feed, None)
                count()
                return from_numpy(arrays[0]) if single else rebuild(tree, map(from_numpy, arrays))
            except Exception as error:
                failure = error
            return self._after(failure, is_last, leaves, args, kwargs)

        numpy_has_types = "bfloat16" not in (*map(dtype_name, like), *self._interface.output_dtypes)
        if all_tensors and home == CPU and numpy_has_types and not isinstance(run, TorchRun):
            unchecked = index == 0 and not self._finite_inputs
            if single and self._plain_count == 1 and unchecked and len(self._shortcuts) < _MOST_SHORTCUTS:
                self._shortcuts += filter(None, [shortcut(run, inputs[0], outputs[0], like[0])])
            return through_onnx_on_cpu
        function = run.function_for(like) if isinstance(run, TorchRun) else None
        if on_copies := isinstance(run, TorchRun) and self._may_write:
            function = partial(self._on_copies, function, torch.device(run.recipe.options["device"]))
        deliver = to_array if home is None else lambda output: to_tensor(output).to(home)

        instead: list[_Path] = []

        def through_any_route(leaves: Sequence[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if instead:
                return instead[0](leaves, args, kwargs)
            try:
                if function:
                    given = leaves if on_copies else map(to_tensor, leaves)
                    results = call_without_gradients(function, (), tuple(given), {})
                else:
                    results = run(outputs, dict(zip(inputs, map(to_array, leaves), strict=True)), None)
                count()
                return rebuild(tree, map(deliver, results))
            except Exception as error:
                failure = error
            result = self._after(failure, is_last, leaves, args, kwargs)
            if function and not isinstance(failure, Mismatch):  # a failed compilation would be repeated at each call
                instead.append(self._source_path(leaves))
            return result

        return through_any_route

    def _on_copies(self, function: Any, device: torch.device, *leaves: Any) -> Any:
        """A recipe may convert its inputs, or give up after it has run."""

        def copies() -> list[torch.Tensor]:
            placed = self._interface.place([*map(to_tensor, leaves)], device)
            return [tensor.clone(memory_format=torch.contiguous_format) for tensor in placed]

        with written_back(leaves, copies) as tensors:
            return function(*tensors)

    def _after(
        self, failure: Exception, is_last: bool, leaves: Sequence[Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if isinstance(failure, Mismatch):
            if is_last or self._source.has_module:
                return self._outside(failure, args, kwargs)
        # A plan with no files of its own is a trial's, whose failures the source must not hide.
        elif is_last or isinstance(failure, HotlapError) or not self._router.plan.files:
            raise failure
        # If the input is at fault, this raises the module's own error.
        result = self._source_path(leaves)(leaves, args, kwargs)
        self._router.warn_once(f"The tuned path could not take a call ({brief(failure)}), so the source answered.")
        return result

    def _in_eager_mode(self, mismatch: Mismatch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = self._eagerly(args, kwargs, self._eager)
        self._router.count(len(self._router.calls) - 1, str(mismatch))
        return result

    def _eagerly(self, args: tuple[Any, ...], kwargs: dict[str, Any], options: Options) -> Any:
        device = torch.device(options.device)
        with tf32(options.precision != "fp32"):
            return call_eagerly(self._source.module_on(device), device, args, kwargs)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """As `InferenceSession.run`, with the flat names that `get_inputs` and `get_outputs` give."""
        if run_options is not None:
            require_running(run_options)
        self._signature.check_output_names(output_names)
        known = self._signature.output_names
        feed = self._signature.coerce(input_feed)
        # A session never writes into its feed, so here a module that does needs no eager mode.
        leaves = [array.copy() if self._may_write else array for array in feed.values()]
        args, kwargs = self._interface.arguments.unflatten(leaves)
        try:
            covered = self._writes_inputs and self._interface.admits(leaves)
            result = self._covered(leaves, args, kwargs) if covered else self(*args, **kwargs)
            outputs = dict(zip(known, self._interface.flatten_result(result), strict=True))
        except HotlapError:
            raise
        except Exception as error:
            raise InputError(f"The model cannot run on this input: {brief(error)}") from error
        return [to_array(outputs[name]) for name in output_names or known]

    def _step(self, feed: Feed) -> list[Any]:
        """On tensors, so that the state stays on the module's device."""
        tensors = [to_tensor(feed[name]) for name in self._signature.input_names]
        tensors = [tensor.clone() for tensor in tensors] if self._may_write else tensors
        if (device := self._home).type != "cpu":
            tensors = list(self._interface.place(tensors, device))
        try:
            result = call_without_gradients(self, (), *self._interface.arguments.unflatten(tensors))
            outputs = self._interface.flatten_result(result)
        except HotlapError:
            raise
        except Exception as error:
            raise InputError(f"The model cannot run on this input: {brief(error)}") from error
        # In eager mode the state may be a view of an input or of another output, into which the caller may write.
        owners = [tensor.untyped_storage().data_ptr() for tensor in (*tensors, *outputs)]
        places = enumerate(outputs, len(tensors))
        return [each.clone() if owners.index(owners[at]) < at else each for at, each in places]

    def _as_array(self, output: Any) -> Any:
        return to_array(output)

    def _in_place(self, shapes: Shapes) -> InPlace | None:
        like = [
            torch.empty(shapes[p.name], dtype=getattr(torch, p.dtype), device="meta") for p in self._interface.inputs
        ]
        is_plain = not (self._writes_inputs or self._forward_hooks or self._forward_pre_hooks)
        return self._router.in_place(shapes) if is_plain and self._interface.admits(like) else None

    @property
    def _home(self) -> torch.device:
        device = torch.device(self._router.plan.extra["device"])
        return CPU if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count() else device

    def _timed_call(self, feed: Feed) -> Timed:
        """As a module is timed: with tensors that are already on its device."""
        return timed_call(self, placed_call(self._interface.arguments, feed, self._home), self._home)

    def save(self, path: StrPath) -> Path:
        """Write the plan as a self-contained folder. It holds no pickle, so it cannot hold the module's code."""
        saved = Model.save(self, path)
        if note := without_module(self._router.plan):
            log.warning(note)
        return saved

    __repr__ = Model.__repr__


def call_without_gradients(module: Any, leaves: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # torch.no_grad() itself takes 3 µs, which would make a small module slower than it was.
    enabled = torch.is_grad_enabled()
    torch._C._set_grad_enabled(False)
    try:
        return module(*args, **kwargs)
    finally:
        torch._C._set_grad_enabled(enabled)


def placed_call(arguments: Arguments, feed: Feed, device: torch.device) -> Call:
    """On copies, since a module may write into its inputs."""
    return arguments.unflatten(to_tensor(array).to(device, copy=True) for array in feed.values())


def timed_call(module: torch.nn.Module, call: Call, device: torch.device) -> Timed:
    if device.type == "cpu":
        return call_without_gradients, (module, (), *call)
    synchronize = partial(devices.synchronize, str(device))

    def call_and_wait() -> None:
        call_without_gradients(module, (), *call)
        synchronize()

    return call_and_wait, ()
