"""What becomes of expressions that hold an iterative factorisation. None of them goes dense."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._kernels.arrays import nan_unless
from ..._operators.base import SYMMETRIC, Operator, Product, Scaled, Sum, add_all
from ..._operators.block_diag import BlockDiag
from ..._operators.diagonal import Diagonal
from ..._operators.kronecker import Kronecker
from ..._operators.low_rank import Outer
from ..._operators.method import method_of
from ..._operators.normalise import is_dense, normalise, split_low_rank
from ..base import Factorization, Root, unwrapped
from ..dense import name_terms
from ..inverse import Inverse, inverse_of
from ..low_rank import low_rank_rule
from ..precision import split_inverse
from ..roots import root
from ..table import Terms, factor
from ..traces import trace_of_product
from .factor import Krylov
from .method import nested
from .updated import Updated


class WithSites(Factorization):
    """K⁻¹ + S², for a diagonal S, through I + SKS. Its solves never invert K."""

    sites: Diagonal
    covariance: Updated

    @classmethod
    def of(cls, K: Operator, sites: Diagonal) -> "WithSites":
        S = Diagonal(jnp.sqrt(sites.values), sites.size)
        covariance = Updated.of(nested(K), S, Diagonal(jnp.ones((), K.dtype), sites.size))
        return cls(covariance.innovation.ok, sites, covariance)

    def expanded(self) -> Operator:
        return Sum(Inverse(self.covariance.K), self.sites)

    def apply_inverse(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        # The covariance times Sy is the gain times y, which has no difference to cancel.
        cov, S = self.covariance, self.covariance.H.main_diagonal()[:, None]
        strong = 0.03 * S.mean() < S
        spread = cov.K.matmul(jnp.where(strong, 0, b))
        return spread + cov.gain(jnp.where(strong, b, 0) / jnp.where(strong, S, 1) - S * spread)

    def log_abs_det(self) -> Float[Array, ""]:
        K = factor(self.covariance.K, True)
        return nan_unless(K.ok, self.covariance.innovation.log_abs_det() - K.log_abs_det())

    def inverse_diagonal(self) -> Float[Array, " n"]:
        return self.covariance.main_diagonal()

    def inverse_root(self) -> Root:
        return root(self.covariance)

    def describe(self) -> list[str]:
        return self.node("K⁻¹ + S², through I + SKS", self.covariance.innovation.describe())


def _by_parts(term: Operator, definite: bool) -> bool:
    """Whether an exact rule reduces `term` to factorisations of its parts, and nothing else."""
    match term:
        case Scaled() if not definite or isinstance(term.operator, Factorization):
            return True
        case Kronecker():
            return term.is_square_by_factor
        case BlockDiag():
            return term.is_square_by_block
        case Product():
            return not definite and all(part.shape == term.shape for part in term.factors)
    return term.inverted() is not None


def iterative_rule(terms: Terms, definite: bool) -> Factorization | None:
    method = method_of(terms)
    if method is None or (len(terms) == 1 and _by_parts(terms[0], definite)):
        return None
    op = add_all(terms)
    if not definite and not op.tags >= SYMMETRIC:
        raise ValueError(
            f"Iterative needs a symmetric positive definite matrix, and {name_terms(terms)} is not "
            "known to be one. If it is, declare that with gaussx.psd(op)."
        )
    if (split := split_inverse(terms)) is not None:
        K, c, others = split
        outer = split_low_rank(others)[0]
        if outer is not None and 2 * outer.rank < op.shape[0]:
            return low_rank_rule(terms, definite)
        if len(others) == 1 and isinstance(others[0], Diagonal):
            return WithSites.of(K.scaled(nan_unless(c > 0, 1 / c)), others[0])
    return Krylov.of(op, method)


def trace_gap(P: Factorization, Q: Factorization) -> Float[Array, ""]:
    """tr(Q⁻¹P) − n, where either is iterative. As tr(Q⁻¹(P − Q)), its error vanishes with P − Q."""
    gap, size = Sum(P, -Q), P.shape[0]
    if isinstance(Q, Krylov):
        return Q.inverse_trace(gap)
    if method_of(Q) is None:
        simple = all(isinstance(t, Diagonal | Outer) for t in normalise(unwrapped(inverse_of(Q))))
        if simple or is_dense(unwrapped(Q)):
            return trace_of_product(Inverse(Q), P) - size
    if isinstance(P, Krylov):
        z, w = P.probe_pair()
    else:
        method = method_of((P, Q))
        z = w = jax.random.rademacher(method.key(2), (size, method.probes), P.dtype)
    return (Q.apply_inverse(z) * gap.matmul(w)).sum(0).mean()
