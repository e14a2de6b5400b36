"""The Kullback-Leibler divergence between two Gaussians."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._factor.base import Factorization
from .._factor.block_diag import Blockwise
from .._factor.constrained import Subspace, on_support
from .._factor.dense import Cholesky
from .._factor.diagonal import Elementwise
from .._factor.inverse import Inverse
from .._factor.iterative.rule import trace_gap
from .._factor.kronecker import Factorwise
from .._factor.precision import Inverted
from .._factor.traces import trace_of_product
from .._kernels.arrays import nan_unless, nonnegative, probe, total
from .._kernels.derivatives import implicit
from .._kernels.products import dot
from .._operators.arguments import ArrayLike, promote
from .._operators.base import OperatorLike, as_square
from .._operators.compiled import compiled
from .._operators.method import method_of
from .arguments import as_mean


def _excess(ratio: Array) -> Array:
    """r − 1 − log r, which keeps its digits near r = 1."""
    t = jnp.log(ratio)
    return jnp.expm1(t) - t


def _dense_mismatch(P: Cholesky, Q: Cholesky) -> Array:
    def value(at: tuple[Cholesky, Cholesky]) -> Array:
        p, q = at[0].factor, at[1].factor
        below = jnp.tril(q.forward(p.lower()), -1)
        return (below**2).sum() + _excess((p.pivots() / q.pivots()) ** 2).sum()

    def rule(at: tuple[Cholesky, Cholesky], moving: tuple[Cholesky, Cholesky]) -> Array:
        p, q = (F.inverse_matrix() for F in at)
        in_q = dot(dot(q, at[1].as_matrix() - at[0].as_matrix()), q)
        return ((q - p) * moving[0].matrix + in_q * moving[1].matrix).sum()

    return implicit(value, rule, (P, Q))


def mismatch(P: Factorization, Q: Factorization) -> Float[Array, ""]:
    """tr(Q⁻¹P) − n − log det(Q⁻¹P). Like structures give it as a sum of non-negative terms."""
    size = P.rank
    match P, Q:
        case Cholesky(), Cholesky():
            return _dense_mismatch(P, Q)
        case Elementwise(), Elementwise():
            return _excess(P.main_diagonal() / Q.main_diagonal()).sum()
        case Inverted(), Inverted():
            return nan_unless(P.inner.ok & Q.inner.ok, mismatch(Q.inner, P.inner))
        case Blockwise(), Blockwise() if pair := P.operator.aligned(Q.operator):
            return pair[0].add_up(pair[0].map(mismatch, pair[1].blocks))
        case Factorwise(), Factorwise() if size and _sizes(P) == _sizes(Q):
            # With mᵢ the mean eigenvalue of each pair: n (Πmᵢ − 1 − Σ(mᵢ − 1) + Σ mismatchᵢ/nᵢ).
            pairs = list(zip(P.factors, Q.factors, strict=True))
            parts = [mismatch(p, q) / p.shape[0] for p, q in pairs]
            logs = [(p.log_abs_det() - q.log_abs_det()) / p.shape[0] for p, q in pairs]
            result, gap = total(parts), jnp.zeros((), P.dtype)
            for part, log in zip(parts, logs, strict=True):
                result, gap = result + gap * (part + log), gap + (1 + gap) * (part + log)
            return size * result
    if method_of((P, Q)) is not None and size == P.shape[0]:  # An estimate may be below zero.
        return trace_gap(P, Q) + Q.log_abs_det() - P.log_abs_det()
    trace = trace_of_product(Q.precision if isinstance(Q, Subspace) else Inverse(Q), P)
    logs = Q.log_abs_det(), P.log_abs_det()
    return nonnegative(trace - size + logs[0] - logs[1], size + abs(logs[0]))


def _sizes(F: Factorwise) -> list[int]:
    return [part.shape[0] for part in F.factors]


@compiled
def dist_kl_divergence(
    p_loc: ArrayLike, p_cov: OperatorLike, q_loc: ArrayLike, q_cov: OperatorLike
) -> Float[Array, ""]:
    """KL(p ‖ q) = ½ (tr(Q⁻¹P) − n + δᵀQ⁻¹δ + log det Q − log det P), with δ = p_loc − q_loc.

    The means have shape (n,) or are scalars, and both covariances must be positive definite.
    It costs two factorisations and a trace, which keeps the structure that they share.

    Example:
        >>> print(f"{gaussx.dist_kl_divergence(0, [[2, 1], [1, 2]], [1, 0], jnp.eye(2)):.4f}")
        0.9507
    """
    p_cov = as_square(p_cov, "p_cov")
    size = p_cov.shape[0]
    q_cov = as_square(q_cov, "q_cov", size)
    p_loc, q_loc = as_mean(p_loc, "p_loc", size), as_mean(q_loc, "q_loc", size)
    p_loc, p_cov, q_loc, q_cov = promote((p_loc, p_cov, q_loc, q_cov))
    P, Q = on_support(p_cov), on_support(q_cov)
    gap, ok = (p_loc - q_loc)[:, None], P.ok & Q.ok
    if isinstance(P, Subspace) and isinstance(Q, Subspace) and P.rank == Q.rank:
        means = jnp.stack([p_loc, q_loc])
        ok &= Q.holds(P.project(probe(size, gap.dtype))) & Q.holds(gap, abs(means).max())
    elif P.rank < size or Q.rank < size:
        raise ValueError(
            f"`p_cov` and `q_cov` must have the same constraints, but they leave {P.rank} and "
            f"{Q.rank} dimensions. The divergence is infinite."
        )
    distance = Q.mahalanobis(gap)[0]
    return nan_unless(ok, 0.5 * (mismatch(P, Q) + distance))
