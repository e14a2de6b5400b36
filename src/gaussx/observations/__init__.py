"""Observation models, which connect a latent Gaussian vector x to data y.

A *model* is configuration. Calling it with data and hyperparameters gives a *likelihood*, a
pytree that passes through `jit`, `grad` and `vmap`.
"""

from ._base import (
    Likelihood,
    ObservationModel,
    conditional_distribution,
    loggrad,
    loghessian,
    loglik,
    pointwise_loglik,
)
from ._continuous import Gamma, Normal, StudentT
from ._discrete import Bernoulli, Binomial, BinomialObservations, NegativeBinomial, Poisson
from ._exponential import ExponentialFamily
from ._links import IdentityLink, Link, LogitLink, LogLink

__all__ = [
    "Bernoulli",
    "Binomial",
    "BinomialObservations",
    "ExponentialFamily",
    "Gamma",
    "IdentityLink",
    "Likelihood",
    "Link",
    "LogLink",
    "LogitLink",
    "NegativeBinomial",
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
