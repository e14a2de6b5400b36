"""Toeplitz matrices, in O(n) memory: one column of the inverse determines all of it."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._kernels import toeplitz as kernels
from .._kernels.derivatives import frozen, implicit
from .._operators.base import Operator
from .._operators.toeplitz import Toeplitz
from .base import Factorization, Frozen, Root, verified
from .dense import factor_matrix
from .roots import or_dense
from .table import SMALL, Terms


class Levinson(Frozen):
    """The first column of T⁻¹, and log |det T|."""

    operator: Toeplitz
    first: Float[Array, " n"]
    logdet: Float[Array, ""]

    def expanded(self) -> Operator:
        return self.operator

    def _live_first(self) -> Float[Array, " n"]:
        def rule(F: Levinson, G: Levinson) -> Array:
            return -F.apply_inverse(G.matmul(F._live_first()[:, None]))[:, 0]

        return implicit(lambda F: F.first, rule, self)

    def _solve(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        # The formula is a difference of products, so it takes one step of refinement.
        x = kernels.inverse_product(self.first, b)
        return x + kernels.inverse_product(self.first, b - self.matmul(x))

    def _logdet(self) -> Float[Array, ""]:
        return self.logdet

    def _logdet_rule(self, moving: Any) -> Float[Array, ""]:
        return self.inverse_trace(moving.operator)

    def inverse_diagonal(self) -> Float[Array, " n"]:
        return kernels.inverse_diagonal(self._live_first())

    def inverse_trace(self, term: Operator) -> Float[Array, ""]:
        if not isinstance(term, Toeplitz):
            return super().inverse_trace(term)
        return (kernels.inverse_band_sums(self._live_first()) * term.column).sum()

    def root(self) -> Root:
        product = partial(kernels.cholesky_product, self.operator.column)
        return or_dense(self, Root(self.shape[0], product))

    def describe(self) -> list[str]:
        return self.node("Toeplitz by blocked Levinson: O(n^1.5 log n) time, O(n) memory")


def toeplitz_rule(terms: Terms, definite: bool) -> Factorization | None:
    match terms:
        case [Toeplitz() as op] if op.shape[0] <= SMALL:
            return factor_matrix(op.as_matrix(), definite, "small, so ")
        case [Toeplitz() as op]:
            first, pivots = kernels.predictor(frozen(op.column))
            logdet = jnp.log(pivots if definite else abs(pivots)).sum()
            F = Levinson(jnp.isfinite(logdet), op, first, logdet, definite=definite)
            return F if definite else verified(F)
    return None
