"""Conditioning on some entries, and the pieces of it that sparse GPs use."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._factor.base import unwrapped
from .._factor.constrained import PrecisionForm, holds_inverse, precision_form, shortest
from .._factor.dense import Cholesky
from .._factor.inverse import inverse_of
from .._factor.iterative.updated import iterative_update
from .._factor.roots import whiten
from .._factor.table import factor
from .._kernels.arrays import epsilon, nan_unless, probe
from .._kernels.derivatives import frozen
from .._kernels.products import dot, tdot
from .._operators.arguments import ArrayLike, as_indices, check_dense, promote, split_indices
from .._operators.base import Operator, OperatorLike, as_operator, as_square
from .._operators.compiled import compiled
from .._operators.congruence import Congruence, Selection, Submatrix, restrict
from .._operators.declared import psd
from .._operators.diagonal import Diagonal
from .._operators.low_rank import LowRankUpdate
from .._operators.normalise import is_dense, normalise
from .arguments import as_data, as_mean, standard_form
from .posterior import Moments, observe, settled

MANY = 512
"""Above this many observations, a large structured prior is conditioned through its precision."""


def conditional(
    loc: ArrayLike, cov: OperatorLike, obs_idx: ArrayLike | slice, obs_values: ArrayLike
) -> tuple[Float[Array, " rest"], Operator]:
    """The mean and covariance of the other entries of N(loc, cov), given those at `obs_idx`.

    With o the observed entries and r the rest, in ascending order, these are
    μ_r + K_ro K_oo⁻¹ (obs_values − μ_o) and K_rr − K_ro K_oo⁻¹ K_or. Only K_oo has to be
    positive definite, so the joint may be singular. The exception is over 512 observations of a
    structure of size over 2,048, which may go through its inverse and need it well conditioned.

    `obs_idx` is read as NumPy reads an index, and may be traced. A repeated or out-of-range
    index raises if it is concrete, and gives NaN if it is traced. m observations cost
    O(nm² + m³), and a structured covariance stays structured.

    Example:
        >>> mean, cov = gaussx.conditional(0, [[2, 1], [1, 2]], [0], [0.9])
        >>> print(mean.round(4), cov.as_matrix().round(4))
        [0.45] [[1.5]]
    """
    cov = as_square(cov, "cov")
    return compiled_conditional(loc, cov, as_indices(obs_idx, "obs_idx", cov.shape[0]), obs_values)


@compiled
def compiled_conditional(
    loc: ArrayLike, cov: Operator, obs_idx: Any, obs_values: ArrayLike
) -> Moments:
    """`conditional`, once concrete indices have been checked."""
    size, count = cov.shape[0], len(obs_idx)
    values = as_data(obs_values, "obs_values", count)
    loc, K, values = promote((as_mean(loc, "loc", size), cov, values))
    seen, rest, ok = split_indices(obs_idx, size)
    K, residual = K.symmetric_part(), nan_unless(ok, values - loc[seen])[:, None]
    one = nan_unless(ok, jnp.ones((), loc.dtype))

    term, *others = normalise(unwrapped(K))
    if not others and (own := term.conditioned(seen, rest, residual)) is not None:
        return loc[rest] + own[0][:, 0], psd(own[1].scaled(one))
    P, A = precision_form(K) or (None, None)
    if P is not None and (holds_inverse(P) or (A is not None and len(A) >= len(rest))):
        P, A = None, None
    H, exact = Selection(seen, size), Diagonal(jnp.zeros((), loc.dtype), count)
    if P is None and (own := iterative_update(K, H, exact, residual)) is not None:
        return loc[rest] + own[0][rest, 0], psd(restrict(own[1], rest).scaled(one))
    if P is None and is_dense(unwrapped(K)):
        cross, prior = K.rows(seen), restrict(K, rest).as_matrix()
        F = Cholesky.of(cross[:, seen])
        W = F.substitute(cross[:, rest])
        mean = loc[rest] + tdot(W, F.substitute(residual))[:, 0]
        ok &= F.ok
        return nan_unless(ok, mean), settled(prior - dot(W.T, W), jnp.diagonal(prior), ok)
    many = P is None and count > MANY and size > 4 * MANY
    if many and (count > len(rest) or not isinstance(restrict(K, rest), Submatrix)):
        F = factor(K, True)
        G, x = frozen(F), probe(size, loc.dtype)
        accurate = abs(G.apply_inverse(G.matmul(x)) - x).max() < epsilon(x) ** 0.25
        P = inverse_of(F).scaled(nan_unless(F.ok & accurate, one))
    if P is not None:
        # Move the observed entries, and the others enough to keep the constraints. Then relax.
        moved = H.T.matmul(residual)
        if A is not None:
            moved = moved.at[rest].set(shortest(A[:, rest], -dot(A, moved)))
        part = standard_form(psd(restrict(P, rest).scaled(one)))
        posterior = PrecisionForm(part, None if A is None else A[:, rest]).covariance()
        return loc[rest] + (moved[rest] - posterior.matmul(P.matmul(moved)[rest]))[:, 0], posterior

    check_dense(count, f"{count:,} observed entries out of {size:,} of this structure")
    cross = K.rows(seen)
    mean, joint = observe(loc, K, H, exact, cross, one * cross[:, seen], residual)
    return mean[rest], Submatrix(joint, rest)


@compiled
def schur_complement(K_XX: OperatorLike, K_XZ: OperatorLike, K_ZZ: OperatorLike) -> LowRankUpdate:
    """K_XX − K_XZ K_ZZ⁻¹ K_XZᵀ, as K_XX with a symmetric low-rank update of weights −1.

    The shapes are (n, n), (n, m) and (m, m), and K_ZZ must be positive definite. It costs a
    factorisation of K_ZZ and n solves with it, and leaves the structure of K_XX alone.

    Example:
        >>> print(gaussx.schur_complement([[2]], [[1]], [[2]]).as_matrix().round(4))
        [[1.5]]
    """
    K_XX, K_ZZ, K_XZ = as_square(K_XX, "K_XX"), as_square(K_ZZ, "K_ZZ"), as_operator(K_XZ, "K_XZ")
    if K_XZ.shape != (expected := (K_XX.shape[0], K_ZZ.shape[0])):
        raise ValueError(f"`K_XZ` must have shape {expected}, got {K_XZ.shape}.")
    K_XX, K_XZ, K_ZZ = promote((K_XX, K_XZ, K_ZZ))
    U = whiten(factor(K_ZZ, True), K_XZ.T.as_matrix()).T
    return LowRankUpdate(K_XX.symmetric_part(), U, -jnp.ones(U.shape[1], U.dtype))


@compiled
def conditional_variance(
    base_diag: ArrayLike, A: OperatorLike, S_u: OperatorLike
) -> Float[Array, " n"]:
    """base_diag + diag(A S_u Aᵀ): the predictive variances of a sparse variational GP.

    The shapes are (n,) or a scalar, (n, m) and (m, m). It costs n products with S_u, and
    forms nothing n×n.

    Example:
        >>> print(gaussx.conditional_variance([1, 1], [[1], [2]], [[0.5]]))
        [1.5 3. ]
    """
    A = as_operator(A, "A")
    base = as_mean(base_diag, "base_diag", A.shape[0])
    base, A, S_u = promote((base, A, as_square(S_u, "S_u", A.shape[1])))
    return base + Congruence(A, S_u).main_diagonal()
