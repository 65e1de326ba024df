"""Resizing, one axis at a time. Places are worked out in float32 as ONNX Runtime does, so that ties fall its way."""

from typing import Any

import numpy as np

from hotlap.native.kernels.lookup import Blend
from hotlap.native.lowering import Loader, Traced, floats
from hotlap.native.trace import Tensor, Trace
from hotlap.native.views import Unsupported, View

_HALF, _TIE = np.float32(0.5), 1e-6
PLACES: dict[str, Any] = {
    "asymmetric": lambda at, scale, old: at / scale,
    "half_pixel": lambda at, scale, old: (at + _HALF) / scale - _HALF,
    "pytorch_half_pixel": lambda at, scale, old: ((at + _HALF) / scale - _HALF) * (len(at) > 1),
    "tf_half_pixel_for_nn": lambda at, scale, old: (at + _HALF) / scale,
    "align_corners": lambda at, scale, old: at * (old - 1) / max(len(at) - 1, 1),
}
_INTERPOLATED = {
    ("linear", 2): [{0, 1}], ("linear", 3): [{0, 1, 2}], ("linear", 4): [{2, 3}, {1, 2}], ("linear", 5): [{2, 3, 4}],
    ("cubic", 2): [{0, 1}], ("cubic", 4): [{2, 3}],
}  # fmt: skip
"""By mode and rank, the axes that may be resized together."""
_NEAREST: dict[str, Any] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.floor(x) + (x - np.floor(x) - _HALF > _TIE),
    "round_prefer_ceil": lambda x: np.floor(x) + (x - np.floor(x) - _HALF >= -_TIE),
}


def resize_node(load: Loader, mode: str, places: str, rounding: str, sharpness: float, axes: list[int]) -> Traced:
    """`sharpness` is the cubic kernel's coefficient. The node's inputs are the tensor, and its scales or its sizes."""
    place_of, nearest = PLACES[places], _NEAREST[rounding]

    def taps(old: int, new: int, scale: np.float32) -> tuple[np.ndarray, np.ndarray | None]:
        at = place_of(np.arange(new, dtype=np.float32), scale, old)[:, None]
        if mode == "nearest":
            return nearest(at), None
        at, reach = (at.clip(0, old - 1), [0, 1]) if mode == "linear" else (at, [-1, 0, 1, 2])
        far = np.abs(at - (picks := np.floor(at) + reach))
        near, outer = (
            ((sharpness + 2) * far - sharpness - 3) * far**2 + 1,
            (((far - 5) * far + 8) * far - 4) * sharpness,
        )
        return picks, 1 - far if mode == "linear" else np.where(far <= 1, near, outer)

    def traced(trace: Trace, x: Tensor, scales: Any = None, sizes: Any = None) -> View:
        view = floats(trace, x, 1)
        given = sizes if (has_sizes := sizes is not None and sizes.size > 0) else scales
        named = [axis % view.ndim for axis in axes] or range(view.ndim)
        if (
            not isinstance(given, np.ndarray)
            or given.shape != (len(named),)
            or not (given > 0).all() & (given < 1e9).all()
        ):
            raise Unsupported("a tensor is resized to nothing, or by what depends on the inputs' values")
        olds = np.array([view.shape[axis] for axis in named], np.float32)
        news, factors = (given, given.astype(np.float32) / olds) if has_sizes else (np.trunc(given * olds), given)
        changed = [(axis, int(new), scale) for axis, new, scale in zip(named, news, factors, strict=True) if scale != 1]
        if places == "tf_half_pixel_for_nn" and (mode, rounding) != ("nearest", "floor"):
            raise Unsupported("runtimes differ on whether an axis that keeps its size is shifted")
        moved = {axis for axis, _, _ in changed}
        if mode != "nearest" and not any(moved <= axes for axes in _INTERPOLATED.get((mode, view.ndim), ())):
            raise Unsupported("runtimes differ on interpolating along these axes")
        for axis, new, scale in changed[::-1] if (news != olds).any() else ():
            view = _blended(trace, view, axis, *taps(view.shape[axis], new, scale))
        return view

    return traced


def _blended(trace: Trace, view: View, axis: int, picks: np.ndarray, weights: np.ndarray | None) -> View:
    order, shape = view.layout or list(range(view.ndim)), list(view.shape)
    source, at = trace.contiguous(view.transposed(order)), order.index(axis)
    shape[axis], outer = len(picks), int(np.prod(source.shape[:at]))
    result, listed = View.new("float32", shape, order), picks.clip(0, view.shape[axis] - 1).astype(np.int64)
    inner = source.size // outer // view.shape[axis]
    inputs = [trace.reshaped(source, (outer, view.shape[axis], inner)), trace.view(listed)]
    inputs += [] if weights is None else [trace.view(weights.astype(np.float32))]
    trace.add(Blend(inputs, trace.reshaped(result.transposed(order), (outer, len(picks), inner))))
    return result
