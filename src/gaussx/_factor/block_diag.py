"""Block diagonal matrices, block by block."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._operators.base import Operator, add_all
from .._operators.block_diag import BlockDiag
from .._operators.diagonal import Diagonal
from .._operators.kronecker import Kronecker
from .._operators.normalise import normalise
from .base import Factorization, Root
from .inverse import inverse_of
from .roots import block_root, inverse_root
from .square_roots import cholesky_of, sqrt_of
from .table import Terms, factor


class Blockwise(Factorization):
    """A `BlockDiag` whose blocks are factorisations."""

    operator: BlockDiag

    def expanded(self) -> Operator:
        return self.operator

    def _map(self, fn: Callable[..., Any], *arrays: Array) -> tuple[Any, ...]:
        return self.operator.map(fn, *map(self.operator.split, arrays))

    def apply_inverse(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return self.operator.join(self._map(lambda F, b: F.apply_inverse(b), b))

    def mahalanobis(self, b: Float[Array, "n k"]) -> Float[Array, " k"]:
        return self.operator.add_up(self._map(lambda F, b: F.mahalanobis(b), b))

    def log_abs_det(self) -> Float[Array, ""]:
        return self.operator.add_up(self._map(lambda F: F.log_abs_det()))

    def inverse(self) -> Operator:
        return self.operator.map_blocks(inverse_of)

    def inverse_root(self) -> Root:
        return block_root(self.operator, inverse_root)

    def cholesky(self) -> Operator:
        return self.operator.map_blocks(cholesky_of)

    def sqrt(self) -> Operator:
        return self.operator.map_blocks(sqrt_of)

    def describe(self) -> list[str]:
        parts: list[list[str]] = []
        self._map(lambda F: parts.append(F.describe()))
        stack = self.operator.stack
        text = f"{len(parts)} blocks" if stack is None else f"{stack[0]:,} stacked blocks, each"
        return self.node(text, *parts)


def block_diag_rule(terms: Terms, definite: bool) -> Factorization | None:
    match terms:
        case [BlockDiag() as op] if op.is_square_by_block:
            parts = op.map_blocks(lambda block: factor(block, definite))
            ok = jnp.stack([ok.all() for ok in parts.map(lambda F: F.ok)]).all()
            return Blockwise(ok, parts, definite=definite)
    return None


def repeated_blocks_rule(terms: Terms, definite: bool) -> Factorization | None:
    """A diagonal ⊗ B is a stack of blocks, which can absorb any diagonal."""

    def as_blocks(term: Operator) -> Operator:
        match term:
            case Kronecker(factors=(Diagonal() as first, *others)):
                block = others[0] if len(others) == 1 else Kronecker(*others)
                blocks = jax.vmap(block.scaled)(first.main_diagonal())
                return BlockDiag(blocks, stack=(first.size, *block.shape))
        return term

    blocks = [as_blocks(term) for term in terms]
    if len(terms) > 1 and len(merged := normalise(add_all(blocks))) == 1:
        return factor(merged[0], definite)
    return None
