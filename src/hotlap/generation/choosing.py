"""Quicker forms of the rules that transformers applies after every step, when each call meets cold caches."""

import math
from collections.abc import Callable
from typing import Any

import torch
import transformers

_HIDING: dict[type, tuple[str, Callable[[Any, int], bool]]] = {
    transformers.MinLengthLogitsProcessor: ("eos_token_id", lambda rule, length: length < rule.min_length),
    transformers.MinNewTokensLengthLogitsProcessor: (
        "eos_token_id",
        lambda rule, length: length - rule.prompt_length_to_skip < rule.min_new_tokens,
    ),
    transformers.SuppressTokensAtBeginLogitsProcessor: (
        "begin_suppress_tokens",
        lambda rule, length: length == rule.begin_index,
    ),
    transformers.SuppressTokensLogitsProcessor: ("suppress_tokens", lambda rule, length: True),
}
"""Processors that search the whole vocabulary to hide a few tokens: where each keeps those, and when it hides them."""


class Processors(transformers.LogitsProcessorList):
    def __init__(self, processors: list[Any]) -> None:
        super().__init__(processors)
        self._hidden: dict[int, Any] = {}

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        is_own = False
        for rule in self:
            if type(rule) not in _HIDING or scores.dtype is not torch.float32 or scores.requires_grad:
                scores, is_own = rule(input_ids, scores), False
                continue
            name, applies = _HIDING[type(rule)]
            if applies(rule, input_ids.shape[-1]):
                if (tokens := self._hidden.get(id(rule))) is None:
                    tokens = getattr(rule, name).flatten().long().numpy()
                    tokens = self._hidden[id(rule)] = tokens[(tokens >= 0) & (tokens < scores.shape[-1])]
                scores, is_own = scores if is_own else scores.clone(), True
                scores.numpy()[..., tokens] = -math.inf
        return scores


class Criteria(transformers.StoppingCriteriaList):
    """It asks the rules themselves unless it can tell that none of them stops."""

    def __init__(self, criteria: list[Any]) -> None:
        super().__init__(criteria)
        self._shortest, self._ends = math.inf, set[int]()
        for rule in criteria:
            if type(rule) is transformers.MaxLengthCriteria:
                self._shortest = min(self._shortest, rule.max_length, rule.max_position_embeddings or math.inf)
            elif type(rule) is transformers.EosTokenCriteria:
                self._ends.update(rule.eos_token_id.flatten().tolist())
            else:
                self._shortest = 0

    def __call__(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> torch.Tensor:
        if (
            not kwargs
            and input_ids.shape[1] < self._shortest
            and self._ends.isdisjoint(input_ids.numpy()[:, -1].tolist())
        ):
            return torch.zeros(input_ids.shape[0], dtype=torch.bool)
        return super().__call__(input_ids, scores, **kwargs)
