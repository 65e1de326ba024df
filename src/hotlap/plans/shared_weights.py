"""Storing each distinct weight once.

Runtimes want all of a graph's weights in a file beside it. A plan leaves out such a file when its other files hold
much of it, and lists the pieces that make it up. Pieces lie only in stored files, so they cannot form a cycle.
"""

import hashlib
import json
import math
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np

from hotlap.plans import confinement

_LEAST_PIECE = 4096
# A file that is left out needs a temporary folder to load, which a small saving does not justify.
_LEAST_SAVED, _LEAST_SHARE = 1 << 16, 0.1
# Of a route's weights over the stored files. A rewrite may repeat a weight, but a manifest may not fill the disk.
_MOST_GROWTH = 4
_ITEM_SIZES = (1, 2, 4, 8)
_CHUNK = 1 << 20
_IR_CONSTANT = re.compile(rb'shape="([\d, ]*)" offset="(\d+)" size="(\d+)"')


class Piece(TypedDict):
    file: str
    offset: int
    length: int
    transpose: NotRequired[list[int]]
    """The rows and columns of the stored matrix, if its transpose is meant."""


class SharedFile(TypedDict):
    digest: str
    pieces: list[Piece]


class _Tensor(NamedTuple):
    file: str
    offset: int
    length: int
    shape: tuple[int, ...]

    @property
    def piece(self) -> Piece:
        return Piece(file=self.file, offset=self.offset, length=self.length)


def join(folder: Path, pieces: Iterable[Piece], target: Path) -> str:
    """Write the pieces to a new file. Returns its SHA-256."""
    digest = hashlib.sha256()
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("xb") as file:  # where names ignore case, it could otherwise replace a file that was checked
        for chunk in (chunk for piece in pieces for chunk in _chunks(folder, piece)):
            digest.update(chunk)
            file.write(chunk)
    return digest.hexdigest()


def _chunks(folder: Path, piece: Piece) -> Iterator[bytes]:
    with (folder / piece["file"]).open("rb") as file:
        file.seek(piece["offset"])
        if "transpose" not in piece:
            yield from (file.read(min(_CHUNK, left)) for left in range(piece["length"], 0, -_CHUNK))
        elif len(data := file.read(piece["length"])) == piece["length"]:
            yield _transposed(data, piece["transpose"])


def _read(folder: Path, piece: Piece) -> bytes:
    return b"".join(_chunks(folder, piece))


def _transposed(data: bytes, shape: list[int]) -> bytes:
    return np.frombuffer(data, f"u{len(data) // math.prod(shape)}").reshape(shape).T.tobytes()


def _is_matrix(shape: list[int], length: int) -> bool:
    return len(shape) == 2 and min(shape) > 0 and any(length == size * math.prod(shape) for size in _ITEM_SIZES)


def fault(shared: dict[str, SharedFile], sizes: dict[str, int]) -> str | None:
    """What is wrong with a manifest's pieces, given the size of each stored file."""
    totals: Counter[str] = Counter()
    for name, whole in shared.items():
        if name in sizes:
            return f"{name} is both stored and made of pieces"
        for piece in whole["pieces"]:
            file, offset, length = piece["file"], piece["offset"], piece["length"]
            if file not in sizes:
                return f"{name} has a piece of {file[:200]!r}, which is not one of its stored files"
            if not 0 <= offset < offset + length <= sizes[file]:
                return f"{name} has a piece outside {file}, which may be cut off"
            if "transpose" in piece and not _is_matrix(piece["transpose"], length):
                return f"{name} has a piece that is no matrix of the shape given"
            totals[name.partition("/")[0]] += length
    if max(totals.values(), default=0) > _MOST_GROWTH * sum(sizes.values()):
        return f"the pieces of {totals.most_common(1)[0][0]} come to over {_MOST_GROWTH} times the plan's size"
    return None


