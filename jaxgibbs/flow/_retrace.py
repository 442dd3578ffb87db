"""Noticing that one of the user's functions computes something else than when it was compiled.

`jit` knows a function by its identity. One that reads a global, such as a penalty's weight, would
keep its first value. So each call traces them anew, and a hash of that joins the plan.
"""

from collections.abc import Callable
from typing import Any

import jax

from jaxgibbs import _fingerprint
from jaxgibbs._examples import Examples
from jaxgibbs.flow._estimates import is_ours, on_layer
from jaxgibbs.flow._plan import Plan
from jaxgibbs.networks import Variables
from jaxgibbs.networks._network import FlaxNetwork


def as_of_now(plan: Plan, key: jax.Array, variables: Variables, examples: Examples) -> Plan:
    """For the functions that measure."""
    on_layers = [each for _, each in plan.estimators + plan.diagnostics if not is_ours(each)]
    if isinstance(plan.net, FlaxNetwork) and not (plan.loss or plan.probes or on_layers):
        return plan

    def call_each(key: jax.Array, variables: Variables, x: jax.Array, y: jax.Array) -> Any:
        layers = plan.net.apply(variables, x)
        return (
            layers,
            plan.loss and plan.loss(layers["logits"].astype(float), y),
            [on_layer(f, key, layers[plan.layers[0].name], y, plan.num_classes) for f in on_layers],
            [probe(variables, layers, y) for _, probe in plan.probes],
        )

    return with_trace(plan, call_each, key, variables, *examples)


def with_trace(plan: Plan, function: Callable[..., Any], *arguments: Any) -> Plan:
    return plan._replace(traces=(*plan.traces, _fingerprint.of_trace(function, *arguments)))
