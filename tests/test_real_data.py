"""Two public-domain data sets, as statsmodels ships them.

Mauna Loa CO₂ is by Keeling and Whorf, and the El Niño sea temperatures are by NOAA.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from statsmodels.datasets import co2, elnino

import gaussx

CO2_START = np.log([66, 67, 2.4, 90, 1.3, 0.66, 1.2, 0.78, 0.18, 0.134, 0.0361])
EL_NINO_START = np.log([4, 1, 2.5, 0.1])


def se(d, length, xp):
    return xp.exp(-0.5 * (d / length) ** 2)


def dense_gradient(covariance, logs, y):
    """½ tr((ααᵀ − K⁻¹) ∂K) with α = K⁻¹y, in NumPy, and ∂K by a complex step: no autodiff."""
    K = covariance(np.exp(logs))
    alpha = np.linalg.solve(K, y)
    weights = 0.5 * (np.outer(alpha, alpha) - np.linalg.inv(K))
    steps = 1e-30j * np.eye(len(logs))
    return np.array([np.sum(weights * covariance(np.exp(logs + h)).imag) / 1e-30 for h in steps])


@pytest.fixture(scope="module")
def mauna_loa():
    weekly = co2.load_pandas().data["co2"].dropna()
    monthly = weekly.groupby(weekly.index.year + (weekly.index.month - 1) / 12).mean()
    t, ppm = monthly.index.to_numpy(), monthly.to_numpy()
    assert len(t) == 521
    return t[:, None] - t[None, :], ppm - ppm.mean()


def co2_kernel(p, d, xp):
    return (
        p[0] ** 2 * se(d, p[1], xp)
        + p[2] ** 2 * se(d, p[3], xp) * xp.exp(-2 * xp.sin(xp.pi * d) ** 2 / p[4] ** 2)
        + p[5] ** 2 * (1 + d**2 / (2 * p[7] * p[6] ** 2)) ** -p[7]
        + p[8] ** 2 * se(d, p[9], xp)
    )


def co2_evidence(logs, d, y):
    p = jnp.exp(logs)
    return gaussx.log_marginal_likelihood(0, gaussx.add_diagonal(co2_kernel(p, d, jnp), p[10]), y)


def dense_co2_cov(p, d):
    return co2_kernel(p, d, np) + p[10] * np.eye(len(d))


def test_co2_likelihood(mauna_loa):
    assert jax.jit(co2_evidence)(CO2_START, *mauna_loa) == pytest.approx(-117.022637, abs=5e-7)


def test_co2_gradient(mauna_loa):
    d, y = mauna_loa
    expected = dense_gradient(lambda p: dense_co2_cov(p, d), CO2_START, y)
    # The covariance has a condition number near 6e7, so neither side keeps more digits.
    np.testing.assert_allclose(
        jax.jit(jax.grad(co2_evidence))(CO2_START, d, y), expected, atol=1e-6
    )


def test_co2_training(mauna_loa):
    d, y = mauna_loa
    optimiser = optax.lbfgs(memory_size=30)

    @jax.jit
    def train(logs, d, y):
        def loss(logs):
            return -co2_evidence(logs, d, y)

        def step(carry, _):
            logs, state = carry
            value, grad = optax.value_and_grad_from_state(loss)(logs, state=state)
            updates, state = optimiser.update(
                grad, state, logs, value=value, grad=grad, value_fn=loss
            )
            return (optax.apply_updates(logs, updates), state), None

        return jax.lax.scan(step, (logs, optimiser.init(logs)), length=30)[0][0]

    # Scored in NumPy, so that the optimiser cannot pass by finding an error in the likelihood.
    K = dense_co2_cov(np.exp(np.asarray(train(CO2_START, d, y))), d)
    assert -0.5 * (y @ np.linalg.solve(K, y) + np.linalg.slogdet(2 * np.pi * K)[1]) > -115.06


@pytest.fixture(scope="module")
def sea():
    celsius = elnino.load_pandas().data.drop(columns="YEAR").to_numpy()
    assert celsius.shape == (61, 12)
    return (celsius - celsius.mean()).ravel()


def grid_factors(p, xp):
    years, months = xp.arange(61.0), xp.arange(12.0)
    return se(years[:, None] - years[None], p[1], xp), se(months[:, None] - months[None], p[2], xp)


def el_nino_evidence(logs, y):
    p = jnp.exp(logs)
    cov = gaussx.add_diagonal(p[0] * gaussx.Kronecker(*grid_factors(p, jnp)), p[3])
    return gaussx.log_marginal_likelihood(0, cov, y)


def dense_el_nino_cov(p):
    return p[0] * np.kron(*grid_factors(p, np)) + p[3] * np.eye(732)


@pytest.mark.parametrize(
    "evidence", [el_nino_evidence, jax.jit(el_nino_evidence)], ids=["eager", "jit"]
)
def test_el_nino_likelihood(evidence, sea):
    assert evidence(EL_NINO_START, sea) == pytest.approx(-754.815892, abs=5e-7)


def test_el_nino_gradient(sea):
    gradient = jax.jit(jax.grad(el_nino_evidence))(EL_NINO_START, sea)
    np.testing.assert_allclose(
        gradient, dense_gradient(dense_el_nino_cov, EL_NINO_START, sea), rtol=1e-10
    )
