"""State-space models and Matérn series, beside statsmodels, dynamax, celerite2 and tinygp."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import gaussx
from gaussx import ssm

from .contenders import jax_gradient, jitted
from .harness import Inputs, Peer, Ready, Workload

PARTS = ["A", "Q", "H", "R", "mean", "cov"]
TOLERANCE = 1e-5
"""dynamax adds 1e-9 to each matrix that it factorises, and celerite2's kernel is approximate."""


def _inputs(steps: int, states: int, outputs: int, seed: int = 0) -> Inputs:
    """A stable model with full covariances, and a series drawn from it."""
    rng = np.random.default_rng(seed)

    def covariance(n):
        root = rng.normal(size=(n, n))
        return 0.1 * root @ root.T / n + 0.1 * np.eye(n)

    A = 0.95 * np.linalg.qr(rng.normal(size=(states, states)))[0]
    H = rng.normal(size=(outputs, states)) / states**0.5
    Q, R = covariance(states), covariance(outputs)
    values, vectors = np.linalg.eig(A)
    kicks = rng.multivariate_normal(np.zeros(states), Q, steps) @ np.linalg.inv(vectors).T
    modes = np.stack([_autoregress(value, x) for value, x in zip(values, kicks.T, strict=True)])
    y = (H @ vectors @ modes).real.T + rng.multivariate_normal(np.zeros(outputs), R, steps)
    return dict(A=A, Q=Q, H=H, R=R, mean=np.zeros(states), cov=np.eye(states), y=y)  # noqa: C408


def _autoregress(weight, x):
    from scipy.signal import lfilter

    return lfilter([1], [1, -weight], x)


def _ours(A, Q, H, R, mean, cov, y):
    return ssm.log_likelihood(ssm.StateSpaceModel(A, Q, H, R, mean, cov), y)


def _dynamax_parameters(A, Q, H, R, mean, cov):
    from dynamax.linear_gaussian_ssm.inference import make_lgssm_params

    return make_lgssm_params(mean, cov, A, Q, H, R)


def _dynamax(y, **parts):
    from dynamax.linear_gaussian_ssm import lgssm_filter

    return lgssm_filter(_dynamax_parameters(**parts), y).marginal_loglik


def _statsmodels(inputs: Inputs) -> Ready:
    """Its compiled filter, which stores nothing and stops updating a converged covariance."""
    from statsmodels.tsa.statespace.kalman_filter import KalmanFilter

    outputs, states = inputs["H"].shape[-2:]
    model = KalmanFilter(
        outputs,
        states,
        obs_cov=inputs["R"],
        transition=inputs["A"],
        selection=np.eye(states),
        state_cov=inputs["Q"],
    )
    model.bind(np.ascontiguousarray(inputs["y"]))
    model["design"] = np.moveaxis(inputs["H"], 0, -1) if inputs["H"].ndim == 3 else inputs["H"]
    model.initialize_known(inputs["mean"], inputs["cov"])
    return Ready(lambda: {"value": model.loglike()})


def _value(fn):
    return jitted(lambda **inputs: {"value": fn(**inputs)})


def _gradient(fn):
    return jax_gradient(fn, PARTS)


def _workload(name, inputs, ours, peers) -> Workload:
    return Workload(name, inputs, ours, peers, ("Q", "R", "cov"), TOLERANCE)


def likelihood(
    steps: int, states: int = 4, outputs: int = 2, target: float = 0, varying: bool = False
) -> Workload:
    """If the model is `varying`, no library can stop updating the covariance."""
    inputs = _inputs(steps, states, outputs)
    if varying:
        inputs["H"] = inputs["H"] * np.random.default_rng(0).uniform(0.9, 1.1, (steps, outputs, 1))
    peers = {"statsmodels": Peer(_statsmodels, target)} if target else {}
    peers |= {"dynamax": Peer(_value(_dynamax), 1)}
    name = f"Kalman likelihood, T = {steps:,}, {states} states" + ", varying" * varying
    return _workload(name, inputs, _value(_ours), peers)


def gradient(steps: int, states: int = 4, outputs: int = 2, target: float = 1) -> Workload:
    name = f"Kalman gradient, T = {steps:,}, {states} states"
    peers = {"dynamax": Peer(_gradient(_dynamax), target)}
    return _workload(name, _inputs(steps, states, outputs), _gradient(_ours), peers)


