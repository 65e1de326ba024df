"""A document fit to hand to a stranger. Other programs' messages name folders, the user and the machine."""

import contextlib
import getpass
import platform
import re
from pathlib import Path
from typing import Any

_MESSAGES = ("reason", "fix", "notes")
# The folders of an absolute path, whose names may hold single spaces. A URL's slashes follow a colon or a word.
_FOLDERS = re.compile(r"""(?<![\w:/.\\])(?:[A-Za-z]:|~|\\)?(?:[\\/][^\\/\s'"]+(?: [^\\/\s'"]+)*(?<![:,;]))+(?=[\\/])""")


def anonymous(document: Any, is_message: bool = False) -> Any:
    """With only the last part of each path in its messages, and neither the user's name nor the machine's."""
    if isinstance(document, dict):
        return {key: anonymous(value, key in _MESSAGES) for key, value in document.items()}
    if isinstance(document, list | tuple):
        return [anonymous(value, is_message) for value in document]
    if not (is_message and isinstance(document, str)):
        return document
    names = {platform.node(), platform.node().partition(".")[0]}
    with contextlib.suppress(OSError, KeyError, RuntimeError, ImportError):  # a container's user may have neither
        names.add(Path.home().name)
        names.add(getpass.getuser())
    text = _FOLDERS.sub("…", document)
    for name in sorted(filter(None, names), key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "…", text, flags=re.IGNORECASE)
    return text
