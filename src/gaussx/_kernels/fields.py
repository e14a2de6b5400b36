"""Reverse mode for functions that are themselves gradients, from forward mode alone.

If f is the gradient of a scalar, each of its derivatives is a symmetric tensor. Transposing one
is then the same as applying it, so JAX never has to run the loops inside f backwards.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

Field = Callable[..., Sequence[Array]]
Direction = dict[int, Any]
"""The tangents of those arguments that move."""


def gradient_field(field: Field, *point: Array) -> Sequence[Array]:
    """`field(*point)`, which must be the gradient of some scalar in all of its arguments."""
    return _apply(field, point, [])


def _apply(field: Field, point: Sequence[Any], directions: Sequence[Direction]) -> Sequence[Array]:
    """The derivative of `field` at `point`, taken along each of the directions in turn."""
    leaves, tree = jax.tree.flatten((list(point), list(directions)))
    return _field.bind(*leaves, field=field, tree=tree)


def _evaluate(*leaves: Array, field: Field, tree: Any) -> Sequence[Array]:
    def along(fn: Field, direction: Direction, *point: Array) -> Sequence[Array]:
        def moved(changed: Direction) -> Sequence[Array]:
            return fn(*(changed.get(i, x) for i, x in enumerate(point)))

        return jax.jvp(moved, [{i: point[i] for i in direction}], [direction])[1]

    point, directions = tree.unflatten(leaves)
    for direction in directions:
        field = partial(along, field, direction)
    return field(*point)


def _moving(tangents: Direction) -> Direction:
    return {i: t for i, t in tangents.items() if type(t) is not ad.Zero}


def _jvp(leaves: Sequence[Any], tangents: Sequence[Any], *, field: Field, tree: Any) -> Any:
    (point, directions), (of_point, of_directions) = (
        tree.unflatten(leaves),
        tree.unflatten(tangents),
    )
    terms = [[*directions, _moving(dict(enumerate(of_point)))]]
    for i, tangent in enumerate(of_directions):
        terms.append([*directions[:i], _moving(tangent), *directions[i + 1 :]])
    parts = [_apply(field, point, term) for term in terms if all(term)]
    return _apply(field, point, directions), [sum(xs[1:], xs[0]) for xs in zip(*parts, strict=True)]


def _transpose(cotangents: Sequence[Any], *leaves: Any, field: Field, tree: Any) -> list[Any]:
    point, directions = tree.unflatten(leaves)
    known = [d for d in directions if not any(map(ad.is_undefined_primal, d.values()))]
    if not (back := _moving(dict(enumerate(cotangents)))):
        return [None] * len(leaves)
    result = _apply(field, point, [*known, back])
    arguments = [*range(len(point)), *(i for direction in directions for i in sorted(direction))]
    return [
        result[i] if ad.is_undefined_primal(x) else None
        for i, x in zip(arguments, leaves, strict=True)
    ]


def _batch(leaves: Sequence[Any], dims: Sequence[Any], *, field: Field, tree: Any) -> Any:
    size = next(x.shape[d] for x, d in zip(leaves, dims, strict=True) if d is not None)
    leaves = [batching.bdim_at_front(x, d, size) for x, d in zip(leaves, dims, strict=True)]
    result = _field.bind(*leaves, field=jax.vmap(field), tree=tree)
    return result, [0] * len(result)


_field = Primitive("gaussx_gradient_field")
_field.multiple_results = True
_field.def_impl(_evaluate)
_field.def_abstract_eval(lambda *leaves, field, tree: tree.unflatten(leaves)[0])
mlir.register_lowering(_field, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_jvps[_field] = _jvp
ad.primitive_transposes[_field] = _transpose
batching.primitive_batchers[_field] = _batch
