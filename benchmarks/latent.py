"""Sparse precisions beside CHOLMOD, and the Laplace approximation beside scikit-learn."""

import importlib.util
from dataclasses import replace
from functools import partial
from itertools import cycle

import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from scipy.spatial import Delaunay

import gaussx
from gaussx.observations import (
    AutoDiffObservationModel,
    Bernoulli,
    ExponentialFamily,
    Poisson,
    loghessian,
)

from .contenders import jax_gradient, jitted, on_host
from .harness import Peer, Workload, gradient_key
from .workloads import rbf


def grid(side: int) -> tuple[str, sp.csr_array]:
    line = sp.diags_array([-1.0, 2.05, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return f"{side:,} × {side:,} grid", sp.kronsum(line, line).tocsr()


def mesh(n: int) -> tuple[str, sp.csr_array]:
    starts, neighbours = Delaunay(np.random.default_rng(0).random((n, 2))).vertex_neighbor_vertices
    adjacency = sp.csr_array((np.ones(len(neighbours)), neighbours, starts))
    return f"mesh of {n:,} points", (sp.diags_array(adjacency.sum(1) + 0.1) - adjacency).tocsr()


def sparse(graph, size: int, gradient: bool, target: float) -> Workload:
    """yᵀQ⁻¹y + log det Q, as a function of the entries of Q's upper triangle."""
    name, Q = graph(size)
    n, upper = Q.shape[0], sp.triu(Q, format="csr").tocoo()
    pattern = gaussx.Sparse.from_scipy(Q).pattern
    number = sp.csr_array((np.arange(upper.nnz), upper.coords))
    source = number[
        np.minimum(pattern.rows, pattern.columns), np.maximum(pattern.rows, pattern.columns)
    ]

    def ours(values, y, source):
        value = gaussx.log_marginal_likelihood(0.0, gaussx.Sparse(pattern, values[source]), y)
        return -2 * value - n * np.log(2 * np.pi)

    def cholmod(mode: str):
        import sparsax

        def density(values, y, source):
            if gradient:  # Its fused call has no derivative. These two share one factor.
                x = sparsax.solve(*upper.coords, values, y)
                return y @ x + sparsax.logdet(*upper.coords, values, n)
            (x,), logdet = sparsax.factor_solve(
                *upper.coords, values, [(y, sparsax.MODE_A)], True, n
            )
            return y @ x + logdet

        def prepare(inputs):
            sparsax.set_options(supernodal=mode)
            sparsax.set_num_cache_size(1)
            # It caches factors by value, so the calls alternate between two matrices.
            nearby = np.nextafter(inputs["values"], 0)
            both = [contender(density)(inputs | {"values": v}) for v in (inputs["values"], nearby)]
            turn = cycle(both)
            return replace(both[0], call=lambda: next(turn).call(), peak_bytes=None)

        return prepare

    def contender(fn):
        return jax_gradient(fn, ["values"]) if gradient else jitted(lambda **x: {"value": fn(**x)})

    inputs = {"values": upper.data, "y": np.random.default_rng(0).normal(size=n), "source": source}
    # sparsax needs Python 3.12 or later.
    peers = (
        {"sparsax": Peer(cholmod("auto"), target)} if importlib.util.find_spec("sparsax") else {}
    )
    title = f"Sparse, {name}" + ("" if gradient else ", value only")
    return Workload(title, inputs, contender(ours), peers)


def classifier(n: int) -> Workload:
    def ours(X, y, log_parameters):
        variance, lengthscale = jnp.exp(log_parameters)
        prior = gaussx.MultivariateNormal(0.0, rbf(X, lengthscale, variance))
        return gaussx.laplace(prior, ExponentialFamily(Bernoulli)(y)).log_marginal_likelihood

    def scikit_learn(inputs):
        from sklearn.gaussian_process import GaussianProcessClassifier, kernels

        kernel = kernels.ConstantKernel() * kernels.RBF()
        model = GaussianProcessClassifier(kernel, optimizer=None).fit(inputs["X"], inputs["y"])

        def call(X, y, log_parameters):
            value, slope = model.log_marginal_likelihood(log_parameters, True, clone_kernel=False)
            return {"value": value, gradient_key("log_parameters"): slope}

        return on_host(call)(inputs)

    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, 3))
    y = (2 * np.sin(X).sum(1) + rng.logistic(size=n) > 0).astype(float)
    inputs = {"X": X, "y": y, "log_parameters": np.log([3.0, 1.2])}
    contender, peers = (
        jax_gradient(ours, ["log_parameters"]),
        {"scikit-learn": Peer(scikit_learn, 2)},
    )
    return Workload(
        f"GP classifier by Laplace, n = {n:,}", inputs, contender, peers, tolerance=1e-6
    )


def poisson_field(side: int) -> Workload:
    name, Q = grid(side)

    def ours(y, scale, ridge, level):
        precision = gaussx.add_diagonal(scale * gaussx.Sparse.from_scipy(Q), ridge)
        prior = gaussx.MultivariateNormal.from_precision(level, precision)
        return gaussx.laplace(prior, ExponentialFamily(Poisson)(y)).log_marginal_likelihood

    wave = np.sin(np.linspace(0, 12, side))
    y = np.random.default_rng(0).poisson(np.exp(1 + np.outer(wave, wave))).ravel().astype(float)
    wrt = {"scale": np.array(3.0), "ridge": np.array(0.01), "level": np.array(0.8)}
    return Workload(
        f"Poisson field by Laplace, {name}", {"y": y} | wrt, jax_gradient(ours, list(wrt))
    )


def marginal_variances(side: int) -> Workload:
    name, Q = grid(side)
    pattern = gaussx.Sparse.from_scipy(Q).pattern

    def ours(values):
        F = gaussx.factorize(gaussx.Sparse(pattern, values))
        return {"value": gaussx.logdet(F), "variances": gaussx.diag_inv(F)}

    return Workload(
        f"Log-determinant and all variances, {name}, value only", {"values": Q.data}, jitted(ours)
    )


def banded_hessian(n: int) -> Workload:
    """Its compile time includes finding the pattern and colouring it."""

    def ours(x, weight):
        model = AutoDiffObservationModel(lambda x: -weight * jnp.cosh(jnp.diff(x, 2)), n)
        return {"value": loghessian(x, model()).values}

    inputs = {"x": np.random.default_rng(0).normal(size=n), "weight": np.array(0.5)}
    return Workload(f"Five-band Hessian of a function, n = {n:,}, value only", inputs, jitted(ours))


ROWS = {
    "grid_value": (partial(sparse, grid, gradient=False, target=1 / 1.3), 300, 20),
    "grid": (partial(sparse, grid, gradient=True, target=5), 300, 20),
    "mesh_value": (partial(sparse, mesh, gradient=False, target=1 / 1.7), 40_000, 400),
    "mesh": (partial(sparse, mesh, gradient=True, target=3.5), 40_000, 400),
    "million": (marginal_variances, 1000, 20),
    "classifier": (classifier, 2000, 100),
    "banded": (banded_hessian, 100_000, 100),
    "poisson": (poisson_field, 300, 20),
}
