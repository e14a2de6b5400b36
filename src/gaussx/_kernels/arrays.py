"""Failure flags, guards against round-off, and other small array helpers."""

import math
import operator
from collections.abc import Callable, Iterable
from functools import reduce
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .derivatives import frozen, implicit

T = TypeVar("T")


def total(parts: Iterable[Array]) -> Array:
    """The sum of one or more arrays, with no addition of zero."""
    return reduce(operator.add, parts)


def sym(matrix: Float[Array, "*batch n n"]) -> Float[Array, "*batch n n"]:
    """The symmetric part."""
    return 0.5 * (matrix + matrix.mT)


def plus_diagonal(matrix: Float[Array, "n n"], d: Array | float) -> Float[Array, "n n"]:
    """matrix + diag(d), as one elementwise operation; `d` may be a scalar."""
    return matrix + jnp.where(jnp.eye(len(matrix), dtype=bool), jnp.atleast_2d(d), 0)


def diagonal_of(matrix: Float[Array, "n n"]) -> Float[Array, " n"]:
    """The main diagonal, by a strided slice: cheaper to compile than a gather."""
    n, m = matrix.shape
    return lax.slice(matrix.ravel(), (0,), (max(0, (min(n, m) - 1) * (m + 1) + 1),), (m + 1,))


def unit_columns(size: int, indices: Int[Array, " k"], dtype: jnp.dtype) -> Float[Array, "n k"]:
    """Those columns of the identity."""
    return (jnp.arange(size, dtype=indices.dtype)[:, None] == indices[None]).astype(dtype)


def epsilon(array: Array) -> float:
    """The spacing of floats at 1, in this array's type."""
    return float(jnp.finfo(array.dtype).eps)


def nan_unless(ok: Bool[Array, ""], x: Array) -> Array:
    """`x`, or NaN in the value and in every derivative."""
    return x * jnp.where(ok, 1, jnp.nan).astype(x.dtype)


def nonnegative(variance: Array, scale: Array) -> Array:
    """Lift round-off below zero, from a difference of terms of size `scale`, back to zero.

    A value further below zero is a real error and becomes NaN.
    """
    lifted = variance - frozen(jnp.minimum(variance, 0))
    real = variance < -math.sqrt(epsilon(variance)) * abs(scale)
    return lifted * jnp.where(real, jnp.nan, 1).astype(variance.dtype)


@jax.custom_batching.custom_vmap
def _anywhere(flags: Bool[Array, "..."]) -> Bool[Array, ""]:
    return flags.any()


@_anywhere.def_vmap
def _(_size: int, _batched: object, flags: Bool[Array, "..."]) -> tuple[Bool[Array, ""], bool]:
    return _anywhere(flags), False


def rarely(needed: Bool[Array, ""], careful: Callable[[], T], usual: Callable[[], T]) -> T:
    """`lax.cond`, except that under `vmap` a batch pays for `careful` only if it needs it."""
    return lax.cond(_anywhere(needed), lambda: lax.cond(needed, careful, usual), usual)


def smallest(values: Float[Array, " n"], count: int) -> Int[Array, " count"]:
    """Where the smallest values are. `lax.top_k` would gather them, if they are sharded."""

    def take(left: Array, _: None) -> tuple[Array, Array]:
        at = left.argmin()
        return jnp.where(jnp.arange(len(left)) == at, jnp.inf, left), at

    return lax.scan(take, values, length=count)[1]


def mend_cancellation(
    variance: Float[Array, " n"],
    scale: Float[Array, " n"],
    rank: int,
    quadratic: Callable[[Float[Array, "n k"]], Float[Array, " k"]],
) -> Float[Array, " n"]:
    """Recompute entries of a diagonal that was found as `scale` less a term of that rank.

    Such a term can wipe out `rank` independent entries at most. Those are taken from
    `quadratic`, which gives xᵀMx for each column without cancellation, and must be frozen:
    the derivatives remain those of the difference.
    """
    count, plain = min(rank, len(variance)), frozen(variance)
    if count == 0:
        return variance
    kept = jnp.where(scale == 0, 1, abs(plain / frozen(scale)))

    def careful() -> Array:
        worst = smallest(kept, count)
        return plain.at[worst].set(quadratic(unit_columns(len(kept), worst, kept.dtype)))

    mended = rarely((kept < epsilon(plain) ** 0.25).any(), careful, lambda: plain)
    return implicit(lambda at: at[0], lambda _, moving: moving[1], (mended, variance))


def probe(size: int, dtype: jnp.dtype) -> Float[Array, "n 1"]:
    """A fixed vector with no pattern, for testing an identity with one product."""
    bits = jnp.arange(1, size + 1, dtype=jnp.uint32) * jnp.uint32(2654435761)
    bits = (bits ^ (bits >> 15)) * jnp.uint32(2246822519)
    return (bits >> 8).astype(dtype)[:, None] / 2**23 - 1


def safe_sqrt(x: Array) -> Array:
    """The square root, with a zero derivative at zero: a variance that is switched off."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))
