"""What is taken out of a plan's manifest as it is written, because it comes from the samples or the user's folders."""

import os
import re
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hotlap.model.pytorch.concealed import conceal, secrets_of

_PROSE = ("reason", "notes", "device_notes", "path")  # the keys whose text may quote another library's error
_ARRAY = re.compile(r"\b(tensor|array)\([^)]*\)?|\[[^\[\]]*\d\.\d[^\[\]]*\]?")
_VALUE = re.compile(r"(?i)\b((?:idx|index|indices|value)(?: element)?[ =:]+)-?\d[\d.e+-]*")
_IN_THE_CACHE = r"""[^\s'"(]*[/\\](?:studies|exports|compiled)"""
_LEAST_TELLING, _ENOUGH_TO_TELL = 6, 12  # characters of a constant, outside quotes


def without_samples(parts: dict[str, Any]) -> dict[str, Any]:
    extra, secrets = parts["extra"], []
    if parts["kind"] == "module":
        secrets = secrets_of(extra["interface"])
        extra = {**extra, "interface": conceal(extra["interface"], stands_alone=bool(extra["stand_ins"]))}
    return {**parts, "extra": extra, "report": without_secrets(parts["report"], secrets)}


def without_secrets(report: dict[str, Any], secrets: Sequence[Any] = ()) -> dict[str, Any]:
    """Its prose without these constants, or any array, value or local folder."""
    texts = [str(*secret.values()) if isinstance(secret, dict) else str(secret) for secret in secrets]
    # Errors are cut short and escaped, so a constant is known by its start, and the rest of the text goes with it.
    starts = [re.split(r"""[^ -~]|['"\\]|  """, text.strip())[0][:_ENOUGH_TO_TELL] for text in texts]
    quoted = [rf"""(?<=['"]){re.escape(text)}(?=['"])""" for text in texts if text]
    long = [f"{re.escape(start)}.*" for start in {*starts, *texts} if len(start) >= _LEAST_TELLING]
    folders = "|".join([_IN_THE_CACHE, *map(re.escape, _local_folders())])
    masks = [
        *((re.compile(pattern, re.DOTALL), "…") for pattern in (*quoted, *long)),
        (_ARRAY, "…"),
        (_VALUE, r"\1…"),
        (re.compile(rf"""(?<![\w/])(?:{folders})(?:[/\\][^\s'"/\\]+)*(?=[/\\])"""), "…"),
    ]
    return _masked(report, masks, False)


def _local_folders() -> list[str]:
    """The longest first."""
    folders = {sys.prefix, sys.base_prefix, str(Path(__file__).parents[2])}
    for find in (Path.home, Path.cwd, tempfile.gettempdir):
        with suppress(OSError, RuntimeError):
            folders.add(os.fspath(find()))
    return sorted(folders - {os.sep}, key=len, reverse=True)


def _masked(value: Any, masks: list[tuple[re.Pattern[str], str]], is_prose: bool) -> Any:
    if isinstance(value, dict):
        return {key: _masked(item, masks, key in _PROSE) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, masks, is_prose) for item in value]
    for pattern, replacement in masks if is_prose and isinstance(value, str) else ():
        value = pattern.sub(replacement, value)
    return value
