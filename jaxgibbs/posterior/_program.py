"""A network on one example, as a flat list of operations that can be read and stepped through.

Reading the traced program, not the modules, serves linen, NNX and plain JAX alike.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.extend.core as jax_core

from jaxgibbs.networks import Network, Variables

# Calls that change nothing about what is computed. Their names differ between versions of JAX.
_TRANSPARENT = ("jit", "pjit", "closed_call", "remat", "remat2", "checkpoint")

Step = Callable[[int, Any, list[Any]], Sequence[Any]]


class Program(NamedTuple):
    """Its arguments are the leaves of the variables, and then one example."""

    jaxpr: Any
    constants: Sequence[Any]
    equations: list[Any]  # only those on which the output depends

    def run(self, arguments: Sequence[Any], step: Step) -> jax.Array:
        """The output, with `step(position, equation, operands)` doing each operation."""
        return _run(self.jaxpr, self.equations, [*self.constants, *arguments], step)[0]

    def operate(self, equation: Any, operands: Sequence[Any]) -> list[Any]:
        return _operate(self.jaxpr, equation, operands)


def outputs(net: Network, variables: Variables, example: jax.Array) -> jax.Array:
    try:
        return net.apply(variables, example[None])["logits"].ravel()
    except Exception as error:
        error.add_note("It ran on a batch of one example, whose axis a bare squeeze() would drop.")
        raise


def trace(net: Network, variables: Variables, example: Any) -> Program:
    leaves, tree = jax.tree.flatten(variables)

    def output(*arguments: Any) -> jax.Array:
        return outputs(net, jax.tree.unflatten(tree, arguments[:-1]), arguments[-1])

    with jax.default_matmul_precision("highest"):
        nested = jax.make_jaxpr(output)(*leaves, example)
        flat = jax.make_jaxpr(lambda *arguments: _inline(nested, arguments))(*leaves, example)
    return Program(flat.jaxpr, flat.consts, _needed(flat.jaxpr))


def variables_of(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, jax_core.Literal)]


def captured_shapes(jaxpr: Any) -> Iterator[tuple[int, ...]]:
    """Of the arrays that the output depends on and that are no argument, however deep they lie."""
    for equation in _needed(jaxpr):
        for atom in equation.invars:
            if (
                isinstance(atom, jax_core.Literal) or atom in jaxpr.constvars
            ) and atom.aval.size > 1:
                yield atom.aval.shape
        for inner in jax_core.jaxprs_in_params(equation.params):
            yield from captured_shapes(inner)


def _inline(closed: Any, arguments: Sequence[Any]) -> list[Any]:
    jaxpr = getattr(closed, "jaxpr", closed)

    def step(_: int, equation: Any, operands: list[Any]) -> list[Any]:
        if equation.primitive.name in _TRANSPARENT:
            return _inline(equation.params.get("jaxpr") or equation.params["call_jaxpr"], operands)
        return _operate(jaxpr, equation, operands)

    return _run(jaxpr, _needed(jaxpr), [*getattr(closed, "consts", ()), *arguments], step)


def _needed(jaxpr: Any) -> list[Any]:
    wanted, equations = set(variables_of(jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if not wanted.isdisjoint(equation.outvars):
            wanted.update(variables_of(equation.invars))
            equations.append(equation)
    return equations[::-1]


def _run(jaxpr: Any, equations: list[Any], inputs: Sequence[Any], step: Step) -> list[Any]:
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, jax_core.Literal) else values[atom] for atom in atoms]

    for position, equation in enumerate(equations):
        results = step(position, equation, read(equation.invars))
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _operate(owner: Any, equation: Any, operands: Sequence[Any]) -> list[Any]:
    """Runs one equation as a program of its own, which is the public way to do it."""
    given = {
        atom: value
        for atom, value in zip(equation.invars, operands, strict=True)
        if not isinstance(atom, jax_core.Literal)
    }
    debug_info = owner.debug_info.with_unknown_names()
    alone = jax_core.Jaxpr(
        [], list(given), equation.outvars, [equation], equation.effects, debug_info
    )
    return jax.core.eval_jaxpr(alone, [], *given.values())
