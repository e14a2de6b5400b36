"""The boundary between a user's call and traced code."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import lineax as lx
import numpy as np

from .._kernels.devices import on_any_mesh
from .arguments import numeric
from .base import Operator, as_operator
from .sparse import from_library

F = TypeVar("F", bound=Callable[..., Any])


def traceable(x: Any, name: str) -> Any:
    """`x` as something that `jax.jit` accepts, with as little work as that takes."""
    if x is None or isinstance(x, Operator | jax.Array | int | float):
        return x
    if isinstance(x, lx.AbstractLinearOperator):
        plain = all(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(x))
        return x if plain else as_operator(x, name)
    return from_library(x) or numeric(x, name)


def compiled(fn: F) -> F:
    """Run `fn` under `jax.jit`, on operators, arrays, or whatever converts to an array.

    Checks and rule matching then happen once per shape, so an eager call is one dispatch.
    """
    jitted, names = jax.jit(on_any_mesh(fn)), tuple(inspect.signature(fn).parameters)

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) > len(names):
            raise TypeError(f"{fn.__name__}() takes {len(names)} arguments, got {len(args)}.")
        named = {name: traceable(x, name) for name, x in kwargs.items()}
        return jitted(*map(traceable, args, names), **named)

    return cast(F, call)
