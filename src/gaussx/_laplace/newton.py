"""The mode of a posterior, by Newton's method with a line search."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._kernels.arrays import epsilon, nan_unless
from .._kernels.derivatives import frozen, implicit
from .._operators.base import Sum
from ..observations import Likelihood
from .priors import Prior, Vector

_HALVINGS = 60


class _State(NamedTuple):
    """x = μ + offset(u) + stray.

    A starting point need not have coordinates u, if K is singular or x is constrained. So it
    begins as `stray`, of which a step of length t removes that share.
    """

    u: Vector
    stray: Vector
    exact: Bool[Array, ""]
    """Whether to try the true Hessian, and not its positive stand-in."""
    decrement: Float[Array, ""]
    steps: Int[Array, ""]
    converged: Bool[Array, ""]
    stuck: Bool[Array, ""]


def _step(prior: Prior, lik: Likelihood, state: _State) -> _State:
    u, stray, exact = state[:3]
    offset, pull = prior.offset(u), prior.pull(u)
    x = prior.loc + offset + stray
    terms, slope, W = lik.pointwise_loglik(x), lik.loggrad(x), lik.curvature(x)
    if not lik.concave:
        share = exact.astype(x.dtype)
        W = Sum((1 - share) * W, -share * lik.true_hessian(x))
    system = prior.system(W, lik.concave)
    du = system.solve(slope - pull + W @ stray)
    moved = prior.offset(du)
    dx, bend = moved - stray, (moved * prior.pull(du)).sum()
    decrement, eps = (dx * (W @ dx)).sum() + bend, epsilon(x)
    noise = (
        8 * eps * (len(x) + abs(terms).sum() + abs(offset * pull).sum() + abs(x * (W @ x)).sum())
    )
    usable = system.ok & (decrement >= -noise)

    def too_long(t: Array) -> Array:
        # The rise of the log-posterior, in terms that need no prior density at `stray`.
        remainder = (lik.pointwise_loglik(x + t * dx) - terms).sum() - t * (slope * dx).sum()
        rise = remainder + t * decrement - 0.5 * t * t * bend
        return usable & (t > 2.0**-_HALVINGS) & ~(rise >= 1e-4 * t * decrement - noise)

    t = lax.while_loop(too_long, lambda t: t / 2, jnp.ones((), x.dtype))
    usable &= t > 2.0**-_HALVINGS
    # After an exact step, the error is about the decrement. Round-off may put a floor under it.
    # The step must be short as well, or a mode at infinity would pass.
    tiny = (decrement <= eps ** (2 / 3)) | (2 * decrement > state.decrement) & (decrement <= noise)
    short = abs(dx).max(initial=0) <= eps**0.25 * (1 + abs(x).max(initial=0))
    return _State(
        u=jnp.where(usable, u + t * du, u),
        stray=jnp.where(usable, (1 - t) * stray, stray),
        exact=lik.concave | usable & (t == 1),
        decrement=jnp.where(usable, decrement, state.decrement),
        steps=state.steps + 1,
        converged=usable & exact & tiny & short & (t == 1),
        stuck=~usable & (lik.concave | ~exact),
    )


def find_mode(
    prior: Prior, lik: Likelihood, start: Vector, max_steps: int
) -> tuple[Vector, Vector, Bool[Array, ""]]:
    """u and x at the last iterate, and whether that is a mode. Both have their derivatives."""
    fixed, data, start = frozen((prior, lik, start))
    no, infinity = jnp.array(False), jnp.array(jnp.inf, start.dtype)
    state = lax.while_loop(
        lambda state: ~state.converged & ~state.stuck & (state.steps < max_steps),
        lambda state: _step(fixed, data, state),
        _State(0 * start, start - fixed.loc, no | lik.concave, infinity, jnp.array(0), no, no),
    )
    u = _differentiable((prior, lik, state))
    return u, prior.loc + prior.offset(u) + state.stray, state.converged


Point = tuple[Prior, Likelihood, _State]


def _differentiable(point: Point) -> Vector:
    """u, with the derivatives that keep the log-posterior's gradient at zero."""

    def rule(at: Point, moving: Point) -> Vector:
        (prior, lik, state), u = at, _differentiable(at)
        system = prior.system(
            -lik.true_hessian(prior.loc + prior.offset(u) + state.stray), lik.concave
        )
        prior, lik, _ = moving
        gradient = lik.loggrad(prior.loc + prior.offset(u)) - prior.pull(u)
        return nan_unless(state.converged & system.ok, system.solve(gradient))

    return implicit(lambda at: at[2].u, rule, point)
