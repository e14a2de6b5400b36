"""Products with a matrix that is computed tile by tile, and computed again for derivatives."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .products import dot

Tile = Callable[[Array, Array], Array]
"""The entries between two sets of points."""

SIDE = 512
"""The side of a tile that fits a CPU's cache."""
STRIP = 2**26
"""The numbers in a strip of whole columns: enough to fill an accelerator. Each entry counts once,
and once more for each coordinate, since a kernel's derivatives hold those."""


def tiled_product(
    tile: Tile, X: Array, Z: Array, v: Float[Array, "m k"], symmetric: bool
) -> Float[Array, "n k"]:
    """tile(X, Z) @ v, in memory linear in n + m. If `symmetric`, Z is X."""

    def strips(X: Array, Z: Array, v: Array) -> Array:
        return _by_columns(tile, X, Z, v, max(8, min(STRIP // (len(X) + X.size), 4 * SIDE)))

    if len(X) * len(Z) <= SIDE**2:
        return dot(tile(X, replicated(Z)), replicated(v))
    # Cutting up the rows would gather them, if they are sharded across devices.
    if jax.device_count() > 1:
        return strips(X, replicated(Z), replicated(v))
    in_cache = partial(_by_pairs if symmetric else _by_rows, tile)
    return lax.platform_dependent(X, Z, v, cpu=in_cache, default=strips)


def replicated(x: Array) -> Array:
    """`x`, whole on each device if its type says that it is sharded."""
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec):
        return x
    return jax.sharding.reshard(x, sharding.update(spec=jax.sharding.PartitionSpec()))


def _scan(step: Callable[..., Any], start: Any, points: Any, others: Any) -> Any:
    """`lax.scan` of `step(carry, points[i], others[i])`, with the points fetched a step early.

    XLA would otherwise fuse their slice into the tile, and then not vectorise it.
    """

    def body(state: Any, xs: Any) -> Any:
        carry, output = step(*state, xs[1])
        return (carry, xs[0]), output

    first = jax.tree.map(lambda x: x[0], points)
    following = jax.tree.map(lambda x: jnp.roll(x, -1, 0), points)
    (carry, _), outputs = lax.scan(body, (start, first), (following, others))
    return carry, outputs


def _by_columns(tile: Tile, X: Array, Z: Array, v: Array, width: int) -> Array:
    """Strips of all the rows, so that each device computes the rows that it holds."""

    @jax.checkpoint
    def strip(points: Array, weights: Array) -> Array:
        return dot(tile(X, points), weights)

    # The odd strip starts the sum, which gives that its sharding.
    first = (len(Z) - 1) % width + 1
    rest = [x[first:].reshape((len(x) - first) // width, width, *x.shape[1:]) for x in (Z, v)]
    start = strip(Z[:first], v[:first])
    if first == len(Z):
        return start
    return _scan(lambda total, *xs: (total + strip(*xs), None), start, *rest)[0]


def _cut(x: Array, count: int, mode: str) -> Array:
    """`x` in equal pieces. Points are padded with a real one, at which the kernel is defined."""
    side = -(-len(x) // count)
    padding = [(0, count * side - len(x))] + [(0, 0)] * (x.ndim - 1)
    return jnp.pad(x, padding, mode).reshape(count, side, *x.shape[1:])


def _by_rows(tile: Tile, X: Array, Z: Array, v: Array) -> Array:
    pieces = _cut(X, -(-len(X) // max(SIDE, SIDE**2 // len(Z))), "edge")
    width = max(SIDE, SIDE**2 // pieces.shape[1])
    rows = jax.checkpoint(lambda _, points, __: (None, _by_columns(tile, points, Z, v, width)))
    return lax.collapse(_scan(rows, None, pieces, None)[1], 0, 2)[: len(X)]


def _by_pairs(tile: Tile, X: Array, _: Array, v: Array) -> Array:
    """Each tile serves its mirror image too. Of an odd number of pieces in a ring, every pair
    is at most half the ring apart in exactly one direction."""
    count = -(-len(X) // SIDE) | 1
    points, weights = _cut(X, count, "edge"), _cut(v, count, "constant")

    @jax.checkpoint
    def pair(_: None, points: tuple[Array, Array], weights: tuple[Array, Array]) -> Any:
        entries = tile(*points)
        return None, (dot(entries, weights[1]), dot(weights[0].T, entries))

    @jax.checkpoint
    def band(shift: Array) -> Array:
        pairs = [(x, jnp.roll(x, -shift, 0)) for x in (points, weights)]
        here, there = _scan(pair, None, *pairs)[1]
        return (here + jnp.roll(there.mT, shift, 0)) / jnp.where(shift, 1, 2).astype(v.dtype)

    shifts = jnp.arange(count // 2 + 1)
    total = lax.scan(lambda total, s: (total + band(s), None), jnp.zeros_like(weights), shifts)[0]
    return lax.collapse(total, 0, 2)[: len(X)]
