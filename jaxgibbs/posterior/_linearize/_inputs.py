"""The form of one example's inputs, and the checks that new inputs must pass."""

import types
from typing import Any, NamedTuple

import jax

from jaxgibbs._core import _examples, _rows


class InputForm(NamedTuple):
    """For each array of the pytree: its shape and dtype, and its columns if it was a table."""

    tree: Any
    arrays: tuple[jax.ShapeDtypeStruct, ...]
    columns: tuple[tuple[Any, ...], ...]

    @classmethod
    def of(cls, x: Any, given: Any = None) -> "InputForm":
        """`given` is the user's own form of the checked inputs `x`."""
        leaves, tree = jax.tree.flatten(x)
        arrays = tuple(jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype) for leaf in leaves)
        columns = {} if given is None else _examples.column_names(given, _rows.count(x))
        return cls(tree, arrays, tuple(tuple(columns.get(path, ())) for path in _rows.by_path(x)))

    def __str__(self) -> str:
        return str(self.tree.unflatten([array.shape for array in self.arrays]))

    def checked(self, x: Any, name: str) -> Any:
        """On the host. The lengths of the axes may differ from these, but not their number."""
        row_by_row = jax.tree_util.treedef_is_leaf(self.tree) and type(x) in (list, tuple)
        like = self.tree.unflatten([types.SimpleNamespace(columns=each) for each in self.columns])
        x = _examples.checked_tree(x, len(x) if row_by_row else None, name, like=like)
        if _axes(own := InputForm.of(x)) != _axes(self):
            raise self.mismatch(x, name)
        return self.tree.unflatten(own.tree.flatten_up_to(x))

    def mismatch(self, x: Any, name: str) -> ValueError:
        shapes = jax.tree.map(lambda leaf: leaf.shape, x)
        return ValueError(
            f"{name} have shape {shapes}, but each training example had shape {self}. "
            "Give examples that the network can take, along a first axis of their own."
        )


def _axes(form: InputForm) -> dict[str, int]:
    return _rows.by_path(form.tree.unflatten([array.ndim for array in form.arrays]))
