"""The square-root Kalman filter. It gives values only; `_filter` adds the derivatives.

A step writes the observation and the state in terms of white noise, and triangularises those
rows. That gives a root of the innovation's covariance, the gain, and a root of the state's new
covariance. No covariance is subtracted from another, and none of the state's is inverted.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._kernels.arrays import TINY, diagonal_of, epsilon, rarely
from .._kernels.loops import by_platform, elementwise_dot, in_lanes, plain_scan, product, rejoin
from .._kernels.triangles import gram, substitute, triangularise

State = tuple[Float[Array, "d k"], Float[Array, "d d"]]
"""A mean, and a root of a covariance."""


class System(NamedTuple):
    """x₀ ~ N(mean, cov), xₜ₊₁ ~ N(Aₜxₜ + bₜ, Qₜ) and yₜ ~ N(Hₜxₜ, Rₜ).

    The time axis of a constant part has length 1. The *roots* of a system are a `System` with a
    root in place of each of its three covariances. For covariances alone, the vectors here and
    the data may have no column.
    """

    A: Float[Array, "#T d d"]
    b: Float[Array, "#T d 1"]
    Q: Float[Array, "#T d d"]
    H: Float[Array, "#T m d"]
    R: Float[Array, "#T m m"]
    mean: Float[Array, "d 1"]
    cov: Float[Array, "d d"]


class Steps(NamedTuple):
    """The filter's results at each time. Whatever belongs to a missing output is zero."""

    mean: Float[Array, "T d 1"]
    cov: Float[Array, "T d d"]
    gain: Float[Array, "T d m"]
    innovation: Float[Array, "T m 1"]
    precision: Float[Array, "T m m"]
    """The inverse of the innovation's covariance."""


class White(NamedTuple):
    """The same, in terms of white noise: xₜ = meanₜ + rootₜzₜ, given the data up to t."""

    root: Float[Array, "T d d"]
    innovation: Float[Array, "T m 1"]
    pivots: Float[Array, "T m"]
    """The standard deviation of each output given all before it, or NaN if it has none."""


class Backward(NamedTuple):
    """zₜ₋₁ ~ N(linkₜzₜ + gainₜ innovationₜ, covₜ). No link has a norm above 1."""

    link: Float[Array, "T d d"]
    gain: Float[Array, "T d m"]
    cov: Float[Array, "T d d"]


class Sweep(NamedTuple):
    steps: Steps
    white: White
    backward: Backward | None


class _Item(NamedTuple):
    """What one step reads. A, b and Q lead into its state. A constant part is None."""

    first: Any
    y: Any
    seen: Any
    A: Any
    b: Any
    Q: Any
    H: Any
    R: Any


def is_tiny(states: int, outputs: int) -> bool:
    """Whether a step is written as elementwise operations."""
    return max(states, outputs) <= TINY and states + outputs <= TINY + 4


@partial(jax.jit, static_argnames="backward")
def sweep(
    roots: System,
    y: Float[Array, "T m 1"],
    mask: Bool[Array, "T m 1"] | None,
    backward: bool = False,
) -> Sweep:
    """Filter `y`. With `backward`, also keep what the smoother needs."""
    serial, parallel = (partial(run, backward=backward) for run in (_in_turn, _in_lanes))
    tiny = is_tiny(len(roots.mean), y.shape[1])
    return by_platform(serial, parallel, tiny, *_items(roots, y, mask))


def _items(roots: System, y: Array, mask: Array | None) -> tuple[_Item, System]:
    """The parts that vary over time, and the others."""
    into = (None if len(x) == 1 else jnp.roll(x, 1, axis=0) for x in roots[:3])
    at = (None if len(x) == 1 else x for x in roots[3:5])
    constants = System(*(x[0] for x in roots[:5]), roots.mean, roots.cov)
    return _Item(jnp.arange(len(y)) == 0, y, mask, *into, *at), constants


