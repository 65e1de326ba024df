"""Inductor with frozen weights: just in time from a live module, or ahead of time into a package."""

import copy
import importlib.util
import os
import shutil
import sys
import sysconfig
import threading
from pathlib import Path

import torch

from hotlap.backends.pytorch.graphs import Function
from hotlap.model.pytorch.interface import FlatModule, Tensors
from hotlap.model.pytorch.isolation import hushed, random_state_kept

_compiling = threading.Lock()


def why_unavailable(device: torch.device) -> str | None:
    """Asked without importing Inductor, which takes seconds."""
    compiler = os.environ.get("CXX") or {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
    if not shutil.which(compiler):
        return f"Inductor needs a C++ compiler, and {compiler} was not found"
    if not (Path(sysconfig.get_path("include")) / "Python.h").exists():
        return "Inductor needs Python's headers (the python3-dev package)"
    if device.type == "cuda" and not importlib.util.find_spec("triton"):
        return "Inductor needs Triton on a GPU, and it is not installed"
    return None


def just_in_time(flat: FlatModule, dynamic: bool) -> Function:
    """Compile the module inside `flat`, at the first call of each shape. What Inductor cannot trace runs eagerly."""
    from torch._inductor import config

    compiled = copy.copy(flat)
    compiled._modules = {"module": torch.compile(flat.module, dynamic=dynamic, options={"freezing": True})}
    seen: set[object] = set()

    def call(*tensors: torch.Tensor) -> Tensors:
        tensors = tuple(tensor.contiguous() for tensor in tensors)  # other strides would compile again
        key = tuple(size == 1 if dynamic else size for tensor in tensors for size in tensor.shape)
        if key in seen:
            return compiled(*tensors)
        # The tracer reads `freezing` too, and it does not see the options.
        with _compiling, hushed(), random_state_kept(), config.patch(freezing=True):
            compiled(*tensors)
        seen.add(key)
        return compiled(*tensors)

    return call


def write_package(flat: FlatModule, example: Tensors, path: Path) -> None:
    """Compile for the example's exact shapes, with the weights inside."""
    from hotlap.model.pytorch.exporters import capture_program, capturing

    program = capture_program(flat, example, dynamic=False)
    with capturing():
        torch._inductor.aoti_compile_and_package(program, package_path=str(path), inductor_configs={"freezing": True})


def load_package(path: Path, device: torch.device, for_graphs: bool) -> Function:
    """Through the loader itself: aoti_load_package imports Inductor, and parses the call's structure at each call."""
    index = -1 if device.index is None else device.index
    # Its thread synchronisation cannot be recorded into a graph. There, the graph's own lock stands in.
    loader = torch._C._aoti.AOTIModelPackageLoader(str(path), "model", for_graphs, 1, index)
    return lambda *tensors: loader.boxed_run([tensor.contiguous() for tensor in tensors])
