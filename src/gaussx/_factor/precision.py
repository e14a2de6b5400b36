"""K⁻¹ and K⁻¹ + M, without inverting K.

A prior covariance is often singular to working precision while the posterior is well
behaved, so these rules use K only in products and in sums such as K + M⁻¹.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._kernels.arrays import epsilon, nan_unless, plus_diagonal, rarely, safe_sqrt, sym
from .._kernels.cholesky import cholesky_factor
from .._kernels.derivatives import frozen
from .._kernels.products import dot, tdot
from .._operators.arguments import DENSE_LIMIT, check_dense
from .._operators.base import PSD, Operator, Scaled, Sum, add_all
from .._operators.congruence import rescale
from .._operators.dense import Dense
from .._operators.diagonal import Diagonal
from .._operators.low_rank import Outer
from .._operators.normalise import is_dense, normalise, split_low_rank
from .base import Factorization, Root, unwrapped
from .dense import LU, Cholesky, name_terms
from .eigenbases import has_bases
from .inverse import Inverse, inverse_of
from .roots import definite_sign, root, side_by_side
from .square_roots import sqrt_of
from .table import SMALL, Terms, factor


class Inverted(Factorization):
    """K⁻¹. A solve is a product with K, which therefore may be singular."""

    inner: Factorization

    def expanded(self) -> Operator:
        return Inverse(self.inner)

    def apply_inverse(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return self.inner.matmul(b)

    def log_abs_det(self) -> Float[Array, ""]:
        return nan_unless(self.inner.ok, -self.inner.log_abs_det())

    def inverse(self) -> Operator:
        return self.inner

    def inverse_root(self) -> Root:
        return root(self.inner)

    def sqrt(self) -> Operator:
        return Inverse(sqrt_of(self.inner))

    def describe(self) -> list[str]:
        return self.node("the inverse of", self.inner.describe())


class Harmonic(Factorization):
    """cK⁻¹ + R⁻¹ = R⁻¹ (K + cR) K⁻¹."""

    K: Operator
    R: Operator
    c: Float[Array, ""]
    both: Factorization

    @classmethod
    def of(
        cls, K: Operator, R: Operator, c: Array | float = 1.0, definite: bool = True
    ) -> "Harmonic":
        c = jnp.asarray(c, K.dtype)
        both = factor(Sum(K, R.scaled(c)), definite)
        return cls(both.ok, K, R, c, both, definite=definite)

    def expanded(self) -> Operator:
        return Sum(Scaled(Inverse(self.K), self.c), Inverse(self.R))

    def apply_inverse(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return self.K.matmul(self.both.apply_inverse(self.R.matmul(b)))

    def log_abs_det(self) -> Float[Array, ""]:
        K, R = factor(self.K, self.definite), factor(self.R, self.definite)
        return nan_unless(K.ok & R.ok, self.both.log_abs_det() - K.log_abs_det() - R.log_abs_det())

    def inverse_diagonal(self) -> Float[Array, " n"]:
        if not isinstance(self.R, Diagonal):
            return super().inverse_diagonal()
        noise = self.R.main_diagonal()
        share = 1 - self.c * noise * self.both.inverse_diagonal()
        # Where R dwarfs K that difference cancels. The same entries are the gradient in 1/R of
        # log det(I + SKS/c), with S² = 1/R. Failing that, each takes a solve.
        K, scales = unwrapped(self.K).scaled(1 / self.c), noise**-0.5
        if self.definite and rescale(K, scales) is not None:

            def logdet(scales: Array) -> Array:
                identity = Diagonal(jnp.ones((), K.dtype), len(scales))
                return factor(Sum(rescale(K, scales) or K, identity), True).log_abs_det()

            weak = share < epsilon(share) ** 0.25
            return jnp.where(weak, jax.grad(logdet)(scales) / (2 * scales), noise * share)
        if self.shape[0] > DENSE_LIMIT:
            return nan_unless((abs(share) > 64 * epsilon(share)).all(), noise * share)
        cancels = ~(abs(share) > epsilon(share) ** 0.25).all()
        return rarely(cancels, super().inverse_diagonal, lambda: noise * share)

    def inverse_root(self) -> Root:
        # With S = K + cR, the inverse is c RS⁻¹K S⁻¹R + KS⁻¹R S⁻¹K.
        def through(op: Operator, other: Operator) -> Root:
            R = root(other)
            return Root(R.width, lambda z: op.matmul(self.both.apply_inverse(R.apply(z))))

        return side_by_side(
            [through(self.R.scaled(safe_sqrt(self.c)), self.K), through(self.K, self.R)]
        )

    def describe(self) -> list[str]:
        return self.node("K⁻¹ + R⁻¹, through K + R", self.both.describe())


def _keeps_structure(K: Operator, R: Operator) -> bool:
    """Whether K + R, low rank apart, merges into one term or has a basis on each axis."""
    terms = split_low_rank(normalise(unwrapped(Sum(K, R))))[1]
    return len(terms) <= 1 or has_bases(terms)


def _lifted(K: Operator) -> Operator:
    """K, constant, plus enough to make it definite if it is semi-definite up to round-off."""
    K = frozen(K)
    scale = abs(K.main_diagonal()).max(initial=0) * K.shape[0] ** 0.5
    shift = epsilon(scale) ** (2 / 3) * scale + jnp.finfo(scale.dtype).tiny ** 0.5
    return Sum(K, Diagonal(shift, K.shape[0]))


def semidefinite(K: Operator, default: Array | bool = True) -> Bool[Array, ""]:
    """Whether K is positive semi-definite; or `default`, if finding out would mean going dense."""
    if not _keeps_structure(K, Diagonal(jnp.ones((), K.dtype), K.shape[0])):
        return jnp.asarray(default)
    return factor(_lifted(K), True).ok


def _inverted(K: Operator, definite: bool, ok: Array | bool = True) -> Inverted:
    inner = factor(K, definite)
    if definite:
        ok &= rarely(~inner.ok, lambda: semidefinite(K, False), lambda: inner.ok)
    return Inverted(jnp.asarray(ok), inner, definite=definite)


def split_inverse(terms: Terms) -> tuple[Operator, Array, Terms] | None:
    """K, c and the terms of M, if the terms are cK⁻¹ + M."""
    for term in terms:
        inverse, c = (term.operator, term.scalar) if isinstance(term, Scaled) else (term, 1.0)
        if (K := inverse.inverted()) is None:
            continue
        c = jnp.asarray(c, term.dtype)
        if len(terms) > 1 and not K.tags >= PSD:  # −½η₂⁻¹ is a covariance, with K and c negative.
            sign = definite_sign(K).astype(c.dtype)
            K, c = K.scaled(sign), sign * c
        return K, c, [other for other in terms if other is not term]
    return None


def _through_lu(K: Operator, c: Array, M: Operator, definite: bool) -> Factorization:
    """(cK⁻¹ + M)⁻¹ = (cI + KM)⁻¹K, whatever the signs and ranks of K and M."""
    prior = K.as_matrix()
    matrix = plus_diagonal(M.T.matmul(prior.T).T, c)
    lu = LU.of(matrix)
    covariance = lu.apply_inverse(prior)
    if not definite:
        return _inverted(Dense(covariance), False, lu.ok)
    # With K = SSᵀ, the sum is positive definite if cI + SᵀMS is.
    S = cholesky_factor(_lifted(Dense(prior)).as_matrix()).lower()
    positive = cholesky_factor(plus_diagonal(tdot(S, frozen(M).matmul(S)), frozen(c))).ok()
    return Inverted(lu.ok & positive, Cholesky.of(covariance))


def dense_precision_rule(terms: Terms, definite: bool) -> Factorization | None:
    if (split := split_inverse(terms)) is None or not split[2]:
        return None
    K, c, others = split
    outer, rest = split_low_rank(others)
    size = K.shape[0]
    if (
        size <= SMALL
        or (outer is not None and 2 * outer.rank >= size)
        or (rest and any(is_dense(unwrapped(op)) for op in [K, *rest]))
    ):
        return _through_lu(K, c, add_all(others), definite)
    return None


def precision_rule(terms: Terms, definite: bool) -> Factorization | None:
    if (split := split_inverse(terms)) is None:
        return None
    unscaled, c, others = split
    K = unscaled.scaled(1 / c)
    if not others:
        return _inverted(K, definite)
    M = add_all(others)
    outer, rest = split_low_rank(normalise(unwrapped(K)))
    if outer is not None and outer.V is None and definite and isinstance(M, Diagonal):
        # With K = B + UCUᵀ, the inverse is again low rank, on top of (B⁻¹ + M)⁻¹.
        match rest or [M.scaled(jnp.zeros_like(c))]:
            case [Diagonal(values=B)]:  # It may hold zeros.
                gain = 1 + B * M.values
                base, ok = Diagonal(B / gain, M.size), ((gain > 0) & (B >= 0)).all()
            case _:
                F = factor(Sum(Inverse(add_all(rest)), M), True)
                base, ok = inverse_of(F), F.ok
        U = outer.U - base.matmul(M.matmul(outer.U))
        capacitance = LU.of(plus_diagonal(outer.weigh(dot(U.T, M.matmul(outer.U))), 1.0))
        core = sym(capacitance.apply_inverse(outer.core_matrix()))
        return _inverted(Sum(base, Outer(U, core)), True, ok & capacitance.ok)
    R = Diagonal(1 / M.values, M.size) if isinstance(M, Diagonal) else M.inverted()
    if R is None or not _keeps_structure(K, R):
        check_dense(
            K.shape[0], f"the inverse of {name_terms(normalise(K))}, plus {name_terms(others)}"
        )
        return _through_lu(unscaled, c, M, definite)
    F = Harmonic.of(unscaled, R, c, definite)
    ok = F.ok & factor(R, definite).ok & (not definite or semidefinite(unscaled))
    return eqx.tree_at(lambda F: F.ok, F, ok)
