"""Finding the fewest bytes for a step to read that keep the tolerance. A step waits on memory, so those are fastest."""

import json
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hotlap.errors import HotlapError
from hotlap.generation.capture import capture
from hotlap.generation.quality import Quality, Sample, kl_limit
from hotlap.generation.sensitivity import divergences
from hotlap.generation.stored import Generator, machine, open_decoder, read_stages
from hotlap.generation.weights import ModuleWeights
from hotlap.measure.error import GUARD
from hotlap.model.pytorch.digest import module_digest
from hotlap.model.pytorch.exporters import explain, raise_if_repairable
from hotlap.model.pytorch.isolation import private_copy
from hotlap.native.decoder import DECODER, SOURCE, Decoder
from hotlap.native.frontend.decoders import write_stages
from hotlap.native.program import FILE
from hotlap.native.views import Unsupported
from hotlap.search.allocation import ladder
from hotlap.sources.request import Progress, Request
from hotlap.system.cache import filled_entry
from hotlap.system.files import json_digest
from hotlap.system.runtimes import installed_version
from hotlap.system.settings import cache_root
from hotlap.version import __version__

_BYTES = {"4-bit": 4.5 / 8, "8-bit": 8.25 / 8, "int16": 2.0}
"""Of a weight, with its share of its group's multiplier."""
_MOST_SAMPLES, _MOST_TRIALS, _LEAST_FOR_4_BITS = 12, 6, 128
_AIM, _RETREAT = 0.85, 0.6
_OUT_OF_TIME = "the budget ran out. Accelerate it again to resume, or give a larger budget"


class _Layer(NamedTuple):
    name: str
    is_transposed: bool
    work: float
    """Its bytes in int16."""


def tune(model: Any, samples: Sequence[Sample], request: Request, progress: Progress, deadline: float) -> Generator:
    """Raises Unsupported, with the reason."""
    try:
        return _tuned(model, samples, request, progress, deadline)
    except (Unsupported, HotlapError):
        raise
    except Exception as error:  # torch's exporters, the model's code and ONNX Runtime raise every kind
        raise_if_repairable(error)
        raise Unsupported(f"its steps cannot be exported: {explain(error)}") from error


