"""Rounding a weight matrix so that each rounding error is made up by the weights not yet rounded.

The method is GPTQ's (Frantar et al., 2022, arXiv:2210.17323), on the inputs' covariance.
"""

import numpy as np

_DAMPING = 0.05
_BATCH = 96
_PAIR_LIMIT = 128
"""Without an int8 dot product, x86 adds the products of two neighbouring inputs in 16 bits: 255 × 128 just fits.

Bounding each pair of weights of one sign keeps about 7.5 bits, where halving every weight would keep 7.
"""


def neighbours(rows: int, taps: int = 1) -> np.ndarray:
    """Each row's partner in a 16-bit sum: the same tap of the neighbouring channel, or -1."""
    channel, tap = np.divmod(np.arange(rows), taps)
    partners = (channel ^ 1) * taps + tap
    partners[partners >= rows] = -1
    return partners


def round_weights(
    weights: np.ndarray, blocks: list[slice], covariances: list[np.ndarray], partners: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Int8 codes for [inputs, outputs] weights, and a scale for each output.

    `partners` gives each row the one that it is added to in 16 bits, or -1; None where nothing can saturate.
    Without covariances, each weight goes to the nearest code.
    """
    scale = np.abs(weights).max(0) / 127
    if partners is not None:
        sums = np.abs(weights + weights[partners])[partners >= 0]
        scale = np.maximum(scale, sums.max(0, initial=0) / (_PAIR_LIMIT - 1))
    scale = np.where(scale > 0, scale, 1).astype(np.float32)
    targets = (weights / scale).astype(np.float32)
    if not covariances:
        return np.rint(targets).astype(np.int8), scale
    codes = np.zeros_like(targets)
    for block, covariance in zip(blocks, covariances, strict=True):
        order = np.argsort(-np.diag(covariance))  # the inputs that matter most go first, with most left to correct them
        _round_block(
            targets[block][order], order + block.start, _feedback(covariance[np.ix_(order, order)]), codes, partners
        )
    return codes.astype(np.int8), scale


def _feedback(covariance: np.ndarray) -> np.ndarray:
    """The unit upper triangle U of covariance = U D Uᵀ: column i says how earlier errors are made up at row i."""
    diagonal = np.diag(covariance).astype(np.float64)
    # Damped by each input's own variance too, since few samples overstate how well others can stand in for it.
    damped = covariance + np.diag(
        _DAMPING * (np.maximum(diagonal, 0) + np.median(diagonal)) + 1e-4 * diagonal.mean() + 1e-12
    )
    upper = np.linalg.cholesky(damped[::-1, ::-1])[::-1, ::-1]
    return (upper / np.diag(upper)).astype(np.float32)


def _round_block(
    targets: np.ndarray, rows: np.ndarray, feedback: np.ndarray, codes: np.ndarray, partners: np.ndarray | None
) -> None:
    errors, columns = np.zeros_like(targets), np.ascontiguousarray(feedback.T)
    for start in range(0, len(rows), _BATCH):
        end = min(start + _BATCH, len(rows))
        wanted = targets[start:end] + columns[start:end, :start] @ errors[:start]
        for at in range(start, end):
            code = np.rint(wanted[at - start] + columns[at, start:at] @ errors[start:at])
            np.minimum(np.maximum(code, -127, out=code), 127, out=code)
            if partners is not None and partners[rows[at]] >= 0:
                other = codes[partners[rows[at]]]  # zero until it is rounded, which then keeps the limit itself
                np.minimum(np.maximum(code, -_PAIR_LIMIT - other, out=code), _PAIR_LIMIT - other, out=code)
            codes[rows[at]] = code
            errors[at] = targets[at] - code
