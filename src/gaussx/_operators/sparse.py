"""Sparse matrices with a fixed pattern."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Float, Int

from .._kernels.indexing import add_at, collect, take
from .arguments import ArrayLike, find_part, is_sparse_matrix, numeric, shaped, unbatched
from .base import SYMMETRIC, Operator, Symmetrised, Tags
from .dense import scale_rows
from .diagonal import Diagonal
from .pattern import Indices, Layout, Pattern, arrange, diagonal_pattern, product, union


class Sparse(Operator):
    """A matrix with traced values at fixed positions. It may be rectangular.

    Args:
        pattern: The `pattern` of another `Sparse`, or coordinates `(rows, columns)`, or a SciPy
            or JAX sparse matrix, of which only the positions are read. Coordinates may come in
            any order, and repeated ones add. They cannot be traced.
        values: One for each position, in the same order.
        shape: Needed with coordinates, unless the matrix is the smallest square that holds them.

    Attributes:
        pattern: Has `rows` and `columns`, distinct and sorted by row. It is static, and an equal
            one does not recompile.
        values: The entries, in that order.

    Give both triangles of a symmetric matrix. A product with a vector costs one operation for
    each entry. A factorisation costs about n on chains, n^1.5 on 2-D meshes and n² on 3-D ones.

    Example:
        >>> op = gaussx.Sparse(([0, 1, 1, 0, 0], [0, 1, 0, 1, 0]), [1, 2, -1, -1, 1])
        >>> print(op.as_matrix())
        [[ 2. -1.]
         [-1.  2.]]
    """

    values: Float[Array, " entries"]
    pattern: Pattern = eqx.field(static=True)

    def __init__(self, pattern: Any, values: ArrayLike, shape: tuple[int, int] | None = None):
        layout = pattern if isinstance(pattern, Layout) else _read(pattern, shape)
        self.pattern, slots = layout
        values = shaped(values, "values", (len(self.pattern if slots is None else slots),))
        self.values = values if slots is None else collect(len(self.pattern), slots, values)

    @staticmethod
    def from_scipy(matrix: Any) -> "Sparse":
        """A SciPy sparse matrix in any format. Zeros that it stores stay in the pattern.

        Example:
            >>> import scipy.sparse
            >>> gaussx.Sparse.from_scipy(scipy.sparse.eye_array(1000, 3)).pattern
            Pattern(shape=(1000, 3), entries=3)
        """
        if not hasattr(matrix, "tocsr") or matrix.ndim != 2:
            raise TypeError(
                f"`matrix` must be a 2-D SciPy sparse matrix, got {type(matrix).__name__}."
            )
        matrix = matrix.tocsr(copy=True)
        matrix.sum_duplicates()
        return Sparse(matrix, matrix.data)

    @staticmethod
    def from_bcoo(matrix: Any) -> "Sparse":
        """A `jax.experimental.sparse.BCOO` matrix. Its data may be traced, but not its indices.

        Example:
            >>> from jax.experimental.sparse import BCOO
            >>> print(gaussx.Sparse.from_bcoo(BCOO.fromdense(jnp.eye(2))).values)
            [1. 1.]
        """
        return Sparse(matrix, matrix.data[_stored(matrix)])

    @property
    def shape(self) -> tuple[int, int]:
        unbatched(self.values, 1)
        return self.pattern.shape

    @property
    def template(self) -> str:
        return f"Sparse({{}}, shape={self.pattern.shape})"

    def with_values(self, values: Float[Array, " entries"]) -> "Sparse":
        return type(self)(self.pattern, values)

    def at(self, rows: Indices, columns: Indices) -> Float[Array, " m"]:
        """The entry at each of these host coordinates."""
        return take(jnp.pad(self.values, (0, 1)), self.pattern.find(rows, columns))

    def _apply(self, size: int, to: Indices, source: Indices, x: Array) -> Array:
        if x.shape[1] == 1:  # XLA's loops are faster without a trailing axis.
            return collect(size, to, self.values * take(x[:, 0], source))[:, None]
        return collect(size, to, self.values[:, None] * take(x, source))

    def matmul(self, x: Float[Array, "m k"]) -> Float[Array, "n k"]:
        return self._apply(self.shape[0], self.pattern.rows, self.pattern.columns, x)

    def transpose_matmul(self, x: Float[Array, "n k"]) -> Float[Array, "m k"]:
        return self._apply(self.shape[1], self.pattern.columns, self.pattern.rows, x)

    def transpose(self) -> "Sparse":
        return Sparse(self.pattern.transposed, self.values)

    def as_matrix(self) -> Float[Array, "n m"]:
        return (
            jnp.zeros(self.shape, self.dtype)
            .at[self.pattern.rows, self.pattern.columns]
            .add(self.values)
        )

    def main_diagonal(self) -> Float[Array, " n"]:
        return self.at(*[np.arange(min(self.shape))] * 2)

    def scaled(self, scalar: Float[Array, ""]) -> "Sparse":
        return self.with_values(scalar * self.values)

    def plus(self, other: "Sparse") -> "Sparse":
        """self + other."""
        cls = type(self) if type(self) is type(other) else Sparse
        if self.pattern == other.pattern:
            return cls(self.pattern, self.values + other.values)
        pattern, slots = layout = union(self.pattern, other.pattern)
        for whole, part, cut in (
            (self, other, slice(len(self.pattern), None)),
            (other, self, slice(len(self.pattern))),
        ):
            if pattern == whole.pattern and slots is not None:
                values = whole.values.astype(jnp.result_type(whole.values, part.values))
                return cls(whole.pattern, add_at(values, slots[cut], part.values))
        return cls(layout, jnp.concatenate([self.values, other.values]))

    def times(self, other: "Sparse") -> "Sparse":
        """self @ other."""
        left, right, layout = product(self.pattern, other.pattern)
        return Sparse(layout, take(self.values, left) * take(other.values, right))

    def merged(self, other: Operator) -> Operator | None:
        other = sparse_diagonal(other) if isinstance(other, Diagonal) else other
        return self.plus(other) if isinstance(other, Sparse) else None

    def symmetrised(self) -> "SparseSymmetric":
        """(self + selfᵀ)/2, on the union of their patterns."""
        pattern, slots = self.pattern.transposed
        if pattern == self.pattern and slots is not None:
            return SparseSymmetric(self.pattern, 0.5 * (self.values + take(self.values, slots)))
        both = self.plus(self.transpose())
        return SparseSymmetric(both.pattern, 0.5 * both.values)

    def symmetric_part(self) -> Operator:
        # Left unevaluated, the factorisation can still tell that only one triangle was given.
        mirrored = self.pattern.transposed.pattern == self.pattern
        return self.symmetrised() if mirrored else Symmetrised(self)

    def rescaled(self, scales: Float[Array, " n"]) -> Operator:
        both = take(scales, self.pattern.rows) * take(scales, self.pattern.columns)
        return self.with_values(scale_rows(both, self.values))


class SparseSymmetric(Sparse):
    """A sparse matrix whose pattern and values are symmetric by construction."""

    def __init__(self, pattern: Pattern | Layout, values: Float[Array, " entries"]):
        super().__init__(pattern, values)

    @property
    def tags(self) -> Tags:
        return SYMMETRIC

    def transpose(self) -> Sparse:
        return self

    def symmetrised(self) -> "SparseSymmetric":
        return self

    def symmetric_part(self) -> Operator:
        return self


def sparse_diagonal(op: Diagonal) -> SparseSymmetric:
    return SparseSymmetric(diagonal_pattern(op.size), op.main_diagonal())


def from_library(x: Any) -> Sparse | None:
    """`x` as a `Sparse`, if it is a sparse matrix from SciPy or JAX."""
    if not is_sparse_matrix(x):
        return None
    if hasattr(x, "tocsr"):
        return Sparse.from_scipy(x)
    return Sparse.from_bcoo(x.to_bcoo() if hasattr(x, "indptr") else x)


def holds_sparse(op: Any) -> bool:
    """Whether any part of `op` is a `Sparse`."""
    return find_part(op, Sparse) is not None


def _on_host(indices: Any, name: str) -> Int[np.ndarray, "..."]:
    indices = numeric(indices, name)
    if isinstance(indices, Tracer):
        raise TypeError(
            f"The {name} of a sparse matrix cannot be traced. Compute them with NumPy, or build "
            "the gaussx.Sparse outside jit and pass that in."
        )
    if indices.dtype.kind not in "iu" and indices.size:
        raise TypeError(f"`{name}` must hold integers, got dtype {indices.dtype}.")
    return np.asarray(indices).astype(np.int64)


def _stored(bcoo: Any) -> Indices:
    """The entries of a BCOO matrix that are not padding."""
    if getattr(bcoo, "n_sparse", None) != 2 or bcoo.ndim != 2 or hasattr(bcoo, "indptr"):
        raise ValueError(f"Expected a BCOO matrix with two sparse axes and no others, got {bcoo}.")
    return np.flatnonzero((_on_host(bcoo.indices, "indices") < bcoo.shape).all(1))


def _read(pattern: Any, shape: tuple[int, int] | None) -> Layout:
    if isinstance(pattern, Pattern) or is_sparse_matrix(pattern):
        if shape is not None and tuple(shape) != pattern.shape:
            raise ValueError(f"`shape` is {shape}, but `pattern` has shape {pattern.shape}.")
        shape = pattern.shape
    if isinstance(pattern, Pattern):
        return Layout(pattern, None)
    if hasattr(pattern, "tocoo"):
        pattern = pattern.tocoo().coords
    elif hasattr(pattern, "n_sparse"):
        pattern = _on_host(pattern.indices, "indices")[_stored(pattern)].T
    elif not isinstance(pattern, tuple | list) or len(pattern) != 2:
        raise TypeError(
            "`pattern` must be a pair (rows, columns), a sparse matrix or another Sparse's "
            f"`pattern`, got {type(pattern).__name__}."
        )
    rows, columns = map(_on_host, pattern, ("rows", "columns"))
    if rows.ndim != 1 or rows.shape != columns.shape:
        raise ValueError(
            "`rows` and `columns` must be vectors of one length, "
            f"got {rows.shape} and {columns.shape}."
        )
    if shape is None:
        size = 1 + max(rows.max(initial=-1), columns.max(initial=-1))
        shape = size, size
    for name, indices, size in zip(("rows", "columns"), (rows, columns), shape, strict=True):
        if (outside := indices[(indices < 0) | (indices >= size)]).size:
            raise ValueError(f"`{name}` holds {outside[0]}, which is out of range for size {size}.")
    return arrange(rows, columns, shape)
