"""Finding the layers of a user's model, whichever of Flax's two kinds it is."""

import collections
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.extend.core as jax_core

from jaxgibbs.networks._network import Layers

Named = list[tuple[str, jax.Array]]
Watcher = Callable[[str, jax.Array], None]


def find_layers(
    sowing: Callable[[], tuple[jax.Array, list[Any]]],
    watching: Callable[[Watcher], jax.Array],
    *,
    hidden: bool,
) -> Layers:
    """What the model sows, or else the inputs of its linear layers, and then its logits.

    Args:
        sowing: runs the model, and returns its logits and its collections of sown values.
        watching: runs it while reporting each linear layer's name and input. Returns the logits.
        hidden: False for the logits alone.
    """
    logits, named = _sown(sowing)
    if not hidden:
        return Layers(logits=logits)
    if not named:
        logits, named = _linear_inputs(watching)
    repeats, layers = collections.Counter(name for name, _ in named), Layers()
    seen: collections.Counter[str] = collections.Counter()
    for name, value in named:
        layers[f"{name}[{seen[name]}]" if repeats[name] > 1 else name] = value
        seen[name] += 1
    layers["logits"] = logits
    return layers


def checked_logits(output: Any, select: Callable[[Any], Any] | None) -> jax.Array:
    logits = output if select is None else select(output)
    if not isinstance(logits, jax.Array):
        raise TypeError(
            f"The model gives a {type(logits).__name__} where one array of logits is needed. "
            "Pick them out with logits=, as in logits=lambda output: output[0]."
        )
    return logits


def _sown(sowing: Callable[[], tuple[jax.Array, list[Any]]]) -> tuple[jax.Array, Named]:
    """Flax keeps no order among sown values, so it is read from the traced program."""
    traced, (_, sown) = jax.make_jaxpr(sowing, return_shape=True)()
    logits, *values = jax_core.jaxpr_as_fun(traced)()
    logits_var, *sown_vars = traced.jaxpr.outvars
    if _is_softmax(traced.jaxpr, logits_var):
        raise ValueError(
            "The model ends in a softmax, but the loss and the Gibbs measure need logits. "
            "Remove it, or pass logits=lambda p: jnp.log(p + 1e-30)."
        )
    found = []
    paths = [path for path, _ in jax.tree.leaves_with_path(sown)]
    for path, var, value in zip(paths, sown_vars, values, strict=True):
        name = "/".join(str(step.key) for step in path if hasattr(step, "key"))
        for place, index in _places(traced.jaxpr, var):
            # Models also sow scalars, such as auxiliary losses.
            if var is not logits_var and jax.numpy.ndim(value) > len(index):
                found.append((place, "logits:sown" if name == "logits" else name, value[index]))
    return logits, [(name, value) for _, name, value in sorted(found, key=lambda each: each[0])]


def _places(jaxpr: Any, var: Any) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """When a value is computed, as a key to sort by, and its index if a scan has stacked it."""
    position, equation = _producer(jaxpr, var)
    inner = _inner(equation, var)
    if inner is None:
        yield (position,), ()
    elif equation.primitive.name == "scan" and var.aval.ndim > inner[1].aval.ndim:
        slots = range(var.aval.shape[0])
        for turn, slot in enumerate(reversed(slots) if equation.params["reverse"] else slots):
            for place, index in _places(*inner):
                yield (position, turn, *place), (slot, *index)
    elif equation.primitive.name == "scan":  # the carry, which is ready after the last turn
        yield (position, equation.params["length"]), ()
    elif passed := [k for k, given in enumerate(inner[0].invars) if given is inner[1]]:
        yield from _places(jaxpr, equation.invars[passed[0]])  # sown earlier, and handed through
    else:
        for place, index in _places(*inner):
            yield (position, *place), index


def _is_softmax(jaxpr: Any, var: Any) -> bool:
    _, equation = _producer(jaxpr, var)
    if inner := _inner(equation, var):
        return _is_softmax(*inner)
    if equation and equation.primitive.name in ("convert_element_type", "reshape", "squeeze"):
        return _is_softmax(jaxpr, equation.invars[0])
    if equation is None or equation.primitive.name != "div":
        return False
    _, numerator = _producer(jaxpr, equation.invars[0])
    return numerator is not None and numerator.primitive.name == "exp"


def _producer(jaxpr: Any, var: Any) -> tuple[int, Any]:
    """The equation that computes `var`, and its position; (-1, None) for an input."""
    for position, equation in enumerate(jaxpr.eqns):
        if any(var is output for output in equation.outvars):
            return position, equation
    return -1, None


def _inner(equation: Any, var: Any) -> tuple[Any, Any] | None:
    """For a jit, remat or scan: its program, and what `var` is called there."""
    programs = [] if equation is None else list(jax_core.jaxprs_in_params(equation.params))
    if len(programs) != 1:
        return None
    (program,) = programs
    if (len(program.invars), len(program.outvars)) != (len(equation.invars), len(equation.outvars)):
        return None
    return program, program.outvars[equation.outvars.index(var)]


def _linear_inputs(watching: Callable[[Watcher], jax.Array]) -> tuple[jax.Array, Named]:
    named: Named = []
    outermost = jax_core.get_opaque_trace_state()

    def watch(name: str, value: jax.Array) -> None:
        if jax_core.get_opaque_trace_state() != outermost:
            raise ValueError(
                f"The linear layer {name!r} runs inside scan, remat or another transform, where "
                "its input cannot be read. Mark the layers to measure with sow, such as an RNN's "
                'last state: self.sow("intermediates", "hidden", x). To sow inside a linen scan, '
                'put "intermediates": 0 among its variable_axes.'
            )
        if not any(value is earlier for _, earlier in named):
            named.append((f"{name}:in", value))

    logits = watching(watch)
    return logits, named[1:]
