"""The values behind the first two notebooks, from lineax operators, eagerly and under jit."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest

import gaussx


def S(matrix):
    return lx.MatrixLinearOperator(matrix, lx.symmetric_tag)


def P(matrix):
    return lx.MatrixLinearOperator(matrix, lx.positive_semidefinite_tag)


def rbf(x, z, lengthscale):
    return jnp.exp(-0.5 * ((x[:, None] - z[None, :]) / lengthscale) ** 2)


def assert_close(actual, expected, atol=1e-12):
    np.testing.assert_allclose(actual, np.asarray(expected, float), rtol=0, atol=atol, strict=True)


def assert_rounds_to(actual, expected, decimals):
    assert_close(actual, expected, atol=0.5 * 10.0**-decimals)


@pytest.fixture(params=["eager", "jit"])
def run(request):
    """Calls a function as it is, or compiled with all its arguments traced."""
    return lambda f, *args: (jax.jit(f) if request.param == "jit" else f)(*args)


# Bayes updates


@pytest.fixture(scope="module")
def draws():
    key, subkeys = jax.random.PRNGKey(42), []
    for _ in range(8):
        key, subkey = jax.random.split(key)
        subkeys.append(subkey)

    s = 0.5**0.5
    H = jnp.array([[1, 0], [0, 1], [s, s], [1, 0], [0, 1], [s, -s]])
    variances = jnp.array([1.0, 0.5, 0.5, 0.5, 0.5, 0.5])
    noise = jnp.concatenate([jax.random.normal(subkey, (1,)) for subkey in subkeys[:6]])
    y = H @ jnp.array([3.0, -1.0]) + jnp.sqrt(variances) * noise

    gp_x = jnp.sort(jax.random.uniform(subkeys[6], (30,), minval=0, maxval=5))
    gp_y = jnp.sin(gp_x) + 0.1**0.5 * jax.random.normal(subkeys[7], (30,))
    return SimpleNamespace(H=H, variances=variances, y=y, gp_x=gp_x, gp_y=gp_y)


def posterior_after(batches):
    """Adds each (H, y, variances) in turn to the natural parameters of N(0, 4I)."""
    eta1, eta2 = gaussx.to_natural(jnp.zeros(2), S(4 * jnp.eye(2)))
    for H, y, variances in batches:
        R_inv = jnp.diag(1 / variances)
        eta1, eta2 = eta1 + H.T @ R_inv @ y, S(eta2.as_matrix() - 0.5 * H.T @ R_inv @ H)
    return gaussx.to_expectation(gaussx.GaussianExpFam(eta1=eta1, eta2=eta2))


def one_by_one(draws):
    return [(draws.H[k, None], draws.y[k, None], draws.variances[k, None]) for k in range(6)]


def test_prior_in_natural_parameters(run):
    eta1, eta2 = run(gaussx.to_natural, jnp.zeros(2), S(4 * jnp.eye(2)))
    assert_close(eta1, np.zeros(2))
    assert_close(eta2.as_matrix(), -0.125 * np.eye(2))


def test_first_observation(draws):
    assert_rounds_to(draws.y[0], 3.64989201, 8)


def test_one_update_equals_the_kalman_gain_form(run, draws):
    first = one_by_one(draws)[0]
    mean, cov = run(posterior_after, [first])
    assert_rounds_to(mean, [2.91991361, 0], 8)
    assert_close(cov.as_matrix(), np.diag([0.8, 4]))

    (H, y, variances), prior = map(np.asarray, first), 4 * np.eye(2)
    gain = prior @ H.T @ np.linalg.inv(H @ prior @ H.T + np.diag(variances))
    assert_close(mean, gain @ y)
    assert_close(cov.as_matrix(), prior - gain @ H @ prior)


def test_sequence_equals_batch(run, draws):
    mean, cov = run(posterior_after, one_by_one(draws))
    batch_mean, batch_cov = run(posterior_after, [(draws.H, draws.y, draws.variances)])
    assert_rounds_to(mean, [3.55555892, -0.84545955], 8)
    assert_close(batch_mean, mean)
    assert_close(batch_cov.as_matrix(), cov.as_matrix())


def test_gp_regression(run, draws):
    def fit(K, y):
        cov = S(K + 0.1 * jnp.eye(30))
        evidence = gaussx.log_marginal_likelihood(loc=jnp.zeros(30), cov_operator=cov, y=y)
        return evidence, K @ gaussx.solve(cov, y)

    evidence, mean = run(fit, rbf(draws.gp_x, draws.gp_x, 1.0), draws.gp_y)
    assert_rounds_to(evidence, -22.5742336, 7)
    assert_rounds_to(np.sqrt(np.mean((mean - np.sin(draws.gp_x)) ** 2)), 0.1223, 4)


# GP prediction by conditioning


@pytest.fixture(scope="module")
def gp():
    x = jnp.sort(jax.random.uniform(jax.random.PRNGKey(42), (30,), minval=-3, maxval=3))
    y = jnp.sin(3 * x) * jnp.exp(-(x**2) / 2)
    y += 0.2 * jax.random.normal(jax.random.PRNGKey(1), (30,))
    x_new = jnp.linspace(-3.5, 3.5, 100)
    K_ff = rbf(x, x, 0.8) + 0.2**2 * jnp.eye(30)
    K_sf, K_ss = rbf(x_new, x, 0.8), rbf(x_new, x_new, 0.8)
    joint = jnp.block([[K_ff, K_sf.T], [K_sf, K_ss]])

    A = np.linalg.solve(K_ff, K_sf.T).T
    mean, cov = A @ np.asarray(y), np.asarray(K_ss) - A @ np.asarray(K_sf).T
    return SimpleNamespace(
        y=y, K_ff=K_ff, K_sf=K_sf, K_ss=K_ss, joint=joint, A=A, mean=mean, cov=cov
    )


def by_conditioning(joint, y):
    mean, cov = gaussx.conditional(jnp.zeros(130), P(joint), jnp.arange(30), y)
    return mean, cov.as_matrix()


def by_formulas(K_ff, K_sf, K_ss, y):
    A = jax.vmap(gaussx.solve, in_axes=(None, 0))(P(K_ff), K_sf)
    return K_sf @ gaussx.solve(P(K_ff), y), K_ss - A @ K_sf.T


def kl_between_routes(joint, K_ff, K_sf, K_ss, y):
    (p_loc, p_cov), (q_loc, q_cov) = by_conditioning(joint, y), by_formulas(K_ff, K_sf, K_ss, y)
    floor = 1e-6 * jnp.eye(100)
    return gaussx.dist_kl_divergence(p_loc, P(p_cov + floor), q_loc, P(q_cov + floor))


def test_conditioning_a_singular_joint_equals_the_formulas(run, gp):
    assert np.linalg.matrix_rank(gp.joint) < 130
    mean, cov = run(by_conditioning, gp.joint, gp.y)
    formula_mean, formula_cov = run(by_formulas, gp.K_ff, gp.K_sf, gp.K_ss, gp.y)
    assert_close(mean, formula_mean)
    assert_close(cov, formula_cov)
    assert_close(mean, gp.mean)
    assert_close(cov, gp.cov)


def test_kl_between_the_two_routes_vanishes(run, gp):
    assert 0 <= run(kl_between_routes, gp.joint, gp.K_ff, gp.K_sf, gp.K_ss, gp.y) <= 1e-8


def test_kl_notices_jitter_on_the_joint(run, gp):
    jittered = gp.joint + 1e-6 * jnp.eye(130)
    assert_rounds_to(run(kl_between_routes, jittered, gp.K_ff, gp.K_sf, gp.K_ss, gp.y), 12.2115, 4)


def test_schur_complement_is_the_conditional_covariance(run, gp):
    schur = run(gaussx.schur_complement, P(gp.K_ss), gp.K_sf, P(gp.K_ff))
    assert isinstance(schur, gaussx.LowRankUpdate)
    assert_close(schur.as_matrix(), gp.cov)


def test_conditional_variance_of_known_values_is_the_base(run, gp):
    v, S_u = jnp.diag(gp.cov), lx.MatrixLinearOperator(jnp.zeros((30, 30)))
    assert_close(run(gaussx.conditional_variance, v, jnp.asarray(gp.A), S_u), v, atol=0)
