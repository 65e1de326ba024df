"""What the encoders of text, pictures and sound have in common."""

from collections.abc import Callable, Sequence
from typing import Any

from hotlap.errors import InputError, brief
from hotlap.model.signature import Feed, Signature

Sample = tuple[str, Any]
"""Where it is, for messages, and the text, pair of texts, picture, clip or path."""
Encoder = Callable[[Sequence[Sample], Signature], Feed]
"""Makes one call, with a row for each sample. It may have inputs that the model does not take."""


def unusable(error: Exception) -> InputError:
    return InputError(f"The model's preprocessing cannot be used ({brief(error)}). Upgrade hotlap, or tune again.")
