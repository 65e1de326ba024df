"""Atomic writes: a reader sees the old content or the new, never a part."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def _beside(path: Path, role: str) -> Path:
    return path.with_name(f".{path.name[:80]}.{uuid.uuid4().hex[:8]}.{role}")


@contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Yield a scratch path to write; it becomes `path` only if the block succeeds."""
    scratch = _beside(path, "partial")
    try:
        yield scratch
        with scratch.open("r+b") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder to fill; it becomes `path` only if the block succeeds."""
    scratch, previous = _beside(path, "partial"), _beside(path, "previous")
    scratch.mkdir(parents=True)
    try:
        yield scratch
        if path.exists():
            path.rename(previous)
        try:
            scratch.rename(path)
        except BaseException:
            if previous.exists():
                previous.rename(path)
            raise
        shutil.rmtree(previous, ignore_errors=True)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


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
