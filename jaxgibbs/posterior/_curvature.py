"""The Gauss-Newton curvature of a network's loss, in one of four structures."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxgibbs import datasets
from jaxgibbs._core import _checks, _device, _memory
from jaxgibbs.networks import Network, Variables
from jaxgibbs.posterior import _model, _sizing
from jaxgibbs.posterior._data import Streamed
from jaxgibbs.posterior._expansion import Expansion, Fit
from jaxgibbs.posterior._model import Model
from jaxgibbs.posterior._sizing import Footprint
from jaxgibbs.posterior._structures import STRUCTURES
from jaxgibbs.posterior._structures._protocol import Structure


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Curvature:
    """A network's summed loss to second order, from `gauss_newton`. Its fields are private."""

    expansion: Expansion
    structure: Structure
    fit: Fit
    has_own_noise: bool = dataclasses.field(metadata={"static": True})

    @property
    def groups(self) -> tuple[tuple[str, ...], ...]:
        """The paths of each scale's weights, input side first."""
        return self.expansion.model.layout.groups

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of weights in each scale."""
        return self.expansion.model.layout.sizes

    @property
    def samples(self) -> int | None:
        """The random directions that stood in for each example's outputs, or None if none did."""
        return self.expansion.samples

    def __repr__(self) -> str:
        return f"Curvature({type(self.structure).__name__.lower()}, sizes={self.sizes})"


def gauss_newton(
    net: Network,
    variables: Variables,
    train: tuple[Any, Any] | datasets.Stream,
    *,
    likelihood: str = "categorical",
    structure: str = "dense",
    groups: Any = None,
    noise_variance: Any = None,
    ignore_label: int | None = None,
    samples: int | None = None,
    batch_size: int | None = None,
) -> Curvature:
    """Expands the summed negative log-likelihood to second order at these weights.

    Its curvature is the Gauss-Newton matrix `H = sum_n J_n' L_n J_n`, where `J_n` is the Jacobian
    of example n's outputs in the weights, and `L_n` is the Hessian of its loss in those outputs.
    The network runs in evaluation mode.

    Args:
        net: the network.
        variables: its weights, which are usually trained.
        train: a pair of inputs and targets, or a stream of such pairs from `datasets.batches`.
            The inputs may be any pytree. Outputs of shape (examples, positions, classes) take
            labels of shape (examples, positions).
        likelihood: "categorical" on the logits of classes, "bernoulli" on one logit for each binary
            label, or "gaussian" around the outputs.
        structure: "dense" and "kernel" are exact, and square in the weights or in the examples
            times outputs. "kronecker" and "diagonal" ignore how layers interact, and fit any size.
        groups: for each scale, input side first, a path in `variables["params"]` such as
            `"Block_0/Dense_1"`, or a tuple of them. Other weights stay frozen. By default, each
            layer of a Flax model is a scale, in call order, and a norm joins the layer before it.
        noise_variance: of the Gaussian likelihood: a scalar, or one value for each output along
            the last axis. If it is not given, `tune` chooses it, and elsewhere it is 1.
        ignore_label: a target that does not count, such as that of padding.
        samples: for "kronecker" and "diagonal", how many fixed random directions stand in for an
            example's outputs. Each costs a backward pass, and H is right on average. By default, H
            is exact up to 100 outputs or wherever that is cheap. As many as the outputs is exact.
        batch_size: examples at a time; by default, what fills about 250 MB, or 250 bytes for each
            weight if that is more. The result is the same.

    Returns:
        A `Curvature`. It serves any prior, noise variance, temperature and alpha.

    Raises:
        MemoryError: if the structure cannot fit. The message names those that can.

    Examples:
        >>> from jaxgibbs import networks
        >>> net, x = networks.mlp((4, 2)), jnp.eye(3)
        >>> curvature = gauss_newton(net, net.init(jax.random.key(0), x), (x, [0, 1, 1]))
        >>> curvature.groups
        (('Dense_0/kernel', 'Dense_0/bias'), ('Dense_1/kernel', 'Dense_1/bias'))

    References:
        Martens, *New insights and perspectives on the natural gradient method* (2020).
    """
    if not isinstance(structure, str) or structure not in STRUCTURES:
        raise ValueError(f"structure must be one of {list(STRUCTURES)}, but is {structure!r}.")
    if samples is not None and STRUCTURES[structure].is_exact:
        raise ValueError(
            f'The {structure} structure is exact. samples needs "kronecker" or "diagonal".'
        )
    model, examples = _model.make_model(
        net,
        variables,
        train,
        likelihood=likelihood,
        noise_variance=noise_variance,
        groups=groups,
        ignore_label=ignore_label,
    )
    data = Streamed(train) if isinstance(train, datasets.Stream) else examples
    count = data.count(model) if isinstance(data, Streamed) else len(examples.y)
    samples = _samples(structure, model, count, samples)
    held, per_example = _footprint(structure, model, count, samples)
    if batch_size is None:
        batch_size = _sizing.curvature_batch(model.layout, count, per_example)
    batch_size = min(_checks.whole_number(batch_size, "batch_size"), count)
    _require_memory(structure, model, count, samples, held + batch_size * per_example)
    expansion = Expansion(model, data, count, batch_size, samples)
    return Curvature(expansion, *STRUCTURES[structure].of(expansion), noise_variance is not None)


