"""Pytrees of arrays that share a first axis, with one row for each example."""

import math
from collections.abc import Mapping
from typing import Any

import jax


def count(tree: Any) -> int:
    return jax.tree.leaves(tree)[0].shape[0]


def take(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def first(tree: Any) -> Any:
    """A batch of one example."""
    return take(tree, slice(1))


def shaped(tree: Any, rows: int | None = None) -> Any:
    """The shapes and dtypes alone, for this many rows if that is given."""
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct((rows or leaf.shape[0], *leaf.shape[1:]), leaf.dtype),
        tree,
    )


def values_per_row(tree: Any) -> int:
    return sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(tree))


def by_path(tree: Any) -> dict[str, Any]:
    """The leaves, under names such as `['tokens']`. A plain array's name is empty."""
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def map_arrays(function: Any, tree: Any, examples: int | None, path: str = "") -> Any:
    """`function(array, path)` for each of a user's arrays, which may be nested lists themselves.

    A list or a tuple holds several arrays if its entries have the length `examples`, and is
    otherwise one array, given row by row.
    """
    if isinstance(tree, Mapping):
        return {
            k: map_arrays(function, each, examples, f"{path}[{k!r}]") for k, each in tree.items()
        }
    plain = type(tree) in (list, tuple)
    if (plain and not _holds_arrays(tree, examples)) or jax.tree_util.all_leaves([tree]):
        return function(tree, path)
    return jax.tree.map_with_path(
        lambda key, each: map_arrays(function, each, examples, path + jax.tree_util.keystr(key)),
        tree,
        is_leaf=lambda node: node is not tree,
    )


def _holds_arrays(entries: Any, examples: int | None) -> bool:
    if len(entries) == examples or not entries:
        return False
    if any(isinstance(each, Mapping) for each in entries):
        return True
    lengths = [
        each.shape[0] for each in jax.tree.leaves(entries) if len(getattr(each, "shape", ()))
    ]
    return bool(lengths) and (examples is None or examples in lengths)
