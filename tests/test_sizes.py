"""Each routine that depends on size, on both sides of its thresholds, against SciPy."""

from functools import partial

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
import scipy.linalg
import scipy.stats
from numpy.testing import assert_allclose

import gaussx as gx
from gaussx._kernels.products import product


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def spd(n):
    return normal(n, n) @ normal(n, n).T / n + np.eye(n)


def density_and_score(K, y):
    """The log-density and its gradient in K."""
    inverse = np.linalg.inv(K)
    weights = inverse @ y
    return scipy.stats.multivariate_normal.logpdf(y, cov=K), (
        np.outer(weights, weights) - inverse
    ) / 2


@pytest.mark.parametrize("n", [1, 2, 4, 5, 8, 9, 191, 193, 577])
def test_dense(n):
    K, y = spd(n), normal(n)
    value, score = jax.value_and_grad(lambda K: gx.log_marginal_likelihood(0, K, y))(K)
    expected = density_and_score(K, y)
    assert_allclose(value, expected[0], rtol=1e-12)
    assert_allclose(score, expected[1], atol=1e-12)
    assert_allclose(gx.cholesky(K).as_matrix(), np.linalg.cholesky(K), atol=1e-13)
    assert_allclose(gx.solve(gx.psd(K), normal(n, 3)), np.linalg.solve(K, normal(n, 3)), atol=1e-12)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_tiny_float32_log_determinant_does_not_overflow(scale):
    value = gx.logdet(gx.psd((scale * spd(8)).astype("float32")))
    assert_allclose(value, np.linalg.slogdet(scale * spd(8))[1], rtol=1e-6)


@pytest.mark.parametrize("shapes", [[(5, 3, 2), (1, 2, 4)], [(11, 2), (3, 2, 9)], [(1, 1), (1, 1)]])
def test_a_written_out_product_has_the_derivatives_of_matmul(shapes):
    def results(times):
        def loss(a, b):
            return jnp.sin(times(a, b)).sum()

        a, b = (jnp.asarray(normal(*shape)) for shape in shapes)
        batched = jax.vmap(jax.value_and_grad(loss, (0, 1)), (None, -1))
        return jax.jit(jax.hessian(loss, (0, 1)))(a, b), batched(a, jnp.stack([b, -2 * b], -1))

    jax.tree.map(partial(assert_allclose, atol=1e-12), results(product), results(jnp.matmul))


def test_a_tiny_matrix_with_many_right_sides():
    K, B = spd(5), normal(5, 600)
    X, pull_back = jax.vjp(lambda B: gx.solve(gx.psd(K), B), B)
    assert_allclose([X, *pull_back(B)], [np.linalg.solve(K, B)] * 2, atol=1e-12)


@pytest.mark.parametrize("noise", [1.0, 1e-6])
def test_few_observations_of_a_dense_prior_keep_their_digits_in_float32(noise):
    K, H = spd(70), np.eye(2, 70)
    prior = gx.MultivariateNormal(0, K.astype("float32"))
    variance = prior.update(H.astype("float32"), [1, 2], noise).variance
    assert variance.dtype == "float32"
    assert_allclose(variance, np.diag(np.linalg.inv(np.linalg.inv(K) + H.T @ H / noise)), 1e-5)


def test_low_rank_in_several_row_blocks():
    n, k = 2 * 4096 + 13, 64
    U, d = normal(n, k), np.linspace(0.5, 2, n)
    op = gx.LowRankUpdate(lx.DiagonalLinearOperator(d), U)
    value, gradient = jax.value_and_grad(lambda op: gx.logdet(gx.psd(op)))(op)
    scaled = U / d[:, None]
    capacitance = np.eye(k) + U.T @ scaled
    assert_allclose(value, np.log(d).sum() + np.linalg.slogdet(capacitance)[1], rtol=1e-13)
    assert_allclose(gradient.U, 2 * scaled @ np.linalg.inv(capacitance), atol=1e-14)


def test_low_rank_with_one_tiny_entry_in_its_base():
    d, u, y = np.r_[1e-20, np.ones(9)], 1 + normal(10) ** 2, normal(10)
    op, K = gx.LowRankUpdate(lx.DiagonalLinearOperator(d), u), np.diag(d) + np.outer(u, u)
    assert_allclose(gx.solve(op, y), np.linalg.solve(K, y), atol=1e-9)
    assert_allclose(gx.diag_inv(op), np.diag(np.linalg.inv(K)), rtol=1e-9)


