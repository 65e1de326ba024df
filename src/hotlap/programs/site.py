"""A model inside a program, and the one method through which its calls are seen and answered."""

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import MethodType
from typing import TYPE_CHECKING, Any

from hotlap.backends.request import DeviceRequest
from hotlap.model.signature import Feed
from hotlap.plans.model import Model
from hotlap.plans.plan import Plan, read_plan

if TYPE_CHECKING:
    from hotlap.sources.request import Progress, Request
    from hotlap.sources.source import Source

log = logging.getLogger("hotlap")

_COPIERS = ("__getstate__", "_replicate_for_data_parallel")

Method = Callable[..., Any]
Answer = Callable[[tuple[Any, ...], dict[str, Any]], Any]
"""(args, kwargs) -> the result"""


class Untunable(Exception):
    """No tuned model can stand for this call. The message follows the part's name."""


class Site:
    """A subclass knows one kind of model. The object stays where it is, so every reference to it stays good."""

    kind: str
    method: str
    is_on_the_cpu = True
    may_train = False
    """It was seen to answer in training mode as it does in eval mode."""
    is_as_its_baseline = True
    """Otherwise even the baseline of its search may be faster than it is."""
    suffix = ".lap"
    tunes_itself = False
    """It has `recorder` and `tune` in place of `source` and the usual search."""

    def __init__(self, name: str, target: Any) -> None:
        self.name, self.target = name, target
        self._told: set[str] = set()

    @property
    def original(self) -> Method:
        """The method as the program had it."""
        current = getattr(self.target, self.method)
        return current.__wrapped__ if isinstance(current, Override) else current

    def digest(self) -> str | None:
        """Of the model, unless its plans can tell by themselves whether they were made for it."""
        return None

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Hashable, Feed]:
        """A call's kind, and its arrays, which may share its memory. Raises Untunable."""
        raise NotImplementedError

    def watch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[Any], None]:
        """Called before a call. What it returns is given the result, and raises Untunable if the call did more."""
        return lambda result: None

    def settle(self) -> None:
        """The program has run once, so its caches are filled."""

    def obstacle(self) -> str | None:
        """Why it cannot be tuned, whatever the call."""
        return None

    def check_call(self, kind: Hashable, feed: Feed) -> None:
        """Raise Untunable if what would be tuned does not answer as the program's own model does."""

    def constants(self, kind: Hashable) -> list[Any]:
        """Those of a kind of call, which may be the user's text."""
        return []

    def accepts(self, kind: Hashable, feed: Feed) -> bool:
        """Whether the model runs a call that the program never made."""
        raise NotImplementedError

    def source(self, kind: Hashable, feeds: list[Feed]) -> tuple["Source", list[Any]]:
        """With the feeds as its samples."""
        raise NotImplementedError

    def open(self, plan: Plan, request: DeviceRequest) -> Model:
        raise NotImplementedError

    def recorder(self) -> Answer | None:
        """What stands in for its method while the program is recorded."""
        return None

    def tune(self, request: "Request", progress: "Progress", deadline: float) -> Model:
        """From what the recorder saw. Raises Untunable."""
        raise NotImplementedError

    def following(self, model: Model, checks: bool) -> AbstractContextManager[None]:
        """Around a run that must go the way that the recorded one went. If it `checks`, it may raise Untunable."""
        return nullcontext()

    def forget(self) -> None:
        """Let go of what was recorded."""

    def is_lossy(self, model: Model) -> bool:
        return model._router.plan.routes[0].recipe.lossy

    def readers(self, model: Model) -> int:
        return model._router.plan.readers

    def save(self, model: Model, folder: Path) -> None:
        model._router.plan.copy_to(folder)

    def load(self, folder: Path, request: DeviceRequest) -> Model:
        return self.open(read_plan(folder), request)

    def answer_with(self, models: Sequence[Model]) -> Answer:
        """A call goes to the first model that covers it, or else to the original."""
        raise NotImplementedError

    def warn_once(self, reason: str, example: str = "") -> None:
        if reason not in self._told:
            self._told.add(reason)
            log.warning(
                "%s runs as it did before hotlap.accelerate where %s%s.", self.name, reason, example and f" ({example})"
            )


class Override:
    """An attribute of one object that hides its class's method."""

    def __init__(self, site: Site, answer: Answer | None = None) -> None:
        self.site, self.answer, self.__wrapped__ = site, answer, site.original
        self.hidden = vars(site.target).get(site.method)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        answer = self.answer
        return answer(args, kwargs) if answer else self.__wrapped__(*args, **kwargs)

    def put_in(self) -> None:
        target = self.site.target
        vars(target)[self.site.method] = self
        # A copy of the object must not share this, since it would answer for the original.
        methods = {name: getattr(type(target), name) for name in _COPIERS if hasattr(type(target), name)}
        vars(target).update({name: _Copier(MethodType(method, target)) for name, method in methods.items()})

    def take_out(self) -> None:
        """Where another library has wrapped it since, it stays, and only passes calls on."""
        self.answer = None
        remove_overrides(vars(self.site.target), self)

    def __getattr__(self, name: str) -> Any:
        """Libraries look at a method's name, code and owner."""
        if name not in ("__name__", "__qualname__", "__code__", "__func__", "__self__", "__annotations__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)


@dataclass
class _Copier:
    """One that is put back equals the one before, so the object does not seem to have changed."""

    _method: MethodType

    def __call__(self) -> Any:
        result = dict(result) if isinstance(result := self._method(), dict) else result
        remove_overrides(result if isinstance(result, dict) else getattr(result, "__dict__", {}))
        return result


def remove_overrides(attributes: dict[str, Any], only: Override | None = None) -> None:
    """From an object's attributes. It may have one for `forward` and one for `generate`."""
    for name, override in list(attributes.items()):
        if type(override) is Override and override is (only or override):
            del attributes[name]
            attributes |= {} if override.hidden is None else {name: override.hidden}
    if not any(type(each) is Override for each in attributes.values()):
        for name in [name for name in _COPIERS if type(attributes.get(name)) is _Copier]:
            del attributes[name]


def override_of(site: Site) -> Override | None:
    found = vars(site.target).get(site.method)
    return found if isinstance(found, Override) else None


@contextmanager
def overriding(answers: dict[Site, Answer]) -> Iterator[None]:
    overrides = [Override(site, answer) for site, answer in answers.items()]
    try:
        for override in overrides:
            override.put_in()
        yield
    finally:
        for override in overrides:
            override.take_out()


@contextmanager
def suspended(sites: Sequence[Site]) -> Iterator[None]:
    """Without the overrides that the sites have."""
    answers = {override: override.answer for override in filter(None, map(override_of, sites))}
    try:
        for override in answers:
            override.take_out()
        yield
    finally:
        for override, answer in answers.items():
            override.answer = answer
            override.put_in()
