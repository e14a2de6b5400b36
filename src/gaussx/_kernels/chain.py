"""Recurrences along a chain of blocks. All are differentiable."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .arrays import sym
from .cholesky import CholeskyFactor, cholesky_factor
from .derivatives import frozen
from .devices import alike
from .loops import by_platform, in_lanes, plain_scan, rejoin
from .products import TINY, dot, product


def _append_zero(blocks: Array) -> Array:
    return jnp.pad(blocks, ((0, 1), (0, 0), (0, 0)))


@partial(jax.jit, static_argnames=("reverse", "two_sided"))
def recur(
    links: Float[Array, "N d d"],
    x: Float[Array, "N d k"],
    start: Float[Array, "d k"],
    reverse: bool = False,
    two_sided: bool = False,
) -> tuple[Float[Array, "N d k"], Float[Array, "d k"]]:
    """Run y ← links[i] y + x[i] from `start`, and give y before each step and after the last.

    If `two_sided`, it is y ← links[i] y links[i]ᵀ + x[i]. In `reverse`, it starts from the end
    and transposes the links. As a linear solve, this has derivatives that are again such
    recurrences, so the loop is never differentiated.
    """

    # The unknown is one array, since JAX cannot transpose a solve with a constant among several.
    def join(before: Array, last: Array, reverse: bool) -> Array:
        return jnp.concatenate([last[None], before] if reverse else [before, last[None]])

    def split(path: Array, reverse: bool) -> tuple[Array, Array]:
        return (path[1:], path[0]) if reverse else (path[:-1], path[-1])

    def residuals(path: Array) -> Array:
        after, first = split(path, not reverse)
        return join(
            after - _carry(links, split(path, reverse)[0], reverse, two_sided), first, not reverse
        )

    def solve(_: Any, b: Array, transpose: bool = False) -> Array:
        back = reverse != transpose
        serial, lanes = (
            partial(f, reverse=back, two_sided=two_sided) for f in (_in_turn, _in_lanes)
        )
        return join(
            *by_platform(serial, lanes, 0 < len(start) <= TINY, held, *split(b, not back)), back
        )

    links, x, start = alike((links, x, start))
    held, b = frozen(links), join(x, start, not reverse)
    return split(
        lax.custom_linear_solve(residuals, b, solve, partial(solve, transpose=True)), reverse
    )


def _carry(link: Array, y: Array, reverse: bool, two_sided: bool) -> Array:
    link = link.mT if reverse else link
    return product(link, y, link.mT) if two_sided else product(link, y)


def _in_turn(
    scan: Callable[..., Any], links: Array, x: Array, start: Array, reverse: bool, two_sided: bool
) -> tuple[Array, Array]:
    def step(_: None, y: Array, item: tuple[Array, Array]) -> tuple[Array, Array]:
        return _carry(item[0], y, reverse, two_sided) + item[1], y

    return scan(step, None, start, (links, x), reverse=reverse)[::-1]


def _in_lanes(
    links: Array, x: Array, start: Array, reverse: bool, two_sided: bool
) -> tuple[Array, Array]:
    """Each lane is itself one step of such a recurrence, which gives the lanes their starts."""
    order, count = slice(None, None, -1 if reverse else 1), len(x)
    run = partial(_in_turn, plain_scan, reverse=False)
    links, x = in_lanes((links[::-1].mT if reverse else links, x[order]), count + 1)
    eye = jnp.eye(len(start), dtype=start.dtype)
    spans = jax.vmap(lambda L: run(L, jnp.zeros_like(L), eye, two_sided=False)[1])(links)
    run = partial(run, two_sided=two_sided)
    sums = jax.vmap(run, (0, 0, None))(links, x, jnp.zeros_like(start))[1]
    path = rejoin(jax.vmap(run)(links, x, run(spans, sums, start)[0])[0], count + 1)
    return path[:-1][order], path[-1]


class ChainCholesky(NamedTuple):
    """K = M S Mᵀ, with M unit block bidiagonal and S the block diagonal Schur complements."""

    pivots: CholeskyFactor
    """The factors of the N blocks of S, stacked."""
    links: Float[Array, "N d d"]
    """Block (k+1, k) of M. The last is zero."""

    def forward(self, b: Float[Array, "N d k"]) -> Float[Array, "N d k"]:
        """M⁻¹b."""
        return recur(-self.links, jnp.roll(b, -1, axis=0), b[0])[0]

    def backward(self, b: Float[Array, "N d k"]) -> Float[Array, "N d k"]:
        """M⁻ᵀb."""
        return self._upwards(b, two_sided=False)

    def _upwards(self, x: Float[Array, "N d k"], two_sided: bool) -> Float[Array, "N d k"]:
        links, earlier = jnp.roll(-self.links, 1, axis=0), jnp.roll(x, 1, axis=0)
        return recur(links, earlier, x[-1], reverse=True, two_sided=two_sided)[0]

    def solve(self, b: Float[Array, "N d k"]) -> Float[Array, "N d k"]:
        """K⁻¹b."""
        return self.backward(jax.vmap(lambda L, x: L.solve(x))(self.pivots, self.forward(b)))

    def selected_inverse(self) -> tuple[Float[Array, "N d d"], Float[Array, "N-1 d d"]]:
        """The diagonal and sub-diagonal blocks of K⁻¹, by Takahashi's recurrence."""
        inverses = jax.vmap(lambda L: L.inverse())(self.pivots)
        diagonal = sym(self._upwards(inverses, two_sided=True))
        return diagonal, -dot(diagonal[1:], self.links[:-1])


