"""One spelling for the many that a cell or a column's name has."""

import functools
import math
import re
import unicodedata
from typing import Any

import numpy as np

FLAG_WORDS = {"true": True, "yes": True, "y": True, "false": False, "no": False, "n": False}
_INVISIBLE = re.compile(r"[\u00ad\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff]|\x1b\[[\d;]*m")  # and colours


def tidy(value: object) -> str:
    """Text as it looks: one plain space for any run of spaces, plain digits and letters, and nothing invisible."""
    text = _INVISIBLE.sub("", unicodedata.normalize("NFKC", str(value)))
    return " ".join(text.split())


@functools.lru_cache(maxsize=4096)
def column_name(spelling: object) -> str:
    """One name for `Latency (ms)` and `latency_ms`, or for `M` and `m`."""
    # A file saved in an encoding that lacks µ has "(?s)", which must not come to seconds.
    text = re.sub(r"μ|[?\ufffd](?=s(ecs?)?\b)", "u", tidy(spelling).lower())
    return re.sub(r"[\W_]+", "_", text).strip("_")


def category(value: Any) -> str:
    """A value of a column that is not numeric, spelled one way."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "none"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return tidy(value).lower() or "none"


def plain(value: Any) -> Any:
    """A cell as JSON would hold it, with whole numbers as integers."""
    value = value.item() if isinstance(value, np.generic) else value
    return int(value) if isinstance(value, float) and value.is_integer() else value
