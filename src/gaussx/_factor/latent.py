"""Noisy observations of fields that have sparse precisions."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._kernels.derivatives import implicit
from .._operators.base import Operator, Product, Sum, add_all
from .._operators.block import Block
from .._operators.block_diag import BlockDiag
from .._operators.congruence import Congruence, Spread
from .._operators.declared import psd
from .._operators.diagonal import Diagonal
from .._operators.normalise import simplify
from .._operators.sparse import Sparse, holds_sparse
from .._operators.sparsify import as_sparse
from .base import Factorization, unwrapped
from .constrained import precision_form
from .dense import Cholesky
from .inverse import Inverse
from .table import Terms, factor


class Latent(Factorization):
    """K = AQ⁻¹Aᵀ + R, through the posterior precision Q + AᵀR⁻¹A, which is sparse."""

    A: Sparse
    prior: Factorization
    noise: Factorization
    posterior: Factorization

    def expanded(self) -> Operator:
        return Sum(Congruence(self.A, Inverse(self.prior)), self.noise)

    def _field(self, b: Float[Array, "m k"]) -> Float[Array, "n k"]:
        """The posterior mean of the field, given data `b`."""
        return self.posterior.apply_inverse(self.A.transpose_matmul(self.noise.apply_inverse(b)))

    def apply_inverse(self, b: Float[Array, "m k"]) -> Float[Array, "m k"]:
        return self.noise.apply_inverse(b - self.A.matmul(self._field(b)))

    def mahalanobis(self, b: Float[Array, "m k"]) -> Float[Array, " k"]:
        # These two terms do not cancel, and their sum is stationary in x.
        def terms(at: tuple[Latent, Array], moving: tuple[Latent, Array]) -> Array:
            x, (G, c) = at[0]._field(at[1]), moving
            return G.noise.mahalanobis(c - G.A.matmul(x)) + (x * G.prior.matmul(x)).sum(0)

        return implicit(lambda at: terms(at, at), terms, (self, b))

    def log_abs_det(self) -> Float[Array, ""]:
        return self.noise.log_abs_det() + self.posterior.log_abs_det() - self.prior.log_abs_det()

    def inverse(self) -> Operator:
        weights = Inverse(self.noise)
        return weights - Congruence(simplify(Product(weights, self.A)), Inverse(self.posterior))

    def describe(self) -> list[str]:
        text = "a latent field plus noise, through its prior and posterior precisions"
        return self.node(text, self.prior.describe(), self.posterior.describe())


def _field_of(term: Operator) -> tuple[Operator, Operator] | None:
    """A and Q, if the term is AQ⁻¹Aᵀ and one of them is sparse."""
    identity = Diagonal(jnp.ones((), term.dtype), term.shape[0])
    A, K = (term.A, term.K) if isinstance(term, Congruence) else (identity, term)
    form = precision_form(K)
    if form is None and isinstance(term, Spread) and (Q := as_sparse(Inverse(psd(K)))):
        return A, Q
    if form is None or form.constraints is not None or not holds_sparse(term):
        return None
    return (A, form.precision) if as_sparse(unwrapped(form.precision)) else None


def latent_rule(terms: Terms, definite: bool) -> Factorization | None:
    fields = [_field_of(term) for term in terms]
    noise = [term for term, field in zip(terms, fields, strict=True) if field is None]
    if not definite or not noise or len(noise) == len(terms):
        return None
    designs, precisions = zip(*filter(None, fields), strict=True)
    A = as_sparse(designs[0] if len(designs) == 1 else Block([designs]))
    R = factor(add_all(noise), True)
    if A is None or (weights := as_sparse(Inverse(R))) is None:
        return None
    if A.shape[0] * max(A.shape) <= 2**18:  # This is as cheap, and the noise may be zero.
        return Cholesky.of(add_all(terms).as_matrix(), "few observations, so ")
    Q = precisions[0] if len(precisions) == 1 else BlockDiag(*precisions)
    prior = factor(Q, True)
    posterior = factor(Sum(unwrapped(Q), Congruence(A.T, psd(weights))), True)
    return Latent(R.ok & prior.ok & posterior.ok, A, prior, R, posterior)
