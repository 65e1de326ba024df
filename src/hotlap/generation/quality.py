"""How far a recipe's predictions are from the source's, when both are fed the source's tokens."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from hotlap.generation.capture import decoder_arguments, parameters_of
from hotlap.native.decoder import ENCODED, MASK, POSITIONS, SOURCE, SOURCE_MASK, TOKENS, Decoder, Feed

_KL_OF_AN_ERROR = 25
"""The divergence grows with the square of a small error. This puts the default tolerance under Q8_0's divergence."""
_MOST_PROMPT, _MOST_OF_PROMPT, _MOST_STEPS = 1024, 32, 64


def kl_limit(tolerance: float) -> float:
    return _KL_OF_AN_ERROR * tolerance**2


class Quality(NamedTuple):
    """Sums over some predictions of a next token."""

    predictions: int = 0
    divergence: float = 0.0
    same_top: int = 0

    @classmethod
    def of(cls, source: torch.Tensor, ours: torch.Tensor) -> "Quality":
        p, q = (each.flatten(0, -2).double().log_softmax(-1) for each in (source, ours))
        terms = torch.where(p == -math.inf, 0, p.exp() * (p - q))
        return cls(len(p), terms.sum().nan_to_num(math.inf).item(), int((p.argmax(-1) == q.argmax(-1)).sum()))

    @classmethod
    def total(cls, parts: Iterable["Quality"]) -> "Quality":
        return cls(*map(sum, zip(*parts, strict=True)))  # type: ignore[arg-type]

    @property
    def kl(self) -> float:
        """The mean KL(source ‖ ours), in nats."""
        return max(self.divergence, 0) / max(self.predictions, 1)

    @property
    def error(self) -> float:
        """The tolerance that it just keeps."""
        return math.sqrt(self.kl / _KL_OF_AN_ERROR)


@dataclass
class Sample:
    """Sequences that are judged at the end of their prompt, and at each step after it."""

    given: Feed
    prompt: int
    source: Feed = field(default_factory=dict)

    @classmethod
    def of(cls, tokens: np.ndarray, prompt: int, source: Feed, mask: np.ndarray | None = None) -> "Sample":
        kept = np.s_[:, max(prompt - _MOST_PROMPT, 0) : prompt + _MOST_STEPS]
        tokens, mask = tokens[kept].astype(np.int64), (np.ones_like(tokens, np.int64) if mask is None else mask)[kept]
        given = {TOKENS: tokens, MASK: mask, POSITIONS: (mask.cumsum(1) - 1) * mask}
        return cls(given | {name: source[name] for name in source.keys() - {SOURCE}}, min(prompt, _MOST_PROMPT), source)

    @property
    def _of_prompt(self) -> int:
        return min(int(self.given[MASK][:, : self.prompt].sum(1).min()), _MOST_OF_PROMPT)

    def shuffled(self) -> "Sample":
        """Text that is unlike any, after a source that is too."""
        random = np.random.default_rng(0)
        source = self.source and self.source | {SOURCE: random.permutation(self.source[SOURCE], axis=-1).copy()}
        return Sample.of(random.permutation(self.given[TOKENS], axis=1), self.prompt, source)

    def in_a_padded_batch(self) -> "Sample":
        """Beside itself without the start of its prompt, and without the end of its source."""
        tokens = self.given[TOKENS][:, : self.prompt + 8].repeat(2, 0)
        mask, source = np.ones_like(tokens), {name: each.repeat(2, 0) for name, each in self.source.items()}
        mask[1, : self.prompt // 3] = 0
        if source:
            source[SOURCE_MASK][1, source[SOURCE_MASK].shape[1] // 2 + 1 :] = 0
        return Sample.of(tokens, self.prompt, source, mask)

    def logits_of(self, model: Any) -> torch.Tensor:
        """In one call of the module."""
        given, count = {name: torch.from_numpy(x) for name, x in self.given.items()}, self.given[TOKENS].shape[1]
        if self.source:
            source = torch.from_numpy(self.source[SOURCE])
            source = source.to(model.dtype) if source.is_floating_point() else source
            given[ENCODED] = model.get_encoder()(source, attention_mask=given[SOURCE_MASK]).last_hidden_state
        last = count - self.prompt + self._of_prompt
        fewer = {"logits_to_keep": last} if "logits_to_keep" in parameters_of(model) else {}
        return model.forward(**decoder_arguments(model, given), **fewer, use_cache=False).logits[:, -last:]

    def decoded_by(self, decoder: Decoder) -> torch.Tensor:
        """The same, as a generation computes them: the prompt at once, and then a token at a time."""
        given, (batch, count) = self.given, self.given[TOKENS].shape
        state = decoder.start(batch, decoder.encode(self.source) if self.source else None)
        prompt = {name: given[name][:, : self.prompt].copy() for name in (TOKENS, POSITIONS, MASK)}
        found = [decoder.decode(state, given | prompt, self._of_prompt)]
        found += [decoder.step(state, given[TOKENS][:, at : at + 1].copy()) for at in range(self.prompt, count)]
        return torch.from_numpy(np.concatenate(found, 1))