def checked(curvature: Any) -> Curvature:
    if not isinstance(curvature, Curvature):
        raise TypeError(
            "curvature must come from posterior.gauss_newton, "
            f"but is of type {type(curvature).__name__}."
        )
    if curvature.fit.errors.ndim > (curvature.expansion.model.noise is not None):
        raise ValueError("curvature holds several, as vmap returns them. Use jax.vmap.")
    return curvature


def with_noise(curvature: Curvature, variance: Any) -> Curvature:
    """One variance only rescales H. One for each output needs the examples again."""
    if variance is None:
        return curvature
    before = curvature.expansion.model
    expansion = dataclasses.replace(curvature.expansion, model=before.with_noise(variance))
    noises: Any = before.noise, expansion.model.noise
    if noises[0].size == noises[1].size == 1:
        structure = curvature.structure.scaled((noises[0] / noises[1]).reshape(()))
    else:
        structure, _ = curvature.structure.of(expansion)
    return Curvature(expansion, structure, curvature.fit, has_own_noise=True)


def _samples(structure: str, model: Model, examples: int, given: Any) -> int | None:
    if STRUCTURES[structure].is_exact:
        return None
    if given is None:
        return _sizing.automatic_samples(model.layout, examples, model.rows)
    return given if _checks.whole_number(given, "samples") < model.rows else None


def _footprint(structure: str, model: Model, examples: int, samples: int | None) -> Footprint:
    rows = samples or model.rows
    held, per_example = STRUCTURES[structure].footprint(model.layout, examples, rows)
    return Footprint(held, per_example + _sizing.numbers_per_example(model.layout, rows))


def _require_memory(
    structure: str, model: Model, examples: int, samples: int | None, numbers: int
) -> None:
    usable, width = _memory.usable_bytes(_device.default()), jnp.result_type(float).itemsize
    if numbers * width <= usable:
        return
    least = {
        name: width
        * sum(_footprint(name, model, examples, _samples(name, model, examples, samples)))
        for name in STRUCTURES
    }
    fitting = [
        f'structure="{name}" ({n / 1e9:,.2f} GB)' for name, n in least.items() if n <= usable
    ]
    ways = [*fitting, "groups= with fewer layers", *["fewer samples"] * bool(samples)]
    _memory.require_within(
        usable,
        numbers * width,
        f"The {structure} posterior of {model.layout.size:,} weights on {examples:,} examples",
        "Lower batch_size." if least[structure] <= usable else f"Use {', or '.join(ways)}.",
    )
