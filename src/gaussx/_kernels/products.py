"""Matrix products: at full precision, and written out where the matrices are tiny."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

from .arrays import total
from .devices import alike

Matmul = Callable[[Array], Array]

TINY = 8
"""Up to this size, matrix routines are written as elementwise operations. XLA fuses those
across a `vmap` batch, where a library call would cost more than its arithmetic."""


def dot(a: Float[Array, "*N n m"], b: Float[Array, "*N m k"]) -> Float[Array, "*N n k"]:
    """A matrix product at full precision, which GPUs and TPUs do not give by default."""
    if a.size and b.size and max(*a.shape[-2:], b.shape[-1]) <= TINY:
        return elementwise_dot(a, b)
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def product(*matrices: Float[Array, "*N n m"]) -> Array:
    """The product of matrices, or of stacks of them. A stack of one is broadcast.

    If the inner sizes are tiny it holds no reduction, so it may be part of a `kernel_scan`.
    """

    def times(a: Array, b: Array) -> Array:
        return (elementwise_dot if 0 < a.shape[-1] <= TINY else dot)(a, b)

    return reduce(times, matrices)


@jax.jit
def elementwise_dot(a: Float[Array, "*N n m"], b: Float[Array, "*N m k"]) -> Array:
    """A matrix product with no reduction in it, which XLA can fuse with its neighbours.

    It is a primitive so that its gradient is such a product too. Autodiff would give sums over
    broadcasts, which XLA stores in full.
    """
    rank, dtype = max(a.ndim, b.ndim), jnp.result_type(a, b)
    a, b = (x if x.dtype == dtype else x.astype(dtype) for x in (a, b))
    return _elementwise.bind(*alike([lax.broadcast_to_rank(x, rank) for x in (a, b)]))


@jax.jit
def _written_out(a: Array, b: Array) -> Array:
    columns, rows = jnp.split(a, a.shape[-1], axis=-1), jnp.split(b, b.shape[-2], axis=-2)
    return total(column * row for column, row in zip(columns, rows, strict=True))


def _transpose(ct: Any, a: Any, b: Any) -> list[Array | None]:
    def summed(x: Array, like: Any) -> Array:
        spread = [i for i, size in enumerate(like.aval.shape) if size != x.shape[i]]
        return x.sum(spread, keepdims=True)

    ct = ad.instantiate_zeros(ct)
    if ad.is_undefined_primal(a):
        return [summed(product(ct, b.mT), a), None]
    return [None, summed(product(a.mT, ct), b)]


def _batch(args: Sequence[Array], dims: Sequence[int | None]) -> tuple[Array, int]:
    pairs = zip(args, dims, strict=True)
    a, b = (x[None] if d is None else jnp.moveaxis(x, d, 0) for x, d in pairs)
    return elementwise_dot(a, b), 0


_elementwise = Primitive("gaussx_dot")
_elementwise.def_impl(_written_out)
_elementwise.def_abstract_eval(lambda a, b: jax.make_jaxpr(_written_out)(a, b).out_avals[0])
mlir.register_lowering(_elementwise, mlir.lower_fun(_written_out, multiple_results=False))
ad.defjvp(
    _elementwise, lambda t, _, b: elementwise_dot(t, b), lambda t, a, _: elementwise_dot(a, t)
)
ad.primitive_transposes[_elementwise] = _transpose
batching.primitive_batchers[_elementwise] = _batch


def tdot(a: Float[Array, "n m"], b: Float[Array, "n k"]) -> Float[Array, "m k"]:
    """aᵀb. XLA copies the operand that it transposes, so that should be the narrower one."""
    return dot(a.T, b) if a.shape[1] <= b.shape[1] else dot(b.T, a).T


def weighted_gram(U: Float[Array, "n k"], weights: Float[Array, " n"]) -> Float[Array, "k k"]:
    """Uᵀ diag(weights) U."""
    # Slicing the rows would gather a sharded array, so each device's share is sliced by itself.
    shares = math.gcd(len(U), jax.typeof(U).sharding.mesh.size or jax.device_count())
    rows = max(2**18 // max(U.shape[1] * shares, 1), 4 * U.shape[1])

    def whole(U: Array, weights: Array) -> Array:
        return dot((weights[:, None] * U).T, U)

    def in_cache(U: Array, weights: Array) -> Array:
        def add(i: Array, gram: Array) -> Array:
            return gram + whole(
                *(lax.dynamic_slice_in_dim(x, i * rows, rows) for x in (U, weights))
            )

        count = len(U) // rows
        return lax.fori_loop(0, count, add, whole(U[count * rows :], weights[count * rows :]))

    def by_shares(U: Array, weights: Array) -> Array:
        parts = U.reshape(shares, len(U) // shares, U.shape[1]), weights.reshape(shares, -1)
        return jax.vmap(in_cache)(*parts).sum(0)

    if len(U) < 2 * rows * shares:
        return whole(U, weights)
    # A CPU spends longer on an n×k temporary than on the product.
    cpu = in_cache if shares == 1 else by_shares
    return lax.platform_dependent(U, weights, cpu=cpu, default=whole)


def kron_apply(maps: Sequence[Matmul], sizes: Sequence[int], x: Float[Array, "n k"]) -> Array:
    """(M₁ ⊗ M₂ ⊗ …) x, where `maps[i]` multiplies by Mᵢ, which has `sizes[i]` columns."""
    shape = [*sizes, x.shape[1]]
    for apply in maps:
        x = apply(x.reshape(shape[0], math.prod(shape[1:]))).T
        shape = [*shape[1:], x.shape[1]]
    return x.reshape(shape[0], math.prod(shape[1:])).T
