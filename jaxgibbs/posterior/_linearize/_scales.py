"""Which weights form each scale: as the user names them, or in the order of their use."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax.extend.core as jax_core

from jaxgibbs.posterior._linearize._operations import Program

Groups = tuple[tuple[int, ...], ...]

_EXAMPLE = 'groups=["Dense_0", ("Dense_1", "LayerNorm_0")]'
# Flax's names for weights that are no layer by themselves, whatever their shape.
_MINOR = ("bias", "scale")
# Marks a value that depends on the example.
_DATA = -1


def named(groups: Any, paths: dict[int, str]) -> Groups:
    """The leaves under each group's prefixes. `paths` holds those of the weights, by leaf."""
    if isinstance(groups, set | frozenset | Mapping):
        raise TypeError(f"groups must be a list, since their order matters, as in {_EXAMPLE}.")
    entries = _as_list(groups)
    if not entries:
        raise ValueError(f"groups is empty. Give one entry for each scale, as in {_EXAMPLE}.")
    owner: dict[int, int] = {}
    for scale, entry in enumerate(entries):
        if not (prefixes := _as_list(entry)):
            raise ValueError(f"groups[{scale}] is empty, so it matches no weights.")
        for leaf in (leaf for prefix in prefixes for leaf in _matching(prefix, paths)):
            if owner.setdefault(leaf, scale) != scale:
                raise ValueError(
                    f"The groups {entries[owner[leaf]]!r} and {entry!r} overlap: both hold "
                    f"{paths[leaf]!r}. Each weight belongs to one scale at most."
                )
    return tuple(
        tuple(leaf for leaf in paths if owner.get(leaf) == scale) for scale in range(len(entries))
    )


def in_call_order(program: Program, paths: dict[int, str]) -> Groups:
    """A scale for each matrix. A vector joins its module's, or else the one before it."""
    sources = [{k if k < program.leaves else _DATA} for k in range(len(program.jaxpr.invars))]
    used = _first_uses(program.jaxpr, program.equations, sources)
    order = [leaf for leaf in dict.fromkeys([*used, *paths]) if leaf in paths]
    module = {leaf: path.rpartition("/")[0] for leaf, path in paths.items()}
    shapes = [var.aval.shape for var in program.jaxpr.invars]
    matrices = [leaf for leaf in order if _is_matrix(paths[leaf], shapes[leaf])]
    groups: list[list[int]] = [[] for _ in range(len(matrices) or 1)]
    scale = 0
    for leaf in order:
        siblings = [k for k, matrix in enumerate(matrices) if module[matrix] == module[leaf]]
        scale = matrices.index(leaf) if leaf in matrices else scale
        # In a scan a bias can come before its kernel. Leaves at the top level share no module.
        has_own_matrix = len(siblings) == 1 and module[leaf]
        groups[siblings[0] if has_own_matrix else scale].append(leaf)
    return tuple(map(tuple, groups))


def _is_matrix(path: str, shape: tuple[int, ...]) -> bool:
    name = path.split("/")[-1]
    return name == "kernel" or (name not in _MINOR and sum(size > 1 for size in shape) > 1)


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _matching(prefix: Any, paths: dict[int, str]) -> list[int]:
    if not isinstance(prefix, str):
        raise TypeError(f"groups must hold paths, as in {_EXAMPLE}, but holds {prefix!r}.")
    # Whole names only, so that Dense_1 is not Dense_10.
    start = f"{prefix.strip('/')}/".lstrip("/")
    leaves = [leaf for leaf, path in paths.items() if f"{path}/".startswith(start)]
    if not leaves:
        modules = list(dict.fromkeys(path.rpartition("/")[0] or path for path in paths.values()))
        raise ValueError(
            f'The group {prefix!r} matches no weights. Those in variables["params"] are under '
            f"{modules}."
        )
    return leaves


def _first_uses(jaxpr: Any, equations: Sequence[Any], given: list[set[int]]) -> Iterator[int]:
    """Leaves, as they or values made from them meet the example. A mere cast is no use."""
    sources = dict(zip(jaxpr.invars, given, strict=True))
    for equation in equations:
        operands = [
            set() if isinstance(atom, jax_core.Literal) else sources.get(atom, set())
            for atom in equation.invars
        ]
        merged: set[int] = set().union(*operands)
        if _DATA in merged:
            for inner in jax_core.jaxprs_in_params(equation.params):
                if len(inner.invars) == len(operands):
                    yield from _first_uses(inner, inner.eqns, operands)
            yield from sorted(merged)
            merged = {_DATA}
        sources.update(dict.fromkeys(equation.outvars, merged))
