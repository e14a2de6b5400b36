"""P = LᵀL + D, from a few rows of K: the preconditioner, and a control variate for traces."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..._kernels.arrays import diagonal_of, epsilon, plus_diagonal, total, unit_columns
from ..._kernels.cholesky import CholeskyFactor, cholesky_factor
from ..._kernels.products import dot, tdot
from ..._operators.base import Operator, Product, add_all
from ..._operators.congruence import Congruence
from ..._operators.diagonal import Diagonal
from ..constrained import Constrained
from ..inverse import Inverse
from .marked import bare_terms
from .updated import Updated

BLOCK = 32
"""Pivots are taken this many at a time, which turns the work into matrix products."""


class Preconditioner(eqx.Module):
    """LᵀL is a partial Cholesky factorisation of K less its diagonal terms. D is the diagonal
    that it leaves, so that includes the noise."""

    L: Float[Array, "r n"]
    D: Float[Array, " n"]
    capacitance: CholeskyFactor
    """Of I + LD⁻¹Lᵀ."""
    pivots: Int[Array, "blocks size"]
    mixing: Float[Array, "r r"]
    """L is this times the rows at the pivots."""

    @classmethod
    def of(cls, op: Operator, rank: int, key: PRNGKeyArray) -> "Preconditioner":
        size, (noise, rest) = op.shape[0], _split(op)
        if rest is None or size == 0:
            rest, rank = Diagonal(jnp.zeros((), op.dtype), size), 0
        sample, key = jax.random.split(key)
        known = _has_diagonal(rest)
        if known:
            sample, diagonal = slice(None), rest.main_diagonal()
        else:  # A few of its entries give the typical size, for one product.
            sample = jax.random.choice(sample, size, (min(size, BLOCK),), replace=False)
            diagonal = diagonal_of(rest.rows(sample)[:, sample])

        def everywhere(x: Array) -> Array:
            return x if known else jnp.full(size, x.mean())

        L, mixing, pivots = _pivoted_cholesky(rest, everywhere(abs(diagonal)), rank, key)
        whole = abs(noise + everywhere(diagonal))
        D = noise + everywhere(diagonal - (L[:, sample] ** 2).sum(0))
        # Without noise nothing is left at the pivots, so they take the share that the rest have.
        floor = epsilon(D) ** 0.5
        share = jnp.maximum(jnp.maximum(D / whole, 0).sum() / max(size, 1), floor)
        D = jnp.where(floor * whole < D, D, jnp.where(noise > 0, floor, share) * whole)
        capacitance = cholesky_factor(plus_diagonal(dot(L / D[None], L.T), 1.0))
        return cls(L, D, capacitance, pivots, mixing)

    def matmul(self, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """Px."""
        return self.D[:, None] * x + tdot(self.L, dot(self.L, x))

    def solve(self, b: Float[Array, "n k"]) -> tuple[Float[Array, "n k"], Float[Array, " k"]]:
        """P⁻¹b, and bᵀP⁻¹b as a sum of squares."""
        v = self.capacitance.solve(dot(self.L, b / self.D[:, None]))
        left = b - dot(v.T, self.L).T
        x = left / self.D[:, None]
        return x, (left * x).sum(0) + (v * v).sum(0)

    def logdet(self) -> Float[Array, ""]:
        """log det P."""
        return jnp.log(self.D).sum() + self.capacitance.logdet()

    @property
    def width(self) -> int:
        """The columns of the root [√D, Lᵀ]."""
        return sum(self.L.shape)

    def colour(self, white: Float[Array, "width k"]) -> Float[Array, "n k"]:
        """Vectors of covariance P, from white ones."""
        own, shared = jnp.split(white, [len(self.D)])
        return jnp.sqrt(self.D)[:, None] * own + dot(shared.T, self.L).T

    def control(self, op: Operator, w: Float[Array, "n m"]) -> Float[Array, ""]:
        """tr(GB̃), where G = P⁻¹ − wwᵀ/m has mean zero, and B̃ is `op` as the pivots see it.

        It is linear in `op`. Added to the probes' estimate of tr(K⁻¹ op), it cancels the part
        of the error that the pivots explain: all of it, if they span K and `op`.
        """
        (noise, rest), L, count = _split(op), self.L, w.shape[1]
        solved = dot(self.capacitance.inverse(), L / self.D[None])  # LP⁻¹
        diagonal = (1 - (L * solved).sum(0)) / self.D - (w * w).sum(1) / count
        result = (diagonal * noise).sum()
        if rest is None:
            return result
        LG = solved - dot(dot(L, w), w.T) / count
        if _has_diagonal(rest):  # Then B̃ has the true diagonal.
            result, LG = result + (diagonal * rest.main_diagonal()).sum(), LG - L * diagonal[None]
        if not len(L):
            return result
        # With A = mixingᵀL, and C the rows of `op` at the pivots p: B̃ = CᵀA + AᵀC − AᵀC[:, p]A.
        AG, pivots = dot(self.mixing.T, LG), self.pivots.ravel()
        weights = (2 * AG).at[:, pivots].add(-dot(dot(AG, L.T), self.mixing))

        @jax.checkpoint
        def block(xs: tuple[Array, Array]) -> Array:
            return (rest.rows(xs[0]) * xs[1]).sum()

        blocks = self.pivots, weights.reshape(*self.pivots.shape, len(self.D))
        return result + lax.map(block, blocks).sum()


def _split(op: Operator) -> tuple[Float[Array, " n"], Operator | None]:
    """The sum of the diagonal terms, and that of the others."""
    terms = bare_terms(op)
    noise = [term.main_diagonal() for term in terms if isinstance(term, Diagonal)]
    rest = [term for term in terms if not isinstance(term, Diagonal)]
    return total([jnp.zeros(op.shape[0], op.dtype), *noise]), add_all(rest) if rest else None


def _has_diagonal(op: Operator) -> bool:
    """Whether the diagonal costs less than a product or a solve for each entry."""

    def costly(node: object) -> bool:
        by_default = getattr(type(node), "main_diagonal", None) is Operator.main_diagonal
        return by_default or isinstance(
            node, Product | Congruence | Inverse | Constrained | Updated
        )

    return not any(map(costly, jax.tree.leaves(op, is_leaf=costly)))


def _pivoted_cholesky(
    op: Operator, diagonal: Float[Array, " n"], rank: int, key: PRNGKeyArray
) -> tuple[Float[Array, "r n"], Float[Array, "r r"], Int[Array, "blocks size"]]:
    """Pivots are drawn in proportion to the square of the diagonal that is left. The largest
    entries would all be neighbours, and so make a poor block."""
    size, dtype = len(diagonal), diagonal.dtype
    blocks = -(-min(rank, size) // BLOCK)
    width = -(-min(rank, size) // max(blocks, 1))
    rank, floor = blocks * width, epsilon(diagonal) ** (2 / 3)
    start = jnp.zeros((rank, size), dtype), jnp.zeros((rank, rank), dtype), diagonal
    if rank == 0:
        return *start[:2], jnp.zeros((0, 0), jnp.int32)

    def eliminate(carry: tuple[Array, ...], at: Array) -> tuple[tuple[Array, ...], Array]:
        L, mixing, left = carry
        noise = jax.random.gumbel(jax.random.fold_in(key, at), (size,), dtype)
        idx = lax.top_k(2 * jnp.log(jnp.maximum(left, floor * diagonal)) + noise, width)[1]
        earlier = L[:, idx].T
        rows = op.rows(idx) - dot(earlier, L)
        # Eigenvectors let a block drop the directions in which its pivots repeat each other.
        scales = jnp.where(diagonal[idx] > 0, lax.rsqrt(diagonal[idx]), 0)[None]
        values, vectors = jnp.linalg.eigh(scales.T * rows[:, idx] * scales)
        whiten = jnp.where(values > floor, lax.rsqrt(values), 0)[:, None] * vectors.T * scales
        own = unit_columns(rank, at + jnp.arange(width, dtype=at.dtype), dtype).T
        new, mixed = dot(whiten, rows), dot(whiten, own - dot(earlier, mixing))
        L, mixing = (
            lax.dynamic_update_slice_in_dim(old, part, at, 0)
            for old, part in ((L, new), (mixing, mixed))
        )
        return (L, mixing, left - (new * new).sum(0)), idx

    (L, mixing, _), pivots = lax.scan(eliminate, start, jnp.arange(0, rank, width, jnp.int32))
    return L, mixing, pivots
