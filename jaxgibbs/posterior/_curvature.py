"""The Gauss-Newton curvature of a network's loss, in one of four structures."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxgibbs._core import _checks, _device, _memory
from jaxgibbs.networks import Network, Variables
from jaxgibbs.posterior import _batches, _jacobian, _model
from jaxgibbs.posterior._batches import Footprint
from jaxgibbs.posterior._blockwise import Diagonal, Kronecker
from jaxgibbs.posterior._dense import Dense
from jaxgibbs.posterior._expansion import Expansion
from jaxgibbs.posterior._kernel import Kernel
from jaxgibbs.posterior._model import Model

Structure = Dense | Kernel | Kronecker | Diagonal

# From the most faithful to the least.
STRUCTURES: dict[str, type[Structure]] = {
    "dense": Dense,
    "kernel": Kernel,
    "kronecker": Kronecker,
    "diagonal": Diagonal,
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Curvature:
    """A network's summed loss to second order, from `gauss_newton`. Its fields are private."""

    expansion: Expansion
    structure: Structure

    @property
    def groups(self) -> tuple[tuple[str, ...], ...]:
        """The paths of each scale's weights, input side first."""
        return self.expansion.model.layout.groups

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of weights in each scale."""
        return self.expansion.model.layout.sizes

    def __repr__(self) -> str:
        return f"Curvature({type(self.structure).__name__.lower()}, sizes={self.sizes})"


def gauss_newton(
    net: Network,
    variables: Variables,
    train: tuple[Any, Any],
    *,
    likelihood: str = "categorical",
    structure: str = "dense",
    groups: Any = None,
    noise_variance: Any = None,
    batch_size: int | None = None,
) -> Curvature:
    """Expands the summed negative log-likelihood at these weights: value, gradient and curvature.

    The network runs in evaluation mode. One curvature serves any prior, temperature and alpha.

    Args:
        train: a pair of inputs and labels, or of inputs and real targets.
        likelihood: "categorical" on the logits of classes, "bernoulli" on one logit for each binary
            label, or "gaussian" around the outputs.
        structure: "dense" and "kernel" are exact, and square in the weights or in the examples
            times outputs. "kronecker" and "diagonal" ignore how layers interact, and fit any size.
        groups: for each scale, input side first, a path in `variables["params"]` such as
            `"Block_0/Dense_1"`, or a tuple of them. Other weights stay frozen. By default, each
            layer of a Flax model is a scale, in call order, and a norm joins the layer before it.
        noise_variance: of the Gaussian likelihood; 1 by default.
        batch_size: examples at a time; by default, what fills about 250 MB. The result is the same.

    Examples:
        >>> from jaxgibbs import networks
        >>> net, x = networks.mlp((4, 2)), jnp.eye(3)
        >>> curvature = gauss_newton(net, net.init(jax.random.key(0), x), (x, [0, 1, 1]))
        >>> curvature.groups
        (('Dense_0/kernel', 'Dense_0/bias'), ('Dense_1/kernel', 'Dense_1/bias'))
    """
    if not isinstance(structure, str) or structure not in STRUCTURES:
        raise ValueError(f"structure must be one of {list(STRUCTURES)}, but is {structure!r}.")
    model, examples = _model.make_model(
        net, variables, train, likelihood=likelihood, noise_variance=noise_variance, groups=groups
    )
    if unsupported := _unsupported(structure, model):
        raise ValueError(
            f"The Kronecker structure cannot handle {unsupported}: it needs each matrix to be the "
            "kernel of one Dense or ungrouped Conv, used once and outside any scan. Leave these "
            "out of groups, which freezes them, or choose another structure."
        )
    count = len(examples.x)
    held, per_example = _footprint(structure, model, count)
    if batch_size is None:
        batch_size = _batches.automatic_batch(count, per_example)
    batch_size = min(_checks.whole_number(batch_size, "batch_size"), count)
    _require_memory(structure, model, count, held + batch_size * per_example)
    expansion = Expansion(model, examples, batch_size)
    return Curvature(expansion, STRUCTURES[structure].of(expansion))


def checked(curvature: Any) -> Curvature:
    if not isinstance(curvature, Curvature):
        raise TypeError(
            "curvature must come from posterior.gauss_newton, "
            f"but is of type {type(curvature).__name__}."
        )
    return curvature


def _unsupported(structure: str, model: Model) -> list[str]:
    return Kronecker.unsupported(model.layout, model.variables) if structure == "kronecker" else []


def _footprint(structure: str, model: Model, examples: int) -> Footprint:
    rows = model.likelihood.rank(model.layout.outputs)
    held, per_example = STRUCTURES[structure].footprint(model.layout, examples, rows)
    return Footprint(held, per_example + _jacobian.numbers_per_example(model.layout, rows))


def _require_memory(structure: str, model: Model, examples: int, numbers: int) -> None:
    usable, width = _memory.usable_bytes(_device.default()), jnp.result_type(float).itemsize
    if numbers * width <= usable:
        return
    least = {
        name: width * sum(_footprint(name, model, examples))
        for name in STRUCTURES
        if not _unsupported(name, model)
    }
    fitting = [
        f'structure="{name}" ({n / 1e9:,.2f} GB)' for name, n in least.items() if n <= usable
    ]
    ways = [*fitting, "groups= with fewer layers"]
    _memory.require_within(
        usable,
        numbers * width,
        f"The {structure} posterior of {model.layout.size:,} weights on {examples:,} examples",
        "Lower batch_size." if least[structure] <= usable else f"Use {', or '.join(ways)}.",
    )
