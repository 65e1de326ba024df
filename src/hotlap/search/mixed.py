"""Mixed precision."""

from hotlap.search.session import Session


def mix_precisions(session: Session, tolerance: float) -> None:
    pass
