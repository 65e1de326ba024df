"""The calls that `generate` makes of its model, and a stand-in for the model through which they are answered."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import Cache

from hotlap.model.pytorch.isolation import shallow_copy
from hotlap.native.decoder import MASK, POSITIONS, SOURCE, SOURCE_MASK, TOKENS, Feed
from hotlap.native.views import Unsupported

_NO_MATTER = {"return_dict", "use_cache", "cache_position"}


def stand_in(module: Any, **methods: Callable[..., Any]) -> Any:
    """The same layers, weights and hooks, with other methods. The module itself stays as other threads know it."""
    twin = shallow_copy(module)
    for name, method in methods.items():  # `generate` reads their signatures
        vars(twin)[name] = functools.update_wrapper(functools.partial(method), getattr(module, name), updated=())
    return twin


def _plain(tensor: Any, what: str, kinds: str = "i", rank: int | None = 2) -> np.ndarray:
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.ndim != (rank or tensor.ndim):
        raise Unsupported(f"{what} of another form")
    kind = "f" if tensor.is_floating_point() else "b" if tensor.dtype is torch.bool else "i"
    if kind not in kinds or not tensor.numel() or (tensor.requires_grad and torch.is_grad_enabled()):
        raise Unsupported(f"{what} of another form")
    array = (tensor.detach().float() if kind == "f" else tensor).numpy()
    return np.ascontiguousarray(array, np.float32 if kind == "f" else np.int64)


def _mask(given: Any, batch: int, length: int | None) -> np.ndarray:
    if given is None:
        return np.ones((batch, length or 1), np.int64)
    mask = _plain(given, "a mask", "ibf")
    if mask.shape != (batch, length or mask.shape[1]) or not mask.any(1).all():
        raise Unsupported("a mask of another shape, or one that hides a whole row")
    return (mask != 0).astype(np.int64)


def _source_mask(given: Any, batch: int, length: int | None) -> Feed:
    """One that does not fit is left out, which matters only to a model that reads it. Whisper's often does not."""
    try:
        return {SOURCE_MASK: _mask(given, batch, length)}
    except Unsupported:
        return {}


def _refuse_others(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    for name, value in kwargs.items():
        if not (name in _NO_MATTER or value is None or (value is False and name.startswith("output_"))):
            raise Unsupported(name)
    if args or kwargs.get("return_dict") is False:
        raise Unsupported("a call that is not generate's own")


def read_source(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Feed:
    """A call of the encoder. Raises Unsupported."""
    rest = dict(kwargs)
    source, mask = (
        _plain(rest.pop(model.main_input_name, None), "an input", "if", None),
        rest.pop("attention_mask", None),
    )
    _refuse_others(args, rest)
    return {SOURCE: source} | _source_mask(mask, len(source), source.shape[-1])


@dataclass
class Step:
    """A call of the model itself."""

    given: Feed
    last: int
    """How many of the tokens' logits are wanted."""
    cache: Any
    encoded: Any = None
    source: Feed | None = None
    """If the encoder is yet to run."""


def read_step(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Step:
    """Raises Unsupported."""
    rest, prefix = dict(kwargs), "decoder_" * model.config.is_encoder_decoder
    caches = [rest.pop(name) for name in ("cache", "past_key_values") if isinstance(rest.get(name), Cache)]
    if len(caches) != (rest.get("use_cache") is not False):
        raise Unsupported("a call without its cache")
    if rest.get(f"{prefix}inputs_embeds") is not None:
        raise Unsupported("inputs_embeds")
    tokens = _plain(rest.pop(f"{prefix}input_ids", None), "tokens")
    (batch, count), past, last = (
        tokens.shape,
        caches[0].get_seq_length() if caches else 0,
        rest.pop("logits_to_keep", 0),
    )
    if type(last) is not int or last < 0:
        raise Unsupported("logits_to_keep")
    positions = None if prefix else rest.pop("position_ids", None)
    places = np.arange(past, past + count)[None] if positions is None else _plain(positions, "positions")
    if places.shape not in ((1, count), (batch, count)) or places.min() < 0:
        raise Unsupported("positions of another form")
    given = {TOKENS: tokens, POSITIONS: places if len(places) == batch else places.repeat(batch, 0)}
    given[MASK] = _mask(rest.pop(f"{prefix}attention_mask", None), batch, past + count)
    step = Step(given, min(last or count, count), caches[0] if caches else None)
    if prefix:
        source = {name: rest.pop(name, None) for name in (model.main_input_name, "attention_mask")}
        if (outputs := rest.pop("encoder_outputs", None)) is None:
            step.source = read_source(model, (), source)
            given |= {name: mask for name, mask in step.source.items() if name != SOURCE}
        else:
            step.encoded = outputs[0]
            length = None if source["attention_mask"] is not None else step.encoded.shape[1]
            given |= _source_mask(source["attention_mask"], batch, length)
    _refuse_others(args, rest)
    return step


def read_encoded(encoded: Any, batch: int) -> np.ndarray:
    if len(array := _plain(encoded, "an encoder's result", "f", 3)) != batch:
        raise Unsupported("an encoder's result for another batch")
    return array