def _tuned(model: Any, samples: Sequence[Sample], request: Request, progress: Progress, deadline: float) -> Generator:
    assert request.tolerance is not None
    exact, samples = private_copy(model).float(), samples[:: -(-len(samples) // _MOST_SAMPLES)]
    stages = _stages(exact, samples[0], request, progress)
    progress.stage("Choosing each layer's precision")
    search = _Search(model, exact, stages, samples, request, deadline)
    precisions, decoder, quality = search.run()
    counts = Counter[str]()
    for layer in search.layers:
        counts[precisions.get(layer.name, "int16")] += int(layer.work)
    report = {
        "model": type(model).__name__,
        "winner": {"recipe": "native " + " and ".join(name for name, _ in counts.most_common())},
        "weights": {name: share / counts.total() for name, share in counts.items()},
        **{"speedup": None, "error": quality.error, "tolerance": request.tolerance, "kl": quality.kl},
        **{"kl_limit": search.limit, "source_kl": search.source_kl, "predictions": quality.predictions},
        **{"same_top_token": quality.same_top / quality.predictions, "step_bytes": decoder.step_bytes},
        **{"trials": search.trials, "machine": machine(), "notes": []},
    }
    return Generator.of(model, stages, precisions, decoder, samples[0].source, report)


def _stages(exact: Any, sample: Sample, request: Request, progress: Progress) -> dict[str, bytes]:
    """They take longest, and hold nothing of the samples, so they are cached."""
    source = torch.from_numpy(sample.source[SOURCE]) if sample.source else None
    versions = [__version__, *map(installed_version, ("transformers", "torch", "onnxscript"))]
    shape = source.shape[1:] if source is not None and source.is_floating_point() else None
    key = json_digest(["generation", versions, module_digest(exact, []), shape])

    def write(folder: Path) -> dict[str, Any]:
        progress.stage("Capturing the model's steps")
        for name, graph in capture(exact, source).items():
            write_stages(graph, ModuleWeights(exact).tensors, folder / name)
        return {"model": type(exact).__name__}

    folder = cache_root(request.device.cache_dir) / "exports" / key[:24]
    return read_stages(folder, filled_entry(folder, write)["files"])


class _Search:
    def __init__(
        self,
        model: Any,
        exact: Any,
        stages: dict[str, bytes],
        samples: Sequence[Sample],
        request: Request,
        deadline: float,
    ) -> None:
        assert request.tolerance is not None
        self._model, self._exact, self._stages, self._request, self._deadline = model, exact, stages, request, deadline
        self.limit, self.trials = kl_limit(request.tolerance), list[dict[str, Any]]()
        self._is_strict, weights = request.is_strict(request.tolerance), ModuleWeights(model).tensors
        nodes = json.loads(stages[f"{DECODER}/{FILE}"])["segments"][-1]["nodes"]
        found = [
            each["settings"] for each in nodes if each["op"] == "Linear" and each["settings"]["precision"] != "fp32"
        ]
        turned = {each["weights"]: each["transposed"] for each in found if each["weights"] in weights}
        self.layers = [_Layer(name, way, 2.0 * weights[name].numel()) for name, way in turned.items()]
        if not self.layers:
            raise Unsupported("its layers are too small to gain")
        self._fitting, self._held_out = samples[1::2], samples[::2]
        self._padded, self._unlike = samples[0].in_a_padded_batch(), [each.shuffled() for each in samples[:2]]
        with torch.no_grad():
            self._wanted = {id(x): x.logits_of(exact) for x in (*samples, self._padded, *self._unlike)}
            own = samples[0].logits_of(model) if model.dtype != torch.float32 else self._wanted[id(samples[0])]
        self.source_kl = Quality.of(self._wanted[id(samples[0])], own).kl

    def _measure(self, decoder: Decoder, samples: Sequence[Sample]) -> Quality:
        found = [each.decoded_by(decoder) for each in samples]
        return Quality.total(map(Quality.of, [self._wanted[id(each)] for each in samples], found))

    def run(self) -> tuple[dict[str, str], Decoder, Quality]:
        """4 bits are never a default: a few prompts say too little of what they lose on others."""
        is_coarse = sum(len(self._wanted[id(each)][0]) for each in self._held_out) >= _LEAST_FOR_4_BITS
        allowed = ["4-bit"] * (is_coarse and not self._is_strict) + ["8-bit"]
        precisions, predicted = {each.name: allowed[0] for each in self.layers}, 0.0
        mixes: list[tuple[dict[str, str], float]] = []
        while True:
            if time.monotonic() > self._deadline:
                raise Unsupported(_OUT_OF_TIME)
            decoder = open_decoder(self._model, self._stages, precisions, self._request.device)
            fitted = self._measure(decoder, self._fitting).kl
            quality, fault = self._judge(decoder) if fitted <= self.limit else (Quality(), f"is off by {fitted:.2g}")
            kl = quality.kl if quality.predictions else fitted
            self.trials.append({"step_bytes": decoder.step_bytes, "kl": kl, "passed": not fault})
            if not fault:
                return precisions, decoder, quality
            if not precisions:
                raise Unsupported(
                    f"even in int16 its prediction {fault} nats, where the tolerance allows {self.limit:.2g}"
                )
            mixes = mixes or self._mixes(allowed)
            predicted = (predicted or mixes[0][1]) * (_AIM * self.limit / fitted if fitted > self.limit else _RETREAT)
            is_last = len(self.trials) + 1 == _MOST_TRIALS
            precisions, predicted = mixes[-1] if is_last else next(mix for mix in mixes if mix[1] <= predicted)

    def _judge(self, decoder: Decoder) -> tuple[Quality, str | None]:
        quality = self._measure(decoder, self._held_out)
        if quality.kl > self.limit:
            return quality, f"is off by {quality.kl:.2g}"
        if (found := self._measure(decoder, [self._padded]).kl) > GUARD * self.limit:
            return quality, f"for a padded batch is off by {found:.2g}"
        if self._is_strict and (found := self._measure(decoder, self._unlike).kl) > self.limit:
            return quality, f"for shuffled tokens is off by {found:.2g}"
        return quality, None

    def _mixes(self, allowed: list[str]) -> list[tuple[dict[str, str], float]]:
        """From the coarsest to all in int16, each with its predicted divergence."""
        if not self._fitting:  # the only sample is held out
            return [({x.name: each for x in self.layers}, 1e-3**at) for at, each in enumerate(allowed)] + [({}, 0.0)]
        found = divergences(self._exact, {each.name: each.is_transposed for each in self.layers}, self._fitting[:4])

        def costs(layer: _Layer) -> dict[str, tuple[float, float]]:
            return {each: (layer.work * _BYTES[each] / _BYTES["int16"], found[layer.name][each]) for each in allowed}

        coarsest = {each.name: allowed[0] for each in self.layers}
        # The ladder's finest mode, which it calls fp32, is int16 here.
        mixes = ladder(self.layers, coarsest, costs)
        finer = [
            ({name: mode for name, mode in mix.modes.items() if mode in allowed}, mix.squared_error) for mix in mixes
        ]
        return [*finer, ({}, 0.0)]
