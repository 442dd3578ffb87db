"""A user's splits as checked arrays: inputs, targets, and the classes to measure against."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np

from jaxgibbs import datasets
from jaxgibbs._core import _checks, _examples, _labels, _rows
from jaxgibbs._training import _likelihood
from jaxgibbs.datasets._stream import each_batch
from jaxgibbs.flow._split import Split
from jaxgibbs.networks import Network, Variables
from jaxgibbs.networks._network import layer_shapes

# The number that an ignored string label becomes.
_IGNORED = -100


class Reader:
    """Reads all splits of one call alike. The first of `sources` sets the inputs' form.

    Attributes:
        x: the first split's inputs, or those of its first batch.
        names: the sorted string labels, if the labels are strings.
        positions: how many axes after the first run over positions.
        has_classes: whether any measured split has some.
    """

    def __init__(
        self,
        net: Network,
        init: Callable[[Any], Variables],
        likelihood: Any,
        ignore_label: Any,
        sources: Sequence[tuple[str, Any]],
        measured: Sequence[tuple[str, Any]],
    ) -> None:
        self.net, self._ignore_label = net, ignore_label
        self.likelihood = _chosen_likelihood(likelihood, ignore_label)
        self._known_shapes: dict[Any, dict[str, tuple[int, ...]]] = {}
        self._name, self._like = sources[0][0], _parts(*sources[0])[0]
        self.x = None
        self.x = self._inputs(self._name, *_parts(*sources[0])[:2])
        self.variables = init(self.x)
        self.names = self._string_labels(sources)
        if self.names is not None and not isinstance(ignore_label, str | None):
            raise TypeError(
                f"The labels are strings, so ignore_label={ignore_label} must be one too."
            )
        self._classes: dict[str, np.ndarray] = {}
        levels = {name: self._level(name, data) for name, data in measured}
        found = set(levels.values()) - {None}
        if len(found) > 1:
            raise ValueError(
                "The splits must all be measured by example or all by position, but their classes "
                f"have these numbers of position axes: {levels}. Give each the same third array."
            )
        self.has_classes, self.positions = bool(found), max([0, *filter(None, found)])
        for name, data in measured:
            if _parts(name, data)[2] is not None:
                self._classes[name] = _distinct(_over(name, data, self._given_classes))

    def shapes(self, x: Any, name: str) -> dict[str, tuple[int, ...]]:
        """Of the layers, for these inputs."""
        key = tuple(_rows.by_path(_rows.shaped(x)).items())
        if key not in self._known_shapes:
            try:
                self._known_shapes[key] = shapes = layer_shapes(self.net, self.variables, x)
            except Exception as error:
                if _example_shapes(x) == _example_shapes(self.x):
                    raise
                raise ValueError(
                    f"{self.mismatch(x, name)}, and the network fails on it."
                ) from error
            if shapes["logits"][:1] != (_rows.count(x),):
                raise ValueError(
                    f"The logits have shape {shapes['logits']} for {_rows.count(x)} examples, but "
                    "need one row for each, as in (examples, classes)."
                )
        return self._known_shapes[key]

    def mismatch(self, x: Any, name: str) -> str:
        return (
            f"Each {name} input has shape {_example_shapes(x)}, but the first {self._name} input "
            f"has shape {_example_shapes(self.x)}"
        )

    def split(self, name: str, data: Any, *, streamed: bool, measured: bool) -> Split:
        """On the host. `data` is a whole split, or one batch of a stream."""
        x, y, given, shape = self._arrays(name, data)
        if not measured:
            return Split(x, y, None, None, 0, None, streamed)
        rows = shape[: 1 + self.positions]
        kept = self._kept_targets(y, rows)
        if given is None:
            if kept is None and self._ignore_label is not None:
                raise ValueError(
                    f"ignore_label cannot apply to the {name} targets, which are several arrays. "
                    "Mask them in your loss, or give the split a third array of classes."
                )
            num_classes = self.likelihood.num_classes(shape[1:])
            classes = self.likelihood.classes(y) if num_classes else np.zeros(rows, np.int32)
        else:
            labels, kept = self._given(name, y, given, shape)
            known = self._classes[name]
            classes = _places(known, labels.filled(known[0]), f"The {name} classes")
            num_classes = len(known)
        batch = Split(x, y, classes, kept, num_classes, None, streamed=True)
        return batch if streamed else batch.as_whole()

    def _inputs(self, name: str, x: Any, y: Any) -> Any:
        if x is self._like and self.x is not None:
            return self.x
        examples = _length(y)
        if type(x) in (list, tuple) and type(self.x) is type(x):
            examples = None  # a batch may have as many examples as there are arrays
        return _examples.checked_tree(x, examples, f"The {name} inputs", like=self._like)

    def _arrays(self, name: str, data: Any) -> tuple[Any, Any, Any, tuple[int, ...]]:
        """The inputs, the targets, the third array, and the shape of the outputs."""
        x, y, given = _parts(name, data)
        x = self._inputs(name, x, y)
        shape = self.shapes(x, name)["logits"]
        if self.names is not None:
            text = _plain(y, f"The {name} labels")
            ignored = self._is_ignored(text)
            y = _places(self.names, np.where(ignored, self.names[0], text), f"The {name} labels")
            y = np.where(ignored, _IGNORED, y)
        y = self.likelihood.targets(y, shape[1:], name)
        _checks.same_length(range(shape[0]), range(_rows.count(y)), f"The {name} inputs")
        return x, y, given, shape

    def _kept_targets(self, y: Any, rows: tuple[int, ...]) -> Any:
        kept = self.likelihood.kept(y)
        if kept is None:
            return None
        # Without a likelihood, the targets need not have the positions' axes.
        own = rows if kept.shape[: len(rows)] == rows else (rows[0], *[1] * len(rows[1:]))
        return kept.reshape(*own, -1).any(axis=-1) & np.ones(rows, bool)

    def _is_ignored(self, text: np.ndarray) -> np.ndarray:
        return np.isin(text, [self._ignore_label] if isinstance(self._ignore_label, str) else [])

    def _given(self, name: str, y: Any, given: Any, shape: Any) -> tuple[np.ma.MaskedArray, Any]:
        """A third array with what is ignored masked, and the mask of what is not."""
        rows, name = shape[: 1 + self.positions], f"The {name} classes"
        labels = _plain(given, name)
        labels = labels if self.positions else _labels.label_vector(labels, name)
        _checks.same_length(range(rows[0]), labels, name.replace("classes", "inputs"))
        kept, ignored = self._kept_targets(y, rows), self._ignore_label
        # A padding token such as 0 may well be a class too, so then the targets alone decide.
        if ignored is not None and (
            isinstance(ignored, str) or ignored < 0 or (kept is None and self.positions)
        ):
            kept = (labels != ignored) & (True if kept is None else np.asarray(kept))
        return np.ma.masked_array(labels, False if kept is None else ~np.asarray(kept)), kept

    def _given_classes(self, name: str, data: Any) -> np.ndarray:
        _, y, given, shape = self._arrays(name, data)
        if given is None:
            raise ValueError("It lacks the third array that the first batch has.")
        return self._given(name, y, given, shape)[0].compressed()

    def _level(self, name: str, data: Any) -> int | None:
        """The number of position axes that the split's classes have, if it has classes."""
        x, y, given = _parts(name, data)
        shape = self.shapes(self._inputs(name, x, y), name)["logits"]
        if given is None:
            has_own = self.likelihood.num_classes(shape[1:])
            return self.likelihood.positions(shape[1:]) if has_own else None
        if _checks.is_traced(given):
            raise TypeError(
                f"The {name} classes are traced, so they cannot be counted. Close over them, "
                "instead of passing them to jit or vmap."
            )
        theirs = _checks.as_array(given).shape
        by_position = 1 < len(theirs) < len(shape) and theirs == shape[: len(theirs)]
        return len(theirs) - 1 if by_position else 0

    def _string_labels(self, sources: Sequence[tuple[str, Any]]) -> np.ndarray | None:
        if not isinstance(self.likelihood, _likelihood.Categorical | _likelihood.Bernoulli):
            return None
        firsts = [(name, _parts(name, data)[1]) for name, data in sources]
        are_text = {
            name: not _checks.is_traced(y) and _labels.are_strings(_plain(y, f"The {name} labels"))
            for name, y in firsts
        }
        if not any(are_text.values()):
            return None
        if not all(are_text.values()):
            raise TypeError(f"Only some of the splits have strings as labels: {are_text}.")
        names = _distinct(
            labels for name, data in sources for labels in _over(name, data, _flat_labels)
        )
        return names[~self._is_ignored(names)]


