"""The three forms in which one block of a Jacobian is held. Each does the same things.

For one example and one row of the Jacobian, a block is a matrix M of inputs by units.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs._core import _device
from jaxgibbs.posterior._linearize._factors import Factor

# A smaller matrix is less work than a turn of a loop.
_LEAST_IN_TURN = 2**13

Pair = Callable[[jax.Array, jax.Array], jax.Array]
"""Takes two arrays of shape (examples, rows, n) to some products of each example's rows."""

Sides = tuple[jax.Array | None, jax.Array | None]
"""A square matrix for the inputs and one for the units. None leaves that side as it is."""


class Whole(NamedTuple):
    """M itself, of shape (examples, rows, inputs, units). Any weight has this form."""

    values: jax.Array

    def factor(self) -> Factor:
        return Factor.of(self.values)

    def turned(self, axes: Sides) -> "Whole":
        return Whole(turned(self.values, axes))

    def grams(self, inputs: bool, units: bool) -> Sides:
        """The sums of `M M'` and of `M' M`, where they are wanted."""
        return (
            _gram(self.values.mT, self.values.mT) if inputs else None,
            _gram(self.values, self.values) if units else None,
        )

    def squares(self) -> jax.Array:
        """The sum of M's squares, entry by entry."""
        if not _goes_in_turn(self.values.shape[2:]):
            return (self.values**2).sum(axis=(0, 1))
        return _squares_in_turn(lambda i, c: self.values[i, c], self.values.shape)

    def paired(self, pair: Pair, variances: jax.Array | None) -> jax.Array:
        """Within each example, entries of `J diag(variances) J'`, or of `J J'`."""
        rows = self.factor().gradients
        return pair(rows if variances is None else rows * variances.reshape(1, 1, -1), rows)


class Applied(NamedTuple):
    """A sum of outer products, one for each position at which a linear layer is applied.

    Attributes:
        inputs: of shape (examples, positions, inputs).
        gradients: of shape (examples, rows, positions, units).
    """

    inputs: jax.Array
    gradients: jax.Array

    @property
    def is_shared(self) -> bool:
        return self.inputs.shape[1] > 1

    def whole(self) -> Whole:
        # Rows and units side by side make one wide product for each example.
        examples, rows, positions, units = self.gradients.shape
        gradients = self.gradients.swapaxes(1, 2).reshape(examples, positions, -1)
        found = jax.lax.dot_general(gradients, self.inputs, (([1], [1]), ([0], [0])))
        return Whole(found.reshape(examples, rows, units, -1).mT)

    def factor(self) -> Factor:
        if self.is_shared:
            return self.whole().factor()
        return Factor(self.inputs[:, 0], self.gradients[:, :, 0])

    def turned(self, axes: Sides) -> "Applied":
        return Applied(*map(_turned, self, axes))

    def grams(self, inputs: bool, units: bool) -> Sides:
        a, g = self
        # Each side's positions are weighed by how the other side's overlap.
        of_gradients, of_inputs = jnp.einsum("ictu,icsu->its", g, g), a @ a.mT
        return (
            _gram(a, of_gradients @ a) if inputs else None,
            _gram(g, jnp.einsum("its,icsu->ictu", of_inputs, g)) if units else None,
        )

    def squares(self) -> jax.Array:
        if not self.is_shared:
            inputs, gradients = self.factor()
            return (inputs**2).T @ (gradients**2).sum(axis=1)
        shape = (*self.gradients.shape[:2], self.inputs.shape[-1], self.gradients.shape[-1])
        if not _goes_in_turn(shape[2:]):
            return self.whole().squares()
        return _squares_in_turn(lambda i, c: self.inputs[i].T @ self.gradients[i, c], shape)

    def paired(self, pair: Pair, variances: jax.Array | None) -> jax.Array:
        if self.is_shared:
            return self.whole().paired(pair, variances)
        inputs, gradients = self.factor()
        return pair(gradients * by_unit(inputs**2, variances)[:, None], gradients)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LookedUp:
    """The few rows of a long table's M that are not zero. That side cannot be turned.

    Attributes:
        tokens: of shape (examples, positions).
        gradients: of shape (examples, rows, positions, units). Zero where a token comes again.
    """

    tokens: jax.Array
    gradients: jax.Array
    length: int = dataclasses.field(metadata={"static": True})

    def factor(self) -> Factor:
        one_hot = jax.nn.one_hot(self.tokens, self.length, dtype=self.gradients.dtype)
        return Applied(one_hot, self.gradients).whole().factor()

    def turned(self, axes: Sides) -> "LookedUp":
        return LookedUp(self.tokens, _turned(self.gradients, axes[1]), self.length)

    def grams(self, inputs: bool, units: bool) -> Sides:
        return None, _gram(self.gradients, self.gradients) if units else None

    def squares(self) -> jax.Array:
        blank = jnp.zeros((self.length, self.gradients.shape[-1]))
        return blank.at[self.tokens].add((self.gradients**2).sum(axis=1))

    def paired(self, pair: Pair, variances: jax.Array | None) -> jax.Array:
        weighted = self.gradients * (1 if variances is None else variances[self.tokens][:, None])
        return pair(Factor.of(weighted).gradients, Factor.of(self.gradients).gradients)


Form = Whole | Applied | LookedUp


def factors(forms: Sequence[Form]) -> list[Factor]:
    return [form.factor() for form in forms]


def by_unit(products: jax.Array, variances: jax.Array | None) -> jax.Array:
    # A matrix of ones is no stand-in for None: JAX 0.10 miscompiles that product on a CPU.
    return products.sum(axis=1, keepdims=True) if variances is None else products @ variances


def turned(matrices: jax.Array, axes: Sides) -> jax.Array:
    """`left' M right`, for each M on the last two axes."""
    flipped = _turned(matrices.mT, axes[0])
    return (flipped if axes[1] is None else jnp.einsum("uv,...ua->...va", axes[1], flipped)).mT


def _goes_in_turn(sides: tuple[int, ...]) -> bool:
    """A CPU is quicker on one large matrix at a time, which then stays in its cache."""
    return _device.is_cpu() and sides[0] * sides[1] >= _LEAST_IN_TURN


def _squares_in_turn(matrix: Callable[[Any, Any], jax.Array], shape: tuple[int, ...]) -> jax.Array:
    """Their sum, for `matrix(example, row)`."""
    examples, rows, *sides = shape
    return jax.lax.fori_loop(
        0, examples * rows, lambda k, total: total + matrix(*divmod(k, rows)) ** 2, jnp.zeros(sides)
    )


def _turned(values: jax.Array, axes: jax.Array | None) -> jax.Array:
    return values if axes is None else jnp.tensordot(values, axes, 1)


def _gram(left: jax.Array, right: jax.Array) -> jax.Array:
    return left.reshape(-1, left.shape[-1]).T @ right.reshape(-1, right.shape[-1])
