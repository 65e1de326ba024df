"""Texts, or pairs of them, as tokens."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hotlap.errors import InputError, brief, import_extra
from hotlap.model.raw.encoding import Sample, unusable
from hotlap.model.signature import Feed, Signature

MOST_CHARACTERS = 1_000_000
_PARTS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


class TextEncoder:
    def __init__(self, tokenizer: str, settings: dict[str, Any]) -> None:
        library = import_extra("tokenizers", "hub")
        try:
            self._tokenizer = library.Tokenizer.from_str(tokenizer)
        except Exception as error:  # it has no kinds of error
            raise unusable(error) from error
        self._prompt = str(settings.get("prompt", ""))

    def __call__(self, samples: Sequence[Sample], signature: Signature) -> Feed:
        texts = [self._checked(*sample) for sample in samples]
        try:
            rows = self._tokenizer.encode_batch(texts)
        except Exception as error:
            raise InputError(f"{samples[0][0]} cannot be cut into tokens: {brief(error)}") from error
        feed = {name: np.array([getattr(row, part) for row in rows], np.int64) for name, part in _PARTS.items()}
        if "position_ids" in signature.input_names:
            feed["position_ids"] = np.maximum(feed["attention_mask"].cumsum(1) - 1, 0)
        if "attention_mask" not in signature.input_names and not feed["attention_mask"].all() and len(rows) > 1:
            raise InputError("The model takes no mask, so padding would change its answers. Give it one text a call.")
        return feed

    def _checked(self, where: str, value: Any) -> str | tuple[str, str]:
        value = value.tolist() if isinstance(value, np.ndarray) else value
        texts = list(value) if isinstance(value, tuple | list) and len(value) == 2 else [value]
        for text in texts:
            if not isinstance(text, str):
                raise InputError(f"{where} is a {type(text).__name__}, and the model takes a text or a pair of texts.")
            if len(text) > MOST_CHARACTERS:
                raise InputError(f"{where} has {len(text):,} characters, and the limit is {MOST_CHARACTERS:,}.")
            try:
                text.encode()
            except UnicodeEncodeError:
                raise InputError(f"{where} holds half of a character, as when a text is cut inside an emoji.") from None
        return (self._prompt + texts[0], texts[1]) if len(texts) == 2 else self._prompt + texts[0]
