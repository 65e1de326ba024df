"""Inductor with frozen weights: just in time from a live module, or ahead of time into a package."""

import contextlib
import copy
import importlib.util
import mmap
import os
import shutil
import sys
import sysconfig
import tempfile
import threading
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from hotlap.backends.pytorch.graphs import Function
from hotlap.backends.pytorch.options import Options
from hotlap.errors import DeviceError
from hotlap.model.pytorch.interface import FlatModule, Tensors
from hotlap.model.pytorch.isolation import hushed, random_state_kept

_compiling = threading.Lock()


def why_unavailable(device: torch.device, ahead_of_time: bool = False) -> str | None:
    """Asked without importing Inductor, which takes seconds."""
    compiler = os.environ.get("CXX") or {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
    if not shutil.which(compiler):
        return f"Inductor needs a C++ compiler, and {compiler} was not found"
    if not (Path(sysconfig.get_path("include")) / "Python.h").exists():
        return "Inductor needs Python's headers (the python3-dev package)"
    if device.type == "cuda" and not importlib.util.find_spec("triton"):
        return "Inductor needs Triton on a GPU, and it is not installed"
    if device.type == "cuda" and ahead_of_time and not torch.version.hip:
        named = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
        if not (named or shutil.which("nvcc") or Path("/usr/local/cuda").exists()):
            return "AOTInductor needs the CUDA toolkit's headers: install it, or set CUDA_HOME"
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


def write_package(flat: FlatModule, example: Tensors, path: Path, options: Options) -> None:
    """Compile for the example's exact shapes, with the weights inside."""
    from torch._inductor import config
    from torch._inductor.package import package_aoti

    from hotlap.model.pytorch.exporters import capture_program, capturing

    device = torch.device(options.device)
    on_device = _compiling_for(device) if device.type == "cuda" else contextlib.nullcontext()
    program = capture_program(flat, example, dynamic=False)
    with on_device, capturing(), tempfile.TemporaryDirectory(prefix="hotlap-") as scratch:
        module = program.module(check_guards=False)
        if options.fused:
            _fuse(module)
        settings: dict[str, Any] = {
            "freezing": True,
            "aot_inductor.package": True,
            "aot_inductor.output_path": scratch,  # or Inductor's own cache would keep a copy of the weights
        }
        if hasattr(config.aot_inductor, "enable_line_tables"):  # older releases write none
            settings["aot_inductor.enable_line_tables"] = False
        if options.graphs:  # the host's code then runs only to be recorded
            settings["aot_inductor.compile_wrapper_opt_level"] = "O0"
        files = torch._inductor.aot_compile(module, example, options=settings)
        for library in (file for file in files if str(file).endswith(".so")):
            _blank_folders(Path(library), [scratch, str(Path(torch.__file__).parent)])
        # The sources are not needed to load it, and hold the compiler's command lines and the module's source lines.
        package_aoti(str(path), [file for file in files if not str(file).endswith((".cpp", ".h"))])


def _blank_folders(library: Path, folders: list[str]) -> None:
    """The library's error messages name its source files by their full paths, which show the user's folders."""
    with library.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
        for folder in map(os.fsencode, folders):
            at = 0
            while (at := content.find(folder, at)) >= 0:
                content[at : at + len(folder)] = b"/".ljust(len(folder), b"_")
                at += len(folder)


@contextlib.contextmanager
def _compiling_for(gpu: torch.device) -> Iterator[None]:
    from torch._inductor import cpu_vec_isa

    # Inductor would spend half a minute on test builds for the CPU's vector instructions, of no use to a GPU.
    with torch.cuda.device(gpu), mock.patch.object(cpu_vec_isa, "valid_vec_isa_list", list, create=True):
        yield


def _fuse(module: torch.fx.GraphModule) -> None:
    from hotlap.backends.pytorch.fusion import contest, lowerings, sites

    lowerings.register()
    if not sites.fuse(module, contest.Contest().winner):
        raise DeviceError("no layer has a fused kernel that is faster")


def load_package(path: Path, device: torch.device, for_graphs: bool) -> Function:
    """Through the loader itself: aoti_load_package imports Inductor, and parses the call's structure at each call."""
    index = -1 if device.index is None else device.index
    # Its thread synchronisation cannot be recorded into a graph. There, the graph's own lock stands in.
    loader = torch._C._aoti.AOTIModelPackageLoader(str(path), "model", for_graphs, 1, index)
    _unlink_unpacked_library(path)
    return lambda *tensors: loader.boxed_run([tensor.contiguous() for tensor in tensors])


def _unlink_unpacked_library(package: Path) -> None:
    """The loader unpacks the weights into a temporary folder, and a process that is killed would leave them there."""
    with contextlib.suppress(OSError), zipfile.ZipFile(package) as archive:
        endings = tuple("/" + name.partition("/")[2] for name in archive.namelist() if name.endswith(".so"))
        for mapping in Path("/proc/self/maps").read_text(errors="replace").splitlines():
            if mapping.endswith(endings):
                Path(mapping.split(maxsplit=5)[5]).unlink(missing_ok=True)
