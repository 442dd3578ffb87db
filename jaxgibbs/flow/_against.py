"""The information between each layer and a second continuous variable."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxgibbs import information
from jaxgibbs.flow._functions import Described, describe, is_ours, unbound
from jaxgibbs.flow._view import View

_TARGETS = "targets"


def against(other: str, estimator: Callable[..., Any] = information.ksg) -> Callable[..., Any]:
    """A diagnostic that compares each measured layer with the targets, or with another layer.

    Under its own name, the result gains the estimate in bits, over (seed, step, split, layer).
    With `information.mutual` it also gains the other fields, such as `NAME_standard_error`. A layer
    against itself is NaN. Where an example has many measured positions, one of them is drawn, since
    they are not independent.

    In a network without noise, one layer is a function of any earlier one, so their true mutual
    information is infinite. A finite value says how smooth that function is at this sample size.

    Args:
        other: `"targets"`, or the name of one of the measured layers or views.
        estimator: `information.ksg`, `information.mutual`, or any traceable `f(a, b)` or
            `f(key, a, b)` of two matrices. `ksg` suits narrow layers. `mutual` suits wide ones too,
            but takes seconds for each layer, seed and step.

    Returns:
        A function to pass in `diagnostics=`.

    Examples:
        >>> import numpy as np
        >>> from jaxgibbs import flow
        >>> signal, noise, other = np.random.default_rng(0).normal(size=(3, 1000))
        >>> found = flow.measure_activations(
        ...     {"signal": signal, "other": other}, targets=0.8 * signal + 0.6 * noise,
        ...     diagnostics={"i_targets": against("targets")},
        ... )
        >>> [round(abs(float(bits)), 1) for bits in found.diagnostics["i_targets"]]
        [0.7, 0.0]
    """
    if not isinstance(other, str) or not callable(estimator):
        raise TypeError(
            'against takes a name and a function, as in against("targets", information.ksg).'
        )
    return Against(other, estimator)


@dataclasses.dataclass(frozen=True, repr=False)
class Against(Described):
    other: str
    estimator: Callable[..., Any]

    def __repr__(self) -> str:
        return f"against({self.other!r}, {describe(self.estimator)})"

    def __call__(self, *_: Any, **__: Any) -> None:
        raise TypeError(f"{self!r} can only be passed in diagnostics=.")

    def descriptions(self, name: str) -> dict[str, dict[str, str]]:
        found = {
            name: {
                "long_name": f"I(T; {self.other}) by {describe(unbound(self.estimator))}",
                "units": "bits",
            },
            f"{name}_standard_error": {"long_name": "standard error", "units": "bits"},
        }
        return found if is_ours(self.estimator) else {}

    def on_layers(self, view: View) -> list[Any]:
        other, is_random = self._other(view), "key" in inspect.signature(self.estimator).parameters

        def estimate(name: str) -> Any:
            rows, keys = view.independent(view.row_per_label(name)), [view.keys[name]] * is_random
            return self.estimator(*keys, rows.reshape(len(rows), -1), other)

        def of_layer(name: str) -> Any:
            if name != self.other:
                return estimate(name)
            shapes = jax.eval_shape(lambda: estimate(name))
            return jax.tree.map(lambda each: jnp.full(each.shape, jnp.nan), shapes)

        view.arrays()  # made now, since the view would keep the tracers of `eval_shape`
        return [of_layer(name) for name in view.chosen]

    def _other(self, view: View) -> jax.Array:
        if self.other in view.chosen:
            parts = [view.row_per_label(self.other)]
        elif self.other == _TARGETS:
            parts, labelled = jax.tree.leaves(view.split.y), view.split.classes.shape
            if wrong := [part.shape for part in parts if part.shape[: len(labelled)] != labelled]:
                raise ValueError(
                    f"The layers are measured in rows of shape {labelled}, but the targets have "
                    f"shape {wrong[0]}, so they cannot be compared."
                )
            parts = [view.rows_of(part) for part in parts]
        else:
            raise ValueError(
                f'against needs "targets" or one of the measured layers {list(view.chosen)}, but '
                f"has {self.other!r}. To compare with another layer, add it to layers=."
            )
        return view.independent(jnp.hstack([p.reshape(len(p), -1).astype(float) for p in parts]))
