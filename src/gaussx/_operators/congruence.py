"""The covariance of a linear map of a Gaussian: A K Aᵀ, and submatrices of K."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._kernels.arrays import nonnegative
from .._kernels.indexing import take
from .._kernels.products import TINY
from .alias import Alias
from .arguments import check_dense
from .base import PSD, SYMMETRIC, Operator, Product, Scaled, Sum, Symmetrised, Tags, add_all
from .block import Block
from .block_diag import BlockDiag
from .dense import Dense, scale_rows
from .diagonal import Diagonal
from .entries import sandwich_diagonal
from .low_rank import Outer
from .method import method_of
from .normalise import diagonal, expand, is_dense, normalise, simplify
from .sparse import Sparse
from .sparsify import as_sparse
from .weighted import Weighted


class Selection(Operator):
    """The rows of the identity at `idx`, or their transpose."""

    idx: Int[Array, " r"]
    size: int = eqx.field(static=True)
    transposed: bool = eqx.field(static=True, default=False)

    @property
    def shape(self) -> tuple[int, int]:
        count = self.idx.shape[-1]
        return (self.size, count) if self.transposed else (count, self.size)

    def matmul(self, x: Float[Array, "m k"]) -> Float[Array, "n k"]:
        if self.transposed:
            return jnp.zeros((self.size, x.shape[1]), x.dtype).at[self.idx].add(x)
        return x[self.idx]

    def transpose(self) -> Operator:
        return Selection(self.idx, self.size, not self.transposed)


class Submatrix(Operator):
    """The rows and columns of `parent` at the distinct indices `idx`."""

    parent: Operator
    idx: Int[Array, " r"]
    template = "submatrix({}, at={})"

    @property
    def shape(self) -> tuple[int, int]:
        return self.idx.shape[-1], self.idx.shape[-1]

    @property
    def tags(self) -> Tags:
        return self.parent.tags & PSD

    def embed(self, x: Float[Array, "r k"]) -> Float[Array, "n k"]:
        """`x` at the rows `idx`, and zeros at the others."""
        return Selection(self.idx, self.parent.shape[0], transposed=True).matmul(x)

    def matmul(self, x: Float[Array, "r k"]) -> Float[Array, "r k"]:
        return self.parent.matmul(self.embed(x))[self.idx]

    def transpose(self) -> Operator:
        return Submatrix(self.parent.T, self.idx)

    def as_matrix(self) -> Float[Array, "r r"]:
        return self.parent.entries(self.idx, self.idx)

    def main_diagonal(self) -> Float[Array, " r"]:
        return self.parent.main_diagonal()[self.idx]

    def entries(self, rows: Int[Array, " a"], columns: Int[Array, " b"]) -> Float[Array, "a b"]:
        return self.parent.entries(self.idx[rows], self.idx[columns])

    def terms(self) -> list[Operator] | None:
        if self.shape[0] <= min(TINY, self.parent.shape[0] // 2):
            # The parent may know its entries more accurately than its terms do.
            return [Dense(self.as_matrix())]
        parent = self.parent
        if isinstance(parent, Scaled):  # Cut first, so that the scalar meets no masked NaN.
            return [Scaled(Submatrix(parent.operator, self.idx), parent.scalar)]
        parts = parent.terms() or expand(parent)
        if len(parts) > 1 or type(parts[0]) is not type(parent):
            return [Submatrix(part, self.idx) for part in parts]  # `merged` joins them again.
        own = parent.submatrix(self.idx)
        return None if own is None else [own]

    def scaled(self, scalar: Float[Array, ""]) -> Operator:
        return Submatrix(self.parent.scaled(scalar), self.idx)

    def merged(self, other: Operator) -> Operator | None:
        if isinstance(other, Submatrix) and other.idx is self.idx:
            return Submatrix(Sum(self.parent, other.parent), self.idx)
        if not isinstance(other, Diagonal):
            return None
        size, values = self.parent.shape[0], other.values
        if not other.is_scalar:
            values = jnp.full(size, abs(values).max(initial=0)).at[self.idx].set(values)
        return Submatrix(Sum(self.parent, Diagonal(values, size)), self.idx)

    def symmetric_part(self) -> Operator:
        return Submatrix(self.parent.symmetric_part(), self.idx)

    def submatrix(self, idx: Int[Array, " a"]) -> Operator:
        return Submatrix(self.parent, self.idx[idx])


def restrict(op: Operator, idx: Int[Array, " r"]) -> Operator:
    """The rows and columns of `op` at `idx`, cut out now if its structure allows."""

    def cut(op: Operator) -> Operator | None:
        if (own := op.submatrix(idx)) is not None:
            return own
        if isinstance(op, Scaled):
            inner = cut(op.operator)
            return inner and inner.scaled(op.scalar)
        parts = [cut(term) for term in op.terms() or []]
        return add_all([part for part in parts if part]) if parts and all(parts) else None

    part = cut(op) or Submatrix(op, idx)
    return simplify(part) if isinstance(part, Sum) and is_dense(part) else part


def rescale(op: Operator, scales: Float[Array, " n"], densify: bool = False) -> Operator | None:
    """diag(scales) · op · diag(scales), if that keeps the structure. A zero scale removes NaNs.

    With `densify`, each part whose structure cannot be kept becomes dense, within the limit.
    """

    def by_blocks(op: BlockDiag | Block) -> Operator | None:
        failed: list[Operator] = []

        def block(op: Operator, scales: Array) -> Operator:
            part = rescale(op, scales, densify)
            failed.extend([] if part else [op])
            return part or op

        pieces = op.split(scales)
        if isinstance(op, BlockDiag):
            result = op.map_blocks(block, pieces)
        else:
            sides = [Diagonal(piece) for piece in pieces]
            result = op.map(
                lambda i, j, b: block(b, pieces[i]) if i == j else sides[i] @ b @ sides[j]
            )
        return None if failed else result

    if isinstance(op, Scaled):
        inner = rescale(op.operator, scales, densify)
        return inner and inner.scaled(op.scalar)
    if (isinstance(op, BlockDiag) and op.is_square_by_block) or (
        isinstance(op, Block) and op.heights == op.widths
    ):
        return by_blocks(op)
    if (own := op.rescaled(scales)) is not None:
        return own
    if parts := [rescale(term, scales, densify) for term in op.terms() or []]:
        return add_all([part for part in parts if part]) if all(parts) else None
    if method_of(op) is not None:
        return Weighted(op, scales)
    if not densify:
        return None
    check_dense(
        op.shape[0], f"a {type(op).__name__} with a traced `mask`", "A NumPy mask keeps it. "
    )
    return Dense(op.as_matrix()).rescaled(scales)


class Congruence(Alias):
    """A K Aᵀ, for a symmetric K."""

    A: Operator
    K: Operator
    template = "mapped({1}, by={0})"

    @property
    def shape(self) -> tuple[int, int]:
        return self.A.shape[0], self.A.shape[0]

    @property
    def tags(self) -> Tags:
        return SYMMETRIC | (self.K.tags & PSD)

    def expanded(self) -> Operator:
        return Product(self.A, self.K, self.A.T)

    def transpose(self) -> Operator:
        return self

    def symmetric_part(self) -> Operator:
        return self

    def main_diagonal(self) -> Float[Array, " n"]:
        if isinstance(A := simplify(self.A), Dense):
            columns = A.as_matrix().T
            variance = (columns * self.K.matmul(columns)).sum(0)
            if not self.tags >= PSD:
                return variance
            # Round-off can take a variance below zero only along a direction that K pins down.
            scale = abs(columns).sum(0) ** 2 * abs(self.K.main_diagonal()).max(initial=0)
            return nonnegative(variance, scale)
        if isinstance(A, Diagonal):
            return A.values**2 * self.K.main_diagonal()
        if isinstance(A, Sparse) and (variance := sandwich_diagonal(A, self.K)) is not None:
            if not self.tags >= PSD:
                return variance
            scale = A.with_values(abs(A.values)) @ jnp.sqrt(abs(self.K.main_diagonal()))
            return nonnegative(variance, scale**2)
        return diagonal(self.expanded())

    def scaled(self, scalar: Float[Array, ""]) -> Operator:
        return type(self)(self.A, self.K.scaled(scalar))

    def rescaled(self, scales: Float[Array, " n"]) -> Operator | None:
        if not isinstance(self.A, Sparse):
            return None
        values = scale_rows(take(scales, self.A.pattern.rows), self.A.values)
        return type(self)(Sparse(self.A.pattern, values), self.K)

    def submatrix(self, idx: Int[Array, " r"]) -> Operator:
        A = simplify(self.A)
        return (
            Congruence(Dense(A.as_matrix()[idx]), self.K) if is_dense(A) else Submatrix(self, idx)
        )

    def terms(self) -> list[Operator] | None:
        match A := simplify(self.A):
            case Sparse() if len(parts := normalise(self.K)) > 1:
                return [Congruence(A, part) for part in parts]
            case Sparse() if isinstance(K := simplify(self.K), Outer) and K.V is None:
                return [Outer(A.matmul(K.U), K.core)]
            case Sparse() if not is_dense(self.K):
                K = as_sparse(self.K)  # If there is none, K may have a sparse inverse.
                return K and [A.times(K).times(A.transpose()).symmetrised()]
            case Dense() if A.shape[0] > A.shape[1]:
                K = simplify(self.K)
                core = K.main_diagonal() if isinstance(K, Diagonal) else K.as_matrix()
                return [Outer(A.as_matrix(), core)]
            case Diagonal() if A.is_scalar:
                return [self.K.scaled(A.values**2)]
            case Diagonal() if rescaled := rescale(self.K, A.values):
                return [rescaled]
        return [Symmetrised(self.expanded())]


class Spread(Congruence):
    """A K Aᵀ for a covariance K, which a rule may therefore invert."""

    def terms(self) -> list[Operator] | None:
        if isinstance(A := simplify(self.A), Sparse) and as_sparse(self.K):
            across, down = (
                (np.bincount(x) ** 2).sum() for x in (A.pattern.rows, A.pattern.columns)
            )
            if down > 8 * across + 2**18:  # Rows share columns, as those of a group do.
                return None
        return super().terms()
