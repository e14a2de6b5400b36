"""Awkward places where two rules meet, against dense NumPy."""

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal

import gaussx as gx
from gaussx import log_marginal_likelihood as density
from gaussx.messages import diageye

P = np.array([[2.0, 1], [1, 3]])
X = np.array([[0.0, 1], [1, 0]])
U = np.random.default_rng(0).normal(size=(40, 2))
Y = np.cos(np.arange(40.0))
AR = 0.5 ** np.arange(40)


def rbf(n, lengthscale):
    return np.exp(-0.5 * (np.arange(n) / lengthscale) ** 2)


def diagonal(values):
    return lx.DiagonalLinearOperator(jnp.asarray(values, float))


def assert_density(op, mask=None, rtol=1e-10):
    K = np.asarray(op.as_matrix())
    y = np.cos(np.arange(len(K)))
    seen = np.arange(len(K)) if mask is None else np.flatnonzero(mask)
    expected = multivariate_normal.logpdf(y[seen], cov=K[np.ix_(seen, seen)])
    assert_allclose(density(0, op, y, mask=mask), expected, rtol=rtol)


def test_a_kronecker_term_with_zero_trace():
    assert_density(gx.Kronecker(P, P) + 0.5 * gx.Kronecker(X, X))
    assert np.isnan(density(0, gx.Kronecker(np.eye(2), np.eye(2)) + 2 * gx.Kronecker(X, X), Y[:4]))


def test_derivatives_at_a_kronecker_term_of_weight_zero():
    A, B = X + np.diag([1.0, 4]), X + np.diag([5.0, 2])

    def results(kron, s):
        K = s * kron(A, B) + kron(P, P)
        return jnp.stack([gx.diag_inv(K)[0], density(0, K, Y[:4])])

    for order in (jax.jacfwd, jax.hessian):
        ours, dense = (order(results, argnums=1)(kron, 0.0) for kron in (gx.Kronecker, jnp.kron))
        assert_allclose(ours, dense, rtol=1e-10)


def test_a_mask_that_leaves_a_well_conditioned_part_of_a_singular_matrix():
    assert_density(gx.Toeplitz(rbf(80, 2.9)), np.arange(80) % 2 == (np.arange(80) == 1))


@pytest.mark.parametrize("lengthscale", [2.0, 2.6, 2.9, 3.5])
def test_a_mask_is_accurate_or_nan(lengthscale):
    mask, column = np.arange(80) % 8 != 0, rbf(80, lengthscale)
    K = scipy.linalg.toeplitz(column)[mask][:, mask]
    y = np.zeros(80)
    y[mask] = K @ np.cos(np.arange(70.0))
    value = density(0, gx.Toeplitz(column), y, mask=mask)
    assert np.isnan(value) or np.isclose(value, density(0, K, y[mask]), rtol=1e-2)
    assert lengthscale > 2 or np.isfinite(value)


def test_a_float32_mask_on_a_grid_with_little_noise_is_finite():
    factor = scipy.linalg.toeplitz(rbf(30, 5)).astype("float32")
    op = gx.add_diagonal(gx.Kronecker(factor, factor), 1e-2)
    y, mask = np.sin(np.arange(900, dtype="float32") / 90), np.arange(900) % 50 != 0
    expected = density(0, np.asarray(op.as_matrix(), float), y, mask=mask)
    assert_allclose(density(0, op, y, mask=mask), expected, rtol=1e-3)


@pytest.mark.parametrize("structured", [False, True])
def test_conditioning_a_posterior_does_not_invert_its_prior(structured):
    K = scipy.linalg.toeplitz(rbf(40, 3.5))
    expected = gx.MultivariateNormal(0, K).update(np.eye(40), Y, 0.1).condition([0], [1.0])
    if structured:
        posterior = gx.MultivariateNormal(0, gx.Toeplitz(K[0])).update(diageye(40), Y, 0.1)
    else:
        site = gx.GaussianExpFam.from_observation(diageye(40), Y, 0.1)
        posterior = (gx.GaussianExpFam(*gx.to_natural(0, K)) + site).to_normal()
    result = posterior.condition([0], [1.0])
    assert_allclose(result.mean, expected.mean, atol=1e-11)
    assert_allclose(result.variance, expected.variance, atol=1e-11)


def test_two_large_negative_precisions_give_nan():
    site = gx.GaussianExpFam(np.ones(3), np.diag([0, 1e8, 1e8]))
    mean, cov = gx.to_expectation(gx.GaussianExpFam(*gx.to_natural(0, np.eye(3))) + site)
    assert np.isnan(mean).all() and np.isnan(gx.diag(cov)).all()


def test_indefinite_noise_gives_nan():
    prior = gx.MultivariateNormal(0, 5 * np.eye(2))
    assert np.isnan(prior.update(np.eye(2), [1, 2], np.eye(2) + 1.2 * X).mean).all()


def test_a_large_entry_does_not_hide_asymmetry():
    N = scipy.linalg.block_diag(1e9, [[1, 0.9], [-0.9, 1]])
    assert np.isnan(gx.diag_inv(N)).all()
    assert np.isnan(density(0, gx.Kronecker(N, N), np.ones(9)))


def test_a_concrete_mask_keeps_the_structure_of_blocks():
    op = gx.BlockDiag(gx.Toeplitz(0.5 ** np.arange(10_000)), np.eye(2))
    value = density(0, op, np.zeros(10_002), mask=np.arange(10_002) > 0)
    logdet = 9_998 * np.log(0.75)
    assert_allclose(value, -0.5 * (logdet + 10_001 * np.log(2 * np.pi)), rtol=1e-10)


