"""Block tridiagonal matrices: the precision of a Markov chain."""

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Float

from .._kernels.arrays import diagonal_of, sym
from .._kernels.products import dot
from .alias import Alias
from .arguments import ArrayLike, shaped, unbatched
from .base import SYMMETRIC, Operator, Tags
from .block_diag import BlockDiag
from .dense import Dense, scale_rows


def _shape(diagonal: Float[Array, "N d d"]) -> tuple[int, int]:
    count, size, _ = unbatched(diagonal, 3)
    return count * size, count * size


class Chain(Operator):
    """Blocks (k, k), (k+1, k) and (k, k+1) are diagonal[k], lower[k] and upper[k]."""

    diagonal: Float[Array, "N d d"]
    lower: Float[Array, "N-1 d d"]
    upper: Float[Array, "N-1 d d"]
    known: Tags = eqx.field(static=True, default=frozenset())

    @property
    def shape(self) -> tuple[int, int]:
        return _shape(self.diagonal)

    @property
    def tags(self) -> Tags:
        return self.known | ({lx.tridiagonal_tag} if self.diagonal.shape[-1] == 1 else set())

    def split(self, x: Float[Array, "n k"]) -> Float[Array, "N d k"]:
        """The rows of `x`, block by block."""
        return x.reshape(*self.diagonal.shape[:2], x.shape[1])

    def matmul(self, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        blocks = self.split(x)
        below = jnp.pad(dot(self.lower, blocks[:-1]), ((1, 0), (0, 0), (0, 0)))
        above = jnp.pad(dot(self.upper, blocks[1:]), ((0, 1), (0, 0), (0, 0)))
        return (dot(self.diagonal, blocks) + below + above).reshape(x.shape)

    def transpose(self) -> Operator:
        return Chain(self.diagonal.mT, self.upper.mT, self.lower.mT, lx.transpose_tags(self.known))

    def main_diagonal(self) -> Float[Array, " n"]:
        return jax.vmap(diagonal_of)(self.diagonal).ravel()

    def scaled(self, scalar: Float[Array, ""]) -> Operator:
        return jax.tree.map(lambda blocks: scalar * blocks, self)

    def merged(self, other: Operator) -> Operator | None:
        known = self.known & other.tags
        if isinstance(other, Chain) and other.diagonal.shape == self.diagonal.shape:
            lower, upper = self.lower + other.lower, self.upper + other.upper
            return Chain(self.diagonal + other.diagonal, lower, upper, known)
        count, size, _ = self.diagonal.shape
        pair = BlockDiag(Dense(self.diagonal), stack=(count, size, size)).aligned(other)
        if pair is None:
            return None
        blocks = pair[1].join(pair[1].map(lambda block: block.as_matrix()))
        return Chain(self.diagonal + self.split(blocks), self.lower, self.upper, known)

    def symmetric_part(self) -> Operator:
        if self.known >= SYMMETRIC:
            return self
        lower = 0.5 * (self.lower + self.upper.mT)
        return Chain(sym(self.diagonal), lower, lower.mT, SYMMETRIC)

    def rescaled(self, scales: Float[Array, " n"]) -> Operator:
        rows = self.split(scales[:, None])
        return Chain(
            scale_rows(rows * rows.mT, self.diagonal),
            scale_rows(rows[1:] * rows[:-1].mT, self.lower),
            scale_rows(rows[:-1] * rows[1:].mT, self.upper),
            self.known,
        )


class BlockTriDiag(Alias):
    """A symmetric block tridiagonal matrix.

    Args:
        diagonal: Shape (N, d, d). Each block is read as its symmetric part.
        sub_diagonal: Shape (N−1, d, d). `sub_diagonal[k]` is block (k+1, k).

    A factorisation costs O(Nd³), also with a diagonal or stacked blocks added.

    Example:
        >>> op = gaussx.BlockTriDiag(2 * jnp.ones((3, 1, 1)), -jnp.ones((2, 1, 1)))
        >>> print(op.as_matrix())
        [[ 2. -1.  0.]
         [-1.  2. -1.]
         [ 0. -1.  2.]]
    """

    diagonal: Float[Array, "N d d"]
    sub_diagonal: Float[Array, "N-1 d d"]

    def __init__(self, diagonal: ArrayLike, sub_diagonal: ArrayLike):
        self.diagonal = shaped(diagonal, "diagonal", ("N", "d", "d"))
        count, size, columns = self.diagonal.shape
        if count == 0 or size != columns:
            raise ValueError(f"`diagonal` must hold square blocks, got {self.diagonal.shape}.")
        self.sub_diagonal = shaped(sub_diagonal, "sub_diagonal", (count - 1, size, size))

    @property
    def shape(self) -> tuple[int, int]:
        return _shape(self.diagonal)

    @property
    def tags(self) -> Tags:
        return SYMMETRIC

    def expanded(self) -> Operator:
        return Chain(sym(self.diagonal), self.sub_diagonal, self.sub_diagonal.mT, SYMMETRIC)

    def transpose(self) -> Operator:
        return self
