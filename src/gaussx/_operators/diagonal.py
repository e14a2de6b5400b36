"""Diagonal matrices and multiples of the identity."""

import operator

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._kernels.arrays import plus_diagonal
from .arguments import ArrayLike, shaped, unbatched
from .base import DIAGONAL, Operator, OperatorLike, Sum, Tags, as_square


class Diagonal(Operator):
    """diag(values), or values · I for a scalar, which more structures can absorb.

    Args:
        values: Shape (n,), or a scalar.
        size: n. A scalar needs it.

    Every operation costs O(n).

    Example:
        >>> print(gaussx.solve(gaussx.Diagonal([2, 4]), [1, 1]))
        [0.5  0.25]
    """

    values: Float[Array, " n"] | Float[Array, ""]
    size: int = eqx.field(static=True)

    def __init__(self, values: ArrayLike, size: int | None = None):
        self.values = shaped(values, "values", ("n" if size is None else size,), ())
        if not self.values.ndim and (size is None or size < 0):
            raise ValueError(f"`size` must be given for a scalar, and not negative; got {size}.")
        self.size = len(self.values) if size is None else operator.index(size)

    @property
    def shape(self) -> tuple[int, int]:
        unbatched(self.values, int(self.values.shape[-1:] == (self.size,)))
        return self.size, self.size

    @property
    def tags(self) -> Tags:
        return DIAGONAL

    @property
    def is_scalar(self) -> bool:
        return self.values.ndim == 0

    @property
    def template(self) -> str:
        return f"{{}} * eye({self.size})" if self.is_scalar else "diag({})"

    def take(self, idx: Int[Array, " r"] | slice) -> Array:
        """The values at `idx`; a scalar stays one."""
        return self.values if self.is_scalar else self.values[idx]

    def matmul(self, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return self.values.reshape(self.values.size, 1) * x

    def transpose(self) -> Operator:
        return self

    def as_matrix(self) -> Float[Array, "n n"]:
        return plus_diagonal(jnp.zeros(self.shape, self.dtype), self.values)

    def main_diagonal(self) -> Float[Array, " n"]:
        return jnp.broadcast_to(self.values, (self.size,))

    def rows(self, idx: Int[Array, " r"]) -> Float[Array, "r m"]:
        return self.entries(idx, jnp.arange(self.size))

    def entries(self, rows: Int[Array, " r"], columns: Int[Array, " c"]) -> Float[Array, "r c"]:
        return jnp.where(rows[:, None] == columns[None], self.take(rows).reshape(-1, 1), 0)

    def scaled(self, scalar: Float[Array, ""]) -> Operator:
        return Diagonal(scalar * self.values, self.size)

    def merged(self, other: Operator) -> Operator | None:
        if isinstance(other, Diagonal):
            return Diagonal(self.values + other.values, self.size)
        return None

    def submatrix(self, idx: Int[Array, " r"]) -> Operator:
        return Diagonal(self.take(idx), len(idx))

    def rescaled(self, scales: Float[Array, " n"]) -> Operator:
        return Diagonal(jnp.where(scales == 0, 0, self.values) * scales**2, self.size)


def is_scalar(op: Operator) -> bool:
    """Whether `op` is a multiple of the identity by its structure."""
    return isinstance(op, Diagonal) and op.is_scalar


def add_diagonal(op: OperatorLike, d: ArrayLike) -> Operator:
    """op + d·I for a scalar `d`, or op + diag(d) for a vector of shape (n,).

    It computes nothing. Pass a scalar where you can: Kronecker and Toeplitz structure
    survive one, but not a vector.

    Example:
        >>> print(gaussx.add_diagonal([[2, 1], [1, 2]], 0.5).as_matrix())
        [[2.5 1. ]
         [1.  2.5]]
    """
    op = as_square(op, "op")
    size = op.shape[0]
    return Sum(op, Diagonal(shaped(d, "d", (), (size,)), size))
