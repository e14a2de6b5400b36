"""Finding the basis of each axis in which a sum of Kronecker products is diagonal."""

import math
from collections import defaultdict
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._kernels.arrays import epsilon, sym
from .._kernels.cholesky import CholeskyFactor, cholesky_factor
from .._kernels.derivatives import frozen
from .._operators.base import SYMMETRIC
from .axes import Grid, Term, as_matrix, common_sizes, merge_terms, on_axes
from .base import Factorization
from .spectral import Basis, Spectral, project, spectrum_of
from .table import Terms


class _Problem(NamedTuple):
    """The symmetric matrix to diagonalise on one axis, and the factor that whitened it."""

    matrix: Float[Array, "m m"]
    whitener: CholeskyFactor | None


def _problem(grid: Grid, sizes: tuple[int, ...], axis: int) -> _Problem | None:
    factors = [term[axis] for term in grid if term[axis].ndim]
    if all(factor.ndim == 1 for factor in factors):
        return None
    if len(factors) == 1:
        return _Problem(factors[0], None)

    def weight(term: Term) -> Array:
        means = [project(F, None, n).mean() for F, n in zip(term, sizes, strict=True)]
        return math.prod(means[:axis] + means[axis + 1 :]) * abs(term[axis]).max()

    def unit(term: Term) -> Array:
        norm = abs(term[axis]).max()
        return as_matrix(term[axis], sizes[axis]) / jnp.where(norm == 0, 1, norm)

    # K averaged over the other axes is aF + bG, which is positive definite if K is, whichever
    # term is. A basis that makes both it and aG − bF diagonal does so for F and G, for any a and b.
    (a, b), (F, G) = map(weight, grid), map(unit, grid)
    L = cholesky_factor(a * F + b * G)
    return _Problem(sym(L.forward(L.forward(a * G - b * F).T)), L)


def _eigh_each(problems: dict[int, _Problem]) -> dict[int, tuple[Array, Array]]:
    """Matrices of one size go in one batch, which a CPU spreads over its cores."""
    # Older JAX can deadlock when two batched LAPACK calls run at once.
    batches = jax.__version_info__ >= (0, 12, 2)
    groups, results = defaultdict(list), {}
    for axis, problem in problems.items():
        groups[len(problem.matrix) if batches else axis].append(axis)
    for axes in groups.values():
        batch = jnp.stack([problems[axis].matrix for axis in axes])
        values, vectors = jnp.linalg.eigh(batch.mT, symmetrize_input=False)
        results |= {axis: (values[i], vectors[i]) for i, axis in enumerate(axes)}
    return results


def _one_signed(values: Float[Array, " m"], scale: Array) -> Float[Array, " m"]:
    """Zero in place of round-off with the wrong sign, which could outweigh a small noise."""
    round_off = abs(values) < 4 * math.sqrt(len(values)) * epsilon(values) * scale
    return jnp.where(round_off & (values.sum() * values < 0), 0, values)


def _diagonalise(grid: Grid, sizes: tuple[int, ...]) -> tuple[tuple[Basis, ...], Grid, Array]:
    """The bases, each factor's diagonal in its basis, and −2 log |det P|."""
    problems = {i: p for i in range(len(sizes)) if (p := _problem(grid, sizes, i)) is not None}
    bases: list[Basis] = [None] * len(sizes)
    values = [[project(F, None, n) for F, n in zip(term, sizes, strict=True)] for term in grid]
    offset = jnp.zeros((), grid[0][0].dtype)
    for i, (eigenvalues, vectors) in _eigh_each(problems).items():
        L = problems[i].whitener
        bases[i] = P = vectors if L is None else L.backward(vectors)
        if L is not None:
            offset += math.prod(sizes) // sizes[i] * L.logdet()
        for t, term in enumerate(grid):
            if L is not None:
                scale = abs(as_matrix(term[i], sizes[i])).sum(0).max() * (P**2).sum(0)
                values[t][i] = _one_signed(project(term[i], P, sizes[i]), scale)
            elif term[i].ndim:
                values[t][i] = _one_signed(eigenvalues, abs(eigenvalues).max())
    return tuple(bases), tuple(map(tuple, values)), offset


def _line_up(terms: Terms) -> tuple[Grid, tuple[int, ...], bool] | None:
    """The grid, its sizes and whether an axis needs whitening, if every axis has a basis."""
    if len(terms) < 2 or (sizes := common_sizes(terms)) is None:
        return None
    grid = merge_terms(tuple(on_axes(term, sizes) for term in terms), sizes)
    whitens = any(
        any(F.ndim == 2 for F in column) and sum(F.ndim > 0 for F in column) > 1
        for column in zip(*grid, strict=True)
    )
    return None if whitens and len(grid) > 2 else (grid, sizes, whitens)


def has_bases(terms: Terms) -> bool:
    """Whether `spectral_rule` covers these terms, read as a covariance."""
    return _line_up(terms) is not None


def spectral_rule(terms: Terms, definite: bool) -> Factorization | None:
    if not all(term.tags >= SYMMETRIC for term in terms) or (layout := _line_up(terms)) is None:
        return None
    grid, sizes, whitens = layout
    if whitens and not definite:
        return None
    bases, values, offset = _diagonalise(frozen(grid), sizes)
    spectrum = spectrum_of(values)
    logdet = jnp.log(spectrum if definite else abs(spectrum)).sum() + offset
    return Spectral(
        jnp.isfinite(logdet), grid, values, bases, logdet, not whitens, definite=definite
    )
