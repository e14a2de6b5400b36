"""Structure that is worked out with NumPy, once, and is constant under every JAX transform."""

import hashlib
from collections.abc import Iterator, Set
from functools import lru_cache
from typing import Any, TypeVar

import jax
import numpy as np
from jax.core import Tracer
from jaxtyping import Int

from .._operators.arguments import numeric

S = TypeVar("S", bound="Structure")


class Structure:
    """Arrays that are compared by content, so that an equal structure does not recompile."""

    def __init__(self, *arrays: np.ndarray):
        digest = hashlib.sha256()
        for array in arrays:
            array.setflags(write=False)
            digest.update(repr(array.shape).encode() + array.tobytes())
        self._digest = digest.digest()

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self._digest == other._digest


@lru_cache(maxsize=4)
def remembered(structure: S) -> S:
    """A recent equal structure if there is one, with all that it has worked out already."""
    return structure


def concrete(x: Any, name: str) -> np.ndarray:
    """`x` as a NumPy array of finite numbers or booleans."""
    x = list(x) if isinstance(x, Set | Iterator) else x
    if isinstance(x, list | tuple) and any(isinstance(v, jax.Array) for v in x):
        x = [concrete(v, name) for v in x]  # Stacking them in JAX would give a tracer under jit.
    x = numeric(x, name)
    if isinstance(x, Tracer):
        raise TypeError(
            f"`{name}` is traced, but it decides a sparsity pattern, so its values must be known. "
            "Close over it, or build the Graph, Mesh or design matrix outside and pass that in."
        )
    x = np.asarray(x)
    if not np.isfinite(x).all():
        at = np.argwhere(~np.isfinite(np.atleast_1d(x)))[0]
        raise ValueError(f"`{name}` must be finite, but is not at index {at.tolist()}.")
    return x


def node_numbers(x: np.ndarray, name: str, size: int | None) -> Int[np.ndarray, "m k"]:
    """Rows of node numbers as integers, each from 0 to size − 1."""
    bad = (x < 0) | (x % 1 != 0) | (x >= (np.inf if size is None else size))
    if bad.any():
        row = bad.any(1).argmax()
        span = "from 0" if size is None else f"from 0 to {size - 1}"
        hint = " If they count from 1, subtract 1." if (x.min(), x.max()) == (1, size) else ""
        raise ValueError(
            f"`{name}` must hold whole node numbers {span}, but row {row} is "
            f"{x[row].tolist()}.{hint}"
        )
    return x.astype(np.int64)


def count(value: Any, name: str, least: int) -> int:
    """A size or an order, as a Python integer."""
    if isinstance(value, Tracer):
        raise TypeError(f"`{name}` sets a shape or a pattern, so it must be static, not traced.")
    number = concrete(value, name)
    if number.ndim or number % 1 or number < least:
        got = f"shape {number.shape}" if number.ndim else value
        raise ValueError(f"`{name}` must be an integer of at least {least}, got {got}.")
    return int(number)
