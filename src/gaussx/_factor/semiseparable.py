"""The Cholesky factor of a diagonal plus low rank, in O(nk) memory."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from .._kernels.arrays import diagonal_of, plus_diagonal
from .._kernels.products import dot
from .._operators.base import LOWER, UPPER, Operator, Tags
from .._operators.low_rank import Outer
from .base import Factorization
from .dense import Cholesky
from .table import Terms


def _in_blocks(x: Float[Array, "n k"], height: int, fill: float = 0) -> Float[Array, "N b k"]:
    padded = jnp.pad(x, ((0, -len(x) % height), (0, 0)), constant_values=fill)
    return padded.reshape(len(padded) // height, height, x.shape[1])


class Semiseparable(Operator):
    """A triangular matrix: triangles along the diagonal, and left[i] right[j]ᵀ off it."""

    triangles: Float[Array, "N b b"]
    left: Float[Array, "N b k"]
    right: Float[Array, "N b k"]
    size: int = eqx.field(static=True)
    lower: bool = eqx.field(static=True, default=True)

    @classmethod
    def of(cls, diagonal: Float[Array, " n"], outer: Outer) -> "Semiseparable":
        """Each block's Schur complement is again a diagonal plus low rank, with a new core."""
        height = min(max(outer.rank, 16), len(diagonal) // 2)
        left = _in_blocks(outer.U, height)

        def step(core: Array, block: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
            U, d = block
            weighted = dot(U, core)
            F = Cholesky.of(plus_diagonal(dot(weighted, U.T), d[:, 0]))
            right = F.substitute(weighted)
            return core - dot(right.T, right), (F.lower(), right)

        blocks = left, _in_blocks(diagonal[:, None], height, 1)
        triangles, right = lax.scan(step, outer.core_matrix(), blocks)[1]
        return cls(triangles, left, right, len(diagonal))

    @property
    def shape(self) -> tuple[int, int]:
        return self.size, self.size

    @property
    def tags(self) -> Tags:
        return LOWER if self.lower else UPPER

    def matmul(self, x: Float[Array, "n c"]) -> Float[Array, "n c"]:
        x = _in_blocks(x, self.triangles.shape[1])
        parts = dot(self.right.mT, x)
        others = lax.cumsum(parts, reverse=not self.lower) - parts
        product = dot(self.triangles, x) + dot(self.left, others)
        return lax.collapse(product, 0, 2)[: self.size]

    def transpose(self) -> Operator:
        return Semiseparable(self.triangles.mT, self.right, self.left, self.size, not self.lower)

    def main_diagonal(self) -> Float[Array, " n"]:
        return jax.vmap(diagonal_of)(self.triangles).ravel()[: self.size]

    def scaled(self, scalar: Float[Array, ""]) -> Operator:
        triangles, left = scalar * self.triangles, scalar * self.left
        return Semiseparable(triangles, left, self.right, self.size, self.lower)


class Substitution(Factorization):
    """Solves with a `Semiseparable`, block by block."""

    operator: Semiseparable

    def expanded(self) -> Operator:
        return self.operator

    def apply_inverse(self, b: Float[Array, "n c"]) -> Float[Array, "n c"]:
        op = self.operator

        def step(others: Array, block: tuple[Array, ...]) -> tuple[Array, Array]:
            triangle, left, right, b = block
            x = solve_triangular(triangle, b - dot(left, others), lower=op.lower)
            return others + dot(right.T, x), x

        blocks = op.triangles, op.left, op.right, _in_blocks(b, op.triangles.shape[1])
        start = jnp.zeros((op.left.shape[2], b.shape[1]), b.dtype)
        return lax.collapse(lax.scan(step, start, blocks, reverse=not op.lower)[1], 0, 2)[: op.size]

    def log_abs_det(self) -> Float[Array, ""]:
        return jnp.log(abs(self.main_diagonal())).sum()

    def describe(self) -> list[str]:
        return self.node("triangular with low-rank blocks, O(nk)")


def semiseparable_rule(terms: Terms, definite: bool) -> Factorization | None:
    match terms:
        case [Semiseparable() as op]:
            ok = jnp.isfinite(jnp.log(abs(op.main_diagonal()))).all()
            return Substitution(ok, op, definite=False)
    return None