@pytest.mark.parametrize(("n", "noise"), [(33, 0.1), (1009, 0.1), (1009, 1e-6)])
def test_toeplitz(n, noise):
    column = np.exp(-0.5 * (np.arange(n) / 20) ** 2) + noise * (np.arange(n) == 0)
    K = scipy.linalg.toeplitz(column)
    y = np.linalg.cholesky(K) @ normal(n)
    value, score = density_and_score(K, y)
    bands = np.array([np.trace(score, lag) * (2 if lag else 1) for lag in range(n)])
    result = jax.value_and_grad(lambda c: gx.log_marginal_likelihood(0, gx.Toeplitz(c), y))(column)
    error = 100 * np.linalg.cond(K) * np.finfo(float).eps
    assert_allclose(result[0], value, rtol=error)
    assert_allclose(result[1], bands, atol=error * abs(bands).max())
    assert_allclose(gx.diag_inv(gx.Toeplitz(column)), np.diag(np.linalg.inv(K)), rtol=error)


def test_chain_with_blocks_above_the_unrolled_size():
    blocks, below = np.stack([spd(9)] * 5), 0.1 * normal(4, 9, 9)
    op = gx.BlockTriDiag(blocks, below)
    K = scipy.linalg.block_diag(np.zeros((9, 0)), *below, np.zeros((0, 9)))
    K = K + K.T + scipy.linalg.block_diag(*blocks)
    assert_allclose(gx.diag_inv(op), np.diag(np.linalg.inv(K)), rtol=1e-12)
    assert_allclose(gx.solve(op, normal(45)), np.linalg.solve(K, normal(45)), atol=1e-12)


def test_mask_solved_in_several_rounds():
    """Leaving out whole rows of a grid leaves a smaller grid."""
    A, B, y = spd(150), spd(101), normal(150, 101)
    mask = np.repeat(np.arange(150) >= 3, 101)

    def density(A, y, mask=None):
        return gx.log_marginal_likelihood(0, gx.add_diagonal(gx.Kronecker(A, B), 0.1), y, mask=mask)

    assert_allclose(density(A, y.ravel(), mask), density(A[3:, 3:], y[3:].ravel()), rtol=1e-12)


def test_cholesky_of_low_rank_solves_and_transposes():
    U, y = normal(53, 3), normal(53)
    L = gx.cholesky(gx.LowRankUpdate(gx.messages.diageye(53), U, [2.0, 0.0, -0.001]))
    expected = np.linalg.cholesky(np.eye(53) + U * [2.0, 0.0, -0.001] @ U.T)
    assert_allclose(L.as_matrix(), expected, atol=1e-12)
    assert_allclose(gx.solve(L, y), np.linalg.solve(expected, y), atol=1e-12)
    assert_allclose(gx.solve(L.T, y), np.linalg.solve(expected.T, y), atol=1e-12)


def test_symmetric_root_of_a_kronecker_sum():
    op, y = gx.KroneckerSum(spd(3), spd(4)), normal(12)
    expected = scipy.linalg.sqrtm(np.kron(spd(3), np.eye(4)) + np.kron(np.eye(3), spd(4)))
    assert_allclose(gx.sqrt(op).as_matrix(), expected, atol=1e-12)
    assert_allclose(gx.solve(gx.sqrt(op), y), np.linalg.solve(expected, y), atol=1e-12)


def third_derivative(fn):
    def scanned(t):
        return jax.lax.scan(lambda t, _: (t, fn(t)), t, length=1)[1][0]

    return jax.jit(jax.grad(jax.grad(jax.grad(scanned))))(0.5)


def test_third_derivatives_are_right_or_refused():
    A, B = spd(3), spd(4)
    expected = 2 * ((np.linalg.eigvalsh(A) + 0.5) ** -3.0).sum()
    assert_allclose(third_derivative(lambda t: gx.logdet(gx.psd(A + t * jnp.eye(3)))), expected)
    with pytest.raises(NotImplementedError, match="third derivatives"):
        third_derivative(lambda t: gx.logdet(gx.psd(gx.add_diagonal(gx.Kronecker(t * A, B), 1.0))))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_strict_promotion_settings_are_respected(dtype):
    A, U, y = (jnp.asarray(x, dtype) for x in (spd(6), normal(36, 2), normal(36)))
    op = gx.LowRankUpdate(gx.add_diagonal(gx.Kronecker(A, A), 0.1), U, U[0] ** 2)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        value, gradient = jax.value_and_grad(lambda op: gx.log_marginal_likelihood(0, op, y))(op)
    assert value.dtype == gradient.U.dtype == dtype
    assert_allclose(value, density_and_score(np.asarray(op.as_matrix(), float), y)[0], rtol=1e-5)
