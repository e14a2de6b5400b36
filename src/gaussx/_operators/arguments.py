"""Turning what users pass into checked arrays of one float type."""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Bool, Float, Int

T = TypeVar("T")
ArrayLike = jax.typing.ArrayLike | Sequence[Any]

DENSE_LIMIT = 8192
"""The largest n at which a structured operand may be treated as an n×n matrix."""


class TooLargeError(ValueError):
    """A structured operand has no rule, and is too large to treat as dense."""


def check_dense(size: int, what: str, hint: str = "") -> None:
    """Refuse a dense step on `what` if it is above the limit."""
    if size > DENSE_LIMIT:
        raise TooLargeError(
            f"No structured rule covers {what}, and its size {size:,} is above the limit of "
            f"{DENSE_LIMIT:,} for a dense step. {hint}Pass op.as_matrix() to go dense on purpose, "
            "or gaussx.factorize(op, method=gaussx.Iterative(key)) to solve by products alone. "
            "gaussx.explain(op) shows which rules apply."
        )


def unbatched(leaf: Array, ndim: int) -> tuple[int, ...]:
    """The shape of an operator's leaf, which has extra axes if it came out of `vmap`."""
    if leaf.ndim > ndim:
        raise ValueError(
            f"An operator holds a batch: it has an array of shape {leaf.shape} where {ndim} axes "
            "were expected. Use it under jax.vmap."
        )
    return leaf.shape


