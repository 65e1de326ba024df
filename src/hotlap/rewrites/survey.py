"""What is in a graph, as far as it decides which recipes to propose."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Survey:
    exact_rewrites: list[dict[str, Any]] = field(default_factory=list)
    """Rewrites that lose no precision and apply to this graph. Empty when it cannot be rewritten at all."""
    exact_label: str = ""
    work: dict[str, float] = field(default_factory=dict)
    """The time of one call in multiply-adds, by kind of layer that may be quantised: linear, conv or lstm."""
    slight_units: list[str] = field(default_factory=list)
    """Linear layers with few rows and a negligible share of that work, such as a classifier's last."""
    memory_bound: bool = False
    """Most of that time goes to fetching weights, as in a decoder's step."""
    has_residual_convolutions: bool = False
    has_attention: bool = False
    has_plain_attention: bool = False
    """The `attention_op` rewrite applies."""
    has_protected_floats: bool = False
    has_unseen_branch: bool = False
    """An If went the same way on every sample, so nothing vouches for the other way."""
    may_wrap_around: bool = False
    trims_padding: bool = False
    positions: int | None = None
    """The rows of the smallest constant table that is looked up with a computed index, as a position table is."""
    notes: list[str] = field(default_factory=list)

    @property
    def rewritable(self) -> bool:
        return bool(self.exact_rewrites)

    @property
    def portable_rewrites(self) -> list[dict[str, Any]]:
        """Those that keep shapes independent of the data, as accelerators need."""
        return [step for step in self.exact_rewrites if step["name"] != "trim"]

    def fitted_int8(self, dialect: str, narrow: bool, **settings: Any) -> dict[str, Any]:
        """The step for hotlap's own int8. Slight layers would gain nothing, and have too few rows to fit."""
        step = {"name": "int8", "dialect": dialect, "narrow": narrow, "default": "static"}
        return {**step, "modes": dict.fromkeys(self.slight_units, "fp32"), **settings}

    def share(self, *kinds: str) -> float:
        return sum(self.work.get(kind, 0) for kind in kinds) / (sum(self.work.values()) or 1)
