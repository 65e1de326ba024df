"""Who may read what hotlap writes: nobody who could not read its source, or the file that it replaces.

Windows has no such modes. There a new file takes its folder's access list.
"""

import functools
import operator
import os
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

ANYONE, OWNER = 0o777, 0o700
_GROUP, _OTHERS = 0o070, 0o007


def readers_of(*sources: Path) -> int:
    """The mode bits that a thing made from these files and folders may have. One that is not there limits nothing."""
    readers = ANYONE
    if sys.platform != "win32":
        for status in (status for source in sources for status in _statuses(source).values()):
            needed = 0o1 if stat.S_ISDIR(status.st_mode) else 0o4
            others = bool(status.st_mode & needed)
            # What is made will belong to this process's group, which may not be the source's.
            group = bool(status.st_mode >> 3 & needed) and (others or status.st_gid == os.getegid())
            readers &= OWNER | _GROUP * group | _OTHERS * others
    return readers


def set_modes(written: Path, destination: Path, readers: int = ANYONE) -> None:
    """Give a file or folder, and all in it, the modes and owners of what it will replace, within `readers`."""
    if sys.platform != "win32":
        before = _statuses(destination)
        if not before and readers == ANYONE:
            return
        of_files = [status.st_mode for status in before.values() if not stat.S_ISDIR(status.st_mode)]
        for name, status in _statuses(written).items():
            path, is_folder, old = written / name, stat.S_ISDIR(status.st_mode), before.get(name)
            if old and stat.S_ISDIR(old.st_mode) == is_folder:
                mode = old.st_mode
            else:  # a plan's next winner has another name, and is as private as the last
                mode = _shared(of_files) if of_files and not is_folder else status.st_mode
            wanted = old or before.get(Path())
            group = wanted.st_gid if wanted else os.getegid()
            if wanted and (wanted.st_uid, group) != (status.st_uid, status.st_gid):
                with suppress(OSError):
                    os.chown(path, wanted.st_uid if os.geteuid() == 0 else -1, group)
            mode &= readers | stat.S_ISGID * is_folder
            if path.stat().st_gid != group:  # its group's rights were meant for another
                mode &= ~_GROUP | (mode & _OTHERS) << 3
            with suppress(OSError):  # some file systems have no modes
                path.chmod(mode | OWNER * is_folder)


def close_to_others(folder: Path, readers: int = OWNER) -> None:
    """Where it is there, and this user's to change."""
    if sys.platform != "win32":
        with suppress(OSError):
            status = folder.stat()
            if status.st_uid == os.geteuid() and status.st_mode & ANYONE & ~readers:
                folder.chmod(status.st_mode & readers)


def _shared(modes: Iterable[int]) -> int:
    return functools.reduce(operator.and_, modes)


def _statuses(root: Path) -> dict[Path, os.stat_result]:
    """Of a file, or of a folder and all in it, by the path from there."""
    found = {}
    for path in (root, *(Path(top, name) for top, folders, files in os.walk(root) for name in (*folders, *files))):
        with suppress(OSError):
            found[path.relative_to(root)] = path.stat()
    return found
