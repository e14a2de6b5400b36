"""Gathers and scatters through index tables that were checked on the host."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

Index = Int[Array | np.ndarray, "..."]


def table(indices: Index) -> Int[Array, "..."]:
    """Host indices as an array that XLA does not try to fold, which is slow for large ones."""
    if not isinstance(indices, np.ndarray):
        return indices
    return lax.optimization_barrier(jnp.asarray(indices, jnp.int32))


def take(x: Float[Array, "n ..."], indices: Index) -> Float[Array, "..."]:
    """x[indices]."""
    if indices.size == 0:
        return jnp.zeros(indices.shape + x.shape[1:], x.dtype)
    return x.at[table(indices)].get(mode="promise_in_bounds", wrap_negative_indices=False)


def add_at(x: Float[Array, "n ..."], indices: Index, updates: Array) -> Float[Array, "n ..."]:
    """`x`, with each update added at its index."""
    return x.at[table(indices)].add(updates, mode="promise_in_bounds", wrap_negative_indices=False)


def collect(size: int, indices: Index, updates: Array) -> Float[Array, "size ..."]:
    """The sum of the updates that have each index."""
    return add_at(
        jnp.zeros((size, *updates.shape[indices.ndim :]), updates.dtype), indices, updates
    )
