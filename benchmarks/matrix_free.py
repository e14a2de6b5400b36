"""A GP's value and gradient by conjugate gradients, with each error measured against Cholesky.

Both libraries estimate, so their times compare only at like errors. GPyTorch takes the ten steps
that are its least, with a preconditioner large enough for that, and gaussx is set to be at least
as accurate. The row's name gives the errors of the run.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg import lapack
from scipy.spatial.distance import cdist

import gaussx

from .contenders import jax_gradient, torch_device, torch_gradient
from .harness import Effort, Outputs, Peer, Workload, gradient_key

PARAMETERS = {"lengthscale": np.array(0.9), "variance": np.array(1.3), "noise": np.array(0.1)}


def by_cholesky(X, y, lengthscale, variance, noise) -> Outputs:
    """The exact answer from LAPACK, in one n×n array."""
    n = len(y)
    K = cdist(X, X, "sqeuclidean")
    K *= -0.5 / lengthscale**2
    np.exp(K, out=K)
    K *= variance
    K.flat[:: n + 1] += noise
    L = lapack.dpotrf(K.T, lower=True, overwrite_a=True)[0]
    alpha = lapack.dpotrs(L, y, lower=True)[0]
    value = -0.5 * (y @ alpha + n * math.log(2 * math.pi)) - np.log(L.diagonal()).sum()
    upper = lapack.dpotri(L, lower=True, overwrite_c=True)[0].T  # One triangle of K⁻¹.
    in_noise, in_lengthscale = 0.5 * (alpha @ alpha - upper.trace()), 0.0
    for rows in np.array_split(np.arange(n), -(-n // 256)):
        squares = cdist(X[rows], X, "sqeuclidean") / lengthscale**2
        change = variance * np.exp(-0.5 * squares) * squares / lengthscale
        in_lengthscale += 0.5 * alpha[rows] @ change @ alpha - (upper[rows] * change).sum()
    in_variance = (0.5 * (y @ alpha - n) - noise * in_noise) / variance
    gradients = zip(PARAMETERS, (in_lengthscale, in_variance, in_noise), strict=True)
    return {"value": value} | {gradient_key(name): x for name, x in gradients}


def with_gaussx(rank: int, probes: int, tolerance: float):
    def density(X, y, lengthscale, variance, noise):
        def rbf(x, z):
            return variance * jnp.exp(((x - z) ** 2).sum() * (-0.5 / lengthscale**2))

        K = gaussx.add_diagonal(gaussx.KernelOperator(rbf, X), noise)
        key = jax.random.key(0)
        method = gaussx.Iterative(key, rank=rank, probes=probes, tolerance=tolerance)
        return gaussx.log_marginal_likelihood(0.0, gaussx.factorize(K, method=method), y)

    return jax_gradient(density, list(PARAMETERS))


def with_gpytorch(rank: int, probes: int, tolerance: float):
    """It stores the kernel matrix, which is its fastest way without KeOps, and takes 14 GB."""

    def density(X, y, lengthscale, variance, noise):
        import torch
        from gpytorch import constraints, kernels, settings

        torch.manual_seed(0)
        rbf = kernels.RBFKernel(lengthscale_constraint=constraints.Positive(transform=None))
        rbf, raw = rbf.double().to(torch_device()), {"raw_lengthscale": lengthscale.view(1, 1)}
        with (
            settings.max_cholesky_size(0),
            settings.min_preconditioning_size(0),
            settings.max_preconditioner_size(rank),
            settings.preconditioner_tolerance(0.0),
            settings.num_trace_samples(probes),
            settings.cg_tolerance(tolerance),
            settings.max_lanczos_quadrature_iterations(10),  # CG takes ten steps in any case.
            settings.lazily_evaluate_kernels(False),
            settings.debug(False),
        ):
            # Scaling the operator saves the passes over n² entries that ScaleKernel makes.
            K = (torch.func.functional_call(rbf, raw, X) * variance).add_diagonal(noise)
            quadratic, logdet = K.inv_quad_logdet(y[:, None], logdet=True)
        return -0.5 * (quadratic + logdet + len(y) * math.log(2 * math.pi))

    return torch_gradient(density, list(PARAMETERS))


def data(n: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, 3))
    return {"X": X, "y": np.sin(X).sum(1) + 0.3 * rng.normal(size=n)} | PARAMETERS


def matrix_free_gp(n: int) -> Workload:
    return Workload(
        f"Matrix-free GP, n = {n:,}",
        data(n),
        with_gaussx(rank=512, probes=16, tolerance=1e-2),
        {"GPyTorch CG": Peer(with_gpytorch(rank=400, probes=16, tolerance=1.0), 2)},
        tolerance=0.1,
        reference=by_cholesky,
        effort=Effort(rounds=1, warm_s=0, timed_s=0),
    )


ROWS = {"matrix_free": (matrix_free_gp, 20_000, 1600)}
