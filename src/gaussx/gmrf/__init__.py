"""Gaussian Markov random fields: priors with sparse precision matrices.

Each prior is a function that returns a zero-mean `MultivariateNormal` in precision form, and is
differentiable in its hyperparameters. Those are keyword scalars, and set the dtype. One that is
out of range raises if it is concrete, and gives NaN if it is traced.
"""

from ._areal import besag, bym2, car
from ._design import design_matrix
from ._graph import Graph
from ._matern import matern
from ._mesh import Mesh
from ._series import ar1, random_walk

__all__ = [
    "Graph",
    "Mesh",
    "ar1",
    "besag",
    "bym2",
    "car",
    "design_matrix",
    "matern",
    "random_walk",
]
