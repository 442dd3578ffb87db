"""Estimators in NumPy, SciPy and scikit-learn, on the host."""

from collections.abc import Callable

import numpy as np
from scipy import spatial, special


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


def ksg(a: np.ndarray, b: np.ndarray, workers: int) -> np.ndarray:
    """In bits, with three neighbours."""
    sides, search = [x / x.std(axis=0) for x in (a, b)], {"p": np.inf, "workers": workers}
    joint = np.hstack(sides)
    radii = np.nextafter(spatial.cKDTree(joint).query(joint, [4], **search)[0][:, 0], 0)
    counts = [
        spatial.cKDTree(x).query_ball_point(x, radii, return_length=True, **search) for x in sides
    ]
    nats = special.digamma([3, len(a)]).sum() - special.digamma(counts).sum() / len(a)
    return np.array(nats / np.log(2))


def cross_validated_probe(layer: np.ndarray, labels: np.ndarray) -> Callable[[], object]:
    """Five folds along a path of ten penalties."""
    from sklearn import linear_model, preprocessing

    model = linear_model.LogisticRegressionCV(scoring="neg_log_loss", refit=False)
    return lambda: model.fit(preprocessing.scale(layer), labels)
