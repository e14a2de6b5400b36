"""A matrix given as a grid of blocks."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._kernels.arrays import total
from .arguments import float_type
from .base import Operator, OperatorLike, Sum, Symmetrised, as_operator
from .block_diag import BlockDiag
from .low_rank import Outer


class Block(Operator):
    """[[A, B], [C, D]], or a larger grid. Each block is any operator, or None for zeros.

    It is factorised through A and the Schur complement D − CA⁻¹B, so put the large,
    structured block first. With D of size m, that costs m solves with A, plus O(m³).

    Example:
        >>> op = gaussx.Block([[jnp.eye(2), [[1], [1]]], [[[1, 1]], [[4]]]])
        >>> print(gaussx.solve(op, [2, 2, 6]))
        [1. 1. 1.]
    """

    blocks: tuple[tuple[Operator, ...], ...]

    def __init__(self, blocks: Sequence[Sequence[OperatorLike | None]]):
        rows = blocks if isinstance(blocks, list | tuple) else []
        if not all(isinstance(row, list | tuple) for row in rows) or len(set(map(len, rows))) != 1:
            raise ValueError("`blocks` must be a list of rows of one length: [[A, B], [C, D]].")
        given = {
            (i, j): as_operator(block, f"blocks[{i}][{j}]")
            for i, row in enumerate(rows)
            for j, block in enumerate(row)
            if block is not None
        }

        def size(axis: int, index: int) -> int:
            sizes = {block.shape[axis] for at, block in given.items() if at[axis] == index}
            if len(sizes) != 1:
                line, extent = [("row", "height"), ("column", "width")][axis]
                raise ValueError(
                    f"The blocks in {line} {index} must have one {extent}, got {sorted(sizes)}."
                )
            return sizes.pop()

        def zero(shape: tuple[int, int]) -> Operator:
            U, V = (jnp.zeros((n, 0), float_type(given)) for n in shape)
            return Outer(U, None, V)

        heights = [size(0, i) for i in range(len(rows))]
        widths = [size(1, j) for j in range(len(rows[0]))]
        self.blocks = tuple(
            tuple(given.get((i, j)) or zero((height, width)) for j, width in enumerate(widths))
            for i, height in enumerate(heights)
        )

    @property
    def heights(self) -> list[int]:
        return [row[0].shape[0] for row in self.blocks]

    @property
    def widths(self) -> list[int]:
        return [block.shape[1] for block in self.blocks[0]]

    @property
    def shape(self) -> tuple[int, int]:
        return sum(self.heights), sum(self.widths)

    def map(self, fn: Callable[[int, int, Operator], Operator]) -> "Block":
        """The grid of `fn(row, column, block)`."""
        return Block(
            [[fn(i, j, b) for j, b in enumerate(row)] for i, row in enumerate(self.blocks)]
        )

    def split(self, x: Array) -> list[Array]:
        """The rows of `x` that each column of blocks multiplies."""
        return jnp.split(x, list(accumulate(self.widths[:-1])))

    def matmul(self, x: Float[Array, "m k"]) -> Float[Array, "n k"]:
        pieces = self.split(x)
        return jnp.vstack(
            [total(b.matmul(p) for b, p in zip(row, pieces, strict=True)) for row in self.blocks]
        )

    def transpose(self) -> Operator:
        return Block([[block.T for block in column] for column in zip(*self.blocks, strict=True)])

    def as_matrix(self) -> Float[Array, "n m"]:
        return jnp.block([[block.as_matrix() for block in row] for row in self.blocks]).astype(
            self.dtype
        )

    def main_diagonal(self) -> Float[Array, " n"]:
        if self.heights != self.widths:
            return super().main_diagonal()
        return jnp.concatenate([row[i].main_diagonal() for i, row in enumerate(self.blocks)])

    def terms(self) -> list[Operator] | None:
        return [self.blocks[0][0]] if len(self.heights) == len(self.widths) == 1 else None

    def scaled(self, scalar: Float[Array, ""]) -> Operator:
        return self.map(lambda i, j, block: block.scaled(scalar))

    def merged(self, other: Operator) -> Operator | None:
        if isinstance(other, Block) and (self.heights, self.widths) == (
            other.heights,
            other.widths,
        ):
            return self.map(lambda i, j, block: Sum(block, other.blocks[i][j]))
        if self.heights != self.widths:
            return None
        pair = BlockDiag(*(row[i] for i, row in enumerate(self.blocks))).aligned(other)
        if pair is None:
            return None
        return self.map(lambda i, j, block: Sum(block, pair[1].blocks[i]) if i == j else block)

    def symmetric_part(self) -> Operator:
        if self.heights != self.widths:
            return Symmetrised(self)

        def average(i: int, j: int, block: Operator) -> Operator:
            return block.symmetric_part() if i == j else 0.5 * Sum(block, self.blocks[j][i].T)

        return self.map(average)
