"""From a PyTorch recipe to a function on flat tensors. `make_files` runs once, and `build` at each load."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch

from hotlap.backends.pytorch import compilers, devices
from hotlap.backends.pytorch.graphs import CudaRecorder, Function, Graphs, Recorder
from hotlap.backends.pytorch.guard import Range, range_of, within_ranges
from hotlap.backends.pytorch.options import FINDINGS, Bucket, Options
from hotlap.backends.pytorch.precision import overflowing_layers
from hotlap.backends.pytorch.prepared import Prepared, prepare
from hotlap.backends.recipe import Recipe
from hotlap.errors import DeviceError
from hotlap.model.pytorch.interface import FlatModule, Interface, Tensors
from hotlap.model.pytorch.isolation import private_copy, tf32
from hotlap.model.pytorch.tensors import to_array, to_tensor
from hotlap.model.signature import Feed, Signature
from hotlap.system import trust
from hotlap.system.files import file_digest, write_json

MAX_SURVEYED_SAMPLES = 16


class Source(Protocol):
    writes_inputs: bool

    @property
    def interface(self) -> Interface: ...

    @property
    def module(self) -> torch.nn.Module:
        """The module itself, which nothing may change."""

    def eager(self, device: torch.device) -> Function:
        """The module at its own precision, or what stands in for it."""


@dataclass(frozen=True)
class Findings:
    """What a recipe learnt from the samples."""

    kept_in_float: list[str] = field(default_factory=list)
    input_ranges: list[Range | None] = field(default_factory=list)


class TorchRun:
    """A built recipe as a backend's `Run`. A module's own calls use `function_for`, and stay in tensors."""

    def __init__(self, signature: Signature, recipe: Recipe, for_shapes: Callable[[Bucket], Function]) -> None:
        self._signature, self.recipe, self._for_shapes = signature, recipe, for_shapes

    def function_for(self, tensors: Sequence[Any]) -> Function:
        return self._for_shapes([list(tensor.shape) for tensor in tensors])

    def __call__(self, names: list[str], feed: Feed, options: Any) -> list[Any]:
        tensors = [to_tensor(feed[name]) for name in self._signature.input_names]
        with torch.no_grad():
            outputs = dict(zip(self._signature.output_names, self.function_for(tensors)(*tensors), strict=True))
        return [to_array(outputs[name]) for name in names]


def make_files(source: Source, options: Options, samples: Sequence[Tensors], folder: Path) -> Findings:
    device = _checked_device(options)
    if options.compiler and (reason := compilers.why_unavailable(device, options.compiler == "aot")):
        raise DeviceError(reason)
    findings = _survey(source, options, samples) if options.precision == "fp16" else Findings()
    if options.compiler == "aot":
        flat = prepare(source.module, source.interface, options, findings.kept_in_float, source.writes_inputs)
        for number, bucket in enumerate(options.buckets):
            example = next((each for each in samples if _shapes(each) == bucket), None)
            example = source.interface.place(example or _zeros(source.interface, bucket, device), device)
            compilers.write_package(flat, example, _package(folder, number), options)
            trust.record(file_digest(_package(folder, number)))
    write_json(folder / FINDINGS, asdict(findings))
    return findings


def _survey(source: Source, options: Options, samples: Sequence[Tensors]) -> Findings:
    def peak(tensor: torch.Tensor) -> float:
        return float(tensor.nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0.0

    limits = [
        _rounded(range_of([sample[index] for sample in samples])) if port.dtype == "float32" else None
        for index, port in enumerate(source.interface.inputs)
    ]
    if options.autocast:  # it has its own list of operations that stay in float32
        return Findings([], limits)
    flat = FlatModule(private_copy(source.module).to(options.device), source.interface, source.writes_inputs)
    loudest = sorted(samples, key=lambda sample: -max(peak(tensor.float()) for tensor in sample))
    placed = (source.interface.place(each, torch.device(options.device)) for each in loudest[:MAX_SURVEYED_SAMPLES])
    return Findings(overflowing_layers(flat.module, (partial(flat.forward, *each) for each in placed)), limits)


def _rounded(limits: Range) -> Range:
    """To within a tenth: the exact limits are multiples of values in the samples."""
    return [limit and 2 ** (round(4 * math.log2(limit)) / 4) for limit in limits]


def build(
    source: Source, options: Options, folder: Path | None, recorder: Callable[[Any], Recorder] = CudaRecorder
) -> Callable[[Bucket], Function]:
    """Returns the function for inputs of given shapes. It takes tensors on any device, and needs gradients off."""
    device = _checked_device(options)
    # What is built here outlives the modes that the caller happens to be in.
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        return _build(source, options, folder, device, recorder)


def _build(
    source: Source, options: Options, folder: Path | None, device: torch.device, recorder: Callable[[Any], Recorder]
) -> Callable[[Bucket], Function]:
    findings = Findings(**json.loads((folder / FINDINGS).read_bytes())) if folder else Findings()

    def pinned(function: Function) -> Function:
        if options.precision not in ("fp32", "tf32"):
            return function

        def call(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
            with tf32(options.precision == "tf32"):
                return function(*tensors)

        return call

    def placed(function: Function) -> Function:
        return lambda *tensors: function(*source.interface.place(tensors, device))

    if options.compiler == "aot":
        assert folder is not None
        packages = (_package(folder, number) for number in range(len(options.buckets)))
        special = [compilers.load_package(package, device, options.graphs) for package in packages]
        general: Function = lambda *tensors: source.eager(device)(*tensors)  # noqa: E731 - built at its first call
    elif options.changes_module or options.compiler:
        general = flat = _with_kernels(
            prepare(source.module, source.interface, options, findings.kept_in_float, source.writes_inputs), options
        )
        if options.compiler and not options.buckets:
            general = compilers.just_in_time(flat, dynamic=True)
        special = [compilers.just_in_time(flat, dynamic=False) if options.compiler else flat for _ in options.buckets]
    else:
        general = source.eager(device)
        special = [general] * len(options.buckets)

    if options.graphs:  # now, and not at a first call: another thread that waits for the GPU spoils a recording
        graphs, buffers = Graphs(recorder(device)), (_zeros(source.interface, each, device) for each in options.buckets)
        special = list(map(graphs.replaying, map(pinned, special), buffers))
    else:
        special = [placed(pinned(function)) for function in special]
    functions = [within_ranges(function, findings.input_ranges, device, source.interface) for function in special]
    general = within_ranges(placed(pinned(general)), findings.input_ranges, device, source.interface)
    return lambda shapes: functions[options.buckets.index(shapes)] if shapes in options.buckets else general


def _with_kernels(flat: Prepared, options: Options) -> Prepared:
    if options.linear == "triton":
        from hotlap.kernels import swap

        if reason := swap.why_unavailable(options.device):
            raise DeviceError(reason)
        if not swap.swap_linears(flat.module):
            raise DeviceError("no linear layer suits the Triton kernel")
    return flat


def _checked_device(options: Options) -> torch.device:
    if not devices.is_present(options.device):
        raise DeviceError(f"torch {torch.__version__} finds no device {options.device} here")
    return torch.device(options.device)


def _package(folder: Path, number: int) -> Path:
    return folder / f"bucket-{number}.pt2"


def _shapes(tensors: Tensors) -> Bucket:
    return [list(tensor.shape) for tensor in tensors]


def _zeros(interface: Interface, bucket: Bucket, device: torch.device) -> Tensors:
    ports = zip(interface.inputs, bucket, strict=True)
    return tuple(torch.zeros(shape, dtype=getattr(torch, port.dtype), device=device) for port, shape in ports)
