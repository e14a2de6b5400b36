"""Sums of Kronecker products that one basis per axis makes diagonal.

That covers A ⊗ B + sI, Kronecker sums and A ⊗ B + C ⊗ D. With P = P₁ ⊗ P₂ ⊗ …, the
factorisation is PᵀKP = diag(λ). The bases are constants: derivatives come from expanding
about them, where no gap between eigenvalues appears.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import product
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._kernels.arrays import total
from .._kernels.derivatives import frozen, implicit, limit_order
from .._kernels.products import dot, kron_apply
from .._operators.arguments import DENSE_LIMIT
from .._operators.base import SYMMETRIC, Operator, Sum
from .._operators.declared import Declared
from .._operators.dense import Dense
from .._operators.diagonal import Diagonal
from .._operators.kronecker import Kronecker
from .axes import Grid, Term, as_matrix, common_sizes, on_axes
from .base import Factorization
from .spectral_root import Diagonalised, SpectralRoot

Basis = Float[Array, "m m"] | None
"""None on an axis where every factor is diagonal already."""


def _outer(vectors: Sequence[Array]) -> Array:
    return reduce(lambda a, b: (a[:, None] * b[None]).ravel(), vectors)


def spectrum_of(values: Grid) -> Float[Array, " n"]:
    return total(_outer(term) for term in values)


def project(factor: Array, basis: Basis, size: int) -> Float[Array, " m"]:
    """The diagonal of PᵀFP."""
    if basis is None:
        return jnp.diagonal(factor) if factor.ndim == 2 else jnp.broadcast_to(factor, (size,))
    image = dot(factor, basis) if factor.ndim == 2 else factor.reshape(-1, 1) * basis
    return (basis * image).sum(0)


def _off_diagonal(matrix: Array) -> Array:
    return jnp.where(jnp.eye(len(matrix), dtype=bool), 0, matrix)


class Spectral(Diagonalised):
    """K = Σₜ ⊗ᵢ grid[t][i], with values[t][i] the diagonal of each factor in its basis."""

    grid: Grid
    values: Grid
    bases: tuple[Basis, ...]
    logdet: Float[Array, ""]
    orthogonal: bool = eqx.field(static=True)

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(values.shape[-1] for values in self.values[0])

    @property
    def shape(self) -> tuple[int, int]:
        return math.prod(self.sizes), math.prod(self.sizes)

    def _kronecker(self, term: Sequence[Array]) -> Operator:
        factors = zip(term, self.sizes, strict=True)
        return Kronecker(
            *(Declared(Dense(F), SYMMETRIC) if F.ndim == 2 else Diagonal(F, n) for F, n in factors)
        )

    def expanded(self) -> Operator:
        return Sum(*map(self._kronecker, self.grid))

    def transform(self, x: Array, fn: Callable[[Array], Array], skip: int = -1) -> Array:
        """(fn(P₁) ⊗ fn(P₂) ⊗ …) x, with the identity on the axis `skip`."""
        maps = [
            (lambda x: x) if P is None or i == skip else partial(dot, fn(P))
            for i, P in enumerate(self.bases)
        ]
        return kron_apply(maps, self.sizes, x)

    def spectrum(self) -> Float[Array, " n"]:
        """λ."""
        return spectrum_of(self.values)

    def filter(self, weights: Float[Array, " n"], b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """P diag(weights) Pᵀ b."""
        return self.transform(weights[:, None] * self.transform(b, jnp.transpose), jnp.asarray)

    def _solve(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return self.filter(1 / self.spectrum(), b)

    def _mahalanobis(self, b: Float[Array, "n k"]) -> Float[Array, " k"]:
        return (self.transform(b, jnp.transpose) ** 2 / self.spectrum()[:, None]).sum(0)

    def _logdet(self) -> Float[Array, ""]:
        return self.logdet

    def _live_values(self, grid: Grid) -> Grid:
        """`values`, with the derivatives that they have in the fixed bases."""
        return tuple(
            tuple(
                value + project(factor - frozen(factor), basis, len(value))
                for factor, value, basis in zip(term, values, self.bases, strict=True)
            )
            for term, values in zip(grid, self.values, strict=True)
        )

    def _couplings(self, grid: Grid) -> Iterator[tuple[int, int, Array]]:
        """Term, axis, and the change off the diagonal in its basis: zero but for derivatives."""
        for (t, term), (i, P) in product(enumerate(grid), enumerate(self.bases)):
            if P is not None and term[i].ndim:
                change = as_matrix(term[i] - frozen(term[i]), len(P))
                yield t, i, _off_diagonal(dot(dot(P.T, change), P))

    def _unfold(self, x: Float[Array, " n"], axis: int) -> Float[Array, "m rest"]:
        return jnp.moveaxis(x.reshape(self.sizes), axis, 0).reshape(self.sizes[axis], -1)

    def _logdet_rule(self, moving: Any) -> Float[Array, ""]:
        def score(F: Spectral) -> Grid:
            inverse = 1 / F.spectrum()
            slopes = tuple(
                tuple(
                    dot(F._unfold(inverse, i), _others(term, i)[:, None])[:, 0]
                    for i in range(len(term))
                )
                for term in F.values
            )
            return jax.vjp(F._live_values, F.grid)[1](slopes)[0]

        def second_order(grid: Grid, F: Spectral) -> Array:
            spectrum = spectrum_of(F._live_values(grid))
            result = jnp.log(abs(spectrum)).sum()
            for (s, i, E), (t, j, G) in product(F._couplings(grid), repeat=2):
                if i == j:
                    inverse = F._unfold(1 / F.spectrum(), i)
                    V, W = (inverse * _others(F.values[term], i)[None] for term in (s, t))
                    result -= 0.5 * (E * G.T * dot(V, W.T)).sum()
            return result

        def score_rule(F: Spectral, G: Spectral) -> Grid:
            what = "third derivatives of a log-determinant that comes from eigenvectors"
            return jax.grad(second_order)(limit_order(G.grid, 1, what), frozen(F))

        scores = implicit(score, score_rule, self)
        return total(jax.tree.leaves(jax.tree.map(lambda S, F: (S * F).sum(), scores, moving.grid)))

    def inverse_diagonal(self) -> Float[Array, " n"]:
        def value(F: Spectral, values: Grid | None = None) -> Array:
            return F.transform(1 / spectrum_of(values or F.values)[:, None], jnp.square)[:, 0]

        def first_order(F: Spectral, G: Spectral) -> Array:
            result = value(F, F._live_values(G.grid))
            for t, i, E in F._couplings(G.grid):

                @jax.checkpoint
                def line(inverse: Array, E: Array = E, P: Any = F.bases[i]) -> Array:
                    X = P * inverse[None]
                    return (dot(X, E) * X).sum(1)

                lines = lax.map(line, F._unfold(1 / F.spectrum(), i).T)
                lines = lines * _others(F.values[t], i)[:, None]
                lines = lines.reshape(*F.sizes[:i], *F.sizes[i + 1 :], F.sizes[i])
                lines = jnp.moveaxis(lines, -1, i).reshape(-1, 1)
                result -= F.transform(lines, jnp.square, skip=i)[:, 0]
            return result

        return _expansion(value, first_order, Factorization.inverse_diagonal, self)

    def inverse_trace(self, term: Operator) -> Float[Array, ""]:
        if common_sizes([self._kronecker(frozen(self.values[0])), term]) != self.sizes:
            return super().inverse_trace(term)

        def diagonals(F: Spectral, factors: Sequence[Array]) -> list[Array]:
            return list(map(project, factors, F.bases, F.sizes))

        def first_order(at: tuple[Spectral, Term], moving: tuple[Spectral, Term]) -> Array:
            F, factors = at
            spectrum = spectrum_of(F._live_values(moving[0].grid))
            result = (_outer(diagonals(F, moving[1])) / spectrum).sum()
            for t, i, E in F._couplings(moving[0].grid):
                P: Any = F.bases[i]
                inverse = F._unfold(1 / F.spectrum(), i)
                weights = _others(F.values[t], i) * _others(diagonals(F, factors), i)
                rotated = dot(dot(P.T, as_matrix(factors[i], len(P))), P)
                result -= (rotated * E.T * dot(inverse * weights[None], inverse.T)).sum()
            return result

        return _expansion(
            lambda at: (_outer(diagonals(*at)) / at[0].spectrum()).sum(),
            first_order,
            lambda at: Factorization.inverse_trace(at[0], at[0]._kronecker(at[1])),
            (self, on_axes(term, self.sizes)),
        )

    def sqrt(self) -> Operator | None:
        return SpectralRoot(self) if self.orthogonal else None

    def describe(self) -> list[str]:
        axes = " × ".join(f"{size:,}" for size in self.sizes)
        method = "eigenvectors" if self.orthogonal else "whitening and eigenvectors"
        return self.node(f"Kronecker terms on a {axes} grid, by {method}: O(Σnᵢ³ + nΣnᵢ)")


def _others(vectors: Sequence[Array], axis: int) -> Array:
    return _outer([vector for i, vector in enumerate(vectors) if i != axis])


def _expansion(value: Callable, first_order: Callable, by_solves: Callable, at: Any) -> Array:
    """A result with a fast first derivative. Later ones take n solves, up to the dense limit."""
    F = at if isinstance(at, Spectral) else at[0]
    if F.shape[0] <= DENSE_LIMIT:
        return implicit(value, lambda at, moving: first_order(frozen(at), moving), at, by_solves)
    what = f"second derivatives of this inverse's diagonal or trace above n = {DENSE_LIMIT:,}"

    def rule(at: Any, moving: Any) -> Array:
        return first_order(frozen(at), limit_order(moving, 1, what))

    return implicit(value, rule, at)
