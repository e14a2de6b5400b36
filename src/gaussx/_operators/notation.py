"""Operators printed as the expressions that they stand for."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import lineax as lx


def notation(x: Any) -> str:
    """An array by its type, and an operator by its `template`, or else as a call of its class.

    A template is a format for the operator's parts, or an infix if it starts with a space.
    The parts are its fields that are not static, unless `printed` lists others.
    """
    if not isinstance(x, lx.AbstractLinearOperator) and not hasattr(x, "template"):
        return eqx.tree_pformat(x, width=10**6)
    parts, template = list(_parts(x)), getattr(x, "template", None)
    if template is None:
        return f"{type(x).__name__}({', '.join(map(notation, parts))})"
    if not template.startswith(" "):
        return template.format(*map(notation, parts))
    return template.join(
        f"({notation(part)})" if getattr(part, "template", None) == " + " else notation(part)
        for part in parts
    )


def _parts(op: Any) -> Iterator[Any]:
    if hasattr(op, "printed"):
        yield from op.printed()
        return
    for field in dataclasses.fields(op):
        if not field.metadata.get("static"):
            yield from jax.tree.leaves(getattr(op, field.name), lambda x: isinstance(x, eqx.Module))
