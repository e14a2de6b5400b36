"""A prior, in coordinates u from which both x − μ and K⁻¹(x − μ) follow by products alone."""

import abc
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._factor.base import unwrapped
from .._factor.constrained import PrecisionForm, holds_inverse, on_support, precision_form
from .._factor.inverse import Inverse
from .._factor.precision import semidefinite
from .._factor.table import factor
from .._kernels.arrays import epsilon, nan_unless, safe_sqrt, unit_columns
from .._kernels.derivatives import frozen
from .._operators.arguments import check_dense
from .._operators.base import Operator, Product, Sum
from .._operators.block_diag import BlockDiag
from .._operators.congruence import Congruence, rescale
from .._operators.declared import psd
from .._operators.dense import Dense
from .._operators.diagonal import Diagonal
from .._operators.low_rank import Outer
from .._operators.normalise import is_dense, normalise, simplify, split_low_rank
from .._operators.sparse import Sparse, holds_sparse
from .._operators.sparsify import as_sparse
from ..observations import Likelihood

Vector = Float[Array, " n"]


class System(NamedTuple):
    """Newton's equations (K⁻¹ + W) δx = r, for a symmetric W."""

    ok: Bool[Array, ""]
    solve: Callable[[Vector], Vector]
    """From r to δu."""
    logdet: Callable[[], Float[Array, ""]]
    """log det(I + KW), or NaN if K is no covariance."""


class Prior(eqx.Module):
    """N(loc, K)."""

    loc: Vector

    @abc.abstractmethod
    def offset(self, u: Vector) -> Vector:
        """x − μ."""

    @abc.abstractmethod
    def pull(self, u: Vector) -> Vector:
        """K⁻¹(x − μ)."""

    @abc.abstractmethod
    def system(self, W: Operator, positive: bool) -> System:
        """`positive` says that W is known to be positive semi-definite."""

    @abc.abstractmethod
    def posterior(self, W: Operator) -> Operator:
        """(K⁻¹ + W)⁻¹, as an operator that computes nothing until it is used."""

    def is_definite(self, W: Operator) -> Bool[Array, ""]:
        """Whether K⁻¹ + W is positive definite."""
        return on_support(frozen(self.posterior(W))).ok


class ByPrecision(Prior):
    """u = x − μ."""

    form: PrecisionForm

    def offset(self, u: Vector) -> Vector:
        return u

    def pull(self, u: Vector) -> Vector:
        return self.form.precision @ u

    def system(self, W: Operator, positive: bool) -> System:
        F = on_support(self.posterior(W))

        def logdet() -> Array:
            prior = on_support(self.form.covariance())
            return nan_unless(prior.ok, prior.log_abs_det() - F.log_abs_det())

        return System(F.ok, lambda r: F.matmul(r[:, None])[:, 0], logdet)

    def posterior(self, W: Operator) -> Operator:
        precision = simplify(Sum(self.form.precision, W).symmetric_part())
        return PrecisionForm(precision, self.form.constraints).covariance()


class ByCovariance(Prior):
    """u = K⁻¹(x − μ). K is never inverted, so it may be singular."""

    K: Operator
    touched: int = eqx.field(static=True)
    """How many entries of a diagonal W can differ from zero."""

    def _compact(self, W: Operator) -> Operator:
        """A mostly zero diagonal as a low-rank term, if it would break the structure of K."""
        W = simplify(W)
        if not isinstance(W, Diagonal) or W.is_scalar or 2 * self.touched >= W.size:
            return W
        if rescale(self.K, W.values) is not None:
            return W
        at = lax.top_k(abs(frozen(W.values)), self.touched)[1]
        return Outer(unit_columns(W.size, at, W.dtype), W.values[at])

    def offset(self, u: Vector) -> Vector:
        return self.K @ u

    def pull(self, u: Vector) -> Vector:
        return u

    def system(self, W: Operator, positive: bool) -> System:
        K, W = self.K, self._compact(W)
        identity = Diagonal(jnp.ones((), K.dtype), K.shape[0])
        if positive and isinstance(W, Diagonal):
            # I + SKS with S² = W. Below this floor, the root's second derivative overflows.
            weights = W.values
            S = safe_sqrt(jnp.where(weights < jnp.finfo(K.dtype).tiny ** 0.5, 0, weights))
            F = factor(Sum(Congruence(Diagonal(S, W.size), K), identity), True)
            strong = weights * K.main_diagonal() > 1

            def solve(r: Vector) -> Vector:
                # Each entry takes whichever of two equal formulas does not cancel for it.
                weak = jnp.where(strong, 0, r)
                right = (r - weak) / jnp.where(strong, S, 1) - S * (K @ weak)
                return weak + S * F.apply_inverse(right[:, None])[:, 0]
        else:
            F = factor(Sum(Product(W, K), identity), False)

            def solve(r: Vector) -> Vector:
                return F.apply_inverse(r[:, None])[:, 0]

        return System(F.ok, solve, lambda: nan_unless(semidefinite(K), F.log_abs_det()))

    def posterior(self, W: Operator) -> Operator:
        W = self._compact(W).symmetric_part()
        if isinstance(W, Diagonal) and not W.is_scalar:
            # Some structures need 1/W. A weight this small changes no digit of the result.
            floor = frozen(epsilon(W.values) ** 2 / self.K.main_diagonal().max(initial=0))
            W = Diagonal(jnp.where(abs(W.values) < floor, floor, W.values), W.size)
        return Inverse(psd(simplify(Sum(Inverse(psd(self.K)), W))))


def as_prior(loc: Vector, cov: Operator, lik: Likelihood) -> Prior:
    """The form in which the prior was given, unless only its precision can join a sparse W."""
    cov = cov.symmetric_part()
    form = precision_form(cov)
    if form is not None and not holds_inverse(form.precision):
        return ByPrecision(loc, form._replace(precision=unwrapped(form.precision)))
    K, A = unwrapped(cov), lik.predictor(len(loc))[0]
    if (
        form is None
        and holds_sparse(simplify(lik.curvature(loc)))
        and (P := as_sparse(Inverse(psd(K))))
    ):
        return ByPrecision(loc, PrecisionForm(P, None))
    touched = len(A.pattern) if isinstance(A, Sparse) else len(loc)
    dense = is_dense(K) or (form is not None and is_dense(form.precision))
    if not (dense or lik.concave or 2 * touched < len(loc)):
        # Only these structures can take negative weights on every entry.
        base = split_low_rank(normalise(K))[1]
        if dense := not all(isinstance(term, Diagonal | BlockDiag) for term in base):
            check_dense(len(loc), "this covariance under a likelihood that is not concave")
    return ByCovariance(loc, Dense(K.as_matrix()) if dense else K, touched)
