"""Checks that need a run on the CPU are made once for a model, provider and machine, and then remembered."""

import contextlib
import json
from collections.abc import Callable
from typing import Any

from hotlap.backends.providers.choice import DeviceChoice
from hotlap.system.files import json_digest, write_json
from hotlap.system.settings import cache_root, make_cache_folder

FOLDER = "compiled/checks"
_VERSION = 1


def remembered(identity: Callable[[], Any], choice: DeviceChoice, check: Callable[[], Any]) -> Any:
    """The JSON value that `check` returns. A check that raises is made again next time."""
    if not choice.compile_cache:
        return check()
    path = cache_root(choice.cache_dir) / FOLDER / f"{json_digest([_VERSION, identity()])[:24]}.json"
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(path.read_bytes())
        if stored["checksum"] == json_digest(stored["verdict"]):
            return stored["verdict"]
    verdict = check()
    with contextlib.suppress(OSError):
        make_cache_folder(path.parent)
        write_json(path, {"verdict": verdict, "checksum": json_digest(verdict)})
    return verdict
