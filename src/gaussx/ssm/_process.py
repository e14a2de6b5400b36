"""One Matérn process: its kernel, and its state-space form.

With x = √(2ν)·lag/lengthscale, it is white noise passed through p = ν + ½ identical first-order
filters in a row. The state holds their outputs, the process itself first.
"""

import math
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._kernels.arrays import rarely, safe_sqrt, total
from .._kernels.chain import recur
from .._kernels.cholesky import cholesky_factor
from .._kernels.derivatives import frozen, implicit
from .._kernels.loops import product

_FAR = 800.0
"""Beyond this x, the correlation is zero in any float type."""


def time_order(*times: Float[Array, " n"]) -> Int[Array, " n"]:
    """The stable order of the first times, with ties broken by the others. Free if sorted."""
    times, steps = lax.optimization_barrier(frozen(times)), jnp.arange(len(times[0]))
    unsorted = total((t[1:] < t[:-1]).sum() for t in times) > 0
    return rarely(
        unsorted, lambda: lax.sort((*times, steps), 0, True, len(times))[-1], lambda: steps
    )


def unsort(x: Float[Array, "n ..."], order: Int[Array, " n"]) -> Float[Array, "n ..."]:
    """The inverse of `x[order]`."""
    return jnp.zeros_like(x).at[order].set(x, unique_indices=True)


def _poisson(z: Array, count: int) -> list[Array]:
    """e⁻ᶻzᵏ/k!, for each k below `count`."""
    terms = [jnp.exp(-z)]
    for k in range(1, count):
        terms.append(terms[-1] * z * (1 / k))
    return terms


def _gamma_shares(z: Array, count: int) -> list[Array]:
    """The regularised incomplete gamma function P(k, z), for k from 1 to `count`.

    For a small z it is summed from its series, since 1 less the first terms would cancel.
    """

    def value(z: Array) -> list[Array]:
        terms, series = _poisson(z, count + 1), jnp.ones_like(z)
        for k in range(count + (22 if z.dtype.itemsize == 8 else 13), count, -1):
            series = 1 + series * jnp.minimum(z, 2) * (1 / k)
        shares = [jnp.where(z < 2, terms[count] * series, 1 - total(terms[:count]))]
        for k in range(count - 1, 0, -1):
            shares.insert(0, shares[0] + terms[k])
        return shares

    return implicit(value, lambda z, dz: [term * dz for term in _poisson(z, count)], z)


def _matrices(rows: Sequence[Sequence[Array]]) -> Float[Array, "n p p"]:
    entries = jnp.stack([entry for row in rows for entry in row], axis=1)
    return entries.reshape(len(entries), len(rows), len(rows))


class Process(eqx.Module):
    """The covariance scalesᵢ·scalesⱼ·k(tᵢ − tⱼ). None for `scales` means ones."""

    t: Float[Array, " n"]
    lengthscale: Float[Array, ""]
    variance: Float[Array, ""]
    scales: Float[Array, " n"] | None
    states: int = eqx.field(static=True)

    def take(self, idx: Int[Array, " r"]) -> "Process":
        """The process at those of its times."""
        scales = None if self.scales is None else self.scales[idx]
        return Process(self.t[idx], self.lengthscale, self.variance, scales, self.states)

    def weights(self) -> Float[Array, "#n 1"]:
        """The scales, as a column."""
        return jnp.ones((1, 1), self.t.dtype) if self.scales is None else self.scales[:, None]

    def _distance(self, lags: Array) -> Array:
        """x, or NaN for a lag below zero or a lengthscale that is not above it."""
        rate = math.sqrt(2 * self.states - 1) / self.lengthscale
        valid = (lags >= 0) & (self.lengthscale > 0)
        return jnp.minimum(lags * rate, _FAR) * jnp.where(valid, 1, jnp.nan).astype(lags.dtype)

    def _stationary(self) -> list[list[float]]:
        """The state's covariance, for a variance of 1."""
        depths = range(self.states - 1, -1, -1)
        cov = [[math.comb(i + j, i) / 2 ** (i + j) for j in depths] for i in depths]
        return [[entry / cov[0][0] for entry in row] for row in cov]

    def stationary(self) -> Float[Array, "p p"]:
        """The state's covariance at any one time."""
        return self.variance * jnp.array(self._stationary(), self.t.dtype)

    def entries(self, rows: Int[Array, " r"], columns: Int[Array, " c"]) -> Float[Array, "r c"]:
        """The covariance at those rows and columns."""
        a, b = self.take(rows), self.take(columns)
        # At a tie this takes the side that the stable order does, so that all derivatives agree.
        lags = a.t[:, None] - b.t[None]
        later = (lags > 0) | ((lags == 0) & (rows[:, None] > columns[None]))
        terms = _poisson(self._distance(jnp.where(later, lags, -lags)), self.states)
        kernel = total(w * term for w, term in zip(self._stationary()[0], terms, strict=True))
        return self.variance * a.weights() * b.weights().T * kernel

    # The methods below need times in ascending order.

    def _gaps(self) -> Float[Array, " n"]:
        """x from each time to the next. The last reaches no result."""
        return jnp.pad(self._distance(jnp.diff(self.t)), (0, 1), constant_values=1)

    def transitions(self) -> Float[Array, "n p p"]:
        """The matrix that takes the state from each time to the next."""
        terms, p = _poisson(self._gaps(), self.states), range(self.states)
        return _matrices([[terms[j - i] if j >= i else 0 * terms[0] for j in p] for i in p])

    def _unit_noise(self, gaps: Float[Array, " n"]) -> Float[Array, "n p p"]:
        shares, cov = _gamma_shares(2 * gaps, 2 * self.states - 1)[::-1], self._stationary()
        p = range(self.states)
        return _matrices([[cov[i][j] * shares[i + j] for j in p] for i in p])

    def noise(self) -> Float[Array, "n p p"]:
        """The covariance that the state gains from each time to the next."""
        return self.variance * self._unit_noise(self._gaps())

    def roots(self) -> tuple[Float[Array, "n p p"], Float[Array, "p p"]]:
        """Roots of `noise` and of `stationary`."""
        gaps, dtype = self._gaps(), self.t.dtype
        tied = gaps < 16 * float(jnp.finfo(dtype).tiny) ** (1 / (2 * self.states - 1))
        covs = self._unit_noise(jnp.where(tied, 1, gaps))
        noise = jax.vmap(lambda cov: cholesky_factor(cov).lower())(covs)
        first = cholesky_factor(jnp.array(self._stationary(), dtype)).lower()
        deviation = safe_sqrt(self.variance)
        return deviation * jnp.where(tied[:, None, None], 0, noise), deviation * first

    def triangle(self, x: Float[Array, "n k"], upper: bool) -> Float[Array, "n k"]:
        """The product of `x` with the covariance's strict lower or upper triangle."""
        A, x = self.transitions(), (self.weights() * x)[:, None]
        enter = product(A, self.stationary()[None, :, :1])
        read = jnp.eye(self.states, 1, dtype=x.dtype)[None]
        A, enter, read = (A.mT, read, enter) if upper else (A, enter, read)
        states = recur(A, enter * x, jnp.zeros_like(enter[0] * x[0]), reverse=upper)[0]
        return self.weights() * product(read.mT, states)[:, 0]

    def simulate(self, z: Float[Array, "n p k"]) -> Float[Array, "n k"]:
        """Draws from white noise."""
        noise, first = self.roots()
        states = recur(self.transitions(), product(noise, z), product(first, z[-1]))[0]
        return self.weights() * states[:, 0]
