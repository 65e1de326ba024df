"""An untuned ONNX file on the best device that works, checked once against the CPU."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from onnx import TensorProto

from hotlap.backends import onnxruntime
from hotlap.backends.interface import Runner, Target
from hotlap.backends.onnxruntime_session import plain_message
from hotlap.backends.providers import backend
from hotlap.backends.providers.compile_cache import setup_identity
from hotlap.backends.providers.configure import configure
from hotlap.backends.providers.selection import Pairing, first_working, log_once
from hotlap.backends.providers.table import CPU
from hotlap.backends.providers.verdicts import remembered
from hotlap.backends.recipe import Recipe
from hotlap.backends.request import DeviceRequest
from hotlap.errors import DeviceError, HotlapError, InputError
from hotlap.measure.error import OutputKind, measure_accuracy
from hotlap.model.dataflow import all_nodes
from hotlap.model.generate import generate_samples
from hotlap.model.samples import feed_digest, read_samples
from hotlap.model.signature import Feed
from hotlap.model.source import OnnxSource, read_graph

# These catch a device that is wrong. `tune` is the way to hold one to a tolerance.
ALLOWED_ERROR, ALLOWED_ERROR_IN_LOWER_PRECISION = 0.01, 0.05
# Behind a choice among near ties or a rounding to int8, a last-bit difference can grow without limit.
_TOUCHY = re.compile("ArgMax|ArgMin|TopK|NonMaxSuppression|NonZero|QuantizeLinear|QLinear|DynamicQuantize|NBits")
_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


def place(source: OnnxSource, samples: Any, request: DeviceRequest) -> tuple[Recipe, Runner]:
    """The recipe that describes where the model ended up, and the model there."""
    choice, target = request.choice, Target(source.path, source.signature, request=request)
    checker = _Checker(source, samples, target)

    def attempt(pairing: Pairing) -> tuple[Recipe, Runner]:
        if pairing.provider is CPU and not choice.options:
            notes = ["The CPU cannot enforce a memory limit, so none was set."] if choice.memory else []
            run = onnxruntime.build(target, onnxruntime.BASELINE).run
            return onnxruntime.BASELINE, Runner(run, {"device": "cpu", "provider": CPU.name, "device_notes": notes})
        try:
            runner = backend.open_on(pairing, target, choice, checker.probe)
        except DeviceError:
            checker.blame_the_model()
            raise
        if request.verify and pairing.provider is not CPU:
            runner = checker.checked(runner, pairing)
        return backend.recipe_for(pairing, choice), runner

    (recipe, runner), fallbacks = first_working(choice, attempt)
    for note in runner.details["device_notes"]:
        log_once(note)
    return recipe, replace(runner, details={**runner.details, "fallbacks": [vars(entry) for entry in fallbacks]})


class _NoReference(Exception):
    """The CPU cannot give an answer to compare with."""


@dataclass
class _Checker:
    source: OnnxSource
    samples: Any
    target: Target

    @cached_property
    def probe(self) -> Feed | None:
        signature = self.source.signature
        if self.samples is not None:
            return read_samples(self.samples, signature).feeds[0]
        try:
            return generate_samples(signature, self.source.facts.table_sizes, count=1).feeds[0]
        except HotlapError:
            return None

    def blame_the_model(self) -> None:
        """A file too new for the runtime fails everywhere, and that is no fault of the device's."""
        try:
            self._on_cpu()
        except InputError as error:
            if "Upgrade onnxruntime" in str(error):
                raise

    def checked(self, runner: Runner, pairing: Pairing) -> Runner:
        choice, details = self.target.request.choice, runner.details
        lower = details["lower_precision"]
        allowed = ALLOWED_ERROR_IN_LOWER_PRECISION if lower else ALLOWED_ERROR
        inputs = "generated inputs" if self.samples is None else "the first sample"

        def identity() -> Any:
            setup = setup_identity(pairing.provider, configure(pairing, choice))
            return ["answer", self.source.digest, setup, feed_digest(self.probe or {})]

        def compare() -> dict[str, Any]:
            error, fault = self._compare(runner)
            # Where rounding may explain a difference, and the user chose that rounding, it is only a warning.
            if fault or (error > allowed and not (self._is_touchy or (lower and not choice.is_auto))):
                raise DeviceError(f"on {inputs}, {fault or f'it differs from the CPU by {error:.2g}'}")
            return {"error": error}

        try:
            error = remembered(lambda: [identity(), choice.is_auto], choice, compare)["error"]
        except _NoReference as cause:
            error, notes = None, [f"The answers on {pairing} were not checked: {cause}"]
        else:
            warning = (
                f"On {inputs}, {pairing} differs from the CPU by {error:.2g}. Check it with: hotlap tune --samples"
            )
            notes = [warning] if error > allowed else []
        return replace(runner, details={**details, "error": error, "device_notes": details["device_notes"] + notes})

    def _compare(self, runner: Runner) -> tuple[float, str | None]:
        names, facts = self.source.signature.output_names, self.source.facts
        if self.probe is None:
            raise _NoReference("no inputs could be generated. Pass samples.")
        try:
            expected = self._on_cpu()(names, self.probe, None)
        except Exception as error:
            raise _NoReference(f"the CPU cannot run the model to compare with ({plain_message(error)}).") from error
        try:
            actual = runner.run(names, self.probe, None)
        except Exception as error:
            raise DeviceError(f"it fails on an input that the CPU takes: {plain_message(error)}") from error
        kinds: dict[str, OutputKind] = dict.fromkeys(facts.from_floats, "derived")
        kinds.update(dict.fromkeys(facts.random, "unverifiable"))
        accuracy = measure_accuracy(names, [expected], [actual], kinds)
        if not accuracy.outputs:
            raise _NoReference("every output is random or empty.")
        faults = [output.explain(0) for output in accuracy.outputs if output.fault]
        if faults and self._is_touchy and not any("NaN" in fault for fault in faults):
            return 1.0, None
        return accuracy.error, faults[0] if faults else None

    def _on_cpu(self) -> Callable[..., list[Any]]:
        return onnxruntime.build(self.target, onnxruntime.UNOPTIMIZED).run

    @cached_property
    def _is_touchy(self) -> bool:
        """Whether two right runtimes can disagree on this model. The CPU computes a float16 model in float32."""
        graph = read_graph(self.source.path).graph
        if any(tensor.data_type in _HALVES for tensor in graph.initializer):
            return True
        return any(_TOUCHY.search(node.op_type) for node in all_nodes(graph.node))
