"""Matrices stored entry by entry."""

import equinox as eqx
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Float, Int

from .._kernels.arrays import diagonal_of, sym
from .._kernels.products import dot, tdot
from .arguments import unbatched
from .base import DIAGONAL, SYMMETRIC, Operator, Tags
from .method import method_of


def scale_rows(scales: Float[Array, "*shape"], x: Array) -> Array:
    """scales · x, where a zero scale also removes a NaN: masked data may hold those."""
    return jnp.where(scales == 0, 0, x) * scales


class Dense(Operator):
    """A plain matrix, and whether it is triangular."""

    matrix: Float[Array, "n m"]
    triangle: Tags = eqx.field(static=True, default=frozenset())
    template = "{}"

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = unbatched(self.matrix, 2)
        return rows, columns

    @property
    def tags(self) -> Tags:
        return self.triangle

    def matmul(self, x: Float[Array, "m k"]) -> Float[Array, "n k"]:
        return dot(self.matrix, x)

    def transpose_matmul(self, x: Float[Array, "n k"]) -> Float[Array, "m k"]:
        return tdot(self.as_matrix(), x)

    def transpose(self) -> Operator:
        return Dense(self.matrix.T, lx.transpose_tags(self.triangle))

    def as_matrix(self) -> Float[Array, "n m"]:
        return self.matrix

    def main_diagonal(self) -> Float[Array, " n"]:
        return diagonal_of(self.matrix)

    def rows(self, idx: Int[Array, " r"]) -> Float[Array, "r m"]:
        return self.matrix[idx]

    def scaled(self, scalar: Float[Array, ""]) -> Operator:
        return type(self)(scalar * self.matrix, self.triangle)

    def merged(self, other: Operator) -> Operator | None:
        if method_of(other) is not None:
            return None
        if isinstance(self, DenseSymmetric) and other.tags >= SYMMETRIC:
            addend = other.matrix if isinstance(other, Dense) else other.as_matrix()
            return DenseSymmetric(self.matrix + addend)
        return Dense(self.as_matrix() + other.as_matrix(), self.triangle & other.tags & DIAGONAL)

    def symmetric_part(self) -> Operator:
        return DenseSymmetric(self.matrix)

    def submatrix(self, idx: Int[Array, " r"]) -> Operator:
        return type(self)(self.matrix[idx][:, idx])

    def rescaled(self, scales: Float[Array, " n"]) -> Operator:
        return type(self)(scale_rows(scales[:, None] * scales[None], self.matrix))


class DenseSymmetric(Dense):
    """(matrix + matrixᵀ)/2.

    The average is left until it is needed. A Gaussian's gradient is symmetric already, so
    it can then reach `matrix` without another pass over n² entries.
    """

    @property
    def tags(self) -> Tags:
        return SYMMETRIC

    def matmul(self, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        if x.shape[1] > max(1, len(x) // 32):  # Two thin products cost less than a transpose.
            return dot(sym(self.matrix), x)
        return 0.5 * (dot(self.matrix, x) + tdot(self.matrix, x))

    def transpose(self) -> Operator:
        return self

    def as_matrix(self) -> Float[Array, "n n"]:
        return sym(self.matrix)

    def rows(self, idx: Int[Array, " r"]) -> Float[Array, "r m"]:
        return 0.5 * (self.matrix[idx] + self.matrix[:, idx].T)