@pytest.mark.parametrize("traced", [False, True])
def test_masked_noise_may_be_nan(traced):
    mask, base = np.arange(42) > 0, gx.BlockDiag(gx.Toeplitz(AR), np.eye(2))

    def value(scale, mask, filler):
        op = scale * gx.add_diagonal(base, jnp.where(mask, 0.1, filler))
        return density(0, op, np.ones(42), mask=mask)

    gradient = jax.value_and_grad(value)
    K = np.asarray(base.as_matrix())[1:, 1:] + 0.1 * np.eye(41)
    slope = 0.5 * (np.linalg.solve(K, np.ones(41)).sum() - 41)
    result = (jax.jit(gradient) if traced else gradient)(1.0, mask, np.nan)
    assert_allclose(result, [multivariate_normal.logpdf(np.ones(41), cov=K), slope], rtol=1e-10)


@pytest.mark.parametrize(
    "prior", [diagonal(np.r_[0, np.ones(39)]), gx.LowRankUpdate(0 * diageye(40), U)]
)
def test_observing_every_entry_of_a_singular_prior(prior):
    K = np.asarray(prior.as_matrix())
    gain = K @ np.linalg.inv(K + 0.1 * np.eye(40))
    posterior = gx.MultivariateNormal(0, prior).update(diageye(40), Y, 0.1)
    assert_allclose(posterior.mean, gain @ Y, atol=1e-12)
    assert_allclose(posterior.variance, 0.1 * np.diag(gain), atol=1e-12)


@pytest.mark.parametrize(
    "build",
    [
        lambda: (
            gx.Kronecker(diagonal([1, 2, 3, 4]), gx.BlockDiag(P, np.eye(3)))
            + diagonal(np.linspace(1, 2, 20))
        ),
        lambda: gx.add_diagonal(-0.5 * gx.inv(-P), 1.0),
        lambda: gx.add_diagonal(-0.5 * gx.inv(gx.Toeplitz(-AR)), 1.0),
        lambda: gx.add_diagonal(0.0 * gx.inv(gx.Toeplitz(AR)), 1.0),
        lambda: gx.add_diagonal(-0.1 * gx.inv(gx.Toeplitz(AR)), 1.0),
        lambda: gx.add_diagonal(gx.Kronecker(gx.inv(P), diagonal([1, 0])), 1.0),
    ],
)
def test_sums_with_zero_negative_or_nested_parts(build):
    assert_density(build())


def test_roots_of_a_covariance_that_is_only_low_rank():
    factor = lx.MatrixLinearOperator(jnp.asarray(U))
    draws = gx.MultivariateNormal(0, factor @ factor.T).sample(jax.random.key(0), 20_000)
    assert_allclose(np.cov(draws.T), U @ U.T, atol=0.05 * abs(U @ U.T).max())
    S = gx.sqrt(gx.LowRankUpdate(0 * diageye(40), U)).as_matrix()
    assert_allclose(S @ S, U @ U.T, atol=1e-12)


def test_a_hessian_through_a_reused_factorisation():
    def reused(t):
        F = gx.factorize(gx.LowRankUpdate(t * diageye(40), t * U))
        return jax.jit(lambda F: gx.logdet(F) + gx.diag_inv(F)[0] + gx.solve(F, Y)[1])(F)

    def dense(t):
        K = t * jnp.eye(40) + t * t * U @ U.T
        return jnp.linalg.slogdet(K)[1] + jnp.linalg.inv(K)[0, 0] + jnp.linalg.solve(K, Y)[1]

    assert_allclose(jax.hessian(reused)(0.7), jax.hessian(dense)(0.7), rtol=1e-10)


def test_a_scale_with_no_derivative_gives_nan():
    op = gx.LowRankUpdate(diageye(40), U)
    assert np.isnan(jax.grad(lambda alpha: gx.trace(gx.messages.scale(alpha, op)))(0.0))


def test_triangular_matrices():
    L = np.linalg.cholesky(scipy.linalg.toeplitz(AR))
    for op in (lx.MatrixLinearOperator(L, lx.lower_triangular_tag), gx.cholesky(L @ L.T)):
        assert "triangular" in gx.explain(op)
        assert_allclose(gx.solve(op.T, Y), np.linalg.solve(L.T, Y), atol=1e-12)
        assert_allclose(gx.logdet(op), np.linalg.slogdet(L)[1], rtol=1e-12)


def test_the_gradient_of_diag_inv_beside_a_tiny_diagonal_entry():
    U, d = np.random.default_rng(0).normal(size=(40, 3)), np.r_[1e-9, np.ones(39)]

    def total(d):
        return gx.diag_inv(gx.LowRankUpdate(lx.DiagonalLinearOperator(d), U)).sum()

    Z = np.linalg.inv(np.diag(d) + U @ U.T)
    assert_allclose(jax.jit(jax.grad(total))(d), -(Z * Z).sum(0), rtol=1e-10)


def test_a_covariance_that_a_constraint_made_singular_has_no_density():
    def logp(scale):
        law = gx.MultivariateNormal(0, scale * jnp.eye(3, dtype="f4"))
        return law.constrain(np.ones(3, "f4"), 0).log_prob(np.zeros(3, "f4"))

    assert np.isnan(jax.jit(jax.vmap(logp))(jnp.arange(1, 40, dtype="f4"))).all()
