"""Finding the basis of each axis in which a sum of Kronecker products is diagonal."""

import math
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from .._kernels.arrays import epsilon
from .._kernels.cholesky import cholesky_factor
from .._kernels.derivatives import frozen
from .._operators.base import SYMMETRIC
from .axes import Grid, Term, as_matrix, common_sizes, merge_terms, on_axes
from .base import Factorization
from .spectral import Basis, Spectral, project, spectrum_of
from .table import Terms


def _diagonalise(
    factors: Term, weights: list[Any], size: int, definite: bool
) -> tuple[Basis, list[Array], Array | float]:
    """The basis of one axis, each factor's diagonal in it, and −2 log |det basis|."""
    matrices = [factor for factor in factors if factor.ndim == 2]
    if not matrices:
        return None, [project(factor, None, size) for factor in factors], 0.0
    if sum(factor.ndim > 0 for factor in factors) == 1:
        eigenvalues, basis = jnp.linalg.eigh(matrices[0])
        values = [eigenvalues if F.ndim else project(F, None, size) for F in factors]
        lengths, offset = 1.0, 0.0
    else:
        # K summed over the other axes is positive definite if K is, whichever term is.
        first, second = (w * as_matrix(F, size) for w, F in zip(weights, factors, strict=True))
        L = cholesky_factor(first + second)
        basis = L.backward(jnp.linalg.eigh(L.forward(L.forward(first).T))[1])
        values = [project(factor, basis, size) for factor in factors]
        lengths, offset = (basis**2).sum(0), L.logdet()
    for t, factor in enumerate(factors):
        if factor.ndim == 2 and definite:  # Round-off below zero must not outweigh the noise.
            noise = 4 * math.sqrt(size) * epsilon(basis) * abs(factor).sum(0).max() * lengths
            sign = jnp.sign(jnp.trace(factor))
            values[t] = jnp.where((sign * values[t] < 0) & (abs(values[t]) < noise), 0, values[t])
    return basis, values, offset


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
    constants = frozen(grid)
    means = [[project(F, None, n).mean() for F, n in zip(t, sizes, strict=True)] for t in constants]
    bases, columns, offset = [], [], jnp.zeros((), terms[0].dtype)
    for i, factors in enumerate(zip(*constants, strict=True)):
        weights = [math.prod(term[:i] + term[i + 1 :]) for term in means]
        basis, column, logdet = _diagonalise(factors, weights, sizes[i], definite)
        bases.append(basis)
        columns.append(column)
        offset += math.prod(sizes) // sizes[i] * logdet
    values = tuple(zip(*columns, strict=True))
    spectrum = spectrum_of(values)
    ok = (jnp.isfinite(spectrum) & (spectrum > 0 if definite else spectrum != 0)).all()
    return Spectral(ok, grid, values, tuple(bases), offset, not whitens, definite=definite)
