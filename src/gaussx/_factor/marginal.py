"""A structured covariance with some rows and columns left out."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._kernels.arrays import unit_columns
from .._operators.arguments import DENSE_LIMIT, check_dense, split_indices
from .._operators.base import Sum
from .._operators.congruence import Submatrix, rescale
from .._operators.diagonal import Diagonal
from .base import Factorization, verified
from .dense import Cholesky, factor_matrix
from .inverse import inverse_of
from .table import SMALL, Terms, factor


class Marginal(Factorization):
    """K_oo, from a factorisation of all of K and of Λ_mm, where Λ = K⁻¹ and m are left out."""

    parent: Factorization
    kept: Int[Array, " r"]
    dropped: Int[Array, " m"]
    corner: Cholesky

    def expanded(self) -> Submatrix:
        return Submatrix(self.parent, self.kept)

    def _complete(self, b: Float[Array, "r k"]) -> Float[Array, "n k"]:
        """`b`, with its conditional mean in the rows left out. Λ maps that to zero there."""
        full = self.expanded().embed(b)
        fill = self.corner.apply_inverse(self.parent.apply_inverse(full)[self.dropped])
        return full.at[self.dropped].add(-fill)

    def apply_inverse(self, b: Float[Array, "r k"]) -> Float[Array, "r k"]:
        def solve(b: Array) -> Array:
            return self.parent.apply_inverse(self._complete(b))[self.kept]

        x = solve(b)  # All of K may be much worse conditioned than K_oo, so refine once.
        return x + solve(b - self.matmul(x))

    def mahalanobis(self, b: Float[Array, "r k"]) -> Float[Array, " k"]:
        return self.parent.mahalanobis(self._complete(b))

    def log_abs_det(self) -> Float[Array, ""]:
        return self.parent.log_abs_det() + self.corner.log_abs_det()

    def inverse_diagonal(self) -> Float[Array, " r"]:
        units = unit_columns(self.parent.shape[0], self.dropped, self.dtype)
        cross = self.parent.apply_inverse(units)[self.kept]
        return self.parent.inverse_diagonal()[self.kept] - self.corner.mahalanobis(cross.T)

    def describe(self) -> list[str]:
        text = f"m = {len(self.dropped):,} entries left out: m solves, and O(m³), on top of"
        return self.node(text, self.parent.describe())


class Masked(Factorization):
    """K_oo, from K with the identity in the rows and columns left out. That keeps a pattern."""

    parent: Factorization
    kept: Int[Array, " r"]

    def expanded(self) -> Submatrix:
        return Submatrix(self.parent, self.kept)

    def apply_inverse(self, b: Float[Array, "r k"]) -> Float[Array, "r k"]:
        return self.parent.apply_inverse(self.expanded().embed(b))[self.kept]

    def log_abs_det(self) -> Float[Array, ""]:
        return self.parent.log_abs_det()

    def inverse(self) -> Submatrix:
        return Submatrix(inverse_of(self.parent), self.kept)

    def describe(self) -> list[str]:
        return self.node("the rows kept of", self.parent.describe())


def _inverse_entries(F: Factorization, idx: Int[Array, " m"]) -> Float[Array, "m m"]:
    """(K⁻¹)[idx][:, idx], solving for few enough columns at a time to bound the memory."""
    size = F.shape[0]
    rounds = -(-len(idx) * size // 2**22)

    def rows(chunk: Array) -> Array:
        return F.apply_inverse(unit_columns(size, chunk, F.dtype))[idx].T

    if rounds <= 1:
        return rows(idx)
    chunks = jnp.resize(idx, (min(rounds, len(idx)), -(-len(idx) // rounds)))
    return lax.collapse(lax.map(jax.checkpoint(rows), chunks), 0, 2)[: len(idx)]


def marginal_rule(terms: Terms, definite: bool) -> Factorization | None:
    match terms:
        case [Submatrix() as op]:
            kept, size = op.shape[0], op.parent.shape[0]
        case _:
            return None
    mask = op.embed(jnp.ones((kept, 1), op.dtype))[:, 0]
    if kept > 8 * SMALL and definite and (masked := rescale(op.parent, mask)) is not None:
        parent = factor(Sum(masked, Diagonal(1 - mask, size)), True)
        return Masked(parent.ok, parent, op.idx)
    check_dense(min(kept, size - kept), f"keeping {kept:,} of {size:,} rows of this structure")
    # The dense route costs about as much then, and does not need all of K to be well conditioned.
    if size <= SMALL or kept <= min(4 * (size - kept), DENSE_LIMIT):
        return factor_matrix(op.as_matrix(), definite, "few entries are kept, so ")
    if not definite:
        return None
    parent, dropped = factor(op.parent, True), split_indices(op.idx, size)[1]
    corner = Cholesky.of(_inverse_entries(parent, dropped))
    return verified(Marginal(parent.ok & corner.ok, parent, op.idx, dropped, corner))
