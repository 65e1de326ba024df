"""A transformers model inside a program, as its `generate` is called."""

import inspect
import sys
import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from hotlap.backends.request import DeviceRequest
from hotlap.measure.error import GUARD
from hotlap.model.pytorch.digest import weights_digest
from hotlap.model.pytorch.isolation import in_training_mode
from hotlap.model.signature import Feed
from hotlap.programs.modules import ModuleSite, special_mode
from hotlap.programs.parts import GENERATOR_SUFFIX
from hotlap.programs.site import Answer, Site, Untunable
from hotlap.programs.snapshot import Snapshot
from hotlap.sources.request import Progress, Request
from hotlap.system.permissions import ANYONE

if TYPE_CHECKING:
    from hotlap.generation.recording import Recorded

_NO_MATTER = frozenset({"generation_config", "_previous_max_cache_length", "_attn_implementation_internal"})
"""Attributes that change as transformers generates, and that no served step reads."""
_OLDEST_TRANSFORMERS = (5, 4)  # the hub extra's, though a program may bring its own
_USUAL_ATTENTION = ("eager", "sdpa")
_starting = threading.Lock()
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class GeneratorSite(Site):
    """Only `generate` is replaced. What it calls is imported once a program calls it, since that takes seconds."""

    kind, method, suffix, tunes_itself = "generator", "generate", GENERATOR_SUFFIX, True

    def __init__(self, name: str, target: Any) -> None:
        super().__init__(name, target)
        self._module = ModuleSite(name, target)
        self._recorded: Recorded | None = None
        self._is_following = False
        self._found: list[Any] | None = None

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Hashable, Feed]:
        if mode := special_mode():
            raise Untunable(f"is called {mode}")
        return None, {}

    def digest(self) -> str:
        return weights_digest(self.target)

    def settle(self) -> None:
        self._module.settle()

    def obstacle(self) -> str | None:
        model, version = self.target, sys.modules["transformers"].__version__
        if tuple(map(int, version.split(".")[:2])) < _OLDEST_TRANSFORMERS:
            oldest = ".".join(map(str, _OLDEST_TRANSFORMERS))
            return f"generates with transformers {version}. Upgrade it to {oldest} or later to speed up generate"
        if not (inspect.ismethod(self.original) and self.original.__func__ is type(model).generate):
            return "has a generate of its own, which a tuned model would skip"
        if "forward" in vars(self._module.bare()):
            return "has a forward of its own, which a tuned model would skip"
        if model.config._attn_implementation not in _USUAL_ATTENTION:
            return "has another attention than eager and sdpa, which a tuned model would skip"
        if in_training_mode(model):
            return "is in training mode. Call eval() on it"
        if not all(type(x) is torch.nn.Parameter and x.is_cpu and x.dtype in _FLOATS for x in model.parameters()):
            return "has quantised weights, or is not on the CPU, where alone generation is tuned"
        return self._module.obstacle()

    def recorder(self) -> Answer | None:
        def record(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            from hotlap.generation.recording import Recorded, Recorder

            with _starting:
                self._recorded = self._recorded or Recorded()
            return Recorder(self.target, self._recorded).generate(args, kwargs)

        return None if self.obstacle() else record

    def tune(self, request: Request, progress: Progress, deadline: float) -> Any:
        from hotlap.generation.search import tune
        from hotlap.native.views import Unsupported

        if "native" in request.without or not request.device.allows_cpu:
            raise Untunable("generates, which only native speeds up, on the CPU")
        if not (self._recorded and self._recorded.samples):
            raise Untunable("generates only in ways that are not tuned, such as from embeddings or with pictures")
        try:
            return tune(self._module.bare(), list(self._recorded.samples.values()), request, progress, deadline)
        except Unsupported as reason:
            raise Untunable(f"generates as before, because {reason}") from None

    def save(self, model: Any, folder: Path) -> None:
        model.save(folder)

    def readers(self, model: Any) -> int:
        return ANYONE

    def load(self, folder: Path, request: DeviceRequest) -> Any:
        from hotlap.generation.stored import Generator

        return Generator.load(self._module.bare(), folder, request)

    def is_lossy(self, model: Any) -> bool:
        return False  # not in a way that a followed run would show

    def answer_with(self, models: Sequence[Any]) -> Answer:
        from hotlap.generation.recording import Follower
        from hotlap.generation.serving import FastGeneration

        (tuned,), original, snapshot = models, self.original, Snapshot(self.target, False, _NO_MATTER)

        def count(reason: str | None) -> None:
            tuned.count(reason)
            if reason:
                self.warn_once("some steps are unlike those that were tuned", reason)

        def answer(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if mode := special_mode():
                tuned.count(f"a call {mode}")
                return original(*args, **kwargs)
            if not (snapshot.holds() and self.target.config._attn_implementation in _USUAL_ATTENTION):
                tuned.count("a changed model")
                self.warn_once("its weights, layers, hooks, attributes or training mode are not as they were tuned")
                return original(*args, **kwargs)
            if self._is_following and self._recorded:
                follower = Follower(self.target, tuned, self._recorded, self._found)
                return follower.generate(args, kwargs)
            return FastGeneration(self.target, tuned, count).generate(args, kwargs)

        return answer

    @contextmanager
    def following(self, model: Any, checks: bool) -> Iterator[None]:
        from hotlap.generation.quality import Quality

        self._is_following, self._found = True, (found := list[Quality]() if checks else None)
        try:
            yield
        finally:
            self._is_following, self._found = False, None
        if found == []:
            raise Untunable("has no step of generation that could be compared with the source's")
        if found and (kl := Quality.total(found).kl) > GUARD * (model.report["kl_limit"] + model.report["source_kl"]):
            raise Untunable(f"has tokens whose predictions are off by {kl:.2g} nats")

    def forget(self) -> None:
        self._recorded = None
