"""One Matérn process: its kernel, and its state-space form.

With x = √(2ν)·lag/lengthscale, it is white noise passed through p = ν + ½ identical first-order
filters in a row. The state holds their outputs, the process itself first.
"""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._kernels.arrays import nan_unless, rarely, safe_sqrt, total
from .._kernels.chain import recur
from .._kernels.cholesky import cholesky_factor
from .._kernels.derivatives import frozen, implicit
from .._kernels.devices import on_any_mesh
from .._kernels.products import product

_FAR = 800.0
"""Beyond this x, the correlation is zero in any float type."""


def ascend(*times: Float[Array, " n"]) -> Bool[Array, ""]:
    """Whether each of the times do."""
    return ~jnp.stack([(t[1:] < t[:-1]).any() for t in times]).any()


@jax.jit
@on_any_mesh
def time_order(*times: Float[Array, " n"]) -> Int[Array, " n"]:
    """The stable order of the first times, with ties broken by the others. Free if sorted."""
    times, steps = lax.optimization_barrier(frozen(times)), jnp.arange(len(times[0]), dtype="int32")
    unsorted = ~ascend(*times)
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


def _gamma_shares(x: Array, states: int) -> list[Array]:
    """The regularised incomplete gamma function P(k, z) at z = 2x, for k from 1 to 2p − 1.

    For a small z it is summed from its series, since 1 less the first terms would cancel.
    """
    count = 2 * states - 1

    def value(z: Array) -> list[Array]:
        terms, series = _poisson(z, count + 1), jnp.ones_like(z)
        for k in range(count + (22 if z.dtype.itemsize == 8 else 13), count, -1):
            series = 1 + series * jnp.minimum(z, 2) * (1 / k)
        shares = [jnp.where(z < 2, terms[count] * series, 1 - total(terms[:count]))]
        for k in range(count - 1, 0, -1):
            shares.insert(0, shares[0] + terms[k])
        return shares

    return implicit(value, lambda z, dz: [term * dz for term in _poisson(z, count)], 2 * x)


class Process(eqx.Module):
    """The covariance scalesᵢ·scalesⱼ·k(tᵢ − tⱼ). None for `scales` means ones."""

    t: Float[Array, " n"]
    lengthscale: Float[Array, ""]
    variance: Float[Array, ""]
    scales: Float[Array, " n"] | None
    states: int = eqx.field(static=True)

    @property
    def template(self) -> str:
        text = f"Matern({{0}}, {{1}}, {{2}}, nu={self.states - 0.5})"
        return text if self.scales is None else f"diag({{3}}) @ {text} @ diag({{3}})"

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
        x = lags * nan_unless(self.lengthscale > 0, rate)
        return jnp.where(x > _FAR, _FAR, jnp.where(x < 0, jnp.nan, x))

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

    def gaps(self) -> Float[Array, " n"]:
        """x from each time to the next. The last reaches no result."""
        return self._distance(jnp.diff(self.t, append=self.t[-1:]))

    def transitions(self, gaps: Float[Array, " n"]) -> Float[Array, "n p p"]:
        """The matrices that take the state across the `gaps`."""
        terms, p = _poisson(gaps, self.states), self.states
        return total(
            jnp.pad(terms[j - i][:, None, None], ((0, 0), (i, p - 1 - i), (j, p - 1 - j)))
            for j in range(p)
            for i in range(j + 1)
        )

    def _matrices(self, shares: list[Array]) -> Float[Array, "n p p"]:
        """The stationary covariance for a variance of 1, with each entry scaled by its share."""
        cov, p = self._stationary(), self.states
        entries = [cov[i][j] * shares[-1 - i - j] for i in range(p) for j in range(p)]
        return jnp.stack(entries, axis=1).reshape(len(self.t), p, p)

    def noise(self, gaps: Float[Array, " n"]) -> Float[Array, "n p p"]:
        """The covariances that the state gains across them."""
        variance = jnp.broadcast_to(self.variance, gaps.shape)  # Its gradient is then one sum.
        return self._matrices([variance * share for share in _gamma_shares(gaps, self.states)])

    def roots(self, gaps: Float[Array, " n"]) -> tuple[Float[Array, "n p p"], Float[Array, "p p"]]:
        """Roots of `noise` and of `stationary`."""
        shares, dtype = _gamma_shares(gaps, self.states), self.t.dtype
        tied = shares[-1] < 2**16 * float(jnp.finfo(dtype).tiny)
        covs = self._matrices([jnp.where(tied, 1, share) for share in shares])
        noise = jax.vmap(lambda cov: cholesky_factor(cov).lower())(covs)
        first = cholesky_factor(jnp.array(self._stationary(), dtype)).lower()
        deviation = safe_sqrt(self.variance)
        return jnp.where(tied, 0, deviation)[:, None, None] * noise, deviation * first

    def triangle(self, x: Float[Array, "n k"], upper: bool) -> Float[Array, "n k"]:
        """The product of `x` with the covariance's strict lower or upper triangle."""
        A, x = self.transitions(self.gaps()), (self.weights() * x)[:, None]
        enter = product(A, self.stationary()[None, :, :1])
        read = jnp.eye(self.states, 1, dtype=x.dtype)[None]
        enter, read = (read, enter) if upper else (enter, read)
        states = recur(A, enter * x, jnp.zeros_like(enter[0] * x[0]), reverse=upper)[0]
        return self.weights() * product(read.mT, states)[:, 0]

    def simulate(self, z: Float[Array, "n p k"]) -> Float[Array, "n k"]:
        """Draws from white noise."""
        noise, first = self.roots(gaps := self.gaps())
        states = recur(self.transitions(gaps), product(noise, z), product(first, z[-1]))[0]
        return self.weights() * states[:, 0]
