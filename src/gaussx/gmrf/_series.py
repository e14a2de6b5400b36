"""Priors for a series at equal steps."""

import math

import numpy as np
import scipy.sparse as sp

from .._gaussian.distribution import MultivariateNormal
from .._operators.arguments import ArrayLike
from ._host import count
from ._precision import Terms, hyperparameters

LONGEST_WALK = {"float32": (1000, 100), "float64": (10**7, 10**4)}
"""For orders 1 and 2. Beyond these, the factorisation can succeed and be far from right."""


def ar1(size: int, *, rho: ArrayLike, sd: ArrayLike = 1.0) -> MultivariateNormal:
    """The stationary AR(1) process, with Cov(xᵢ, xⱼ) = sd² · rho^|i−j|.

    Args:
        size: The length n of the series.
        rho: The correlation of neighbours, strictly between −1 and 1.
        sd: The marginal standard deviation. The innovations have sd·√(1 − rho²).

    The precision is tridiagonal, and every method costs O(n).

    Example:
        >>> from gaussx import gmrf
        >>> print(gmrf.ar1(3, rho=0.5, sd=2).cov_operator.as_matrix()[0].round(6))
        [4. 2. 1.]
    """
    size = count(size, "size", 1)
    rho, sd = hyperparameters(rho=rho, sd=sd)
    chain = sp.eye_array(size, k=1) + sp.eye_array(size, k=-1)
    inner = sp.diags_array(chain @ np.ones(size) - 1)
    tau = 1 / (sd**2 * (1 - rho) * (1 + rho))
    return Terms(sp.eye_array(size), chain, inner).normal([tau, -tau * rho, tau * rho**2])


def random_walk(size: int, *, order: int = 1, sd: ArrayLike = 1.0) -> MultivariateNormal:
    """The intrinsic random walk, whose differences of that order are independent N(0, sd²).

    The precision is DᵀD / sd², where D takes the differences. The series sums to zero, and for
    order 2 it has no linear trend either. `log_prob` is the density on that subspace.

    Args:
        size: The length n of the series, above `order`.
        order: 1 or 2.
        sd: The standard deviation of each difference.

    Every method costs O(n). The condition number grows as n^(2·order), so n is limited to where
    rounding costs about 1%: 10⁷ for order 1 and 10⁴ for order 2, or 1,000 and 100 in float32.

    Example:
        >>> from gaussx import gmrf
        >>> print((9 * gmrf.random_walk(3).variance).round(6))
        [5. 2. 5.]
    """
    if (order := count(order, "order", 1)) > 2:
        raise ValueError(f"`order` must be 1 or 2, got {order}.")
    size = count(size, "size", order + 1)
    (sd,) = hyperparameters(sd=sd)
    if size > (limit := LONGEST_WALK[sd.dtype.name][order - 1]):
        raise ValueError(
            f"`size` is {size:,}, but rounding spoils a random walk of order {order} beyond "
            f"{limit:,} steps in {sd.dtype}. Use fewer knots and interpolate between them"
            f"{', or use float64' if sd.dtype == np.float32 else ''}."
        )
    D = sp.csr_array(sp.eye_array(size))
    for _ in range(order):
        D = D[1:] - D[:-1]
    trends = np.stack([np.ones(size), np.linspace(-1, 1, size)])[:order] / math.sqrt(size)
    return Terms(D.T @ D).normal([sd**-2], trends)
