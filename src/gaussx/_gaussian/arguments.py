"""Means, covariances and noise as users give them."""

from typing import Any

import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Float

from .._operators.arguments import as_float, shaped
from .._operators.base import PSD, Operator, as_operator, as_square
from .._operators.declared import Declared, undeclared
from .._operators.dense import Dense
from .._operators.diagonal import Diagonal
from .._operators.sparse import from_library


def as_mean(loc: Any, name: str, size: int) -> Float[Array, " n"]:
    """A vector of that size, from one or from a scalar."""
    loc = shaped(loc, name, (size,), ())
    return loc if loc.ndim else jnp.broadcast_to(loc, (size,))


def as_noise(noise: Any, size: int) -> Operator:
    """A covariance, from a variance, a vector of variances or an operator."""
    noise = from_library(noise) or noise
    if not isinstance(noise, lx.AbstractLinearOperator):
        noise = shaped(noise, "noise", (), (size,), (size, size))
        noise = Diagonal(noise, size) if noise.ndim < 2 else noise
    return as_square(noise, "noise", size)


def as_design(matrix: Any, name: str, size: int | None = None) -> Operator:
    """An operator that acts on vectors of that size, if given. A vector is one row."""
    matrix = from_library(matrix) or matrix
    if not isinstance(matrix, lx.AbstractLinearOperator):
        matrix = jnp.atleast_2d(as_float(matrix, name))
    op = as_operator(matrix, name)
    if size not in (None, op.shape[1]):
        raise ValueError(f"`{name}` must have {size} columns, got shape {op.shape}.")
    return op


def as_data(y: Any, name: str, size: int) -> Float[Array, " m"]:
    """A vector of observed values. One value may be given as a scalar."""
    return shaped(y, name, (size,), *([()] if size == 1 else [])).reshape(size)


def standard_form(cov: Operator) -> Operator:
    """`cov`, with one pytree structure for all dense ones, so that they can be `scan` carries."""
    inner = undeclared(cov)
    if not isinstance(inner, Dense):
        return cov
    return Declared(
        inner if type(inner) is Dense and not inner.tags else Dense(inner.as_matrix()), PSD
    )
