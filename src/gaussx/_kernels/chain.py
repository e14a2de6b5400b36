"""Recurrences along a block tridiagonal matrix. All are plain, differentiable JAX."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .arrays import batched_dot, dot, sym
from .cholesky import CholeskyFactor, cholesky_factor


def _append_zero(blocks: Array) -> Array:
    return jnp.pad(blocks, ((0, 1), (0, 0), (0, 0)))


def recur(links: Float[Array, "N d d"], x: Float[Array, "N d k"], reverse: bool = False) -> Array:
    """y[k] = x[k] − links[k] y[j], where j is the block visited just before k."""

    def step(previous: Array, item: tuple[Array, Array]) -> tuple[Array, Array]:
        y = item[1] - dot(item[0], previous)
        return y, y

    return lax.scan(step, jnp.zeros_like(x[0]), (links, x), reverse=reverse)[1]


class ChainCholesky(NamedTuple):
    """K = M S Mᵀ, with M unit block bidiagonal and S the block diagonal Schur complements."""

    pivots: CholeskyFactor
    """The factors of the N blocks of S, stacked."""
    links: Float[Array, "N d d"]
    """Block (k+1, k) of M. The last is zero."""

    def forward(self, b: Float[Array, "N d k"]) -> Float[Array, "N d k"]:
        """M⁻¹b."""
        return recur(jnp.roll(self.links, 1, axis=0), b)

    def backward(self, b: Float[Array, "N d k"]) -> Float[Array, "N d k"]:
        """M⁻ᵀb."""
        return recur(self.links.mT, b, reverse=True)

    def solve(self, b: Float[Array, "N d k"]) -> Float[Array, "N d k"]:
        """K⁻¹b."""
        return self.backward(jax.vmap(lambda L, x: L.solve(x))(self.pivots, self.forward(b)))

    def selected_inverse(self) -> tuple[Float[Array, "N d d"], Float[Array, "N-1 d d"]]:
        """The diagonal and sub-diagonal blocks of K⁻¹, by Takahashi's recurrence."""

        def step(later: Array, item: tuple[Array, Array]) -> tuple[Array, Array]:
            inverse, link = item
            block = inverse + dot(link.T, dot(later, link))
            return block, block

        inverses = jax.vmap(lambda L: L.inverse())(self.pivots)
        start = jnp.zeros_like(inverses[0])
        diagonal = sym(lax.scan(step, start, (inverses, self.links), reverse=True)[1])
        return diagonal, -batched_dot(diagonal[1:], self.links[:-1])


@jax.jit
def chain_cholesky(
    diagonal: Float[Array, "N d d"], lower: Float[Array, "N-1 d d"]
) -> ChainCholesky:
    """Factorise a positive definite chain."""

    def step(update: Array, item: tuple[Array, Array]) -> tuple[Array, Array]:
        schur = item[0] - update
        half = cholesky_factor(schur).forward(item[1].T)
        return dot(half.T, half), schur

    lower = _append_zero(lower)
    complements = lax.scan(step, jnp.zeros_like(diagonal[0]), (diagonal, lower))[1]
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
