"""The cache folder for one model, set of samples and machine: its trials, its files and its plans.

The tolerance is no part of the cache entry's key, so that asking again with another one reuses every measurement.
"""

import contextlib
import errno
import json
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from filelock import Timeout

from hotlap.backends.registry import backend_versions
from hotlap.errors import InputError
from hotlap.plans.carried_code import is_own, record_as_own
from hotlap.plans.plan import Plan, check_destination, read_plan
from hotlap.search.trial import Trial
from hotlap.sources.request import Request
from hotlap.sources.staged import StagedSource
from hotlap.system.cache import LABEL_FILE, STUDIES, entry_lock
from hotlap.system.files import NO_ROOM, DiskFull, json_digest, remove, write_json
from hotlap.system.settings import cache_root, make_cache_folder

_VERSION = 2
_NOT_ALLOWED = (errno.EACCES, errno.EPERM, errno.EROFS)


class TrialCache:
    def __init__(self, source: StagedSource, sample_digests: list[str], generated: bool, request: Request) -> None:
        key = {
            "version": _VERSION,
            "model": source.digest,
            "samples": sample_digests,
            "generated": generated,
            "goal": request.goal,
            "batch": request.batch and int(request.batch),
            # Nothing can tell whether a function still means what it did, so its results are never reused.
            "metric": uuid.uuid4().hex if callable(request.metric) else request.metric,
            "executor": source.executor.identity(request.device),
            "backends": backend_versions(),
            "without": request.without,
            "state": request.state,
        }
        self.folder = cache_root(request.device.cache_dir) / STUDIES / json_digest(key)[:24]
        self._name = source.name
        self.split_size = 0
        """How many of the samples are in use. A short budget uses fewer, and trials on those are kept apart."""

    @contextlib.contextmanager
    def locked(self, on_wait: Callable[[], None]) -> Iterator[None]:
        """Hold the entry for writing. A disk that refuses is reported as that, whichever write it was."""
        lock, root, started = entry_lock(self.folder), self.folder.parent.parent, False
        try:
            make_cache_folder(self.folder.parent)
            try:
                lock.acquire(timeout=0)
            except Timeout:
                on_wait()
                lock.acquire()
            for folder in (self.folder, self.folder / "trials"):
                if not folder.is_dir():
                    remove(folder)
                    make_cache_folder(folder)
            started = True
            yield
        except OSError as error:
            if error.errno in NO_ROOM:
                raise DiskFull(
                    errno.ENOSPC,
                    f"There is no room left in the cache {root}, or in {tempfile.gettempdir()}. Finished trials are "
                    "kept: free some space and tune again, or set HOTLAP_CACHE to another disk.",
                ) from error
            if started and not (error.errno in _NOT_ALLOWED and str(error.filename).startswith(str(root))):
                raise
            raise InputError(
                f"The cache {root} cannot be written ({error.strerror}). Set HOTLAP_CACHE to another folder."
            ) from error
        finally:
            lock.release()

    @property
    def is_writable(self) -> bool:
        return os.access(self.folder, os.W_OK)

    def plan_path(self, tolerance: float) -> Path:
        return self.folder / f"tolerance-{tolerance!r}.lap"

    def finished_plan(self, tolerance: float) -> Plan | None:
        try:
            plan = read_plan(self.plan_path(tolerance))
        except (InputError, OSError):
            return None
        if not plan.report.get("complete") or not plan.is_whole() or not is_own(plan):
            return None
        with contextlib.suppress(OSError):
            os.utime(self.folder)
        return plan

    def setbacks(self, tolerance: float) -> set[str] | None:
        """What failed in the search that made the plan. None if that is not known."""
        stored = self.recall(f"setbacks-{tolerance!r}.json")
        return None if stored is None else set(stored)

    def keep(self, plan: Plan, tolerance: float, setbacks: set[str]) -> Plan:
        path, record = self.plan_path(tolerance), f"setbacks-{tolerance!r}.json"
        remove(self.folder / record)
        try:
            check_destination(path)
        except InputError:  # a damaged entry, and ours to replace
            remove(path)
        kept = record_as_own(plan).copy_to(path, link=True)
        self.store(record, sorted(setbacks))
        return kept

    def recall(self, name: str) -> Any:
        """A stored document, or None when it is missing or damaged."""
        try:
            stored = json.loads((self.folder / name).read_bytes())
            return stored["content"] if stored["checksum"] == json_digest(stored["content"]) else None
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            return None

    def store(self, name: str, content: Any) -> None:
        write_json(self.folder / name, {"model": self._name, "content": content, "checksum": json_digest(content)})

    @property
    def sample_count(self) -> int | None:
        return self.recall(LABEL_FILE)

    def record_sample_count(self, count: int, is_cut_short: bool) -> None:
        self.split_size = count
        self.store(LABEL_FILE, self.sample_count if is_cut_short else count)

    def trials(self) -> list[Trial]:
        files = sorted(
            (self.folder / "trials").glob(f"{self.split_size}-*.json"), key=lambda path: path.stat().st_mtime_ns
        )
        return [Trial.from_json(stored) for file in files if (stored := self.recall(f"trials/{file.name}"))]

    def record(self, trial: Trial) -> None:
        self.store(f"trials/{self.split_size}-{trial.recipe.key}.json", trial.to_json())

    def drop_scratch(self) -> None:
        """Remove rewritten models, which are large and quick to make again. Plans hold their own links to them."""
        for pattern in ("model-*", "*.previous", "**/*.partial"):
            for path in list(self.folder.glob(pattern)):
                remove(path)

    def drop_if_empty(self) -> None:
        """After a failure: an entry with no trial is only a copy of the source."""
        if not any((self.folder / "trials").glob("*.json")) and not any(self.folder.glob("*.lap")):
            remove(self.folder)
