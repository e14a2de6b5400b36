"""The filter's loop over time: in turn on a CPU, and in lanes on an accelerator."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._kernels.arrays import epsilon, rarely
from .._kernels.loops import by_platform, in_lanes, plain_scan, rejoin
from .._kernels.products import TINY, product
from .._kernels.triangles import triangularise
from ._step import Item, Memory, State, Sweep, gains_of, is_tiny, step, widened

_LONG = 128
"""Fewer steps than this leave too little to gain from a covariance's fixed point."""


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


@partial(jax.jit, static_argnames="backward")
def sweep(
    roots: System,
    y: Float[Array, "T m 1"],
    mask: Bool[Array, "T m 1"] | None,
    backward: bool = False,
) -> Sweep:
    """Filter `y`, for values only. With `backward`, also keep what the smoother needs."""
    serial, parallel = (partial(run, backward=backward) for run in (_in_turn, _in_lanes))
    tiny = is_tiny(len(roots.mean), y.shape[1])
    return by_platform(serial, parallel, tiny, *_arguments(roots, y, mask))


def _arguments(roots: System, y: Array, mask: Array | None) -> tuple[Item, Item, State]:
    """The parts that vary over time, the others, and the first state."""
    repeats = None if mask is None else (mask == jnp.roll(mask, 1, axis=0)).all((1, 2))
    items = Item(y, mask, repeats, *(None if len(x) == 1 else x for x in roots[:5]))
    constants = Item(
        None, None, jnp.array(True), *(x[0] if len(x) == 1 else None for x in roots[:5])
    )
    return items, constants, State(roots.mean, jnp.zeros_like(roots.cov), roots.cov)


def _in_turn(
    scan: Callable[..., Any], items: Item, constants: Item, start: State, backward: bool
) -> Sweep:
    if len(items.y) >= _LONG and all(x is None for x in (items.A, items.Q, items.H, items.R)):
        first = jax.tree.map(lambda x: x[0], items).filled(constants)
        shapes = jax.eval_shape(partial(gains_of, backward=backward), *start[1:3], first)
        blank = jax.tree.map(jnp.zeros_like, shapes)
        start = start._replace(memory=Memory(blank, blank.root, jnp.zeros((), "int32")))
    return scan(partial(step, backward=backward), constants, start, items)[1]


def _in_lanes(items: Item, constants: Item, start: State, backward: bool) -> Sweep:
    """Filter pieces of the series side by side, each from the state that `_lane_ends` finds.

    An output that is an exact function of the state before its lane defeats that, as round-off
    may. Then a lane does not end where the next assumed, and the steps are taken in turn.
    """
    count = len(items.y)
    lanes = in_lanes(items, count)
    last = jax.tree.map(lambda x: x[:, -1], lanes)

    def run(means: Array, roots: Array, backward: bool) -> Sweep:
        """All the lanes, from the filtered states at their ends. The last of those is unused."""
        columns = means.shape[2]

        def predict(item: Item, mean: Array, root: Array) -> State:
            A, b, Q = item.filled(constants)[3:6]
            return State(product(A, mean) + widened(b, columns), product(A, root), Q)

        first = start._replace(mean=widened(start.mean, columns))
        later = jax.vmap(predict)(last, means, roots)
        starts = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b[:-1]]), first, later)
        scan = partial(plain_scan, partial(step, backward=backward), constants)
        return jax.vmap(scan)(starts, lanes)[1]

    (d, k), dtype = start.mean.shape, start.mean.dtype
    unknown = jnp.tile(jnp.eye(d, d + k, k, dtype=dtype), (len(last.y), 1, 1))
    means, roots = _lane_ends(run(unknown, jnp.zeros_like(unknown[..., k:]), False), k)
    results = run(means, roots, backward)

    margin = epsilon(roots) ** (2 / 3)
    sizes = abs(roots).sum(2, keepdims=True) + 64 * epsilon(roots) / margin * abs(roots[:-1]).max()
    joined = (abs(results.gains.root[:, -1] - roots) <= margin * sizes)[:-1].all()
    joined &= (abs(results.mean[:, -1] - means) <= margin * (sizes + abs(means)))[:-1].all()
    return rarely(
        ~joined,
        lambda: _in_turn(plain_scan, items, constants, start, backward),
        lambda: jax.tree.map(lambda x: rejoin(x, count), results),
    )


def _lane_ends(given: Sweep, k: int) -> tuple[Float[Array, "lanes d k"], Float[Array, "lanes d d"]]:
    """The mean and root at the end of each lane, from the lanes `given` the state x before each.

    A lane ends at N(Ax + b, QQᵀ), and its white innovations are linear in x. So the lanes are
    the steps of a short state-space model, which the same filter solves.
    """
    A, b, Q = given.mean[:, -1, :, k:], given.mean[:, -1, :, :k], given.gains.root[:, -1]
    d = Q.shape[1]
    rows = jnp.linalg.qr(jnp.roll(lax.collapse(given.white, 1, 3), -k, axis=2), mode="r")[:, :d]
    noise = jnp.eye(rows.shape[1], dtype=Q.dtype)[None]
    short = System(A, b, Q, rows[..., :d], noise, jnp.zeros_like(b[0]), jnp.zeros_like(Q[0]))
    before = _in_turn(plain_scan, *_arguments(short, -rows[..., d:], None), False)
    spread = jnp.concatenate([product(A, before.gains.root), Q], axis=2)
    roots = jax.vmap(lambda rows: triangularise(rows, d, d <= TINY)[0])(spread)
    return product(A, before.mean) + b, roots
