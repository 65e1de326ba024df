"""A Model in a pickle: its plan's files. Pickles that users keep name `unpack`, so it cannot move."""

import tempfile
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any

from hotlap.backends.request import DeviceRequest
from hotlap.backends.session_request import SessionRequest
from hotlap.plans.confinement import check_name
from hotlap.plans.load import open_plan
from hotlap.plans.model import Model
from hotlap.plans.plan import read_plan
from hotlap.system.files import remove


def unpack(files: dict[str, bytes], keywords: dict[str, Any]) -> Model:
    folder = Path(tempfile.mkdtemp(".lap", "hotlap-"))
    try:
        for name, content in files.items():
            check_name(folder, name)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        plan = read_plan(folder)
        session = SessionRequest(**keywords["session"]) if keywords.get("session") else None
        model = open_plan(plan, replace(DeviceRequest(**keywords), session=session))
    except BaseException:
        remove(folder)
        raise
    discard = weakref.finalize(plan.held, remove, folder)
    if plan.held.all_open:  # now, since a pool's workers are killed with no chance to clean up
        discard()
    return model
