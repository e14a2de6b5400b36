"""Structured Gaussians as a NumPyro distribution. It needs the `numpyro` extra."""

# NumPyro's base classes declare as plain methods and properties what is jitted or constant here.
# pyright: reportIncompatibleMethodOverride=false

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import Tracer
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ._factor.constrained import Constrained, precision_form
from ._factor.dense import Cholesky
from ._factor.roots import root
from ._gaussian.distribution import MultivariateNormal as Core
from ._gaussian.divergence import dist_kl_divergence
from ._kernels.arrays import dot, epsilon, nan_unless
from ._kernels.cholesky import _Blocked
from ._kernels.derivatives import frozen
from ._linalg import inv
from ._operators.arguments import ArrayLike, as_float, promote
from ._operators.base import Operator, OperatorLike, Scaled, as_square
from ._operators.block_diag import BlockDiag
from ._operators.compiled import traceable
from ._operators.declared import psd, undeclared
from ._operators.diagonal import Diagonal
from ._operators.kronecker import Kronecker
from ._operators.low_rank import LowRankUpdate

try:
    import numpyro
    import numpyro.distributions as dist
    from numpyro.distributions import constraints
    from numpyro.distributions.batch_util import promote_batch_shape
    from numpyro.infer.reparam import Reparam
except ModuleNotFoundError as error:
    raise ImportError(
        "gaussx.numpyro needs NumPyro. Install gaussx with its `numpyro` extra: gaussx[numpyro]."
    ) from error

__all__ = ["MultivariateNormal", "NonCenteredReparam"]


