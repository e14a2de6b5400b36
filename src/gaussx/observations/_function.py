"""A user's function as a pytree: a static program, with every array that it reads as a leaf."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer, eval_jaxpr
from jax.extend.core import jaxpr_as_fun
from jaxtyping import Array, Float
from scipy.sparse import csr_array

from .._operators.arguments import numeric
from .._operators.base import as_operator
from .._operators.sparsify import as_sparse
from ._colouring import Colouring, colour_hessian, colour_jacobian
from ._detect import Incidence, jacobian_pattern


def _read_pattern(sparsity: Any) -> Incidence:
    """Stored entries of a sparse matrix, or non-zero ones of a dense one."""
    if isinstance(sparsity, np.ndarray | jax.Array | list | tuple):
        if np.ndim(matrix := numeric(sparsity, "sparsity")) != 2:
            raise ValueError(f"`sparsity` must be a matrix, got shape {matrix.shape}.")
        return csr_array(np.asarray(matrix) != 0)
    if not hasattr(sparsity, "row_starts"):
        if (sparse := as_sparse(as_operator(sparsity, "sparsity"))) is None:
            raise TypeError("`sparsity` must be a sparse matrix or a boolean array.")
        sparsity = sparse.pattern
    entries = np.ones(len(sparsity), bool), (sparsity.rows, sparsity.columns)
    return csr_array(entries, shape=sparsity.shape)


class Program:
    """One trace of a function, and its colourings. Compiled code is cached by its identity."""

    def __init__(self, closed: Any, sparsity: Incidence | None):
        jaxpr, count = closed.jaxpr, len(closed.consts)
        *types, x = (
            jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype, weak_type=var.aval.weak_type)
            for var in (*jaxpr.constvars, *jaxpr.invars)
        )
        self.types, self.x, self.sparsity = types, x, sparsity
        self.shape: tuple[int, ...] = closed.out_avals[0].shape
        # Traced again with its constants as arguments, since a cache must not hold a tracer.
        opened = jax.make_jaxpr(lambda *args: eval_jaxpr(jaxpr, args[:count], *args[count:]))
        self.run = jaxpr_as_fun(opened(*types, x))
        # Integers that the function closes over may be indices. Floats may be trained.
        self.fixed = [
            None if isinstance(c, Tracer) or jnp.issubdtype(c.dtype, jnp.inexact) else c
            for c in closed.consts
        ] + [None] * (len(types) - count)

    def __call__(self, x: Array, inputs: list[Array]) -> Array:
        args = [
            v if v.dtype == t.dtype else v.astype(t.dtype)
            for v, t in zip([*inputs, x], [*self.types, self.x], strict=True)
        ]
        return self.run(*args)[0].astype(x.dtype)

    def _pattern(self, fn: Callable[..., Array], rows: int) -> Incidence | None:
        if self.sparsity is None:
            return jacobian_pattern(fn, self.x, self.types, self.fixed)
        if self.sparsity.shape != (shape := (rows, self.x.shape[0])):
            raise ValueError(f"`sparsity` must have shape {shape}, got {self.sparsity.shape}.")
        return self.sparsity

    @cached_property
    def hessian(self) -> Colouring | None:
        """For the Hessian of the sum of the outputs."""
        gradient = jax.grad(lambda x, inputs: self(x, inputs).sum())
        return colour_hessian(self._pattern(gradient, self.x.shape[0]))

    @cached_property
    def jacobian(self) -> Colouring | None:
        return colour_jacobian(self._pattern(self, self.shape[0]))

    @cached_property
    def gram(self) -> Colouring | None:
        """For JᵀJ, whose pattern holds the Hessian of any sum of functions of single outputs."""
        if self.jacobian is None:
            return None
        J = _read_pattern(self.jacobian.pattern)
        return colour_hessian(csr_array(J.T @ J))


class Bound(eqx.Module):
    """x ↦ fn(x, **hyperparams)."""

    inputs: list[Array]
    """What the function closes over, then its own arrays, then the hyperparameters."""
    program: Program = eqx.field(static=True)

    def __call__(self, x: Float[Array, " n"]) -> Array:
        return self.program(x, self.inputs)


class _Source:
    """The part of a function that is not float arrays, and its traces so far."""

    def __init__(self, rest: Any, name: str, n: int, sparsity: Incidence | None):
        self.rest, self.name, self.n, self.sparsity = rest, name, n, sparsity
        self.traces: dict[Any, tuple[Program, list[Array]]] = {}


class Function(eqx.Module):
    """fn(x, **hyperparams) for x of shape (n,). It is traced once per shape of its arguments."""

    arrays: Any
    source: _Source = eqx.field(static=True)

    def __init__(self, fn: Callable[..., Any], name: str, n: int, sparsity: Any):
        if not callable(fn):
            raise TypeError(f"`{name}` must be a function, got {type(fn).__name__}.")
        if not isinstance(n, int | np.integer) or n < 1:
            raise ValueError(f"The number of latents must be a positive integer, got {n!r}.")
        self.arrays, rest = eqx.partition(fn, eqx.is_inexact_array)
        pattern = None if sparsity is None else _read_pattern(sparsity)
        self.source = _Source(rest, name, int(n), pattern)

    def bind(self, values: dict[str, Any]) -> Bound:
        """The function at those hyperparameters, each an array or a pytree of them."""
        source = self.source
        given, static = eqx.partition(
            {name: _argument(value, name) for name, value in values.items()}, eqx.is_array_like
        )
        leaves, tree = jax.tree.flatten(jax.tree.map(jnp.asarray, (self.arrays, given)))
        # The type of x is not known yet, so the trace is made in the widest one.
        x = jax.ShapeDtypeStruct((source.n,), jnp.result_type(float))
        types = [
            jax.ShapeDtypeStruct(
                v.shape, x.dtype if jnp.issubdtype(v.dtype, jnp.floating) else v.dtype
            )
            for v in leaves
        ]

        def flat(leaves: list[Array], x: Array) -> Array:
            arrays, given = tree.unflatten(leaves)
            out = eqx.combine(arrays, source.rest)(x, **eqx.combine(given, static))
            return jnp.asarray(numeric(out, f"the result of {source.name}"))

        key = tree, x, tuple(types), tuple(jax.tree.leaves(static))
        if (trace := source.traces.get(key)) is None:
            closed = jax.make_jaxpr(flat)(types, x)
            with jax.ensure_compile_time_eval():
                consts = [c if isinstance(c, jax.Array) else jnp.asarray(c) for c in closed.consts]
            trace = source.traces[key] = Program(closed, source.sparsity), consts
        return Bound([*trace[1], *leaves], trace[0])


def _argument(value: Any, name: str) -> Any:
    is_data = isinstance(value, list) or (hasattr(value, "to_numpy") and hasattr(value, "shape"))
    return numeric(value, name) if is_data else value


def as_names(hyperparams: Any) -> tuple[str, ...]:
    """Hyperparameter names, from one or several."""
    names = (hyperparams,) if isinstance(hyperparams, str) else tuple(hyperparams)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"`hyperparams` must hold names, got {hyperparams!r}.")
    return names
