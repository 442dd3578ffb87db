"""What an observer sees: one chunk of a split, or all of it, as rows of units."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs.flow._layers import Layer
from jaxgibbs.flow._split import Split
from jaxgibbs.networks import Layers, Variables


class Arrays(NamedTuple):
    """All layers as the network gives them, and the chosen ones as they are measured."""

    given: Layers
    measured: Layers


class View(NamedTuple):
    """Its functions compute on demand.

    Attributes:
        whole: whether it is all of the split. A chunk keeps its ignored rows, whose number varies.
        chosen: the layers that are measured, by name.
        labelings: the classes, and for the baseline a shuffle of them.
        spreads: in a chunk of a second pass, those of the layers over the whole split.
        gradients: gives the mean and the variances of the batches' gradients.
        keys: one for each layer, by name.
        shared_key: one for all layers.
    """

    variables: Variables
    split: Split
    whole: bool
    chosen: Mapping[str, Layer]
    arrays: Callable[[], Arrays]
    labelings: list[jax.Array]
    spreads: Mapping[str, jax.Array]
    gradients: Callable[[], tuple[Any, Any]]
    keys: Mapping[str, jax.Array]
    shared_key: jax.Array

    @property
    def num_classes(self) -> int:
        return self.split.num_classes or 1

    def rows_of(self, array: jax.Array) -> jax.Array:
        """An array whose first axes are the labels', with one row for each label."""
        array = array.reshape(-1, *array.shape[self.split.classes.ndim :])
        if not self.whole or self.split.kept is None:
            return array
        if self.split.count is None:
            raise TypeError(
                "With ignore_label, estimators other than Gibbs and diagnostics need labels that "
                "are not traced. Close over the data, instead of passing it to jit or vmap."
            )
        return array[jnp.flatnonzero(self.split.kept, size=self.split.count)]

    def rows(self, name: str) -> jax.Array:
        """A layer, with one row for each of its `labels`."""
        found = self.rows_of(self.arrays().measured[name])
        return found.reshape(-1, found.shape[-1]) if self._by_position(name) else found

    def row_per_label(self, name: str) -> jax.Array:
        """Of positions that share a label, the same one is drawn in every layer.

        In cross-validation or a search for neighbours, they would give each other away.
        """
        found = self.rows_of(self.arrays().measured[name])
        if not self._by_position(name):
            return found
        drawn = jax.random.uniform(self.shared_key, found.shape[:1]) * found.shape[1]
        return found[jnp.arange(len(found)), drawn.astype(int)]

    def examples(self) -> jax.Array:
        """For each label, the example that it belongs to."""
        return self.rows_of(jnp.indices(self.split.classes.shape)[0])

    def independent(self, rows: jax.Array) -> jax.Array:
        """Of a row for each label, one for each example, at a random position that is not ignored.

        Where an example has none, another gives a second.
        """
        shape, kept = self.split.classes.shape, self.split.kept
        if len(shape) == 1:
            return rows
        draws = jax.random.uniform(self.shared_key, shape)
        draws = (draws if kept is None else jnp.where(kept, draws, 2)).reshape(shape[0], -1)
        places = self.rows_of(draws.argsort(axis=1).argsort(axis=1).reshape(shape))
        return rows[places.argsort()[: shape[0]]]

    def labels(self, name: str) -> list[jax.Array]:
        """Each of the `labelings`, for a layer's rows."""
        return [self._repeated(name, self.rows_of(each)) for each in self.labelings]

    def kept(self, name: str) -> jax.Array | None:
        """Which of a layer's rows in a chunk count; None for all."""
        return None if self.split.kept is None else self._repeated(name, self.split.kept.ravel())

    def _by_position(self, name: str) -> bool:
        return self.chosen[name].positions == "each"

    def _repeated(self, name: str, vector: jax.Array) -> jax.Array:
        if not self._by_position(name):
            return vector
        return jnp.broadcast_to(vector[:, None], (len(vector), self.chosen[name].repeats)).ravel()
