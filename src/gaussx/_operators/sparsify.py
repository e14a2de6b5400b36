"""Other structures written entry by entry, so that they can join a sparse sum or product."""

from functools import partial, reduce
from itertools import accumulate

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .base import Operator, Product, Scaled, Symmetrised
from .block import Block
from .block_diag import BlockDiag
from .chain import Chain
from .dense import Dense
from .diagonal import Diagonal
from .kronecker import Kronecker
from .low_rank import Outer
from .pattern import Pattern, arrange, diagonal_pattern, kronecker
from .sparse import Sparse, sparse_diagonal

_SMALL_BLOCK = 256
"""A block on the diagonal that is no larger may be anything, such as an inverse."""


def as_sparse(op: Operator) -> Sparse | None:
    """`op` as one sparse matrix, unless it is full or has no known pattern."""
    return None if _is_full(op) else _convert(op)


def _is_full(op: Operator) -> bool:
    match op:
        case Scaled() | Symmetrised():
            return _is_full(op.operator)
        case Kronecker():
            return all(map(_is_full, op.factors))
        case Product():
            return any(map(_is_full, op.factors))
    return isinstance(op, Dense) or any(map(_is_full, op.terms() or []))


def _full_pattern(shape: tuple[int, int]) -> Pattern:
    rows, columns = np.indices(shape).reshape(2, -1)
    return Pattern(rows, columns, shape)


def _stacked(block: Pattern, values: Float[Array, "N entries"]) -> Sparse:
    return Sparse(kronecker(diagonal_pattern(len(values)), block), values.ravel())


def _kron(a: Sparse, b: Sparse) -> Sparse:
    return Sparse(kronecker(a.pattern, b.pattern), jnp.outer(a.values, b.values).ravel())


def _placed(shape: tuple[int, int], parts: list[Sparse], corners: list[tuple[int, int]]) -> Sparse:
    rows, columns = np.hstack(
        [
            (p.pattern.rows + i, p.pattern.columns + j)
            for p, (i, j) in zip(parts, corners, strict=True)
        ]
    )
    return Sparse(arrange(rows, columns, shape), jnp.concatenate([p.values for p in parts]))


def _starts(sizes: list[int]) -> list[int]:
    return list(accumulate(sizes[:-1], initial=0))


def _convert(op: Operator, nested: bool = False) -> Sparse | None:
    def each(ops: tuple[Operator, ...] | list[Operator]) -> list[Sparse]:
        inside = nested or isinstance(op, BlockDiag)
        parts = [part for x in ops if (part := _convert(x, inside)) is not None]
        return parts if len(parts) == len(ops) else []

    match op:
        case Sparse():
            return op
        case Diagonal():
            return sparse_diagonal(op)
        case Dense():
            return Sparse(_full_pattern(op.shape), op.as_matrix().ravel())
        case Outer() if op.rank == 0:
            return Sparse(([], []), jnp.zeros(0, op.dtype), op.shape)
        case Scaled() if parts := each([op.operator]):
            return parts[0].scaled(op.scalar)
        case Symmetrised() if parts := each([op.operator]):
            return parts[0].symmetrised()
        case Product() if parts := each(op.factors):
            return reduce(Sparse.times, parts)
        case Kronecker() if parts := each(op.factors):
            return reduce(_kron, parts)
        case Chain():
            d = op.diagonal.shape[1]
            bands = (op.diagonal, op.lower, op.upper)
            parts = [_stacked(_full_pattern((d, d)), band) for band in bands]
            return _placed(op.shape, parts, [(0, 0), (d, 0), (0, d)])
        case BlockDiag(stack=None) if parts := each(op.blocks):
            heights, widths = map(list, zip(*op.shapes, strict=True))
            return _placed(
                op.shape, parts, list(zip(_starts(heights), _starts(widths), strict=True))
            )
        case BlockDiag() if op.stack and (
            blocks := jax.vmap(partial(_convert, nested=True))(op.blocks[0])
        ):
            return _stacked(blocks.pattern, blocks.values)
        case Block() if parts := each([block for row in op.blocks for block in row]):
            corners = [(i, j) for i in _starts(op.heights) for j in _starts(op.widths)]
            return _placed(op.shape, parts, corners)
    if parts := each(op.terms() or []):
        return reduce(Sparse.plus, parts)
    return _convert(Dense(op.as_matrix())) if nested and max(op.shape) <= _SMALL_BLOCK else None
