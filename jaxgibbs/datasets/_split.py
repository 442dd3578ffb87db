"""The form in which every reader returns its data."""

import os

import numpy as np

Split = tuple[np.ndarray, np.ndarray]
"""Inputs and labels, each with one row per example."""
PathLike = str | os.PathLike[str]


def scale_pixels(x: np.ndarray) -> np.ndarray:
    """Bytes become float32 in [0, 1]; other dtypes are left alone."""
    return np.divide(x, 255, dtype=np.float32) if x.dtype == np.uint8 else x
