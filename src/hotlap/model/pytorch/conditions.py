"""The Python conditions that a trace passed through. A graph keeps only the branch that was taken."""

import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from hotlap.model.pytorch.interface import Tensors

_LEAVE_TORCH = {"__bool__", "__int__", "__float__", "__complex__", "__index__", "__contains__", "__array__"}
_LEAVE_TORCH |= {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"}
_READ_ONLY_SHAPES = {
    "__len__",
    "size",
    "numel",
    "nelement",
    "stride",
    "new_zeros",
    "new_ones",
    "new_empty",
    "new_tensor",
}
_READ_ONLY_SHAPES |= {"zeros_like", "ones_like", "empty_like", "rand_like", "randn_like"}
_TAKE_TYPE_FROM_OTHER = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parent))
_RELAYS = (Path(__file__).name, "overrides.py", "_tensor.py")


def in_users_code(filename: str) -> bool:
    return not filename.startswith(tuple(library + separator for library in _LIBRARIES for separator in "/\\"))


def place_of(frames: Sequence[traceback.FrameSummary]) -> str | None:
    """The innermost line that belongs to the module, not to torch."""
    own = [frame for frame in frames if in_users_code(frame.filename)]
    return f"{Path(own[-1].filename).name}:{own[-1].lineno}" if own else None


class ValueWatch(TorchFunctionMode):
    """Notes the first places where a value computed from the inputs, and where a size, becomes a Python value.

    The tracer holds sizes in tensors too, and its own warning does not tell the two apart.
    """

    def __init__(self, inputs: Tensors) -> None:
        super().__init__()
        self.value_at: str | None = None
        self.size_at: str | None = None
        self._derived = WeakTensorKeyDictionary()
        for tensor in inputs:
            self._derived[tensor] = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if (name in _LEAVE_TORCH or name == "__len__") and not self.size_at:
            # torch's own layers only check sizes; they do not branch on them.
            caller = next(f for f in reversed(traceback.extract_stack()) if Path(f.filename).name not in _RELAYS)
            self.size_at = place_of([caller])
        if name in _READ_ONLY_SHAPES or isinstance(result, torch.Size):
            return result
        read = tree_leaves(args[:1] if name in _TAKE_TYPE_FROM_OTHER else (args, kwargs))
        if not any(isinstance(leaf, torch.Tensor) and leaf in self._derived for leaf in read):
            return result
        if name in _LEAVE_TORCH and not self.value_at:
            self.value_at = place_of(traceback.extract_stack()) or "an unknown place"
        written = args[0] if name == "__setitem__" else result
        for leaf in tree_leaves(written):
            if isinstance(leaf, torch.Tensor):
                self._derived[leaf] = True
                if args and leaf is args[0] and leaf._base is not None:  # written through a view
                    self._derived[leaf._base] = True
        return result
