"""Arrays that are spread over several devices.

JAX records in an array's type how it lies on a mesh, and then asks each product, gather and loop
to say how its result lies. `on_any_mesh` takes those marks off a public function's arguments and
puts them on its results, so that no formula needs to know about devices.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
from jax import lax
from jax.core import Tracer
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import (
    AxisType,
    ManualAxisType,
    PartitionSpec,
    get_abstract_mesh,
    use_abstract_mesh,
)
from jaxtyping import Array

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
Arrays = list[Array]
Function = Callable[[Arrays], Any]


def on_any_mesh(fn: F) -> F:
    """`fn`, also for explicit mesh axes and inside `shard_map`. It goes under `jax.jit`."""

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs))
        arrays = [x for x in leaves if isinstance(x, jax.Array)]
        if all(jax.typeof(x).sharding.mesh.empty for x in arrays):
            return fn(*args, **kwargs)

        def flat(arrays: Arrays) -> Any:
            new = iter(arrays)
            changed = [next(new) if isinstance(x, jax.Array) else x for x in leaves]
            args, kwargs = tree.unflatten(changed)
            return fn(*args, **kwargs)

        return _automatically(functools.partial(_locally, flat), arrays)

    return cast(F, call)


def _automatically(fn: Function, arrays: Arrays) -> Any:
    """Run `fn` with explicit axes made automatic, so that XLA lays out each step."""
    types = [jax.typeof(x) for x in arrays]
    mesh = next((t.sharding.mesh for t in types if t.sharding.mesh.explicit_axes), None)
    if mesh is None:
        return fn(arrays)
    automatic = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
    with use_abstract_mesh(automatic):
        result = fn(jax.reshard(arrays, PartitionSpec()))  # On automatic axes, this moves nothing.
    axes = [axis for t in types for axis in zip(t.shape, t.sharding.spec, strict=True)]
    splits = {length: split for length, split in axes if length and split}
    with use_abstract_mesh(mesh):
        return jax.tree.map(lambda x: jax.reshard(x, _layout(jax.typeof(x).shape, splits)), result)


def _layout(shape: tuple[int, ...], splits: dict[int, Any]) -> PartitionSpec:
    """Split the longest axis that has a split argument's length, or a multiple, as N blocks do."""
    for i in sorted(range(len(shape)), key=lambda i: -shape[i]):
        for length in sorted(splits, reverse=True):
            if shape[i] % length == 0:
                return PartitionSpec(*[None] * i, splits[length])
    return PartitionSpec()


def _varying(x: Array) -> frozenset[Any]:
    """The axes of `shard_map` along which `x` differs between devices."""
    return jax.typeof(x).manual_axis_type.varying


def alike(tree: T) -> T:
    """Under `shard_map`, `tree` with each leaf typed as varying along every axis that any does."""
    if not (axes := frozenset().union(*map(_varying, jax.tree.leaves(tree)))):
        return tree
    return jax.tree.map(lambda x: lax.pcast(x, tuple(axes - _varying(x)), to="varying"), tree)


def _locally(fn: Function, arrays: Arrays) -> Any:
    """Run `fn`, which must not communicate, as each device's own single-device program."""
    axes = frozenset().union(*map(_varying, arrays))
    if not axes:
        return fn(arrays)
    # This cast is what sums the gradient of a shared argument over the devices.
    plain = [_mark.bind(x, axes=frozenset()) for x in alike(arrays)]
    # A traced array that a user's function closes over has had no cast, so JAX must keep track.
    if any(isinstance(x, Tracer) for x in jax.make_jaxpr(fn)(plain).consts):
        return fn(arrays)
    return jax.tree.map(lambda x: _mark.bind(x, axes=axes), fn(plain))


def _marked_type(x: Any, axes: frozenset[Any]) -> Any:
    sharding = x.sharding.update(mesh=get_abstract_mesh())  # A constant has no mesh yet.
    return x.update(sharding=sharding, manual_axis_type=ManualAxisType(varying=axes))


# The identity, with `axes` as the varying axes of its result. Unlike `pcast`, it never sums.
_mark = Primitive("gaussx_mark")
_mark.def_impl(lambda x, axes: x)
_mark.def_abstract_eval(_marked_type)
mlir.register_lowering(_mark, lambda _, x, axes: [x])
ad.deflinear2(_mark, lambda ct, x, axes: [_mark.bind(ct, axes=x.aval.manual_axis_type.varying)])
batching.primitive_batchers[_mark] = lambda xs, dims, axes: (_mark.bind(*xs, axes=axes), dims[0])
