"""The workloads on which gaussx meets other libraries: float64, value and gradient.

The series precision is timed for its value alone.
A peer is imported where it runs, so that a row needs only its own peers installed.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

import gaussx

from . import by_hand
from .contenders import jax_gradient, jitted, on_host, torch_device, torch_gradient
from .harness import Peer, Workload, gradient_key
from .structures import STRUCTURES, covariance, density_inputs, gaussx_density, hand_density


def _operator_density(K, y):
    quadratic, logdet = K.inv_quad_logdet(y[:, None], logdet=True)
    return -0.5 * (quadratic + logdet + len(y) * math.log(2 * math.pi))


def rbf(X, lengthscale, variance):
    distances = sum((x[:, None] - x[None]) ** 2 for x in X.T)
    return variance * jnp.exp(distances * (-0.5 / lengthscale**2))


@functools.cache
def _gpytorch_kernel():
    from gpytorch import constraints, kernels

    def plain():  # The raw parameters are then the hyperparameters, as in the other contenders.
        return constraints.Positive(transform=None)

    rbf = kernels.RBFKernel(lengthscale_constraint=plain())
    return kernels.ScaleKernel(rbf, outputscale_constraint=plain()).double().to(torch_device())


def dense_gp(n: int) -> Workload:
    def ours(X, y, lengthscale, variance, noise):
        K = gaussx.add_diagonal(rbf(X, lengthscale, variance), noise)
        return gaussx.log_marginal_likelihood(0.0, K, y)

    def autodiff(X, y, lengthscale, variance, noise):
        K = rbf(X, lengthscale, variance) + noise * jnp.eye(n)
        return by_hand.log_density(by_hand.Dense(K), y)

    def exact_gpytorch(X, y, lengthscale, variance, noise):
        import torch
        from gpytorch import distributions, settings

        raw = {"raw_outputscale": variance, "base_kernel.raw_lengthscale": lengthscale.view(1, 1)}
        with (
            settings.max_cholesky_size(n + 1),
            settings.cholesky_jitter(double_value=0.0),
            settings.lazily_evaluate_kernels(False),
            settings.debug(False),
        ):
            K = torch.func.functional_call(_gpytorch_kernel(), raw, X).add_diagonal(noise)
            return distributions.MultivariateNormal(torch.zeros_like(y), K).log_prob(y)

    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, 3))
    data = {"X": X, "y": np.sin(X).sum(1) + 0.3 * rng.normal(size=n)}
    wrt = {"lengthscale": np.array(0.9), "variance": np.array(1.3), "noise": np.array(0.1)}
    peers = {
        "JAX autodiff": Peer(jax_gradient(autodiff, list(wrt)), 2.5),
        "GPyTorch": Peer(torch_gradient(exact_gpytorch, list(wrt)), 2.5),
    }
    return Workload(f"Dense GP, n = {n:,}", data | wrt, jax_gradient(ours, list(wrt)), peers)


def small_gaussians(count: int, d: int, target: float) -> Workload:
    def ours(loc, K, y):
        return jax.vmap(gaussx.log_marginal_likelihood)(loc, K, y).sum()

    def autodiff(loc, K, y):
        return jax.vmap(lambda K, r: by_hand.log_density(by_hand.Dense(K), r))(K, y - loc).sum()

    def pytorch(loc, K, y):
        from torch.distributions import MultivariateNormal

        return MultivariateNormal(loc, K, validate_args=False).log_prob(y).sum()

    rng, wrt = np.random.default_rng(0), ("loc", "K")
    loc, y = rng.normal(size=(2, count, d))
    inputs = {"loc": loc, "K": covariance(rng, count, d), "y": y}
    peers = {
        "JAX autodiff": Peer(jax_gradient(autodiff, wrt), target),
        "PyTorch": Peer(torch_gradient(pytorch, wrt), target),
    }
    return Workload(f"{count:,} Gaussians, d = {d}", inputs, jax_gradient(ours, wrt), peers, ["K"])


def low_rank(n: int, k: int = 64) -> Workload:
    from numpyro.distributions import LowRankMultivariateNormal

    def numpyro(d, U, y):
        return LowRankMultivariateNormal(jnp.zeros(n), U, d, validate_args=False).log_prob(y)

    def linear_operator(d, U, y):
        from linear_operator import operators, settings

        with settings.debug(False):
            return _operator_density(operators.LowRankRootLinearOperator(U).add_diagonal(d), y)

    structure, wrt = STRUCTURES["low_rank"], ("d", "U")
    peers = {
        "NumPyro": Peer(jax_gradient(numpyro, wrt), 2.5),
        "linear_operator": Peer(torch_gradient(linear_operator, wrt), 2.5),
        "JAX by hand": Peer(jax_gradient(hand_density(structure), wrt)),
    }
    name, inputs = f"Low rank + diagonal, n = {n:,}, k = {k}", density_inputs(structure, n, k)
    return Workload(name, inputs, jax_gradient(gaussx_density(structure), wrt), peers)


def kronecker(side: int) -> Workload:
    """The factors have distinct eigenvalues, without which the peers' gradients are wrong."""

    def linear_operator(A, B, noise, y):
        from linear_operator import operators, settings

        # Below `max_cholesky_size` it would go dense; above, it diagonalises each factor.
        with settings.max_cholesky_size(0), settings.debug(False):
            K = operators.KroneckerProductLinearOperator(A, B).add_diagonal(noise)
            return _operator_density(K, y)

    structure, wrt = STRUCTURES["kronecker_noise"], ("A", "B", "noise")
    peers = {
        "linear_operator": Peer(torch_gradient(linear_operator, wrt), 1.5),
        "JAX by hand": Peer(jax_gradient(hand_density(structure), wrt)),
    }
    name, inputs = f"Kronecker + noise, {side} × {side}", density_inputs(structure, side, side)
    ours = jax_gradient(gaussx_density(structure), wrt)
    return Workload(name, inputs, ours, peers, structure.symmetric)


