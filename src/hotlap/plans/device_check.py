"""Whether a device gives the CPU's answers for an untuned model. `tune` is the way to hold one to a tolerance."""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from hotlap.backends import onnxruntime
from hotlap.backends.interface import Run, Runner, Target
from hotlap.backends.onnxruntime_session import plain_message
from hotlap.backends.providers import backend
from hotlap.backends.providers.compile_cache import setup_identity
from hotlap.backends.providers.configure import configure
from hotlap.backends.providers.selection import ProviderDevice, first_working, log_once
from hotlap.backends.providers.table import CPU
from hotlap.backends.providers.verdicts import remembered
from hotlap.backends.recipe import Recipe
from hotlap.backends.request import DeviceRequest
from hotlap.errors import DeviceError, HotlapError, InputError
from hotlap.measure.difference import GUARD, OutputError, compare_output
from hotlap.model.generate import generate_samples
from hotlap.model.onnx_file import OnnxFile
from hotlap.model.samples import feed_digest, read_samples
from hotlap.model.signature import Feed, quoted

if TYPE_CHECKING:
    from hotlap.plans.rounding import Rounding

ALLOWED_ERROR, ALLOWED_ERROR_IN_LOWER_PRECISION = 0.01, 0.05
# How near two numbers must be for a device to choose the other.
_NEAR_TIE = {ALLOWED_ERROR: 0.001, ALLOWED_ERROR_IN_LOWER_PRECISION: 0.02}
MOST_SAMPLES, GENERATED_INPUTS = 16, 4
_RULES = 2  # verdicts that were reached under others are not reused


class _NoReference(Exception):
    """The CPU has no answer to compare with for these inputs."""


class _NeverAReference(_NoReference):
    """Nor for any others."""


@dataclass
class DeviceCheck:
    source: OnnxFile
    samples: Any
    target: Target

    @cached_property
    def feeds(self) -> list[Feed]:
        signature = self.source.signature
        if self.samples is not None:
            feeds = read_samples(self.samples, signature).feeds
            return [feeds[at] for at in np.linspace(0, len(feeds) - 1, min(len(feeds), MOST_SAMPLES), dtype=int)]
        try:
            return generate_samples(signature, self.source.facts.table_sizes, count=GENERATED_INPUTS).feeds
        except HotlapError:
            return []

    def blame_the_model(self) -> None:
        """A file too new for the runtime fails everywhere, and that is no fault of the device's."""
        if isinstance(self._on_cpu, InputError) and "Upgrade onnxruntime" in str(self._on_cpu):
            raise self._on_cpu

    def checked(self, runner: Runner, pairing: ProviderDevice) -> Runner:
        """The runner, with its error in its details, or DeviceError."""
        choice, details, run = self.target.request.choice, runner.details, runner.run
        chose_rounding = details["lower_precision"] and not choice.is_auto
        allowed = ALLOWED_ERROR_IN_LOWER_PRECISION if chose_rounding else ALLOWED_ERROR
        inputs = "generated inputs" if self.samples is None else "the samples"

        def identity() -> Any:
            setup = setup_identity(pairing.provider, configure(pairing, choice, self.source.path))
            return ["answer", _RULES, allowed, self.source.digest, setup, [feed_digest(feed) for feed in self.feeds]]

        try:
            error = remembered(identity, choice, lambda: self._error(runner.run, self.feeds, allowed, inputs))
        except _NoReference as cause:
            if choice.is_auto:
                raise self._not_shown(pairing, cause) from cause
            error, notes = None, [f"The answers on {pairing} were not checked: {cause}."]
            if not isinstance(cause, _NeverAReference):
                run = _checking_first(run, lambda feed: self._error(runner.run, [feed], allowed, "this call"), pairing)
                notes = [f"{notes[0]} Calls are compared with the CPU's until one shows that they are right."]
        else:
            rounded = f"On {inputs}, {pairing} differs from the CPU by {error:.2g}, as its lower precision can."
            notes = [rounded] if error > ALLOWED_ERROR else []
            notes += [f"'{name}' is random, so it was not checked." for name in sorted(self.source.facts.random)]
        details = {**details, "error": error, "device_notes": details["device_notes"] + notes}
        return replace(runner, run=run, details=details)

    def _not_shown(self, pairing: ProviderDevice, cause: _NoReference) -> HotlapError:
        name_it = f"name it with --provider {pairing.provider.name}"
        if isinstance(self._on_cpu, InputError):  # there is nothing to pass on to
            return InputError(f"{self._on_cpu} So nothing can check {pairing}, which loads it. To use that, {name_it}.")
        advice = name_it if isinstance(cause, _NeverAReference) else f"pass samples, or {name_it}"
        return DeviceError(f"its answers could not be checked: {cause}. To use it, {advice}")

    def _error(self, run: Run, feeds: list[Feed], allowed: float, inputs: str) -> float:
        """The worst output's error. Raises DeviceError if rounding cannot explain it."""
        from hotlap.plans.rounding import Fed, nearest

        names, facts, (feeds, expected) = self.source.signature.output_names, self.source.facts, self._reference(feeds)
        try:
            actual = [run(names, feed, None) for feed in feeds]
        except Exception as error:
            raise DeviceError(f"it fails on an input that the CPU takes: {plain_message(error)}") from error
        turned = cache(lambda bound: self._with_ties_turned(feeds, _NEAR_TIE[bound]))

        def judged(at: int, name: str) -> OutputError | None:
            pairs = [(want[at], got[at]) for want, got in zip(expected, actual, strict=True)]
            found = compare_output(name, pairs, name in facts.from_floats)
            if _passes(found, allowed, len(feeds)):
                return found  # as most do, before the graph is read
            fed = self._rounding.fed[name]
            bound = ALLOWED_ERROR_IN_LOWER_PRECISION if Fed.COARSE in fed else allowed
            if Fed.CHOICE in fed:
                runs = zip(pairs, turned(bound), strict=True)
                pairs = [(nearest(got, [want, *(each[at] for each in more)]), got) for (want, got), more in runs]
            elif name in facts.from_floats:
                pairs = [(_as_quantity(want), _as_quantity(got)) for want, got in pairs]
            found = compare_output(name, pairs, name in facts.from_floats)
            if found is None or _passes(found, bound, len(feeds)):
                return found
            over = f"'{name}' differs from the CPU by {found.error:.2g}, and {bound:g} is allowed"
            raise DeviceError(f"on {inputs}, {found.explain(bound) if found.fault or found.error <= bound else over}")

        outputs = {name: judged(at, name) for at, name in enumerate(names) if name not in facts.random}
        empty = [name for name, output in outputs.items() if output is None]
        # An output that values decide to leave empty, as a detector's is on noise, may be wrong whenever it is not.
        if len(empty) == len(outputs) or any(Fed.CHOICE in self._rounding.fed[name] for name in empty):
            raise _NoReference(f"{quoted(empty)} is empty or not finite on {inputs}")
        return max(output.error for output in outputs.values() if output)

    def _reference(self, feeds: list[Feed]) -> tuple[list[Feed], list[list[Any]]]:
        """The feeds that the CPU takes, and its outputs for them."""
        names = self.source.signature.output_names
        if self.source.facts.random >= set(names):
            raise _NeverAReference("every output is random")
        if isinstance(self._on_cpu, InputError):
            raise _NeverAReference(f"the CPU cannot load the model ({str(self._on_cpu).rstrip('.')})")
        taken, outputs, refusal = [], [], None
        for feed in feeds:
            try:
                outputs.append(self._on_cpu(names, feed, None))
                taken.append(feed)
            except Exception as error:
                refusal = error
        if refusal and not taken:
            raise _NoReference(f"the CPU refuses the inputs ({plain_message(refusal)})") from refusal
        if not taken:
            raise _NoReference("no inputs could be generated")
        return taken, outputs

    def _with_ties_turned(self, feeds: list[Feed], nudge: float) -> list[list[list[Any]]]:
        with contextlib.suppress(Exception):  # without them, the device must make the CPU's own choices
            return self._rounding.with_ties_turned(feeds, nudge)
        return [[] for _ in feeds]

    @cached_property
    def _on_cpu(self) -> Run | InputError:
        try:
            return onnxruntime.build(self.target, onnxruntime.UNOPTIMIZED).run
        except InputError as error:
            return error

    @cached_property
    def _rounding(self) -> "Rounding":
        from hotlap.plans.rounding import Rounding

        return Rounding(self.source)


