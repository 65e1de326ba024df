"""The cache folder for one model, set of samples and machine: its trials, its files and its plans.

The tolerance is no part of a study's key, so that asking again with another one reuses every measurement.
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

from hotlap.errors import InputError
from hotlap.files import NO_ROOM, DiskFull, json_digest, remove, write_json
from hotlap.plans.cache import LABEL_FILE, STUDIES, entry_lock
from hotlap.plans.plan import Plan, check_destination, read_plan, this_machine
from hotlap.search.request import Request
from hotlap.search.subject import Subject
from hotlap.search.trial import Trial
from hotlap.settings import cache_root, make_cache_folder

_VERSION = 1
_NOT_ALLOWED = (errno.EACCES, errno.EPERM, errno.EROFS)


class Study:
    def __init__(self, subject: Subject, sample_digests: list[str], generated: bool, request: Request) -> None:
        key = {
            "version": _VERSION,
            "model": subject.digest,
            "samples": sample_digests,
            "generated": generated,
            "goal": request.goal,
            "batch": request.batch and int(request.batch),
            # Nothing can tell whether a function still means what it did, so its results are never reused.
            "metric": uuid.uuid4().hex if callable(request.metric) else request.metric,
            "device": request.device.key(),
            "machine": this_machine(),
        }
        self.folder = cache_root(request.device.cache_dir) / STUDIES / json_digest(key)[:24]
        self._name = subject.name

    @contextlib.contextmanager
    def locked(self, on_wait: Callable[[], None]) -> Iterator[None]:
        """Hold the study for writing. A disk that refuses is reported as that, whichever write it was."""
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

    def plan_path(self, tolerance: float) -> Path:
        return self.folder / f"tolerance-{tolerance!r}.lap"

    def finished_plan(self, tolerance: float) -> Plan | None:
        try:
            plan = read_plan(self.plan_path(tolerance))
        except (InputError, OSError):
            return None
        if not plan.report.get("complete") or not plan.is_whole():
            return None
        with contextlib.suppress(OSError):
            os.utime(self.folder)
        return plan

    def keep(self, plan: Plan, tolerance: float) -> Plan:
        path = self.plan_path(tolerance)
        try:
            check_destination(path)
        except InputError:  # a damaged entry, and ours to replace
            remove(path)
        return plan.copy_to(path, link=True)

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

    def record_sample_count(self, count: int) -> None:
        self.store(LABEL_FILE, count)

    def trials(self) -> list[Trial]:
        files = sorted((self.folder / "trials").glob("*.json"), key=lambda path: path.stat().st_mtime_ns)
        return [Trial.from_json(stored) for file in files if (stored := self.recall(f"trials/{file.name}"))]

    def record(self, trial: Trial) -> None:
        self.store(f"trials/{trial.recipe.key}.json", trial.to_json())

    def drop_scratch(self) -> None:
        """Remove rewritten models, which are large and quick to make again. Plans hold their own links to them."""
        for pattern in ("model-*", "*.previous", "**/*.partial"):
            for path in list(self.folder.glob(pattern)):
                remove(path)

    def drop_if_empty(self) -> None:
        """After a failure: a study with no trial is only a copy of the source."""
        if not any((self.folder / "trials").glob("*.json")) and not any(self.folder.glob("*.lap")):
            remove(self.folder)
