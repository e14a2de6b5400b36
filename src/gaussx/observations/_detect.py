"""Which entries of a Jacobian can be non-zero, from the program of its product with a vector.

That program is linear in the vector and has custom derivative rules written out, so few
primitives matter. Each array gets a boolean matrix with a row per element and a column per entry
of the vector. A primitive with no rule makes all its outputs depend on all its inputs.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import Tracer
from jax.extend.core import Literal
from scipy.sparse import csr_array

from ._flows import Flow, UnknownError, flows

Incidence = Any
"""A boolean `csr_array`, whose own annotations are too loose to check against."""

_CALLS = {"jit", "closed_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call"}


class Value(NamedTuple):
    """What is known of one array."""

    needs: Incidence | None = None
    """None if it depends on nothing. A single row stands for every element."""
    known: Callable[[], Any] | None = None
    """Gives its value, if that is fixed. Few are ever asked for: those that are indices."""


def jacobian_pattern(
    fn: Callable[..., Any], x: jax.ShapeDtypeStruct, inputs: list[Any], fixed: list[Any]
) -> Incidence | None:
    """The pattern of ∂fn(x, inputs)/∂x at every x, or None if it is too full to be worth storing.

    `fixed` has the value of each input that never changes, and None for the others.
    """

    def product(v: Any, x: Any, inputs: Any) -> Any:
        return jax.jvp(lambda x: fn(x, inputs), (x,), (v,))[1]

    closed, n = jax.make_jaxpr(product)(x, x, inputs), x.shape[0]
    seed = Value(_incidence(np.arange(n), np.arange(n), (n, n)))
    try:
        (out,) = _run(closed, [seed, Value(), *map(_constant, fixed)], max(2**24, 128 * n))
    except UnknownError:
        return None
    rows = math.prod(closed.out_avals[0].shape)  # pyright: ignore[reportAttributeAccessIssue]
    if out.needs is None:
        return csr_array((rows, n), dtype=bool)
    if out.needs.shape[0] == rows:
        return out.needs
    return out.needs[np.zeros(rows, int)] if 2 * out.needs.nnz <= n else None


def _constant(value: Any) -> Value:
    return Value() if value is None or isinstance(value, Tracer) else Value(None, lambda: value)


def _run(program: Any, inputs: Sequence[Value], limit: int) -> list[Value]:
    jaxpr = getattr(program, "jaxpr", program)
    env = dict(zip(jaxpr.constvars, map(_constant, getattr(program, "consts", ())), strict=True))
    env.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> Value:
        return _constant(atom.val) if isinstance(atom, Literal) else env[atom]

    for eqn in jaxpr.eqns:
        env.update(zip(eqn.outvars, _step(eqn, list(map(read, eqn.invars)), limit), strict=True))
    return list(map(read, jaxpr.outvars))


def _step(eqn: Any, inputs: list[Value], limit: int) -> list[Value]:
    name, params = eqn.primitive.name, eqn.params
    sizes = [math.prod(getattr(var.aval, "shape", ())) for var in eqn.outvars]
    if any(hasattr(var.aval, "inner_aval") for var in eqn.invars):
        raise UnknownError  # What is written to a mutable array can reach any later read of it.
    if name in _CALLS:
        return _run(params["jaxpr" if "jaxpr" in params else "call_jaxpr"], inputs, limit)
    if name == "optimization_barrier":
        return inputs
    if all(value.needs is None for value in inputs):
        if eqn.effects or any(value.known is None for value in inputs):
            return [Value()] * len(sizes)
        results = cache(partial(_evaluate, eqn, inputs))
        return [Value(None, lambda k=k: results()[k]) for k in range(len(sizes))]
    if name == "cond":
        branches = zip(*(_run(b, inputs[1:], limit) for b in params["branches"]), strict=True)
        return [Value(_union([v.needs for v in values], limit)) for values in branches]
    try:
        with jax.ensure_compile_time_eval():
            moving = [value.needs is not None for value in inputs]
            outputs = flows(eqn, moving, [value.known for value in inputs])
    except UnknownError:
        return [Value(_union([_pooled(value.needs) for value in inputs], limit))] * len(sizes)
    return [
        Value(_union([_carry(inputs[k].needs, path, limit) for k, path in output], limit))
        for output in outputs
    ]


def _evaluate(eqn: Any, inputs: list[Value]) -> list[Any]:
    values = [value.known() for value in inputs if value.known]
    results = eqn.primitive.bind(*values, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def _incidence(rows: Any, columns: Any, shape: tuple[int, int]) -> Incidence:
    return csr_array((np.ones(len(rows), bool), (rows, columns)), shape=shape)


def _pooled(needs: Incidence | None) -> Incidence | None:
    """One row, with what any element needs."""
    if needs is None or needs.shape[0] == 1:
        return needs
    columns = np.flatnonzero(np.bincount(needs.indices))
    return _incidence(np.zeros_like(columns), columns, (1, needs.shape[1]))


def _carry(needs: Incidence | None, path: list[Flow], limit: int) -> Incidence | None:
    for targets, sources, size in path:
        if needs is None or not len(targets):
            return None
        if needs.shape[0] == 1:
            if len(targets) >= size:
                continue
            sources = np.zeros_like(sources)
        if np.diff(needs.indptr)[sources].sum() > limit:
            return _pooled(needs)
        needs = _incidence(targets, sources, (size, needs.shape[0])) @ needs
    return needs


def _union(candidates: list[Incidence | None], limit: int) -> Incidence | None:
    if not (parts := [part for part in candidates if part is not None]):
        return None
    rows = max(part.shape[0] for part in parts)
    if any(part.shape[0] < rows and part.nnz * rows > limit for part in parts):
        return _union(list(map(_pooled, parts)), limit)
    full = [part if part.shape[0] == rows else part[np.zeros(rows, int)] for part in parts]
    return sum(full[1:], full[0])
