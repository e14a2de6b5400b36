"""The operator base class, and the sums, scalings and products that its arithmetic builds."""

import abc
import math
from collections.abc import Callable
from functools import lru_cache, reduce, singledispatch
from itertools import pairwise
from typing import Any, NoReturn, overload

import jax
import jax.numpy as jnp
import lineax as lx
import wadler_lindig as wl
from jax import lax
from jaxtyping import Array, Float, Int

from .._kernels.arrays import sym, total, unit_columns
from .._kernels.devices import on_any_mesh
from .arguments import ArrayLike, check_dense, float_type, is_sparse_matrix, shaped
from .notation import notation

Tags = frozenset[object]
OperatorLike = lx.AbstractLinearOperator | ArrayLike

SYMMETRIC: Tags = frozenset({lx.symmetric_tag})
PSD: Tags = SYMMETRIC | {lx.positive_semidefinite_tag}
LOWER: Tags = frozenset({lx.lower_triangular_tag})
UPPER: Tags = frozenset({lx.upper_triangular_tag})
DIAGONAL: Tags = SYMMETRIC | LOWER | UPPER | {lx.diagonal_tag, lx.tridiagonal_tag}


class Operator(lx.AbstractLinearOperator):
    """A matrix described by its structure. It is a lineax operator and a pytree.

    A subclass gives `shape`, `matmul` and `transpose`. Every other method has a default
    that is right, and may be overridden by one that is faster or keeps more structure.

    Example:
        >>> class Reversal(gaussx.Operator):
        ...     weight: jax.Array
        ...     shape = (3, 3)
        ...     def matmul(self, x):
        ...         return self.weight * x[::-1]
        ...     def transpose(self):
        ...         return self
        >>> print(gaussx.solve(Reversal(jnp.array(2.0)), [2, 4, 6]))
        [3. 2. 1.]
    """

    __array_ufunc__ = None  # NumPy then leaves `array + op` and `array @ op` to us.
    __pandas_priority__ = 5000  # Likewise pandas.
    # Equinox's own hook, which turns bound methods into pytrees, more than doubles the time
    # that it takes to build an operator.
    __getattribute__ = object.__getattribute__

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]:
        """Rows and columns."""

    @abc.abstractmethod
    def matmul(self, x: Float[Array, "m k"]) -> Float[Array, "n k"]:
        """The product with a matrix."""

    @abc.abstractmethod
    def transpose(self) -> "Operator":
        """The transpose."""

    @property
    def tags(self) -> Tags:
        """The lineax tags that hold whatever the values are."""
        return frozenset()

    @property
    def dtype(self) -> jnp.dtype:
        """The common type of the float leaves."""
        return float_type(self)

    @property
    def T(self) -> "Operator":
        """The transpose."""
        return self.transpose()

    def as_matrix(self) -> Float[Array, "n m"]:
        """The dense matrix, at any size."""
        rows, columns = self.shape
        if rows < columns:
            return self.T.matmul(jnp.eye(rows, dtype=self.dtype)).T
        return self.matmul(jnp.eye(columns, dtype=self.dtype))

    def main_diagonal(self) -> Float[Array, " n"]:
        """The diagonal. By default it takes one product per entry."""
        return self.diagonal_by_columns(self.matmul)

    def transpose_matmul(self, x: Float[Array, "n k"]) -> Float[Array, "m k"]:
        """The product of the transpose with a matrix."""
        return self.T.matmul(x)

    def rows(self, idx: Int[Array, " r"]) -> Float[Array, "r m"]:
        """Those rows, dense."""
        return self.transpose_matmul(unit_columns(self.shape[0], idx, self.dtype)).T

    def entries(self, rows: Int[Array, " r"], columns: Int[Array, " c"]) -> Float[Array, "r c"]:
        """The dense submatrix at those rows and columns."""
        if len(rows) <= len(columns):
            return self.rows(rows)[:, columns]
        return self.T.rows(columns)[:, rows].T

    def terms(self) -> "list[Operator] | None":
        """Simpler operators that add up to this one, if there are any."""
        return None

    def scaled(self, scalar: Float[Array, ""]) -> "Operator":
        """scalar · self, of the same class if that can absorb a scalar."""
        return Scaled(self, scalar)

    def merged(self, other: "Operator") -> "Operator | None":
        """self + other as one term, if this structure can absorb `other`."""
        return None

    def symmetric_part(self) -> "Operator":
        """(self + selfᵀ)/2."""
        return self if self.tags >= SYMMETRIC else Symmetrised(self)

    def submatrix(self, idx: Int[Array, " r"]) -> "Operator | None":
        """The rows and columns at the distinct `idx`, if that keeps the structure."""
        return None

    def rescaled(self, scales: Float[Array, " n"]) -> "Operator | None":
        """diag(scales) · self · diag(scales), if that keeps the structure."""
        return None

    def conditioned(
        self, seen: Int[Array, " m"], rest: Int[Array, " r"], values: Float[Array, "m 1"]
    ) -> "tuple[Float[Array, 'r 1'], Operator] | None":
        """The mean and covariance at `rest` given the values at `seen`, if it has its own way."""
        return None

    def updated(
        self, H: "Operator", R: "Operator", residual: Float[Array, "m 1"]
    ) -> "tuple[Float[Array, 'n 1'], Operator] | None":
        """The mean's shift and the covariance after seeing Hx + ε, if it has its own way."""
        return None

    def inverted(self) -> "Operator | None":
        """K, if this operator stands for K⁻¹. Rules use K then, and never invert it."""
        return None

    def diagonal_by_columns(self, matmul: Callable[[Array], Array]) -> Float[Array, " n"]:
        """The diagonal of a map of this shape, from a few of its columns at a time."""
        size, dtype = min(self.shape), self.dtype
        check_dense(size, f"a diagonal or trace of this {type(self).__name__}")
        width = max(1, min(128, size // 2))

        def chunk(start: Array) -> Array:
            idx = jnp.minimum(start + jnp.arange(width), size - 1)
            return matmul(unit_columns(self.shape[1], idx, dtype))[idx, jnp.arange(width)]

        if size == 0:
            return jnp.zeros(0, dtype)
        return lax.map(jax.checkpoint(chunk), jnp.arange(0, size, width)).ravel()[:size]

    def mv(self, vector: Any) -> Float[Array, " n"]:
        """The product with a vector."""
        return self @ shaped(vector, "vector", (self.shape[1],))

    def in_structure(self) -> jax.ShapeDtypeStruct:
        return _vector(self.shape[1], self.dtype)

    def out_structure(self) -> jax.ShapeDtypeStruct:
        return _vector(self.shape[0], self.dtype)

    def __repr__(self) -> str:
        return notation(self)

    def __pdoc__(self, **_: Any) -> wl.AbstractDoc:
        """How Equinox prints an operator that is part of a module."""
        return wl.TextDoc(notation(self))

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("An operator is not an array. Use @ for products, or op.as_matrix().")

    def __add__(self, other: OperatorLike) -> "Operator":
        return Sum(self, _summand(other))

    def __radd__(self, other: OperatorLike) -> "Operator":
        return self if type(other) is int and other == 0 else Sum(_summand(other), self)

    def __sub__(self, other: OperatorLike) -> "Operator":
        return Sum(self, -_summand(other))

    def __rsub__(self, other: OperatorLike) -> "Operator":
        return Sum(_summand(other), -self)

    def __mul__(self, other: ArrayLike) -> "Operator":
        return Scaled(self, shaped(other, "an operator's multiplier", ()))

    def __rmul__(self, other: ArrayLike) -> "Operator":
        return self * other

    def __truediv__(self, other: ArrayLike) -> "Operator":
        return self * (1 / shaped(other, "an operator's divisor", ()))

    def __neg__(self) -> "Operator":
        return self * -1.0

    @overload
    def __matmul__(self, other: lx.AbstractLinearOperator) -> "Operator": ...
    @overload
    def __matmul__(self, other: ArrayLike) -> Array: ...
    def __matmul__(self, other: OperatorLike) -> "Operator | Array":  # pyright: ignore[reportIncompatibleMethodOverride]
        if isinstance(other, lx.AbstractLinearOperator) or is_sparse_matrix(other):
            return Product(self, as_operator(other))
        x = shaped(other, "the right side of @", (self.shape[1],), (self.shape[1], "k"))
        return _product(self, x)

    def __rmatmul__(self, other: ArrayLike) -> Array:
        x = shaped(other, "the left side of @", (self.shape[0],), ("k", self.shape[0]))
        return _product(self.T, x.T).T


@lru_cache(maxsize=256)
def _vector(size: int, dtype: jnp.dtype) -> jax.ShapeDtypeStruct:
    """lineax asks for these whenever an operator is built, and they are slow to make."""
    return jax.ShapeDtypeStruct((size,), dtype)


@jax.jit
@on_any_mesh
def _product(op: Operator, x: Array) -> Array:
    x = x.astype(float_type((op, x)))
    return op.matmul(x[:, None])[:, 0] if x.ndim == 1 else op.matmul(x)


@singledispatch
def as_operator(op: Any, name: str = "op") -> Operator:
    """`op` as a gaussx operator. `adapters` registers every case, since it needs them all."""
    raise NotImplementedError


def as_square(op: Any, name: str, size: int | None = None) -> Operator:
    """`op` as a square operator, of the given size if there is one."""
    op = as_operator(op, name)
    if op.shape[0] != op.shape[1] or size not in (None, op.shape[0]):
        expected = "square" if size is None else f"{size}×{size}"
        raise ValueError(f"`{name}` must be {expected}, got shape {op.shape}.")
    return op


def _summand(other: Any) -> Operator:
    if isinstance(other, int | float) or getattr(other, "ndim", 2) < 2:
        raise ValueError(
            "Only a matrix can be added to an operator. For op + d·I or op + diag(d), "
            "use gaussx.add_diagonal(op, d)."
        )
    return as_operator(other, "the other side of the sum")


def shared_tags(*parts: Operator) -> Tags:
    """The tags that all of `parts` have."""
    return frozenset.intersection(*(part.tags for part in parts))


class Sum(Operator):
    """parts[0] + parts[1] + …"""

    parts: tuple[Operator, ...]
    template = " + "

    def __init__(self, *parts: Operator):
        if len({part.shape for part in parts}) > 1:
            shapes = " and ".join(str(part.shape) for part in parts)
            raise ValueError(f"Operators in a sum must have one shape, got {shapes}.")
        self.parts = tuple(q for p in parts for q in (p.parts if isinstance(p, Sum) else [p]))

    @property
    def shape(self) -> tuple[int, int]:
        return self.parts[0].shape

    @property
    def tags(self) -> Tags:
        return shared_tags(*self.parts) - {lx.unit_diagonal_tag}

    def matmul(self, x: Float[Array, "m k"]) -> Float[Array, "n k"]:
        return total(part.matmul(x) for part in self.parts)

    def transpose(self) -> Operator:
        return Sum(*(part.T for part in self.parts))

    def as_matrix(self) -> Float[Array, "n m"]:
        return total(part.as_matrix().astype(self.dtype) for part in self.parts)

    def main_diagonal(self) -> Float[Array, " n"]:
        return total(part.main_diagonal() for part in self.parts)

    def rows(self, idx: Int[Array, " r"]) -> Float[Array, "r m"]:
        return total(part.rows(idx) for part in self.parts)

    def entries(self, rows: Int[Array, " r"], columns: Int[Array, " c"]) -> Float[Array, "r c"]:
        return total(part.entries(rows, columns) for part in self.parts)

    def terms(self) -> list[Operator]:
        return list(self.parts)

    def symmetric_part(self) -> Operator:
        return Sum(*(part.symmetric_part() for part in self.parts))


def add_all(terms: list[Operator]) -> Operator:
    """The sum of one or more terms."""
    return terms[0] if len(terms) == 1 else Sum(*terms)


class Scaled(Operator):
    """scalar · operator."""

    operator: Operator
    scalar: Float[Array, ""]
    template = " * "

    @property
    def shape(self) -> tuple[int, int]:
        return self.operator.shape

    @property
    def tags(self) -> Tags:
        return self.operator.tags & DIAGONAL

    def matmul(self, x: Float[Array, "m k"]) -> Float[Array, "n k"]:
        return self.scalar * self.operator.matmul(x)

    def transpose(self) -> Operator:
        return Scaled(self.operator.T, self.scalar)

    def as_matrix(self) -> Float[Array, "n m"]:
        return self.scalar * self.operator.as_matrix().astype(self.dtype)

    def main_diagonal(self) -> Float[Array, " n"]:
        return self.scalar * self.operator.main_diagonal()

    def rows(self, idx: Int[Array, " r"]) -> Float[Array, "r m"]:
        return self.scalar * self.operator.rows(idx)

    def entries(self, rows: Int[Array, " r"], columns: Int[Array, " c"]) -> Float[Array, "r c"]:
        return self.scalar * self.operator.entries(rows, columns)

    def scaled(self, scalar: Float[Array, ""]) -> Operator:
        return Scaled(self.operator, self.scalar * scalar)

    def symmetric_part(self) -> Operator:
        return Scaled(self.operator.symmetric_part(), self.scalar)

    def inverted(self) -> Operator | None:
        inner = self.operator.inverted()
        return None if inner is None else Scaled(inner, 1 / self.scalar)

    def __mul__(self, other: ArrayLike) -> Operator:
        return self.scaled(shaped(other, "an operator's multiplier", ()))


class Product(Operator):
    """factors[0] @ factors[1] @ …"""

    factors: tuple[Operator, ...]
    template = " @ "

    def __init__(self, *factors: Operator):
        if any(a.shape[1] != b.shape[0] for a, b in pairwise(factors)):
            shapes = " @ ".join(str(factor.shape) for factor in factors)
            raise ValueError(f"Operators in a product must have matching sizes, got {shapes}.")
        self.factors = tuple(
            g for f in factors for g in (f.factors if isinstance(f, Product) else [f])
        )

    @property
    def shape(self) -> tuple[int, int]:
        return self.factors[0].shape[0], self.factors[-1].shape[1]

    @property
    def tags(self) -> Tags:
        shared = shared_tags(*self.factors)
        return DIAGONAL if shared >= DIAGONAL else shared & (LOWER | UPPER)

    def matmul(self, x: Float[Array, "m k"]) -> Float[Array, "n k"]:
        return reduce(lambda x, factor: factor.matmul(x), reversed(self.factors), x)

    def transpose(self) -> Operator:
        return Product(*(factor.T for factor in reversed(self.factors)))

    def as_matrix(self) -> Float[Array, "n m"]:
        *left, last = self.factors
        if left and self.shape[0] < self.shape[1]:
            return self.T.as_matrix().T
        return reduce(
            lambda x, factor: factor.matmul(x), reversed(left), last.as_matrix().astype(self.dtype)
        )

    def halves(self) -> tuple[Operator, Operator]:
        """The product as left @ right, cut where it is narrowest."""
        cut = min(range(1, len(self.factors)), key=lambda i: self.factors[i].shape[0])
        return Product(*self.factors[:cut]), Product(*self.factors[cut:])

    def main_diagonal(self) -> Float[Array, " n"]:
        if self.tags & (LOWER | UPPER):
            return math.prod(factor.main_diagonal() for factor in self.factors)  # pyright: ignore[reportReturnType]
        left, right = self.halves()
        if math.prod(left.shape) > max(leaf.size for leaf in jax.tree.leaves(self)):
            return super().main_diagonal()
        size = min(self.shape)
        return (left.as_matrix()[:size] * right.T.as_matrix()[:size]).sum(1)


class Symmetrised(Operator):
    """(operator + operatorᵀ)/2, for an operator that has no neater form of it."""

    operator: Operator
    template = "symmetric({})"

    @property
    def shape(self) -> tuple[int, int]:
        return self.operator.shape

    @property
    def tags(self) -> Tags:
        return SYMMETRIC

    def matmul(self, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return 0.5 * (self.operator.matmul(x) + self.operator.T.matmul(x))

    def transpose(self) -> Operator:
        return self

    def as_matrix(self) -> Float[Array, "n n"]:
        return sym(self.operator.as_matrix())

    def main_diagonal(self) -> Float[Array, " n"]:
        return self.operator.main_diagonal()
