"""Estimators in NumPy, on the host."""

import numpy as np


def binned(layer: np.ndarray, labels: np.ndarray, width: float) -> np.ndarray:
    """I(X;F) and I(Y;F) in bits, from `np.unique` on rows of 16-bit codes."""

    def entropy(counts: np.ndarray) -> float:
        shares = counts[counts > 0] / counts.sum()
        return -(shares * np.log2(shares)).sum()

    codes = np.floor(layer / width).astype(np.int16)
    rows = codes.view(np.dtype((np.void, codes.strides[0]))).ravel()
    _, groups, counts = np.unique(rows, return_inverse=True, return_counts=True)
    joint = np.bincount(groups * (labels.max() + 1) + labels)
    i_x = entropy(counts)
    return np.array([i_x, i_x + entropy(np.bincount(labels)) - entropy(joint)])
