"""Arguments that may be a scalar, a matrix or an operator."""

from typing import Any

import lineax as lx
from jaxtyping import Array

from .._operators.arguments import as_float, promote
from .._operators.base import Operator, as_operator

Value = Array | Operator


def as_value(x: Any, name: str) -> Value:
    """An operator if `x` is one, else a float array."""
    return as_operator(x, name) if isinstance(x, lx.AbstractLinearOperator) else as_float(x, name)


def square_values(**named: Any) -> list[Any]:
    """The arguments in one float type. They are all scalars, or all square and of one size."""
    values = [as_value(x, name) for name, x in named.items()]
    shapes = {name: tuple(value.shape) for name, value in zip(named, values, strict=True)}
    for name, shape in shapes.items():
        if shape != shape[:1] * 2:
            raise ValueError(f"`{name}` must be a scalar or square, got shape {shape}.")
    if len(set(shapes.values())) > 1:
        given = ", ".join(f"`{name}` {shape}" for name, shape in shapes.items())
        raise ValueError(f"The arguments must have one size, got {given}.")
    return promote(values)


def any_operator(*values: Value) -> bool:
    """Whether the result should be an operator."""
    return any(isinstance(value, Operator) for value in values)
