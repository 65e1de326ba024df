"""Seeing the writes that torch does not count: through `.data` or NumPy, or to tensors made in inference mode.

Small tensors are compared with copies. For a large one, torch or the system tells that it may have been written,
and a checksum then decides. What neither can watch is compared too or, where there is too much, a piece at a time.
"""

import ctypes
import os
import threading
import weakref
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from hotlap.system.pages import FilePages, Span

_SMALL_BYTES, _SPARE_BYTES = 8 << 10, 1 << 20
_PIECE_BYTES, _PEEKED_BYTES = 64 << 10, 32
_MOST_FALSE_ALARMS = 8  # some kernels ask for a weight's memory as if to write it, in every call
_SOLE_USE = 2  # the tensor, and the Python object through which its storage is asked

_is_marked = torch._C._is_cow_tensor
_watches: "weakref.WeakSet[WriteWatch]" = weakref.WeakSet()
_lock = threading.Lock()


def address_of(tensor: torch.Tensor) -> int:
    """`data_ptr` would count as a write."""
    return torch._C._data_address(tensor) + tensor.storage_offset() * tensor.element_size()


address_of = getattr(torch.Tensor, "const_data_ptr", address_of)  # faster, but not in every release


class WriteWatch:
    """It reads at the addresses that the values had at first, so the caller must know that none has moved."""

    def __init__(self, values: Iterable[torch.Tensor | np.ndarray]) -> None:
        self._views: list[Any] = []
        self._copies: list[bytes] = []
        self._marked: dict[Span, torch.Tensor] = {}
        self._suspects: dict[Span, torch.Tensor | None] = {}
        self._false_alarms: dict[Span, int] = {}
        self._unwatched: set[Span] = set()
        self._pieces: list[tuple[Span, int]] = []
        self._spare, self._turn, self._is_written = _SPARE_BYTES, 0, False
        large = {}
        for span, value in {_span(value): value for value in values}.items():
            if _size(span) <= _SMALL_BYTES:
                self._compare_always(span)
            else:
                large[span], middle = value, sum(span) // 2
                self._compare_always((middle, middle + _PEEKED_BYTES))  # no watch sees its file being replaced
        self._sums = {span: _checksums(span) for span in large}
        self._pages = FilePages(large)
        with _lock:
            _before_marking()
            for span in sorted(large.keys() - self._pages.clean, key=_size):
                self._watch(span, large[span])
            _watches.add(self)
        weakref.finalize(self, _unmark, self._marked).atexit = False

    def holds(self) -> bool:
        with _lock:
            if not self._is_written:
                self._note_suspects()
                self._suspects |= dict.fromkeys(self._pages.take_written())
                self._is_written = not (self._clear_suspects() and self._next_piece_holds())
            return not self._is_written and all(map(bytes.startswith, self._copies, self._views))

    def _compare_always(self, span: Span) -> None:
        self._views.append(view := _view(span))
        self._copies.append(bytes(view))

    def _watch(self, span: Span, value: Any) -> None:
        if self._false_alarms.get(span, 0) < _MOST_FALSE_ALARMS and _mark(value):
            self._marked[span] = value
            # An array that already shares its memory writes without asking torch.
            if torch._C._storage_Use_Count(value.untyped_storage()._cdata) <= _SOLE_USE:
                return
        if span in self._unwatched:
            return
        self._unwatched.add(span)
        if _size(span) <= self._spare:
            self._spare -= _size(span)
            self._compare_always(span)
        else:
            self._pieces += zip(_pieces(span), self._sums[span], strict=True)

    def _note_suspects(self) -> None:
        if not all(map(_is_marked, self._marked.values())):
            for span in [span for span, tensor in self._marked.items() if not _is_marked(tensor)]:
                self._suspects[span] = self._marked.pop(span)

    def _clear_suspects(self) -> bool:
        if self._suspects:
            _before_marking()
        for span, tensor in list(self._suspects.items()):
            self._false_alarms[span] = self._false_alarms.get(span, 0) + 1
            self._watch(span, tensor)  # first, so that no write falls between the two
            if _checksums(span) != self._sums[span]:
                return False
            del self._suspects[span]
        return True

    def _next_piece_holds(self) -> bool:
        if not self._pieces:
            return True
        self._turn = (self._turn + 1) % len(self._pieces)
        piece, checksum = self._pieces[self._turn]
        return zlib.adler32(_view(piece)) == checksum


def _before_marking() -> None:
    """A new mark would hide an earlier write from the other watches of that tensor."""
    for watch in list(_watches):
        watch._note_suspects()


def _mark(value: Any) -> bool:
    """A copy-on-write storage with one owner stays where it is, and turns plain when it is asked for to be written."""
    if not isinstance(value, torch.nn.Parameter):  # torch cannot resize a marked storage, and buffers do get resized
        return False
    try:
        torch._lazy_clone(value.detach())
    except RuntimeError:  # the memory is a file's, NumPy's or shared
        return False
    return _is_marked(value)


def _unmark(marked: dict[Span, torch.Tensor]) -> None:
    for tensor in filter(_is_marked, marked.values()):
        tensor.untyped_storage().data_ptr()


def _span(value: Any) -> Span:
    if isinstance(value, np.ndarray):
        first, item, strides = value.ctypes.data, value.itemsize, value.strides
    else:
        first, item = address_of(value), value.element_size()
        strides = tuple(stride * item for stride in value.stride())
    reaches = [(size - 1) * stride for size, stride in zip(value.shape, strides, strict=True)]
    return first + sum(min(0, each) for each in reaches), first + sum(max(0, each) for each in reaches) + item


def _size(span: Span) -> int:
    return span[1] - span[0]


def _view(span: Span) -> Any:
    return (ctypes.c_char * _size(span)).from_address(span[0])


def _pieces(span: Span) -> list[Span]:
    return [(start, min(start + _PIECE_BYTES, span[1])) for start in range(*span, _PIECE_BYTES)]


def _checksums(span: Span) -> list[int]:
    return [zlib.adler32(_view(piece)) for piece in _pieces(span)]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
