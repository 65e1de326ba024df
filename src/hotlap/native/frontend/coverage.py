"""What native would take of a model, found with no search."""

from pathlib import Path
from typing import Any

from hotlap.model.signature import Feed, Signature
from hotlap.native.frontend.compiling import divided
from hotlap.rewrites.job import NotApplicable
from hotlap.rewrites.rewriter import Rewriter


def coverage(path: Path, signature: Signature, feed: Feed, scratch: Path) -> dict[str, Any]:
    """The operators are those that remain after the exact rewrites, which are written in `scratch`."""
    rewriter = Rewriter(scratch, str(path.absolute()), signature, [feed], generated=True)
    try:
        division = divided(rewriter.job(rewriter.exact_steps([]), scratch))
    except NotApplicable as reason:
        return {"whole": False, "stretches": 0, "takes": {}, "leaves": [], "reason": str(reason)}
    count = sum(stretch.is_native for stretch in division.stretches)
    return {
        "whole": count == len(division.stretches) == 1,
        "stretches": count,
        "takes": division.taken(),
        "leaves": division.left(),
        "reason": division.refusal,
    }
