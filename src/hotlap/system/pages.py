"""Seeing writes to memory that is mapped privately from a file. Linux copies a page at the first, and tells so."""

import mmap
import os
import sys
from collections.abc import Collection
from pathlib import Path

Span = tuple[int, int]
"""The first address, and the one after the last."""

_ENTRY_BYTES = 8
_NEAR_PAGES = 64  # reading this many more entries costs less than another system call
# By an entry's top byte: the page is present or swapped, and no longer the file's.
_IS_COPY = bytes(bool(top & 0xC0) and not top & 0x20 for top in range(256))


class FilePages:
    def __init__(self, spans: Collection[Span]) -> None:
        self.clean: set[Span] = set()
        """Those of the spans that are so mapped, and have had no write."""
        self._runs: list[range] = []
        self._flags: list[bytes] = []
        self._faults: tuple[int, int] | None = None
        try:
            mappings = _private_mappings() if spans and sys.platform == "linux" else []
        except OSError:
            return
        self.clean = {span for span in spans if any(low <= span[0] and span[1] <= high for low, high in mappings)}
        for pages in map(_pages, sorted(self.clean)):
            if self._runs and pages.start <= self._runs[-1].stop + _NEAR_PAGES:
                self._runs[-1] = range(self._runs[-1].start, max(pages.stop, self._runs[-1].stop))
            else:
                self._runs.append(pages)
        self.take_written()

    def take_written(self) -> set[Span]:
        """The clean spans that share a page with a write. They are clean no more."""
        if not self.clean or (faults := _page_faults()) == self._faults:  # no page is copied without a fault
            return set()
        try:
            flags = _read_flags(self._runs)
        except OSError:
            written, self.clean = self.clean, set()
            return written
        written = set()
        if flags != self._flags:
            written = {span for span in self.clean if self._has_a_copy(_pages(span), flags)}
        self.clean -= written
        self._flags, self._faults = flags, faults
        return written

    def _has_a_copy(self, pages: range, flags: list[bytes]) -> bool:
        run, own = next(pair for pair in zip(self._runs, flags, strict=True) if pages.start in pair[0])
        return 1 in own[pages.start - run.start : pages.stop - run.start]


def _pages(span: Span) -> range:
    return range(span[0] // mmap.PAGESIZE, (span[1] - 1) // mmap.PAGESIZE + 1)


def _private_mappings() -> list[Span]:
    rows = (line.split() for line in Path("/proc/self/maps").read_bytes().splitlines())
    ends = (row[0].split(b"-") for row in rows if row[1].endswith(b"p") and int(row[4]))
    return [(int(low, 16), int(high, 16)) for low, high in ends]


def _page_faults() -> tuple[int, int]:
    import resource

    usage = resource.getrusage(resource.RUSAGE_SELF)  # type: ignore[attr-defined,unused-ignore]
    return os.getpid(), usage.ru_minflt + usage.ru_majflt


def _read_flags(runs: list[range]) -> list[bytes]:
    file = os.open("/proc/self/pagemap", os.O_RDONLY)  # each time, as a forked child has its own
    try:
        entries = [os.pread(file, len(run) * _ENTRY_BYTES, run.start * _ENTRY_BYTES) for run in runs]  # type: ignore[attr-defined,unused-ignore]
    finally:
        os.close(file)
    if any(len(each) != len(run) * _ENTRY_BYTES for each, run in zip(entries, runs, strict=True)):
        raise OSError("the page map is cut short")
    top = _ENTRY_BYTES - 1 if sys.byteorder == "little" else 0
    return [each[top::_ENTRY_BYTES].translate(_IS_COPY) for each in entries]
