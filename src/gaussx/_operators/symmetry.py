"""Run-time tests of symmetry, for the few rules that rely on it undeclared."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._kernels.arrays import epsilon, probe
from .._kernels.derivatives import frozen
from .base import SYMMETRIC, Operator


def skew(op: Operator) -> Float[Array, ""]:
    """An estimate of ‖op − opᵀ‖ / ‖op‖."""
    if op.tags >= SYMMETRIC:
        return jnp.zeros((), op.dtype)
    op = frozen(op)
    # On a unit diagonal, so that large entries do not hide the skew of small ones.
    diagonal = abs(op.main_diagonal())[:, None]
    diagonal += epsilon(diagonal) ** 0.5 * diagonal.max(initial=0)
    scales = jnp.where(diagonal == 0, 1, diagonal) ** -0.5
    x = scales * probe(op.shape[0], op.dtype)
    forward, backward = scales * op.matmul(x), scales * op.transpose_matmul(x)
    return abs(forward - backward).max(initial=0) / (1 + abs(forward + backward).max(initial=0))


def negligible(skew_product: Float[Array, ""]) -> Bool[Array, ""]:
    """Whether an error that is the product of two skews is only round-off."""
    return skew_product <= 16 * epsilon(skew_product)
