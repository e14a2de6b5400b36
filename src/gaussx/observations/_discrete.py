"""Families for counts."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from .._operators.arguments import ArrayLike, numeric
from ._family import Family, Rule, counts, slope
from ._links import IdentityLink, LogitLink, LogLink
from ._special import deviance, log_binomial, log_sigmoid, stirling_remainder


class _Rate(Family):
    """Counts with mean exposure · μ."""

    optional = ("exposure",)
    default_link = LogLink
    means = (0, math.inf)

    def mean(self, eta: Array) -> Array:
        return self.values["exposure"] * self.link.mean(eta)

    def level(self, y: Array) -> Array:
        return (y.sum() + 0.5) / self.values["exposure"].sum()

    def rules(self) -> list[Rule]:
        exposure = self.values["exposure"]
        in_range = (exposure >= 0) & (exposure < math.inf)
        return [*super().rules(), ("exposure", "finite and at least 0", in_range)]

    def support(self, y: Any) -> list[Rule]:
        possible = (y == 0) | (self.values["exposure"] > 0)
        return [counts("y", y), ("y", "0 where `exposure` is 0", possible)]


class Poisson(_Rate):
    """y ~ Poisson(exposure · μ). `exposure` defaults to 1. The default link is the log.

    Example:
        >>> from gaussx.observations import ExponentialFamily, Poisson, loglik
        >>> print(loglik([0], ExponentialFamily(Poisson)([0], exposure=3)))
        -3.0
    """

    concave_links = (LogLink, IdentityLink)

    def kernel(self, y: Array, eta: Array) -> Array:
        return y * self.link.log_mean(eta) - self.mean(eta)

    def log_prob(self, y: Array, eta: Array) -> Array:
        misfit = deviance(y, self.values["exposure"], self.link.log_mean(eta))
        return -stirling_remainder(y) - misfit

    def weight(self, y: Array, eta: Array) -> Array:
        return self.mean(eta) * slope(self.link.log_mean)(eta) ** 2

    def variance(self, eta: Array) -> Array:
        return self.mean(eta)

    def sample(self, key: PRNGKeyArray, eta: Array, shape: tuple[int, ...]) -> Array:
        return _poisson(key, jnp.broadcast_to(self.mean(eta), shape))


class NegativeBinomial(_Rate):
    """Counts with mean m = exposure · μ and variance m + m²/r. The default link is the log.

    `exposure` defaults to 1. As `r` grows, this tends to `Poisson`.

    Example:
        >>> from gaussx.observations import ExponentialFamily, NegativeBinomial, loglik
        >>> print(f"{loglik([0], ExponentialFamily(NegativeBinomial)([0], r=1)):.4f}")
        -0.6931
    """

    hyperparams = ("r",)
    concave_links = (LogLink,)

    def kernel(self, y: Array, eta: Array) -> Array:
        log_p, log_q = self._log_chances(eta)
        return y * log_p + self.values["r"] * log_q

    def log_prob(self, y: Array, eta: Array) -> Array:
        r, (log_p, log_q) = self.values["r"], self._log_chances(eta)
        return jnp.where(y == 0, r * log_q, log_binomial(y, r, log_p, log_q) - jnp.log1p(y / r))

    def weight(self, y: Array, eta: Array) -> Array:
        harmonic = self.values["r"] * jnp.exp(self._log_chances(eta)[0])
        return jnp.where(self.values["exposure"] > 0, harmonic, 0) * (
            slope(self.link.log_mean)(eta) ** 2
        )

    def variance(self, eta: Array) -> Array:
        return self.mean(eta) * (1 + self.mean(eta) / self.values["r"])

    def sample(self, key: PRNGKeyArray, eta: Array, shape: tuple[int, ...]) -> Array:
        (first, second), r = jax.random.split(key), self.values["r"]
        return _poisson(second, jax.random.gamma(first, r, shape, eta.dtype) * self.mean(eta) / r)

    def _log_chances(self, eta: Array) -> tuple[Array, Array]:
        """log m/(m + r) and log r/(m + r). With no exposure the first is a finite stand-in."""
        exposure, r = self.values["exposure"], self.values["r"]
        rate, empty = self.link.log_mean(eta), exposure == 0
        odds = rate + jnp.log(jnp.where(empty, 1, exposure) / r)
        limit = -jnp.log1p(exposure * jnp.exp(jnp.where(empty, rate, 0)) / r)
        return log_sigmoid(odds), jnp.where(empty, limit, log_sigmoid(-odds))


class _Trials(Family):
    """Successes, each with probability μ."""

    default_link = LogitLink
    concave_links = (LogitLink, LogLink, IdentityLink)
    means = (0, 1)

    @property
    def trials(self) -> Array | float:
        return self.values.get("trials", 1.0)

    def kernel(self, y: Array, eta: Array) -> Array:
        return y * self.link.log_mean(eta) + (self.trials - y) * self.link.log_complement(eta)

    def weight(self, y: Array, eta: Array) -> Array:
        return -self.trials * slope(self.link.log_mean)(eta) * slope(self.link.log_complement)(eta)

    def mean(self, eta: Array) -> Array:
        return self.trials * self.link.mean(eta)

    def variance(self, eta: Array) -> Array:
        return self.mean(eta) * jnp.exp(self.link.log_complement(eta))


class Bernoulli(_Trials):
    """y is 1 with probability μ, else 0. The default link is the logit.

    Example:
        >>> from gaussx.observations import Bernoulli, ExponentialFamily, loggrad
        >>> print(loggrad([0, 0], ExponentialFamily(Bernoulli)([True, False])))
        [ 0.5 -0.5]
    """

    def log_prob(self, y: Array, eta: Array) -> Array:
        return self.kernel(y, eta)

    def sample(self, key: PRNGKeyArray, eta: Array, shape: tuple[int, ...]) -> Array:
        return jax.random.bernoulli(key, self.mean(eta), shape)

    def support(self, y: Any) -> list[Rule]:
        return [("y", "0 or 1", (y == 0) | (y == 1))]


class BinomialObservations(eqx.Module):
    """Data for `Binomial`: `successes` of shape (m,), out of `trials` of shape (m,) or ().

    Example:
        >>> from gaussx.observations import BinomialObservations
        >>> print(BinomialObservations([3, 0], [4, 2]).trials)
        [4 2]
    """

    successes: Array | np.ndarray
    trials: Array | np.ndarray | float

    def __init__(self, successes: ArrayLike, trials: ArrayLike):
        self.successes = numeric(successes, "successes")
        self.trials = trials if isinstance(trials, int | float) else numeric(trials, "trials")


class Binomial(_Trials):
    """successes ~ Binomial(trials, μ), given as `BinomialObservations`. The default link is logit.

    Example:
        >>> from gaussx.observations import Binomial, BinomialObservations, ExponentialFamily
        >>> lik = ExponentialFamily(Binomial)(BinomialObservations([3], [4]))
        >>> print(f"{jnp.exp(gaussx.observations.loglik([0], lik)):.4f}")
        0.2500
    """

    from_data = ("trials",)

    def log_prob(self, y: Array, eta: Array) -> Array:
        log_p, log_q = self.link.log_mean(eta), self.link.log_complement(eta)
        return log_binomial(y, self.trials - y, log_p, log_q)

    def sample(self, key: PRNGKeyArray, eta: Array, shape: tuple[int, ...]) -> Array:
        # JAX's sampler mixes float types unless it works in the default one.
        trials, chance = (jnp.asarray(v, float) for v in (self.trials, self.link.mean(eta)))
        return jax.random.binomial(key, trials, chance, shape)

    def rules(self) -> list[Rule]:
        return [counts("trials", self.trials)]

    def support(self, y: Any) -> list[Rule]:
        return [counts("successes", y), ("successes", "at most `trials`", y <= self.trials)]

    @classmethod
    def unpack(cls, y: Any) -> tuple[Any, dict[str, Any]]:
        if not isinstance(y, BinomialObservations):
            raise TypeError(
                f"`y` must be BinomialObservations(successes, trials), got {type(y).__name__}."
            )
        return y.successes, {"trials": y.trials}


def _poisson(key: PRNGKeyArray, mean: Array) -> Array:
    """Poisson draws. JAX's sampler works in float32, which spoils it at large means.

    So a large mean is first used up by exact steps: the k-th arrival of a unit Poisson process
    comes at a Gamma(k) time. k stays 8 standard deviations short of the mean.
    """

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        key, count, left = state
        (key, draw), large = jax.random.split(key), unfinished(left)
        k = jnp.where(large, jnp.floor(left - 8 * jnp.sqrt(left)), 1)
        time = jax.random.gamma(draw, k, dtype=left.dtype)
        return key, jnp.where(large, count + k, count), jnp.where(large, left - time, left)

    def unfinished(left: Array) -> Array:
        return (left > 1000) & (left < math.inf)

    start = key, jnp.zeros_like(mean), jax.lax.stop_gradient(mean)
    key, count, left = jax.lax.while_loop(lambda s: unfinished(s[2]).any(), step, start)
    finite = jnp.isfinite(left)
    rest = jax.random.poisson(key, jnp.where(finite, jnp.maximum(left, 0), 0))
    return jnp.where(finite, count + rest.astype(count.dtype), left)
