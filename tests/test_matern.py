"""The Matérn operator against dense matrices from scikit-learn's kernel."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy.stats import multivariate_normal
from sklearn.gaussian_process import kernels

import gaussx as gx
from gaussx._factor.roots import root
from gaussx.ssm import Matern
from gaussx.testing import check_operator

close = partial(np.testing.assert_allclose, rtol=1e-9, atol=1e-9, equal_nan=False)
N = 40


def kernel(t, lengthscale, variance, nu):
    return variance * kernels.Matern(lengthscale, nu=nu)(np.asarray(t, float)[:, None])


def logpdf(K, y):
    return multivariate_normal(cov=K).logpdf(y)


def series(seed):
    """Unsorted times with repeats, data, and noise."""
    rng = np.random.default_rng(seed)
    return rng.uniform(0, 9, N).round(1), rng.normal(size=N), rng.uniform(0.05, 0.3, N)


@pytest.mark.slow
def test_conformance():
    check_operator(gx.add_diagonal(Matern([0.3, 2.0, 1.1, 2.9], 0.9, 1.3, 0.5), 0.2))


def test_unsorted_times():
    close(gx.log_marginal_likelihood(0, Matern([0, 2, 1], 1, 1, 0.5), [1, 2, 3]), -7.5822234563)


TERMS = [(0.7, 1.3, 0.5), (2.0, 0.4, 1.5), (0.3, 0.8, 2.5)]


@jax.jit
def everything(t, y, noise, mask):
    K = gx.add_diagonal(sum(Matern(t, *term) for term in TERMS), noise)
    masked = gx.log_marginal_likelihood(0, K, jnp.where(mask, y, jnp.nan), mask=mask)
    R = root(K)
    return K @ y, gx.solve(gx.psd(K), y), gx.diag_inv(K), masked, R.apply(jnp.eye(R.width))


@settings(derandomize=True, phases=[Phase.generate], deadline=None, max_examples=5)
@given(st.integers(0, 2**32 - 1), st.sampled_from([1e-4, 1, 1e4]), st.booleans())
def test_a_sum_of_all_three_with_noise(seed, stretch, ordered):
    t, y, noise = series(seed)
    t, mask = stretch * (np.sort(t) if ordered else t), y > -0.5
    K = sum(kernel(t, *term) for term in TERMS) + np.diag(noise)
    *results, R = everything(t, y, noise, mask)
    masked = logpdf(K[mask][:, mask], y[mask])
    expected = K @ y, np.linalg.solve(K, y), np.diag(np.linalg.inv(K)), masked, K
    for actual, wanted in zip([*results, R @ R.T], expected, strict=True):
        close(actual, wanted)


def test_gradient_with_repeated_times():
    t, y, _ = series(0)
    assert len(set(t)) < N

    def ours(t, p):
        return gx.log_marginal_likelihood(0, gx.add_diagonal(Matern(t, *p[:2], 2.5), p[2]), y)

    def dense(t, p):
        return logpdf(kernel(t, *p[:2], 2.5) + p[2] * np.eye(N), y)

    p, dt, dp = np.array([0.8, 1.2, 0.1]), np.cos(np.arange(N)), np.array([1, -2, 0.5])
    in_t, in_p = jax.jit(jax.grad(ours, (0, 1)))(t, p)
    slope = (dense(t + 1e-6 * dt, p + 1e-6 * dp) - dense(t - 1e-6 * dt, p - 1e-6 * dp)) / 2e-6
    close(in_t @ dt + in_p @ dp, slope, rtol=1e-6)


def test_close_times_without_noise_keep_their_digits():
    """The matrix has a condition number near 1e18, so no dense float64 method could do this."""
    t = np.arange(8) * 1e-3
    with mpmath.workdps(60):
        x = np.vectorize(mpmath.mpf)(t) * mpmath.sqrt(5)
        x = abs(x[:, None] - x)
        K = (1 + x + x * x / 3) * np.vectorize(mpmath.exp)(-x)
        close(gx.logdet(Matern(t, 1, 1, 2.5)), float(mpmath.log(mpmath.det(K.tolist()))))


def test_terms_whose_times_are_not_known_to_agree():
    t, y, noise = series(1)

    @jax.jit
    def density(s, t):
        K = gx.add_diagonal(Matern(s, 1, 1, 0.5), noise) + 2 * Matern(t, 3, 1, 0.5)
        return gx.log_marginal_likelihood(0, K, y)

    for s in (t, t**2, np.roll(t, 1)):
        K = kernel(s, 1, 1, 0.5) + kernel(t, 3, 2, 0.5) + np.diag(noise)
        close(density(s, t), logpdf(K, y))
    large = np.arange(10_000.0)
    with pytest.raises(ValueError, match="above the limit"):
        gx.factorize(Matern(large, 1, 1) + Matern(large[::-1], 1, 1))


def test_solve_of_an_indefinite_sum():
    t, y, _ = series(2)
    solve = jax.jit(lambda noise: gx.solve(gx.add_diagonal(Matern(t, 1, 1, 0.5), noise), y))
    for noise in (0.3, -0.3):
        close(solve(noise), np.linalg.solve(kernel(t, 1, 1, 0.5) + noise * np.eye(N), y))


def test_prediction():
    t, y, noise = series(3)
    seen, rest = np.arange(0, N, 2)[::-1], np.arange(1, N, 2)
    noise[rest] = 0

    @jax.jit
    def predict(t):
        prior = gx.MultivariateNormal(1, gx.add_diagonal(Matern(t, 0.8, 1.2, 1.5), noise))
        posterior = prior.condition(seen, y[seen])
        cov, R = posterior.cov_operator, root(posterior.cov_operator)
        density = gx.log_marginal_likelihood(posterior.mean, gx.add_diagonal(cov, 0.1), y[rest])
        return (
            posterior.mean,
            posterior.variance,
            cov.as_matrix(),
            density,
            R.apply(jnp.eye(R.width)),
        )

    K = kernel(t, 0.8, 1.2, 1.5) + np.diag(noise)
    gain = np.linalg.solve(K[seen][:, seen], K[seen][:, rest]).T
    mean, cov = 1 + gain @ (y[seen] - 1), K[rest][:, rest] - gain @ K[seen][:, rest]
    density = logpdf(cov + 0.1 * np.eye(len(rest)), y[rest] - mean)
    *results, R = predict(t)
    for actual, wanted in zip(
        [*results, R @ R.T], (mean, np.diag(cov), cov, density, cov), strict=True
    ):
        close(actual, wanted)


def test_update_on_single_entries():
    t, y, noise = series(4)
    columns = np.arange(30) * 7 % 25

    @jax.jit
    def update(H):
        posterior = gx.MultivariateNormal(1, 2 * Matern(t, 1, 1, 0.5)).update(H, y[:30], noise[:30])
        return posterior.mean, posterior.variance

    sparse = gx.Sparse((np.arange(30), columns), np.linspace(0, 2, 30), (30, N))
    K, H = kernel(t, 1, 2, 0.5), np.linspace(0, 2, 30)[:, None] * np.eye(N)[columns]
    gain = np.linalg.solve(H @ K @ H.T + np.diag(noise[:30]), H @ K).T
    close(update(sparse), (1 + gain @ (y[:30] - H.sum(1)), np.diag(K - gain @ H @ K)))


def test_large_problems_stay_linear_and_lower_for_gpu_and_tpu():
    n = 100_000

    def loss(lengthscale, t, y):
        K = gx.add_diagonal(Matern(t, lengthscale, 1, 0.5) + Matern(t, 2, 1, 0.5), 0.1)
        posterior = gx.MultivariateNormal(0, K).condition(slice(n // 2), y[: n // 2])
        summary = posterior.variance + posterior.sample(jax.random.key(0))
        return gx.log_marginal_likelihood(jax.lax.stop_gradient(summary.sum()), K, y)

    args = [jax.ShapeDtypeStruct(shape, "float32") for shape in ((), (n,), (n,))]
    exported = jax.export.export(jax.jit(jax.value_and_grad(loss)), platforms=["cuda", "tpu"])(
        *args
    )
    assert all(out.dtype == "float32" for out in exported.out_avals)
    text = exported.mlir_module()
    assert not re.search(r"custom_call @\w*callback|xla_cpu", text)
    shapes = set(re.findall(r"tensor<([\dx]+)xf", text))
    assert max(np.prod([int(size) for size in shape.split("x")]) for shape in shapes) < 20 * n


def test_failure_is_nan():
    def loss(t, lengthscale, variance):
        return gx.log_marginal_likelihood(0, Matern(t, lengthscale, variance, 0.5), jnp.ones(3))

    t = np.array([[0, 1, 2], [0, 1, 1], [0, np.nan, 2], [0, 1, 2], [0, 1, 2]])
    run = jax.jit(jax.vmap(jax.value_and_grad(loss, 1)))
    for x in run(t, np.array([1.0, 1, 1, -1, 1]), np.array([1.0, 1, 1, 1, -1])):
        assert np.isfinite(x[0]) and np.isnan(x[1:]).all()


def test_it_prints_as_it_was_written():
    one = np.float64(1)
    K, text = Matern(np.arange(3.0), one, one, 2.5), "Matern(f64[3], f64[], f64[], nu=2.5)"
    assert repr(K) == text
    assert repr(one * (K + K)) == f"({text} + {text}) * f64[]"


def test_timestamps_survive_float32():
    t = np.array([0, 30, 45, 120])
    with jax.enable_x64(False):
        for stamps in (1_700_000_000 + t, 1.7e9 + t):
            close(Matern(stamps, 60, 1).as_matrix(), kernel(t, 60, 1, 1.5), atol=1e-6)


@pytest.mark.parametrize(
    "name, value",
    [("t", [[0, 1]]), ("lengthscale", 0), ("lengthscale", [1, 2]), ("variance", -1), ("nu", 2)],
)
def test_a_wrong_argument_is_named(name, value):
    with pytest.raises(ValueError, match=f"`{name}`"):
        Matern(**{"t": [0, 1], "lengthscale": 1, "variance": 1, "nu": 0.5} | {name: value})


def test_timestamps_that_float32_has_rounded():
    def logdet(t):
        return gx.logdet(gx.add_diagonal(Matern(t, np.float32(120)), 0.01))

    t = (1.7e9 + 60 * np.arange(5)).astype("f4")
    with pytest.raises(ValueError, match="Subtract the first time"):
        logdet(t)
    assert np.isnan(jax.jit(logdet)(t))


def test_an_update_of_single_entries_stays_linear():
    def posterior(t, dense=False):
        K = Matern(t, 2.0)
        H = gx.Sparse((np.arange(600), np.arange(600) % 7 * 3), np.ones(600), (600, len(t)))
        law = gx.MultivariateNormal(0, K.as_matrix() if dense else K)
        law = law.update(H, np.sin(np.arange(600)), 0.5)
        return law.mean, law.variance

    jax.eval_shape(posterior, np.arange(20_000.0))  # Past the limit for a dense step.
    t = np.linspace(0, 9, 20)
    got, want = jax.jit(lambda: (posterior(t), posterior(t, dense=True)))()
    np.testing.assert_allclose(got, want, rtol=1e-9)
