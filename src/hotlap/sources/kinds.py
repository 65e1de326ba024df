"""Telling what kind of model the user named, which happens here alone."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hotlap.errors import InputError, import_extra
from hotlap.model.executorch import is_program_in_memory
from hotlap.model.hub import is_repository
from hotlap.model.pytorch import is_module
from hotlap.model.stored import is_in_memory
from hotlap.plans.model import Model
from hotlap.plans.plan import is_plan
from hotlap.sources.source import Source
from hotlap.sources.stored import LoadedSource, PlanSource, ProgramSource
from hotlap.system.settings import StrPath

if TYPE_CHECKING:
    from hotlap.model.pytorch.loading import IfRandom


def open_source(
    model: Any, weights: StrPath | None = None, allow_pickle: bool = False, if_random: "IfRandom" = "notice"
) -> Source:
    return open_sources([model], weights, allow_pickle, if_random)[0]


def open_sources(
    models: list[Any], weights: StrPath | None = None, allow_pickle: bool = False, if_random: "IfRandom" = "notice"
) -> list[Source]:
    """`weights` are for the modules among them. `if_random` is what to do about one that is left without any."""
    sources = [_open(model, weights, allow_pickle, if_random) for model in models]
    if weights is not None and all(source.kind != "module" for source in sources):
        raise InputError(f"A weights file is for a PyTorch module, and {sources[0].name} has its own.")
    return sources


def _open(model: Any, weights: StrPath | None, allow_pickle: bool, if_random: "IfRandom") -> Source:
    is_path = isinstance(model, str | os.PathLike)
    if isinstance(model, Model):
        return LoadedSource(model)
    if is_path and is_plan(Path(model).expanduser()):
        return PlanSource(model)
    if is_repository(model):
        from hotlap.sources.hub.source import RepositorySource

        return RepositorySource(model, allow_pickle)
    if is_path and Path(model).suffix.lower() == ".pte":
        return ProgramSource(model)
    if is_module(model):
        import_extra("torch", "torch")
        from hotlap.sources.module.source import ModuleSource

        return ModuleSource(model, weights, allow_pickle, if_random)
    if is_program_in_memory(model):
        from hotlap.sources.in_memory import MemoryProgram

        return MemoryProgram(model)
    if is_in_memory(model):
        from hotlap.sources.in_memory import MemorySource

        return MemorySource(model)
    if not is_path:
        kind = type(model).__name__
        raise InputError(
            "A model is a plan, a torch.nn.Module, an hf:// address, or an ONNX path, bytes or ModelProto, "
            f"not a {kind}."
        )
    from hotlap.sources.onnx import OnnxSource

    return OnnxSource(model)
