"""transformers' own processors of pictures and sound, built from plain settings."""

import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hotlap.errors import InputError, brief, import_extra
from hotlap.model.raw.encoding import Sample, unusable
from hotlap.model.signature import Feed
from hotlap.system.runtimes import switch_telemetry_off

_CLASS = re.compile(r"[A-Z][A-Za-z0-9]*(ImageProcessor(Pil)?|FeatureExtractor)")
_NAMES_SOMETHING_TO_LOAD = re.compile(r"^_|auto_map|_class$|_type$|path|file|repo")


def plain_settings(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not _NAMES_SOMETHING_TO_LOAD.search(key)}


def build_processor(settings: dict[str, Any]) -> Any:
    """Never by from_pretrained, which would import whatever the settings name."""
    switch_telemetry_off()
    transformers, name = import_extra("transformers", "hub"), settings.get("processor")
    try:
        if not (isinstance(name, str) and _CLASS.fullmatch(name) and hasattr(transformers, name)):
            raise ValueError(f"transformers has no processor {name!r}")
        kind = getattr(transformers, name)
        if "hf_hub_download" in vars(sys.modules[kind.__module__]):
            raise ValueError(f"{name} fetches files of its own")
        return kind(**plain_settings(settings["arguments"]))
    except Exception as error:
        raise unusable(error) from error


def process(samples: Sequence[Sample], decode: Callable[..., Any], run: Callable[..., Any], can_pad: bool) -> Feed:
    """Each sample by itself, so that none is padded to another's size unless the model has a mask for that."""
    decoded, feeds = [], []
    for where, value in samples:
        item = decode(where, value)
        try:
            feeds.append(_arrays(run([item])))
        except Exception as error:
            raise InputError(f"The model's processor fails on {where}: {brief(error)}") from error
        decoded += [item] * can_pad
    if len({tuple(array.shape for array in feed.values()) for feed in feeds}) == 1:
        return {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}
    if not can_pad:
        raise InputError(
            "The samples differ in size, and the model takes no mask, so padding would change its answers. "
            "Give it one sample a call."
        )
    return _arrays(run(decoded))


def _arrays(result: Any) -> Feed:
    return {name: np.asarray(value) for name, value in result.items()}
