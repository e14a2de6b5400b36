"""Links between a linear predictor η and a mean μ."""

import abc
import math
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from ._special import log_sigmoid


class Link(eqx.Module):
    """η = link(μ), entry by entry. A subclass gives `__call__` and its inverse, `mean`.

    Example:
        >>> from gaussx.observations import Bernoulli, ExponentialFamily, Link, loglik
        >>> class Probit(Link):
        ...     image = (0, 1)
        ...     def __call__(self, mean):
        ...         return jax.scipy.special.ndtri(mean)
        ...     def mean(self, eta):
        ...         return jax.scipy.special.ndtr(eta)
        >>> print(f"{loglik([0], ExponentialFamily(Bernoulli, Probit())([1])):.4f}")
        -0.6931
    """

    image: ClassVar[tuple[float, float]] = (-math.inf, math.inf)
    """The open interval of means that the link can give."""

    @abc.abstractmethod
    def __call__(self, mean: Array) -> Array:
        """η."""

    @abc.abstractmethod
    def mean(self, eta: Array) -> Array:
        """μ."""

    def log_mean(self, eta: Array) -> Array:
        """log μ."""
        return jnp.log(self.mean(eta))

    def log_complement(self, eta: Array) -> Array:
        """log(1 − μ)."""
        return jnp.log1p(-self.mean(eta))


class IdentityLink(Link):
    """μ = η.

    Example:
        >>> from gaussx.observations import IdentityLink
        >>> print(IdentityLink().mean(jnp.array(2.0)))
        2.0
    """

    def __call__(self, mean: Array) -> Array:
        return mean

    def mean(self, eta: Array) -> Array:
        return eta


class LogLink(Link):
    """μ = exp(η).

    Example:
        >>> from gaussx.observations import LogLink
        >>> print(LogLink().mean(jnp.array(0.0)))
        1.0
    """

    image = (0, math.inf)

    def __call__(self, mean: Array) -> Array:
        return jnp.log(mean)

    def mean(self, eta: Array) -> Array:
        return jnp.exp(eta)

    def log_mean(self, eta: Array) -> Array:
        return eta

    def log_complement(self, eta: Array) -> Array:
        near = eta > -1
        close, far = jnp.where(near, eta, -1), jnp.where(near, -1, eta)
        return jnp.where(near, jnp.log(-jnp.expm1(close)), jnp.log1p(-jnp.exp(far)))


class LogitLink(Link):
    """μ = 1/(1 + exp(−η)).

    Example:
        >>> from gaussx.observations import LogitLink
        >>> print(LogitLink().mean(jnp.array(0.0)))
        0.5
    """

    image = (0, 1)

    def __call__(self, mean: Array) -> Array:
        return jnp.log(mean) - jnp.log1p(-mean)

    def mean(self, eta: Array) -> Array:
        return jnp.exp(log_sigmoid(eta))

    def log_mean(self, eta: Array) -> Array:
        return log_sigmoid(eta)

    def log_complement(self, eta: Array) -> Array:
        return log_sigmoid(-eta)
