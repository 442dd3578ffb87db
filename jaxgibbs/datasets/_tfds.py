"""Prepared tensorflow-datasets sources as arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxgibbs._core import _memory
from jaxgibbs.datasets._split import Split, scale_pixels


def from_tfds(source: Any, *, features: tuple[str, str] | None = None) -> Split:
    """Reads one split of a prepared TFDS data source into arrays.

    Args:
        source: what `tfds.data_source(name, split="train")` returns, or any other sequence of
            dictionaries.
        features: the names of the input and the label. By default the data set's own supervised
            pair, or else `("image", "label")`.

    Returns:
        `(x, y)`. Inputs that are bytes are scaled to [0, 1].

    Examples:
        >>> source = [{"image": np.full((2, 2, 1), 255, np.uint8), "label": 7}]
        >>> x, y = from_tfds(source)
        >>> x.shape, float(x.max()), y.tolist()
        ((1, 2, 2, 1), 1.0, [7])
    """
    if isinstance(source, Mapping):
        raise TypeError(f"source holds the splits {list(source)}. Pass one of them.")
    if len(source) == 0:
        raise ValueError("source holds no examples.")
    supervised = getattr(getattr(source, "dataset_info", None), "supervised_keys", None)
    features = features or supervised or ("image", "label")
    first = source[0]
    if len(features) != 2 or any(name not in list(first) for name in features):
        raise ValueError(
            f"features must name an input and a label among {list(first)}, but is {features}."
        )
    input_name, label_name = features
    if isinstance(first[input_name], Mapping):
        raise ValueError(f"Feature {input_name!r} is a dictionary, but inputs must be one array.")
    sample = np.asarray(first[input_name])
    _memory.require(
        len(source) * (sample.nbytes + 4 * sample.size * (sample.dtype == np.uint8)),
        "This source",
        'Take a part of it, as in split="train[:10%]".',
    )
    x, y = np.empty((len(source), *sample.shape), sample.dtype), []
    for index in range(len(source)):
        example = source[index]
        row = np.asarray(example[input_name])
        if (row.shape, row.dtype) != (sample.shape, sample.dtype):
            raise ValueError(
                f"Feature {input_name!r} is {sample.dtype} of shape {sample.shape} in example 0, "
                f"but {row.dtype} of shape {row.shape} in example {index}. Make them alike first."
            )
        x[index] = row
        y.append(example[label_name])
    return scale_pixels(x, x.max()), np.asarray(y)
