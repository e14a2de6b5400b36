"""Block tridiagonal matrices, in time linear in the number of blocks."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._kernels.arrays import diagonal_of
from .._kernels.chain import ChainCholesky, ChainLU, chain_cholesky, chain_lu
from .._kernels.derivatives import frozen, implicit
from .._kernels.products import dot
from .._operators.base import LOWER, Operator
from .._operators.chain import Chain
from .base import Factorization, Frozen, Root
from .roots import or_dense
from .table import Terms


class ChainFactor(Frozen):
    """The block Cholesky factorisation of a positive definite chain."""

    operator: Chain
    factor: ChainCholesky

    def expanded(self) -> Operator:
        return self.operator

    def _live(self) -> ChainCholesky:
        """`factor`, with derivatives. Solves and log-determinants need none until second order."""

        def again(_: ChainFactor, F: ChainFactor) -> ChainCholesky:
            return chain_cholesky(F.operator.diagonal, F.operator.lower)

        return implicit(lambda F: F.factor, again, self)

    def _solve(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return self.factor.solve(self.operator.split(b)).reshape(b.shape)

    def _mahalanobis(self, b: Float[Array, "n k"]) -> Float[Array, " k"]:
        innovations = self.factor.forward(self.operator.split(b))
        return jax.vmap(lambda L, x: L.mahalanobis(x))(self.factor.pivots, innovations).sum(0)

    def _logdet(self) -> Float[Array, ""]:
        return jax.vmap(lambda L: L.logdet())(self.factor.pivots).sum()

    def _logdet_rule(self, moving: Any) -> Float[Array, ""]:
        return self.inverse_trace(moving.operator)

    def inverse_diagonal(self) -> Float[Array, " n"]:
        return jax.vmap(diagonal_of)(self._live().selected_inverse()[0]).ravel()

    def inverse_trace(self, term: Operator) -> Float[Array, ""]:
        bands = jax.tree.map(jnp.zeros_like, self.operator).merged(term)
        if not isinstance(bands, Chain):
            return super().inverse_trace(term)
        diagonal, lower = self._live().selected_inverse()
        return (diagonal * bands.diagonal).sum() + (lower * (bands.lower + bands.upper.mT)).sum()

    def cholesky(self) -> Operator:
        factor = self._live()
        diagonal = jax.vmap(lambda L: L.lower())(factor.pivots)
        lower = dot(factor.links[:-1], diagonal[:-1])
        return Chain(diagonal, lower, jnp.zeros_like(lower), LOWER)

    def root(self) -> Root:
        return or_dense(self, Root(self.shape[0], lambda z: self.cholesky().matmul(z)))

    def inverse_root(self) -> Root:
        def apply(z: Array) -> Array:
            factor = self._live()
            scaled = jax.vmap(lambda L, z: L.backward(z))(factor.pivots, self.operator.split(z))
            return factor.backward(scaled).reshape(z.shape)

        return Root(self.shape[0], apply)

    def describe(self) -> list[str]:
        count, size, _ = self.operator.diagonal.shape
        return self.node(f"block tridiagonal Cholesky, N = {count:,} and d = {size}: O(Nd³)")


class PivotedChain(Factorization):
    """The LU factorisation of any invertible chain."""

    operator: Chain
    factor: ChainLU

    def expanded(self) -> Operator:
        return self.operator

    def apply_inverse(self, b: Float[Array, "n k"]) -> Float[Array, "n k"]:
        factor, split = frozen(self.factor), self.operator.split

        def solve(_: Any, b: Array) -> Array:
            return factor.solve(split(b)).reshape(b.shape)

        def solve_transpose(_: Any, b: Array) -> Array:
            return jax.vjp(lambda b: solve(None, b), jnp.zeros_like(b))[1](b)[0]

        return lax.custom_linear_solve(self.matmul, b, solve, solve_transpose)

    def log_abs_det(self) -> Float[Array, ""]:
        def again(_: PivotedChain, F: PivotedChain) -> Array:
            op = F.operator
            return chain_lu(op.diagonal, op.lower, op.upper).pivots

        return jnp.log(abs(implicit(lambda F: F.factor.pivots, again, self))).sum()

    def describe(self) -> list[str]:
        count, size, _ = self.operator.diagonal.shape
        return self.node(f"block tridiagonal LU, N = {count:,} and d = {size}: O(Nd³)")


def chain_rule(terms: Terms, definite: bool) -> Factorization | None:
    match terms:
        case [Chain() as op] if definite:
            factor = chain_cholesky(op.diagonal, op.lower, values_only=True)
            return ChainFactor(jax.vmap(lambda L: L.ok())(factor.pivots).all(), op, factor)
        case [Chain() as op]:
            lu = chain_lu(*frozen((op.diagonal, op.lower, op.upper)))
            return PivotedChain(jnp.isfinite(jnp.log(abs(lu.pivots))).all(), op, lu, definite=False)
    return None
