"""The timings that `autotune` keeps: JSON Lines, one line for each key that it tuned."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from hotlap.system.settings import make_cache_folder

VERSION = 1


@dataclass(frozen=True)
class Record:
    problem: dict[str, Any]
    timings: list[tuple[dict[str, Any], float | None]]  # a configuration and its milliseconds; None if it failed
    complete: bool  # every candidate was timed


def read_records(content: bytes) -> list[Record]:
    """A line that a crash tore, or that another version wrote, is passed over: its key is just timed again."""
    records = []
    for line in content.splitlines():
        try:
            entry = json.loads(line)
            if entry["version"] == VERSION:
                timings = [(dict(config), None if ms is None else float(ms)) for config, ms in entry["timings"]]
                records.append(Record(dict(entry["problem"]), timings, bool(entry["complete"])))
        except (ValueError, KeyError, TypeError):
            continue
    return records


def append_record(path: Path, record: Record) -> None:
    entry = {"version": VERSION, "problem": record.problem, "complete": record.complete, "timings": record.timings}
    make_cache_folder(path.parent)
    with FileLock(path.with_suffix(".lock")), path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        torn = file.read(1) not in (b"", b"\n")
        file.write(b"\n" * torn + json.dumps(entry, separators=(",", ":")).encode() + b"\n")
