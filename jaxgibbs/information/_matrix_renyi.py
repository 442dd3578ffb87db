"""Entropies of kernel matrices (Yu et al. 2019)."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxgibbs import discrete
from jaxgibbs._core import _blas, _checks, _lapack, _memory, _reals, _sums
from jaxgibbs._core._guard import IllConditionedError, Require, guarded
from jaxgibbs.information import _arguments, _distances, _offsets
from jaxgibbs.information._ceilings import at_most
from jaxgibbs.information._equal_rows import ordered_integers
from jaxgibbs.information._estimator import Information, from_nats

_MATRICES_HELD = 12
_MOST_DOUBT_BITS = 0.01


def _block_length(examples: int, block_size: Any) -> int:
    return min(examples, _checks.whole_number(block_size, "block_size", minimum=2))


@at_most(lambda n, units, options: math.log2(_block_length(n, options["block_size"])))
def matrix_renyi(
    activations: ArrayLike,
    labels: ArrayLike,
    *,
    num_classes: int | None = None,
    order: Any = 1.0,
    width: Any = None,
    block_size: int = 256,
) -> Information:
    """Information from the eigenvalues of kernel matrices, in bits.

    `S(K)` is the Rényi entropy of the eigenvalues of `K / trace(K)`. With the layer's kernel
    `A = exp(-distance^2 / width^2)`, and B equal to 1 where two labels agree and 0 elsewhere,

        I(X;F) = S(A)        I(Y;F) = S(A) + S(B) - S(A * B)

    The cost is cubic, so these are averaged over blocks of examples. Blocks are dealt from one
    fixed shuffle, with each class spread evenly over them, so the data may be sorted. Every block
    is full, so where the examples do not divide evenly, some are in two blocks. Reference: Yu et
    al. (2019).

    Args:
        activations: (examples, ...), finite.
        labels: as in `gibbs`.
        num_classes: needed only when the labels are traced.
        order: the entropy's order. 1 is Shannon's, and at any other I(Y;F) can leave [0, H(Y)].
        width: the kernel's width. By default it is the median distance within each block.
        block_size: the examples in a block, if there are that many. I(X;F) grows with it.

    Returns:
        An `Information` of I(X;F), I(Y;F) and their difference.

    Raises:
        IllConditionedError: if rounding leaves over 0.01 bits in doubt, as at some orders below 1.

    Examples:
        >>> [round(float(bits), 3) for bits in matrix_renyi([0, 0, 5, 10], [0, 0, 1, 1], width=1)]
        [1.5, 1.0, 0.5]
    """
    matrix, indices, num_classes = _arguments.checked(activations, labels, num_classes)
    order = _reals.positive(order, "order")
    width = None if width is None else _reals.positive(width, "width")
    matrix = _arguments.on_device(_offsets.less_unit_offsets(matrix, width)[0])
    size = _block_length(len(matrix), block_size)
    _memory.require_on_device(
        _MATRICES_HELD * size**2 * matrix.dtype.itemsize,
        f"matrix_renyi on blocks of {size:,} examples",
        "Lower block_size.",
    )
    with _blas.one_thread(size <= _blas.SMALL_SIDE):
        return _matrix_renyi(matrix, indices, order, width, size=size, num_classes=num_classes)


@guarded
def _matrix_renyi(
    require: Require,
    matrix: jax.Array,
    indices: jax.Array,
    order: Any,
    width: Any,
    *,
    size: int,
    num_classes: int,
) -> Information:
    _arguments.require_finite(require, matrix)
    _arguments.require_labels(require, indices)
    order = _arguments.positive(require, order, "order", matrix.dtype)
    if width is not None:
        width = _arguments.positive(require, width, "width", matrix.dtype)

    @jax.checkpoint
    def entropies(members: jax.Array) -> jax.Array:
        """S(A), S(A * B) and S(B), and the first two again with what rounding could hide."""
        classes = indices[members]
        same_class = classes[:, None] == classes[None]
        groupings = jnp.stack([jnp.ones_like(same_class), same_class])
        spectra = jax.lax.map(
            functools.partial(_spectrum, _kernel(matrix[members], width)), groupings
        )
        # No true eigenvalue is negative, so one that is shows how far rounding reaches.
        noise = jnp.maximum(float(jnp.finfo(matrix.dtype).eps) * spectra[:, -1:], -spectra[:, :1])
        least, most = jnp.where(spectra > noise, spectra, 0), abs(spectra)
        sizes = _sizes_at_first_member(same_class, matrix.dtype)
        return jax.vmap(_entropy, (0, None))(jnp.vstack([least, sizes, most]), order)

    by_block = jax.lax.map(entropies, _deal(indices, size, num_classes))
    layer, joint, label, layer_most, joint_most = jax.vmap(_sums.mean, 1)(by_block)
    doubt = jnp.maximum(layer_most - layer, joint_most - joint) / math.log(2)
    require(
        doubt <= _MOST_DOUBT_BITS,
        "At order {}, eigenvalues lost in rounding could add {} bits. "
        "Raise the order, or use float64 activations under jax_enable_x64.",
        order,
        doubt,
        error=IllConditionedError,
    )
    return from_nats(layer + label - joint, joint - label)


def _deal(indices: jax.Array, size: int, num_classes: int) -> jax.Array:
    """The examples of each block, in an array of shape (blocks, size)."""
    examples = len(indices)
    shuffle = jnp.asarray(np.random.RandomState(0).permutation(examples))
    # Classes take turns in the order in which they first appear, so their numbers are irrelevant.
    first = jnp.full(num_classes, examples).at[indices].min(jnp.arange(examples))
    by_class = shuffle[jnp.argsort(first[indices[shuffle]])]
    # Places in one block lie examples / size apart, so none holds an example twice.
    places = size * -(-examples // size)
    return by_class[np.arange(places) * examples // places].reshape(size, -1).T


def _kernel(rows: jax.Array, width: jax.Array | None) -> jax.Array:
    squares = _distances.direct(rows, rows)
    scale = width**2 if width is not None else _median_distance(squares) ** 2
    # Where most rows are equal the median is 0, and the limit is 1 for equal rows alone.
    smooth = jnp.exp(-squares / jnp.where(scale > 0, scale, 1))
    return jnp.where(scale > 0, smooth, (squares == 0).astype(rows.dtype))


def _spectrum(kernel: jax.Array, together: jax.Array) -> jax.Array:
    """The eigenvalues of the kernel, once it is zeroed between examples that are not `together`.

    A part that all entries share would drown the small ones in its rounding. One reflection for
    each group moves that part to the diagonal, where it can be written down exactly.
    """
    shared, sizes = (
        jax.lax.stop_gradient(kernel.min()),
        _sizes_at_first_member(together, kernel.dtype),
    )
    root = together.sum(axis=1).astype(kernel.dtype) ** -0.5
    normal = jnp.where(sizes > 0, root + 1, root) / jnp.sqrt(1 + root)
    mirror = jnp.eye(len(root), dtype=root.dtype) - jnp.where(
        together, jnp.outer(normal, normal), 0
    )
    rest = mirror @ jnp.where(together, kernel - shared, 0) @ mirror
    return _lapack.eigenvalues(jnp.diag(shared * sizes) + rest)


def _sizes_at_first_member(together: jax.Array, dtype: Any) -> jax.Array:
    """The eigenvalues of a 0/1 matrix that says which examples share a group."""
    first = together.argmax(axis=1) == jnp.arange(len(together))
    return jnp.where(first, together.sum(axis=1), 0).astype(dtype)


def _median_distance(squares: jax.Array) -> jax.Array:
    if len(squares) == 1:
        return squares[0, 0]
    pairs = squares[np.triu_indices(len(squares), 1)]
    keys = ordered_integers(pairs)  # XLA sorts integers several times faster
    middle = jnp.sort(keys, stable=False)[(len(pairs) - 1) // 2 : len(pairs) // 2 + 1]
    chosen = pairs[(keys[None] == middle[:, None]).argmax(axis=1)]
    return jnp.where(chosen > 0, jnp.sqrt(jnp.where(chosen > 0, chosen, 1)), 0).mean()


def _entropy(weights: jax.Array, order: jax.Array) -> jax.Array:
    logs = jnp.where(weights > 0, jnp.log(jnp.where(weights > 0, weights, 1)), -jnp.inf)
    return discrete.renyi_entropy(logs, order)
