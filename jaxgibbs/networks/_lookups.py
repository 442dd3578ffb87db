"""Whether every token lies inside its table. JAX itself gives NaN or another token's row."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgibbs._core import _jaxprs
from jaxgibbs._core._guard import Require
from jaxgibbs.networks._network import Network, Variables


class _Lookup(NamedTuple):
    """The extremes of the rows that are read from a table, and its length."""

    least: jax.Array
    greatest: jax.Array
    rows: Any


def require_inside_tables(
    require: Require, net: Network, variables: Variables, x: Any, name: str
) -> None:
    """The compiler drops all but the computing of the indices, so this costs one pass over `x`."""
    leaves, inputs = jax.tree.leaves(variables), jax.tree.leaves(x)
    learned = [jnp.issubdtype(jnp.result_type(leaf), jnp.inexact) for leaf in leaves]
    traced = jax.make_jaxpr(net.apply)(variables, x)
    are_inputs = [False] * len(leaves) + [True] * len(inputs)
    are_learned = learned + [False] * len(inputs)
    for least, greatest, rows in _lookups(traced, leaves + inputs, are_inputs, are_learned):
        # A negative index that the model computed by itself is meant to count from the end.
        negative = (least.min() < 0) & jnp.array(
            [(a.astype(float) < 0).any() for a in inputs]
        ).any()
        require(
            ~negative & (greatest < rows).all(),
            f"{name} hold a token outside its table: the network looks up row {{}} in an "
            "embedding whose rows are 0 to {}. Enlarge the embedding, or renumber the tokens, "
            "padding included. If it is a table of positions, the sequences are too long for it.",
            jnp.where(negative, least.min(), greatest.max()),
            rows.max() - 1,
        )


def _lookups(
    traced: Any, arguments: Sequence[Any], are_inputs: list[bool], are_learned: list[bool]
) -> list[_Lookup]:
    """Those of tokens in any table, and of fixed indices, such as positions, in a learned one."""
    if not any(map(_is_unguarded_gather, _jaxprs.all_equations(traced))):
        return []
    flat = _jaxprs.flattened(traced, arguments)
    jaxpr, equations, found = flat.jaxpr, _jaxprs.needed(flat.jaxpr), []
    producer = _jaxprs.producers(jaxpr)

    def reached_from(marks: list[bool]) -> set[int]:
        sources = [var for var, marked in zip(jaxpr.invars, marks, strict=True) if marked]
        return set(map(id, _jaxprs.dependents(equations, sources)))

    of_inputs, of_learned = reached_from(are_inputs), reached_from(are_learned)

    def step(_: int, equation: Any, operands: list[Any]) -> list[Any]:
        inputs = [id(atom) in of_inputs for atom in equation.invars]
        learned = [id(atom) in of_learned for atom in equation.invars]
        if _wraps_negative_indices(equation, producer):
            return [operands[1]]
        if _is_unguarded_gather(equation):
            if not inputs[0] and not learned[1] and (inputs[1] or learned[0]):
                found.extend(_of_gather(equation, *operands, of_inputs=inputs[1]))
        elif equation.primitive.name == "scan":
            found.extend(_of_scan(equation, operands, inputs, learned))
        return _jaxprs.operate(jaxpr, equation, operands)

    _jaxprs.run(jaxpr, equations, [*flat.consts, *arguments], step)
    return found


def _of_gather(
    equation: Any, table: jax.Array, indices: jax.Array, *, of_inputs: bool
) -> list[_Lookup]:
    axes, sizes = (
        equation.params["dimension_numbers"].start_index_map,
        equation.params["slice_sizes"],
    )
    # A fixed index that is negative is meant to count from the end.
    columns = jnp.unstack(indices.astype(int).clip(None if of_inputs else 0), axis=-1)
    return [
        _Lookup(
            column.min(initial=0),
            column.max(initial=0),
            jnp.asarray(table.shape[axis] - sizes[axis] + 1),
        )
        for axis, column in zip(axes, columns, strict=True)
    ]


def _of_scan(
    equation: Any, operands: list[Any], are_inputs: list[bool], are_learned: list[bool]
) -> list[_Lookup]:
    """All turns side by side, since a token does not depend on the state that they carry."""
    body = equation.params["jaxpr"]
    pairs = zip(equation.invars, getattr(body, "jaxpr", body).invars, strict=True)
    axes = [0 if outer.aval.ndim > own.aval.ndim else None for outer, own in pairs]
    return jax.vmap(
        lambda operands: _lookups(body, operands, are_inputs, are_learned),
        in_axes=(axes,),
        axis_size=equation.params["length"],
    )(operands)


def _is_unguarded_gather(equation: Any) -> bool:
    """A model that clips its indices, or names a value for stray ones, has made its choice."""
    if equation.primitive.name != "gather":
        return False
    mode, filling = equation.params["mode"], equation.params["fill_value"]
    if mode == jax.lax.GatherScatterMode.FILL_OR_DROP:
        return filling is None or bool(np.isnan(filling))
    return mode != jax.lax.GatherScatterMode.CLIP


def _wraps_negative_indices(equation: Any, producer: Any) -> bool:
    """Whether it is `where(i < 0, i + rows, i)`, which JAX puts before every lookup."""
    if equation.primitive.name != "select_n" or len(equation.invars) != 3:
        return False
    test, indices, wrapped = equation.invars
    return all(
        made and made.primitive.name == operation and made.invars[0] is indices
        for made, operation in [(producer(test), "lt"), (producer(wrapped), "add")]
    )
