"""A network on one example, as a flat list of operations that can be read and stepped through.

Reading the traced program, not the modules, serves linen, NNX and plain JAX alike.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.extend.core as jax_core
import jax.numpy as jnp

from jaxgibbs._core import _jaxprs
from jaxgibbs.networks import Network, Variables


class Program(NamedTuple):
    """Its arguments are the variables' `leaves`, and then the arrays of one example."""

    jaxpr: Any
    constants: Sequence[Any]
    equations: list[Any]  # only those on which the output depends
    leaves: int

    def run(self, arguments: Sequence[Any], step: _jaxprs.Step) -> jax.Array:
        """The output, with `step(position, equation, operands)` doing each operation."""
        return _jaxprs.run(self.jaxpr, self.equations, [*self.constants, *arguments], step)[0]


def outputs(net: Network, variables: Variables, example: Any) -> jax.Array:
    """With one axis at least."""
    try:
        found = net.apply(variables, jax.tree.map(lambda leaf: leaf[None], example))["logits"]
    except Exception as error:
        error.add_note("It ran on a batch of one example, whose axis a bare squeeze() would drop.")
        raise
    return jnp.atleast_1d(found[0] if found.shape[:1] == (1,) else found).astype(float)


def trace(net: Network, variables: Variables, x: Any) -> Program:
    """For one example of the batch `x`."""
    example = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), x)
    leaves, tree = jax.tree.flatten((variables, example))

    def output(*arguments: Any) -> jax.Array:
        return outputs(net, *jax.tree.unflatten(tree, arguments))

    with jax.default_matmul_precision("highest"):
        flat = _jaxprs.flattened(jax.make_jaxpr(output)(*leaves), leaves)
    weights = len(jax.tree.leaves(variables))
    return Program(flat.jaxpr, flat.consts, _jaxprs.needed(flat.jaxpr), weights)


def captured_shapes(jaxpr: Any) -> Iterator[tuple[int, ...]]:
    """Of the arrays that the output depends on and that are no argument, however deep they lie."""
    equations = _jaxprs.needed(jaxpr)
    for atom in _jaxprs.atoms_read(jaxpr, equations):
        if (isinstance(atom, jax_core.Literal) or atom in jaxpr.constvars) and atom.aval.size > 1:
            yield atom.aval.shape
    for equation in equations:
        for inner in jax_core.jaxprs_in_params(equation.params):
            yield from captured_shapes(inner)
