"""The inputs of `generate`: from texts or sound, from the user's own tensors, or made up."""

import os
import random
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hotlap.errors import InputError
from hotlap.model.pytorch.tensors import to_array
from hotlap.model.raw.encoding import Sample
from hotlap.model.raw.preprocessing import Preprocessing
from hotlap.model.raw.rows import read_rows
from hotlap.model.raw.samples import is_raw
from hotlap.model.raw.sound import is_clip, read_sound
from hotlap.model.samples import Samples
from hotlap.model.signature import Feed, Signature
from hotlap.sources.generating.loading import takes_sound
from hotlap.sources.source import InputRequest

DEFAULT_PROMPT_TOKENS = 128
_MADE_UP_CALLS = 8


def made_up_calls(config: Any, rows: int, tokens: int) -> Samples:
    rng = np.random.default_rng(0)

    def feed() -> Feed:
        if takes_sound(config):
            shape = (rows, config.num_mel_bins, 2 * config.max_source_positions)  # its encoder halves the length
            return {"input_features": rng.uniform(-1, 1, shape).astype(np.float32)}
        words = config.get_text_config().vocab_size
        ids = rng.integers(words // 4, words // 2 + 1, (rows, tokens))  # special tokens lie at either end
        return {"input_ids": ids, "attention_mask": np.ones_like(ids)}

    return Samples([feed() for _ in range(_MADE_UP_CALLS)], "generated")


def sampled_calls(inputs: InputRequest, config: Any, processor: Callable[[], Any]) -> Samples:
    """At most `inputs.most` calls, picked at random."""
    kind, given = Preprocessing("sound" if takes_sound(config) else "text"), inputs.samples
    if isinstance(given, str | os.PathLike):
        given = Path(given).expanduser()
        if given.suffix.lower() in (".npy", ".npz") or not is_raw(given, kind):
            raise InputError(f"A model that generates takes {kind.kind} as its samples, not the arrays of {given}.")
    elif is_clip(given):
        given = [given]
    elif not is_raw(given, kind):
        return _tensor_calls(inputs, "input_features" if takes_sound(config) else "input_ids")
    columns = [inputs.columns] if isinstance(inputs.columns, str) else list(map(str, inputs.columns or ()))
    rows, size = read_rows(given, Signature((), ()), kind, columns), inputs.batch or 1
    if len(rows) < size:
        raise InputError(f"The batch is {size}, and there are only {len(rows)} samples. Give more.")
    starts = _some(range(0, len(rows) - size + 1, size), inputs.most)
    notes, tool = list(rows.notes), processor()
    if len(starts) * size < len(rows):
        notes.append(f"Used {len(starts) * size:,} of the {len(rows):,} samples, picked at random.")
    batches = [rows.samples[start : start + size] for start in starts]
    if takes_sound(config):
        return Samples([_features(batch, tool, notes) for batch in batches], "rows", list(dict.fromkeys(notes)))
    return Samples([_tokens(batch, tool, config) for batch in batches], "rows", notes)


def _some(items: Sequence[Any], most: int | None) -> list[Any]:
    return random.Random(0).sample(items, min(len(items), most or len(items)))


def _tensor_calls(inputs: InputRequest, main_input: str) -> Samples:
    if inputs.batch or inputs.columns:
        raise InputError("Each of these samples is a whole call, so leave out batch= and columns=.")
    calls = inputs.samples if isinstance(inputs.samples, list | tuple) else [inputs.samples]
    feeds = [dict(call) if isinstance(call, Mapping) else {main_input: call} for call in _some(calls, inputs.most)]
    are_batches = (torch.is_tensor(value) and value.ndim > 1 for feed in feeds for value in feed.values())
    if not (feeds and all(main_input in feed for feed in feeds) and all(are_batches)):
        raise InputError(
            f"The samples of a model that generates are texts or sound, or dicts of batched tensors with {main_input}."
        )
    return Samples([{name: to_array(value) for name, value in feed.items()} for feed in feeds])


def _tokens(samples: Sequence[Sample], tokenizer: Any, config: Any) -> Feed:
    """Padded here, since the tokenizer is the user's, and many have no token for it."""
    rows = []
    for where, text in samples:
        if not isinstance(text, str):
            raise InputError(f"{where} is a {type(text).__name__}, and a prompt is one text.")
        rows.append(tokenizer(text, verbose=False)["input_ids"])
        if not rows[-1]:
            raise InputError(f"{where} has no tokens, so it is no prompt.")
    ids = np.full((len(rows), max(map(len, rows))), tokenizer.pad_token_id or 0, np.int64)
    mask = np.zeros_like(ids)
    for at, row in enumerate(rows):
        place = slice(len(row)) if config.is_encoder_decoder else slice(-len(row), None)
        ids[at, place], mask[at, place] = row, 1
    return {"input_ids": ids, "attention_mask": mask}


def _features(samples: Sequence[Sample], extractor: Any, notes: list[str]) -> Feed:
    clips = [read_sound(where, value, extractor.sampling_rate) for where, value in samples]
    if any(len(clip) > extractor.n_samples for clip in clips):
        notes.append(f"Clips are cut to the {extractor.chunk_length} s that the model takes at once.")
    return dict(
        extractor(clips, sampling_rate=extractor.sampling_rate, return_attention_mask=True, return_tensors="np")
    )
