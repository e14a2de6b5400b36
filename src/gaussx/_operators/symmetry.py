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
    op, x = frozen(op), probe(op.shape[0], op.dtype)
    forward, backward = op.matmul(x), op.transpose_matmul(x)
    # The diagonal gives the scale when the probe falls near a null space.
    scale = (abs(forward) + abs(backward)).max(initial=0) + abs(op.main_diagonal()).max(initial=0)
    return jnp.where(scale == 0, 0, abs(forward - backward).max(initial=0) / scale)


def negligible(skew_product: Float[Array, ""]) -> Bool[Array, ""]:
    """Whether an error that is the product of two skews is only round-off."""
    return skew_product <= 16 * epsilon(skew_product)
