"""Several kinds of data on one latent vector."""

from collections import Counter
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._kernels.arrays import total
from .._operators.arguments import DENSE_LIMIT, promote
from .._operators.base import Operator, add_all
from .._operators.block import Block
from .._operators.dense import Dense
from .._operators.normalise import is_dense, simplify
from .._operators.sparsify import as_sparse
from ._base import Conditional, Likelihood, ObservationModel, Target, as_model


def _per_part(given: Any, name: str, count: int) -> tuple[Any, ...]:
    if given is None:
        return (None,) * count
    if not isinstance(given, tuple | list) or len(given) != count:
        got = f"{len(given)} entries" if isinstance(given, tuple | list) else type(given).__name__
        raise ValueError(f"`{name}` must be a tuple with one entry per model ({count}), got {got}.")
    return tuple(given)


class CompositeObservationModel(ObservationModel):
    """log p(y | x) = Σₖ log pₖ(yₖ | x): data sets that are independent given x.

    Call it with a tuple of data, and of masks if any, with one entry per model; an entry may be
    None. A hyperparameter name that several models use gets each model's position as a suffix.
    The cost is the sum of the parts' costs, and the Hessian is the sum of their Hessians.

    Example:
        >>> from gaussx import observations as obs
        >>> model = obs.CompositeObservationModel(
        ...     obs.ExponentialFamily(obs.Normal, indices=[0]),
        ...     obs.ExponentialFamily(obs.StudentT, indices=[1]),
        ... )
        >>> model.hyperparams
        ('sigma_0', 'sigma_1', 'nu')
        >>> print(obs.loggrad([0, 0], model(([1], [0]), sigma_0=0.5, sigma_1=1, nu=4))[0])
        4.0
    """

    models: tuple[ObservationModel, ...]
    names: tuple[tuple[int, str, str], ...] = eqx.field(static=True)
    """For each hyperparameter: its model's position, its name there, and its name here."""

    def __init__(self, *models: ObservationModel):
        if not models:
            raise ValueError("`models` must hold at least one model.")
        self.models = tuple(as_model(model, f"models[{k}]") for k, model in enumerate(models))
        names = [
            (k, name, name)
            for k, model in enumerate(models)
            for name in dict.fromkeys(model.hyperparams + model.optional + model.from_data)
        ]
        # A suffixed name can clash again, with one from a nested composite.
        while max((uses := Counter(outer for *_, outer in names)).values(), default=1) > 1:
            names = [(k, own, f"{out}_{k}" if uses[out] > 1 else out) for k, own, out in names]
        self.names = tuple(names)

    @property
    def hyperparams(self) -> tuple[str, ...]:
        return tuple(out for k, own, out in self.names if own in self.models[k].hyperparams)

    @property
    def optional(self) -> tuple[str, ...]:
        return tuple(out for k, own, out in self.names if own in self.models[k].optional)

    @property
    def from_data(self) -> tuple[str, ...]:
        return tuple(out for k, own, out in self.names if own in self.models[k].from_data)

    def bind(self, y: Any, mask: Any, values: dict[str, Any]) -> Likelihood:
        count, parts = len(self.models), []
        y, mask = _per_part(y, "y", count), _per_part(mask, "mask", count)
        for k, model in enumerate(self.models):
            try:
                parts.append(model.bind(y[k], mask[k], self._values(k, values)))
            except (TypeError, ValueError) as error:
                error.add_note(f"This is about model {k} of the composite, counting from 0.")
                raise
        if len({part.n_latent for part in parts} - {None}) > 1:
            raise ValueError(
                "The models must share one latent vector, but with their data `y` they need "
                f"lengths {[part.n_latent for part in parts]}. Use `indices=` to see a part of it."
            )
        return CompositeLikelihood(tuple(parts))

    def given(self, x: Float[Array, " n"], values: dict[str, Any]) -> Conditional:
        parts = (model.given(x, self._values(k, values)) for k, model in enumerate(self.models))
        return CompositeConditional(tuple(parts))

    def _values(self, part: int, values: dict[str, Any]) -> dict[str, Any]:
        return {own: values[out] for k, own, out in self.names if k == part and out in values}


class CompositeLikelihood(Likelihood):
    """The sum of `parts`."""

    parts: tuple[Likelihood, ...]

    @property
    def concave(self) -> bool:
        return all(part.concave for part in self.parts)

    @property
    def quadratic(self) -> bool:
        return all(part.quadratic for part in self.parts)

    @property
    def n_latent(self) -> int | None:
        return next((part.n_latent for part in self.parts if part.n_latent is not None), None)

    def pointwise_loglik(self, x: Float[Array, " n"]) -> Float[Array, " m"]:
        return jnp.concatenate(self._each("pointwise_loglik", x))

    def summands(self, x: Float[Array, " n"]) -> Float[Array, " terms"]:
        return jnp.concatenate(self._each("summands", x))

    def loglik(self, x: Float[Array, " n"]) -> Float[Array, ""]:
        return total(self._each("loglik", x))

    def loggrad(self, x: Float[Array, " n"]) -> Float[Array, " n"]:
        return total(self._each("loggrad", x))

    def loghessian(self, x: Float[Array, " n"]) -> Operator:
        return simplify(add_all(self._each("loghessian", x)))

    def true_hessian(self, x: Float[Array, " n"]) -> Operator:
        return simplify(add_all(self._each("true_hessian", x)))

    def curvature(self, x: Float[Array, " n"]) -> Operator:
        return simplify(add_all(self._each("curvature", x)))

    def predictor(self, n: int) -> tuple[Operator, Float[Array, " m"]]:
        designs, offsets = zip(*(part.predictor(n) for part in promote(self).parts), strict=True)
        A: Operator = Block([[design] for design in designs])
        if not any(map(is_dense, designs)):
            A = as_sparse(A) or A
        elif n <= DENSE_LIMIT and 2 * sum(B.shape[0] for B in designs if is_dense(B)) >= A.shape[0]:
            A = Dense(A.as_matrix())
        return A, jnp.concatenate(offsets)

    def targets(self, n: int) -> list[Target]:
        return [target for part in self.parts for target in part.targets(n)]

    def _each(self, method: str, x: Float[Array, " n"]) -> list[Any]:
        x = self.latent(x)
        return [getattr(part, method)(x) for part in self.parts]


class CompositeConditional(Conditional):
    """Independent laws. Data and results are tuples."""

    parts: tuple[Conditional, ...]

    @property
    def mean(self) -> tuple[Any, ...]:
        return tuple(part.mean for part in self.parts)

    @property
    def variance(self) -> tuple[Any, ...]:
        return tuple(part.variance for part in self.parts)

    def log_prob(self, y: Any) -> Float[Array, "*batch"]:
        y = _per_part(y, "y", len(self.parts))
        return total(part.log_prob(data) for part, data in zip(self.parts, y, strict=True))

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> tuple[Any, ...]:
        keys = jax.random.split(key, len(self.parts))
        return tuple(part.sample(keys[k], sample_shape) for k, part in enumerate(self.parts))
