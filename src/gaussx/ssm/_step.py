"""One step of the square-root Kalman filter. It gives values only.

A step writes the outputs and the state in terms of white noise, and triangularises those rows.
That gives a root of the innovation's covariance, the gain, and a root of the state's new
covariance. No covariance is subtracted from another, and none of the state's is inverted.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._kernels.arrays import diagonal_of, epsilon
from .._kernels.products import TINY, elementwise_dot, product
from .._kernels.triangles import gram, substitute, triangularise

_CALM = 32
"""A root that only round-off has moved for this many steps has reached its fixed point."""


class Item(NamedTuple):
    """What a step reads. A, b and the root Q lead out of its state."""

    y: Any
    seen: Any
    repeats: Any
    """Whether the step before saw the same outputs."""
    A: Any
    b: Any
    Q: Any
    H: Any
    R: Any

    def filled(self, constants: "Item") -> "Item":
        """This item, with `constants` where it has None."""
        return Item(*(c if x is None else x for x, c in zip(self, constants, strict=True)))


class Backward(NamedTuple):
    """zₜ₋₁ ~ N(linkᵀzₜ + gain·innovation, cov). No link has a norm above 1."""

    link: Float[Array, "*T d d"]
    gain: Float[Array, "*T d m"]
    cov: Float[Array, "*T d d"]


class Gains(NamedTuple):
    """The results that do not depend on the data. What belongs to a missing output is zero."""

    root: Float[Array, "*T d d"]
    """Given the data so far, the state is its mean plus root·z, for a white z."""
    cov: Float[Array, "*T d d"]
    gain: Float[Array, "*T d m"]
    whiten: Float[Array, "*T m m"]
    precision: Float[Array, "*T m m"]
    """The inverse of the innovation's covariance."""
    pivots: Float[Array, "*T m"]
    """The standard deviation of each output given all before it, or NaN if it has none."""
    backward: Backward | None


class Sweep(NamedTuple):
    """The results of a step, or of all of them."""

    gains: Gains
    mean: Float[Array, "*T d k"]
    innovation: Float[Array, "*T m k"]
    white: Float[Array, "*T m k"]


class Memory(NamedTuple):
    """The last gains, and for how many steps their root has stayed at `anchor`."""

    gains: Gains
    anchor: Float[Array, "d d"]
    calm: Int[Array, ""]


class State(NamedTuple):
    """The prediction of a state: its mean, and the root [spread, noise] of its covariance."""

    mean: Float[Array, "d k"]
    spread: Float[Array, "d d"]
    noise: Float[Array, "d d"]
    memory: Memory | None = None


def is_tiny(states: int, outputs: int) -> bool:
    """Whether a step is written as elementwise operations."""
    return max(states, outputs) <= TINY and states + outputs <= TINY + 4


def widened(x: Float[Array, "... k"], columns: int) -> Array:
    """`x`, with zeros in the columns that a mean has to spare."""
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, columns - x.shape[-1])])


def _row_sums(x: Float[Array, "n k"]) -> Float[Array, "n 1"]:
    if max(x.shape) > TINY:
        return abs(x).sum(1, keepdims=True)
    return elementwise_dot(abs(x), jnp.ones((x.shape[1], 1), x.dtype))


@partial(jax.jit, static_argnames="backward")
def gains_of(spread: Array, noise: Array, item: Item, backward: bool) -> Gains:
    """The gains of a step. With `backward`, they hold what the smoother needs."""
    H, R, seen, (m, d), dtype = item.H, item.R, item.seen, item.H.shape, spread.dtype
    sizes = product(abs(H), _row_sums(spread) + _row_sums(noise)) + _row_sums(R)
    state, eye = jnp.hstack([spread, noise]), jnp.eye(m, dtype=dtype)
    outputs = jnp.hstack([product(H, state), R])
    if seen is not None:  # A missing output becomes independent white noise, observed at zero.
        outputs = jnp.hstack([jnp.where(seen, outputs, 0), jnp.where(seen, 0, eye)])
        eye, sizes = jnp.where(seen, eye, 0), jnp.where(seen, sizes, 0)

    width = outputs.shape[1]
    rows = [outputs, widened(state, width), *([jnp.eye(d, width, dtype=dtype)] if backward else [])]
    lower, left = triangularise(jnp.vstack(rows), m + d, is_tiny(d, m))
    scale, root, earlier = lower[:m, :m], lower[m : m + d, m:], lower[m + d :]
    whiten, pivots = substitute(scale, eye), diagonal_of(scale)
    pivots = jnp.where(pivots > 8 * epsilon(pivots) * sizes[:, 0], pivots, jnp.nan)
    back = Backward(earlier[:, m:].T, product(earlier[:, :m], whiten), left) if backward else None
    gain = product(lower[m : m + d, :m], whiten)
    return Gains(root, gram(root), gain, whiten, gram(whiten.T), pivots, back)


@partial(jax.jit, static_argnames="backward")
def step(constants: Item, state: State, item: Item, backward: bool) -> tuple[State, Sweep]:
    """Update on the item's outputs, and predict the next state.

    A state with a memory belongs to a model whose matrices are constant. Once its covariance
    has reached a fixed point, the gains are reused for as long as the same outputs are seen.
    """
    item, memory, columns = item.filled(constants), state.memory, state.mean.shape[1]

    def fresh() -> tuple[Gains, Array]:
        gains = gains_of(state.spread, state.noise, item, backward)
        return gains, product(item.A, gains.root)

    def remembered(memory: Memory) -> tuple[Memory, Array]:
        gains, spread = fresh()
        # A small pivot may still be falling beside a direction that the data never reach.
        scale = jnp.where(jnp.eye(len(spread), dtype=bool), abs(gains.root), _row_sums(gains.root))
        excess = abs(gains.root - memory.anchor) - 8 * epsilon(spread) * scale
        still = _row_sums(_row_sums(jnp.maximum(excess, 0)).T)[0, 0] == 0
        anchor = jnp.where(still, memory.anchor, gains.root)
        return Memory(gains, anchor, jnp.where(still, memory.calm + 1, 0)), spread

    if memory is None:
        gains, spread = fresh()
    else:
        settled = (memory.calm >= _CALM) & item.repeats
        memory, spread = lax.cond(settled, lambda m: (m, state.spread), remembered, memory)
        gains = memory.gains

    innovation = widened(item.y, columns) - product(item.H, state.mean)
    innovation = innovation if item.seen is None else jnp.where(item.seen, innovation, 0)
    mean = state.mean + product(gains.gain, innovation)
    ahead = State(product(item.A, mean) + widened(item.b, columns), spread, item.Q, memory)
    return ahead, Sweep(gains, mean, innovation, product(gains.whiten, innovation))
