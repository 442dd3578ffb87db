"""Which of an archive's arrays are the inputs and the labels of which split."""

import collections
import math
import re
from collections.abc import Mapping
from pathlib import Path

# Names are compared in lower case and without separators. np.savez(path, x, y) writes arr_0, arr_1.
_ROLES = {"x": "x", "images": "x", "arr0": "x", "y": "y", "labels": "y", "arr1": "y"}
_SPLITS = {"": "train", "tr": "train", "training": "train", "te": "test", "testing": "test"}
_SPLIT_WORDS = re.compile(r"(?<![a-z])[xy]?(test|holdout|heldout|valid|(e?val|dev|ood)(?![a-z]))")
_STATISTICS = re.compile(r"std_?dev|(?<![a-z])(cov|covariance|corr|correlation)(?![a-z])")

Shapes = Mapping[str, tuple[int, ...]]


def of_splits(shapes: Shapes, path: Path) -> dict[str, tuple[str, str]]:
    """The names of each split's two arrays, with `"train"` first."""
    if "arr_2" in shapes:
        raise ValueError(
            f"{path} holds more than two unnamed arrays, so their roles are unknown. "
            "Name them: np.savez(path, x=..., y=..., x_test=..., y_test=...)."
        )
    found = collections.defaultdict(list)
    for name in shapes:
        bare = re.sub(r"[\W_]", "", name.lower())
        for word, role in _ROLES.items():
            for rest in {bare.removeprefix(word), bare.removesuffix(word)} - {bare}:
                found[_SPLITS.get(rest, rest), role].append(name)

    def is_split(split: str) -> bool:
        """Arrays such as x_mean and y_mean are none."""
        x, y = (found[split, role] for role in "xy")
        like_inputs = x and _alike(shapes[x[0]], shapes[names["train"][0]])
        return split == "test" or bool(
            like_inputs and y and shapes[x[0]][:1] == shapes[y[0]][:1] > (1,)
        )

    def pair(split: str) -> tuple[str, str]:
        for role in "xy":
            if len(found[split, role]) != 1:
                wanted = role if split == "train" else f"{role}_{split}"
                fault = "several arrays that could be" if found[split, role] else "no array"
                raise ValueError(
                    f"{path} has {fault} {wanted}; it holds {list(shapes)}. Write it with "
                    "np.savez(path, x=inputs, y=labels), and optionally x_test and y_test."
                )
        return found[split, "x"][0], found[split, "y"][0]

    candidates, names = [split for split, _ in found], {"train": pair("train")}
    names |= {split: pair(split) for split in candidates if is_split(split)}
    _require_none_dropped(shapes, names, path)
    return names


def _alike(shape: tuple[int, ...], other: tuple[int, ...]) -> bool:
    return len(shape) == len(other) or math.prod(shape[1:]) == math.prod(other[1:])


def _require_none_dropped(shapes: Shapes, names: Mapping[str, tuple[str, str]], path: Path) -> None:
    read = {name for pair in names.values() for name in pair}
    unread = {
        name: shape for name, shape in shapes.items() if name not in read and shape[:1] > (1,)
    }
    example = shapes[names["train"][0]][1:]
    size = math.prod(example)

    def looks_like_a_split(name: str, shape: tuple[int, ...]) -> bool:
        words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
        if _SPLIT_WORDS.search(_STATISTICS.sub("", f"{name.lower()} {words}")):
            return True
        if len(shape) < 2 or (shape == (size, size) and _STATISTICS.search(words)):
            return False
        lengths = {each[0] for other, each in unread.items() if other != name}
        # Its examples may be flattened, or lie along the last axis.
        labelled = any(n in lengths and math.prod(shape) == n * size for n in (shape[0], shape[-1]))
        return labelled or (len(shape) > 2 and shape[1:] == example)

    if stray := [name for name, shape in unread.items() if looks_like_a_split(name, shape)]:
        raise ValueError(
            f"{path} holds {stray}, which may belong to a split, but would not be read. Name a "
            "split's arrays like x_test and y_test. If these are something else, remove them, or "
            f"read the file in Python with ignore={stray}."
        )
