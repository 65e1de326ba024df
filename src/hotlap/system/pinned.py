"""Files kept open, so that a live Model can still read them after their folder is removed or replaced."""

import errno
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

from hotlap.errors import InputError
from hotlap.system.files import NO_ROOM, DiskFull, remove, replacing_file

T = TypeVar("T")

MOST_OPEN = 0 if sys.platform == "win32" else 128
"""Descriptors are scarce, and on Windows an open file would block whoever replaces the folder."""
_CHUNK = 1 << 20


def _identity(stat: os.stat_result) -> tuple[int, ...]:
    return stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns


def _unwritable(error: OSError) -> Exception:
    message = (
        f"A plan's weights are put together in the temporary folder, and that failed: {error.strerror}. "
        "Free some space, or set TMPDIR to a folder that has room and can be written to."
    )
    return DiskFull(errno.ENOSPC, message) if error.errno in NO_ROOM else InputError(message)


class PinnedFiles:
    """Some files of one folder, as they were when `hold` saw them. A name that was never held is read where it lies."""

    def __init__(self) -> None:
        self._identities: dict[str, tuple[int, ...]] = {}
        self._descriptors: dict[str, int] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return PinnedFiles, ()  # descriptors mean nothing in another process

    def hold(self, folder: Path, names: Iterable[str]) -> None:
        for name in names:
            if name in self._identities:
                continue
            with suppress(OSError):  # whoever reads the file will report it
                self._identities[name] = _identity((folder / name).stat())
                if len(self._descriptors) < MOST_OPEN:
                    self._descriptors[name] = descriptor = os.open(folder / name, os.O_RDONLY)
                    weakref.finalize(self, os.close, descriptor).atexit = False  # type: ignore[misc]
                    self._identities[name] = _identity(os.fstat(descriptor))

    @property
    def all_open(self) -> bool:
        return len(self._descriptors) == len(self._identities)

    def use(self, folder: Path, names: Sequence[str], function: Callable[[Path], T], *, lasting: bool = False) -> T:
        """Call `function` with `folder`, or if the files have left it, with a temporary folder that has them.

        That is removed after the call or, if `lasting`, with this object. A file may have been written to where it
        lies, so the function must check its digest, or ask `is_untouched`.
        """
        if self.are_in(folder, names):
            try:
                result = function(folder)
            except Exception:
                if self.are_in(folder, names):
                    raise
            else:
                if self.are_in(folder, names):  # or the function may have read their replacements
                    return result
        copy = Path(tempfile.mkdtemp(prefix="hotlap-"))
        discard = weakref.finalize(self, remove, copy)
        try:
            for name in names:
                self._restore(folder, name, copy / name)
            return function(copy)
        finally:
            if not lasting:
                discard()

    def use_copies(
        self,
        folder: Path,
        names: Sequence[str],
        function: Callable[[Path], T],
        *,
        lasting: bool,
        add: Callable[[Path], None] | None = None,
    ) -> T:
        """Call `function` with a private folder of plain copies or, where there is no room for one, with `folder`.

        `add` writes files there that `folder` lacks, and then a lack of room is an error.
        """
        with ExitStack() as cleanup:
            try:
                copy = Path(tempfile.mkdtemp(prefix="hotlap-"))
                cleanup.callback(weakref.finalize(self, remove, copy))
                for name in names:
                    (copy / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(folder / name, copy / name)
                if add:
                    add(copy)
            except OSError as error:
                if add:
                    raise _unwritable(error) from error
                cleanup.close()
                copy = folder
            if lasting or sys.platform == "win32":  # Windows cannot remove a file that a runtime has mapped
                cleanup.pop_all()
            return function(copy)

    def are_in(self, folder: Path, names: Iterable[str]) -> bool:
        try:
            held = (name for name in names if name in self._identities)
            return all(_identity((folder / name).stat()) == self._identities[name] for name in held)
        except OSError:
            return False

    def is_untouched(self, folder: Path, name: str) -> bool:
        if name in self._descriptors:
            return _identity(os.fstat(self._descriptors[name])) == self._identities[name]
        return self.are_in(folder, [name])

    def _restore(self, folder: Path, name: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        if sys.platform != "win32" and name in self._descriptors:
            with replacing_file(target) as scratch, scratch.open("wb") as file:
                while chunk := os.pread(self._descriptors[name], _CHUNK, file.tell()):  # forks share the position
                    file.write(chunk)
        elif (folder / name).is_file():
            shutil.copyfile(folder / name, target)
