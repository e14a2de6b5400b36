"""Any log-likelihood that is written in JAX."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._kernels.arrays import nan_unless
from .._operators.base import Operator
from .._operators.dense import DenseSymmetric
from .._operators.diagonal import Diagonal
from .._operators.sparse import Sparse
from ._base import Likelihood, ObservationModel
from ._colouring import check_size, derivative
from ._function import Bound, Function, as_names


class AutoDiffObservationModel(ObservationModel):
    """log p(y | x) = sum(fn(x, **hyperparams)), differentiated by JAX.

    Args:
        fn: Gives a scalar, or one term per observation. It may close over arrays, even traced
            ones, or be an Equinox module. `y` and `mask` reach it as keywords, if a call has them.
        n_latent: The length of x.
        hyperparams: The names of its keywords.
        sparsity: The Hessian's pattern, as a sparse matrix or a boolean array. By default it is
            found from `fn`, and holds for all values of x and of the hyperparameters.

    The Hessian costs one product per colour: the width of a band, plus one per full row.

    Example:
        >>> from gaussx.observations import AutoDiffObservationModel, loghessian
        >>> def fn(x, weight):
        ...     return -weight * jnp.diff(x) ** 4
        >>> model = AutoDiffObservationModel(fn, 100, hyperparams=["weight"])
        >>> loghessian(jnp.zeros(100), model(weight=0.0)).pattern
        Pattern(shape=(100, 100), entries=298)
    """

    fn: Function
    names: tuple[str, ...] = eqx.field(static=True)

    def __init__(
        self,
        fn: Callable[..., Any],
        n_latent: int,
        hyperparams: Sequence[str] = (),
        sparsity: Any = None,
    ):
        self.fn, self.names = Function(fn, "fn", n_latent, sparsity), as_names(hyperparams)

    @property
    def hyperparams(self) -> tuple[str, ...]:
        return tuple(name for name in self.names if name not in ("y", "mask"))

    def bind(self, y: Any, mask: Any, values: dict[str, Any]) -> Likelihood:
        data = {name: v for name, v in {"y": y, "mask": mask}.items() if v is not None}
        fn = self.fn.bind(values | data)
        if fn.program.hessian is None:
            check_size(self.fn.source.n, self.fn.source.n, "Hessian")
        return AutoDiffLikelihood(fn)


class AutoDiffLikelihood(Likelihood):
    """The sum of the outputs of `fn`."""

    fn: Bound

    @property
    def n_latent(self) -> int:
        return self.fn.program.x.shape[0]

    def pointwise_loglik(self, x: Float[Array, " n"]) -> Float[Array, " m"]:
        if not self.fn.program.shape:
            raise ValueError("`fn` gives a scalar. For pointwise terms, return them unsummed.")
        return self.summands(x)

    def summands(self, x: Float[Array, " n"]) -> Float[Array, " terms"]:
        return self.fn(self.latent(x)).ravel()

    def loglik(self, x: Float[Array, " n"]) -> Float[Array, ""]:
        value = self.fn(self.latent(x)).sum()
        return nan_unless(~jnp.isnan(value), value)

    def loghessian(self, x: Float[Array, " n"]) -> Operator:
        return derivative(self.loggrad, self.latent(x), self.fn.program.hessian, symmetric=True)

    def curvature(self, x: Float[Array, " n"]) -> Operator:
        """−H, with each diagonal entry raised until it dominates its row."""
        H = self.loghessian(x)
        if isinstance(H, Diagonal):
            return Diagonal(abs(H.values), H.size)
        own = abs(H.main_diagonal())
        if isinstance(H, Sparse):
            rows, values = H.pattern.rows, -H.values
            others = H.with_values(abs(values)) @ jnp.ones_like(own) - own
            at = np.flatnonzero(rows == H.pattern.columns)
            return H.with_values(values.at[at].set(jnp.maximum(own, others)))
        matrix = -H.as_matrix()
        diagonal = jnp.maximum(own, abs(matrix).sum(1) - own)
        return DenseSymmetric(jnp.fill_diagonal(matrix, diagonal, inplace=False))
