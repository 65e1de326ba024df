"""Sound files as one channel at a model's rate, and then as the model takes them."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hotlap.errors import InputError, brief, import_extra
from hotlap.model.raw.encoding import Sample
from hotlap.model.raw.processors import build_processor, process
from hotlap.model.signature import Feed, Signature

MOST_SECONDS = 120
"""Attention's memory grows with the square of the length."""
_WRONG_LENGTH = re.compile(r"^\s*(?:data|SSND|Data Size)\s*: (\d+) \(should be (\d+)\)", re.MULTILINE)
_UNSET_LENGTH = 0x7F000000
"""A program that streams sound cannot know the length, and writes one of about 2 or 4 GiB."""


class SoundEncoder:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._processor = build_processor(settings)

    def __call__(self, samples: Sequence[Sample], signature: Signature) -> Feed:
        rate, has_mask = self._processor.sampling_rate, "attention_mask" in signature.input_names

        def run(clips: list[np.ndarray]) -> Any:
            padding = {"padding": True} if len(clips) > 1 else {}
            mask = {"return_attention_mask": True} if has_mask else {}
            return self._processor(clips, sampling_rate=rate, return_tensors="np", **padding, **mask)

        return process(samples, partial(read_sound, rate=rate), run, has_mask)


def is_clip(value: Any) -> bool:
    """Sound that is already in memory, as transformers' pipelines take it."""
    return isinstance(value, Mapping) and value.keys() >= {"array", "sampling_rate"}


def read_sound(where: str, value: Any, rate: int) -> np.ndarray:
    if isinstance(value, str | os.PathLike):
        wave, its_rate = _read_file(where, Path(value))
    elif is_clip(value):
        wave, its_rate = np.asarray(value["array"]), value["sampling_rate"]
        if (
            wave.ndim != 1
            or wave.dtype.kind != "f"
            or not (isinstance(its_rate, int | float | np.integer) and its_rate > 0)
        ):
            raise InputError(f"{where} needs one channel of floats, from -1 to 1, and a sampling_rate above 0.")
        _check_length(where, len(wave) / float(its_rate))
    else:
        raise InputError(
            f"{where} is a {type(value).__name__}, and the model takes the path of a sound file, "
            "or a dict of its 'array' and 'sampling_rate'."
        )
    if not wave.size or not np.isfinite(wave).all():
        raise InputError(f"{where} holds {'values that are not finite' if wave.size else 'no sound'}.")
    wave = wave.astype(np.float32)
    return wave if its_rate == rate else import_extra("soxr", "hub").resample(wave, its_rate, rate)


def _read_file(where: str, path: Path) -> tuple[np.ndarray, Any]:
    soundfile = import_extra("soundfile", "hub")
    try:
        with path.open("rb") as file, soundfile.SoundFile(file) as sound:
            for stated, found in _WRONG_LENGTH.findall(sound.extra_info):  # libsndfile tells only its log
                if int(found) + 1 < int(stated) < _UNSET_LENGTH:  # the last byte may be padding
                    raise InputError(
                        f"{where} is cut off: it has {int(found):,} of its {int(stated):,} bytes of sound."
                    )
            _check_length(where, sound.frames / sound.samplerate)
            return sound.read(dtype="float32", always_2d=True).mean(axis=1), sound.samplerate
    except (soundfile.SoundFileError, OSError, TypeError) as error:  # the last for a .raw file, which has no header
        cause = getattr(error, "error_string", None) or getattr(error, "strerror", None) or brief(error)
        raise InputError(f"{where} cannot be read as WAV, FLAC, Ogg or MP3 sound: {cause}") from error


def _check_length(where: str, seconds: float) -> None:
    if seconds > MOST_SECONDS:
        raise InputError(f"{where} lasts {seconds:,.0f} s, and the limit is {MOST_SECONDS} s. Cut it into clips.")
