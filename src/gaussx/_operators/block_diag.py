"""Block diagonal matrices, as a list of blocks or as one stack."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .arguments import ArrayLike, shaped
from .base import Operator, OperatorLike, Sum, Symmetrised, Tags, as_operator, shared_tags
from .dense import Dense
from .diagonal import Diagonal

T = TypeVar("T")


class BlockDiag(Operator):
    """The blocks along the diagonal, and zeros elsewhere. Each block is any operator.

    Every operation costs the sum of its costs on the blocks, also with a diagonal added.
    Tracing takes time for each block, so use `BlockDiag.stacked` for many of one size.

    Example:
        >>> print(gaussx.BlockDiag([[2]], [[3, 1], [1, 2]]).as_matrix())
        [[2. 0. 0.]
         [0. 3. 1.]
         [0. 1. 2.]]
    """

    blocks: tuple[Operator, ...]
    stack: tuple[int, int, int] | None = eqx.field(static=True)
    """(N, rows, columns) if `blocks` is one operator whose leaves have a leading axis N."""
    shapes: tuple[tuple[int, int], ...] = eqx.field(static=True)
    """The shape of each entry of `blocks`."""

    def __init__(self, *blocks: OperatorLike, stack: tuple[int, int, int] | None = None):
        if not blocks:
            raise ValueError("BlockDiag needs at least one block.")
        self.blocks = tuple(as_operator(block, f"blocks[{i}]") for i, block in enumerate(blocks))
        self.stack = stack
        self.shapes = tuple(b.shape for b in self.blocks) if stack is None else (stack[1:],)

    @classmethod
    def stacked(cls, blocks: ArrayLike) -> "BlockDiag":
        """N blocks from an array of shape (N, d, d). It traces once, whatever N is.

        Example:
            >>> op = gaussx.BlockDiag.stacked(jnp.ones((1000, 2, 2)))
            >>> op.shape
            (2000, 2000)
        """
        array = shaped(blocks, "blocks", ("N", "d", "d"))
        return cls(Dense(array), stack=(array.shape[0], array.shape[1], array.shape[2]))

    def map(self, fn: Callable[..., T], *pieces: Sequence[Any]) -> tuple[T, ...]:
        """`fn(block, *its pieces)` for each block, or under `vmap` for a stack."""
        fn = fn if self.stack is None else jax.vmap(fn)
        return tuple(fn(*args) for args in zip(self.blocks, *pieces, strict=True))

    def map_blocks(self, fn: Callable[..., Operator], *pieces: Sequence[Any]) -> "BlockDiag":
        """`map`, for an `fn` that gives a new block of the same shape."""
        return BlockDiag(*self.map(fn, *pieces), stack=self.stack)

    def split(self, x: Array, widths: Sequence[int] | None = None) -> Sequence[Array]:
        """The rows of `x` that each block multiplies, or pieces of the given `widths`."""
        widths = [columns for _, columns in self.shapes] if widths is None else widths
        if self.stack is None:
            return jnp.split(x, list(accumulate(widths[:-1])))
        return [x.reshape(self.stack[0], widths[0], *x.shape[1:])]

    def join(self, pieces: Sequence[Array]) -> Array:
        """The inverse of `split`."""
        if self.stack is None:
            return jnp.concatenate(pieces)
        return jax.lax.collapse(pieces[0], 0, 2)

    def add_up(self, pieces: Sequence[Array]) -> Array:
        """The sum over blocks of the results of `map`."""
        return jnp.stack(pieces).sum(0) if self.stack is None else pieces[0].sum(0)

    def aligned(self, other: Operator) -> "tuple[BlockDiag, BlockDiag] | None":
        """Both operators with one layout of square blocks, if `other` fits this one."""
        if not self.is_square_by_block:
            return None
        if isinstance(other, Diagonal):
            if other.is_scalar:
                return self, self.map_blocks(lambda block: Diagonal(other.values, block.shape[0]))
            pieces = self.split(other.values)
            return self, self.map_blocks(lambda _, values: Diagonal(values), pieces)
        if not isinstance(other, BlockDiag):
            return None
        if (self.stack, self.shapes) == (other.stack, other.shapes):
            return self, other
        if self.stack and not other.stack and other.shapes == self.shapes * self.stack[0]:
            unstacked = [
                jax.tree.map(lambda x, i=i: x[i], self.blocks[0]) for i in range(self.stack[0])
            ]
            return BlockDiag(*unstacked), other
        return None

    @property
    def is_square_by_block(self) -> bool:
        return all(rows == columns for rows, columns in self.shapes)

    @property
    def shape(self) -> tuple[int, int]:
        count = 1 if self.stack is None else self.stack[0]
        rows, columns = zip(*self.shapes, strict=True)
        return count * sum(rows), count * sum(columns)

    @property
    def tags(self) -> Tags:
        return shared_tags(*self.blocks) if self.is_square_by_block else frozenset()

    def matmul(self, x: Float[Array, "m k"]) -> Float[Array, "n k"]:
        return self.join(self.map(lambda block, x: block.matmul(x), self.split(x)))

    def transpose(self) -> Operator:
        stack = self.stack and (self.stack[0], self.stack[2], self.stack[1])
        return BlockDiag(*self.map(lambda block: block.T), stack=stack)

    def main_diagonal(self) -> Float[Array, " n"]:
        if not self.is_square_by_block:
            return super().main_diagonal()
        return self.join(self.map(lambda block: block.main_diagonal()))

    def scaled(self, scalar: Float[Array, ""]) -> Operator:
        return self.map_blocks(lambda block: block.scaled(scalar))

    def merged(self, other: Operator) -> Operator | None:
        pair = self.aligned(other)
        return pair and pair[0].map_blocks(Sum, pair[1].blocks)

    def symmetric_part(self) -> Operator:
        if not self.is_square_by_block:
            return Symmetrised(self)
        return self.map_blocks(lambda block: block.symmetric_part())