def _passes(found: OutputError | None, bound: float, calls: int) -> bool:
    if found is None:
        return True
    if found.fault or (bound == ALLOWED_ERROR and calls >= GENERATED_INPUTS):
        return found.least_tolerance <= bound
    # A small channel can be far off by chance in a few calls, and by rounding in lower precision.
    return max(found.error, found.worst_sample / GUARD) <= bound


def _as_quantity(output: Any) -> Any:
    """Pixels and quantised numbers, of which many are one step off on a right device."""
    return output.astype(np.float32) if getattr(output, "dtype", None) in (np.int8, np.uint8) else output


def _checking_first(run: Run, compare: Callable[[Feed], float], pairing: ProviderDevice) -> Run:
    """For a device that was asked for, when only the caller's own inputs can show whether it is right."""
    lock, pending, faults = threading.Lock(), [compare], list[DeviceError]()

    def checked(names: list[str], feed: Feed, options: Any) -> list[Any]:
        if pending:
            with lock:
                try:
                    if pending and not faults:
                        pending[0](feed)
                        pending.clear()  # with it goes the CPU's session
                except DeviceError as fault:
                    faults.append(fault)
                except _NoReference as cause:
                    if cause.__cause__:
                        raise cause.__cause__ from None
            if faults:
                raise DeviceError(f"Cannot use {pairing}: {faults[0]}")
        return run(names, feed, options)

    return checked


def place(source: OnnxFile, samples: Any, request: DeviceRequest) -> tuple[Recipe, Runner]:
    """The recipe that describes where the model ended up, and the model there."""
    choice, target = request.choice, Target(source.path, source.signature, request=request)
    check = DeviceCheck(source, samples, target)

    def attempt(pairing: ProviderDevice) -> tuple[Recipe, Runner]:
        if pairing.provider is CPU and not choice.options:
            notes = ["The CPU cannot enforce a memory limit, so none was set."] if choice.memory else []
            details = {"device": "cpu", "provider": CPU.name, "device_notes": notes}
            return onnxruntime.BASELINE, replace(onnxruntime.build(target, onnxruntime.BASELINE), details=details)
        from hotlap.plans.precheck import built_with_checks

        build = partial(backend.open_on, pairing, choice=choice, probe=next(iter(check.feeds), None))
        try:
            runner = (
                build(target) if pairing.provider is CPU else built_with_checks(target, pairing.provider.name, build)
            )
        except DeviceError:
            check.blame_the_model()
            raise
        if request.verify and pairing.provider is not CPU:
            runner = check.checked(runner, pairing)
        return backend.recipe_for(pairing, choice), runner

    (recipe, runner), fallbacks = first_working(choice, attempt)
    for note in runner.details["device_notes"]:
        log_once(note)
    return recipe, replace(runner, details={**runner.details, "fallbacks": [vars(entry) for entry in fallbacks]})
