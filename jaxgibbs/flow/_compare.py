"""Joining sweeps, and comparing their cells seed by seed."""

from __future__ import annotations

import json
import numbers
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxgibbs.flow import _names
from jaxgibbs.flow._files import FORMAT_VERSION

if TYPE_CHECKING:
    import xarray as xr


def combine(results: Mapping[Any, xr.Dataset], axis: str) -> xr.Dataset:
    """Joins sweeps along a new axis, for settings that a grid cannot hold, such as a width.

    The sweeps may differ in their seeds, steps, splits, layers and estimators. Each axis then has
    all of their labels, and a value that a sweep did not measure is NaN. A coordinate in which they
    differ, such as `width`, gains the new axis.

    Args:
        results: the sweeps, by their labels along the new axis. Those are numbers or strings.
        axis: the name of the new axis.

    Returns:
        A Dataset. Its coordinate `settings` holds each sweep's own settings as JSON, with its notes
        and versions. Its attributes keep only what all of them have in common.

    Examples:
        >>> import jax, optax
        >>> from jaxgibbs import datasets, flow, networks
        >>> train, _ = datasets.load("synthetic")
        >>> def sweep(hidden):
        ...     return flow.sweep(
        ...         jax.random.key(0), networks.mlp((hidden, 2)), train, seeds=2,
        ...         optimizer=optax.adam(0.01), epochs=9, batch_size=None, progress=False,
        ...     )
        >>> both = combine({8: sweep(8), 32: sweep(32)}, "hidden")
        >>> both.width.sel(layer="hidden_1").values.tolist()
        [8, 32]
    """
    import xarray as xr

    if not isinstance(results, Mapping) or not results or not isinstance(axis, str):
        raise TypeError('combine takes a dict and a name, as in combine({8: a, 32: b}, "hidden").')
    for label, result in results.items():
        if not isinstance(result, xr.Dataset) or "settings" not in result.attrs:
            raise TypeError(
                f"results[{label!r}] must be a Dataset from flow.sweep or flow.collect."
            )
        _names.require_free(axis, [*map(str, [*result.variables, *result.dims])], "the new axis")
    # An axis that one of them has lost to a selection comes back, with its one label.
    axes = list(dict.fromkeys(name for each in results.values() for name in each.dims))
    parts = [_with_own_settings(_with_axes(*each, axes, results)) for each in results.items()]
    # A probe's own axes have no labels, and may differ in length.
    parts = [
        each.assign_coords(
            {
                n: np.arange(size, dtype=np.int32)
                for n, size in each.sizes.items()
                if n not in each.coords
            }
        )
        for each in parts
    ]
    labels = {
        name: _merged([each[name].values for each in parts if name in each.coords]) for name in axes
    }
    parts = [
        each.reindex({n: v for n, v in labels.items() if n in each.dims}, fill_value=_ABSENT)
        for each in parts
    ]
    coordinates = dict.fromkeys(n for each in parts for n in each.coords if n not in labels)
    joined = xr.concat(
        [each.reset_coords() for each in parts],
        axis,
        data_vars="all",
        join="exact",
        fill_value=_ABSENT,
    ).set_coords(coordinates)
    for name in coordinates.keys() - {"settings"}:
        joined.coords[name] = _without(joined[name].variable, axis)
    common = {
        name: json.dumps(_common([json.loads(each.attrs[name]) for each in parts]))
        for name in ("settings", "versions")
    }
    joined.attrs = {"format_version": np.int32(FORMAT_VERSION), **common}
    return joined.assign_coords({axis: _labels(list(results))})


