"""Sparse positive definite matrices, by supernodal Cholesky."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..._kernels.arrays import nan_unless
from ..._kernels.derivatives import frozen, implicit
from ..._kernels.fields import gradient_field
from ..._kernels.indexing import take
from ..._operators.base import Operator, Symmetrised, add_all
from ..._operators.entries import entries_at
from ..._operators.kronecker import Kronecker
from ..._operators.pattern import Indices, arrange
from ..._operators.sparse import Sparse, SparseSymmetric, holds_sparse
from ..._operators.sparsify import as_sparse
from ..base import Factorization, Frozen, Root
from ..chain import ChainFactor
from ..dense import Cholesky
from ..eigenbases import has_bases
from ..inverse import Inverse
from ..roots import or_dense
from ..table import Terms, factor
from . import sweeps
from .plan import Plan, analyse

DENSE_UP_TO = 128
"""Up to this size a dense factorisation is as fast, and compiles much sooner."""


class OneTriangleError(ValueError):
    """A symmetric matrix was given by one of its triangles."""


class Supernodal(Frozen):
    """K = LLᵀ, where L is triangular in a fill-reducing order."""

    operator: Sparse
    factor: Float[Array, " stored"]
    plan: Plan = eqx.field(static=True)

    @classmethod
    def of(cls, op: Sparse) -> "Supernodal":
        plan = analyse(op.pattern, jax.default_backend() == "cpu")
        stored = sweeps.factorise(plan, frozen(op.values))
        return cls(jnp.isfinite(jnp.log(take(stored, plan.pivots)).sum()), op, stored, plan)

    def expanded(self) -> Operator:
        return self.operator

    def _solve(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return sweeps.backward(self.plan, self.factor, sweeps.forward(self.plan, self.factor, b))

    def _mahalanobis(self, b: Float[Array, "n k"]) -> Float[Array, " k"]:
        return (sweeps.forward(self.plan, self.factor, b) ** 2).sum(0)

    def _quadratic(self, x: Float[Array, "n k"]) -> Float[Array, " k"]:
        pattern = self.operator.pattern
        return (
            self.operator.values[:, None] * take(x, pattern.rows) * take(x, pattern.columns)
        ).sum(0)

    def _logdet(self) -> Float[Array, ""]:
        return -2 * jnp.log(take(self.factor, self.plan.pivots)).sum()

    def _logdet_rule(self, moving: Any) -> Float[Array, ""]:
        return (self.selected_inverse().values * moving.operator.values).sum()

    def selected_inverse(self) -> Sparse:
        """K⁻¹ on the pattern of K."""
        plan = self.plan

        def field(values: Array) -> list[Array]:
            return [sweeps.selected_inverse(plan, sweeps.factorise(plan, values))]

        values = implicit(
            lambda F: sweeps.selected_inverse(plan, F.factor),
            lambda _, G: gradient_field(field, G.operator.values)[0],
            self,
        )
        return self.operator.with_values(values)

    def inverse_diagonal(self) -> Float[Array, " n"]:
        return self.selected_inverse().main_diagonal()

    def inverse_root(self) -> Root:
        plan = self.plan

        def field(values: Array, z: Array, w: Array) -> list[Array]:
            """The gradient of Σ wᵀL⁻ᵀz."""
            stored = sweeps.factorise(plan, values)
            x, u = sweeps.backward(plan, stored, z), sweeps.forward(plan, stored, w)
            return [sweeps.root_gradient(plan, stored, z, x, u), u, x]

        def rule(_: Any, moving: tuple[Supernodal, Array]) -> Array:
            G, z = moving
            return gradient_field(field, G.operator.values, z, jnp.zeros_like(z))[2]

        def apply(z: Array) -> Array:
            return implicit(lambda at: sweeps.backward(plan, at[0].factor, at[1]), rule, (self, z))

        return Root(self.shape[0], apply)

    def root(self) -> Root:
        return or_dense(
            self, Root(self.shape[0], lambda z: self.matmul(self.inverse_root().apply(z)))
        )

    def describe(self) -> list[str]:
        return self.node(
            f"sparse Cholesky of {len(self.plan.pattern):,} entries, storing {self.plan.size:,} "
            f"numbers in panels of {len(self.plan.shapes)} shapes"
        )


def _zeros(op: Operator, rows: Indices, columns: Indices) -> Sparse:
    """Stored zeros at these positions and their mirror images."""
    pattern = arrange(np.r_[rows, columns], np.r_[columns, rows], op.shape).pattern
    return SparseSymmetric(pattern, jnp.zeros(len(pattern), op.dtype))


@entries_at.register
def _(op: Inverse, rows: Indices, columns: Indices) -> Array | None:
    F = factor(op.operator, False)
    if isinstance(F, Supernodal | ChainFactor) and (sparse := as_sparse(F.expanded())):
        wider = sparse.symmetrised().plus(_zeros(F, rows, columns))
        F = (
            F
            if isinstance(F, Supernodal) and wider.pattern == sparse.pattern
            else Supernodal.of(wider)
        )
        entries = F.selected_inverse().at(rows, columns)
    elif isinstance(F, Cholesky):
        entries = F.inverse_matrix()[rows, columns]
    else:
        entries = (inverse := F.inverse()) and entries_at(inverse, rows, columns)
    return None if entries is None else nan_unless(F.ok, entries)


@entries_at.register
def _(op: Factorization, rows: Indices, columns: Indices) -> Array | None:
    return entries_at(op.expanded(), rows, columns)


def _check_both_triangles(parts: list[Operator]) -> None:
    """Raise if the sparse terms that are not symmetric all lie on one side of the diagonal."""
    patterns = [part.pattern for part in parts if isinstance(part, Sparse)]
    above = any((pattern.rows < pattern.columns).any() for pattern in patterns)
    below = any((pattern.rows > pattern.columns).any() for pattern in patterns)
    if above != below:
        raise OneTriangleError(
            f"This sparse matrix must be symmetric, but only its {'upper' if above else 'lower'} "
            "triangle is stored. Give both: for a SciPy matrix T, that is "
            "T + T.T - scipy.sparse.diags_array(T.diagonal())."
        )


def _suits_eigenvectors(terms: Terms) -> bool:
    """Whether these are Kronecker terms with factors so small that they are best made dense."""
    factors = [f for term in terms if isinstance(term, Kronecker) for f in term.factors]
    return 0 < max((f.shape[0] for f in factors), default=0) <= 1024 and has_bases(terms)


def sparse_rule(terms: Terms, definite: bool) -> Factorization | None:
    if not definite or not holds_sparse(terms) or _suits_eigenvectors(terms):
        return None
    if (
        given := as_sparse(
            add_all([t.operator if isinstance(t, Symmetrised) else t for t in terms])
        )
    ) is None:
        return None
    _check_both_triangles([t.operator for t in terms if isinstance(t, Symmetrised)])
    if given.shape[0] <= DENSE_UP_TO:
        return Cholesky.of(given.as_matrix(), "small, so ")
    return Supernodal.of(given.symmetrised())
