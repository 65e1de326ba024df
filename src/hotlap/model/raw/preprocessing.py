"""What turns raw samples into a model's inputs, and the files that a plan keeps it in. It is data, and never code."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from hotlap.errors import InputError
from hotlap.model.raw.encoding import Encoder, unusable
from hotlap.system.files import folder_digests, json_digest

FOLDER = "preprocessing"
SETTINGS_FILE, TOKENIZER_FILE = f"{FOLDER}/settings.json", f"{FOLDER}/tokenizer.json"
KINDS = ("text", "pictures", "sound", "table")


@dataclass(frozen=True)
class Preprocessing:
    kind: str
    """One of KINDS."""
    settings: dict[str, Any] = field(default_factory=dict)
    tokenizer: str = field(default="", repr=False)
    """As the tokenizers library writes it, with its padding and truncation."""
    classes: list[str] = field(default_factory=list, repr=False)
    columns: list[str] = field(default_factory=list)
    """Those that it was tuned on, in the model's order."""
    pairs: bool = False
    """Whether it was tuned on pairs of texts."""

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @cached_property
    def encode(self) -> Encoder:
        make: Callable[..., Encoder]
        if self.kind == "text":
            from hotlap.model.raw.text import TextEncoder

            return TextEncoder(self.tokenizer, self.settings)
        if self.kind == "pictures":
            from hotlap.model.raw.pictures import PictureEncoder as make
        else:
            from hotlap.model.raw.sound import SoundEncoder as make
        return make(self.settings)

    @property
    def most_tokens(self) -> int | None:
        longest = self.settings.get("longest") if self.kind == "text" else None
        return longest if isinstance(longest, int) and longest > 0 else None

    @property
    def digest(self) -> str:
        return json_digest(self.__getstate__())

    def write(self, root: Path) -> dict[str, str]:
        """Returns the files' digests, by their paths from the root."""
        (root / FOLDER).mkdir(exist_ok=True)
        document = self.__getstate__()
        if tokenizer := document.pop("tokenizer"):
            (root / TOKENIZER_FILE).write_bytes(tokenizer.encode())
        (root / SETTINGS_FILE).write_bytes(json.dumps(document, indent=1).encode())
        return folder_digests(root, FOLDER)

    @classmethod
    def read(cls, content_of: Callable[[str], bytes]) -> Self:
        """`content_of` takes a file's path from the root."""
        try:
            document = json.loads(content_of(SETTINGS_FILE))
            tokenizer = content_of(TOKENIZER_FILE).decode() if document["kind"] == "text" else ""
            found = cls(**document, tokenizer=tokenizer)
            if found.kind not in KINDS or not isinstance(found.settings, dict):
                raise ValueError(f"it is for {found.kind!r}")
            if not all(isinstance(name, str) for name in found.classes + found.columns):
                raise ValueError("a name is not text")
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise unusable(error) from error
        return found
