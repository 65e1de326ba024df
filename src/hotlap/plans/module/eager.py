"""The source behind a module's plan: the live module if there is one, else what the plan holds in its place."""

import threading
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch

from hotlap.backends import onnxruntime
from hotlap.backends.interface import Target
from hotlap.backends.pytorch.graphs import Function
from hotlap.backends.pytorch.options import Options, needs_module, options_if_torch
from hotlap.errors import InputError
from hotlap.model.pytorch.interface import FlatModule, Interface
from hotlap.model.pytorch.isolation import device_of, private_copy
from hotlap.model.pytorch.tensors import to_array, to_tensor
from hotlap.plans import manifest
from hotlap.plans.plan import Plan
from hotlap.system import forks

KIND = "module"
FORMAT_VERSION = manifest.MODULE_VERSION
ONNX_FILE = "source/model.onnx"
PROGRAM_FILE = "source/program.pt2"
HOW_TO_GIVE_MODULE = "hotlap.load(plan, module=your_module)"


class Live(NamedTuple):
    module: torch.nn.Module  # hotlap's own copy
    interface: Interface


class EagerModule:
    def __init__(self, plan: Plan, live: Callable[[], Live] | None) -> None:
        """`live` is called at first need: a worker that runs an ONNX recipe never unpickles the module."""
        self._plan, self._open_live = plan, live
        self.writes_inputs: bool = plan.extra["writes_inputs"]
        self._lock = threading.RLock()
        self._modules: dict[torch.device, torch.nn.Module] = {}
        self._functions: dict[torch.device, Function] = {}
        forks.notify_after_fork(self)

    def _after_fork(self) -> None:
        self._lock, self._functions = threading.RLock(), {}

    @property
    def has_module(self) -> bool:
        return self._open_live is not None

    @cached_property
    def _live(self) -> Live:
        if self._open_live is None:
            raise InputError(f"This needs the module itself. Load the plan with {HOW_TO_GIVE_MODULE}.")
        return self._open_live()

    @property
    def module(self) -> torch.nn.Module:
        return self._live.module

    @cached_property
    def interface(self) -> Interface:
        return self._live.interface if self.has_module else Interface.from_json(self._plan.extra["interface"], [])

    def module_on(self, device: torch.device) -> torch.nn.Module:
        """The copy waits on the CPU, so that a GPU holds the source's weights only once a call needs them."""
        with self._lock:
            if device not in self._modules:
                there = device_of(self.module) in (None, device)
                with torch.inference_mode(False):
                    self._modules[device] = self.module if there else private_copy(self.module).to(device)
            return self._modules[device]

    def eager(self, device: torch.device) -> Function:
        with self._lock:
            if device not in self._functions:
                self._functions[device] = self._eager(device)
            return self._functions[device]

    def _eager(self, device: torch.device) -> Function:
        if self.has_module:
            return FlatModule(self.module_on(device), self.interface, self.writes_inputs).forward
        if (file := stand_in(self._plan, str(device))) is None:
            raise InputError(f"This call needs the module itself. Load the plan with {HOW_TO_GIVE_MODULE}.")
        if file == PROGRAM_FILE:
            from hotlap.model.pytorch.programs import read_program

            return self._plan.use(PROGRAM_FILE, lambda path: read_program(path, self.interface, device))
        signature = self._plan.signature
        run = self._plan.use(
            ONNX_FILE, lambda path: onnxruntime.build(Target(path, signature), onnxruntime.BASELINE)
        ).run

        def on_tensors(*tensors: torch.Tensor) -> Sequence[Any]:
            feed = dict(zip(signature.input_names, map(to_array, tensors), strict=True))
            return [to_tensor(array) for array in run(signature.output_names, feed, None)]

        return on_tensors


def eager_options(plan: Plan) -> Options:
    """How calls that no route covers are run: where the baseline ran, with tf32 off if that was found too coarse."""
    last = options_if_torch(plan.routes[-1].recipe)
    strict = last and last.precision == "fp32"
    return Options(plan.extra["device"], "fp32" if strict else "source")


def without_module(plan: Plan) -> str | None:
    """What is lost when the plan is loaded without its module, if anything."""
    plan = plan.stored or plan
    winner = plan.routes[0].recipe
    if not needs_module(winner):
        return None
    instead = {
        ONNX_FILE: "its ONNX export runs on the CPU instead",
        PROGRAM_FILE: "its exported program runs instead, untuned",
        None: "the plan cannot run",
    }[stand_in(plan, plan.extra["device"])]
    return f"'{winner.name}' needs the module itself: load the plan with {HOW_TO_GIVE_MODULE}. Without it, {instead}."


def stand_in(plan: Plan, device: str) -> str | None:
    """The file that runs in the module's place. A program can run on a GPU; on the CPU, ONNX is quicker to load."""
    order = (ONNX_FILE, PROGRAM_FILE) if device == "cpu" else (PROGRAM_FILE, ONNX_FILE)
    return next((file for file in order if file in plan.extra["stand_ins"]), None)
