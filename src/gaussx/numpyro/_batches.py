"""Batch axes in front of the leaves of an operator."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array


def broadcast(**shapes: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return jnp.broadcast_shapes(*shapes.values())
    except ValueError:
        given = " and ".join(f"{shape} ({name})" for name, shape in shapes.items())
        raise ValueError(f"The batch shapes {given} do not broadcast.") from None


def stretched(x: Array, batch: tuple[int, ...], size: int) -> Array:
    return jnp.broadcast_to(x, (*batch, size))


def padded(tree: Any, count: int) -> Any:
    return jax.tree.map(lambda x: x.reshape((1,) * count + x.shape), tree) if count else tree


def leading(tree: Any, rank: int) -> tuple[int, ...]:
    return next((x.shape[:rank] for x in jax.tree.leaves(tree)), (1,) * rank)


def mapped(fn: Callable[..., Any], rank: int) -> Callable[..., Any]:
    return mapped(jax.vmap(fn), rank - 1) if rank else fn


def each(fn: Callable[..., Array], rank: int, trees: list[Any], *arrays: Array) -> Array:
    """fn(*trees, *arrays), for trees with `rank` batch axes and arrays of shape (..., *batch, m).

    An axis that all the trees share stays in the arrays, so one factorisation serves all of it.
    """
    if not rank:
        return fn(*trees, *arrays)
    axes = [None if leading(tree, 1) == (1,) else 0 for tree in trees]
    trees = [
        jax.tree.map(lambda x: x[0], tree) if axis is None else tree
        for tree, axis in zip(trees, axes, strict=True)
    ]
    rest, axis = partial(each, fn, rank - 1), arrays[0].ndim - 1 - rank
    if 0 in axes:
        rest = jax.vmap(rest, (axes, *[axis] * len(arrays)), axis)
    return rest(trees, *arrays)
