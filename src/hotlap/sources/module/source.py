"""A PyTorch module as a source. To be timed or compared, it runs in eager mode, wherever PyTorch reaches the device."""

import math
import os
import pickle
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hotlap.backends.onnxruntime import UNOPTIMIZED
from hotlap.backends.providers.backend import require
from hotlap.backends.pytorch.devices import requested_gpu
from hotlap.backends.request import DeviceRequest
from hotlap.errors import InputError, import_extra
from hotlap.executors.candidate import Candidate
from hotlap.executors.opening import Build
from hotlap.hardware.detect import chip_for
from hotlap.measure.error import OutputKind
from hotlap.model.pytorch.examples import call_by_name, floating_dtype, owned
from hotlap.model.pytorch.inputs import read_inputs
from hotlap.model.pytorch.interface import Arguments, Call, forward_signature
from hotlap.model.pytorch.isolation import device_of, private_copy, tf32
from hotlap.model.pytorch.loading import IfRandom, open_module
from hotlap.model.pytorch.tensors import to_array
from hotlap.model.pytorch.trees import Mismatch, Tree, describe, gather, leaf_paths
from hotlap.model.samples import MAX_CALLS, MAX_EXAMPLES, Samples
from hotlap.model.signature import Feed, quoted
from hotlap.plans.model import Model
from hotlap.plans.module.model import call_without_gradients, placed_call, timed_call
from hotlap.sources.module.portable import ProfiledModule, sent_as_onnx
from hotlap.sources.module.staged import stage_module
from hotlap.sources.module.staging import stage
from hotlap.sources.onnx import OnnxSource
from hotlap.sources.request import Progress, Request
from hotlap.sources.source import InputRequest, Opener, Portable, Source, check_integers, open_file
from hotlap.sources.staged import StagedSource
from hotlap.system.settings import StrPath


class ModuleSource(Source):
    kind = "module"

    def __init__(self, model: Any, weights: StrPath | None, allow_pickle: bool, if_random: IfRandom) -> None:
        self.opened = open_module(model, weights, allow_pickle, if_random=if_random)
        self.in_process = not isinstance(model, str | os.PathLike)
        self.name = self.opened.name if self.in_process else os.fspath(model)
        self._origin = (model, weights, allow_pickle)
        self._has_floats = floating_dtype(self.opened.module) is not None
        self._arguments: Arguments
        self._cache_dir: StrPath | None = None

    @property
    def input_names(self) -> list[str]:
        return self._arguments.tensor_names()

    def load(self, inputs: InputRequest, request: DeviceRequest) -> Model:
        from hotlap.sources.module.untuned import open_untuned_module

        return open_untuned_module(self.opened, inputs.samples, request, inputs.to_inputs)

    def require_tunable(self) -> None:
        pass

    def stage(
        self, inputs: InputRequest, request: Request, progress: Progress, started: float
    ) -> AbstractContextManager[tuple[StagedSource, Samples]]:
        return stage_module(self.opened, inputs, request, progress, started)

    def portable(self, inputs: InputRequest, folder: Path, seconds: float = math.inf) -> Portable:
        path, module = ProfiledModule.of(self.opened, inputs, seconds).exported_to(folder)
        return Portable(OnnxSource(path), module)

    def portable_for(self, feeds: list[Feed], request: DeviceRequest) -> tuple[Source, list[str]]:
        path = self.export(feeds, DeviceRequest("cpu", cache_dir=request.cache_dir))
        return OnnxSource(path), [sent_as_onnx(self.name)]

    def output_kinds(self, names: list[str]) -> dict[str, OutputKind]:
        return dict.fromkeys(names, "derived") if self._has_floats else {}

    def read_calls(self, inputs: InputRequest) -> Samples:
        calls, layout, notes, _ = read_inputs(
            self.opened,
            inputs.samples,
            shapes=inputs.shapes,
            batch=inputs.batch,
            to_inputs=inputs.to_inputs,
            most=MAX_CALLS if inputs.whole else MAX_EXAMPLES,
        )
        # A shape given beside samples or a program's own example is the last call, and the one that was asked for.
        if inputs.shapes and self.opened.example and inputs.samples is None:
            calls = calls[-1:]
        samples = self._flat(calls, layout)
        if inputs.whole and (unlike := len(calls) - len(samples.feeds)):
            raise InputError(f"{unlike} samples have other arguments than the first. Give each kind of call by itself.")
        samples.notes.extend(notes)
        if inputs.integer_range:
            rng = np.random.default_rng(0)
            for feed in samples.feeds:
                for name, array in feed.items():
                    if array.dtype.kind in "iu":
                        check_integers(name, array.dtype, inputs.integer_range)
                        feed[name] = rng.integers(*inputs.integer_range, array.shape, array.dtype, endpoint=True)
        return samples

    def adopt_calls(self, calls: Samples) -> Samples:
        module = self.opened.module
        signature, floating = forward_signature(module), floating_dtype(module)
        if not all(isinstance(v, np.ndarray) and v.dtype.kind != "O" for v in calls.feeds[0].values()):
            raise InputError(f"A module takes tensors of numbers, which {quoted(list(calls.feeds[0]))} are not all.")
        by_name = bool(calls.feeds[0].keys() & signature.parameters.keys())

        def call(feed: Feed) -> Call:
            named = feed if by_name else {f"arr_{at}": value for at, value in enumerate(feed.values())}
            return owned(call_by_name(signature, named), floating)

        adopted = self._flat([call(feed) for feed in calls.feeds], calls.layout)
        return replace(adopted, notes=[*calls.notes, *adopted.notes])

    def _flat(self, calls: list[Call], layout: Any) -> Samples:
        if not hasattr(self, "_arguments"):  # the very first call's, where samples are read in lots
            self._arguments = Arguments.of(forward_signature(self.opened.module), calls[0])
        names, feeds, notes = self.input_names, [], list(self.opened.notices)
        for call in calls:
            try:
                feeds.append(dict(zip(names, map(to_array, self._arguments.flatten(*call)), strict=True)))
            except Mismatch:
                continue
        if len(feeds) < len(calls):
            notes.append(f"{len(calls) - len(feeds)} samples have other arguments than the first, and were left out.")
        self._has_floats |= any("float" in array.dtype.name for feed in feeds[:1] for array in feed.values())
        return Samples(feeds, layout, notes)

    def call_on(self, feed: Feed, device: str | torch.device) -> Call:
        return placed_call(self._arguments, feed, torch.device(device))

    def opener(self, request: DeviceRequest, feeds: list[Feed], *, as_reference: bool = False) -> Opener:
        device, self._cache_dir = self.eager_device(request), request.cache_dir
        if device is None:
            return partial(_open_export, self.export(feeds, request), feeds[:1], request)
        if self.in_process:
            return partial(self.eager, device, as_reference)
        arguments = import_extra("cloudpickle", "torch").dumps(self._arguments)
        return partial(_open_by_name, self._origin, arguments, device, as_reference)

    def eager(self, device: str, as_reference: bool = False) -> Candidate:
        module = self.opened.module
        at_home = device_of(module) in (None, torch.device(device))
        return _eager(module if at_home else private_copy(module), self._arguments, device, as_reference)

    def build_for(self, feeds: list[Feed], facts: dict[str, Any]) -> Build:
        if "routes" in facts:
            return super().build_for(feeds, facts)
        return Build(self.export(feeds, DeviceRequest("cpu", cache_dir=self._cache_dir)), UNOPTIMIZED)

    def eager_device(self, request: DeviceRequest) -> str | None:
        """None where only an ONNX Runtime provider can reach the device."""
        choice, home = request.choice, device_of(self.opened.module) or torch.device("cpu")
        if choice.is_auto:
            return str(home)
        return "cpu" if choice.is_plain_cpu else requested_gpu(request, home)

    def export(self, feeds: list[Feed], request: DeviceRequest) -> Path:
        """The module's checked ONNX export, from the cache if it is there."""
        require(request.choice)
        staged = stage(self.opened, [self.call_on(feed, "cpu") for feed in feeds[:8]], request)
        if staged.no_onnx:
            raise InputError(f"This needs {self.name} as ONNX, and its export failed: {staged.no_onnx}")
        return staged.folder / staged.source_model


