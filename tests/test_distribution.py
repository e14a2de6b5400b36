"""`MultivariateNormal`, natural parameters, masks and the lineax solver, against dense algebra."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import lineax as lx
import mpmath
import numpy as np
import optimistix as optx
import pytest
import scipy.linalg
import scipy.stats
from numpy.testing import assert_allclose

import gaussx
from gaussx import GaussianExpFam, MultivariateNormal, add_diagonal, inv, psd

N = 36
KEY = jax.random.key(0)

# Each program here runs once, on small inputs, so optimising it would take most of the time.
jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape)


def spd(seed, *shape):
    M = normal(seed, *shape, shape[-1])
    return M @ M.mT / shape[-1] + np.eye(shape[-1])


def rbf(x, scale=1.0):
    return np.exp(-0.5 * np.subtract.outer(x, x) ** 2 / scale**2)


def diagonal(values):
    return lx.DiagonalLinearOperator(jnp.asarray(values))


def close(actual, expected, atol=1e-10):
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(got) == np.shape(wanted)
        assert_allclose(got, wanted, rtol=0, atol=atol, equal_nan=False)


def structure(name, t=1.0, size=N):
    """A positive definite operator. `t` moves part of it, and may be traced."""
    count = size // 3
    match name:
        case "dense":
            return t * spd(1, size) + spd(2, size)
        case "low_rank":
            return gaussx.LowRankUpdate(diagonal(np.linspace(1, 2, size)), t * normal(1, size, 2))
        case "kronecker":
            return add_diagonal(gaussx.Kronecker(spd(1, count), t * spd(2, 3) + np.eye(3)), 0.3)
        case "stacked":
            return gaussx.BlockDiag.stacked(t * spd(1, count, 3) + np.eye(3))
        case "chain":
            sub = 0.4 * t * np.tanh(normal(2, count - 1, 3, 3))
            return gaussx.BlockTriDiag(spd(1, count, 3) + 2 * np.eye(3), sub)
        case "toeplitz":
            return add_diagonal(gaussx.Toeplitz(jnp.exp(-0.3 * t * np.arange(size))), 0.3)
    raise KeyError(name)


def matrix(name, t=1.0, size=N):
    """The same matrices, from NumPy alone."""
    count = size // 3
    match name:
        case "dense":
            return t * spd(1, size) + spd(2, size)
        case "low_rank":
            U = t * normal(1, size, 2)
            return np.diag(np.linspace(1, 2, size)) + U @ U.T
        case "kronecker":
            return np.kron(spd(1, count), t * spd(2, 3) + np.eye(3)) + 0.3 * np.eye(size)
        case "stacked":
            return scipy.linalg.block_diag(*(t * spd(1, count, 3) + np.eye(3)))
        case "chain":
            sub = scipy.linalg.block_diag(*(0.4 * t * np.tanh(normal(2, count - 1, 3, 3))))
            below = np.pad(sub, ((3, 0), (0, 3)))
            return scipy.linalg.block_diag(*(spd(1, count, 3) + 2 * np.eye(3))) + below + below.T
        case "toeplitz":
            return scipy.linalg.toeplitz(np.exp(-0.3 * t * np.arange(size))) + 0.3 * np.eye(size)
    raise KeyError(name)


NAMES = ["dense", "low_rank", "kronecker", "stacked", "chain"]
FORMS = {"covariance": MultivariateNormal, "precision": MultivariateNormal.from_precision}
LOC = normal(0, N)


def gaussian(name, form, t=1.0):
    return FORMS[form](LOC, structure(name, t))


def covariance(name, form, t=1.0):
    return matrix(name, t) if form == "covariance" else np.linalg.inv(matrix(name, t))


def every_gaussian(test):
    return pytest.mark.parametrize("name", NAMES)(pytest.mark.parametrize("form", FORMS)(test))


def summary(p):
    return p.mean, p.variance, p.cov_operator.as_matrix()


def dense_summary(mean, cov):
    return mean, np.diag(cov), cov


def dense_update(mean, cov, H, y, R):
    gain = np.linalg.solve(H @ cov @ H.T + R, H @ cov).T
    return mean + gain @ (y - H @ mean), cov - gain @ H @ cov


def dense_condition(mean, cov, idx, values):
    rest = np.setdiff1d(np.arange(len(mean)), idx)
    mean, cov = dense_update(mean, cov, np.eye(len(mean))[idx], values, 0)
    return mean[rest], cov[np.ix_(rest, rest)]


def dense_logp(x, mean, cov):
    return scipy.stats.multivariate_normal(mean, cov).logpdf(x)


def dense_kl(p_mean, P, q_mean, Q):
    ratio, gap = np.linalg.solve(Q, P), p_mean - q_mean
    distance = gap @ np.linalg.solve(Q, gap)
    return 0.5 * (np.trace(ratio) - len(P) - np.linalg.slogdet(ratio)[1] + distance)


def assert_drawn_from(draws, mean, cov):
    """Each sample moment is within five standard errors of the true one."""
    centred, sd = np.asarray(draws) - mean, np.sqrt(np.abs(np.diag(cov))) + 1e-7
    error = 5 / np.sqrt(len(draws))
    assert (abs(centred.mean(0)) <= error * sd).all()
    spread = np.sqrt(np.outer(sd, sd) ** 2 + cov**2)
    assert (abs(centred.T @ centred / len(draws) - cov) <= error * spread).all()


# Methods

H, Y, NOISE = normal(3, 3, N), normal(4, 3), np.array([0.1, 0.5, 2])
IDX = np.array([30, 2, 17])


@every_gaussian
def test_moments_density_and_marginal(name, form):
    K, x = covariance(name, form), normal(5, 2, 3, N)

    @jit
    def f(p):
        return summary(p), p.log_prob(x), p.entropy(), summary(p.marginal(IDX))

    entropy = scipy.stats.multivariate_normal(LOC, K).entropy()
    marginal = dense_summary(LOC[IDX], K[np.ix_(IDX, IDX)])
    close(
        f(gaussian(name, form)), (dense_summary(LOC, K), dense_logp(x, LOC, K), entropy, marginal)
    )


@every_gaussian
def test_condition(name, form):
    @jit
    def f(p, idx):
        posterior = p.condition(idx, Y)
        return summary(posterior), posterior.log_prob(LOC[3:])

    expected = dense_condition(LOC, covariance(name, form), IDX, Y)
    close(f(gaussian(name, form), IDX), (dense_summary(*expected), dense_logp(LOC[3:], *expected)))


@every_gaussian
def test_predict_update_and_constrain(name, form):
    K = covariance(name, form)

    @jit
    def f(p):
        return [summary(q) for q in (p.predict(H, NOISE), p.update(H, Y, NOISE), p.constrain(H, Y))]

    expected = [
        (H @ LOC, H @ K @ H.T + np.diag(NOISE)),
        dense_update(LOC, K, H, Y, np.diag(NOISE)),
        dense_update(LOC, K, H, Y, 0),
    ]
    close(f(gaussian(name, form)), [dense_summary(*moments) for moments in expected])


@pytest.mark.parametrize(
    ("name", "size"), [("kronecker", 600), ("kronecker", 1080), ("low_rank", 1080)]
)
def test_condition_on_many_entries(name, size):
    count = 520
    idx = np.random.default_rng(0).permutation(size)[:count]
    loc, values = normal(0, size), normal(1, count)
    f = jit(lambda op: summary(MultivariateNormal(loc, op).condition(idx, values)))
    expected = dense_condition(loc, matrix(name, size=size), idx, values)
    close(f(structure(name, size=size)), dense_summary(*expected))


@pytest.mark.parametrize("name", ["kronecker", "chain"])
def test_update_with_every_entry_observed(name):
    y, noise = normal(1, N), np.linspace(0.1, 1, N)
    f = jit(lambda p: summary(p.update(diagonal(np.full(N, 2.0)), y, noise)))
    expected = dense_update(LOC, matrix(name), 2 * np.eye(N), y, np.diag(noise))
    close(f(gaussian(name, "covariance")), dense_summary(*expected))


@pytest.mark.parametrize(
    ("noise", "R"),
    [(0.5, 0.5 * np.eye(3)), (spd(7, 3), spd(7, 3)), (diagonal(NOISE), np.diag(NOISE))],
    ids=["scalar", "matrix", "operator"],
)
def test_kinds_of_noise(noise, R):
    K = matrix("low_rank")
    f = jit(lambda p: [summary(p.predict(H, noise)), summary(p.update(H, Y, noise))])
    expected = (H @ LOC, H @ K @ H.T + R), dense_update(LOC, K, H, Y, R)
    close(f(gaussian("low_rank", "covariance")), [dense_summary(*pair) for pair in expected])


@pytest.mark.parametrize("form", FORMS)
def test_methods_chain(form):
    tall = normal(6, 50, N - 3)

    @jit
    def f(p):
        p = p.update(H[:1], Y[:1], 0.5).update(H[1:], Y[1:], 0.5).condition(IDX, Y)
        return summary(p.predict(tall, 0.1))

    joint = dense_update(LOC, covariance("low_rank", form), H, Y, 0.5 * np.eye(3))
    mean, cov = dense_condition(*joint, IDX, Y)
    expected = dense_summary(tall @ mean, tall @ cov @ tall.T + 0.1 * np.eye(50))
    close(f(gaussian("low_rank", form)), expected)


@pytest.mark.parametrize("name", NAMES)
def test_kl_divergence(name):
    @jit
    def f(p, q, r):
        return gaussx.kl_divergence(p, q), gaussx.kl_divergence(p, r), gaussx.kl_divergence(r, p)

    q, r = (form(0, structure(name, 0.7)) for form in FORMS.values())
    P, Q, zero = matrix(name), matrix(name, 0.7), np.zeros(N)
    R = np.linalg.inv(Q)
    expected = dense_kl(LOC, P, zero, Q), dense_kl(LOC, P, zero, R), dense_kl(zero, R, LOC, P)
    close(f(gaussian(name, "covariance"), q, r), expected)


def test_kl_divergence_between_structures_and_parameterisations():
    @jit
    def f(P, Q):
        p, q = MultivariateNormal(LOC, P), GaussianExpFam(*gaussx.to_natural(1, Q))
        return gaussx.kl_divergence(p, q), gaussx.kl_divergence(q, p)

    p, q = (LOC, matrix("chain")), (np.ones(N), matrix("kronecker"))
    close(f(structure("chain"), structure("kronecker")), (dense_kl(*p, *q), dense_kl(*q, *p)))


# Sampling


@every_gaussian
def test_samples_and_their_gradient(name, form):
    weights = normal(1, 20_000, N) / 100

    @jit
    def f(t):
        draws, pull_back = jax.vjp(lambda t: gaussian(name, form, t).sample(KEY, (20_000,)), t)
        return draws, pull_back(weights)[0]

    draws, gradient = f(1.0)
    assert_drawn_from(draws, LOC, covariance(name, form))
    slope = (weights * (f(1 + 1e-5)[0] - f(1 - 1e-5)[0])).sum() / 2e-5
    assert_allclose(gradient, slope, rtol=1e-6)


def test_sample_shapes_and_keys():
    p = MultivariateNormal(0, spd(0, 2))
    assert p.sample(KEY).shape == (2,)
    assert p.sample(KEY, (3, 4)).shape == (3, 4, 2)
    assert p.sample(KEY, (0,)).shape == (0, 2)
    assert (p.sample(KEY) == p.sample(KEY)).all()
    assert (p.sample(KEY) != p.sample(jax.random.key(1))).all()


U = normal(8, N, 2)
SMOOTH = rbf(np.linspace(0, 3, N))
SINGULAR = {
    "dense": lambda t: (psd(t * U @ U.T), t * U @ U.T),
    "low_rank": lambda t: (gaussx.LowRankUpdate(diagonal(np.zeros(N)), U, t), t * U @ U.T),
    "kronecker": lambda t: (
        gaussx.Kronecker(t * np.ones((3, 3)), spd(0, 12)),
        t * np.kron(np.ones((3, 3)), spd(0, 12)),
    ),
    "stacked": lambda t: (
        gaussx.BlockDiag.stacked(t * np.ones((12, 3, 3))),
        t * np.kron(np.eye(12), np.ones((3, 3))),
    ),
    "toeplitz": lambda t: (gaussx.Toeplitz(t * SMOOTH[0]), t * SMOOTH),
}


@pytest.mark.parametrize("name", SINGULAR)
def test_samples_of_singular_covariances(name):
    def f(t):
        return MultivariateNormal(0, SINGULAR[name](t)[0]).sample(KEY, (20_000,))

    draws, tangent = jit(lambda t: jax.jvp(f, (t,), (1.0,)))(1.0)
    assert_drawn_from(draws, 0, SINGULAR[name](1.0)[1])
    # Draws scale as √t. Directions with a variance of round-off, ε, hold noise of size √ε.
    close(tangent, draws / 2, atol=1e-5)


@pytest.mark.parametrize("name", ["dense", "kronecker"])
def test_samples_obey_a_constraint(name):
    draws = jit(lambda p: p.constrain(H, Y).sample(KEY, (20_000,)))(gaussian(name, "covariance"))
    close(draws @ H.T, np.tile(Y, (20_000, 1)), atol=1e-5)
    assert_drawn_from(draws, *dense_update(LOC, matrix(name), H, Y, 0))


def test_samples_of_a_structured_posterior():
    def f(p):
        return p.update(H, Y, NOISE).condition(IDX, Y).sample(KEY, (20_000,))

    updated = dense_update(LOC, matrix("stacked"), H, Y, np.diag(NOISE))
    assert_drawn_from(jit(f)(gaussian("stacked", "covariance")), *dense_condition(*updated, IDX, Y))


# Carries


def test_kalman_filter_as_a_scan():
    F, C, ys = np.array([[1.0, 0.1], [0, 0.9]]), np.array([[1.0, 0]]), normal(0, 25, 1)

    def filtered(q):
        def step(state, y):
            state = state.predict(F, q)
            return state.update(C, y, 0.5), state.predict(C, 0.5).log_prob(y)

        state, terms = jax.lax.scan(step, MultivariateNormal(0, np.eye(2)), ys)
        return terms.sum(), summary(state)

    def reference(q):
        mean, cov, total = np.zeros(2), np.eye(2), 0.0
        for y in ys:
            mean, cov = F @ mean, F @ cov @ F.T + q * np.eye(2)
            total += dense_logp(y, C @ mean, C @ cov @ C.T + 0.5)
            mean, cov = dense_update(mean, cov, C, y, 0.5)
        return total, dense_summary(mean, cov)

    result, gradient = jit(jax.value_and_grad(filtered, has_aux=True))(0.2)
    close(result, reference(0.2))
    assert_allclose(gradient, (reference(0.2 + 1e-5)[0] - reference(0.2 - 1e-5)[0]) / 2e-5, 1e-7)


def test_precision_form_as_a_scan_carry():
    def step(state, observation):
        return state.update(*observation, 0.5), None

    final, _ = jax.lax.scan(step, gaussian("dense", "precision"), (H, Y))
    expected = dense_update(LOC, covariance("dense", "precision"), H, Y, 0.5 * np.eye(3))
    close(summary(final), dense_summary(*expected))


@pytest.mark.parametrize("start", ["moments", "arrays"])
def test_natural_parameters_as_a_scan_carry(start):
    K = matrix("dense")
    natural = (np.linalg.solve(K, LOC), -0.5 * np.linalg.inv(K))
    prior = GaussianExpFam(*(gaussx.to_natural(LOC, K) if start == "moments" else natural))

    def step(state, observation):
        h, y, noise = observation
        return state + GaussianExpFam(h * y, -0.5 * jnp.outer(h, h)) / noise, None

    mean, cov = gaussx.to_expectation(jax.lax.scan(step, prior, (H, Y, NOISE))[0])
    close((mean, cov.as_matrix()), dense_update(LOC, K, H, Y, np.diag(NOISE)))


def test_natural_parameter_arithmetic():
    p, q = GaussianExpFam(Y, -spd(0, 3)), GaussianExpFam(NOISE, diagonal(-NOISE))
    result = 3 * p - q / 2 + sum([q, -p])
    close(
        (result.eta1, result.eta2.as_matrix()),
        (2 * Y + NOISE / 2, -2 * spd(0, 3) - np.diag(NOISE) / 2),
    )


# Natural parameters on a prior that cannot be inverted

SITES = {
    "positive": np.linspace(1, 20, N),
    "zero": np.where(np.arange(N) % 3, 0, 10.0),
    "all_zero": np.zeros(N),
    "negative": np.where(np.arange(N) % 5, 4, -1.0),
}


@cache
def exact_posterior(name, thin):
    """(K⁻¹ + VDVᵀ)⁻¹ = K − KV (I + DVᵀKV)⁻¹ DVᵀK, in 40 digits."""
    V = np.eye(N) if not thin else normal(9, N, N)[:, :6] / 6
    with mpmath.workdps(40):
        K, V = mpmath.matrix(SMOOTH), mpmath.matrix(V)
        KV, D = K * V, mpmath.diag(SITES[name][: V.cols].tolist())
        cov = K - KV * (mpmath.inverse(mpmath.eye(V.cols) + D * (V.T * KV)) * D) * KV.T
    return np.array(cov.tolist(), float)


@jax.jit
def add_site(site):
    prior = GaussianExpFam(*gaussx.to_natural(0, SMOOTH))
    mean, cov = gaussx.to_expectation(prior + GaussianExpFam(LOC, -0.5 * site))
    precision = inv(psd(SMOOTH)) + site
    return mean, cov.as_matrix(), gaussx.solve(psd(precision), LOC), gaussx.diag_inv(precision)


@pytest.mark.parametrize("thin", [False, True], ids=["diagonal", "low_rank"])
@pytest.mark.parametrize("name", SITES)
def test_sites_on_a_numerically_singular_prior(name, thin):
    assert np.linalg.cond(SMOOTH) > 1e16
    site = diagonal(SITES[name])
    if thin:
        site = gaussx.LowRankUpdate(0 * site, normal(9, N, N)[:, :6] / 6, SITES[name][:6])
    cov = exact_posterior(name, thin)
    assert np.linalg.eigvalsh(cov)[0] > -1e-12
    close(add_site(site), (cov @ LOC, cov, cov @ LOC, np.diag(cov)))


def test_gradient_in_zero_sites_on_a_numerically_singular_prior():
    cov = exact_posterior("zero", False)
    gradient = jit(jax.grad(lambda d: add_site(diagonal(d))[0].sum()))(SITES["zero"])
    close(gradient, -cov.sum(0) * (cov @ LOC))


def test_sites_that_make_the_posterior_improper_give_nan():
    assert all(np.isnan(result).all() for result in add_site(diagonal(-np.ones(N))))


# Missing data


@pytest.mark.parametrize("traced", [False, True], ids=["concrete", "traced"])
@pytest.mark.parametrize("name", [*NAMES, "toeplitz"])
def test_mask(name, traced):
    mask = np.arange(N) % 7 != 2
    y = np.where(mask, normal(1, N), np.nan)

    def f(t, loc, y, given):
        op = structure(name, t)
        return gaussx.log_marginal_likelihood(loc, op, y, mask=given if traced else mask)

    value, gradients = jit(jax.value_and_grad(f, (0, 1, 2)))(1.0, LOC, y, mask)
    K, above, below = (matrix(name, t)[np.ix_(mask, mask)] for t in (1, 1 + 1e-5, 1 - 1e-5))
    pull, step = np.zeros(N), (above - below) / 2e-5
    pull[mask] = x = np.linalg.solve(K, (y - LOC)[mask])
    close((value, gradients[1:]), (dense_logp(y[mask], LOC[mask], K), pull, -pull))
    assert_allclose(gradients[0], 0.5 * (x @ step @ x - np.trace(np.linalg.solve(K, step))), 1e-7)


@pytest.mark.parametrize("name", ["stacked", "kronecker"])
def test_masks_that_keep_all_one_or_none(name):
    op, K, y = structure(name), matrix(name), normal(1, N)
    masks = np.stack([np.ones(N, bool), np.arange(N) == 4, np.zeros(N, bool)])
    expected = [dense_logp(y, LOC, K), dense_logp(y[4], LOC[4], K[4, 4]), 0]

    def f(mask):
        return gaussx.log_marginal_likelihood(LOC, op, jnp.where(mask, y, np.nan), mask=mask)

    close([f(mask) for mask in masks], expected)
    close(list(jax.vmap(f)(masks)), expected)


def test_nan_in_observed_data_is_not_hidden():
    y, mask = np.array([np.nan, 1, np.nan]), np.array([True, True, False])
    assert np.isnan(gaussx.log_marginal_likelihood(0, spd(0, 3), y, mask=mask))


# Optimistix


def test_structured_solver_in_a_newton_root_find():
    op, K = structure("kronecker"), matrix("kronecker")

    def root(b):
        newton = optx.Newton(1e-12, 1e-12, linear_solver=gaussx.StructuredSolver())
        adjoint = optx.ImplicitAdjoint(linear_solver=gaussx.StructuredSolver())
        found = optx.root_find(
            lambda x, b: op @ x + x**3 - b, newton, jnp.zeros(N), b, adjoint=adjoint
        )
        return found.value.sum(), found.value

    gradient, x = jit(jax.grad(root, has_aux=True))(LOC)
    close(K @ x + x**3, LOC)
    close(gradient, np.linalg.solve(K + np.diag(3 * x**2), np.ones(N)))


def test_structured_solver_keeps_a_tagged_jacobian_structured():
    """A nonlinear boundary value problem, too large for any dense step."""
    size = 20_000
    truth = np.sin(np.arange(size) / 100)

    def residual(x, b):
        padded = jnp.pad(x, 1)
        return 3 * x - padded[:-2] - padded[2:] + x**3 - b

    @jit
    def root(b):
        newton = optx.Newton(1e-12, 1e-12, linear_solver=gaussx.StructuredSolver())
        tags = frozenset({lx.tridiagonal_tag})
        return optx.root_find(residual, newton, jnp.zeros(size), b, tags=tags).value

    close(root(residual(truth, 0)), truth)
