"""Families for real-valued data."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from ._family import Family, Rule, positive, slope
from ._links import IdentityLink, LogLink
from ._special import HALF_LOG_2PI, deviance, log1p_square, stirling_remainder


class Normal(Family):
    """y ~ N(μ, sigma²). `sigma` is a standard deviation. The default link is the identity.

    Example:
        >>> from gaussx.observations import ExponentialFamily, Normal, loglik
        >>> print(f"{loglik([0], ExponentialFamily(Normal)([1], sigma=1)):.4f}")
        -1.4189
    """

    hyperparams = ("sigma",)
    default_link = IdentityLink
    concave_links = (IdentityLink,)

    def kernel(self, y: Array, eta: Array) -> Array:
        return -0.5 * ((y - self.mean(eta)) / self.values["sigma"]) ** 2

    def log_prob(self, y: Array, eta: Array) -> Array:
        return self.kernel(y, eta) - jnp.log(self.values["sigma"]) - HALF_LOG_2PI

    def weight(self, y: Array, eta: Array) -> Array:
        return (slope(self.mean)(eta) / self.values["sigma"]) ** 2

    def variance(self, eta: Array) -> Array:
        return self.values["sigma"] ** 2

    def sample(self, key: PRNGKeyArray, eta: Array, shape: tuple[int, ...]) -> Array:
        return self.mean(eta) + self.values["sigma"] * jax.random.normal(key, shape, eta.dtype)


class StudentT(Family):
    """y = μ + sigma · t, where t has `nu` degrees of freedom. The default link is the identity.

    `sigma` is the scale: the variance is sigma² nu/(nu − 2).

    Example:
        >>> from gaussx.observations import ExponentialFamily, StudentT, loglik
        >>> print(f"{loglik([0], ExponentialFamily(StudentT)([1], sigma=1, nu=1)):.4f}")
        -1.8379
    """

    hyperparams = ("sigma", "nu")
    default_link = IdentityLink

    def kernel(self, y: Array, eta: Array) -> Array:
        return -0.5 * (self.values["nu"] + 1) * self._spread(y, eta)

    def log_prob(self, y: Array, eta: Array) -> Array:
        nu = self.values["nu"]
        remainders = stirling_remainder((nu + 1) / 2) - stirling_remainder(nu / 2)
        constant = remainders + 0.5 * ((nu - 1) * jnp.log1p(1 / nu) - 1) - HALF_LOG_2PI
        return self.kernel(y, eta) + constant - jnp.log(self.values["sigma"])

    def weight(self, y: Array, eta: Array) -> Array:
        # The EM weight. The Fisher information is as large at an outlier as at the centre, so
        # steps towards distant data would crawl.
        scaled = slope(self.link.mean)(eta) / self.values["sigma"]
        return (1 + 1 / self.values["nu"]) * scaled**2 * jnp.exp(-self._spread(y, eta))

    def mean(self, eta: Array) -> Array:
        return self.link.mean(eta) * jnp.where(self.values["nu"] > 1, 1, jnp.nan)

    def variance(self, eta: Array) -> Array:
        sigma, nu = self.values["sigma"], self.values["nu"]
        finite = sigma**2 * nu / jnp.where(nu > 2, nu - 2, 1)
        return jnp.where(nu > 2, finite, jnp.where(nu > 1, jnp.inf, jnp.nan))

    def sample(self, key: PRNGKeyArray, eta: Array, shape: tuple[int, ...]) -> Array:
        noise = jax.random.t(key, self.values["nu"], shape, eta.dtype)
        return self.link.mean(eta) + self.values["sigma"] * noise

    def _spread(self, y: Array, eta: Array) -> Array:
        width = self.values["sigma"] * jnp.sqrt(self.values["nu"])
        return log1p_square((y - self.link.mean(eta)) / width)


class Gamma(Family):
    """y > 0 has mean μ and shape `phi`, so its variance is μ²/phi. The default link is the log.

    Example:
        >>> from gaussx.observations import ExponentialFamily, Gamma, loglik
        >>> print(f"{loglik([0], ExponentialFamily(Gamma)([2], phi=1)):.4f}")
        -2.0000
    """

    hyperparams = ("phi",)
    default_link = LogLink
    concave_links = (LogLink,)
    means = (0, math.inf)

    def kernel(self, y: Array, eta: Array) -> Array:
        log_mean = self.link.log_mean(eta)
        return -self.values["phi"] * (log_mean + jnp.exp(jnp.log(y) - log_mean))

    def log_prob(self, y: Array, eta: Array) -> Array:
        phi, one = self.values["phi"], jnp.ones_like(y)
        misfit = phi * deviance(one, one, jnp.log(y) - self.link.log_mean(eta))
        return jnp.log(phi) - stirling_remainder(phi) - jnp.log(y) - misfit

    def weight(self, y: Array, eta: Array) -> Array:
        return self.values["phi"] * slope(self.link.log_mean)(eta) ** 2

    def variance(self, eta: Array) -> Array:
        return self.mean(eta) ** 2 / self.values["phi"]

    def sample(self, key: PRNGKeyArray, eta: Array, shape: tuple[int, ...]) -> Array:
        phi = self.values["phi"]
        draws = jax.random.gamma(key, phi, shape, eta.dtype) * self.mean(eta) / phi
        return jnp.maximum(draws, jnp.finfo(eta.dtype).tiny)  # A small shape underflows to 0.

    def level(self, y: Array) -> Array:
        return y.mean()

    def support(self, y: Any) -> list[Rule]:
        return [positive("y", y)]
