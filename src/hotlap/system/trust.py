"""The record of code that this user made on this machine, by its SHA-256. A plan may run only that without a flag.

It lies outside every plan, so that none can vouch for itself, and outside the cache, which may be shared or cleared.
"""

import logging
import os
import re
import sys
from pathlib import Path

from hotlap.errors import brief
from hotlap.system.settings import setting

log = logging.getLogger("hotlap")

_DIGEST = re.compile("[0-9a-f]{64}")


def folder() -> Path:
    """Raises RuntimeError for a user with no home."""
    if chosen := setting("trust_dir"):
        return Path(chosen).expanduser().absolute()
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_STATE_HOME")
    return Path(base or Path.home() / ".local" / "state") / "hotlap" / "trusted"


def record(digest: str) -> None:
    try:
        folder().mkdir(0o700, parents=True, exist_ok=True)
        (folder() / digest).touch(0o600)
    except (OSError, RuntimeError) as error:
        log.warning(
            f"hotlap cannot record the code that it made as yours ({brief(error)}), so the saved plan will need "
            "--allow-code. Set HOTLAP_TRUST_DIR to a folder of your own."
        )


def is_recorded(digest: str) -> bool:
    try:
        owner = (folder() / digest).lstat().st_uid if _DIGEST.fullmatch(digest) else None
    except (OSError, RuntimeError):
        return False
    if sys.platform == "win32":
        return owner == 0
    return owner == os.geteuid()
