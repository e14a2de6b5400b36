"""Observations of a linear map of the latent vector."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._kernels.products import weighted_gram
from .._operators.arguments import ArrayLike, promote, shaped
from .._operators.base import Operator, OperatorLike, as_operator
from .._operators.congruence import Congruence
from .._operators.dense import Dense, DenseSymmetric
from .._operators.diagonal import Diagonal, is_scalar
from .._operators.low_rank import Outer
from .._operators.normalise import simplify
from ._base import Conditional, Likelihood, ObservationModel, Target, as_model


def pull_back(A: Operator, W: Operator) -> Operator:
    """AᵀWA for a symmetric W, with the structure that they allow."""
    A, W = promote((A, W))
    if not isinstance(A := simplify(A), Dense):
        return simplify(Congruence(A.T, W))
    matrix, diagonal = A.as_matrix(), isinstance(W, Diagonal)
    if 2 * A.shape[0] < A.shape[1]:
        return Outer(matrix.T, W.main_diagonal() if diagonal else W.as_matrix())
    if diagonal:
        return DenseSymmetric(weighted_gram(matrix, W.main_diagonal()))
    return DenseSymmetric(A.transpose_matmul(W.matmul(matrix)))


class LinearlyTransformedObservationModel(ObservationModel):
    """`model`, applied to Ax + offset in place of x.

    Args:
        model: Any observation model. Its data and hyperparameters are this model's.
        A: Shape (m, n): an array, a SciPy or JAX sparse matrix, or an operator.
        offset: A scalar, or shape (m,).

    The Hessian AᵀHA is sparse for a sparse A. For a dense A it is dense and costs O(mn²), or
    has low rank if m < n/2.

    Example:
        >>> from gaussx import observations as obs
        >>> normal = obs.ExponentialFamily(obs.Normal)
        >>> model = obs.LinearlyTransformedObservationModel(normal, [[1, 1]])
        >>> print(obs.loghessian([0, 0], model([3], sigma=1)).as_matrix())
        [[-1. -1.]
         [-1. -1.]]
    """

    model: ObservationModel
    A: Operator
    offset: Float[Array, " m"] | Float[Array, ""]

    def __init__(self, model: ObservationModel, A: OperatorLike, offset: ArrayLike | None = None):
        self.model, self.A = as_model(model, "model"), as_operator(A, "A")
        self.offset = shaped(0.0 if offset is None else offset, "offset", (), (self.A.shape[0],))

    @property
    def hyperparams(self) -> tuple[str, ...]:
        return self.model.hyperparams

    @property
    def optional(self) -> tuple[str, ...]:
        return self.model.optional

    @property
    def from_data(self) -> tuple[str, ...]:
        return self.model.from_data

    def bind(self, y: Any, mask: Any, values: dict[str, Any]) -> Likelihood:
        inner, rows = self.model.bind(y, mask, values), self.A.shape[0]
        if inner.n_latent not in (None, rows):
            raise ValueError(
                f"`A` has {rows} rows, but the model and its data `y` need {inner.n_latent}."
            )
        return TransformedLikelihood(inner, self.A, self.offset)

    def given(self, x: Float[Array, " n"], values: dict[str, Any]) -> Conditional:
        return self.model.given(self.A @ shaped(x, "x", (self.A.shape[1],)) + self.offset, values)


class TransformedLikelihood(Likelihood):
    """`inner`, at Ax + offset."""

    inner: Likelihood
    A: Operator
    offset: Float[Array, " m"] | Float[Array, ""]

    @property
    def concave(self) -> bool:
        return self.inner.concave

    @property
    def quadratic(self) -> bool:
        return self.inner.quadratic

    @property
    def n_latent(self) -> int:
        return self.A.shape[1]

    def pointwise_loglik(self, x: Float[Array, " n"]) -> Float[Array, " m"]:
        return self.inner.pointwise_loglik(self._mapped(x))

    def summands(self, x: Float[Array, " n"]) -> Float[Array, " terms"]:
        return self.inner.summands(self._mapped(x))

    def loglik(self, x: Float[Array, " n"]) -> Float[Array, ""]:
        return self.inner.loglik(self._mapped(x))

    def loggrad(self, x: Float[Array, " n"]) -> Float[Array, " n"]:
        gradient, A = promote((self.inner.loggrad(self._mapped(x)), self.A))
        return A.transpose_matmul(gradient[:, None])[:, 0]

    def loghessian(self, x: Float[Array, " n"]) -> Operator:
        return pull_back(self.A, self.inner.loghessian(self._mapped(x)))

    def true_hessian(self, x: Float[Array, " n"]) -> Operator:
        return pull_back(self.A, self.inner.true_hessian(self._mapped(x)))

    def curvature(self, x: Float[Array, " n"]) -> Operator:
        return pull_back(self.A, self.inner.curvature(self._mapped(x)))

    def predictor(self, n: int) -> tuple[Operator, Float[Array, " m"]]:
        B, offset = promote(self).inner.predictor(self.A.shape[0])
        A = self.A.scaled(B.main_diagonal()[0]) if is_scalar(B) and B.shape[0] else B @ self.A
        return simplify(A), offset + self._offset_through(B)

    def targets(self, n: int) -> list[Target]:
        targets = self.inner.targets(self.A.shape[0])
        # An offset may be NaN where the data are masked, and those rows have no weight.
        return [(B @ self.A, b - self._offset_through(B, finite=True)) for B, b in targets]

    def _mapped(self, x: Float[Array, " n"]) -> Float[Array, " m"]:
        return self.A @ self.latent(x) + self.offset

    def _offset_through(self, B: Operator, finite: bool = False) -> Array:
        offset = jnp.where(jnp.isnan(self.offset), 0, self.offset) if finite else self.offset
        return B @ jnp.broadcast_to(offset, (self.A.shape[0],))
