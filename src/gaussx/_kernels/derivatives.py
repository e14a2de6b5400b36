"""Derivative rules that hold at every order and inside every transform.

A factor such as an eigenbasis is computed once and never differentiated. Results that
come from it get their derivatives from an identity, through `implicit`. That is a JAX
primitive and not a `custom_jvp`, because JAX may inline a `custom_jvp` inside `scan`
and so lose its rule without a word. A primitive keeps its rule.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

T = TypeVar("T")
Leaves = Sequence[Any]


def frozen(tree: T) -> T:
    """The same values, as constants for differentiation."""
    return jax.lax.stop_gradient(tree)


def implicit(
    value: Callable[..., T],
    rule: Callable[[Any, Any], T],
    at: Any,
    exact: Callable[[Any], T] | None = None,
) -> T:
    """Compute `value(at)` without differentiating it.

    The derivative is that of `rule(at, moving)` in `moving`, taken at `moving = at`. For
    log det K the rule is `sum(inverse(at) * moving)`. The rule's own value is never used,
    and it is traced only when a derivative is asked for.

    Higher derivatives are those of the rule, in both arguments. If it reads frozen
    factors they would be wrong, so it must then come with `exact`: a slow function equal
    to `value`, which supplies the second and later derivatives.

    None of these functions may close over traced arrays: pass those in `at`.
    """
    outputs, output_tree = jax.tree.flatten(value(frozen(at)))
    inputs, tree = jax.tree.flatten(at)

    def flat_rule(fixed: Leaves, moving: Leaves) -> Leaves:
        return jax.tree.leaves(rule(tree.unflatten(fixed), tree.unflatten(moving)))

    def flat_exact(_: Leaves, moving: Leaves) -> Leaves:
        assert exact is not None
        return jax.tree.leaves(jax.checkpoint(exact)(tree.unflatten(moving)))

    rules = (flat_rule,) if exact is None else (flat_rule, flat_exact)
    return output_tree.unflatten(_implicit.bind(*outputs, *inputs, count=len(outputs), rules=rules))


def limit_order(tree: T, order: int, what: str) -> T:
    """The identity, which raises if it is differentiated more than `order` times."""
    return jax.tree.map(lambda x: _limit.bind(x, order=order, what=what)[0], tree)


def _passthrough(name: str, select: Callable[..., Leaves]) -> Primitive:
    """A primitive whose outputs are some of its inputs, so that it compiles to nothing."""
    primitive = Primitive(f"gaussx_{name}")
    primitive.multiple_results = True
    primitive.def_impl(select)
    primitive.def_abstract_eval(select)
    mlir.register_lowering(primitive, lambda _, *args, **params: select(*args, **params))
    return primitive


def _batch_size(args: Leaves, dims: Leaves) -> int:
    return next(x.shape[d] for x, d in zip(args, dims, strict=True) if d is not None)


_implicit = _passthrough("implicit", lambda *args, count, rules: list(args[:count]))


def _implicit_jvp(primals: Leaves, tangents: Leaves, *, count: int, rules: Leaves) -> Any:
    outputs = _implicit.bind(*primals, count=count, rules=rules)
    at = list(primals[count:])
    moved = {i: t for i, t in enumerate(tangents[count:]) if type(t) is not ad.Zero}
    if not moved:
        return outputs, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in outputs]

    def push(rule: Callable[..., Leaves], directions: Leaves) -> Leaves:
        def along(*values: Any) -> Leaves:
            changed = dict(zip(moved, values, strict=True))
            return rule(at, [changed.get(i, x) for i, x in enumerate(at)])

        return jax.jvp(along, [at[i] for i in moved], list(directions))[1]

    if len(rules) == 1:
        return outputs, push(rules[0], list(moved.values()))
    copies = zip(*map(_fork.bind, moved.values()), strict=True)
    fast, slow = map(push, rules, copies)
    return outputs, [_graft.bind(*pair)[0] for pair in zip(fast, slow, strict=True)]


def _implicit_batch(args: Leaves, dims: Leaves, *, count: int, rules: Leaves) -> Any:
    size, axes = _batch_size(args, dims), list(dims[count:])
    outputs = [batching.bdim_at_front(args[i], dims[i], size) for i in range(count)]
    rules = tuple(jax.vmap(rule, (axes, axes), axis_size=size) for rule in rules)
    return _implicit.bind(*outputs, *args[count:], count=count, rules=rules), [0] * count


ad.primitive_jvps[_implicit] = _implicit_jvp
batching.primitive_batchers[_implicit] = _implicit_batch

# `graft(fast(a), slow(b))`, with `a, b = fork(x)`, is a linear map that runs `fast` and
# differentiates `slow`. Each is the other's transpose, so reverse mode has the same form.
_fork = _passthrough("fork", lambda x: [x, x])
_graft = _passthrough("graft", lambda fast, slow: [fast])


def _graft_batch(args: Leaves, dims: Leaves) -> Any:
    at_front = partial(batching.bdim_at_front, size=_batch_size(args, dims))
    return _graft.bind(*map(at_front, args, dims)), [0]


ad.primitive_jvps[_fork] = lambda xs, ts: (_fork.bind(*xs), [ts[0], ts[0]])
ad.primitive_jvps[_graft] = lambda xs, ts: (_graft.bind(*xs), [ts[1]])
ad.primitive_transposes[_fork] = lambda cts, _: _graft.bind(*map(ad.instantiate_zeros, cts))
ad.primitive_transposes[_graft] = lambda cts, *inputs: [
    ct if ad.is_undefined_primal(x) else None
    for ct, x in zip(_fork.bind(ad.instantiate_zeros(cts[0])), inputs, strict=True)
]
batching.primitive_batchers[_fork] = lambda xs, dims: (_fork.bind(*xs), [dims[0], dims[0]])
batching.primitive_batchers[_graft] = _graft_batch

_limit = _passthrough("limit_order", lambda x, order, what: [x])


def _limit_jvp(primals: Leaves, tangents: Leaves, *, order: int, what: str) -> Any:
    if order == 0:
        raise NotImplementedError(f"gaussx does not have {what}.")
    return _limit.bind(*primals, order=order - 1, what=what), tangents


ad.primitive_jvps[_limit] = _limit_jvp
batching.primitive_batchers[_limit] = lambda xs, dims, **p: (_limit.bind(*xs, **p), dims)
