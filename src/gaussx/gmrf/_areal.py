"""Priors for values on the nodes of a graph, such as the regions of a map."""

from functools import lru_cache
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jaxtyping import Array, Bool, Int

from .._gaussian.distribution import MultivariateNormal
from .._operators.arguments import DENSE_LIMIT, ArrayLike, TooLargeError
from ._graph import Graph, as_graph
from ._precision import Terms, hyperparameters


def car(graph: Any, *, rho: ArrayLike, sd: ArrayLike = 1.0) -> MultivariateNormal:
    """The proper conditional autoregression, with precision (D − rho·W) / sd².

    W holds the weights and D the degrees dᵢ. Given the rest, xᵢ has rho times the weighted mean
    of its neighbours, and variance sd²/dᵢ. An island has dᵢ = 1, so it is N(0, sd²).

    Args:
        graph: A `Graph` of n nodes, an adjacency matrix or a list of edges.
        rho: The strength of the dependence, strictly between −1 and 1.
        sd: The conditional standard deviation at a node of degree 1.

    Each method costs a sparse factorisation: O(n^1.5) on a planar graph.

    Example:
        >>> from gaussx import gmrf
        >>> print(gmrf.car([(0, 1)], rho=0.6).variance.round(6))
        [1.5625 1.5625]
    """
    rho, sd = hyperparameters(rho=rho, sd=sd)
    return _car_terms(as_graph(graph)).normal([sd**-2, -rho / sd**2])


def besag(graph: Any, *, sd: ArrayLike = 1.0, scaled: bool = False) -> MultivariateNormal:
    """The intrinsic autoregression, with log-density −Σ wᵢⱼ (xᵢ − xⱼ)² / 2sd² over the edges.

    The precision is (D − W) / sd². Each connected component sums to zero, so an island is fixed
    at zero. `log_prob` is the density on that subspace, with the pseudo-determinant.

    Args:
        graph: A `Graph` of n nodes, an adjacency matrix or a list of edges.
        sd: The conditional standard deviation at a node of degree 1.
        scaled: Whether to multiply the precision by `Graph.scaling`. Then `sd` is the geometric
            mean of the marginal standard deviations in each component that is not an island.

    With k components, each method costs a sparse factorisation, about 2k solves and n×k memory.

    Example:
        >>> from gaussx import gmrf
        >>> print(gmrf.besag(gmrf.Graph([(0, 1)], size=3), sd=2).variance.round(6))
        [1. 1. 0.]
    """
    graph, (sd,) = as_graph(graph), hyperparameters(sd=sd)
    sums = _indicators(graph.components)
    return _besag_terms(graph, scaled).normal([sd**-2], sums)


def bym2(graph: Any, *, phi: ArrayLike, sd: ArrayLike = 1.0) -> MultivariateNormal:
    """The BYM2 model of Riebler et al. (2016), as the 2n-vector (b, u).

    The total effect is b = sd·(√(1 − phi)·v + √phi·u), where v is standard normal. The structured
    effect u is `besag(graph, scaled=True)`, except that it is standard normal on an island.
    The law of b alone has a dense precision; the joint law has a sparse one.

    Args:
        graph: A `Graph` of n nodes, an adjacency matrix or a list of edges.
        phi: The structured share of the variance: at least 0, and below 1. The joint law
            depends on √phi, so it has no derivative at 0.
        sd: The typical marginal standard deviation of b.

    It costs about as much as `besag`, with k counting only the components that are not islands.

    Example:
        >>> from gaussx import gmrf
        >>> print(gmrf.bym2(gmrf.Graph([(0, 1)], size=3), phi=0.5, sd=2).variance.round(6))
        [4. 4. 4. 1. 1. 1.]
    """
    graph, (phi, sd) = as_graph(graph), hyperparameters(phi=phi, sd=sd)
    labels = np.r_[np.full(graph.size, -1), np.where(graph.degrees > 0, graph.components, -1)]
    sums, rest = _indicators(labels), 1 - phi
    weights = [1 / (sd**2 * rest), -jnp.sqrt(phi) / (sd * rest), phi / rest, jnp.ones_like(phi)]
    return _bym2_terms(graph).normal(weights, sums)


def _indicators(labels: Int[np.ndarray, " n"]) -> Bool[Array, "k n"]:
    """A row for each label but −1, which marks the entries that have it."""
    groups = np.unique(labels[labels >= 0])
    if len(groups) * len(labels) > DENSE_LIMIT**2:
        raise TooLargeError(
            f"`graph` needs {len(groups):,} sum-to-zero constraints, one for each connected "
            f"component, on {len(labels):,} values. Their product is above the limit of "
            f"{DENSE_LIMIT**2:,}. Leave out the islands, or use `car`, which needs none."
        )
    return jnp.asarray(groups)[:, None] == jnp.asarray(labels)[None]


@lru_cache(maxsize=4)
def _car_terms(graph: Graph) -> Terms:
    return Terms(sp.diags_array(np.where(graph.degrees > 0, graph.degrees, 1)), graph.adjacency)


def _scaled_laplacian(graph: Graph) -> Any:
    return sp.diags_array(graph.scaling) @ graph.laplacian


@lru_cache(maxsize=4)
def _besag_terms(graph: Graph, scaled: bool) -> Terms:
    return Terms(_scaled_laplacian(graph) if scaled else graph.laplacian)


@lru_cache(maxsize=4)
def _bym2_terms(graph: Graph) -> Terms:
    total, mixed, structured = [[1, 0], [0, 0]], [[0, 1], [1, 0]], [[0, 0], [0, 1]]
    blocks = (sp.kron(at, sp.eye_array(graph.size), "csr") for at in (total, mixed, structured))
    own = _scaled_laplacian(graph) + sp.diags_array(1.0 * (graph.degrees == 0))
    return Terms(*blocks, sp.kron(structured, own, "csr"))
