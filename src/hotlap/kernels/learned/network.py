"""Small fully connected networks in NumPy.

They order GEMM configurations better than boosted trees do, run several times quicker, and need no library to load.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

# A step's rows as (groups, rows in a group), and the loss's gradient given the outputs for those rows.
Batch = tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]

# Products this small stay on one BLAS thread: waking others costs more, and far more on a busy machine.
_BLOCK_ROWS = 32
_PEAK_LEARNING_RATE = 0.02
_WARMUP_STEPS = 100
_WEIGHT_DECAY = 0.1


@dataclass(frozen=True)
class Ensemble:
    """The mean of several networks. Inputs are held to the training range, so that far-off problems stay sane."""

    scaling: np.ndarray  # four rows: each feature's least and greatest value, mean, and 1 / deviation
    layers: list[np.ndarray]  # weights (members, inputs, outputs) and biases (members, 1, outputs), in turn

    def __call__(self, features: np.ndarray) -> np.ndarray:
        if len(features) > 4096:
            return np.concatenate([self(features[at : at + 4096]) for at in range(0, len(features), 4096)])
        rows, width = features.shape
        # One block size for any number of rows, so that a row's result does not depend on its neighbours.
        padded = np.zeros((-(-rows // _BLOCK_ROWS) * _BLOCK_ROWS, width), np.float32)
        padded[:rows] = _scaled(features, self.scaling)
        x = padded.reshape(-1, 1, _BLOCK_ROWS, width)
        for at in range(0, len(self.layers), 2):
            x = x @ self.layers[at]
            x += self.layers[at + 1]
            if at + 2 < len(self.layers):
                x /= _inverse_gate(x)
        return x.sum(axis=1, dtype=np.float64).reshape(len(padded), -1)[:rows] / x.shape[1]

    def arrays(self) -> list[np.ndarray]:
        return [self.scaling, *self.layers]


def fit_ensemble(
    features: np.ndarray,
    draw: Callable[[np.random.Generator], Batch],
    *,
    hidden: tuple[int, ...],
    steps: int,
    members: int,
    outputs: int = 1,
) -> Ensemble:
    deviation = features.std(axis=0, dtype=np.float64)
    inverse = np.divide(1, deviation, out=np.zeros_like(deviation), where=deviation > 1e-6)
    mean = features.mean(axis=0, dtype=np.float64)
    scaling = np.array([features.min(axis=0), features.max(axis=0), mean, inverse], np.float32)
    scaled, widths = _scaled(features, scaling), (features.shape[1], *hidden, outputs)
    networks = [_fit(scaled, draw, widths, steps, np.random.default_rng(seed)) for seed in range(members)]
    return Ensemble(scaling, [np.stack(parts) for parts in zip(*networks, strict=True)])


def fit_regression(features: np.ndarray, targets: np.ndarray, *, members: int, steps: int) -> Ensemble:
    """Fit targets of shape (rows, outputs), which are logarithms, robustly to outliers."""
    centre, spread = targets.mean(axis=0), np.maximum(targets.std(axis=0), 1e-3)
    wanted = ((targets - centre) / spread).astype(np.float32)

    def draw(random: np.random.Generator) -> Batch:
        rows = random.integers(len(features), size=(2, 48))
        return rows, lambda outputs: np.clip((outputs - wanted[rows]) / 0.2, -1, 1) / rows.size

    fitted = fit_ensemble(features, draw, hidden=(32, 32), steps=steps, members=members, outputs=targets.shape[1])
    weights, bias = fitted.layers[-2] * spread, fitted.layers[-1] * spread + centre
    return Ensemble(fitted.scaling, [*fitted.layers[:-2], weights.astype(np.float32), bias.astype(np.float32)])


def _inverse_gate(x: np.ndarray) -> np.ndarray:
    """(1 + e^-2x) / 2. The cap keeps both it and its inverse normal numbers."""
    result = x * -2
    np.minimum(result, 30, out=result)
    np.exp(result, out=result)
    result += 1
    result *= 0.5
    return result


def _scaled(features: np.ndarray, scaling: np.ndarray) -> np.ndarray:
    scaled = np.maximum(features, scaling[0], dtype=np.float32)
    np.minimum(scaled, scaling[1], out=scaled)
    scaled -= scaling[2]
    scaled *= scaling[3]
    return scaled


def _fit(
    features: np.ndarray,
    draw: Callable[[np.random.Generator], Batch],
    widths: tuple[int, ...],
    steps: int,
    random: np.random.Generator,
) -> list[np.ndarray]:
    """AdamW on a network whose activation is SiLU of 2x."""
    layers: list[np.ndarray] = []
    for inputs, outputs in itertools.pairwise(widths):
        weights = random.normal(scale=0.5 / np.sqrt(inputs), size=(inputs, outputs))
        layers += [weights.astype(np.float32), np.zeros((1, outputs), np.float32)]
    layers[-2] *= 0.5
    means, squares = [np.zeros_like(layer) for layer in layers], [np.zeros_like(layer) for layer in layers]
    for step in range(1, steps + 1):
        rows, loss_gradient = draw(random)
        rate = _PEAK_LEARNING_RATE * min(step / _WARMUP_STEPS, 1 - step / steps)
        for at, gradient in enumerate(_gradients(layers, features[rows], loss_gradient)):
            means[at] += 0.1 * (gradient - means[at])
            squares[at] += 0.01 * (gradient * gradient - squares[at])
            layers[at] *= 1 - rate * _WEIGHT_DECAY
            own_rate = rate if at >= len(layers) - 2 else rate / 2  # the activation doubles its input
            layers[at] -= own_rate * means[at] / (np.sqrt(squares[at] / (1 - 0.99**step)) + 1e-8)
    return layers


def _gradients(
    layers: list[np.ndarray], x: np.ndarray, loss_gradient: Callable[[np.ndarray], np.ndarray]
) -> list[np.ndarray]:
    inputs, slopes = [x], []
    for at in range(0, len(layers) - 2, 2):
        z = inputs[-1] @ layers[at]
        z += layers[at + 1]
        gate = 1 / _inverse_gate(z)
        z *= gate
        slope = 2 - gate
        slope *= z
        slope += gate
        inputs.append(z)
        slopes.append(slope)
    back = loss_gradient(inputs[-1] @ layers[-2] + layers[-1]).astype(np.float32)
    gradients: list[np.ndarray] = []
    for depth in reversed(range(len(inputs))):
        weight_gradient = (inputs[depth].transpose(0, 2, 1) @ back).sum(axis=0)
        gradients[:0] = [weight_gradient, back.sum(axis=0).sum(axis=0, keepdims=True)]
        if depth:
            weights = np.ascontiguousarray(layers[2 * depth].T)
            back = back * weights if len(weights) == 1 else back @ weights
            back *= slopes[depth - 1]
    return gradients
