"""A root of K⁻¹ as a sum of shifted solves, each of which has its own derivatives.

For A = P⁻¹K, A^−½ = (2/π) ∫ (A + t²)⁻¹ dt. So if z has covariance P, then (2/π) ∫ (K + t²P)⁻¹z dt
has covariance K⁻¹, whatever P is. The substitution t = sc(u) makes the midpoint rule converge
geometrically, at a rate that depends only on the logarithm of A's condition number.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ..._kernels.derivatives import frozen
from ..._operators.base import Operator
from .cg import WINDOW, conjugate_gradients
from .method import Iterative
from .preconditioner import Preconditioner
from .updated import COLUMNS


def quadrature(tolerance: float) -> tuple[np.ndarray, np.ndarray]:
    """Shifts and weights with Σ weight / (x + shift) = x^−½, to that error within the window."""
    from scipy.special import ellipj, ellipkm1  # Slow to import.

    period = ellipkm1(WINDOW**-2)
    half = math.ceil(period * math.log(8 / tolerance) / (2 * math.pi**2))
    sn, cn, dn, _ = ellipj((np.arange(half) + 0.5) * period / (2 * half), 1 - WINDOW**-2)
    shifts, weights = (sn / cn) ** 2 / WINDOW, period / (math.pi * half) * dn / cn**2 / WINDOW**0.5
    # The upper half mirrors the lower one, where the elliptic functions keep their digits.
    return np.concatenate([shifts, 1 / shifts[::-1]]), np.append(weights, (weights / shifts)[::-1])


def inverse_root_product(
    K: Operator, P: Preconditioner, method: Iterative, white: Float[Array, "width k"]
) -> Float[Array, "n k"]:
    """R · white, where RRᵀ = K⁻¹."""
    z, fixed = P.colour(white), frozen(K)
    size, count = z.shape
    shifts, weights = quadrature(method.aim(z.dtype))
    together = max(g for g in range(1, len(shifts) + 1) if _fits(g, len(shifts), count))

    def add(total: Array, nodes: Array) -> tuple[Array, None]:
        shift = jnp.repeat(nodes[0], count)[None]

        def shifted(K: Operator, x: Array) -> Array:  # Divided, to keep float32 in range.
            return (K.matmul(x) + shift * P.matmul(x)) / (1 + shift)

        def solve(_: object, b: Array) -> Array:
            return conjugate_gradients(lambda x: shifted(fixed, x), P.solve, b, method).x

        b = jnp.tile(z, (1, together))
        x = lax.custom_linear_solve(lambda x: shifted(K, x), b, solve, symmetric=True)
        return total + (x.reshape(size, together, count) * nodes[1][None, :, None]).sum(1), None

    nodes = np.stack([shifts, weights / (1 + shifts)]).reshape(2, -1, together).swapaxes(0, 1)
    return lax.scan(add, jnp.zeros_like(z), jnp.asarray(nodes, z.dtype))[0]


def _fits(together: int, shifts: int, count: int) -> bool:
    """Shifts share their products with K, as far as memory allows."""
    return together == 1 or (shifts % together == 0 and together * count <= COLUMNS)