@partial(jax.jit, static_argnames="backward")
def _step(roots: System, state: State, item: _Item, backward: bool) -> tuple[State, Sweep]:
    """From the state before a step to that after it. The mean may have spare columns."""
    A, b, Q, H, R = (c if x is None else x for x, c in zip(item[3:], roots[:5], strict=True))
    (first, y, seen), (mean, root), (m, d), dtype = item[:3], state, H.shape, H.dtype
    start, b, y = (
        jnp.pad(x, ((0, 0), (0, mean.shape[1] - x.shape[1]))) for x in (roots.mean, b, y)
    )

    mean = jnp.where(first, start, product(A, mean) + b)
    spread = jnp.hstack([jnp.where(first, 0, product(A, root)), jnp.where(first, roots.cov, Q)])
    outputs = jnp.hstack([product(H, spread), R])
    innovation, eye = y - product(H, mean), jnp.eye(m, dtype=dtype)
    sizes = product(abs(H), _row_sums(spread)) + _row_sums(R)
    if seen is not None:  # A missing output becomes independent white noise, observed at zero.
        outputs = jnp.hstack([jnp.where(seen, outputs, 0), jnp.where(seen, 0, eye)])
        innovation, eye, sizes = (jnp.where(seen, x, 0) for x in (innovation, eye, sizes))

    width = outputs.shape[1]
    rows = [outputs, jnp.pad(spread, ((0, 0), (0, width - 2 * d)))]
    rows += [jnp.eye(d, width, dtype=dtype)] if backward else []
    lower, left = triangularise(jnp.vstack(rows), m + d, is_tiny(d, m))
    scale, gain, root = lower[:m, :m], lower[m : m + d, :m], lower[m : m + d, m:]

    white, whiten = substitute(scale, innovation), substitute(scale, eye)
    mean, pivots = mean + product(gain, white), diagonal_of(scale)
    pivots = jnp.where(pivots > 8 * epsilon(pivots) * sizes[:, 0], pivots, jnp.nan)
    steps = Steps(mean, gram(root), product(gain, whiten), innovation, gram(whiten.T))
    earlier = lower[m + d :]
    back = Backward(earlier[:, m:], product(earlier[:, :m], whiten), left) if backward else None
    return (mean, root), Sweep(steps, White(root, white, pivots), back)


def _row_sums(x: Float[Array, "n k"]) -> Float[Array, "n 1"]:
    ones = jnp.ones((x.shape[1], 1), x.dtype)
    return (elementwise_dot if len(x) <= TINY and x.shape[1] <= 2 * TINY else product)(abs(x), ones)


def _run(roots: System, start: State, items: _Item, backward: bool) -> tuple[State, Sweep]:
    return lax.scan(partial(_step, roots, backward=backward), start, items)


def _in_turn(scan: Callable[..., Any], items: _Item, roots: System, backward: bool) -> Sweep:
    start = jnp.zeros_like(roots.mean), jnp.zeros_like(roots.cov)
    return scan(partial(_step, backward=backward), roots, start, items)[1]


def _in_lanes(items: _Item, roots: System, backward: bool) -> Sweep:
    """Filter pieces of the series side by side, from starts that `_lane_starts` finds.

    An output that is an exact function of the state before its lane defeats that, as round-off
    may. Then a lane does not end where the next began, and the steps are taken in turn.
    """
    lanes = in_lanes(items, len(items.y))
    starts = _lane_starts(roots, jax.tree.map(lambda x: x[:-1], lanes))
    ends, results = jax.vmap(partial(_run, roots, backward=backward))(starts, lanes)
    (mean, root), (next_mean, next_root) = (x[:-1] for x in ends), (x[1:] for x in starts)
    sizes = abs(root).sum(2, keepdims=True) + 64 * epsilon(root) ** (1 / 3) * abs(root).max()
    margin = epsilon(root) ** (2 / 3)
    joined = (abs(root - next_root) <= margin * sizes).all()
    joined &= (abs(mean - next_mean) <= margin * (sizes + abs(mean))).all()
    results = jax.tree.map(lambda x: rejoin(x, len(items.y)), results)
    return rarely(~joined, lambda: _in_turn(plain_scan, items, roots, backward), lambda: results)


def _lane_starts(roots: System, lanes: _Item) -> Any:
    """The state before the first of `lanes`, and after each.

    Given that state x, a lane ends at N(Ax + b, QQᵀ), and its white innovations are linear in x.
    So the lanes are the steps of a short state-space model, which the same filter solves.
    """
    (d, k), dtype = roots.mean.shape, lanes.y.dtype
    unknown = jnp.eye(d, d + k, k, dtype=dtype), jnp.zeros((d, d), dtype)
    (means, Q), results = jax.vmap(partial(_run, roots, unknown, backward=False))(lanes)
    A, b = means[..., k:], means[..., :k]
    rows = jnp.roll(lax.collapse(results.white.innovation, 1, 3), -k, axis=2)
    rows = jnp.linalg.qr(rows, mode="r")[:, :d]
    noise = jnp.eye(rows.shape[1], dtype=dtype)[None]
    short = System(A, b, Q, rows[..., :d], noise, unknown[0][:, :k], unknown[1])
    before = _in_turn(plain_scan, *_items(short, -rows[..., d:], None), False)
    spread = jnp.concatenate([product(A, before.white.root), Q], axis=2)
    root = jax.vmap(lambda rows: triangularise(rows, d, d <= TINY)[0])(spread)
    starts = product(A, before.steps.mean) + b, root
    return tuple(jnp.pad(x, ((1, 0), (0, 0), (0, 0))) for x in starts)