class MultivariateNormal(dist.Distribution):
    """N(loc, K) for NumPyro, given K or K⁻¹ as any operator.

    Args:
        loc: The mean, of shape (*batch, n), or a scalar.
        cov_operator: K: an operator, or dense matrices of shape (*batch, n, n).
        precision_operator: K⁻¹, likewise. Give exactly one of the two.
        validate_args: As in NumPyro. A K that is not positive definite gives NaN, which NUTS
            rejects. It raises only if this is True and its values are known.

    Each method costs one factorisation for each distinct K, so a plate shares one. For a batch
    of structured operators, `jax.vmap` the constructor. If K has constraints, as the intrinsic
    priors of `gaussx.gmrf` do, the support is the subspace through `loc` that they leave.

    Example:
        >>> from gaussx.numpyro import MultivariateNormal
        >>> K = gaussx.add_diagonal(gaussx.Kronecker(jnp.eye(2), jnp.ones((3, 3))), 0.5)
        >>> print(MultivariateNormal(0, K).expand([2]).log_prob(jnp.ones(6)).round(4))
        [-6.2372 -6.2372]
    """

    arg_constraints = {"loc": constraints.real_vector, "cov_operator": constraints.dependent}  # noqa: RUF012
    reparametrized_params = ["loc", "cov_operator"]  # noqa: RUF012
    pytree_data_fields = ("loc", "_cov")
    pytree_aux_fields = ("_constraints",)

    loc: Float[Array, "*batch n"]
    _cov: Operator
    """Every leaf has the batch axes in front, of length 1 where the covariance is shared."""
    _constraints: int

    def __init__(
        self,
        loc: ArrayLike = 0.0,
        cov_operator: OperatorLike | None = None,
        precision_operator: OperatorLike | None = None,
        *,
        validate_args: bool | None = None,
    ):
        if (cov_operator is None) == (precision_operator is None):
            raise ValueError(
                "Give exactly one of `cov_operator` and `precision_operator`. For a gaussx "
                "distribution, pass its `loc` and its `cov_operator`."
            )
        name, given, build = "cov_operator", cov_operator, Core
        if given is None:
            name, given, build = "precision_operator", precision_operator, Core.from_precision
        given, loc = traceable(given, name), as_float(loc, "loc")
        batch = getattr(given, "shape", ())[:-2]

        def covariance(op: OperatorLike) -> Operator:
            op, _ = promote((as_square(op, name), loc))
            self._event_shape = op.shape[:1]
            cov = build(0, op).cov_operator
            rows = _constraint_rows.eval_shape(cov)
            self._constraints = 0 if rows is None else len(rows)
            return cov

        self._set(loc, _mapped(covariance, len(batch))(given), batch)
        super().__init__((), self._event_shape, validate_args=validate_args)
        if validate_args and not isinstance(entropy := self.entropy(), Tracer):  # noqa: SIM102
            if not jnp.isfinite(entropy).all():
                raise ValueError(f"`{name}` must be positive definite.")

    def _set(self, loc: Array, cov: Operator, cov_batch: tuple[int, ...]) -> None:
        (size,) = self.event_shape
        if loc.shape[-1:] not in [(), (1,), (size,)]:
            raise ValueError(f"`loc` must have shape (..., {size}) or (), got {loc.shape}.")
        batch = _broadcast(loc=loc.shape[:-1], covariance=cov_batch)
        loc, cov = promote((loc, cov))
        self.loc, self._cov = (
            _stretched(loc, batch, size),
            _padded(cov, len(batch) - len(cov_batch)),
        )

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """Read from the leaves, so that it is right after `vmap` and `scan` too."""
        return self.loc.shape[:-1]

    @property
    def cov_operator(self) -> Operator:
        """K. Its leaves have the batch axes in front, unless the whole batch shares it."""
        if any(length != 1 for length in self._cov_batch):
            return self._cov
        return jax.tree.map(lambda x: x.reshape(x.shape[len(self.batch_shape) :]), self._cov)

    @property
    def precision_operator(self) -> Operator:
        """K⁻¹, if the whole batch shares it."""
        form = precision_form(cov := self.cov_operator)
        return inv(psd(cov)) if form is None else form.precision

    @property
    def _cov_batch(self) -> tuple[int, ...]:
        return _leading(self._cov, len(self.batch_shape))

    @property
    def scale(self) -> Array:
        """Only `LocScaleReparam` asks for this."""
        raise AttributeError(
            "A multivariate normal has no elementwise `scale`. In place of LocScaleReparam, use "
            "gaussx.numpyro.NonCenteredReparam."
        )

    @constraints.dependent_property(is_discrete=False, event_dim=1)  # pyright: ignore[reportArgumentType]
    def support(self) -> constraints.Constraint:
        """All vectors, or the subspace that the constraints leave."""
        return _Subspace(self) if self._constraints else constraints.real_vector

    def get_args(self) -> dict[str, Any]:
        return {"loc": self.loc, "cov_operator": self.cov_operator}

    def expand(self, batch_shape: Sequence[int]) -> "MultivariateNormal":
        """The same law over a larger batch, which shares its covariances."""
        batch, result = tuple(batch_shape), copy.copy(self)
        if _broadcast(old=self.batch_shape, new=batch) != batch:
            raise ValueError(f"Cannot expand the batch shape {self.batch_shape} to {batch}.")
        result._set(_stretched(self.loc, batch, *self.event_shape), self._cov, self._cov_batch)
        return result

    def _map(self, fn: Callable[..., Array], *arrays: Array) -> Array:
        """fn(K, *arrays) for each distinct K, with vectors that broadcast against the batch."""
        batch = _broadcast(value=arrays[0].shape[:-1], distribution=self.batch_shape)
        arrays = tuple(_stretched(x, batch, x.shape[-1]) for x in arrays)
        return _each(fn, len(self.batch_shape), [self._cov], *arrays)

    def log_prob(self, value: ArrayLike, intermediates: Any = None) -> Float[Array, "..."]:
        """The log-density at `value` of shape (..., n). It is −∞ off the constraints."""
        value = as_float(value, "value")
        if value.shape[-1:] != self.event_shape:
            raise ValueError(
                f"`value` must have shape (..., {self.shape()[-1]}), got {value.shape}."
            )
        density = self._log_prob(value)
        if self._validate_args or self._constraints:
            check = self._validate_sample if self._validate_args else self.support
            return jnp.where(jnp.asarray(check(value)), density, -jnp.inf)
        return density

    @jax.jit
    def _log_prob(self, value: Array) -> Array:
        _checked_intrinsic(self._cov)
        return self._map(lambda K, x, loc: Core(0, K).log_prob(x - loc), value, self.loc)

    def sample(
        self, key: PRNGKeyArray | None, sample_shape: Sequence[int] = ()
    ) -> Float[Array, "... n"]:
        """Draws, differentiable in the mean and the covariance. The covariance may be singular."""
        if key is None:
            raise TypeError("Sampling needs a key. Run the model under numpyro.handlers.seed.")
        return self._sample(key, tuple(sample_shape))

    @partial(jax.jit, static_argnames="shape")
    def _sample(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        return _each(
            lambda K, key, loc: loc + Core(0, K).sample(key, loc.shape[:-1]),
            len(self.batch_shape),
            [self._cov, jax.random.split(key, self._cov_batch)],
            jnp.broadcast_to(self.loc, self.shape(shape)),
        )

    @property
    def mean(self) -> Float[Array, "*batch n"]:
        """The mean."""
        return self.loc

    mode = mean

    @property
    @jax.jit
    def variance(self) -> Float[Array, "*batch n"]:
        """The marginal variances."""
        return self._map(lambda K, x: jnp.broadcast_to(Core(0, K).variance, x.shape), self.loc)

    @jax.jit
    def entropy(self) -> Float[Array, "*batch"]:
        """½ (n + n log 2π + log det K), on the support."""
        return self._map(lambda K, x: jnp.full(x.shape[:-1], Core(0, K).entropy()), self.loc)


promote_batch_shape.register(MultivariateNormal, lambda law: law)


class NonCenteredReparam(Reparam):
    """Sample a `MultivariateNormal` site as loc + Rz, with RRᵀ = K and z standard normal.

    It takes the place of `LocScaleReparam(0)`: it removes the funnel between a latent field and
    its hyperparameters when the data are weak. The new site z is named `{name}_decentered`. It
    may be longer than n, since the terms of a sum are drawn separately. It costs as `sample` does.

    Example:
        >>> import numpyro
        >>> from gaussx.numpyro import MultivariateNormal, NonCenteredReparam
        >>> @numpyro.handlers.substitute(data={"x_decentered": jnp.ones(2)})
        ... @numpyro.handlers.reparam(config={"x": NonCenteredReparam()})
        ... def model():
        ...     return numpyro.sample("x", MultivariateNormal(1, 4 * jnp.eye(2)))
        >>> print(model())
        [3. 3.]
    """

    def __call__(self, name: str, fn: Any, obs: Any) -> tuple[Any, Any]:
        law, batch, event_dim = self._unwrap(fn)
        if obs is not None or not isinstance(law, MultivariateNormal):
            raise ValueError(
                "NonCenteredReparam needs a latent gaussx.numpyro.MultivariateNormal, but site "
                f"{name!r} is {'observed' if obs is not None else f'a {type(law).__name__}'}."
            )
        zeros = jnp.zeros(_noise.eval_shape(law).shape[-1:], law.loc.dtype)
        noise = self._wrap(dist.Normal(zeros, 1).to_event(1), batch, event_dim)
        return None, _coloured(law, numpyro.sample(f"{name}_decentered", noise))


@jax.jit
def _noise(law: MultivariateNormal) -> Array:
    return law._map(lambda K, x: jnp.zeros((*x.shape[:-1], root(K).width)), law.loc)


@jax.jit
def _coloured(law: MultivariateNormal, z: Array) -> Array:
    def colour(K: Operator, z: Array, loc: Array) -> Array:
        x = root(K).apply(z.reshape(-1, z.shape[-1]).T.astype(K.dtype)).T.reshape(loc.shape)
        return nan_unless(jnp.isfinite(x).all(), loc + x)

    return law._map(colour, z, law.loc)


# Batches.


def _broadcast(**shapes: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return jnp.broadcast_shapes(*shapes.values())
    except ValueError:
        given = " and ".join(f"{shape} ({name})" for name, shape in shapes.items())
        raise ValueError(f"The batch shapes {given} do not broadcast.") from None


def _stretched(x: Array, batch: tuple[int, ...], size: int) -> Array:
    return jnp.broadcast_to(x, (*batch, size))


def _padded(tree: Any, count: int) -> Any:
    return jax.tree.map(lambda x: x.reshape((1,) * count + x.shape), tree) if count else tree


def _leading(tree: Any, rank: int) -> tuple[int, ...]:
    return next((x.shape[:rank] for x in jax.tree.leaves(tree)), (1,) * rank)


def _mapped(fn: Callable[..., Any], rank: int) -> Callable[..., Any]:
    return _mapped(jax.vmap(fn), rank - 1) if rank else fn


def _each(fn: Callable[..., Array], rank: int, trees: list[Any], *arrays: Array) -> Array:
    """fn(*trees, *arrays), for trees with `rank` batch axes and arrays of shape (..., *batch, m).

    An axis that all the trees share stays in the arrays, so one factorisation serves all of it.
    """
    if not rank:
        return fn(*trees, *arrays)
    axes = [None if _leading(tree, 1) == (1,) else 0 for tree in trees]
    trees = [
        jax.tree.map(lambda x: x[0], tree) if axis is None else tree
        for tree, axis in zip(trees, axes, strict=True)
    ]
    rest, axis = partial(_each, fn, rank - 1), arrays[0].ndim - 1 - rank
    if 0 in axes:
        rest = jax.vmap(rest, (axes, *[axis] * len(arrays)), axis)
    return rest(trees, *arrays)


# Constraints.


@jax.jit
def _constraint_rows(cov: Operator) -> Any:
    form = precision_form(cov)
    return form and form.constraints


def _checked_intrinsic(cov: Operator) -> bool:
    """Whether `cov` has constraints. It refuses those that `precision_form` cannot collect."""
    match cov := undeclared(cov):
        case Scaled():
            return _checked_intrinsic(cov.operator)
        case Kronecker():
            parts, limit = cov.factors, 1
        case BlockDiag():
            parts, limit = cov.blocks, len(cov.blocks) if cov.stack is None else 0
        case _:
            return isinstance(cov, Constrained)
    if (count := sum(map(_checked_intrinsic, parts))) > limit:
        raise ValueError(
            "`cov_operator` has no log-density here: it is a Kronecker product of several "
            "intrinsic priors, or a stack of them. Use gaussx.numpyro.NonCenteredReparam."
        )
    return count > 0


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
def _rotated(law: MultivariateNormal, x: Array, back: bool = False) -> Array:
    """`x` in an orthonormal basis whose first k vectors span the constraints, or back from it."""

    def rotate(K: Operator, x: Array) -> Array:
        x, A = promote((x, _constraint_rows(K)))
        return lax.scan(_reflect, x, _reflectors(A), reverse=back)[0]

    return law._map(rotate, x)


class _Subspace(constraints.greater_than):
    """The support of a constrained law: A(x − loc) = 0.

    It may move with other latent sites. NumPyro's samplers allow for that only in a
    `greater_than` whose bound is not a number; otherwise they would report draws on the
    subspace of the first trace.
    """

    event_dim = 1
    lower_bound: Any = None
    eq = constraints.Constraint.eq

    def __init__(self, law: MultivariateNormal):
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


@dist.biject_to.register(_Subspace)
class _Embedding(dist.transforms.Transform):
    """From n − k free coordinates onto the subspace. It keeps lengths, so its Jacobian is 1."""

    domain = constraints.real_vector  # pyright: ignore[reportAssignmentType]

    def __init__(self, subspace: _Subspace):
        self.law = subspace.law

    @property
    def codomain(self) -> _Subspace:
        return _Subspace(self.law)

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


# The KL divergence.


def _from_root(L: Float[Array, "n n"]) -> Operator:
    """LLᵀ with L as its factor. Factorising it again would fail if L is ill-conditioned."""
    L = jnp.tril(L)
    factor = _Blocked(frozen(L).T)
    return Cholesky(factor.ok(), dot(L, L.T), factor)


def _converted(law: Any) -> MultivariateNormal:
    """One of NumPyro's Gaussians on vectors, with its structure."""
    if isinstance(law, MultivariateNormal):
        return law
    if isinstance(law, dist.MultivariateNormal):
        L = as_float(law.scale_tril, "scale_tril")
        build, parts, batch = _from_root, [L], L.shape[:-2]
    elif isinstance(law, dist.LowRankMultivariateNormal):
        d, U = as_float(law.cov_diag, "cov_diag"), as_float(law.cov_factor, "cov_factor")
        batch = _broadcast(cov_diag=d.shape[:-1], cov_factor=U.shape[:-2])
        parts = [_stretched(d, batch, U.shape[-2]), jnp.broadcast_to(U, batch + U.shape[-2:])]
        build = lambda d, U: LowRankUpdate(Diagonal(d, len(d)), U)  # noqa: E731
    else:
        base = law.base_dist
        base = base.base_dist if isinstance(base, dist.ExpandedDistribution) else base
        if not isinstance(base, dist.Normal) or law.event_dim != 1:
            raise NotImplementedError  # The ELBO then estimates the divergence by sampling.
        scale = as_float(base.scale, "scale")
        batch = scale.shape[:-1]
        parts = [_stretched(scale**2, batch, *law.event_shape)]
        build = lambda d: Diagonal(d, len(d))  # noqa: E731
    result = _mapped(lambda *x: MultivariateNormal(0, build(*x)), len(batch))(*parts)
    result._set(as_float(law.mean, "loc"), result._cov, batch)
    return result


def _kl_divergence(p: Any, q: Any) -> Float[Array, "*batch"]:
    p, q = _converted(p), _converted(q)
    if p.event_shape != q.event_shape:
        raise ValueError(f"The event shapes {p.event_shape} (p) and {q.event_shape} (q) differ.")
    batch = _broadcast(p=p.batch_shape, q=q.batch_shape)
    p, q = p.expand(batch), q.expand(batch)

    def divergence(P: Operator, Q: Operator, p_loc: Array, q_loc: Array) -> Array:
        return _mapped(lambda a, b: dist_kl_divergence(a, P, b, Q), p_loc.ndim - 1)(p_loc, q_loc)

    return _each(divergence, len(batch), [p._cov, q._cov], p.loc, q.loc)


_GAUSSIANS = (
    MultivariateNormal,
    dist.MultivariateNormal,
    dist.LowRankMultivariateNormal,
    dist.Independent,
)
dist.kl_divergence.add((MultivariateNormal, _GAUSSIANS), _kl_divergence)  # pyright: ignore[reportFunctionMemberAccess]
dist.kl_divergence.add((_GAUSSIANS, MultivariateNormal), _kl_divergence)  # pyright: ignore[reportFunctionMemberAccess]
