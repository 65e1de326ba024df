"""Listing and pruning the cache. Each entry is a folder in one of the cache's sections."""

import json
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from hotlap.errors import InputError
from hotlap.system.files import DiskFull, read_sealed, remove_abandoned, replacing_folder, seal
from hotlap.system.permissions import OWNER
from hotlap.system.settings import StrPath, cache_root, make_cache_folder

STUDIES = "studies"
SECTIONS = (STUDIES, "compiled", "exports")
"""Only these are ever removed: HOTLAP_CACHE may name a folder that holds other things, and kernel timings are data."""
_ENTRY_NAME = re.compile(r"(.+-)?[0-9a-f]{24}|checks")
LABEL_FILE = "study.json"


@dataclass(frozen=True)
class Entry:
    path: Path
    section: str
    model: str
    plans: list[Path]
    size: int
    last_used: float


def entry_lock(folder: Path) -> FileLock:
    """Held while an entry is written. It lies beside the folder, so that it outlives a removal."""
    return FileLock(folder.with_name(folder.name + ".lock"))


def recall(folder: Path) -> dict[str, Any] | None:
    """The record of an entry that is whole, which then counts as used."""
    if record := read_sealed(folder, LABEL_FILE):
        with suppress(OSError):
            os.utime(folder)
    return record


@contextmanager
def writing_entry(folder: Path) -> Iterator[None]:
    try:
        make_cache_folder(folder.parent)
        with entry_lock(folder):
            yield
    except DiskFull:
        raise
    except OSError as error:
        raise InputError(
            f"The cache {folder.parent.parent} cannot be written ({error.strerror}). "
            "Set HOTLAP_CACHE to another folder."
        ) from error


def filled_entry(folder: Path, write: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
    """An entry's record. If it is missing or damaged, `write` fills a folder's folders, and gives the record."""
    if record := recall(folder):  # before the lock, which a read-only cache cannot give
        return record
    with writing_entry(folder):
        if not (record := recall(folder)):
            with replacing_folder(folder, OWNER) as scratch:
                record = seal(scratch, LABEL_FILE, write(scratch))
    return record


def list_entries(cache_dir: StrPath | None = None) -> list[Entry]:
    """The most recently used first."""
    root = cache_root(cache_dir)
    folders = [folder for section in SECTIONS for folder in (root / section).glob("*") if folder.is_dir()]
    folders = [folder for folder in folders if _ENTRY_NAME.fullmatch(folder.name)]
    entries = []
    for folder in folders:
        try:
            entries.append(_describe(folder))
        except FileNotFoundError:  # a running search changed it under us
            entries.append(Entry(folder, folder.parent.name, "", [], 0, time.time()))
    return sorted(entries, key=lambda entry: -entry.last_used)


def _describe(folder: Path) -> Entry:
    try:
        label = folder / ("hotlap.json" if folder.parent.name == "compiled" else LABEL_FILE)
        model = str(json.loads(label.read_bytes())["model"])
    except (OSError, ValueError, KeyError, TypeError):
        model = ""
    stats = [path.stat() for path in folder.rglob("*") if path.is_file()]
    size = sum({stat.st_ino or index: stat.st_size for index, stat in enumerate(stats)}.values())  # hard links once
    return Entry(folder, folder.parent.name, model, sorted(folder.glob("*.lap")), size, folder.stat().st_mtime)


def prune(
    cache_dir: StrPath | None = None, *, days: float | None = None, max_bytes: float | None = None
) -> tuple[list[Entry], list[Entry]]:
    """Remove entries unused for `days`, and the oldest beyond `max_bytes`. Returns those removed and those in use."""
    removed, busy, total = [], [], 0
    for section in SECTIONS:
        remove_abandoned(cache_root(cache_dir) / section)
    for entry in list_entries(cache_dir):
        total += entry.size
        stale = days is not None and time.time() - entry.last_used >= days * 86400
        if stale or (max_bytes is not None and total > max_bytes):
            try:
                with entry_lock(entry.path).acquire(timeout=0):
                    shutil.rmtree(entry.path)
                removed.append(entry)
            except Timeout:
                busy.append(entry)
            except FileNotFoundError:  # another prune was quicker
                continue
            except OSError as error:
                if isinstance(error, PermissionError) and sys.platform == "win32":  # a loaded model has a file open
                    busy.append(entry)
                    continue
                raise InputError(f"The cache entry {entry.path} cannot be removed ({error.strerror}).") from error
    return removed, busy
