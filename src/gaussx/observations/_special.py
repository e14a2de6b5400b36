"""Pieces of log-densities that keep their accuracy, and that of their derivatives, at extremes.

Each `where` joins two exact forms of one function, so derivatives of every order hold on the seam.
"""

import math

import jax.numpy as jnp
from jax.scipy.special import gammaln
from jaxtyping import Array

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)


def log_sigmoid(t: Array) -> Array:
    """−log(1 + e⁻ᵗ). JAX's own has a second derivative that rounds to zero in one tail."""
    return jnp.where(t < 0, t, 0) - jnp.log1p(jnp.exp(jnp.where(t < 0, t, -t)))


def log1p_square(u: Array) -> Array:
    """log(1 + u²), where u² may overflow."""
    far = abs(u) > 1
    large = jnp.where(far, abs(u), 1)
    return 2 * jnp.log(large) + jnp.log1p(jnp.where(far, 1 / large, u) ** 2)


def stirling_remainder(k: Array) -> Array:
    """log k! − (k log k − k), for real k ≥ 0."""
    small, large = jnp.where(k < 10, k, 1), jnp.where(k < 10, 10, k)
    direct = gammaln(small + 1) - small * jnp.log(jnp.where(k == 0, 1, small)) + small
    series, step = jnp.zeros_like(large), (1 / large) ** 2
    for coefficient in reversed(_STIRLING):
        series = coefficient + step * series
    asymptotic = HALF_LOG_2PI + 0.5 * jnp.log(large) + series / large
    return jnp.where(k == 0, 0, jnp.where(k < 10, direct, asymptotic))


def deviance(k: Array, scale: Array, log_rate: Array) -> Array:
    """k log(k/μ) + μ − k, for μ = scale · exp(log_rate).

    The three terms are each of size k log k, and cancel near μ = k. As k(eᵈ − 1 − d) with
    d = log(μ/k), they do not.
    """
    empty = k == 0
    d = jnp.where(empty, 0, log_rate - jnp.log(jnp.where(empty, 1, k) / jnp.where(empty, 1, scale)))
    near = abs(d) < 1  # Elsewhere the derivative of expm1, which is expm1 + 1, loses digits.
    excess = jnp.where(near, jnp.expm1(jnp.where(near, d, 0)), jnp.exp(d) - 1) - d
    return jnp.where(empty, scale * jnp.exp(jnp.where(empty, log_rate, 0)), k * excess)


def log_binomial(a: Array, b: Array, log_p: Array, log_q: Array) -> Array:
    """log[(a + b)!/(a! b!) pᵃ qᵇ], for real a, b ≥ 0 and p + q = 1."""
    n = a + b
    constant = stirling_remainder(n) - stirling_remainder(a) - stirling_remainder(b)
    constant = jnp.where((a == 0) | (b == 0), 0, constant)
    return constant - deviance(a, n, log_p) - deviance(b, n, log_q)
