"""What `tune` and `load` return for a PyTorch module."""

import contextlib
import logging
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
import torch

from hotlap.backends.interface import Run
from hotlap.backends.pytorch.bound import Shortcut, shortcut
from hotlap.backends.pytorch.options import Options
from hotlap.errors import HotlapError, InputError, brief
from hotlap.model.pytorch.examples import floating_dtype
from hotlap.model.pytorch.interface import Interface
from hotlap.model.pytorch.isolation import tf32
from hotlap.model.pytorch.tensors import dtype_name, to_array, to_tensor
from hotlap.model.pytorch.trees import Mismatch, map_tensors, rebuild, tensors_in
from hotlap.model.signature import Shapes, ValueSpec, quoted
from hotlap.plans.model import Model
from hotlap.plans.module_router import ModuleRouter, TorchRun, is_plain_eager
from hotlap.plans.module_source import eager_options, without_module
from hotlap.settings import StrPath

log = logging.getLogger("hotlap")

_REMEMBERED_SHAPES = 4096
_MOST_SHORTCUTS = 3  # each costs the calls that it does not take a fraction of a microsecond
_CPU = torch.device("cpu")
_Path = Callable[[Sequence[Any], tuple[Any, ...], dict[str, Any]], Any]
"""(the call's tensors, its args, its kwargs) -> the result in the module's own form"""


