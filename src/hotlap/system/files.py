"""Atomic writes, so that a reader sees the old content or the new and never a part, and the digests that prove it."""

import ctypes
import errno
import glob
import hashlib
import json
import os
import shutil
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hotlap.errors import HotlapError
from hotlap.system.permissions import ANYONE, OWNER, set_modes

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NEARLY_FULL = 1 << 16
_ABANDONED_AFTER_SECONDS = 86400
_AT_FDCWD, _EXCHANGE = -100, 2


class DiskFull(HotlapError, OSError):
    """Made as DiskFull(errno.ENOSPC, message). It is an OSError too, so that no trial takes the blame for it."""

    def __str__(self) -> str:
        return str(self.strerror)


def _beside(path: Path, role: str) -> Path:
    return path.with_name(f".{path.name[:50]}.{uuid.uuid4().hex[:8]}.{role}")


@contextmanager
def replacing_file(path: Path, readers: int = ANYONE) -> Iterator[Path]:
    """Yield a scratch path to write; it becomes `path` only if the block succeeds. `readers` are its source's."""
    scratch = _beside(path, "partial")
    try:
        with _needing_room(path):
            scratch.touch(0o666 & (OWNER if path.exists() else readers), exist_ok=False)
            yield scratch
            flush_to_disk(scratch)
        replace_file(scratch, path, readers)
    finally:
        remove(scratch)


def replace_file(written: Path, path: Path, readers: int = ANYONE) -> None:
    set_modes(written, path, readers)
    written.replace(path)


@contextmanager
def replacing_folder(path: Path, readers: int = ANYONE) -> Iterator[Path]:
    """Yield a scratch folder to fill; it becomes `path` only if the block succeeds. `readers` are its source's."""
    scratch = _beside(path, "partial")
    remove_abandoned(path.parent, glob.escape(path.name[:50]))
    try:
        with _needing_room(path):
            scratch.mkdir(OWNER if path.exists() else readers, parents=True)
            yield scratch
            _require_room(scratch)  # some native writers cut their file short and say nothing
        set_modes(scratch, path, readers)
        _put_in_place(scratch, path)
    finally:
        remove(scratch)


@contextmanager
def _needing_room(path: Path) -> Iterator[None]:
    try:
        try:
            yield
        except Exception as error:
            if getattr(error, "errno", None) not in NO_ROOM:  # NumPy and the runtimes each have their own words for it
                _require_room(path.parent)
            raise
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        message = f"Cannot write {path}: {os.strerror(error.errno).lower()}. Free some space, or choose another place."
        raise DiskFull(errno.ENOSPC, message) from error


def _require_room(folder: Path) -> None:
    """Some network drives always report no free space, so a write decides."""
    if folder.is_dir() and shutil.disk_usage(folder).free < _NEARLY_FULL:
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(bytes(_NEARLY_FULL))


def _put_in_place(scratch: Path, path: Path) -> None:
    try:
        scratch.rename(path)
        return
    except OSError:
        if not os.path.lexists(path):
            raise
    if _exchange(scratch, path):
        return
    previous = _beside(path, "previous")
    path.rename(previous)
    try:
        scratch.rename(path)
    except BaseException:
        previous.rename(path)
        raise
    remove(previous)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step, where the system can: between two renames, a kill would leave neither."""
    one, other = os.fsencode(first), os.fsencode(second)
    with suppress(AttributeError):  # a C library without the call
        if sys.platform == "linux":
            return ctypes.CDLL(None).renameat2(_AT_FDCWD, one, _AT_FDCWD, other, _EXCHANGE) == 0
        if sys.platform == "darwin":
            return ctypes.CDLL(None).renamex_np(one, other, _EXCHANGE) == 0
    return False


def link_or_copy(origin: Path, target: Path) -> None:
    try:
        os.link(origin, target)
    except OSError:
        shutil.copyfile(origin, target)


def flush_to_disk(path: Path) -> None:
    with path.open("r+b") as written:
        os.fsync(written.fileno())


def remove(path: Path) -> None:
    """Remove a file or a folder, as far as that can be done."""
    with suppress(OSError):
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() and not path.is_symlink() else path.unlink()


def remove_abandoned(folder: Path, pattern: str = "*") -> None:
    """Remove the scratch folders that killed writers left for names that match."""
    for path in folder.glob(f".{pattern}.{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                remove(path)


def write_json(path: Path, document: Any) -> None:
    with replacing_file(path) as scratch:
        scratch.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def json_digest(document: Any) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()


def folder_digests(root: Path, folder: str) -> dict[str, str]:
    """The digest of every file under root/folder, by its path from the root."""
    files = sorted(path for path in (root / folder).rglob("*") if path.is_file())
    return {path.relative_to(root).as_posix(): file_digest(path) for path in files}


def _digests_below(root: Path) -> dict[str, str]:
    folders = sorted(each.name for each in root.iterdir() if each.is_dir())
    return {name: digest for folder in folders for name, digest in folder_digests(root, folder).items()}


def seal(root: Path, name: str, record: dict[str, Any]) -> dict[str, Any]:
    """Write the record with a checksum, and with the digest of each of the `files` in the folders beside it."""
    record = {**record, "files": _digests_below(root)}
    write_json(root / name, {**record, "checksum": json_digest(record)})
    return record


def read_sealed(root: Path, name: str) -> dict[str, Any] | None:
    """None if anything is missing or has changed."""
    try:
        record = json.loads((root / name).read_bytes())
        is_whole = record.pop("checksum") == json_digest(record) and record["files"] == _digests_below(root)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    return record if is_whole else None