def find_part(tree: Any, cls: type[T]) -> T | None:
    """The first node of that class anywhere in `tree`."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, cls))
    return next((node for node in nodes if isinstance(node, cls)), None)


def is_sparse_matrix(x: Any) -> bool:
    """Whether `x` is a sparse matrix from SciPy or JAX. Importing either to ask is slow."""
    return (hasattr(x, "tocsr") or hasattr(x, "n_sparse")) and x.ndim == 2


def numeric(x: Any, name: str) -> Array | np.ndarray:
    """`x` as a JAX or NumPy array of real numbers or booleans, in its own dtype."""
    if x is None:
        raise TypeError(f"`{name}` must be an array of numbers, got None.")
    if isinstance(x, list | tuple) and any(isinstance(v, jax.Array) for v in jax.tree.leaves(x)):
        x = jnp.asarray(x)
    if not isinstance(x, jax.Array):
        if (todense := getattr(x, "todense", None)) is not None:
            check_dense(max(np.shape(x)), f"the sparse matrix `{name}`")
            x = todense()
        if np.ma.is_masked(x):
            raise ValueError(f"`{name}` is a masked array. Pass its data, and `mask=` if needed.")
        given = type(x).__name__
        try:
            x = np.asarray(x)
            if x.dtype == object and any(isinstance(entry, str) for entry in x.flat):
                raise TypeError("it holds text. For labels, use pandas' factorize or get_dummies.")
            x = x.astype(float) if x.dtype == object else x  # As pandas' nullable types give.
        except (TypeError, ValueError) as error:
            raise TypeError(f"`{name}` must be an array of numbers, got {given}: {error}") from None
    if x.dtype.kind in "mM":
        raise TypeError(
            f"`{name}` holds dates or durations, which have no unit as numbers. For days, pass "
            f"`({name} - {name}.min()) / np.timedelta64(1, 'D')`."
        )
    if x.dtype.kind not in "iub" and not _is_float(x):
        raise TypeError(f"`{name}` must hold real numbers, got dtype {x.dtype}.")
    return x


def as_float(x: Any, name: str) -> Float[Array, "..."]:
    """`x` as a float array. Integers and Python numbers adopt the type of what they meet."""
    if isinstance(x, int | float) and not isinstance(x, np.generic):
        return jnp.asarray(float(x))
    x = numeric(x, name)
    x = x if isinstance(x, jax.Array) else jnp.asarray(x)
    return x if x.dtype.kind not in "iub" else x * 1.0


def shaped(x: Any, name: str, *shapes: tuple[int | str, ...]) -> Float[Array, "..."]:
    """`x` as a float array that has one of `shapes`, in which a string is any length."""
    x = as_float(x, name)
    for shape in shapes:
        if len(shape) == x.ndim and all(
            isinstance(want, str) or want == got for want, got in zip(shape, x.shape, strict=True)
        ):
            return x
    expected = " or ".join(str(shape).replace("'", "") for shape in shapes)
    raise ValueError(f"`{name}` must have shape {expected}, got {x.shape}.")


def _is_float(x: Any) -> bool:
    # A kernel may hold a random key, whose dtype has no kind.
    return getattr(x.dtype, "kind", None) == "f" or x.dtype == jnp.bfloat16


def float_type(tree: Any) -> jnp.dtype:
    """The type that JAX promotes the float leaves to, and at least float32."""
    floats = [x for x in jax.tree.leaves(tree) if _is_float(x)]
    floats = [x for x in floats if not getattr(x, "weak_type", False)] or floats
    if not floats:
        return jnp.result_type(float)
    return jnp.dtype("float64" if any(x.dtype.itemsize == 8 for x in floats) else "float32")


def promote(tree: T) -> T:
    """`tree` with all its float leaves in their common type."""
    dtype = float_type(tree)

    def settled(x: Any) -> bool:
        return not _is_float(x) or (x.dtype == dtype and not getattr(x, "weak_type", True))

    if all(map(settled, jax.tree.leaves(tree))):
        return tree
    return jax.tree.map(lambda x: x if settled(x) else jnp.asarray(x, dtype), tree)


def as_mask(mask: Any, name: str, size: int) -> Bool[Array, " n"] | Bool[np.ndarray, " n"]:
    """A boolean vector: a NumPy array if its values are known, else a tracer."""
    mask = numeric(mask, name)
    if mask.dtype != bool:
        raise TypeError(f"`{name}` must be boolean, True where observed; got dtype {mask.dtype}.")
    if mask.shape != (size,):
        raise ValueError(f"`{name}` must have shape ({size},), got {mask.shape}.")
    return mask if isinstance(mask, Tracer) else np.asarray(mask)


def as_indices(idx: ArrayLike | slice | Any, name: str, size: int) -> Int[Array | np.ndarray, " m"]:
    """Read `idx` as NumPy would, and check it now if its values are known."""
    idx = np.arange(size)[idx] if isinstance(idx, slice) else numeric(idx, name)
    traced = isinstance(idx, Tracer)
    if idx.dtype == bool:
        if traced:
            raise TypeError(
                f"`{name}` is a traced boolean mask, which leaves the result's size unknown. "
                "Pass integer indices, or a NumPy mask."
            )
        return np.flatnonzero(as_mask(idx, name, size))
    if idx.ndim > 1:
        raise ValueError(f"`{name}` must be a vector of indices, got shape {idx.shape}.")
    if idx.size == 0:
        return np.zeros(0, int)
    if idx.dtype.kind not in "iu":
        raise TypeError(f"`{name}` must hold integers, got dtype {idx.dtype}.")
    if traced:
        return idx.reshape(-1)
    idx = np.asarray(idx).astype(int).reshape(-1)
    if (outside := idx[(idx < -size) | (idx >= size)]).size:
        raise ValueError(f"`{name}` holds {outside[0]}, which is out of range for size {size}.")
    ordered = np.sort(idx % size)
    if (repeats := ordered[1:][ordered[1:] == ordered[:-1]]).size:
        raise ValueError(f"`{name}` holds index {repeats[0]} more than once.")
    return idx


def split_indices(
    idx: Int[Array, " m"], size: int
) -> tuple[Int[Array, " m"], Int[Array, " rest"], Bool[Array, ""]]:
    """Non-negative indices, the others in ascending order, and whether `idx` was valid."""
    if len(idx) > size:
        raise ValueError(f"Got {len(idx)} indices for size {size}, so some are repeated.")
    idx = idx.astype(int)
    in_range = ((idx >= -size) & (idx < size)).all()
    idx = idx % max(size, 1)
    # The entry at position p of the rest is p, plus the number of indices that it has passed.
    ordered, positions = jnp.sort(idx), jnp.arange(size - len(idx))
    method = "compare_all" if len(idx) <= 32 else "scan"
    passed = jnp.searchsorted(ordered - jnp.arange(len(idx)), positions, "right", method=method)
    return idx, positions + passed, in_range & (ordered[1:] != ordered[:-1]).all()
