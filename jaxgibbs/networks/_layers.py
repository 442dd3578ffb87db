"""Finding the layers of a user's model, whichever library it is written in."""

import collections
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.extend.core as jax_core
from jax.ad_checkpoint import checkpoint_name

from jaxgibbs._core import _jaxprs
from jaxgibbs.networks._network import Layers

Named = list[tuple[str, jax.Array]]
Blocks = tuple[type, ...]
_MARK = "jaxgibbs layer "


def find_layers(
    sowing: Callable[[], tuple[jax.Array, list[Any]]] | None,
    marking: Callable[[], jax.Array],
    blocks: Blocks,
) -> Layers:
    """The outputs of any `blocks`, or what the model sows, or the inputs of its linear layers.

    The logits follow them.

    Args:
        sowing: runs the model, and returns its logits and its collections of sown values.
            None is for a library that cannot sow.
        marking: runs it with each block or else each linear layer called through `marked_call`, and
            returns the logits.
    """
    if blocks:
        logits, named = _block_outputs(marking, blocks)
    else:
        sown = sowing and _sown(sowing)
        logits, named = sown if sown and sown[1] else _linear_inputs(marking)
    repeats, layers = collections.Counter(name for name, _ in named), Layers()
    seen: collections.Counter[str] = collections.Counter()
    for name, value in named:
        layers[f"{name}[{seen[name]}]" if repeats[name] > 1 else name] = value
        seen[name] += 1
    layers["logits"] = logits
    return layers


def checked_blocks(blocks: Any) -> Blocks:
    kinds = tuple(blocks) if isinstance(blocks, list | tuple) else (blocks,)
    if blocks is not None and not all(isinstance(kind, type) for kind in kinds):
        raise TypeError(f"blocks must be a class of module, or several, but is {blocks!r}.")
    return () if blocks is None else kinds


def marked_call(
    name: str, call: Callable[..., Any], args: Any, kwargs: Any, *, is_block: bool, mark: Any = None
) -> Any:
    """Marks a block's first output, or a linear layer's first argument."""
    mark = mark or _mark
    if not is_block:
        mark(f"{name}:in", (*args, *kwargs.values())[0])
    output = call(*args, **kwargs)
    if is_block:
        mark(f"{name}:out", jax.tree.leaves(output)[0])
    return output


def _mark(layer: str, value: jax.Array) -> None:
    """Leaves a mark in the traced program. The value itself could not leave a `remat`."""
    checkpoint_name(value, _MARK + layer)


def mark_under_vmap(layer: str, value: jax.Array) -> None:
    """The same, with the axes of any `vmap` first. By itself, `vmap` may leave them anywhere."""

    @jax.custom_batching.custom_vmap
    def mark(value: jax.Array) -> jax.Array:
        return checkpoint_name(value, _MARK + layer)

    mark.def_vmap(lambda size, batched, value: (mark(value), batched[0]))
    mark(value)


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


def _marked_values(marking: Callable[[], jax.Array]) -> tuple[jax.Array, list[tuple[str, Any]]]:
    calls: list[tuple[str, Any]] = []

    def operate(owner: Any, equation: Any, operands: list[Any]) -> list[Any]:
        if layer := _marked(equation):
            calls.append((layer, operands[0]))
            return operands
        # Inside a loop or a branch, a layer has no single value, which None stands for.
        calls.extend(
            (name, None) for name in map(_marked, _jaxprs.inner_equations(equation)) if name
        )
        return _jaxprs.operate(owner, equation, operands)

    (logits,) = _jaxprs.inline(jax.make_jaxpr(marking)(), [], operate)
    return logits, calls


def _block_outputs(marking: Callable[[], jax.Array], blocks: Blocks) -> tuple[jax.Array, Named]:
    logits, calls = _marked_values(marking)
    if looped := [name for name, value in calls if value is None]:
        raise ValueError(
            f"{looped[0]!r} lies inside a scan or a branch, so blocks= cannot take its value. "
            "Leave blocks= out, and have the block sow its output."
        )
    if not calls:
        raise ValueError(f"The model calls no module of {[kind.__name__ for kind in blocks]}.")
    return logits, calls


def _linear_inputs(marking: Callable[[], jax.Array]) -> tuple[jax.Array, Named]:
    """The first layer's input is left out as the data, unless the last layer reads it too."""
    logits, calls = _marked_values(marking)
    named: Named = []
    for layer, value in calls:
        is_data = value is calls[0][1] and value is not calls[-1][1]
        if value is not None and not is_data and not any(value is other for _, other in named):
            named.append((layer, value))
    return logits, named


def _marked(equation: Any) -> str | None:
    if equation.primitive.name == "custom_vmap_call":
        equation = next(_jaxprs.inner_equations(equation), equation)
    name = equation.params["name"] if equation.primitive.name == "name" else ""
    return name.removeprefix(_MARK) if name.startswith(_MARK) else None