def share(folder: Path, files: dict[str, str]) -> tuple[dict[str, str], dict[str, SharedFile]]:
    """Remove from a new plan's folder the weights that it repeats. Returns its `files` and `shared`.

    The source stays as the user gave it.
    """
    graphs = [name for name in files if name.endswith((".onnx", ".xml", "/model.json"))]
    rewritten = [name for name in graphs if not name.startswith("source/")]
    files, shared, known = dict(files), dict[str, SharedFile](), dict[tuple[int, int], Piece]()

    def remember(pieces: Iterable[Piece]) -> None:
        known.update({_key(_read(folder, piece)): piece for piece in pieces})

    for graph in graphs if rewritten else ():
        if graph not in rewritten:
            remember(tensor.piece for tensor in _tensors(folder, graph) if tensor.file in files)
    stored = sum((folder / name).stat().st_size for name in files if name.startswith("source/"))
    for graph in rewritten:
        tensors = sorted(tensor for tensor in set(_tensors(folder, graph)) if tensor.file != graph)
        if len(names := {tensor.file for tensor in tensors}) != 1 or not names <= files.keys():
            continue
        name, rest = names.pop(), f"weights/{graph.partition('/')[0]}.bin"
        found = {tensor: piece for tensor in tensors if (piece := _find(folder, tensor, known))}
        saved, size = sum(tensor.length for tensor in found), (folder / name).stat().st_size
        if rest in files or not max(_LEAST_SAVED, _LEAST_SHARE * size) <= saved <= _MOST_GROWTH * stored:
            remember(tensor.piece for tensor in tensors)
            continue
        pieces, kept = _cut(name, size, rest, tensors, found)
        if kept:
            files[rest] = join(folder, kept, folder / rest)
        shared[name] = SharedFile(digest=files.pop(name), pieces=pieces)
        (folder / name).unlink()
        remember(piece for piece in pieces if piece["file"] == rest and piece["length"] >= _LEAST_PIECE)
    return files, shared


def _key(data: bytes) -> tuple[int, int]:
    return len(data), zlib.crc32(data)


def _find(folder: Path, tensor: _Tensor, known: dict[tuple[int, int], Piece]) -> Piece | None:
    data, shape = _read(folder, tensor.piece), [size for size in tensor.shape if size != 1]
    piece = known.get(_key(data))
    if not piece and _is_matrix(shape, len(data)) and (other := known.get(_key(_transposed(data, shape)))):
        piece = other.copy()
        piece["transpose"] = shape[::-1]
    return piece if piece and _read(folder, piece) == data else None


def _cut(
    name: str, size: int, rest: str, tensors: list[_Tensor], found: dict[_Tensor, Piece]
) -> tuple[list[Piece], list[Piece]]:
    """The pieces that make up the file, and the ranges of it that go into `rest`."""
    pieces, kept, end, written = list[Piece](), list[Piece](), 0, 0

    def keep(until: int) -> None:
        nonlocal end, written
        if (length := until - end) > 0:
            kept.append(Piece(file=name, offset=end, length=length))
            pieces.append(Piece(file=rest, offset=written, length=length))
            end, written = until, written + length

    for tensor in tensors:
        keep(tensor.offset)
        if tensor in found and tensor.offset == end:  # constants may overlap
            pieces.append(found[tensor])
            end += tensor.length
        keep(tensor.offset + tensor.length)
    keep(size)
    return pieces, kept


def _tensors(folder: Path, graph: str) -> Iterator[_Tensor]:
    """Where the graph's larger tensors lie. One that is missed or misplaced is only stored again."""
    content, path, at = (folder / graph).read_bytes(), PurePosixPath(graph), 0
    for shape, offset, length in _IR_CONSTANT.findall(content) if path.suffix == ".xml" else ():
        if int(length) >= _LEAST_PIECE:
            sizes = tuple(map(int, re.findall(rb"\d+", shape)))
            yield _Tensor(str(path.with_suffix(".bin")), int(offset), int(length), sizes)
    for place in json.loads(content)["tensors"].values() if path.suffix == ".json" else ():
        if place["size"] >= _LEAST_PIECE:
            yield _Tensor(str(path.with_suffix(".bin")), place["offset"], place["size"], tuple(place["shape"]))
    for tensor in confinement.tensors_in(content) if path.suffix == ".onnx" else ():
        if tensor.data_location:
            entry = {each.key: each.value for each in tensor.external_data}
            file, offset = path.parent / entry[b"location"].decode().replace("\\", "/"), int(entry.get(b"offset") or 0)
            length = int(entry.get(b"length") or (folder / file).stat().st_size - offset)
            if length >= _LEAST_PIECE:
                yield _Tensor(str(file), offset, length, tuple(tensor.dims))
        elif len(data := tensor.raw_data or tensor.float_data) >= _LEAST_PIECE:
            # Protobuf gives no positions, but tensors come in the file's order, so each search is short.
            offset = content.find(data[:_LEAST_PIECE], at)
            if offset >= 0:
                yield _Tensor(graph, offset, len(data), tuple(tensor.dims))
                at = offset + len(data)
