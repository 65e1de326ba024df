"""The source's own generations: samples for the search, and logits that lead a later run along the same tokens.

Two right models part ways at the first near tie, and then differ in every token and in length. So a program is checked
and timed with each step computed by native, compared with the source's, and then replaced by that.
"""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from hotlap.generation.calls import read_source, read_step
from hotlap.generation.quality import Quality, Sample
from hotlap.generation.serving import NEXT, FastGeneration, Generation
from hotlap.generation.stored import Generator
from hotlap.native.decoder import MASK, SOURCE, SOURCE_MASK, TOKENS, Feed
from hotlap.native.views import Unsupported

_MOST_BYTES, _MOST_SAMPLES = 2 << 30, 256
_DATA = ("input_ids", "decoder_input_ids")


@dataclass
class Recorded:
    samples: dict[bytes, Sample] = field(default_factory=dict)
    logits: dict[bytes, torch.Tensor] = field(default_factory=dict)
    """By all that a generation was given until then."""
    bytes: int = 0


class _Keyed(Generation):
    """It knows each step by the tensors that led to it."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._hash, self._is_first = hashlib.sha1(usedforsecurity=False), True

    def key(self, kwargs: dict[str, Any]) -> bytes:
        """Masks and positions count only at first, since later ones follow from those."""
        tokens = [kwargs[NEXT][0][:, -1:]] if NEXT in kwargs else [kwargs.get(name) for name in _DATA]
        for value in kwargs.values() if self._is_first else tokens:
            if value is not None and type(value) is torch.Tensor:
                self._hash.update(value.detach().cpu().double().numpy().tobytes())
        self._is_first = False
        return self._hash.digest()

    def encode(self, *args: Any, **kwargs: Any) -> Any:
        self._is_first = True
        self.key(kwargs)
        return super().encode(*args, **kwargs)


class Recorder(_Keyed):
    def __init__(self, model: Any, recorded: Recorded) -> None:
        super().__init__(model)
        self._recorded, self._prompt = recorded, 0
        self._source: Feed = {}
        self._tokens = self._mask = np.empty((0, 0), np.int64)

    def generate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = super().generate(args, kwargs)
        self._keep()
        return result

    def encode(self, *args: Any, **kwargs: Any) -> Any:
        self._keep()
        self._source = {}
        with suppress(Unsupported):
            self._source = {name: each.copy() for name, each in read_source(self.model, args, kwargs).items()}
            sizes = self._source[SOURCE].shape
            self._source.setdefault(SOURCE_MASK, np.ones((sizes[0], sizes[-1]), np.int64))
        return super().encode(*args, **kwargs)

    def prepare(self, input_ids: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        self._tokens = input_ids.cpu().numpy().copy()
        return super().prepare(input_ids, *args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with suppress(Unsupported):
            self._mask = read_step(self.model, args, kwargs).given[MASK]
            self._prompt = self._prompt or self._tokens.shape[1]
        key, outputs, recorded = self.key(kwargs), super().forward(*args, **kwargs), self._recorded
        if recorded.bytes < _MOST_BYTES and (logits := getattr(outputs, "logits", None)) is not None:
            recorded.logits[key], recorded.bytes = logits.clone(), recorded.bytes + logits.nbytes
        return outputs

    def _keep(self) -> None:
        samples = self._recorded.samples
        if self._tokens.shape == self._mask.shape and bool(self._source) == self.model.config.is_encoder_decoder:
            for sample in self._rows() if self._prompt and len(samples) < _MOST_SAMPLES else ():
                start = sample.given[TOKENS][:, : sample.prompt], *sample.source.values()
                samples.setdefault(hashlib.sha256(b"".join(each.tobytes() for each in start)).digest(), sample)
        self._prompt, self._tokens = 0, np.empty((0, 0), np.int64)

    def _rows(self) -> Iterator[Sample]:
        """Each without its padding, and without what follows its end."""
        ends: Any = [] if (given := self.model.generation_config.eos_token_id) is None else np.ravel(given)
        for row, (tokens, mask) in enumerate(zip(self._tokens, self._mask, strict=True)):
            source = {name: each[row * len(each) // len(self._tokens)][None] for name, each in self._source.items()}
            if source and source[SOURCE].dtype == np.int64:
                source = {name: each[:, source[SOURCE_MASK][0] > 0].copy() for name, each in source.items()}
            stop = self._prompt + np.append(np.isin(tokens[self._prompt :], ends), True).argmax()
            if prompt := int(mask[: self._prompt].sum()):
                yield Sample.of(tokens[:stop][mask[:stop] > 0][None], prompt, source)


class Follower(_Keyed, FastGeneration):
    def __init__(self, model: Any, tuned: Generator, recorded: Recorded, found: list[Quality] | None) -> None:
        """Each fast step's quality is added to `found`, unless the run is being timed."""
        left = self._left = list[str | None]()
        super().__init__(model, tuned, left.append)
        self._recorded, self._found = recorded, found

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        theirs = self._recorded.logits.get(self.key(kwargs))
        if theirs is None and self._found is not None:
            return self.leave_step("more than was recorded", args, kwargs)
        outputs = super().forward(*args, **kwargs)
        if theirs is not None and theirs.shape == outputs.logits.shape:
            if self._found is not None and self._left[-1] is None:
                self._found.append(Quality.of(theirs[:, -1], outputs.logits[:, -1]))
            outputs.logits = theirs.clone()
        return outputs