@partial(jax.jit, static_argnames="values_only")
def chain_cholesky(
    diagonal: Float[Array, "N d d"], lower: Float[Array, "N-1 d d"], values_only: bool = False
) -> ChainCholesky:
    """Factorise a positive definite chain. With `values_only` it is faster, and a constant."""

    def step(_: None, update: Array, item: tuple[Array, Array]) -> tuple[Array, Array]:
        schur = item[0] - update
        half = cholesky_factor(schur).forward(item[1].T)
        return dot(half.T, half), schur

    def eliminate(scan: Callable[..., Any], *items: Array) -> Array:
        return scan(step, None, jnp.zeros_like(items[0][0]), items)[1]

    diagonal, lower = (frozen if values_only else tuple)((diagonal, _append_zero(lower)))
    tiny = values_only and 0 < diagonal.shape[1] <= TINY
    complements = by_platform(eliminate, None, tiny, diagonal, lower)
    pivots = jax.vmap(cholesky_factor)(complements)
    return ChainCholesky(pivots, jax.vmap(lambda L, E: L.solve(E.T).T)(pivots, lower))


class ChainLU(NamedTuple):
    """Gaussian elimination of any invertible chain, with row exchanges between neighbours."""

    mix: Float[Array, "N 2d 2d"]
    """Maps the open rows and the next block's rows to finished rows and new open rows."""
    rows: Float[Array, "N d 2d"]
    """The finished rows, right of their unit diagonal block."""
    pivots: Float[Array, "N d"]

    def solve(self, b: Float[Array, "N d k"]) -> Float[Array, "N d k"]:
        """K⁻¹b."""
        d = b.shape[1]

        def down(open_rows: Array, item: tuple[Array, Array]) -> tuple[Array, Array]:
            mixed = dot(item[0], jnp.vstack([open_rows, item[1]]))
            return mixed[d:], mixed[:d]

        def up(later: Array, item: tuple[Array, Array]) -> tuple[Array, Array]:
            x = item[1] - dot(item[0], later)
            return jnp.vstack([x, later[:d]]), x

        y = lax.scan(down, b[0], (self.mix, _append_zero(b[1:])))[1]
        return lax.scan(up, jnp.zeros((2 * d, b.shape[2]), b.dtype), (self.rows, y), reverse=True)[
            1
        ]


@jax.jit
def chain_lu(
    diagonal: Float[Array, "N d d"], lower: Float[Array, "N-1 d d"], upper: Float[Array, "N-1 d d"]
) -> ChainLU:
    """Factorise with partial pivoting, which needs no block to be invertible by itself."""
    d, upper = diagonal.shape[1], _append_zero(upper)
    index = jnp.arange(2 * d)[:, None]

    def eliminate(panel: Array, j: Array) -> tuple[Array, Array]:
        best = jnp.argmax(jnp.where(index[:, 0] >= j, abs(panel[:, j]), -1))
        row, panel = panel[best], jnp.where(index == best, panel[j][None], panel)
        unit = (row / row[j])[None]
        return jnp.where(index == j, unit, panel - panel[:, j, None] * unit), row[j]

    def step(open_rows: Array, incoming: Array) -> tuple[Array, tuple[Array, Array, Array]]:
        panel = jnp.vstack([jnp.pad(open_rows, ((0, 0), (0, d))), incoming])
        panel = jnp.hstack([panel, jnp.eye(2 * d, dtype=panel.dtype)])
        panel, pivots = lax.scan(eliminate, panel, jnp.arange(d), unroll=d <= 2)
        return panel[d:, d : 3 * d], (panel[:, 3 * d :], panel[:d, d : 3 * d], pivots)

    incoming = _append_zero(jnp.concatenate([lower, diagonal[1:], upper[1:]], axis=2))
    return ChainLU(*lax.scan(step, jnp.hstack([diagonal[0], upper[0]]), incoming)[1])
