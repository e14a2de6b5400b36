"""Which latent entry each observation sees."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Float, Int

from .._kernels.arrays import nan_unless
from .._kernels.indexing import collect, take
from .._operators.arguments import numeric
from .._operators.base import Operator
from .._operators.congruence import Selection
from .._operators.sparse import Sparse


class Indices(eqx.Module):
    """Indices from 0. Concrete ones are static, so that they can fix a pattern."""

    traced: Int[Array, " m"] | None
    known: bytes = eqx.field(static=True, repr=False)
    size: int | None = eqx.field(static=True)
    """The length of x, which only a boolean mask tells."""

    def __init__(self, indices: Any):
        idx = numeric(indices, "indices")
        traced = isinstance(idx, Tracer)
        if idx.ndim != 1:
            raise ValueError(f"`indices` must be a vector, got shape {idx.shape}.")
        if idx.size and idx.dtype.kind not in ("iu" if traced else "iub"):
            raise TypeError(
                f"`indices` must hold integers, or be a concrete mask; got dtype {idx.dtype}."
            )
        self.size = len(idx) if idx.dtype == bool else None
        idx = np.flatnonzero(np.asarray(idx)) if idx.dtype == bool else idx
        self.traced = jnp.asarray(idx, int) if traced else None
        self.known = b"" if traced else np.asarray(idx).astype(np.int64).tobytes()

    @property
    def count(self) -> int:
        return len(self.known) // 8 if self.traced is None else self.traced.shape[-1]

    def check_sign(self, mask: Any) -> None:
        """Refuse a negative index on an observed row: it is how pandas marks a missing label."""
        negative = np.frombuffer(self.known, np.int64) < 0
        if not negative.any() or isinstance(mask, Tracer):
            return
        if len(rows := np.flatnonzero(negative if mask is None else negative & mask)):
            raise ValueError(
                f"`indices` is negative at row {rows[0]}. If that label is missing, leave the "
                "row out with `mask=`."
            )

    def __repr__(self) -> str:
        return f"Indices(count={self.count})"

    def take(self, x: Float[Array, " n"]) -> Float[Array, " m"]:
        """x[indices]; NaN if a traced index is out of range."""
        return self._flag(take(x, self._positions(len(x))), len(x))

    def spread(self, values: Float[Array, " m"], n: int) -> Float[Array, " n"]:
        """The transpose of `take`: repeats add."""
        return self._flag(collect(n, self._positions(n), values), n)

    def matrix(self, n: int, dtype: jnp.dtype) -> Operator:
        """`take`, as an m×n operator."""
        if self.traced is not None:
            return Selection(jnp.asarray(self._positions(n)), n) * self._flag(
                jnp.ones((), dtype), n
            )
        coordinates = np.arange(self.count), self._positions(n)
        return Sparse(coordinates, jnp.ones(self.count, dtype), shape=(self.count, n))

    def _positions(self, n: int) -> Int[Array | np.ndarray, " m"]:
        if self.traced is not None:
            return self.traced % max(n, 1)
        idx = np.frombuffer(self.known, np.int64)
        if (outside := idx[(idx < -n) | (idx >= n)]).size:
            raise ValueError(f"`indices` holds {outside[0]}, which is out of range for size {n}.")
        return idx % max(n, 1)

    def _flag(self, values: Array, n: int) -> Array:
        if self.traced is None:
            return values
        return nan_unless(((self.traced >= -n) & (self.traced < n)).all(), values)
