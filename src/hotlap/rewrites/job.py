"""What a rewrite is given."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hotlap.model.signature import Feed, Signature
from hotlap.model.unlike import with_round_extremes


class NotApplicable(Exception):
    """The graph has nothing for this rewrite to change."""


@dataclass(frozen=True)
class Job:
    model: Path
    folder: Path
    """Empty, for the result."""
    signature: Signature
    feeds: list[Feed]
    """The calibration samples."""
    store: Path
    """A folder for findings about `model` that are slow to make again. It outlives the search."""
    remarks: dict[str, Any] = field(default_factory=dict)
    """Filled in by the rewrite, for the report."""

    def calibration(self, most: int) -> list[Feed]:
        """For scales that end up in a plan."""
        return with_round_extremes(self.signature, self.feeds[:most])
