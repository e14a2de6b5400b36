"""The Gaussian log-density, with or without missing values."""

import math

import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Float

from .._factor.base import Factorization
from .._factor.constrained import on_support
from .._factor.table import factor
from .._kernels.arrays import nan_unless
from .._operators.arguments import ArrayLike, as_mask, numeric, promote, shaped
from .._operators.base import OperatorLike, Sum, as_square
from .._operators.compiled import compiled
from .._operators.congruence import Submatrix, rescale, restrict
from .._operators.diagonal import Diagonal
from .arguments import as_mean

LOG_2PI = math.log(2 * math.pi)


def log_density(F: Factorization, residuals: Float[Array, "n k"]) -> Float[Array, " k"]:
    """log N(r; 0, K) for each column r."""
    terms = F.mahalanobis_plus_logdet(residuals) + F.rank * LOG_2PI
    # The select changes no value. It stops XLA from pulling all of this into a caller's sum
    # over a batch, where it runs several times slower on CPU.
    return jnp.where(F.ok, nan_unless(F.ok, -0.5 * terms), jnp.nan)


def log_marginal_likelihood(
    loc: ArrayLike, cov_operator: OperatorLike, y: ArrayLike, *, mask: ArrayLike | None = None
) -> Float[Array, ""]:
    """log N(y; loc, K) = −½ (rᵀK⁻¹r + log det K + n log 2π), with r = y − loc.

    Args:
        loc: The mean, of shape (n,), or a scalar.
        cov_operator: K. It is read as its symmetric part, and gives NaN unless that is
            positive definite.
        y: The data, of shape (n,).
        mask: Booleans of shape (n,), True where `y` was observed. The rest of `y` may be NaN.

    It costs one factorisation, and its gradient about two more. A mask costs nothing on dense,
    low-rank, block tridiagonal, sparse and Matérn structures, or blocks of those. On others, m
    missing values cost m solves and an m×m factorisation if the mask is concrete; a traced one
    takes a dense step.

    Example:
        >>> K = [[2, 1], [1, 2]]
        >>> print(f"{gaussx.log_marginal_likelihood(0, K, [1, 2]):.4f}")
        -3.3872
        >>> print(f"{gaussx.log_marginal_likelihood(0, K, [1, jnp.nan], mask=[True, False]):.4f}")
        -1.5155
    """
    if mask is None:
        return _log_likelihood(loc, cov_operator, y)
    mask = numeric(mask, "mask")
    observed = None if isinstance(mask, Tracer) else np.flatnonzero(mask)
    return _log_likelihood(loc, cov_operator, y, mask, observed)


@compiled
def _log_likelihood(
    loc: ArrayLike,
    cov_operator: OperatorLike,
    y: ArrayLike,
    mask: ArrayLike | None = None,
    observed: ArrayLike | None = None,
) -> Float[Array, ""]:
    K = as_square(cov_operator, "cov_operator")
    size = K.shape[0]
    K, loc, y = promote((K, as_mean(loc, "loc", size), shaped(y, "y", (size,))))
    residual = (y - loc)[:, None]
    if mask is None:
        return log_density(on_support(K), residual)[0]

    K, mask = K.symmetric_part(), jnp.asarray(as_mask(mask, "mask", size))
    filled = rescale(K, mask.astype(y.dtype), densify=observed is None)
    if observed is not None:
        kept = restrict(K, jnp.asarray(observed))
        if filled is None or not isinstance(kept, Submatrix):
            return log_density(factor(kept, True), residual[observed])[0]
    assert filled is not None
    # Each missing value becomes an independent standard normal, observed at zero.
    missing = (~mask).astype(y.dtype)
    F = factor(Sum(filled, Diagonal(missing, size)), True)
    return log_density(F, jnp.where(mask[:, None], residual, 0))[0] + 0.5 * LOG_2PI * missing.sum()
