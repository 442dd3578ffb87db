"""The synthetic images of Lan & Barner, section 6.1."""

import jax
import numpy as np

from jaxgibbs._core import _checks
from jaxgibbs.datasets._split import Split

_SIDE = 32
_COPIES = 64
_NOISE_VARIANCE = 0.1


def synthetic(key: jax.Array) -> Split:
    """256 noisy images of one ramp in four orientations, in two classes.

    The orientation carries 2 bits and the label 1 bit. Image `i` has orientation `i % 4` and
    label `i % 2`. The paper shows its ramp only as a picture, so the formula is ours.

    Args:
        key: draws the noise, of variance 0.1, that is added before each image is standardised.

    Returns:
        Images of shape (256, 32, 32, 1), each with mean 0 and variance 1, and their labels.

    Examples:
        >>> x, y = synthetic(jax.random.key(0))
        >>> x.shape, y[:4].tolist()
        ((256, 32, 32, 1), [0, 1, 0, 1])
    """
    row, column = np.indices((_SIDE, _SIDE))
    ramp = _SIDE * np.minimum(row, column) / (_SIDE - np.abs(row - column))
    clean = np.tile([ramp, ramp[::-1, ::-1], ramp[:, ::-1], ramp[::-1]], (_COPIES, 1, 1))
    noise = np.asarray(jax.random.normal(_checks.single_key(key), clean.shape, np.float32))
    images = clean + np.sqrt(_NOISE_VARIANCE) * noise
    images -= images.mean(axis=(1, 2), keepdims=True)
    images /= images.std(axis=(1, 2), keepdims=True)
    return images[..., None].astype(np.float32), np.arange(len(images), dtype=np.int32) % 2
