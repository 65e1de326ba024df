"""The target's side of a job. It starts in the job's folder, reports on stdout, and leaves its answer in out/."""

import importlib
import json
import logging
import os
import traceback
from pathlib import Path
from typing import Any

from hotlap.errors import DeviceError, HotlapError, brief
from hotlap.remote.job import EVENT, TRUSTED

TASKS = {
    "bench": "hotlap.remote.benching",
    "compare": "hotlap.remote.comparing",
    "devices": "hotlap.remote.devices",
    "machine": "hotlap.remote.machine",
    "run": "hotlap.remote.running",
    "tune": "hotlap.remote.tuning",
}
"""Each module has a function `on_target(**arguments)`, which returns JSON."""
OUT = Path("out")


def emit(kind: str, value: Any) -> None:
    print(EVENT + json.dumps({"kind": kind, "value": value}), flush=True)


class _Relay(logging.Handler):
    def __init__(self, names: dict[str, str]) -> None:
        super().__init__(logging.WARNING)
        self._names = names

    def emit(self, record: logging.LogRecord) -> None:
        emit("log", _renamed(record.getMessage(), self._names))


def perform(job: dict[str, Any]) -> None:
    names = {str(Path(path).absolute()): name for path, name in sorted(job["names"].items(), reverse=True)}
    os.environ["HOTLAP_TRUST_DIR"] = str(Path(TRUSTED).absolute())
    logging.getLogger("hotlap").addHandler(_Relay(names))
    try:
        result = {"document": importlib.import_module(TASKS[job["task"]]).on_target(**job["arguments"])}
    except Exception as error:
        known = error if isinstance(error, HotlapError) else DeviceError(f"{type(error).__name__}: {brief(error)}")
        result = {"failure": str(known), "exit_status": known.exit_status, "traceback": traceback.format_exc()}
    (OUT / "result.json").write_text(json.dumps(_renamed(result, names)))


def _renamed(value: Any, names: dict[str, str]) -> Any:
    """With the user's own paths in place of those in the job's folder."""
    if isinstance(value, dict):
        return {key: _renamed(item, names) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_renamed(item, names) for item in value]
    if isinstance(value, str):
        for path, name in names.items():
            value = value.replace(path, name)
    return value
