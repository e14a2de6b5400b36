"""The mode of a posterior, by Newton's method with a line search."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._kernels.arrays import epsilon, nan_unless
from .._kernels.derivatives import frozen, implicit
from .._operators.base import Operator, Sum
from ..observations import Likelihood
from .priors import Prior, System, Vector

_SHORTEST = 2.0**-60


class _State(NamedTuple):
    """x = μ + offset(u) + stray.

    A starting point need not have coordinates u, if K is singular or x is constrained. So it
    begins as `stray`, of which a step of length t removes that share.
    """

    u: Vector
    stray: Vector
    exact: Bool[Array, ""]
    """Whether to try the true Hessian next, and not its positive stand-in."""
    decrement: Float[Array, ""]
    """δxᵀ(K⁻¹ + W)δx for the last step: twice the rise that it promised."""
    steps: Int[Array, ""]
    converged: Bool[Array, ""]
    stuck: Bool[Array, ""]


def _advance(prior: Prior, lik: Likelihood, state: _State, max_steps: int) -> _State:
    """Factorise, then take steps with those factors for as long as they converge quickly."""
    x = prior.loc + prior.offset(state.u) + state.stray
    W = lik.curvature(x)
    if not lik.concave:
        share = state.exact.astype(x.dtype)
        W = Sum((1 - share) * W, -share * lik.true_hessian(x))
    system = prior.system(W, lik.concave)

    def step(carry: tuple[_State, Array]) -> tuple[_State, Array]:
        old, fresh = carry[0], carry[0].steps == state.steps
        new, full = _step(prior, lik, W, system, old, fresh)
        quick = (fresh | (new.decrement < 0.01 * old.decrement)) & (new.steps < max_steps)
        # A failure is final only if no better matrix is left to try.
        stuck = new.stuck & fresh & (lik.concave | ~state.exact)
        return new._replace(exact=full, stuck=stuck), full & quick & ~new.converged

    return lax.while_loop(lambda carry: carry[1], step, (state, jnp.array(True)))[0]


def _step(
    prior: Prior, lik: Likelihood, W: Operator, system: System, state: _State, fresh: Array
) -> tuple[_State, Bool[Array, ""]]:
    """The next state, and whether the step had its full length."""
    u, stray = state[:2]
    offset, pull = prior.offset(u), prior.pull(u)
    x = prior.loc + offset + stray
    terms, slope = lik.summands(x), lik.loggrad(x)
    du = system.solve(slope - pull + W @ stray)
    moved = prior.offset(du)
    dx, bend = moved - stray, (moved * prior.pull(du)).sum()
    decrement, eps = (dx * (W @ dx)).sum() + bend, epsilon(x)
    sizes = len(x) + abs(terms).sum() + abs(offset * pull).sum() + abs(x * slope).sum()
    noise = 8 * eps * (sizes + eps * abs(x * (W @ x)).sum())
    usable = system.ok & (decrement >= -noise)

    def too_long(t: Array) -> Array:
        # The rise of the log-posterior, in terms that need no prior density at `stray`.
        remainder = (lik.summands(x + t * dx) - terms).sum() - t * (slope * dx).sum()
        rise = remainder + t * decrement - 0.5 * t * t * bend
        return usable & (t > _SHORTEST) & ~(rise >= 1e-4 * t * decrement - noise)

    t = lax.while_loop(too_long, lambda t: t / 2, jnp.ones((), x.dtype))
    usable &= t > _SHORTEST
    full, decrement = usable & (t == 1), abs(decrement)
    # Stop when the next decrement would be negligible, or round-off keeps it from falling.
    # The step must be short as well, or a mode at infinity would pass.
    negligible = decrement * jnp.fmin(decrement / state.decrement, 1) <= eps ** (4 / 3)
    stalled = (decrement >= state.decrement) & (state.decrement > 0) & (decrement <= noise)
    short = abs(dx).max(initial=0) <= eps**0.25 * (1 + abs(x).max(initial=0))
    return state._replace(
        u=jnp.where(usable, u + t * du, u),
        stray=jnp.where(usable, (1 - t) * stray, stray),
        decrement=jnp.where(usable & ~stray.any(), decrement, 0),
        steps=state.steps + 1,
        converged=full & short & (negligible | stalled & fresh),
        stuck=~usable,
    ), full


def find_mode(
    prior: Prior, lik: Likelihood, start: Vector, max_steps: int
) -> tuple[Vector, Vector, Bool[Array, ""]]:
    """u and x at the last iterate, and whether that is a mode. Both have their derivatives."""
    fixed, data, start = frozen((prior, lik, start))
    no, zero = jnp.array(False), jnp.zeros((), start.dtype)
    state = lax.while_loop(
        lambda state: ~state.converged & ~state.stuck & (state.steps < max_steps),
        lambda state: _advance(fixed, data, state, max_steps),
        _State(0 * start, start - fixed.loc, no, zero, jnp.array(0), no, no),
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
