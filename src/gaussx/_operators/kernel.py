"""The matrix of a kernel function, which is never stored."""

import copy
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, get_abstract_mesh, use_abstract_mesh
from jaxtyping import Array, Float, Int

from .._kernels.pairwise import Program
from .._kernels.tiles import replicated, tiled_product
from .arguments import ArrayLike, as_float, unbatched
from .base import SYMMETRIC, Operator, Tags
from .weighted import Weighted


class KernelOperator(Operator):
    """The matrix with entries kernel(X[i], Z[j]), computed in tiles whenever it is needed.

    Args:
        kernel: Maps two points to a scalar. Gradients reach its arrays, whether it is an
            Equinox module or a closure. It is traced here, once.
        X: n points, of shape (n,) or (n, ...). Integers become floats.
        Z: m points of the same kind. Default: `X`.

    A product takes nm kernel evaluations, or half that if the kernel's formula shows that it is
    symmetric and there is no `Z`. Its memory is linear in n + m, and so is that of its
    derivatives. Solves take a dense step, unless you factorise with `Iterative`.

    Example:
        >>> K = gaussx.KernelOperator(lambda x, z: 0.5 ** abs(x - z), [0, 1, 2])
        >>> print(K @ jnp.ones(3))
        [1.75 2.   1.75]
    """

    kernel: Any
    """The arrays of the kernel as a pytree, with None in place of everything else."""
    captured: list[Array]
    X: Float[Array, "n ..."]
    Z: Float[Array, "m ..."] | None
    program: Program = eqx.field(static=True)
    swaps: tuple[bool, ...] = eqx.field(static=True)
    """An entry is the mean over these of kernel(z, x) if True, and kernel(x, z) if False."""

    def __init__(
        self, kernel: Callable[[Array, Array], Any], X: ArrayLike, Z: ArrayLike | None = None
    ):
        if not callable(kernel):
            raise TypeError(
                f"`kernel` must be a function of two points, got {type(kernel).__name__}."
            )
        self.X, self.Z = _points(X, "X"), None if Z is None else _points(Z, "Z")
        if self.X.shape[1:] != self._columns.shape[1:]:
            raise ValueError(
                f"`X` and `Z` must hold points of one shape, got {self.X.shape} and "
                f"{self._columns.shape}."
            )
        arrays, rest = eqx.partition(kernel, eqx.is_array)

        def entry(arrays: Any, x: Array, z: Array) -> Array:
            value = as_float(eqx.combine(arrays, rest)(x, z), "kernel(x, z)")
            if value.size != 1:
                raise ValueError(
                    f"`kernel` must give one number for two points of shape {x.shape}, "
                    f"got shape {value.shape}."
                )
            return value.reshape(())

        dtype, weak = jax.dtypes.result_type(self.X, self._columns, return_weak_type_flag=True)
        point = jax.ShapeDtypeStruct(self.X.shape[1:], dtype, weak_type=weak)
        self.kernel = jax.tree.map(jnp.asarray, arrays)
        # A trace under explicit mesh axes could not be run under automatic ones.
        mesh = get_abstract_mesh()
        mesh = AbstractMesh((), ()) if mesh.explicit_axes else mesh
        with jax.default_matmul_precision("highest"), use_abstract_mesh(mesh):
            traced = jax.make_jaxpr(entry)(self.kernel, point, point)
        self.captured = [jnp.asarray(x) for x in traced.consts]
        self.program, self.swaps = Program(traced.jaxpr), (False,)

    @property
    def _columns(self) -> Float[Array, "m ..."]:
        return self.X if self.Z is None else self.Z

    @property
    def shape(self) -> tuple[int, int]:
        point: Any = self.program.jaxpr.invars[-1].aval
        return unbatched(self.X, point.ndim + 1)[0], len(self._columns)

    @property
    def tags(self) -> Tags:
        symmetric = self.Z is None and (self.program.symmetric or len(self.swaps) == 2)
        return SYMMETRIC if symmetric else frozenset()

    def _entry(self, x: Array, z: Array) -> Float[Array, ""]:
        arrays = [*self.captured, *jax.tree.leaves(self.kernel)]
        values = [self.program(*arrays, *((z, x) if swap else (x, z))) for swap in self.swaps]
        return (values[0] if len(values) == 1 else 0.5 * (values[0] + values[1])).astype(self.dtype)

    def _tile(self, X: Float[Array, "r ..."], Z: Float[Array, "c ..."]) -> Float[Array, "r c"]:
        return jax.vmap(jax.vmap(self._entry, (None, 0)), (0, None))(X, replicated(Z))

    def _with(self, **fields: Any) -> "KernelOperator":
        """A copy with those fields changed, and no new trace of the kernel."""
        op = copy.copy(self)
        vars(op).update(fields)
        return op

    def matmul(self, x: Float[Array, "m k"]) -> Float[Array, "n k"]:
        x = x.astype(jnp.result_type(x, self.dtype))
        return tiled_product(self._tile, self.X, self._columns, x, self.tags >= SYMMETRIC)

    def transpose(self) -> Operator:
        if self.tags >= SYMMETRIC:
            return self
        Z = None if self.Z is None else self.X
        return self._with(X=self._columns, Z=Z, swaps=(not self.swaps[0],))

    def as_matrix(self) -> Float[Array, "n m"]:
        return self._tile(self.X, self._columns)

    def main_diagonal(self) -> Float[Array, " n"]:
        size = min(self.shape)
        return jax.vmap(self._entry)(self.X[:size], self._columns[:size])

    def rows(self, idx: Int[Array, " r"]) -> Float[Array, "r m"]:
        return self._tile(replicated(self.X)[idx], self._columns)

    def entries(self, rows: Int[Array, " r"], columns: Int[Array, " c"]) -> Float[Array, "r c"]:
        return self._tile(replicated(self.X)[rows], replicated(self._columns)[columns])

    def symmetric_part(self) -> Operator:
        if self.Z is None and not self.tags >= SYMMETRIC:
            return self._with(swaps=(False, True))
        return super().symmetric_part()

    def submatrix(self, idx: Int[Array, " r"]) -> Operator:
        X, Z = jax.tree.map(lambda points: replicated(points)[idx], (self.X, self.Z))
        return self._with(X=X, Z=Z)

    def rescaled(self, scales: Float[Array, " n"]) -> Operator:
        def kept(points: Array) -> Array:  # A masked point may be NaN, so another stands in.
            masked = (scales == 0).reshape(len(points), *[1] * (points.ndim - 1))
            other = jnp.where(masked.all(), 0, points[jnp.argmax(scales != 0)][None])
            return jnp.where(masked, other, points)

        X, Z = jax.tree.map(kept, (self.X, self.Z)) if len(scales) else (self.X, self.Z)
        return Weighted(self._with(X=X, Z=Z), scales)


def _points(X: ArrayLike, name: str) -> Float[Array, "n ..."]:
    points = as_float(X, name)
    if points.ndim == 0:
        raise ValueError(f"`{name}` must have one point in each row, got a scalar.")
    return points