class TunedModule(torch.nn.Module, Model):
    """Call it as the module was called. It is for inference only, has no parameters, and is safe in many threads."""

    def __init__(self, router: ModuleRouter, interface: Interface) -> None:
        torch.nn.Module.__init__(self)
        Model.__init__(self, router)
        self.training = False
        self._source, self._interface = router.module_source, interface
        self._paths: dict[tuple[Any, ...], _Path] = {}
        self._shortcuts: list[Shortcut] = []
        self._eager = eager_options(router.plan)
        self._told_of_eager = False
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
        if not (self._forward_hooks or self._forward_pre_hooks):
            if plain := len(args) == self._plain_count and not kwargs:
                for attempt in self._shortcuts:
                    if (result := attempt(args[0])) is not None:
                        self._router.calls[0] += 1
                        return result
            try:
                leaves = args if plain else self._interface.arguments.flatten(args, kwargs)
                key: tuple[Any, ...] = ()
                for leaf in leaves:
                    key += (leaf.dtype, leaf.shape, getattr(leaf, "device", None))
                path = self._paths[key]
            except (Mismatch, KeyError, AttributeError):
                pass
            else:
                return path(leaves, args, kwargs)
        return super().__call__(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            given = self._interface.arguments.flatten(args, kwargs)
            leaves = [self._coerced(index, leaf) for index, leaf in enumerate(given)]
            self._interface.sizes(leaves)
        except Mismatch as mismatch:
            return self._outside(mismatch, args, kwargs)
        key = tuple(part for leaf in leaves for part in (leaf.dtype, leaf.shape, getattr(leaf, "device", None)))
        if (path := self._paths.get(key)) is None:
            if len(self._paths) >= _REMEMBERED_SHAPES:
                self._paths.clear()
            shapes = {port.name: tuple(leaf.shape) for port, leaf in zip(self._interface.inputs, leaves, strict=True)}
            path = self._paths[key] = self._routed_path(shapes, leaves)
        if any(map(operator.is_not, leaves, given)):
            args, kwargs = self._interface.arguments.unflatten(leaves)
        return path(leaves, args, kwargs)

    def _coerced(self, index: int, leaf: Any) -> Any:
        """NumPy's default types are cast, as for an ONNX model. A tensor of another type is the module's business."""
        spec = self._signature.inputs[index]
        if isinstance(leaf, np.ndarray) and leaf.dtype != spec.dtype:
            return ValueSpec(spec.name, spec.type, None).coerce(leaf)
        return leaf

    def _routed_path(self, shapes: Shapes, like: Sequence[Any], first: int = 0) -> _Path:
        router = self._router
        index = router.route_for(shapes, first)
        route, run = router.plan.routes[index], router.bare_run(index, shapes)
        if not isinstance(run, TorchRun) and (route.guarded_inputs or route.checks):
            return self._path(router.choose(shapes, first), like, None)
        path, names = self._path(run, like, index), self._signature.input_names
        if not route.guarded_inputs:
            return path
        places, otherwise = {name: names.index(name) for name in route.guarded_inputs}, list[_Path]()

        def within_limits(leaves: Sequence[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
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
        home, all_tensors = _callers_device(like), all(isinstance(leaf, torch.Tensor) for leaf in like)
        if isinstance(run, TorchRun) and is_plain_eager(run.recipe) and self._source.has_module:
            options = Options.of(run.recipe)
            module = self._source.module_on(home) if all_tensors and home == torch.device(options.device) else None

            def in_eager_mode(leaves: Sequence[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
                count()
                if module is None:
                    return self._eagerly(args, kwargs, options)
                return call_without_gradients(module, leaves, args, kwargs)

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
        if all_tensors and home == _CPU and numpy_has_types and not isinstance(run, TorchRun):
            if single and self._plain_count == 1 and index == 0 and len(self._shortcuts) < _MOST_SHORTCUTS:
                self._shortcuts += filter(None, [shortcut(run, inputs[0], outputs[0], like[0])])
            return through_onnx_on_cpu
        function = run.function_for(like) if isinstance(run, TorchRun) else None
        deliver = to_array if home is None else lambda output: to_tensor(output).to(home)

        instead: list[_Path] = []

        def through_any_route(leaves: Sequence[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if instead:
                return instead[0](leaves, args, kwargs)
            try:
                if function:
                    results = call_without_gradients(function, (), tuple(map(to_tensor, leaves)), {})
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

    def _after(
        self, failure: Exception, is_last: bool, leaves: Sequence[Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if isinstance(failure, Mismatch):
            if is_last or self._source.has_module:
                return self._outside(failure, args, kwargs)
        elif is_last or isinstance(failure, HotlapError):
            raise failure
        # If the input is at fault, this raises the module's own error.
        result = self._source_path(leaves)(leaves, args, kwargs)
        self._router.warn_once(f"The tuned path could not take a call ({brief(failure)}), so the source answered.")
        return result

    def _outside(self, mismatch: Mismatch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._source.has_module:
            raise InputError(
                f"The plan does not cover this call: {mismatch}. Other calls run in eager mode, which needs the "
                "module: hotlap.load(plan, module=your_module)."
            ) from None
        result = self._eagerly(args, kwargs, self._eager)
        self._router.count(len(self._router.calls) - 1, str(mismatch))
        if not is_plain_eager(self._router.plan.routes[0].recipe) and not self._told_of_eager:
            self._told_of_eager = True
            log.warning("A call is outside what was tuned (%s). Such calls run in eager mode.", mismatch)
        return result

    def _eagerly(self, args: tuple[Any, ...], kwargs: dict[str, Any], options: Options) -> Any:
        device, leaves = torch.device(options.device), tensors_in((args, kwargs))
        home, floating = _callers_device(leaves), floating_dtype(self._source.module)

        def placed(leaf: Any) -> torch.Tensor:
            tensor = to_tensor(leaf)
            if isinstance(leaf, np.ndarray) and tensor.is_floating_point():
                tensor = tensor.to(floating)
            # A tensor that the caller keeps on the CPU, among others on the GPU, stays there.
            return tensor if home == device else tensor.to(device)

        args, kwargs = map_tensors(placed, (args, kwargs))
        with tf32(False) if options.precision == "fp32" else contextlib.nullcontext():
            result = call_without_gradients(self._source.module_on(device), (), args, kwargs)
        if home == device or not leaves:
            return result
        return map_tensors(to_array if home is None else lambda tensor: tensor.to(home), result)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """As `InferenceSession.run`, with the flat names that `get_inputs` and `get_outputs` give."""
        known = self._signature.output_names
        if isinstance(output_names, str) or not set(output_names or ()) <= set(known):
            raise InputError(f"Ask for a list of the outputs {quoted(known)}, not {output_names!r}.")
        feed = self._signature.coerce(input_feed)
        args, kwargs = self._interface.arguments.unflatten(feed.values())
        try:
            outputs = dict(zip(known, self._interface.flatten_result(self(*args, **kwargs)), strict=True))
        except HotlapError:
            raise
        except Exception as error:
            raise InputError(f"The model cannot run on this input: {brief(error)}") from error
        return [to_array(outputs[name]) for name in output_names or known]

    def save(self, path: StrPath) -> Path:
        """Write the plan as a self-contained folder. It holds no pickle, so it cannot hold the module's code."""
        saved = Model.save(self, path)
        if note := without_module(self._router.plan):
            log.warning(note)
        return saved

    def train(self, mode: bool = True) -> Self:
        return self

    def __getattr__(self, name: str) -> Any:
        """The module's plain attributes, such as a Hugging Face `config`. Its layers and methods stay behind."""
        source = vars(self).get("_source")
        if source is not None and source.has_module and not name.startswith("_"):
            value = vars(source.module).get(name, source.module)
            if not callable(value) and not isinstance(value, torch.Tensor):
                return value
        return super().__getattr__(name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # nothing in it can change

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError("A tuned module cannot be pickled. Use its save(path), and hotlap.load(path).")

    __repr__ = Model.__repr__


def _callers_device(leaves: Sequence[Any]) -> torch.device | None:
    """None for NumPy arrays."""
    devices = [leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor)]
    return next((device for device in devices if device != _CPU), _CPU) if devices else None


def call_without_gradients(module: Any, leaves: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # torch.no_grad() itself takes 3 µs, which would make a small module slower than it was.
    enabled = torch.is_grad_enabled()
    torch._C._set_grad_enabled(False)
    try:
        return module(*args, **kwargs)
    finally:
        torch._C._set_grad_enabled(enabled)
