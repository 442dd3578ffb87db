"""The estimators and diagnostics as their formulas read: slow, in float64, by NumPy and SciPy."""

import collections

import numpy as np
from scipy import special, stats
from scipy.spatial import distance


def by_class(entropy, layer, labels):
    """I(X;F), I(Y;F) and their difference, from a function that gives I(X;F)."""
    layer, labels = np.asarray(layer, np.float64), np.asarray(labels)
    within = sum(np.mean(labels == y) * entropy(layer[labels == y]) for y in np.unique(labels))
    return np.array([entropy(layer), entropy(layer) - within, within])


def counted(codes, labels):
    def entropy(rows):
        return stats.entropy(list(collections.Counter(map(tuple, rows)).values()), base=2)

    return by_class(entropy, codes, labels)


def binned(layer, labels, bins=30):
    layer = np.asarray(layer, np.float64)
    return counted(
        np.digitize(layer, np.linspace(layer.min(), layer.max(), bins + 1)[1:-1]), labels
    )


def adaptive_binned(layer, labels, bins=30):
    layer = np.asarray(layer, np.float64)
    return counted(
        np.digitize(layer, np.quantile(np.unique(layer), np.arange(1, bins) / bins)), labels
    )


def kde(layer, labels, variance):
    def entropy(rows):
        exponents = -distance.cdist(rows, rows, "sqeuclidean") / (2 * variance)
        return np.log2(len(rows)) - special.logsumexp(exponents, axis=1).mean() / np.log(2)

    return by_class(entropy, layer, labels)


def noisy_channel(layer, labels, variance):
    """By quadrature, for one or two units."""

    def entropy(rows):
        axis, step = np.linspace(rows.min() - 2.5, rows.max() + 2.5, 150, retstep=True)
        grid = np.stack(np.meshgrid(*[axis] * rows.shape[1]), axis=-1).reshape(-1, rows.shape[1])
        noise = stats.multivariate_normal(np.zeros(rows.shape[1]), variance)
        density = np.mean([noise.pdf(grid - row) for row in rows], axis=0)
        return (special.entr(density).sum() * step ** rows.shape[1] - noise.entropy()) / np.log(2)

    return by_class(entropy, layer, labels)


def matrix_renyi(layer, labels, order=1, width=None):
    def entropy(matrix):
        spectrum = np.linalg.eigvalsh(matrix / np.trace(matrix))
        spectrum = spectrum[spectrum > 1e-14]
        if order == 1:
            return stats.entropy(spectrum, base=2)
        return np.log2((spectrum**order).sum()) / (1 - order)

    distances = distance.pdist(np.asarray(layer, np.float64))
    a = np.exp(-(distance.squareform(distances / (width or np.median(distances))) ** 2))
    b = np.equal.outer(labels, labels).astype(float)
    i_y = entropy(a) + entropy(b) - entropy(a * b)
    return np.array([entropy(a), i_y, entropy(a) - i_y])


def correlations(layer, labels, transform=lambda r: r):
    i, j = np.triu_indices(len(layer), 1)
    pairs, same = (
        transform(np.corrcoef(np.asarray(layer, np.float64))[i, j]),
        labels[i] == labels[j],
    )
    return np.array([pairs[same].mean(), pairs[~same].mean()])


def reference_problem():
    """The layer on which the field's own programs were run."""
    i = np.arange(200)
    y = i % 7 % 3
    return np.tanh(np.sin(np.outer(i + 1, [1, 2.3, 3.7])) + 0.8 * (y[:, None] - 1)), y
