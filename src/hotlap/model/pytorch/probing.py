"""Trying a module on values and sizes that its samples do not have."""

import itertools
from collections.abc import Mapping
from typing import Any

from hotlap.model.pytorch.axes import Places, other_sizes, resized, varied
from hotlap.model.pytorch.eager import Eager
from hotlap.model.pytorch.interface import Tensors
from hotlap.model.pytorch.trees import Mismatch, Tree, describe, merge, tensors_in


class Prober:
    """Tries other inputs on the module, and widens the result's tree by the numbers that turn out to vary."""

    def __init__(self, eager: Eager, tree: Tree) -> None:
        self.eager, self.tree = eager, tree

    def result(self, inputs: Tensors) -> Any:
        result = self.eager.attempt(inputs)
        if result is not None:
            try:
                self.tree = merge(self.tree, describe(result))
            except Mismatch:
                return None
        return result

    def works(self, inputs: Tensors) -> bool:
        return self.result(inputs) is not None

    def case(self, inputs: Tensors, seed: int) -> tuple[Tensors, Any] | None:
        other_values = varied(inputs, seed)
        result = self.result(other_values)
        if result is not None and all(tensor.isfinite().all() for tensor in tensors_in(result)):
            return other_values, result
        result = self.result(inputs)
        return None if result is None else (inputs, result)

    def probes(self, first: Tensors, axes: Mapping[str, Places]) -> list[tuple[Tensors, Any]]:
        found = [self.case(first, 0)]
        all_changed = first
        for places in axes.values():
            size = first[places[0][0]].shape[places[0][1]]
            if not size:
                continue
            cases = (self.case(resized(first, places, other), other) for other in other_sizes(size))
            taken = list(itertools.islice(filter(None, cases), 2))
            found += taken
            if size > 1:  # 1 broadcasts and gets squeezed away, so it is a case of its own
                found.append(self.case(resized(first, places, 1), 1))
            if taken:
                all_changed = resized(all_changed, places, taken[-1][0][places[0][0]].shape[places[0][1]])
        if len(axes) > 1:
            found.append(self.case(all_changed, 2))
        return [case for case in found if case]
