"""Models of transformers that generate, as `bench` times them. Importing this package loads no torch."""

import os
import sys
from pathlib import Path
from typing import Any

from hotlap.model.hub import Repository, is_repository, read_config
from hotlap.plans.plan import is_plan


def is_pipeline(model: Any) -> bool:
    base = sys.modules.get("transformers.pipelines.base")
    return base is not None and isinstance(model, base.Pipeline)


def generates(model: Any) -> bool:
    """Whether it is such a model, a pipeline around one, or the name of one."""
    if not isinstance(model, str | os.PathLike):
        can_generate = getattr(model.model if is_pipeline(model) else model, "can_generate", None)
        return "transformers" in sys.modules and callable(can_generate) and bool(can_generate())
    if not is_repository(model) or is_plan(Path(model).expanduser()):
        return False
    from hotlap.sources.hub.contents import is_generating

    name = os.fspath(model)
    # sentence-transformers makes embeddings with some such models.
    return is_generating(read_config(name)) and len(Repository(name).document("modules.json", list)) < 2
