"""Minibatches of arrays on the device, and the one loop over them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jaxgibbs._core import _checks, _rows
from jaxgibbs._core._examples import Examples

Carry = TypeVar("Carry")


class Start(NamedTuple):
    """A step to go on from. If `ordered`, `order` is its epoch's, and need not be drawn again."""

    step: jax.Array
    order: jax.Array | None
    ordered: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batches:
    """Each epoch uses every example once, in a new order.

    The last batch keeps its true size, since padding would leak into batch statistics.
    """

    examples: Examples
    size: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, examples: Examples, batch_size: int | None) -> "Batches":
        count = _rows.count(examples)
        size = count if batch_size is None else _checks.whole_number(batch_size, "batch_size")
        return cls(examples, min(size, count))

    @property
    def per_epoch(self) -> int:
        return -(-_rows.count(self.examples) // self.size)

    def blank_order(self) -> jax.Array | None:
        return jnp.zeros(_rows.count(self.examples), jnp.int32) if self.per_epoch > 1 else None

    def fold(
        self,
        update: Callable[[jax.Array, Examples, Carry], Carry],
        carry: Carry,
        key_of_epoch: Callable[[jax.Array], jax.Array],
        last: Any,
        start: Start | None = None,
        block: int = 1,
    ) -> tuple[Carry, Any]:
        """Applies `update(step, batch, carry)` up to step `last`. Returns the last order too.

        Without a `start`, `last` is a Python integer at the end of an epoch. Every loop then has a
        fixed length, and so can be differentiated. For `block`, see `loop`.
        """
        count, first = _rows.count(self.examples), start.step if start else 0
        full, rest = divmod(count, self.size)
        if self.per_epoch == 1:
            # With no gather, all seeds share the inputs, and vmap makes one wide product of them.
            return loop(block, first, last, lambda n, c: update(n, self.examples, c), carry), None

        def through_epoch(epoch: jax.Array, both: tuple[Carry, Any]) -> tuple[Carry, Any]:
            (carry, order), opening = both, epoch * self.per_epoch

            def shuffled() -> jax.Array:
                rows = jnp.arange(count, dtype=jnp.int32)
                return jax.random.permutation(key_of_epoch(epoch), rows)

            def step(size: int, index: jax.Array, carry: Carry) -> Carry:
                rows = jax.lax.dynamic_slice_in_dim(order, index * self.size, size)
                return update(opening + index, _rows.take(self.examples, rows), carry)

            begin: Any = 0
            end: Any = self.per_epoch
            if start is None:
                order = shuffled()
            else:
                order = jax.lax.cond(start.ordered & (opening < first), lambda: order, shuffled)
                begin, end = jnp.maximum(first - opening, 0), last - opening
            least: Any = jnp.minimum if start else min
            carry = loop(block, begin, least(end, full), functools.partial(step, self.size), carry)
            if rest:
                carry = loop(1, full, least(end, full + 1), functools.partial(step, rest), carry)
            return carry, order

        epochs = first // self.per_epoch, (last - 1) // self.per_epoch + 1
        order = start.order if start else self.blank_order()
        return jax.lax.fori_loop(*epochs, through_epoch, (carry, order))


def loop(block: int, first: Any, last: Any, update: Callable[..., Carry], carry: Carry) -> Carry:
    """`fori_loop`, with as many steps as possible in blocks of a fixed length."""

    def through_block(index: jax.Array, carry: Carry) -> Carry:
        steps = first + index * block + jnp.arange(block, dtype=first.dtype)
        return jax.lax.scan(lambda carry, step: (update(step, carry), None), carry, steps)[0]

    if block > 1:
        blocks = (last - first) // block
        carry = jax.lax.fori_loop(jnp.zeros_like(blocks), blocks, through_block, carry)
        first = first + blocks * block
    return jax.lax.fori_loop(first, last, update, carry)