def compare(
    values: xr.DataArray, axis: str, *, reference: Any = None, confidence: float = 0.95
) -> xr.Dataset:
    """Each label's mean difference from a reference, paired by seed, with a confidence interval.

    With `d_i` the difference for seed `i`, and `s` their standard deviation over `n` seeds:

        difference = mean_i d_i        interval = difference +- t s / sqrt(n)

    Here `t` is Student's quantile for `n - 1` degrees of freedom. Pairing removes the luck that a
    seed has in both cells. Each interval stands alone, with no correction for making several, and
    covers the seeds' randomness but not the data's.

    Args:
        values: one variable of a result, such as `result.accuracy.isel(step=-1)`. Axes other than
            `seed` and `axis` are kept.
        axis: the axis to compare along, such as a grid's, or `"split"`.
        reference: the label that the others are compared with; the default is the first.
        confidence: the probability that an interval covers the true mean difference.

    Returns:
        A Dataset of `difference`, the interval's `low` and `high`, and the number of `pairs`. A
        seed that is NaN on either side, as after diverging, is left out of that comparison. With
        fewer than two pairs, the interval is NaN.

    Examples:
        >>> import xarray as xr
        >>> accuracy = xr.DataArray(
        ...     [[0.80, 0.90, 0.70], [0.82, 0.93, 0.71]], {"rate": [0.1, 0.2], "seed": [0, 1, 2]}
        ... )
        >>> found = compare(accuracy, "rate").sel(rate=0.2)
        >>> [round(found[name].item(), 3) for name in ("difference", "low", "high")]
        [0.02, -0.005, 0.045]
    """
    import xarray as xr
    from scipy import stats

    if not isinstance(values, xr.DataArray):
        raise TypeError(
            "compare takes one variable, as in compare(result.accuracy.isel(step=-1), axis), "
            f"but was given a {type(values).__name__}."
        )
    if "seed" not in values.dims:
        raise ValueError("The values have no seed axis to pair by. Compare before taking a mean.")
    if axis == "seed" or axis not in values.dims:
        others = [name for name in values.dims if name != "seed"]
        raise ValueError(f"axis must be one of {others}, but is {axis!r}.")
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must lie between 0 and 1, as 0.95 does, but is {confidence}.")
    labels = values[axis].values.tolist()
    reference = labels[0] if reference is None else reference
    if reference not in labels:
        raise ValueError(f"The axis {axis!r} has no label {reference!r}; it has {labels}.")
    values = values.astype(float).reset_coords(drop=True)
    gaps = values - values.isel({axis: labels.index(reference)}, drop=True)
    pairs = gaps.count("seed")
    mean = gaps.sum("seed") / pairs.where(pairs > 0)
    freedom = (pairs - 1).where(pairs > 1)
    error = (((gaps - mean) ** 2).sum("seed") / freedom / pairs) ** 0.5
    reach = error * freedom.copy(data=stats.t.ppf((1 + confidence) / 2, freedom))
    found = {"difference": mean, "low": mean - reach, "high": mean + reach, "pairs": pairs}
    attrs = {"reference": reference, "confidence": confidence}
    return xr.Dataset({name: each.drop_attrs() for name, each in found.items()}, attrs=attrs)


_ABSENT = dict.fromkeys(_names.FLAGS, False)


def _with_axes(label: Any, result: xr.Dataset, axes: list[Any], results: Any) -> xr.Dataset:
    for name in (name for name in axes if name not in result.dims):
        having = next(each for each in results.values() if name in each.dims)
        along = [v for v in result.variables if v in having.variables and name in having[v].dims]
        if along and name not in result.coords:
            raise ValueError(
                f"results[{label!r}] lacks the axis {name!r}, which another has. Say where it "
                f"lies on that axis, with assign_coords({name}=...)."
            )
        if along:
            changed = {v: result[v].variable.set_dims({name: 1, **result[v].sizes}) for v in along}
            own = {name: changed.pop(name)}
            result = result.drop_vars(name).assign(changed).assign_coords(own)
    return result


def _with_own_settings(result: xr.Dataset) -> xr.Dataset:
    if "settings" in result.coords:
        return result
    own = json.loads(result.attrs["settings"]) | {"versions": json.loads(result.attrs["versions"])}
    return result.assign_coords(settings=np.array(json.dumps(own), object))


def _merged(each_ones: Sequence[np.ndarray]) -> np.ndarray:
    """All labels. Numbers are sorted if they differ, and names keep the order that each has."""
    if all(np.array_equal(each, each_ones[0]) for each in each_ones):
        return each_ones[0]
    if each_ones[0].dtype.kind in "iuf":
        return np.unique(np.concatenate(each_ones))
    merged: list[Any] = []
    for labels in each_ones:
        place = len(merged)
        for label in reversed(labels.tolist()):
            if label not in merged:
                merged.insert(place, label)
            place = merged.index(label)
    return np.array(merged, object)


def _without(coordinate: xr.Variable, axis: str) -> xr.Variable:
    """The coordinate less that axis, if all sweeps that have a value agree on it."""
    if coordinate.dtype.kind not in "iuf":
        first = coordinate.isel({axis: 0})
        return first if coordinate.broadcast_equals(first) else coordinate
    low, high = (coordinate.reduce(end.reduce, axis, keep_attrs=True) for end in (np.fmin, np.fmax))
    return low if low.equals(high) else coordinate


def _common(settings: list[Any]) -> dict[str, Any]:
    shared = {}
    for name, value in settings[0].items():
        theirs = [each.get(name, ...) for each in settings]
        if all(each == value for each in theirs):
            shared[name] = value
        elif all(isinstance(each, dict) for each in theirs):
            shared[name] = _common(theirs)
    return shared


def _labels(labels: list[Any]) -> np.ndarray:
    """In the dtypes that NetCDF gives back."""
    if all(isinstance(label, str) for label in labels):
        return np.array(labels, object)
    if not all(isinstance(label, numbers.Real) for label in labels):
        raise TypeError(f"The labels must be all numbers or all strings, but are {labels}.")
    values = np.array(labels)
    return (
        values.astype(np.int32)
        if values.dtype.kind == "i" and abs(values).max() < 2**31
        else values
    )
