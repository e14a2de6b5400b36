"""The support of a constrained law, and unconstrained coordinates on it."""

# NumPyro's base classes declare as plain methods and properties what is jitted or constant here.
# pyright: reportIncompatibleMethodOverride=false

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import lax
from jaxtyping import Array, Bool, Float
from numpyro.distributions import constraints

from .._factor.constrained import precision_form
from .._kernels.arrays import epsilon
from .._operators.arguments import as_float, promote
from .._operators.base import Operator

Law = Any
"""A `MultivariateNormal`, which is defined on top of this module."""


@jax.jit
def constraint_rows(cov: Operator) -> Any:
    form = precision_form(cov)
    return form and form.constraints


def _reflectors(A: Float[Array, "k n"]) -> Float[Array, "k n"]:
    """Householder's unit vectors, whose reflections take the rows of A into the first k axes."""
    positions = jnp.arange(A.shape[1])

    def step(A: Array, j: Array) -> tuple[Array, Array]:
        row = jnp.where(positions >= j, A[j], 0)
        row /= jnp.linalg.norm(row)
        # The usual sign flips at zero, where rounding would let two programs choose two bases.
        v = row + jnp.where(positions == j, jnp.where(row[j] < -0.61, -1, 1), 0)
        v /= jnp.linalg.norm(v)
        return _reflect(A, v)[0], v

    return lax.scan(step, A, jnp.arange(len(A)))[1]


def _reflect(x: Array, v: Array) -> tuple[Array, None]:
    v = jnp.broadcast_to(v, x.shape)
    return x - 2 * v * (x * v).sum(-1, keepdims=True), None


@partial(jax.jit, static_argnames="back")
def _rotated(law: Law, x: Array, back: bool = False) -> Array:
    """`x` in an orthonormal basis whose first k vectors span the constraints, or back from it."""

    def rotate(K: Operator, x: Array) -> Array:
        x, A = promote((x, constraint_rows(K)))
        return lax.scan(_reflect, x, _reflectors(A), reverse=back)[0]

    return law._map(rotate, x)


class Subspace(constraints.greater_than):
    """The support of a constrained law: A(x − loc) = 0.

    It may move with other latent sites. NumPyro's samplers allow for that only in a
    `greater_than` whose bound is not a number; otherwise they would report draws on the
    subspace of the first trace.
    """

    event_dim = 1
    lower_bound: Any = None
    eq = constraints.Constraint.eq

    def __init__(self, law: Law):
        self.law = law

    @jax.jit
    def __call__(self, x: Any) -> Bool[Array, "..."]:
        law, norm = self.law, partial(jnp.linalg.norm, axis=-1)
        x = as_float(x, "value")
        gap = law._map(lambda _, x, loc: x - loc, x, law.loc)
        off = norm(_rotated(law, gap)[..., : law._constraints])
        scale = norm(jnp.broadcast_to(x, gap.shape)) + norm(gap)
        return jnp.isfinite(scale) & (off <= max(epsilon(x), epsilon(law.loc)) ** 0.5 * scale)

    def feasible_like(self, prototype: Any) -> Array:
        return jnp.broadcast_arrays(self.law.loc, prototype)[0]

    def tree_flatten(self) -> Any:
        return (self.law,), (("law",), {})

    def __repr__(self) -> str:
        return f"Subspace(constraints={self.law._constraints})"


@dist.biject_to.register(Subspace)
class _Embedding(dist.transforms.Transform):
    """From n − k free coordinates onto the subspace. It keeps lengths, so its Jacobian is 1."""

    domain = constraints.real_vector  # pyright: ignore[reportAssignmentType]

    def __init__(self, subspace: Subspace):
        self.law = subspace.law

    @property
    def codomain(self) -> Subspace:
        return Subspace(self.law)

    def __call__(self, x: Any) -> Array:
        fixed = _rotated(self.law, self.law.loc)[..., : self.law._constraints]
        both = self.law._map(lambda _, x, fixed: jnp.concatenate([fixed, x], -1), x, fixed)
        return _rotated(self.law, both, back=True)

    def _inverse(self, y: Any) -> Array:
        return _rotated(self.law, y)[..., self.law._constraints :]

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        return jnp.zeros(y.shape[:-1], y.dtype)

    def forward_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], shape[-1] + self.law._constraints)

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], shape[-1] - self.law._constraints)

    def tree_flatten(self) -> Any:
        return (self.law,), (("law",), {})
