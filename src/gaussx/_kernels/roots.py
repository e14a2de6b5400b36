"""Matrix square roots whose derivatives are right at repeated and zero eigenvalues."""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .arrays import epsilon, nan_unless, plus_diagonal, sym
from .derivatives import frozen, implicit
from .products import dot

Eigen = tuple[Float[Array, " n"], Float[Array, "n n"]]


def root_spectrum(values: Float[Array, "..."], size: int) -> Float[Array, "..."]:
    """Square roots of eigenvalues: zero within round-off, all NaN if one is truly negative.

    The margin below zero is wide, since a covariance is often a difference of larger ones.
    """
    eps, largest = epsilon(values), abs(values).max(initial=0)
    roots = jnp.sqrt(jnp.where(values > math.sqrt(size) * eps * largest, values, 0))
    return nan_unless((values >= -math.sqrt(eps) * largest).all(), roots)


def symmetric_root(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The positive semi-definite S with S² equal to the symmetric part of `matrix`."""
    values, vectors = jnp.linalg.eigh(frozen(matrix))
    return _root((sym(matrix), (root_spectrum(values, len(matrix)), vectors)))


def _root(at: tuple[Array, Eigen]) -> Array:
    def value(at: tuple[Array, Eigen]) -> Array:
        roots, vectors = at[1]
        return sym(dot(vectors * roots[None], vectors.T))

    def rule(at: tuple[Array, Eigen], moving: tuple[Array, Eigen]) -> Array:
        # S dS + dS S = dK, which the eigenbasis solves with no difference of eigenvalues.
        S, (roots, Q) = _root(at), at[1]
        sums = roots[:, None] + roots[None]
        weights = jnp.where(sums == 0, 0, 1 / sums)
        return lax.custom_linear_solve(
            lambda X: dot(S, X) + dot(X, S),
            moving[0],
            lambda _, X: dot(dot(Q, dot(dot(Q.T, X), Q) * weights), Q.T),
            symmetric=True,
        )

    return implicit(value, rule, at)


def update_root(
    gram: Float[Array, "k k"], core: Float[Array, "k k"], scale: Array | float = 1.0
) -> Float[Array, "k k"]:
    """The T with (sI + UTUᵀ)² = s²I + UCUᵀ, from G = UᵀU, the symmetric, signed C, and s.

    T = C(sI + √(s²I + GC))⁻¹. The root comes from the Denman-Beavers iteration, which is smooth
    where G or C is singular. The result is NaN if s²I + UCUᵀ has a negative eigenvalue.
    """
    target = plus_diagonal(dot(gram, core), scale**2)
    size = frozen(abs(target).max(initial=0))
    target, eye = target / size, jnp.eye(len(gram), dtype=target.dtype)

    def step(pair: Array, _: None) -> tuple[Array, None]:
        return 0.5 * (pair + jnp.linalg.inv(pair)[::-1]), None

    # Each step halves a small root's error at worst: enough for eigenvalues down to ε.
    steps = jnp.finfo(target.dtype).nmant // 2 + 8
    root = lax.scan(step, jnp.stack([target, eye]), length=steps)[0][0]
    converged = abs(dot(root, root) - target).max(initial=0) <= math.sqrt(epsilon(root))
    return nan_unless(
        converged, sym(jnp.linalg.solve((jnp.sqrt(size) * root + scale * eye).T, core))
    )
