"""The ordinary Gibbs posterior's density, for samplers of other libraries and for our own."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxgibbs import datasets
from jaxgibbs._core._examples import Examples
from jaxgibbs.networks import Network, Variables
from jaxgibbs.posterior import _data, _model
from jaxgibbs.posterior._model import Model
from jaxgibbs.posterior._prior import TemperedPrior, tempered_prior


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LogDensity:
    """A function from a vector of weights to their log-density in nats. Its fields are private."""

    model: Model
    tempered: TemperedPrior
    examples: Examples

    def __call__(self, weights: ArrayLike) -> jax.Array:
        """The log-density, up to a constant."""
        vector, tempered = self._checked(weights), self.tempered
        with jax.default_matmul_precision("highest"):
            energy = self.loss(vector, self.examples) / tempered.schedule.temperature
        return -energy - tempered.distances(tempered.centered(vector)).sum()

    @property
    def start(self) -> jax.Array:
        """The vector of the variables that were given."""
        return self.model.weights

    def variables(self, weights: ArrayLike) -> Variables:
        """The network's variables at a vector, frozen ones included."""
        return self.model.at(self._checked(weights)).variables

    def loss(self, weights: jax.Array, batch: Examples) -> jax.Array:
        return self.model.likelihood.misfit(self.model.at(weights).outputs(batch.x), batch.y)

    def _checked(self, weights: Any) -> jax.Array:
        if getattr(weights, "shape", None) != (self.model.layout.size,):
            raise ValueError(
                f"The density takes a vector of {self.model.layout.size} weights, such as its "
                ".start. For several, use jax.vmap."
            )
        return jnp.asarray(weights)


def log_density(
    net: Network,
    variables: Variables,
    train: Any,
    *,
    likelihood: str = "categorical",
    groups: Any = None,
    noise_variance: ArrayLike | None = None,
    ignore_label: int | None = None,
    prior_mean: Any = None,
    prior_variance: ArrayLike = 1.0,
    temperature: ArrayLike = 1.0,
) -> LogDensity:
    """The ordinary Gibbs posterior as a function of a vector, as blackjax and NumPyro take it.

        log p(w) = -loss(w) / temperature - |w - prior_mean|^2 / (2 prior_variance) + constant

    The loss is the summed negative log-likelihood of the network itself, in evaluation mode. There
    is no `alpha`, since above 0 the density holds an integral over the later layers.

    Args:
        net: the network.
        variables: they give the frozen weights and the batch statistics, and a starting point.
        train: a pair of inputs and targets. A stream of them is read into memory.
        likelihood: as in `gauss_newton`.
        groups: as in `gauss_newton`. The vector holds only their weights.
        noise_variance: as in `gauss_newton`; 1 by default.
        ignore_label: as in `gauss_newton`.
        prior_mean: as in `gibbs`.
        prior_variance: as in `gibbs`.
        temperature: as in `gibbs`.

    Returns:
        A `LogDensity`. Call it on a vector. Its `start` is the vector of `variables`, and its
        `variables(vector)` leads back.

    Examples:
        >>> from jaxgibbs import networks
        >>> net, train = networks.mlp((1,)), ([[-1.0], [1.0]], [-3.0, 3.0])
        >>> variables = net.init(jax.random.key(0), jnp.ones((1, 1)))
        >>> density = log_density(net, variables, train, likelihood="gaussian")
        >>> print(jax.grad(density)(jnp.zeros(2)))
        [6. 0.]

    References:
        Neal, *Bayesian learning for neural networks* (1996).
    """
    model, examples = in_memory(
        net,
        variables,
        train,
        likelihood=likelihood,
        noise_variance=noise_variance,
        groups=groups,
        ignore_label=ignore_label,
    )
    prior = {"prior_mean": prior_mean, "prior_variance": prior_variance}
    tempered = tempered_prior(model, **prior, temperature=temperature, alpha=0.0)
    return LogDensity(model, tempered, examples)


def in_memory(net: Any, variables: Any, train: Any, **options: Any) -> tuple[Model, Examples]:
    """As `make_model`, with all of a stream's examples."""
    model, examples = _model.make_model(net, variables, train, **options)
    is_stream = isinstance(train, datasets.Stream)
    return model, _data.in_memory(model, train, "train") if is_stream else examples