def smoother(steps: int, states: int = 4, outputs: int = 2) -> Workload:
    def ours(A, Q, H, R, mean, cov, y):
        result = ssm.rts_smoother(ssm.StateSpaceModel(A, Q, H, R, mean, cov), y)
        return {"means": result.means, "covs": result.covs, "cross": result.cross_covs}

    def dynamax(y, **parts):
        from dynamax.linear_gaussian_ssm import lgssm_smoother

        result = lgssm_smoother(_dynamax_parameters(**parts), y)
        means = result.smoothed_means  # Its cross moments are not centred.
        cross = result.smoothed_cross_covariances - means[:-1, :, None] * means[1:, None]
        return {"means": means, "covs": result.smoothed_covariances, "cross": cross}

    name = f"Kalman smoother, T = {steps:,}, {states} states"
    peers = {"dynamax": Peer(jitted(dynamax), 1)}
    return _workload(name, _inputs(steps, states, outputs), jitted(ours), peers)


def batch(count: int, shared: bool, steps: int = 100) -> Workload:
    """Short series under `vmap`. With a shared model, both libraries find its covariances once."""
    inputs = _inputs(count * steps, 4, 2)
    inputs["y"] = inputs["y"].reshape(count, steps, 2)
    if not shared:
        models = [_inputs(1, 4, 2, seed) for seed in range(count)]
        inputs |= {name: np.stack([model[name] for model in models]) for name in PARTS}

    def batched(fn):
        def run(y, **parts):
            return jax.vmap(lambda y, parts: fn(y=y, **parts), (0, None if shared else 0))(y, parts)

        return _value(run)

    models = "one model" if shared else "a model each"
    name = f"Kalman likelihood, {count:,} series, T = {steps}, {models}"
    return _workload(name, inputs, batched(_ours), {"dynamax": Peer(batched(_dynamax), 1)})


def matern(n: int) -> Workload:
    def ours(t, y, lengthscale, variance, noise):
        K = gaussx.add_diagonal(ssm.Matern(t, lengthscale, variance, 1.5), noise)
        return gaussx.log_marginal_likelihood(0.0, K, y)

    def celerite(t, y, lengthscale, variance, noise):
        from celerite2.jax import GaussianProcess, terms

        process = GaussianProcess(
            terms.Matern32Term(sigma=variance**0.5, rho=lengthscale, eps=1e-4)
        )
        process.compute(t, diag=noise, check_sorted=False)
        return process.log_likelihood(y)

    def tiny(t, y, lengthscale, variance, noise):
        from tinygp import GaussianProcess
        from tinygp.kernels.quasisep import Matern32

        kernel = Matern32(lengthscale, jnp.sqrt(variance))
        return GaussianProcess(kernel, t, diag=noise, assume_sorted=True).log_probability(y)

    rng = np.random.default_rng(0)
    t = np.sort(rng.uniform(0, n / 10, n))
    data = {"t": t, "y": np.sin(t) + 0.3 * rng.normal(size=n)}
    wrt = {"lengthscale": np.array(0.9), "variance": np.array(1.3), "noise": np.array(0.1)}
    peers = {
        "celerite2": Peer(jax_gradient(celerite, list(wrt)), 1),
        "tinygp": Peer(jax_gradient(tiny, list(wrt)), 5),
    }
    name = f"Matérn-3/2 gradient, n = {n:,}"
    return Workload(name, data | wrt, jax_gradient(ours, list(wrt)), peers, tolerance=TOLERANCE)


ROWS = {  # name: (workload, its size, its size under --quick)
    "kalman": (partial(likelihood, target=3), 50_000, 200),
    "kalman_gradient": (partial(gradient, target=8), 50_000, 200),
    "kalman_varying": (partial(likelihood, target=3, varying=True), 50_000, 200),
    "smoother": (smoother, 50_000, 200),
    "kalman_short": (likelihood, 100, 20),
    "kalman_long": (likelihood, 1_000_000, 300),
    "kalman_wide": (partial(likelihood, states=50, outputs=10), 1000, 20),
    "kalman_wide_varying": (partial(likelihood, states=50, outputs=10, varying=True), 1000, 20),
    "kalman_wide_gradient": (partial(gradient, states=50, outputs=10), 1000, 20),
    "smoother_wide": (partial(smoother, states=50, outputs=10), 1000, 20),
    "kalman_batch": (partial(batch, shared=False), 1000, 5),
    "kalman_batch_shared": (partial(batch, shared=True), 1000, 5),
    "matern": (matern, 100_000, 300),
}
