"""Diagonal matrices."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._kernels.arrays import safe_sqrt, sym
from .._kernels.products import weighted_gram
from .._operators.base import Operator
from .._operators.diagonal import Diagonal
from .base import Factorization, Root
from .table import Terms


class Elementwise(Factorization):
    """A diagonal matrix is its own factorisation."""

    operator: Diagonal

    def expanded(self) -> Operator:
        return self.operator

    def apply_inverse(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return self.inverse().matmul(b)

    def _gram(self, U: Float[Array, "n k"]) -> Float[Array, "k k"]:
        return sym(weighted_gram(U, self.inverse().main_diagonal()))

    def log_abs_det(self) -> Float[Array, ""]:
        logs = jnp.log(abs(self.operator.values))
        return self.operator.size * logs if self.operator.is_scalar else logs.sum()

    def inverse(self) -> Diagonal:
        return Diagonal(1 / self.operator.values, self.operator.size)

    def inverse_root(self) -> Root:
        return Root(self.operator.size, Diagonal(self.operator.values**-0.5, self.shape[0]).matmul)

    def sqrt(self) -> Operator:
        return Diagonal(safe_sqrt(self.operator.values), self.operator.size)

    def cholesky(self) -> Operator:
        return self.sqrt()

    def describe(self) -> list[str]:
        return self.node("diagonal, O(n)")


def diagonal_rule(terms: Terms, definite: bool) -> Factorization | None:
    match terms:
        case [Diagonal(values=values) as op]:
            usable = jnp.isfinite(values) & (values > 0 if definite else values != 0)
            return Elementwise(usable.all() | (op.size == 0), op, definite=definite)
    return None
