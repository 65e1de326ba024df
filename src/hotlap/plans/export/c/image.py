"""The weights file: every constant that a launch reads, and then a schedule for each set of shapes.

In a schedule, a constant's address counts from the start of the file, and a kernel is its place in `kernels`.
"""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hotlap.native import threads
from hotlap.native.codegen.builder import Emitter
from hotlap.native.kernels.launch import Launch
from hotlap.native.schedule import buffers_of, emitter_of, place, threads_for, words_of
from hotlap.native.views import Buffer, Shape
from hotlap.plans.export.c.shapes import Sizes

MIXER = 0x9E3779B97F4A7C15
_LINE, _HEAD, _AT_ONCE = 64, 32, 1 << 20


@dataclass(frozen=True)
class Laid:
    words: np.ndarray
    workspace_bytes: int
    launches: int
    threads: int
    outputs: list[Shape]


class Image:
    def __init__(self) -> None:
        self.schedules: dict[Sizes, Laid] = {}
        self.kernels: dict[Emitter, int] = {(threads.run_launches,): 0, (threads.help_out,): 1}
        self.constant_bytes = 0
        self._blocks: list[bytes] = []
        self._by_head: dict[bytes, list[tuple[int, bytes]]] = defaultdict(list)
        self._places: dict[Buffer, int] = {}
        """Of the last schedule's constants. The next has the same weights."""

    def lay_out(self, launches: list[Launch], outputs: list[Shape]) -> Laid:
        size, count = place(launches), threads_for(launches, 1 << 30)
        self._places = {
            buffer: self._places[buffer] if buffer in self._places else self._stored(buffer.array.tobytes())
            for buffer in dict.fromkeys(each for launch in launches for each in buffers_of(launch))
            if buffer.array is not None
        }
        kernels = [self.kernels.setdefault(emitter_of(launch), len(self.kernels)) for launch in launches]
        words = words_of(threads.schedule_header(len(launches), count, 0, []), launches, kernels, self._places)
        return Laid(words, size, len(launches), count, outputs)

    def _stored(self, content: bytes) -> int:
        """A shorter call's positions are the start of a longer one's, and take no more room."""
        alike = self._by_head[content[:_HEAD]]
        for start, block in reversed(alike):
            if block.startswith(content):
                return start
        alike.append((self.constant_bytes, content))
        self._blocks += [content, padding := bytes(-len(content) % _LINE)]
        self.constant_bytes += len(content) + len(padding)
        return alike[-1][0]

    def write(self, path: Path, outputs: int) -> dict[str, int]:
        """Returns the numbers that runtime.c needs to read it. A caller sees only the first so many `outputs`."""
        laid = self.schedules.values()
        rank = max(len(shape) for each in laid for shape in each.outputs)
        with path.open("wb") as file:
            file.writelines([*self._blocks, self._tables(outputs, rank).tobytes()])
        return {
            "WEIGHTS_BYTES": path.stat().st_size,
            "CHECKSUM": _checksum(path),
            "TABLES": self.constant_bytes,
            "ROWS": len(laid),
            "RANK": rank,
            "LONGEST_SCHEDULE": max(len(each.words) for each in laid),
            "USEFUL_THREADS": max(each.threads for each in laid),
        }

    def _tables(self, outputs: int, rank: int) -> np.ndarray:
        """The index, and then the words. Schedules of one length share a form, which has for each word the place of a
        number that they all have, or ~n for a schedule's own nth. One layer is like the next, so it has few of its own.
        """
        rows, by_length = dict[Sizes, list[int]](), defaultdict[int, list[Sizes]](list)
        for sizes, each in sorted(self.schedules.items()):
            shapes = [
                word for shape in each.outputs[:outputs] for word in (len(shape), *shape, *[0] * (rank - len(shape)))
            ]
            rows[sizes] = [*sizes, each.workspace_bytes, len(each.words), 0, 0, *shapes]
            by_length[len(each.words)].append(sizes)
        parts, end = [], sum(map(len, rows.values()))
        for group in by_length.values():
            columns = np.stack([self.schedules[sizes].words for sizes in group], 1)
            is_shared, own = (columns == columns[:, :1]).all(1), dict[bytes, int]()
            shared, form = np.unique(columns[:, 0], return_inverse=True)
            form += end + len(form)
            form[~is_shared] = [~own.setdefault(column.tobytes(), len(own)) for column in columns[~is_shared]]
            for number, sizes in enumerate(group):
                rows[sizes][len(sizes) + 2 : len(sizes) + 4] = end, end + len(form) + len(shared) + number * len(own)
            parts += [form, shared, np.frombuffer(b"".join(own), np.int64).reshape(-1, len(group)).T.ravel()]
            end += sum(map(len, parts[-3:]))
        return np.concatenate([*rows.values(), *parts], dtype=np.int64)


def _checksum(path: Path) -> int:
    """As in runtime.c."""
    total, mixer = 0, np.uint64(MIXER)
    for start in range(0, path.stat().st_size // 8, _AT_ONCE):
        words = np.fromfile(path, np.uint64, _AT_ONCE, offset=8 * start)
        words += np.arange(start, start + len(words), dtype=np.uint64) * mixer
        words = (words ^ words >> 32) * mixer
        total += int((words ^ words >> 29).sum())
    return total % 2**64
