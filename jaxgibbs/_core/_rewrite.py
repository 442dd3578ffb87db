"""Running a function with some operations in faster forms. Users' models stay as written.

The function is traced first, as under `jit`. So, as there, a custom derivative in it cannot close
over a traced array, unless it has been differentiated by then.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.extend.core as jax_core

from jaxgibbs._core import _device, _jaxprs, _windows
from jaxgibbs._core._windows import Replacement

Rules = Mapping[str, Callable[[Any], Replacement]]
"""By the name of the operation that each applies to."""

_OF_A_MODEL: Rules = {
    "conv_general_dilated": _windows.narrow_convolution,
    "reduce_window_max": _windows.max_pooling,
}
_OF_A_PROGRAM: Rules = {"conv_general_dilated": _windows.plain_convolution}
# Other calls, such as a kernel or a linear solve, may rely on the form of what they hold.
_ENTERED = (*_jaxprs.TRANSPARENT, "scan", "while", "cond")


def model(forward: Callable[..., Any]) -> Callable[..., Any]:
    """For one network's forward pass, so that its gradient follows from the faster forms."""
    return functools.partial(_rewritten, _OF_A_MODEL, forward)


def program(function: Callable[..., Any]) -> Callable[..., Any]:
    """For what `grad` and `vmap` have made of a forward pass."""
    return functools.partial(_rewritten, _OF_A_PROGRAM, function)


def _rewritten(rules: Rules, function: Callable[..., Any], *arguments: Any) -> Any:
    # JAX would reuse the trace of a function that it knows, though a global in it has changed.
    closed, shapes = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)(*arguments)
    results = _run(rules, closed.jaxpr, closed.consts, jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _replacement(rules: Rules, equation: Any) -> Replacement:
    rule = rules.get(equation.primitive.name)
    return rule(equation) if rule and _device.is_cpu() else None


def _run(rules: Rules, jaxpr: Any, consts: Any, arguments: Any) -> list[Any]:
    replacement = functools.partial(_replacement, rules)
    if not any(map(replacement, _jaxprs.all_equations(jaxpr))):
        return jax.core.eval_jaxpr(jaxpr, consts, *arguments)

    def step(_: int, equation: Any, operands: list[Any]) -> list[Any]:
        if faster := replacement(equation):
            return [faster(*operands)]
        entered = _jaxprs.inner_equations(equation) if equation.primitive.name in _ENTERED else ()
        if any(map(replacement, entered)):
            params = {name: _inside(rules, value) for name, value in equation.params.items()}
            equation = equation.replace(params=params)
        return _jaxprs.operate(jaxpr, equation, operands)

    return _jaxprs.run(jaxpr, jaxpr.eqns, [*consts, *arguments], step)


def _inside(rules: Rules, param: Any) -> Any:
    if type(param) is tuple:
        return tuple(_inside(rules, each) for each in param)
    if not hasattr(param, "eqns"):
        return param
    jaxpr, consts = getattr(param, "jaxpr", param), getattr(param, "consts", ())
    shapes = [var.aval for var in jaxpr.invars]
    fresh = jax.make_jaxpr(lambda *values: _run(rules, jaxpr, consts, values))(*shapes)
    return fresh if isinstance(param, jax_core.ClosedJaxpr) else fresh.jaxpr
