"""Reading traced programs, and running them one operation at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.extend.core as jax_core
from jax.interpreters import partial_eval

# Calls that change nothing about what is computed. Their names differ between versions of JAX.
TRANSPARENT = ("jit", "pjit", "closed_call", "remat", "remat2", "checkpoint")

Step = Callable[[int, Any, list[Any]], Sequence[Any]]
"""`step(position, equation, operands)` gives the results of one operation."""


def variables_of(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, jax_core.Literal)]


def all_equations(jaxpr: Any) -> Iterator[Any]:
    """Its own, and those of its loops, branches and calls."""
    for equation in jaxpr.eqns:
        yield equation
        yield from inner_equations(equation)


def inner_equations(equation: Any) -> Iterator[Any]:
    for inner in jax_core.jaxprs_in_params(equation.params):
        yield from all_equations(inner)


def atoms_read(jaxpr: Any, equations: Iterable[Any]) -> list[Any]:
    """By these equations, or as outputs."""
    return [*(atom for equation in equations for atom in equation.invars), *jaxpr.outvars]


def constants(closed: Any) -> Iterator[Any]:
    """Those of a closed program and of its loops, branches and calls, in order."""
    jaxpr = getattr(closed, "jaxpr", closed)
    literals = [a.val for a in atoms_read(jaxpr, jaxpr.eqns) if isinstance(a, jax_core.Literal)]
    yield from [*getattr(closed, "consts", ()), *literals]
    for equation in jaxpr.eqns:
        for inner in jax.tree.leaves(dict(equation.params)):
            if hasattr(inner, "eqns"):
                yield from constants(inner)


def needed(jaxpr: Any) -> list[Any]:
    """The equations on which an output depends."""
    wanted, equations = set(variables_of(jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if not wanted.isdisjoint(equation.outvars):
            wanted.update(variables_of(equation.invars))
            equations.append(equation)
    return equations[::-1]


def arguments_read(closed: Any) -> list[int]:
    """The places of the arguments on which an output depends, through loops and calls too."""
    jaxpr = getattr(closed, "jaxpr", closed)
    _, read = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return [place for place, is_read in enumerate(read) if is_read]


def dependents(equations: Iterable[Any], sources: Iterable[Any]) -> set[Any]:
    """The sources, and every variable that is computed from one of them."""
    reached = set(sources)
    for equation in equations:
        if not reached.isdisjoint(variables_of(equation.invars)):
            reached.update(equation.outvars)
    return reached


def producers(jaxpr: Any) -> Callable[[Any], Any]:
    """A function from a variable to the equation that computes it, or to None."""
    by_identity = {id(var): equation for equation in jaxpr.eqns for var in equation.outvars}
    return lambda atom: by_identity.get(id(atom))


def run(jaxpr: Any, equations: list[Any], inputs: Sequence[Any], step: Step) -> list[Any]:
    """The outputs, from the values of the constants and then of the arguments."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, jax_core.Literal) else values[atom] for atom in atoms]

    for position, equation in enumerate(equations):
        results = step(position, equation, read(equation.invars))
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def operate(owner: Any, equation: Any, operands: Sequence[Any]) -> list[Any]:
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


def inline(
    closed: Any, arguments: Sequence[Any], do: Callable[..., list[Any]] = operate
) -> list[Any]:
    """Runs it with `jit` and `remat` opened up. `do` stands in for `operate` on all else."""
    jaxpr = getattr(closed, "jaxpr", closed)

    def step(_: int, equation: Any, operands: list[Any]) -> list[Any]:
        if equation.primitive.name not in TRANSPARENT:
            return do(jaxpr, equation, operands)
        return inline(equation.params.get("jaxpr") or equation.params["call_jaxpr"], operands, do)

    return run(jaxpr, jaxpr.eqns, [*getattr(closed, "consts", ()), *arguments], step)


def flattened(closed: Any, arguments: Sequence[Any]) -> Any:
    """The same program without `jit` and `remat`. Of the arguments, only the shapes are read."""
    return jax.make_jaxpr(lambda *values: inline(closed, values))(*arguments)