def _chosen_likelihood(name: Any, ignore_label: Any) -> _likelihood.Likelihood:
    if not isinstance(name, str | None) or name not in _likelihood.NAMED:
        raise ValueError(f"likelihood must be one of {list(_likelihood.NAMED)}, but is {name!r}.")
    if isinstance(ignore_label, str):
        ignore_label = _IGNORED
    elif isinstance(ignore_label, float) and np.isnan(ignore_label):
        raise ValueError(
            "ignore_label must be a whole number or a string. Mark missing targets with a number "
            "that no target has, as by np.nan_to_num(y, nan=-999) and ignore_label=-999."
        )
    elif ignore_label is not None:
        ignore_label = _checks.whole_number(ignore_label, "ignore_label", minimum=-(2**31))
    return _likelihood.NAMED[name](ignore_label=ignore_label)


def _parts(name: str, data: Any) -> tuple[Any, Any, Any]:
    data = data.first if isinstance(data, datasets.Stream) else data
    if not isinstance(data, tuple | list) or len(data) not in (2, 3):
        raise TypeError(
            f"{name} must be a pair (inputs, targets), with classes as an optional third, but is a "
            f"{type(data).__name__}. For a loader or a list of batches, use datasets.batches."
        )
    return data[0], data[1], data[2] if len(data) == 3 else None


