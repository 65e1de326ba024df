"""What is in a graph, as far as it decides which recipes to propose."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class GraphSummary:
    exact_rewrites: list[dict[str, Any]] = field(default_factory=list)
    """Rewrites that lose no precision and apply to this graph. Empty when it cannot be rewritten at all."""
    exact_label: str = ""
    work: dict[str, float] = field(default_factory=dict)
    """The time of one call in multiply-adds, by kind of layer that may be quantised: linear, conv, lstm, gru, or
    nested for a linear layer inside an If, whose rows are not known."""
    slight_units: list[str] = field(default_factory=list)
    """Linear layers with few rows and a negligible share of that work, such as a classifier's last."""
    memory_bound: bool = False
    """Most of that time goes to fetching weights, as in a decoder's step."""
    has_residual_convolutions: bool = False
    has_plain_attention: bool = False
    """The `attention_op` rewrite applies."""
    has_protected_floats: bool = False
    needs_checks: bool = False
    """The `checks` rewrite finds something to check."""
    has_unreached_parts: bool = False
    """No sample takes some branch."""
    has_matrix_work: bool = False
    """It has products, convolutions, recurrent layers or trees, of any size."""
    operators: frozenset[str] = frozenset()
    """With the unusual forms that they are used in, as rewrites/operators.py names them."""
    trims_padding: bool = False
    table_sizes: dict[str, int] = field(default_factory=dict)
    """For each input that is an index, the rows of its smallest table. `checks` leaves these to the route."""
    notes: list[str] = field(default_factory=list)

    @property
    def rewritable(self) -> bool:
        return bool(self.exact_rewrites)

    @property
    def portable_rewrites(self) -> list[dict[str, Any]]:
        """Those that keep shapes independent of the data and half precision as it is, as accelerators need."""
        if {"name": "widen"} in self.exact_rewrites:
            return [{"name": "clean"}]
        return [step for step in self.exact_rewrites if step["name"] != "trim"]

    def fitted_int8(self, dialect: str, narrow: bool, **settings: Any) -> dict[str, Any]:
        """The step for hotlap's own int8. Slight layers would gain nothing, and have too few rows to fit."""
        step = {"name": "int8", "dialect": dialect, "narrow": narrow, "default": "static"}
        return {**step, "modes": dict.fromkeys(self.slight_units, "fp32"), **settings}

    def share(self, *kinds: str) -> float:
        return sum(self.work.get(kind, 0) for kind in kinds) / (sum(self.work.values()) or 1)
