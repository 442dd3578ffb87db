"""Changes that might be faster on a GPU. A winner moves into the package, and a loser is deleted.

Being changes to the package, they alone among the benchmarks reach into its private modules.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgibbs._core import _lapack, _rewrite

# The estimators and solvers do not pass through the package's rewriting, so they are given to it.
wrap = _rewrite.program
SIX, THREE = "BF16_BF16_F32_X6", "TF32_TF32_F32_X3"


class Change(NamedTuple):
    """New values for the package's names, options for XLA, and arguments for the work."""

    patches: Mapping[str, Any] = {}
    flags: Mapping[str, Any] = {}
    options: Mapping[str, Any] = {}

    def __add__(self, other: Any) -> "Change":
        return Change(*(mine | theirs for mine, theirs in zip(self, other, strict=True)))


def rewriting(algorithm: str | None, *, windows: bool = False) -> Change:
    """Float32 products by that algorithm, and convolutions and pooling as on a CPU."""

    def replacement(rules: Any, equation: Any) -> Any:
        name, params = equation.primitive.name, equation.params
        if windows and name in rules:
            return rules[name](equation)
        single = all(var.aval.dtype == "float32" for var in equation.invars + equation.outvars)
        # A CPU has no TF32.
        offered = algorithm == SIX or (algorithm and jax.default_backend() == "gpu")
        if offered and name == "dot_general" and single:
            axes = params["dimension_numbers"]
            return functools.partial(
                jax.lax.dot_general, dimension_numbers=axes, precision=algorithm
            )
        return None

    return Change({"_core._rewrite._replacement": replacement})


def sums_together(rows: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Both of a row's sums in one kernel, which spares a pass over the layer."""
    shifted = jax.lax.optimization_barrier(rows - rows.max(axis=1, keepdims=True))
    weights, zero = jnp.exp(shifted), jnp.zeros((), rows.dtype)
    terms = weights, weights * jnp.maximum(shifted, -1e3)
    total, moment = jax.lax.reduce(terms, (zero, zero), lambda a, b: tuple(map(jnp.add, a, b)), [1])
    return weights, total, jnp.log(total) - moment / total


def unit_by_unit(a: jax.Array, b: jax.Array) -> jax.Array:
    """Squared differences with no reduction, so that each thread keeps its own sum."""
    columns = zip(*jax.lax.optimization_barrier((a.T, b.T)), strict=True)
    squares = (jnp.square(first[:, None] - second[None]) for first, second in columns)
    return jax.lax.optimization_barrier(functools.reduce(jnp.add, squares))


def solver_by_blocks(lower: bool, transpose: bool, own: Any = _lapack._solver) -> Any:
    """cuBLAS solves for a few vectors in a long chain of small kernels. This takes 16 steps."""

    def solve(triangle: jax.Array, columns: jax.Array) -> jax.Array:
        if columns.shape[1] > 16 or len(triangle) % 16:
            return own(lower, transpose)(triangle, columns)
        triangle, side = triangle.T if transpose else triangle, len(triangle) // 16
        blocks = [slice(at, at + side) for at in range(0, len(triangle), side)]
        identities = jnp.broadcast_to(jnp.eye(side, dtype=triangle.dtype), (16, side, side))
        diagonal = jnp.stack([triangle[each, each] for each in blocks])
        downwards = lower != transpose
        inverses = jax.vmap(own(downwards, False))(diagonal, identities)
        found = jnp.zeros_like(columns)
        for block, inverse in list(zip(blocks, inverses, strict=True))[:: 1 if downwards else -1]:
            known = slice(block.start) if downwards else slice(block.stop, None)
            rest = columns[block] - triangle[block, known] @ found[known]
            found = found.at[block].set(inverse @ rest)
        return found

    return solve


PRODUCTS = rewriting(SIX)
_GRAPHED = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONDITIONAL,WHILE"
LOOPS = Change(flags={"xla_gpu_enable_command_buffer": _GRAPHED})
UNROLLED = LOOPS + Change(flags={"xla_gpu_command_buffer_unroll_loops": True})
BRANCHES = Change(flags={"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"})
UNTUNED = Change(flags={"xla_gpu_autotune_level": 0})
SUMS = Change({"information._gibbs.softmax_terms": sums_together})
UNITS = Change({"information._distances.direct": unit_by_unit})


def blocks_of(steps: int) -> Change:
    return Change({"flow._sweep._programs._GPU_BLOCK_STEPS": steps})


# Each is timed beside the package as it is, in float32 and in float64.
CHANGES = {
    "mlp": {
        "6 bfloat16 products": PRODUCTS,
        "3 TF32 products": rewriting(THREE),
        "no autotuning": UNTUNED,
        "6 products, no autotuning": PRODUCTS + UNTUNED,
        "6 products, groups of 25": PRODUCTS + Change(options={"group_size": 25}),
        "6 products, images as bytes": PRODUCTS + Change(options={"as_bytes": True}),
        "6 products, blocks of 64 steps": PRODUCTS + blocks_of(64),
        "6 products, loops in the graph, no blocks": PRODUCTS + LOOPS + blocks_of(1),
        "6 products, blocks unrolled in the graph": PRODUCTS + UNROLLED,
        "6 products, kernels side by side": PRODUCTS + BRANCHES,
        "6 products, unrolled and side by side": PRODUCTS + UNROLLED + BRANCHES,
        "6 products, sums together": PRODUCTS + SUMS,
    },
    "lenet": {
        "bands and tiles": rewriting(None, windows=True),
        "bands and tiles, 6 products": rewriting(SIX, windows=True),
    },
    "resnet": {"one seed's convolution at a time": rewriting(None, windows=True)},
    "transformer": {"6 bfloat16 products": PRODUCTS},
    "gibbs": {"sums together": SUMS},
    "kde-remote": {"unit by unit": UNITS, "6 products, unit by unit": PRODUCTS + UNITS},
    "gaussian": {"solves by blocks": Change({"_core._lapack._solver": solver_by_blocks})},
}