def _over(name: str, data: Any, function: Callable[[str, Any], Any]) -> Iterator[Any]:
    """The function's value for a whole split, or for each batch of a stream."""
    if isinstance(data, datasets.Stream):
        return each_batch(name, data, functools.partial(function, name))
    return iter([function(name, data)])


def _flat_labels(name: str, data: Any) -> np.ndarray:
    return _plain(_parts(name, data)[1], f"The {name} labels").ravel()


def _length(y: Any) -> int | None:
    """That of the targets, unless they may be several arrays themselves."""
    several = isinstance(y, Mapping) or (type(y) is tuple and all(map(np.ndim, y)))
    return None if several or not isinstance(y, Sized) or getattr(y, "ndim", 1) == 0 else len(y)


def _example_shapes(x: Any) -> Any:
    shapes = {path: leaf.shape[1:] for path, leaf in _rows.by_path(x).items()}
    return shapes.get("", shapes)


def _plain(labels: Any, name: str) -> np.ndarray:
    """With all kinds of string as one."""
    array = _labels.plain_array(labels, name)
    if array.dtype.kind == "S":
        return np.char.decode(array, errors="backslashreplace")
    return np.array(array.tolist()) if array.dtype.kind == "T" else array


def _distinct(parts: Iterator[np.ndarray]) -> np.ndarray:
    return functools.reduce(np.union1d, (_labels.renumber(part, "classes")[0] for part in parts))


def _places(known: np.ndarray, labels: np.ndarray, name: str) -> np.ndarray:
    if not (found := np.isin(labels, known)).all():
        raise ValueError(f"{name} hold {labels[~found][0]}, which the stream's first pass lacked.")
    return np.searchsorted(known, labels).astype(np.int32)
