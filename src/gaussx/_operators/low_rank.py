"""Low-rank terms, alone or on top of another operator."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._kernels.products import dot, tdot
from .alias import Alias
from .arguments import ArrayLike, shaped, unbatched
from .base import PSD, SYMMETRIC, Operator, OperatorLike, Sum, Tags, as_operator
from .dense import scale_rows


class Outer(Operator):
    """U C Vᵀ. No `core` means C = I, and a vector means a diagonal C.

    No `V` means V = U, and then a matrix core must be symmetric.
    """

    U: Float[Array, "n k"]
    core: Float[Array, " k"] | Float[Array, "k k"] | None = None
    V: Float[Array, "m k"] | None = None
    template = "low_rank({})"

    @property
    def right(self) -> Float[Array, "m k"]:
        return self.U if self.V is None else self.V

    @property
    def rank(self) -> int:
        return self.U.shape[-1]

    @property
    def shape(self) -> tuple[int, int]:
        return unbatched(self.U, 2)[0], len(self.right)

    @property
    def tags(self) -> Tags:
        return frozenset() if self.V is not None else PSD if self.core is None else SYMMETRIC

    def weigh(self, x: Float[Array, "k c"]) -> Float[Array, "k c"]:
        """C x."""
        if self.core is None:
            return x
        return self.core[:, None] * x if self.core.ndim == 1 else dot(self.core, x)

    def core_matrix(self) -> Float[Array, "k k"]:
        """C."""
        if self.core is not None and self.core.ndim == 2:
            return self.core
        return self.weigh(jnp.eye(self.rank, dtype=self.dtype))

    def matmul(self, x: Float[Array, "m c"]) -> Float[Array, "n c"]:
        return dot(self.U, self.weigh(tdot(self.right, x)))

    def transpose(self) -> "Outer":
        if self.V is None:
            return self
        return Outer(self.V, None if self.core is None else self.core.T, self.U)

    def as_matrix(self) -> Float[Array, "n m"]:
        return dot(self.U, self.weigh(self.right.T))

    def main_diagonal(self) -> Float[Array, " n"]:
        left, right, core = self.U[: min(self.shape)], self.right[: min(self.shape)], self.core
        if core is not None:
            left = left * core[None] if core.ndim == 1 else dot(left, core)
        return (left * right).sum(1)

    def rows(self, idx: Int[Array, " r"]) -> Float[Array, "r m"]:
        return dot(self.transpose().weigh(self.U[idx].T).T, self.right.T)

    def entries(self, rows: Int[Array, " r"], columns: Int[Array, " c"]) -> Float[Array, "r c"]:
        return dot(self.U[rows], self.weigh(self.right[columns].T))

    def scaled(self, scalar: Float[Array, ""]) -> Operator:
        core = jnp.ones(self.rank, self.dtype) if self.core is None else self.core
        return Outer(self.U, scalar * core, self.V)

    def merged(self, other: Operator) -> Operator | None:
        if not isinstance(other, Outer):
            return None
        pair, core = (self, other), None
        if any(term.core is not None and term.core.ndim == 2 for term in pair):
            corner = jnp.zeros((self.rank, other.rank), self.dtype)
            core = jnp.block([[self.core_matrix(), corner], [corner.T, other.core_matrix()]])
        elif any(term.core is not None for term in pair):
            core = jnp.vstack([t.weigh(jnp.ones((t.rank, 1), t.dtype)) for t in pair])[:, 0]
        V = None if self.V is None and other.V is None else jnp.hstack([self.right, other.right])
        return Outer(jnp.hstack([self.U, other.U]), core, V)

    def symmetric_part(self) -> Operator:
        if self.V is None:
            return self
        half = 0.5 * self.core_matrix()
        zero = jnp.zeros_like(half)
        return Outer(jnp.hstack([self.U, self.V]), jnp.block([[zero, half], [half.T, zero]]))

    def submatrix(self, idx: Int[Array, " r"]) -> Operator:
        return Outer(self.U[idx], self.core, None if self.V is None else self.V[idx])

    def rescaled(self, scales: Float[Array, " n"]) -> Operator:
        V = None if self.V is None else scale_rows(scales[:, None], self.V)
        return Outer(scale_rows(scales[:, None], self.U), self.core, V)


class LowRankUpdate(Alias):
    """base + U diag(d) Vᵀ.

    Args:
        base: Any n×m operator.
        U: Shape (n, k), or (n,) for rank one.
        d: Weights of shape (k,), or one scalar. They may be zero or negative. Default: ones.
        V: Shape (m, k). Default: `U`.

    A factorisation costs k solves with `base`, plus O(nk² + k³).

    Example:
        >>> op = gaussx.LowRankUpdate(jnp.eye(2), U=[1, 1], d=[3])
        >>> print(op.as_matrix())
        [[4. 3.]
         [3. 4.]]
    """

    base: Operator
    U: Float[Array, "n k"]
    d: Float[Array, " k"] | None
    V: Float[Array, "m k"] | None

    def __init__(
        self,
        base: OperatorLike,
        U: ArrayLike,
        d: ArrayLike | None = None,
        V: ArrayLike | None = None,
    ):
        self.base = as_operator(base, "base")
        rows, columns = self.base.shape
        U = shaped(U, "U", (rows, "k"), (rows,))
        self.U = U[:, None] if U.ndim == 1 else U
        rank = self.U.shape[1]
        d = None if d is None else shaped(d, "d", (rank,), ())
        self.d = d if d is None or d.ndim else jnp.broadcast_to(d, (rank,))
        if V is None and rows != columns:
            raise ValueError(f"`V` is needed when `base` is not square; got {self.base.shape}.")
        shapes = [(columns, rank), *([(columns,)] if rank == 1 else [])]
        self.V = None if V is None else shaped(V, "V", *shapes).reshape(columns, rank)

    @property
    def shape(self) -> tuple[int, int]:
        unbatched(self.U, 2)
        return self.base.shape

    @property
    def tags(self) -> Tags:
        if self.V is not None:
            return frozenset()
        return self.base.tags & (PSD if self.d is None else SYMMETRIC)

    def expanded(self) -> Operator:
        return Sum(self.base, Outer(self.U, self.d, self.V))

    def transpose(self) -> Operator:
        if self.V is None:
            return LowRankUpdate(self.base.T, self.U, self.d)
        return LowRankUpdate(self.base.T, self.V, self.d, self.U)
