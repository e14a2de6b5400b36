"""The Cholesky factor of an array, in the form that suits its size.

These routines give values only. `_factor.dense` adds the derivatives.
"""

import abc
import math
from collections.abc import Sequence
from functools import partial, reduce
from itertools import pairwise
from typing import Any, TypeVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .arrays import diagonal_of, sym, total
from .products import TINY, dot


class CholeskyFactor(eqx.Module):
    """The lower triangular L with LLᵀ = K. It holds NaN if K is not positive definite."""

    @abc.abstractmethod
    def lower(self) -> Float[Array, "n n"]:
        """L."""

    @abc.abstractmethod
    def pivots(self) -> Float[Array, " n"]:
        """The diagonal of L."""

    @abc.abstractmethod
    def forward(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """L⁻¹b."""

    @abc.abstractmethod
    def backward(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """L⁻ᵀb."""

    @abc.abstractmethod
    def inverse(self) -> Float[Array, "n n"]:
        """K⁻¹."""

    def solve(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """K⁻¹b."""
        return self.backward(self.forward(b))

    def mahalanobis(self, b: Float[Array, "n k"]) -> Float[Array, " k"]:
        """bᵀK⁻¹b for each column."""
        return (self.forward(b) ** 2).sum(0)

    def logdet(self) -> Float[Array, ""]:
        """log det K."""
        return 2 * jnp.log(self.pivots()).sum()

    def headroom(self, matrix: Float[Array, "n n"]) -> Float[Array, ""]:
        """The smallest share of its diagonal entry in K that a pivot kept."""
        return (self.pivots() ** 2 / diagonal_of(matrix)).min(initial=1)

    def ok(self) -> Bool[Array, ""]:
        """Whether every pivot is positive and finite."""
        return jnp.isfinite(self.logdet())


def cholesky_factor(matrix: Float[Array, "n n"]) -> CholeskyFactor:
    """Factorise the symmetric part of `matrix`."""
    if 0 < len(matrix) <= TINY:
        return _Unrolled(_unrolled_cholesky(matrix))
    # LAPACK is column-major, so it reads and writes transposes without a copy.
    return Blocked(lax.linalg.cholesky(sym(matrix).T, symmetrize_input=False).T)


def _triangular_solve(lower: Array, b: Array, transpose: bool = False) -> Array:
    solve = lax.linalg.triangular_solve
    return solve(lower, b, left_side=True, lower=True, transpose_a=transpose)


class Blocked(CholeskyFactor):
    upper: Float[Array, "n n"]

    def lower(self) -> Float[Array, "n n"]:
        return self.upper.T

    def pivots(self) -> Float[Array, " n"]:
        return diagonal_of(self.upper)

    def forward(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return _triangular_solve(self.upper.T, b)

    def backward(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return _triangular_solve(self.upper.T, b, transpose=True)

    def inverse(self) -> Float[Array, "n n"]:
        return _tiled_inverse(self.upper)


@jax.jit
def _tiled_inverse(upper: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """(RᵀR)⁻¹ in ⅔n³ operations, a third of the cost of solving against the identity.

    Z = (RᵀR)⁻¹ satisfies RZ = R⁻ᵀ, whose right side is lower triangular. So each row of
    tiles follows from the rows below it, by matrix products alone.
    """
    n = len(upper)
    count = max(1, min(6, n // 96))
    cuts = [slice(a, b) for a, b in pairwise(n * i // count for i in range(count + 1))]
    tiles: dict[tuple[int, int], Array] = {}
    for i in reversed(range(count)):
        pivot = upper[cuts[i], cuts[i]].T
        pivot = _triangular_solve(pivot, jnp.eye(len(pivot), dtype=upper.dtype))
        row = {k: dot(-pivot.T, upper[cuts[i], cuts[k]]) for k in range(i + 1, count)}
        for j in row:
            tiles[i, j] = total(dot(row[k], tiles[k, j]) for k in row)
            tiles[j, i] = tiles[i, j].T
        tiles[i, i] = total([dot(pivot.T, pivot), *(dot(row[k], tiles[k, i]) for k in row)])
    return jnp.block([[tiles[i, j] for j in range(count)] for i in range(count)])


Method = TypeVar("Method")


def _traced_once(method: Method) -> Method:
    """`jax.jit`, for its cache: tracing hundreds of scalar operations is slow."""
    return cast(Method, jax.jit(cast(Any, method)))


Entries = dict[tuple[int, int], Array]
_FUSED = 4
_WIDE = 512
"""From this many columns, each solved row is stored. XLA would redo it for every later row."""


def _triangle(n: int) -> list[tuple[int, int]]:
    return [(i, j) for j in range(n) for i in range(j, n)]


def _less(start: Array, products: Sequence[tuple[Array, Array]]) -> Array:
    for a, b in products:
        start = start - a * b
    return start


def _rows(array: Array) -> list[Array]:
    return [lax.index_in_dim(array, i, keepdims=False) for i in range(len(array))]


def _right_side(b: Float[Array, "n k"]) -> list[Array]:
    """The rows of `b`: scalars if it is one column, since a reshape would split XLA's fusions."""
    return _rows(b.ravel() if b.shape[1] == 1 else b)


def _assemble(rows: Sequence[Array], limit: int = _FUSED) -> Array:
    """`jnp.stack`. A short chain of selects fuses with its users; a concatenation does not."""
    if rows[0].size > 1 or len(rows) > limit:
        return jnp.stack(rows)
    shape = (len(rows), *rows[0].shape)
    position = lax.broadcasted_iota(jnp.int32, shape, 0)
    result = jnp.broadcast_to(rows[0], shape)
    for i, row in enumerate(rows[1:], 1):
        result = lax.select(position == i, jnp.broadcast_to(row, shape), result)
    return result


def _assemble_matrix(rows: Sequence[Sequence[Array]]) -> Float[Array, "n n"]:
    n = len(rows)
    if n > _FUSED:
        return jnp.stack([jnp.stack(row) for row in rows])
    return _assemble([entry for row in rows for entry in row], n * n).reshape(n, n)


@jax.jit
def _unrolled_cholesky(matrix: Float[Array, "n n"]) -> tuple[Array, ...]:
    n, K = len(matrix), _rows(matrix.ravel())
    L: Entries = {}
    for i, j in _triangle(n):
        entry = K[i * n + i] if i == j else 0.5 * (K[i * n + j] + K[j * n + i])
        entry = _less(entry, [(L[i, k], L[j, k]) for k in range(j)])
        L[i, j] = lax.rsqrt(entry) if i == j else entry * L[j, j]
    return tuple(L.values())


class _Unrolled(CholeskyFactor):
    """One scalar per entry, so that within a program L is never written out as a matrix."""

    packed: tuple[Float[Array, ""], ...]
    """The lower triangle by columns, with reciprocals on the diagonal."""

    def _unpack(self) -> tuple[int, Entries]:
        n = math.isqrt(2 * len(self.packed))
        return n, dict(zip(_triangle(n), self.packed, strict=True))

    @_traced_once
    def lower(self) -> Float[Array, "n n"]:
        n, L = self._unpack()
        L |= {(i, i): 1 / L[i, i] for i in range(n)}
        zero = jnp.zeros_like(L[0, 0])
        return _assemble_matrix([[L.get((i, j), zero) for j in range(n)] for i in range(n)])

    def pivots(self) -> Float[Array, " n"]:
        n, L = self._unpack()
        return 1 / _assemble([L[i, i] for i in range(n)])

    def _substitute(self, rows: list[Array], transpose: bool, store: bool = False) -> list[Array]:
        n, L = self._unpack()
        x: dict[int, Array] = {}
        for i in reversed(range(n)) if transpose else range(n):
            x[i] = _less(rows[i], [(L[max(i, k), min(i, k)], x[k]) for k in x]) * L[i, i]
            x[i] = lax.optimization_barrier(x[i]) if store else x[i]
        return [x[i] for i in range(n)]

    def _apply(self, b: Float[Array, "n k"], *transposes: bool) -> Float[Array, "n k"]:
        substitute = partial(self._substitute, store=b.shape[1] >= _WIDE)
        return _assemble(reduce(substitute, transposes, _right_side(b))).reshape(b.shape)

    @_traced_once
    def forward(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return self._apply(b, False)

    @_traced_once
    def backward(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return self._apply(b, True)

    @_traced_once
    def solve(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return self._apply(b, False, True)

    @_traced_once
    def mahalanobis(self, b: Float[Array, "n k"]) -> Float[Array, " k"]:
        return total(z * z for z in self._substitute(_right_side(b), False)).reshape(b.shape[1])

    @_traced_once
    def logdet(self) -> Float[Array, ""]:
        n, L = self._unpack()
        # Logarithms are the slowest step. A product of two inverse roots cannot overflow.
        pairs = [L[i, i] * L[i + 1, i + 1] if i + 1 < n else L[i, i] for i in range(0, n, 2)]
        return -2 * total(jnp.log(pair) for pair in pairs)

    @_traced_once
    def ok(self) -> Bool[Array, ""]:
        n, L = self._unpack()
        reciprocals = [L[i, i] for i in range(n)]
        return jnp.isfinite(total(reciprocals)) & (reduce(jnp.minimum, reciprocals) > 0)

    @_traced_once
    def headroom(self, matrix: Float[Array, "n n"]) -> Float[Array, ""]:
        (n, L), K = self._unpack(), _rows(matrix.ravel())
        return 1 / reduce(jnp.maximum, [L[i, i] ** 2 * K[i * n + i] for i in range(n)])

    @_traced_once
    def inverse(self) -> Float[Array, "n n"]:
        n, L = self._unpack()
        Z: Entries = {}
        for i, j in reversed(_triangle(n)):
            start = L[j, j] if i == j else jnp.zeros_like(L[j, j])
            products = [(Z[i, k], L[k, j]) for k in range(j + 1, n)]
            Z[i, j] = Z[j, i] = _less(start, products) * L[j, j]
        return _assemble_matrix([[Z[i, j] for j in range(n)] for i in range(n)])
