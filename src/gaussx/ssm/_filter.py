"""The filter and its likelihood, with derivatives from identities in the covariances.

Roots are not smooth where a covariance is singular, so `sweep` is never differentiated. The
identities are linear recurrences, and invert nothing but the innovations' covariances.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._gaussian.density import LOG_2PI
from .._kernels.arrays import diagonal_of, epsilon, nan_unless, rarely, sym, total
from .._kernels.chain import recur
from .._kernels.derivatives import frozen, implicit
from .._kernels.loops import plain_scan
from .._kernels.products import product
from ._step import Sweep
from ._sweep import System, sweep


class Steps(NamedTuple):
    """The results of a `Sweep` that have derivatives."""

    mean: Float[Array, "T d k"]
    cov: Float[Array, "T d d"]
    gain: Float[Array, "T d m"]
    innovation: Float[Array, "T m k"]
    precision: Float[Array, "T m m"]

    @classmethod
    def of(cls, sweep: Sweep) -> "Steps":
        gains = sweep.gains
        return cls(sweep.mean, gains.cov, gains.gain, sweep.innovation, gains.precision)


class Series(NamedTuple):
    """A system and its data. Missing values are zero."""

    system: System
    roots: System
    y: Float[Array, "T m 1"]
    mask: Bool[Array, "T m 1"] | None

    def sweep(self, backward: bool = False) -> Sweep:
        return sweep(*frozen((self.roots, self.y)), self.mask, backward)


def links(system: System, steps: Steps) -> Float[Array, "T d d"]:
    """A(I − KH), which takes the error of each prediction to that of the next."""
    return system.A - product(system.A, steps.gain, system.H)


def differentiable(system: System, y: Float[Array, "T m 1"], steps: Steps) -> Steps:
    """`steps`, as a function of the system and data that they came from."""

    def rule(at: tuple[System, Array, Steps], moving: tuple[System, Array, Steps]) -> Steps:
        return _tangents(at[0], differentiable(*at), moving[0], moving[1])

    return implicit(lambda at: at[2], rule, (system, y, steps))


@jax.jit
def _tangents(system: System, steps: Steps, d: System, dy: Float[Array, "T m 1"]) -> Steps:
    """The change in `steps` for changes `d` in the system and `dy` in the data.

    The gain K minimises the covariance, so that changes as if K were fixed.
    """
    (A, H), (mean, cov, K, v, precision) = (system.A, system.H), steps
    L, J = links(system, steps), jnp.eye(cov.shape[1], dtype=cov.dtype)[None] - product(K, H)

    direct = product(K, d.R, K.mT) - 2 * sym(product(K, d.H, cov))
    pushed = product(A, direct, A.mT) + 2 * sym(product(d.A, cov, A.mT)) + d.Q
    d_predicted = recur(L, pushed, d.cov, two_sided=True)[0]
    d_cov = sym(product(J, d_predicted, J.mT) + direct)
    cross, turn = product(d_predicted, H.mT), product(d.H, K)
    d_precision = product(precision, product(product(H, cross) + d.R, precision) + 2 * turn)
    d_gain = product(J, cross) + product(cov, d.H.mT) - product(K, d.R)
    d_gain = product(d_gain, precision) - product(K, turn)

    dv = dy - product(d.H, mean - product(K, v))
    d_mean = product(d_gain, v) + product(K, dv)
    shift = recur(L, product(A, d_mean) + product(d.A, mean) + d.b, d.mean)[0]
    d_mean, dv = d_mean + product(J, shift), dv - product(H, shift)
    return Steps(d_mean, d_cov, d_gain, dv, -sym(d_precision))


def _where_seen(steps: Steps, x: Float[Array, "T m k"]) -> Float[Array, "T m k"]:
    """`x`, which is zero at missing outputs. If XLA sums it as it is, it stores each term."""
    return jnp.where(jax.vmap(diagonal_of)(steps.precision)[..., None] == 0, 0, x)


@jax.jit
def scores(
    system: System, steps: Steps, v: Float[Array, "T m k"]
) -> tuple[Float[Array, "T d k"], Float[Array, "d k"], Float[Array, "T m k"]]:
    """For innovations `v`, the log-likelihood's gradients in each bₜ, in the mean, and in −y."""
    weighted = product(steps.precision, v)
    pull = product(system.H.mT, weighted)
    r, first = recur(links(system, steps), pull, jnp.zeros_like(pull[0]), reverse=True)
    u = weighted - product(product(system.A, steps.gain).mT, r)
    return r, first, _where_seen(steps, u)


@jax.jit
def curvatures(
    system: System, steps: Steps
) -> tuple[Float[Array, "T d d"], Float[Array, "d d"], Float[Array, "T m m"]]:
    """The covariances of the three `scores`. The last is the block diagonal of Cov(y)⁻¹."""
    pull, push = product(system.H.mT, steps.precision, system.H), product(system.A, steps.gain)
    start = jnp.zeros_like(pull[0])
    N, first = recur(links(system, steps), pull, start, reverse=True, two_sided=True)
    return N, first, _where_seen(steps, steps.precision + product(push.mT, N, push))


