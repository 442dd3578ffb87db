"""Running a function with some operations in faster forms. Users' models stay as written."""

from collections.abc import Callable
from typing import Any

import jax
import jax.extend.core as jax_core

from jaxgibbs._core import _device, _jaxprs, _windows

Rule = Callable[[Any], Callable[..., jax.Array] | None]
"""From an equation, a function of its operands that gives its one result, or None to keep it."""

_ON_A_CPU: dict[str, Rule] = {
    "conv_general_dilated": _windows.convolution,
    "reduce_window_max": _windows.max_pooling,
}
# Other calls, such as a kernel or a linear solve, may rely on the form of what they hold.
_ENTERED = (*_jaxprs.TRANSPARENT, "scan", "while", "cond")


def faster(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function of arrays, but for rounding, with its loops and calls rewritten too."""

    def call(*arguments: Any) -> Any:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        leaves = jax.tree.leaves(arguments)
        if any(map(_replacement, _jaxprs.all_equations(closed.jaxpr))):
            results = _run(closed.jaxpr, [*closed.consts, *leaves])
        else:
            results = jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *leaves)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return call


def value_and_grad(function: Callable[..., Any]) -> Callable[..., Any]:
    """JAX's own with `has_aux`, rewritten both before and after it is derived."""
    return faster(jax.value_and_grad(faster(function), has_aux=True))


def _replacement(equation: Any) -> Callable[..., jax.Array] | None:
    rule = (_ON_A_CPU if _device.is_cpu() else {}).get(equation.primitive.name)
    return rule(equation) if rule else None


def _run(jaxpr: Any, inputs: list[Any]) -> list[Any]:
    def step(_: int, equation: Any, operands: list[Any]) -> list[Any]:
        if replacement := _replacement(equation):
            return [replacement(*operands)]
        entered = _jaxprs.inner_equations(equation) if equation.primitive.name in _ENTERED else ()
        if any(map(_replacement, entered)):
            equation = equation.replace(params={k: _inside(v) for k, v in equation.params.items()})
        return _jaxprs.operate(jaxpr, equation, operands)

    return _jaxprs.run(jaxpr, jaxpr.eqns, inputs, step)


def _inside(param: Any) -> Any:
    if type(param) is tuple:
        return tuple(map(_inside, param))
    if not hasattr(param, "eqns"):
        return param
    jaxpr, consts = getattr(param, "jaxpr", param), getattr(param, "consts", ())
    shapes = [var.aval for var in jaxpr.invars]
    fresh = jax.make_jaxpr(lambda *values: _run(jaxpr, [*consts, *values]))(*shapes)
    return fresh if isinstance(param, jax_core.ClosedJaxpr) else fresh.jaxpr
