"""A user's function of two points, traced once so that it can be compared and evaluated.

Tracing separates the arrays that a closure captured from the program that uses them. The arrays
become leaves of a pytree, which gradients reach, and the program becomes its static part.
"""

import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal
from jaxtyping import Array

from .arrays import total
from .devices import alike

UNROLLED = 32
"""A sum of up to this many terms is written out. XLA then fuses a whole tile into one loop,
where a reduction would store an array for each coordinate."""

_EVEN = {"abs", "square", "cos", "cosh"}
_ODD = {"sin", "tanh", "reduce_sum", "broadcast_in_dim", "reshape", "squeeze", "slice"}
_COMMUTATIVE = {"add", "mul", "max", "min", "eq", "ne", "and", "or"}


def _walk(jaxpr: Jaxpr, inputs: Sequence[Any], constant: Callable, apply: Callable) -> list[Any]:
    """Interpret `jaxpr`, looking through `jit`. `inputs` starts with its constants."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(atom: Any) -> Any:
        return constant(atom.val, atom.aval) if isinstance(atom, Literal) else values[atom]

    for eqn in jaxpr.eqns:
        results = [read(atom) for atom in eqn.invars]
        if eqn.primitive.name == "jit":
            inner = eqn.params["jaxpr"]
            held = [constant(x, jax.typeof(x)) for x in inner.consts]
            results = _walk(inner.jaxpr, [*held, *results], constant, apply)
        elif eqn.primitive.name != "pvary":  # `_bind` puts back those that are needed.
            results = apply(eqn, results)
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _bind(eqn: JaxprEqn, args: list[Any]) -> list[Any]:
    if eqn.primitive.name == "reduce_sum" and 0 < args[0].size <= UNROLLED:
        (x,) = args
        for axis in sorted(eqn.params["axes"], reverse=True):
            x = total(lax.index_in_dim(x, i, axis, False) for i in range(x.shape[axis]))
        return [x]
    result = eqn.primitive.bind(*alike(args), **eqn.primitive.get_bind_params(eqn.params))
    return result if eqn.primitive.multiple_results else [result]


def _key(x: Any) -> Hashable:
    """A key for a parameter of an operation. Where in doubt, two keys differ."""
    if isinstance(x, ClosedJaxpr | Jaxpr):
        jaxpr, held = (x.jaxpr, x.consts) if isinstance(x, ClosedJaxpr) else (x, [])
        numbering = _Numbering()
        outputs = numbering.run(jaxpr, range(len(jaxpr.constvars) + len(jaxpr.invars)))
        return tuple(numbering.table), tuple(outputs), _key(held)
    if isinstance(x, list | tuple):
        return tuple(map(_key, x))
    if isinstance(x, jax.Array | np.ndarray):
        x = np.asarray(jax.random.key_data(x) if x.dtype.name.startswith("key") else x)
        return x.dtype, x.shape, x.tobytes()
    return x if isinstance(x, Hashable) else object()


Signed = tuple[int, int]
"""The number of an expression, and a sign."""


class _Numbering:
    """Gives one number to expressions that are equal up to sign and the order of operands."""

    def __init__(self) -> None:
        self.table: dict[Hashable, int] = {}
        self.operands: dict[tuple[str, int], list[Signed]] = {}

    def number(self, *key: Hashable) -> int:
        return self.table.setdefault(key, len(self.table))

    def run(self, jaxpr: Jaxpr, order: Sequence[int]) -> list[Signed]:
        def constant(value: Any, aval: Any) -> Signed:
            value = value if isinstance(value, jax.Array) else np.asarray(value)
            return self.number("constant", aval.dtype, _key(value)), 1

        avals = [var.aval for var in (*jaxpr.constvars, *jaxpr.invars)]
        inputs = [(self.number("input", i, avals[i].str_short()), 1) for i in order]
        return _walk(jaxpr, inputs, constant, self.apply)

    def apply(self, eqn: JaxprEqn, args: list[Signed]) -> list[Signed]:
        name, params, sign = eqn.primitive.name, eqn.params, 1
        shapes = [atom.aval.shape for atom in eqn.invars]  # pyright: ignore[reportAttributeAccessIssue]
        if name == "neg":
            return [(args[0][0], -args[0][1])]
        if name == "sub":
            name, args = "add", [args[0], (args[1][0], -args[1][1])]
        if name in _EVEN or (name == "integer_pow" and params["y"] % 2 == 0):
            args = [(args[0][0], 1)]
        elif name in _ODD or name in ("mul", "div", "dot_general"):
            sign, args = (-1) ** sum(s < 0 for _, s in args), [(x, 1) for x, _ in args]
        if name in ("add", "mul"):
            args = [(y, s * t) for x, s in args for y, t in self.operands.get((name, x), [(x, 1)])]
        if name in _COMMUTATIVE or (name == "dot_general" and [*map(len, shapes)] == [1, 1]):
            outer = name == "dot_general" and eqn.outvars[0].aval.ndim == 2  # pyright: ignore[reportAttributeAccessIssue]
            args = args if outer else sorted(args)
        if name == "add":
            args, sign = min((sorted((x, s * t) for x, s in args), t) for t in (1, -1))
        if name == "custom_jvp_call":
            # Each trace wraps a rule anew. JAX's own have no parameters, so go by their source.
            source = params["jvp_jaxpr_fun"].debug_info.func_src_info
            if os.path.dirname(jax.__file__) + os.sep in source:
                params = params | {"jvp_jaxpr_fun": source}
        key = name, tuple(args), _key(sorted(params.items()))
        results = [(self.number(*key, i), sign) for i in range(len(eqn.outvars))]
        if name in ("add", "mul") and len(args) <= UNROLLED:
            self.operands[name, results[0][0]] = args
        return results


class Program:
    """A traced `fn(*arrays, x, z)`. Programs that compute the same thing are equal.

    Attributes:
        symmetric: Whether swapping x and z provably changes nothing, whatever the arrays hold.
    """

    def __init__(self, jaxpr: Jaxpr):
        self.jaxpr, numbering = jaxpr, _Numbering()
        *arrays, x, z = range(len(jaxpr.constvars) + len(jaxpr.invars))
        result = numbering.run(jaxpr, [*arrays, x, z])
        self._key = tuple(numbering.table), tuple(result)
        self._hash = hash(self._key)
        self.symmetric = numbering.run(jaxpr, [*arrays, z, x]) == result

    def __call__(self, *inputs: Array) -> Array:
        """The function of its captured arrays, then its arguments, in the types that it had."""
        avals: list[Any] = [var.aval for var in (*self.jaxpr.constvars, *self.jaxpr.invars)]
        typed = [
            x if x.dtype == aval.dtype else x.astype(aval.dtype)
            for x, aval in zip(inputs, avals, strict=True)
        ]
        return _walk(self.jaxpr, typed, lambda x, aval: jnp.asarray(x, aval.dtype), _bind)[0]

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key
