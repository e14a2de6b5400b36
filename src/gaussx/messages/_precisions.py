"""Precisions of Gaussian factors joined side by side or in series."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._factor.inverse import Inverse
from .._factor.precision import Harmonic
from .._factor.table import factor
from .._kernels.arrays import diagonal_of, nan_unless, sym
from .._kernels.products import dot
from .._operators.base import SYMMETRIC, Operator, OperatorLike, as_operator
from .._operators.block import Block
from .._operators.block_diag import BlockDiag
from .._operators.compiled import compiled
from .._operators.declared import Declared
from .._operators.dense import Dense
from .._operators.diagonal import Diagonal
from .._operators.normalise import is_dense, simplify
from ._values import Value, any_operator, square_values


@compiled
def gaussian_coupled_precision(
    W_out: OperatorLike, W_mu: OperatorLike, W_bar: OperatorLike
) -> Value:
    """[[W_out + W_bar, −W_bar], [−W_bar, W_mu + W_bar]].

    It is the joint precision of (out, μ) under out ~ N(μ, W_bar⁻¹), with incoming messages of
    precision W_out and W_mu. All are scalars, or all are n×n. An operator gives a `Block`.

    It costs one operation for each entry of the result.

    Example:
        >>> print(gaussx.messages.gaussian_coupled_precision(1, 2, 0.5))
        [[ 1.5 -0.5]
         [-0.5  2.5]]
    """
    values = square_values(W_out=W_out, W_mu=W_mu, W_bar=W_bar)
    lazy = any_operator(*values)
    out, mu, bar = map(as_operator, values) if lazy else values
    blocks: list[list[Any]] = [[out + bar, -bar], [-bar, mu + bar]]
    return Block(blocks) if lazy else jnp.block(blocks)


@compiled
def gaussian_series_precision(Lambda: OperatorLike, Lambda_f: OperatorLike) -> Value:
    """(Λ⁻¹ + Λ_f⁻¹)⁻¹: the precision left after a message passes through noise of precision Λ_f.

    Both are scalars, or both are n×n. It costs one factorisation, of Λ + Λ_f, so
    either may be singular, or far larger than the other. Their sum must be positive definite,
    or the result is NaN; a diagonal entry that is zero in both gives zero for scalars and for
    diagonal operators.

    Example:
        >>> print(gaussx.messages.gaussian_series_precision(2, 2))
        1.0
    """
    a, b = square_values(Lambda=Lambda, Lambda_f=Lambda_f)
    if any_operator(a, b):
        return _of_operators(as_operator(a), as_operator(b))
    return _of_matrices(a, b) if a.ndim else _of_scalars(a, b)


def _of_scalars(a: Array, b: Array) -> Array:
    small, large = jnp.where(abs(a) < abs(b), a, b), jnp.where(abs(a) < abs(b), b, a)
    # The ratio cannot overflow, and an infinite precision (no noise) leaves the other as it is.
    limit = (large == 0) | jnp.isposinf(large)
    ratio = jnp.where(limit, 0, small) / jnp.where(limit, 1, large)
    return nan_unless((a + b > 0) | (large == 0), small / (1 + ratio))


def _of_matrices(a: Float[Array, "n n"], b: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """a − a(a + b)⁻¹a, or the same in b: each row takes the smaller, so nothing large cancels."""
    F = factor(Dense(a + b), True)
    a, b = sym(a), sym(b)
    from_a = (diagonal_of(a) <= diagonal_of(b))[:, None]
    M = jnp.where(from_a, a, -b)
    kept = jnp.where(from_a == from_a.T, jnp.where(from_a, a, b), 0)
    return nan_unless(F.ok, sym(kept - dot(M, F.apply_inverse(M.T))))


def _of_operators(a: Operator, b: Operator) -> Operator:
    a, b = simplify(a.symmetric_part()), simplify(b.symmetric_part())
    if isinstance(a, Diagonal) and isinstance(b, Diagonal):
        return Diagonal(_of_scalars(a.values, b.values), a.size)
    if is_dense(a) or is_dense(b):
        return Declared(Dense(_of_matrices(a.as_matrix(), b.as_matrix())), SYMMETRIC)
    for first, second in ((a, b), (b, a)):
        if isinstance(first, BlockDiag) and (pair := first.aligned(second)):
            return pair[0].map_blocks(_of_operators, pair[1].blocks)
    K, R = (b, a) if isinstance(a, Diagonal) else (a, b)
    return Inverse(Harmonic.of(K, R))
