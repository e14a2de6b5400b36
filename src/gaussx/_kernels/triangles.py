"""Roots of small covariances that may be singular, and their reduction to triangles."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .arrays import diagonal_of, epsilon, nan_unless, rarely, sym
from .cholesky import cholesky_factor
from .derivatives import frozen
from .products import TINY, dot, elementwise_dot


def gram(root: Float[Array, "... n k"]) -> Float[Array, "... n n"]:
    """root rootᵀ, exactly symmetric."""
    return sym(dot(root, root.mT))


@jax.jit
def semidefinite_roots(covs: Float[Array, "N n n"]) -> Float[Array, "N n n"]:
    """For each matrix, R with RRᵀ equal to it, or NaN if it is not positive semi-definite."""

    def has_headroom(cov: Array) -> Array:
        return (
            cholesky_factor(cov).pivots() ** 2 > epsilon(cov) ** (1 / 3) * diagonal_of(cov)
        ).all()

    ok = jax.vmap(has_headroom)(frozen(covs))[:, None, None]

    def lower(covs: Array) -> Array:
        return jax.vmap(lambda K: cholesky_factor(K).lower())(covs)

    # The derivative of a failed factor would be NaN, even where it is not chosen.
    definite = jnp.where(ok, covs, jnp.eye(covs.shape[1], dtype=covs.dtype))
    return rarely(
        ~ok.all(),
        lambda: jnp.where(ok, lower(definite), jax.vmap(_pivoted_root)(covs)),
        lambda: lower(definite),
    )


def _pivoted_root(cov: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Cholesky's method, largest pivot first. A pivot that is only round-off is skipped."""
    size, eps, variances = len(cov), epsilon(cov), abs(diagonal_of(frozen(cov)))

    def eliminate(rest: Array, _: None) -> tuple[Array, Array]:
        pivots = diagonal_of(rest)
        pivots = jnp.where(pivots > 4 * size * eps * variances, pivots, 0)
        best = jnp.argmax(pivots)
        found = pivots[best] > 0
        column = jnp.where(found, rest[best] * lax.rsqrt(jnp.where(found, pivots[best], 1)), 0)
        return rest - column[:, None] * column[None], column

    rest, columns = lax.scan(eliminate, cov, length=size)
    scales = jnp.sqrt(variances)
    margin = eps**0.5 * scales[:, None] * scales[None] + 64 * eps * variances.max()
    return nan_unless((abs(rest) <= margin).all(), columns.T)


def triangularise(
    rows: Float[Array, "n k"], count: int, tiny: bool
) -> tuple[Float[Array, "n count"], Float[Array, "n-count n-count"]]:
    """The lower trapezoidal L, and C, with rows rowsᵀ = LLᵀ + blockdiag(0, C). Values only.

    If each row gives a variable in terms of white noise, then L gives them in terms of the
    innovations of the first `count`, and C is the covariance that the others have left. The
    result is that of an orthogonal transformation, so it keeps twice the digits that Cholesky's
    method would on ill-conditioned rows, and they may be dependent.
    """
    if tiny:
        return _gram_schmidt(rows, count)

    def householder() -> Array:
        lower = jnp.linalg.qr(rows.T, mode="r").T
        return lower * jnp.where(diagonal_of(lower) < 0, -1, 1).astype(rows.dtype)[None]

    # Cholesky's method is several times faster, and as good while little cancels.
    cov = dot(rows, rows.T)
    factor = cholesky_factor(cov)
    sound = (factor.pivots() ** 2 > epsilon(cov) ** 0.25 * diagonal_of(cov)).all()
    lower = rarely(~sound, householder, lambda: factor.lower())
    return lower[:, :count], gram(lower[count:, count:])


def _gram_schmidt(rows: Float[Array, "n k"], count: int) -> tuple[Array, Array]:
    """The modified form, whose triangle is as accurate as Householder's."""
    underflow, columns = float(jnp.finfo(rows.dtype).tiny) / epsilon(rows), []
    for i in range(count):
        products = elementwise_dot(rows, rows[:1].T)
        # Dividing gives exactly 1 for a copy of the row, so an exact observation leaves zero.
        shares = products / jnp.where(products[:1] <= underflow, jnp.inf, products[:1])
        rows = rows[1:] - shares[1:] * rows[:1]
        columns.append(jnp.pad(shares * jnp.sqrt(products[:1]), ((i, 0), (0, 0))))
    return jnp.hstack(columns), sym(elementwise_dot(rows, rows.T))


def substitute(lower: Float[Array, "n n"], b: Float[Array, "n k"]) -> Float[Array, "n k"]:
    """lower⁻¹b."""
    if len(lower) > TINY:
        return lax.linalg.triangular_solve(lower, b, left_side=True, lower=True)
    solved = []
    for i in range(len(lower)):
        solved.append(b[:1] / lower[i, i])
        b = b[1:] - lower[i + 1 :, i : i + 1] * solved[-1]
    return jnp.vstack(solved)
