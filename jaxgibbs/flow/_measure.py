"""Measuring one set of weights on one split."""

import dataclasses
import functools
import inspect
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxgibbs import _checks, _labels, information
from jaxgibbs._sums import Total, sum_over_chunks
from jaxgibbs.flow import _arguments
from jaxgibbs.flow._arguments import Estimators, Examples
from jaxgibbs.networks import Network, Variables


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Measurement:
    """What `measure` finds.

    Attributes:
        i_x: I(X;F) in bits, over (layer, estimator).
        i_y: I(Y;F) in bits, likewise.
        i_xbar: I(Xbar;F) in bits, likewise.
        loss: the mean cross-entropy, in nats.
        accuracy: the share of examples classified correctly.
        diverged: whether a weight or the loss is not finite. All values are then NaN.
        layers: the names along the layer axis.
        estimators: the names along the estimator axis.
    """

    i_x: jax.Array
    i_y: jax.Array
    i_xbar: jax.Array
    loss: jax.Array
    accuracy: jax.Array
    diverged: jax.Array
    layers: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    estimators: tuple[str, ...] = dataclasses.field(metadata={"static": True})


def measure(
    net: Network,
    variables: Variables,
    data: tuple[Any, Any],
    *,
    estimators: Mapping[str, information.Estimator] | None = None,
    key: jax.Array | None = None,
) -> Measurement:
    """Measures every layer, the loss and the accuracy, for use in your own training loop.

    Args:
        net: the network, which runs in evaluation mode at full matmul precision.
        variables: its variables.
        data: a pair `(x, y)`, with labels in `range(outputs)`.
        estimators: by name; `{"gibbs": information.gibbs}` by default. Gibbs streams over the
            examples. Any other estimator is given a whole layer at once.
        key: needed only by estimators that take `key=`.

    >>> from jaxgibbs import datasets, networks
    >>> train, _ = datasets.load("synthetic")
    >>> net = networks.mlp((8, 6, 2))
    >>> found = measure(net, net.init(jax.random.key(0), train[0]), train)
    >>> found.layers, found.i_x.shape
    (('hidden_1', 'hidden_2', 'logits'), (3, 1))
    """
    net = _arguments.checked_network(net)
    named = _arguments.checked_estimators(estimators)
    x = _arguments.checked_inputs(data, "data")
    num_classes = _arguments.layer_widths(net, variables, x)["logits"]
    examples = _arguments.checked_examples(x, data[1], num_classes, "data")
    if key is not None:
        key = _checks.single_key(key)
    elif random := [name for name, estimator in named if _takes_key(estimator)]:
        raise TypeError(f"Estimator {random[0]!r} is random. Pass key= to measure.")
    return measure_examples(key, variables, examples, net=net, estimators=named)


def cross_entropy(logits: jax.Array, y: jax.Array) -> jax.Array:
    """Each example's loss in nats. A wrong traced label makes it, and its gradient, NaN."""
    logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, y)
    return losses * jnp.where(y == _labels.INVALID, jnp.nan, 1.0)


@functools.partial(jax.jit, static_argnames=("net", "estimators"))
def measure_examples(
    key: Any, variables: Variables, examples: Examples, *, net: Network, estimators: Estimators
) -> Measurement:
    widths = _arguments.layer_widths(net, variables, examples.x)
    num_classes = widths["logits"]
    streams = any(estimator is information.gibbs for _, estimator in estimators)

    def summarize(x: jax.Array, y: jax.Array) -> tuple[Total, Total, list[information.GibbsState]]:
        layers = net.apply(variables, x)
        losses = cross_entropy(layers["logits"], y)
        correct = (layers["logits"].argmax(axis=1) == y).sum(dtype=losses.dtype)
        streamed = layers.values() if streams else ()
        states = [information.gibbs_state(layer, y, num_classes=num_classes) for layer in streamed]
        return Total.of(losses.sum()), Total.of(correct), states

    @functools.cache
    def whole_layers() -> list[jax.Array]:
        return list(net.apply(variables, examples.x).values())

    def estimate(estimator: information.Estimator, depth: int) -> jax.Array:
        if estimator is information.gibbs:
            return jnp.stack(states[depth].information())
        options = {"key": jax.random.fold_in(key, depth)} if _takes_key(estimator) else {}
        found = estimator(whole_layers()[depth], examples.y, num_classes=num_classes, **options)
        if not isinstance(found, information.Information) or any(map(jnp.ndim, found)):
            raise TypeError(f"{estimator!r} must return an information.Information of scalars.")
        return jnp.stack(found)

    with jax.default_matmul_precision("highest"):
        loss, correct, states = sum_over_chunks(summarize, *examples)
        bits = jnp.array(
            [[estimate(each, depth) for _, each in estimators] for depth in range(len(widths))]
        )

    checked = jax.tree.leaves((loss, variables["params"]))
    finite = jnp.array([jnp.isfinite(leaf).all() for leaf in checked]).all()
    i_x, i_y, i_xbar = jnp.unstack(jnp.where(finite, bits, jnp.nan), axis=-1)
    return Measurement(
        i_x=i_x,
        i_y=i_y,
        i_xbar=i_xbar,
        loss=jnp.where(finite, loss.value / len(examples.x), jnp.nan),
        accuracy=jnp.where(finite, correct.value / len(examples.x), jnp.nan),
        diverged=~finite,
        layers=tuple(widths),
        estimators=tuple(name for name, _ in estimators),
    )


def _takes_key(estimator: information.Estimator) -> bool:
    return "key" in inspect.signature(estimator).parameters
