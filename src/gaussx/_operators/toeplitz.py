"""Symmetric Toeplitz matrices: a stationary covariance on a regular grid."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._kernels.toeplitz import toeplitz_product
from .arguments import ArrayLike, shaped, unbatched
from .base import SYMMETRIC, Operator, Tags
from .diagonal import Diagonal


class Toeplitz(Operator):
    """The symmetric matrix whose entry (i, j) is column[|i − j|].

    Products and solves cost O(n log n), after a factorisation that takes O(n) memory and
    about n^1.5 operations, also with d·I added.

    `column` has shape (n,).

    Example:
        >>> print(gaussx.Toeplitz([3, 2, 1]).as_matrix())
        [[3. 2. 1.]
         [2. 3. 2.]
         [1. 2. 3.]]
    """

    column: Float[Array, " n"]

    def __init__(self, column: ArrayLike):
        self.column = shaped(column, "column", ("n",))

    @property
    def shape(self) -> tuple[int, int]:
        (size,) = unbatched(self.column, 1)
        return size, size

    @property
    def tags(self) -> Tags:
        return SYMMETRIC

    def matmul(self, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return toeplitz_product(self.column, x) if x.size else x

    def transpose(self) -> Operator:
        return self

    def as_matrix(self) -> Float[Array, "n n"]:
        everything = jnp.arange(len(self.column))
        return self.entries(everything, everything)

    def main_diagonal(self) -> Float[Array, " n"]:
        return jnp.broadcast_to(self.column[:1], self.column.shape)

    def rows(self, idx: Int[Array, " r"]) -> Float[Array, "r m"]:
        size, mirrored = len(self.column), jnp.concatenate([self.column[:0:-1], self.column])
        return jax.vmap(lambda i: jax.lax.dynamic_slice_in_dim(mirrored, size - 1 - i, size))(idx)

    def entries(self, rows: Int[Array, " r"], columns: Int[Array, " c"]) -> Float[Array, "r c"]:
        return self.column[abs(rows[:, None] - columns[None])]

    def scaled(self, scalar: Float[Array, ""]) -> Operator:
        return Toeplitz(scalar * self.column)

    def merged(self, other: Operator) -> Operator | None:
        if isinstance(other, Toeplitz):
            return Toeplitz(self.column + other.column)
        if isinstance(other, Diagonal) and other.is_scalar:
            return Toeplitz(self.column.at[:1].add(other.values))
        return None