def hindsight(sweep: Sweep, v: Float[Array, "T m k"]) -> Float[Array, "T d k"]:
    """What the later of the innovations `v` add to each filtered mean. It gives values only."""
    back = sweep.gains.backward
    assert back is not None
    pull = product(back.gain, v)
    z = recur(back.link, pull, jnp.zeros_like(pull[0]), reverse=True)[0]
    return product(sweep.gains.root, z)


class Whitened(NamedTuple):
    """The two products of a score with a covariance, from the backward pass of a sweep.

    While a start is diffuse, the plain products multiply a score's round-off by its variance.
    """

    needed: Bool[Array, ""]
    in_A: Float[Array, "T d d"]
    smoothed: Float[Array, "T d 1"]

    @classmethod
    def of(cls, series: Series, steps: Steps) -> "Whitened":
        series, steps = frozen((series, steps))
        variances = jax.vmap(diagonal_of)(steps.cov)
        needed = (epsilon(variances) ** 0.5 * variances.max(0) > variances.min(0)).any()

        def step(_: None, later: Array, item: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            return item[0] + product(item[1].T, later, item[2]), later

        def careful() -> tuple[Array, Array]:
            system, swept = series.system, series.sweep(backward=True)
            back = swept.gains.backward
            assert back is not None
            items = product(system.H.mT, back.gain.mT), links(system, steps), back.link
            half = plain_scan(step, None, jnp.zeros_like(steps.cov[0]), items, reverse=True)[1]
            return product(half, swept.gains.root.mT), steps.mean + hindsight(
                swept, steps.innovation
            )

        return cls(needed, *rarely(needed, careful, lambda: (steps.cov, steps.mean)))

    def replace(self, plain: Array, better: Array) -> Array:
        """`better` where it is needed, with the derivatives of `plain`."""
        return implicit(
            lambda at: jnp.where(*at), lambda _, moving: moving[2], (self.needed, better, plain)
        )


def logdet_change(
    system: System, steps: Steps, d: System, white: Whitened | None = None
) -> Float[Array, ""]:
    """The change in log det Cov(y), for a change `d` in the system."""
    N, first, D = curvatures(system, steps)
    in_A = product(N, product(system.A, steps.cov))
    in_A = in_A if white is None else white.replace(in_A, white.in_A)
    in_H = steps.gain.mT - product(product(system.A, steps.gain).mT, in_A)
    pairs = (2 * in_A, d.A), (N, d.Q), (2 * in_H, d.H), (D, d.R), (first, d.cov)
    return total((a * b).sum() for a, b in pairs)


def mahalanobis_change(
    system: System, steps: Steps, d: System, dy: Array, white: Whitened | None = None
) -> Float[Array, " k"]:
    """The change in each column's (y − E y)ᵀCov(y)⁻¹(y − E y), for changes `d` and `dy`."""
    r, first, u = scores(system, steps, steps.innovation)
    x = steps.mean + product(steps.cov, product(r.mT, system.A).mT)
    x = x if white is None else white.replace(x, white.smoothed)

    def pair(left: Array, change: Array, right: Array) -> Array:
        return (left[:, :, None] * right[:, None] * change[..., None]).sum((0, 1, 2))

    squares = pair(r, d.Q, r) + pair(u, d.R, u) + pair(first[None], d.cov[None], first[None])
    linear = pair(r, d.A, x) + pair(u, d.H, x) - (u * dy).sum((0, 1))
    if d.b.size:
        linear += (r * d.b).sum((0, 1)) + (first * d.mean).sum(0)
    return -squares - 2 * linear


def log_evidence(series: Series, known: Sweep | None = None) -> Float[Array, ""]:
    """log p(y). Without a `known` sweep, only a derivative makes it store the steps."""
    swept = known or series.sweep()
    seen = True if series.mask is None else series.mask[..., 0]
    scale = jnp.where(seen, jnp.log(swept.gains.pivots) + 0.5 * LOG_2PI, 0).sum()
    value = -0.5 * (swept.white**2).sum() - scale

    def rule(at: tuple[Array, Series, Steps | None], moving: tuple[Array, Series, None]) -> Array:
        (_, series, steps), change = at, moving[1]
        system = series.system
        steps = differentiable(system, series.y, steps or Steps.of(series.sweep()))
        white = Whitened.of(series, steps)
        fit = mahalanobis_change(system, steps, change.system, change.y, white)[0]
        return -0.5 * (fit + logdet_change(system, steps, change.system, white))

    at = value, series, known and Steps.of(known)
    return nan_unless(jnp.isfinite(value), implicit(lambda at: at[0], rule, at))
