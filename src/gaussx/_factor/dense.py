"""Dense matrices: Cholesky, LU and triangular."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import lu_factor, lu_solve, solve_triangular
from jaxtyping import Array, Float

from .._kernels.arrays import diagonal_of, epsilon, sym
from .._kernels.cholesky import CholeskyFactor, cholesky_factor
from .._kernels.derivatives import frozen, implicit
from .._kernels.products import dot
from .._kernels.roots import symmetric_root
from .._operators.arguments import check_dense
from .._operators.base import LOWER, UPPER, Operator, add_all
from .._operators.dense import Dense, DenseSymmetric
from .._operators.diagonal import Diagonal
from .base import Factorization, Frozen, Root
from .roots import or_dense
from .table import Terms


class Cholesky(Frozen):
    """K = LLᵀ, where K is the symmetric part of `matrix`."""

    matrix: Float[Array, "n n"]
    factor: CholeskyFactor
    note: str = eqx.field(static=True, default="")

    @classmethod
    def of(cls, matrix: Float[Array, "n n"], note: str = "") -> "Cholesky":
        factor = cholesky_factor(frozen(matrix))
        return cls(factor.ok(), matrix, factor, note)

    def expanded(self) -> Operator:
        return DenseSymmetric(self.matrix)

    def _solve(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return self.factor.solve(b)

    def _mahalanobis(self, b: Float[Array, "n k"]) -> Float[Array, " k"]:
        return self.factor.mahalanobis(b)

    def _quadratic(self, x: Float[Array, "n k"]) -> Float[Array, " k"]:
        if x.shape[1] == 1:  # Its gradient, xxᵀ, then fuses with that of the log-determinant.
            return (x * x.T * self.matrix).sum()[None]
        return (x * dot(self.matrix, x)).sum(0)

    def _gram(self, U: Float[Array, "n k"]) -> Float[Array, "k k"]:
        white = self.factor.forward(U)
        return dot(white.T, white)

    def _logdet(self) -> Float[Array, ""]:
        return self.factor.logdet()

    def _logdet_rule(self, moving: Any) -> Float[Array, ""]:
        return (self.inverse_matrix() * moving.matrix).sum()

    def inverse_matrix(self) -> Float[Array, "n n"]:
        def rule(F: Cholesky, G: Cholesky) -> Array:
            inverse = F.inverse_matrix()
            return -dot(dot(inverse, sym(G.matrix)), inverse)

        return implicit(lambda F: F.factor.inverse(), rule, self)

    def inverse_diagonal(self) -> Float[Array, " n"]:
        def rule(F: Cholesky, G: Cholesky) -> Array:
            inverse = F.inverse_matrix()
            return -(inverse * dot(G.matrix, inverse)).sum(0)

        return implicit(lambda F: diagonal_of(F.factor.inverse()), rule, self)

    def lower(self) -> Float[Array, "n n"]:
        """L."""

        def rule(F: Cholesky, G: Cholesky) -> Array:
            white = F.substitute(F.substitute(sym(G.matrix)).T)
            return dot(F.lower(), jnp.tril(white) - 0.5 * jnp.tril(jnp.triu(white)))

        return implicit(lambda F: F.factor.lower(), rule, self)

    def substitute(self, b: Float[Array, "n k"], transpose: bool = False) -> Float[Array, "n k"]:
        """L⁻¹b, or L⁻ᵀb."""
        L, factor = self.lower(), frozen(self.factor)
        solves = [lambda _, b: factor.forward(b), lambda _, b: factor.backward(b)]
        L, solves = (L.T, solves[::-1]) if transpose else (L, solves)
        return lax.custom_linear_solve(lambda x: dot(L, x), b, solves[0], solves[1])

    def headroom(self) -> Float[Array, ""]:
        """The smallest share of its diagonal entry that a pivot kept."""
        return frozen(self.factor).headroom(frozen(self.matrix))

    def root(self) -> Root:
        # Nearer to singular than this, L is too rough a function of K to differentiate.
        singular = ~(self.headroom() > epsilon(self.matrix) ** 0.75)
        return or_dense(self, Root(self.shape[0], lambda z: dot(self.lower(), z)), singular)

    def inverse_root(self) -> Root:
        return Root(self.shape[0], lambda z: self.substitute(z, transpose=True))

    def cholesky(self) -> Operator:
        return Dense(self.lower(), LOWER)

    def sqrt(self) -> Operator:
        return DenseSymmetric(symmetric_root(self.matrix))

    def describe(self) -> list[str]:
        return self.node(f"{self.note}dense Cholesky, O(n³)")


class LU(Factorization):
    """PK = LU, for any invertible K."""

    matrix: Float[Array, "n n"]
    factor: tuple[Float[Array, "n n"], Array]
    note: str = eqx.field(static=True, default="")

    @classmethod
    def of(cls, matrix: Float[Array, "n n"], note: str = "") -> "LU":
        factor = lu_factor(frozen(matrix))
        ok = jnp.isfinite(jnp.log(abs(diagonal_of(factor[0])))).all()
        return cls(ok, matrix, factor, note, definite=False)

    def expanded(self) -> Operator:
        return Dense(self.matrix)

    def apply_inverse(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        factor = frozen(self.factor)
        if b.size == 0:
            return b
        return lax.custom_linear_solve(
            self.matmul, b, lambda _, b: lu_solve(factor, b), lambda _, b: lu_solve(factor, b, 1)
        )

    def log_abs_det(self) -> Float[Array, ""]:
        return implicit(
            lambda F: jnp.log(abs(diagonal_of(F.factor[0]))).sum(),
            lambda F, G: (F.inverse_matrix().T * G.matrix).sum(),
            self,
        )

    def inverse_diagonal(self) -> Float[Array, " n"]:
        return diagonal_of(self.inverse_matrix())

    def headroom(self) -> Float[Array, ""]:
        """The smallest share that a pivot kept of the terms that it is the sum of."""
        lu = abs(frozen(self.factor[0]))
        pivots = diagonal_of(lu)
        return (pivots / (pivots + (jnp.tril(lu, -1) * lu.T).sum(1))).min(initial=1)

    def describe(self) -> list[str]:
        return self.node(f"{self.note}dense LU, O(n³)")


class Triangular(Factorization):
    """A triangular matrix is its own factorisation."""

    operator: Dense

    def expanded(self) -> Operator:
        return self.operator

    def apply_inverse(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return solve_triangular(self.operator.matrix, b, lower=self.operator.tags >= LOWER)

    def log_abs_det(self) -> Float[Array, ""]:
        return jnp.log(abs(self.main_diagonal())).sum()

    def inverse_diagonal(self) -> Float[Array, " n"]:
        return 1 / self.main_diagonal()

    def describe(self) -> list[str]:
        return self.node("triangular, O(n²)")


def factor_matrix(matrix: Float[Array, "n n"], definite: bool, note: str = "") -> Cholesky | LU:
    """The factorisation of an array."""
    return (Cholesky if definite else LU).of(matrix, note)


def dense_rule(terms: Terms, definite: bool) -> Factorization | None:
    match terms:
        case [Dense() as op] if definite:
            return Cholesky.of(op.matrix)
        case [Dense() as op] if op.tags & (LOWER | UPPER):
            ok = jnp.isfinite(jnp.log(abs(op.main_diagonal()))).all()
            return Triangular(ok, op, definite=False)
        case [Dense() as op]:
            return LU.of(op.as_matrix())
    return None


def name_terms(terms: Terms) -> str:
    """The classes of the terms, for messages."""
    return " + ".join(type(term).__name__ for term in terms)


def fallback_rule(terms: Terms, definite: bool) -> Factorization:
    op = add_all(terms)
    hint = "" if definite else "If it is a covariance, declare that with gaussx.psd(op). "
    if any(isinstance(term, Diagonal) and not term.is_scalar for term in terms):
        hint += "If the diagonal is constant, give it as a scalar. "
    check_dense(op.shape[0], name_terms(terms), hint)
    note = f"DENSE STEP, as no rule covers {name_terms(terms)}: "
    return factor_matrix(op.as_matrix(), definite, note)