def _open_export(path: Path, samples: list[Feed], request: DeviceRequest) -> Candidate:
    candidate = open_file(OnnxSource, path, samples, request)
    candidate.details["notes"] = [
        *candidate.details["notes"],
        f"PyTorch cannot use {request.choice}, so an ONNX export ran.",
    ]
    return candidate


def _open_by_name(origin: tuple[Any, Any, bool], arguments: bytes, device: str, as_reference: bool) -> Candidate:
    return _eager(open_module(*origin, if_random="ignore").module, pickle.loads(arguments), device, as_reference)


def _eager(module: torch.nn.Module, arguments: Arguments, name: str, as_reference: bool) -> Candidate:
    device = torch.device(name)
    module = module if device_of(module) in (None, device) else module.to(device)
    chip = chip_for(name)
    details: dict[str, Any] = {"device": chip.id if chip else name, "recipe": "torch eager", "output_names": []}

    def outputs(feed: Feed) -> list[Any]:
        with tf32(False) if as_reference else nullcontext():
            result = call_without_gradients(module, (), *placed_call(arguments, feed, device))
        tree, leaves = describe(result), list[Any]()
        gather(tree, result, leaves, "result")
        values = dict(_plain_values(tree))
        details["plain_values"] = list(map(_output_name, values))
        details["output_names"] = [*map(_output_name, leaf_paths(tree)), *details["plain_values"]]
        return [*(to_array(leaf).copy() for leaf in leaves), *values.values()]

    return Candidate(outputs, lambda feed: timed_call(module, placed_call(arguments, feed, device), device), details)


def _plain_values(tree: Tree, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], np.ndarray | None]]:
    """The Python numbers and text in a result, such as a count or labels, each with its place."""
    if tree.kind == "constant" and isinstance(tree.value, int | float | str | np.number | np.bool_):
        yield path, np.array(tree.value)
        return
    found = [
        pair for key, child in zip(tree.keys, tree.children, strict=True) for pair in _plain_values(child, (*path, key))
    ]
    if tree.cls is list and not any(True for _ in leaf_paths(tree)):  # its length may vary, so it is one output
        values = [item for _, array in found if array is not None for item in array.ravel().tolist()]
        yield path, np.array(values) if values else None
    else:
        yield from found


def _output_name(path: tuple[Any, ...]) -> str:
    return "_".join(map(str, path if path and isinstance(path[0], str) else ("output", *path)))
