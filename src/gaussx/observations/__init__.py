"""Observation models, which connect a latent Gaussian vector x to data y.

A *model* is configuration. Calling it with data and hyperparameters gives a *likelihood*, a
pytree that passes through `jit`, `grad` and `vmap`.
"""

from ._autodiff import AutoDiffObservationModel
from ._base import (
    Likelihood,
    ObservationModel,
    conditional_distribution,
    loggrad,
    loghessian,
    loglik,
    pointwise_loglik,
)
from ._composite import CompositeObservationModel
from ._continuous import Gamma, Normal, StudentT
from ._discrete import Bernoulli, Binomial, BinomialObservations, NegativeBinomial, Poisson
from ._exponential import ExponentialFamily
from ._least_squares import NonlinearLeastSquaresModel
from ._links import IdentityLink, Link, LogitLink, LogLink
from ._transformed import LinearlyTransformedObservationModel

__all__ = [
    "AutoDiffObservationModel",
    "Bernoulli",
    "Binomial",
    "BinomialObservations",
    "CompositeObservationModel",
    "ExponentialFamily",
    "Gamma",
    "IdentityLink",
    "Likelihood",
    "LinearlyTransformedObservationModel",
    "Link",
    "LogLink",
    "LogitLink",
    "NegativeBinomial",
    "NonlinearLeastSquaresModel",
    "Normal",
    "ObservationModel",
    "Poisson",
    "StudentT",
    "conditional_distribution",
    "loggrad",
    "loghessian",
    "loglik",
    "pointwise_loglik",
]
