"""Estimators in NumPy, tuned and as usually written. Each returns I(X;F) and I(Y;F) in bits."""

import numpy as np
from scipy import special

TILE_ROWS = 512


def entropy(weights: np.ndarray) -> np.ndarray:
    shares = weights / weights.sum(axis=-1, keepdims=True)
    return -(shares * np.log2(np.where(shares > 0, shares, 1))).sum(axis=-1)


def gibbs_plain(layer: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """The formula, by SciPy's softmax."""
    probs = special.softmax(layer, axis=1)
    pooled = entropy(probs.mean(axis=0))
    table = np.array([probs[labels == y].mean(axis=0) for y in range(labels.max() + 1)])
    own = special.entr(probs).sum(axis=1).mean() / np.log(2)
    return pooled - own, pooled - np.bincount(labels) @ entropy(table) / len(labels)


def gibbs_tuned(layer: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    shifted = layer - layer.max(axis=1, keepdims=True)
    weights = np.exp(shifted)
    partition = weights.sum(axis=1)
    own = np.log(partition) - np.einsum("ij,ij->i", weights, shifted) / partition
    one_hot = np.eye(labels.max() + 1, dtype=layer.dtype)[labels]
    table = (one_hot / partition[:, None]).T @ weights
    pooled = entropy(table.sum(axis=0))
    return pooled - own.mean() / np.log(2), pooled - one_hot.mean(axis=0) @ entropy(table)


def binned(layer: np.ndarray, labels: np.ndarray, width: float) -> tuple[float, float]:
    codes = np.floor(layer / width).astype(np.int16)
    rows = codes.view(np.dtype((np.void, codes.strides[0]))).ravel()
    _, groups, counts = np.unique(rows, return_inverse=True, return_counts=True)
    joint = np.bincount(groups * (labels.max() + 1) + labels)
    return entropy(counts), entropy(counts) + entropy(np.bincount(labels)) - entropy(joint)


def kde_tiled(
    layer: np.ndarray, labels: np.ndarray, variance: float, dtype: type
) -> tuple[float, float]:
    """By products, over half the pairs, in place, in tiles that stay in cache."""
    rows = (layer - layer.mean(axis=0, dtype=dtype)) / dtype(np.sqrt(variance))
    halves = (rows * rows).sum(axis=1) / 2
    one_hot = np.eye(labels.max() + 1, dtype=dtype)[labels]
    sums = np.zeros_like(one_hot)
    tiles = [slice(start, start + TILE_ROWS) for start in range(0, len(rows), TILE_ROWS)]
    for index, first in enumerate(tiles):
        for second in tiles[index:]:
            kernel = rows[first] @ rows[second].T
            kernel -= halves[first, None]
            kernel -= halves[second]
            # Terms that would underflow are slow, and count for nothing.
            np.exp(np.maximum(kernel, -60, out=kernel), out=kernel)
            sums[first] += kernel @ one_hot[second]
            if second != first:
                sums[second] += kernel.T @ one_hot[first]
    return from_sums(sums, labels)


def kde_blocked(layer: np.ndarray, labels: np.ndarray, variance: float) -> tuple[float, float]:
    """The usual way: by products in float64, for one block of rows at a time."""
    rows = layer.astype(np.float64)
    squares, one_hot = (rows * rows).sum(axis=1), np.eye(labels.max() + 1)[labels]
    sums = []
    for start in range(0, len(rows), TILE_ROWS):
        block = slice(start, start + TILE_ROWS)
        distances = squares[block, None] + squares - 2 * rows[block] @ rows.T
        sums.append(np.exp(distances / (-2 * variance)) @ one_hot)
    return from_sums(np.concatenate(sums), labels)


def from_sums(by_class: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    i_x = -np.log2(by_class.sum(axis=1, dtype=float) / len(labels)).mean()
    own = by_class[np.arange(len(labels)), labels] / np.bincount(labels)[labels]
    return i_x, i_x + np.log2(own).mean()