def toeplitz(n: int) -> Workload:
    from scipy.linalg import solve_toeplitz

    def scipy(column, y):
        return {gradient_key("y"): -solve_toeplitz(column, y, check_finite=False)}

    structure = STRUCTURES["toeplitz"]
    ours = jax_gradient(gaussx_density(structure), ("column", "y"))
    peers = {"SciPy, solve only": Peer(on_host(scipy), 1.0)}
    return Workload(f"Toeplitz, n = {n:,}", density_inputs(structure, n), ours, peers)


def _against_autodiff(name: str, inputs: dict, ours, autodiff) -> Workload:
    """The gradient is in every input, and those with two axes are symmetric."""
    wrt, symmetric = list(inputs), [key for key, x in inputs.items() if x.ndim == 2]
    peers = {"JAX autodiff": Peer(jax_gradient(autodiff, wrt))}
    return Workload(name, inputs, jax_gradient(ours, wrt), peers, symmetric)


def dense_logdet(n: int) -> Workload:
    return _against_autodiff(
        f"Dense logdet, n = {n:,}",
        {"K": covariance(np.random.default_rng(0), n)},
        lambda K: gaussx.logdet(gaussx.psd(K)),
        lambda K: by_hand.Dense(K).logdet(),
    )


def dense_kl(n: int) -> Workload:
    rng = np.random.default_rng(0)
    return _against_autodiff(
        f"Dense KL, n = {n:,}",
        {"loc": rng.normal(size=n), "P": covariance(rng, n), "Q": covariance(rng, n)},
        lambda loc, P, Q: gaussx.dist_kl_divergence(loc, P, 0.0, Q),
        lambda loc, P, Q: by_hand.kl(by_hand.Dense(P), by_hand.Dense(Q), loc),
    )


def reused_factor(n: int) -> Workload:
    def ours(K, y, z, b):
        F = gaussx.factorize(K)
        densities = sum(gaussx.log_marginal_likelihood(0.0, F, x) for x in (y, z))
        return densities + y @ gaussx.solve(F, b)

    def autodiff(K, y, z, b):
        F = by_hand.Dense(K)
        return sum(by_hand.log_density(F, x) for x in (y, z)) + y @ F.solve(b)

    rng = np.random.default_rng(0)
    inputs = {"K": covariance(rng, n)} | {name: rng.normal(size=n) for name in "yzb"}
    name = f"One `factorize` for two densities and a solve, n = {n:,}"
    return _against_autodiff(name, inputs, ours, autodiff)


def series_precision(count: int) -> Workload:
    def inverses(A, B):  # In one call, as two large batched LAPACK calls at once can deadlock.
        return jnp.linalg.inv(jnp.linalg.inv(jnp.stack([A, B])).sum(0))

    def one_solve(A, B):
        return A @ jnp.linalg.solve(A + B, B)

    def batched(fn):
        return jitted(lambda A, B: {"value": jax.vmap(fn)(A, B)})

    rng = np.random.default_rng(0)
    inputs = {name: covariance(rng, count, 2) for name in "AB"}
    peers = {"JAX inverses": Peer(batched(inverses), 10), "JAX one solve": Peer(batched(one_solve))}
    ours = batched(gaussx.messages.gaussian_series_precision)
    return Workload(f"{count:,} series precisions, 2 × 2, value only", inputs, ours, peers)
