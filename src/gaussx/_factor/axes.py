"""Lining up a sum of Kronecker products on one grid of axes."""

import math
from itertools import accumulate, pairwise
from operator import mul

import jax.numpy as jnp
from jaxtyping import Array

from .._operators.arguments import check_dense
from .._operators.base import DIAGONAL, Operator
from .._operators.diagonal import Diagonal, is_scalar
from .._operators.kronecker import Kronecker
from .._operators.normalise import is_dense, simplify

Term = tuple[Array, ...]
"""A Kronecker product, as its factor on each axis: a matrix, a diagonal, or a scalar times I."""
Grid = tuple[Term, ...]


def _spans(term: Operator) -> list[tuple[int, int, Operator]]:
    """Each factor, with the products of the sizes before it and up to it."""
    factors = [simplify(f) for f in (term.factors if isinstance(term, Kronecker) else [term])]
    ends = pairwise(accumulate((factor.shape[0] for factor in factors), mul, initial=1))
    return [(start, end, factor) for (start, end), factor in zip(ends, factors, strict=True)]


def common_sizes(terms: list[Operator]) -> tuple[int, ...] | None:
    """The finest axes that cut through no factor but an identity, if there are two or more."""
    kroneckers = [
        term for term in terms if isinstance(term, Kronecker) and term.is_square_by_factor
    ]
    if len(kroneckers) + sum(map(is_scalar, terms)) < len(terms) or terms[0].shape[0] == 0:
        return None
    spans = [span for term in terms for span in _spans(term)]

    def is_clean(cut: int) -> bool:
        return all(
            not start < cut < end or (is_scalar(factor) and cut % start == 0 and end % cut == 0)
            for start, end, factor in spans
        )

    cuts = sorted(filter(is_clean, {1, *(end for _, end, _ in spans)}))
    sizes = tuple(end // start for start, end in pairwise(cuts))
    return sizes if len(sizes) > 1 else None


def on_axes(term: Operator, sizes: tuple[int, ...]) -> Term:
    """The factor of `term` on each axis."""
    one, spans = jnp.ones((), term.dtype), _spans(term)
    scalars = [op.main_diagonal()[0] for start, end, op in spans if is_scalar(op) or start == end]
    factors = []
    for low, high in pairwise(accumulate(sizes, mul, initial=1)):
        members = [
            Diagonal(one, min(end, high) // max(start, low)) if is_scalar(op) else op
            for start, end, op in spans
            if max(start, low) < min(end, high)
        ]
        op = members[0] if len(members) == 1 else Kronecker(*members)
        if all(map(is_scalar, members)):
            factors.append(one)
        elif op.tags >= DIAGONAL:
            factors.append(op.main_diagonal())
        else:
            if not is_dense(op):
                check_dense(high // low, "a Kronecker factor that must be diagonalised")
            factors.append(op.as_matrix())
    at = next((i for i, factor in enumerate(factors) if factor.ndim == 0), 0)
    if scalars:
        factors[at] = factors[at] * math.prod(scalars)
    return tuple(factors)


def as_matrix(factor: Array, size: int) -> Array:
    """A factor of any form as a matrix."""
    return factor if factor.ndim == 2 else Diagonal(factor, size).as_matrix()


def merge_terms(grid: Grid, sizes: tuple[int, ...]) -> Grid:
    """Add up the terms that act along the same single axis, or along none."""

    def active(term: Term) -> set[int]:
        return {i for i, factor in enumerate(term) if factor.ndim}

    def along(term: Term, axis: int) -> Array:
        return math.prod(term[:axis] + term[axis + 1 :], start=term[axis])

    merged: list[Term] = []
    for term in grid:
        for position, other in enumerate(merged):
            if len(axes := active(term) | active(other)) <= 1:
                axis = max(axes, default=0)
                pair = [along(term, axis), along(other, axis)]
                if any(factor.ndim == 2 for factor in pair):
                    pair = [as_matrix(factor, sizes[axis]) for factor in pair]
                one = jnp.ones((), pair[0].dtype)
                merged[position] = tuple(
                    pair[0] + pair[1] if i == axis else one for i in range(len(sizes))
                )
                break
        else:
            merged.append(term)
    return tuple(merged)
