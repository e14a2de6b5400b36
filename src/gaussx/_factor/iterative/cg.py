"""Preconditioned conjugate gradients on all columns at once, with Lanczos quadrature on the way.

With preconditioner P, the steps α and β are the factors of the Lanczos matrix T of P⁻¹K. Then
e₁ᵀ(T + t)⁻¹e₁ follows by a recurrence for any shift t, and log x = ∫ 1/(1 + t) − 1/(x + t) dt
turns those into e₁ᵀ log(T) e₁. So T is never stored, and never cut short.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._kernels.products import Matmul
from .method import Iterative

Precondition = Callable[[Float[Array, "n k"]], tuple[Float[Array, "n k"], Float[Array, " k"]]]
"""P⁻¹r, and rᵀP⁻¹r for each column."""

WINDOW = 1e6
"""Roots are accurate if the eigenvalues of P⁻¹K are within this factor of 1."""

_SPACING = 0.75  # The trapezoid rule in log t has error exp(−2π²/spacing).
_NODES = np.exp(_SPACING * np.arange(-48, 49))
_SHIFTS = np.concatenate([_NODES, [-1 / WINDOW, -WINDOW]])[:, None]


class _Resolvent(NamedTuple):
    """e₁ᵀ(T + t)⁻¹e₁ for each shift and column, from T + t = LDLᵀ one row at a time."""

    value: Float[Array, "shifts k"]
    weight: Float[Array, "shifts k"]
    excess: Float[Array, "shifts k"]
    """The next pivot of T + t, less that of T."""
    inside: Bool[Array, " k"]
    """Whether T is inside the window, which the signs of the pivots at its two ends tell."""

    def extended(self, alpha: Float[Array, " k"], beta: Float[Array, " k"]) -> "_Resolvent":
        alpha, beta = alpha[None], beta[None]
        ratio = 1 + alpha * self.excess
        return _Resolvent(
            self.value + self.weight * alpha / ratio,
            self.weight * beta / ratio**2,
            jnp.asarray(_SHIFTS, alpha.dtype) + beta * self.excess / ratio,
            self.inside & (ratio[-2] > 0) & (ratio[-1] < 0),
        )

    def logarithm(self) -> Float[Array, " k"]:
        t = _NODES[:, None].astype(self.value.dtype)
        return _SPACING * (t * (1 / (1 + t) - self.value[:-2])).sum(0)


class _State(NamedTuple):
    x: Float[Array, "n k"]
    r: Float[Array, "n k"]
    direction: Float[Array, "n k"]
    energy: Float[Array, " k"]
    active: Bool[Array, " k"]
    definite: Bool[Array, " k"]
    resolvent: _Resolvent


class Solution(NamedTuple):
    """The result for each column b."""

    x: Float[Array, "n k"]
    """K⁻¹b, or NaN if it was not reached."""
    converged: Bool[Array, " k"]
    residual: Float[Array, " k"]
    """The true relative residual, in the Euclidean norm or that of P⁻¹, whichever is larger."""
    steps: Int[Array, ""]
    logarithm: Float[Array, " k"]
    """bᵀ log(P⁻¹K) P⁻¹b."""
    inside: Bool[Array, " k"]
    """Whether all the eigenvalues found were inside `WINDOW`."""


def conjugate_gradients(
    matmul: Matmul, precondition: Precondition, b: Float[Array, "n k"], method: Iterative
) -> Solution:
    """Solve Kx = b. Each step takes one product with all the columns. It has no derivatives."""
    # Squares of a tiny right side, as cotangents can be, would underflow and look converged.
    scale = abs(b).max(0, initial=0, keepdims=True)
    b = b / jnp.where(scale == 0, 1, scale)
    direction, energy = precondition(b)
    length, zero = (b * b).sum(0), scale[0] == 0

    def relative(r: Array, r_energy: Array) -> Array:
        squared = jnp.maximum((r * r).sum(0) / length, r_energy / energy)
        return jnp.where(zero, 0, jnp.sqrt(squared))

    def unfinished(carry: tuple[Array, _State]) -> Array:
        return (carry[0] < method.max_steps) & carry[1].active.any()

    def step(carry: tuple[Array, _State]) -> tuple[Array, _State]:
        count, old = carry
        product = matmul(old.direction)
        curvature = (old.direction * product).sum(0)
        alpha = old.energy / curvature
        r = old.r - alpha[None] * product
        z, r_energy = precondition(r)
        beta = r_energy / old.energy
        new = _State(
            old.x + alpha[None] * old.direction,
            r,
            z + beta[None] * old.direction,
            r_energy,
            (curvature > 0) & (relative(r, r_energy) > method.aim(b.dtype)),
            curvature > 0,
            old.resolvent.extended(alpha, beta),
        )
        return count + 1, jax.tree.map(lambda x, y: _select(old.active, x, y), new, old)

    # Built from `energy`, so that each part varies over the same devices as its update.
    nothing, true = jnp.zeros_like(energy), jnp.ones_like(energy, bool)
    shifts = jnp.asarray(_SHIFTS, b.dtype) + nothing[None]
    resolvent = _Resolvent(jnp.zeros_like(shifts), jnp.ones_like(shifts), shifts, true)
    start = _State(jnp.zeros_like(direction), b, direction, energy, energy > 0, true, resolvent)
    steps, end = lax.while_loop(unfinished, step, (jnp.zeros((), jnp.int32), start))

    r = b - matmul(end.x)
    residual = relative(r, precondition(r)[1])
    converged = end.definite & (residual <= method.limit(b.dtype))
    x = _select(converged, scale * end.x, jnp.nan)
    logarithm = scale[0] ** 2 * energy * end.resolvent.logarithm()
    return Solution(x, converged, residual, steps, logarithm, end.resolvent.inside)


def _select(columns: Bool[Array, " k"], x: Array, otherwise: Array | float) -> Array:
    return jnp.where(jnp.broadcast_to(columns, x.shape), x, otherwise)
