"""Finding which axes of a module's inputs are dynamic, and making inputs of other sizes to check them with."""

import itertools
from collections.abc import Callable, Sequence

import torch

from hotlap.model.pytorch.interface import Tensors

Places = list[tuple[int, int]]  # (input, axis)
MAX_BATCH_GUESSES = 32


def resized(tensors: Tensors, places: Places, size: int) -> Tensors:
    """Cut or repeat the tensors to this size at these places, so that masks and indices stay plausible."""
    result = list(tensors)
    for index, axis in places:
        tensor = result[index]
        result[index] = tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])
    return tuple(result)


def varied(tensors: Tensors, seed: int) -> Tensors:
    """Other values of the same kind. Equal rows, or an example of zeros, would hide an export that mixes them up."""
    generator = torch.Generator().manual_seed(seed)

    def vary(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point() or not tensor.numel():
            return tensor
        noise = torch.rand(tensor.shape, generator=generator).to(tensor.dtype)
        if not tensor.any():
            return noise * 2 - 1
        if tensor.min() != tensor.max() and torch.equal(tensor, tensor.round()):
            return tensor  # a mask, or counts
        return tensor * (1 - noise / 2)

    return tuple(map(vary, tensors))


def other_sizes(size: int) -> list[int]:
    """Sizes to try for an axis, the cheap ones first. Doubling suits an axis that must be a multiple of something."""
    sizes = [size + 2, size + 1, 2 * size, size - 1] if size <= 8 else [size // 2 + 1, size // 2, size + 1, 2 * size]
    return [each for each in dict.fromkeys(sizes) if each > 1]


def find_axes(
    module: torch.nn.Module, samples: Sequence[Tensors], names: Sequence[str], works: Callable[[Tensors], bool]
) -> dict[str, Places]:
    """The batch axis and every axis that varies among the samples. `works` says whether the module takes an input."""
    first = samples[0]
    history = {
        (index, axis): tuple(sample[index].shape[axis] for sample in samples)
        for index, tensor in enumerate(first)
        for axis in range(tensor.ndim)
    }

    def resizable(places: Places) -> bool:
        size = history[places[0]][0]
        return size > 0 and any(works(resized(first, places, other)) for other in other_sizes(size)[:3])

    together: dict[tuple[int, ...], Places] = {}
    for place, sizes in history.items():
        if len(set(sizes)) > 1:
            together.setdefault(sizes, []).append(place)
    groups = [part for places in together.values() for part in _separated(places, resizable)]

    leading = [place for place in history if place[1] == 0]
    # torch's recurrent and attention layers take the sequence first by default, and their owner may pass that on.
    sequence_first = first[0].ndim == 3 and any(getattr(m, "batch_first", True) is False for m in module.modules())
    if sequence_first:
        leading.insert(0 if getattr(module, "batch_first", True) is False else 1, (0, 1))
    for start in leading:
        taken = {place for group in groups for place in group}
        if start not in taken:
            alike = [place for place in history if place not in taken and history[place] == history[start]]
            others = [place for place in alike if place[0] > start[0]] if start[0] == leading[0][0] else []
            groups.extend(itertools.islice(filter(resizable, _batch_guesses(start, others)), 1))

    def name(places: Places) -> str:
        return "batch" if leading[0] in places else f"{names[places[0][0]]}_axis{places[0][1]}"

    return {name(places): places for places in sorted(groups)}


def _separated(places: Places, resizable: Callable[[Places], bool]) -> list[Places]:
    """Height and width vary together in square images, and are still two axes."""
    parts = [[place for place in places if place[1] == axis] for axis in sorted({axis for _, axis in places})]
    return parts if len(parts) > 1 and all(map(resizable, parts)) else [places]


def _batch_guesses(start: tuple[int, int], others: Places) -> list[Places]:
    """Axis 0 of every input first. An LSTM's state has its batch on axis 1, and a table has none."""
    choices = [[*places, None] for _, places in itertools.groupby(others, key=lambda place: place[0])]
    guesses = itertools.islice(itertools.product(*choices), MAX_BATCH_GUESSES)
    return [[start, *(place for place in guess if place)] for guess in guesses]
