"""Whether a classifier's outputs are probabilities, which would pass for faint logits."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxgibbs._core import _jaxprs, _reals
from jaxgibbs._core._guard import Require
from jaxgibbs.networks._network import Network, Variables

# Added to the weights with random signs. Logits then leave [0, 1], and probabilities cannot.
_NUDGES = (0.0, 0.3, 3.0, -3.0)
# Room for half precision, and for a small constant that keeps a logarithm finite.
_SLACK = 0.02
_REARRANGEMENTS = ("reshape", "squeeze", "broadcast_in_dim", "transpose", "convert_element_type")
_PRODUCTS = ("dot_general", "conv_general_dilated")

_FROM_LOGIT = "logits=lambda z: jnp.column_stack([0 * z, z])"
_FROM_ONE_PROBABILITY = "logits=lambda p: jnp.log(jnp.column_stack([1 - p, p]) + 1e-30)"
ADVICE_FOR_ONE_OUTPUT = (
    f"If it is a logit z, adapt the model with {_FROM_LOGIT}. If it is a probability p, it is best "
    "to remove the sigmoid, which rounds to 1 beyond a logit of about 16. Short of that, use "
    f"{_FROM_ONE_PROBABILITY}."
)


def require_logits(
    require: Require, net: Network, variables: Variables, true_params: Any, x: Any
) -> None:
    """Judges by the outputs, so that it does not matter how the probabilities were made.

    The weights in `variables` may only stand in for the `true_params`.
    """

    def outputs(params: Any, x: Any) -> jax.Array:
        logits = net.apply({**variables, "params": params}, x)["logits"]
        return logits.reshape(-1, logits.shape[-1] if logits.ndim > 1 else 1)

    def nudged(size: jax.Array) -> jax.Array:
        def nudge(leaf: jax.Array) -> jax.Array:
            step = size * _reals.signs(jnp.shape(leaf), size.dtype)
            return leaf + step.astype(jnp.result_type(leaf))

        return outputs(jax.tree.map(nudge, variables["params"]), x).astype(float)

    traced = jax.make_jaxpr(outputs)(variables["params"], x)
    flat = _jaxprs.flattened(traced, jax.tree.leaves((variables["params"], x)))
    follows_softmax = _follows_softmax(flat.jaxpr)
    if follows_softmax or not _ends_in_linear_layer(flat.jaxpr, len(jax.tree.leaves(x))):
        found = jax.lax.map(nudged, jnp.array(_NUDGES))
        refused = _stay_probabilities(found) | _are_distributions(found[0])
        if follows_softmax and true_params is not variables["params"]:
            refused |= _are_distributions(outputs(true_params, x).astype(float))
        require(~refused, _refusal(found.shape[-1]))


def _stay_probabilities(found: jax.Array) -> jax.Array:
    """For the outputs at each of the nudges."""
    # An overflow in a softmax gives NaN, which is no evidence either way.
    confined = ~((found < -_SLACK) | (found > 1 + _SLACK)).any()
    return confined & jnp.isfinite(found[1:]).any() & (jnp.nanmax(found) > jnp.nanmin(found))


def _are_distributions(outputs: jax.Array) -> jax.Array:
    """A mixture with free weights is a distribution only at the weights that it has now."""
    sum_to_one = (outputs >= 0).all() & (abs(outputs.sum(axis=1) - 1) < 1e-3).all()
    varies = (jnp.ptp(outputs, axis=0) > _SLACK).any()
    return sum_to_one & varies & ((outputs > 0) & (outputs < 1)).any()


def _refusal(outputs: int) -> str:
    if outputs == 1:
        return (
            "The network's one output is a probability p, as after a sigmoid, but a classifier "
            f"needs logits. {ADVICE_FOR_ONE_OUTPUT} "
            'With likelihood="bernoulli", remove the sigmoid and keep the one output. '
            'For a regression, pass likelihood="gaussian".'
        )
    return (
        "The network's outputs are probabilities, as when it ends in a softmax or a sigmoid, but "
        "the loss and the Gibbs measure need logits. Remove that last step, or adapt the model "
        "with logits=lambda p: jnp.log(p + 1e-30). If it has a single probability p, use "
        f'{_FROM_ONE_PROBABILITY}. With likelihood="bernoulli", remove the sigmoid.'
    )


def _follows_softmax(jaxpr: Any) -> bool:
    """Whether a softmax may feed the last product, as in a weighted ensemble."""
    names = [each.primitive.name for each in _jaxprs.needed(jaxpr)]
    *_, before, last = 0, 0, *(place for place, name in enumerate(names) if name in _PRODUCTS)
    return "exp" in names[before:last]


def _ends_in_linear_layer(jaxpr: Any, inputs: int) -> bool:
    """Most models do. Their outputs can take any value, so they need no trial."""
    producer, weights = _jaxprs.producers(jaxpr), jaxpr.invars[:-inputs]
    of_example = _jaxprs.dependents(jaxpr.eqns, jaxpr.invars[-inputs:])

    def origin(atom: Any) -> Any:
        while (equation := producer(atom)) and equation.primitive.name in _REARRANGEMENTS:
            atom = equation.invars[0]
        return atom

    equation = producer(origin(jaxpr.outvars[0]))
    if equation and equation.primitive.name == "add":
        terms = [var for var in _jaxprs.variables_of(equation.invars) if var in of_example]
        equation = producer(origin(terms[0])) if len(terms) == 1 else None
    if not equation or equation.primitive.name not in _PRODUCTS:
        return False
    return any(origin(operand) is leaf for operand in equation.invars for leaf in weights)
