"""Inputs on which Gaussian linear algebra tends to give a finite, wrong answer."""

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
import scipy.linalg
import scipy.stats
from numpy.testing import assert_allclose

import gaussx
from gaussx import (
    Block,
    BlockDiag,
    BlockTriDiag,
    Kronecker,
    KroneckerSum,
    LowRankUpdate,
    MultivariateNormal,
    Toeplitz,
    add_diagonal,
    psd,
)

A = np.array([[2.0, 1], [1, 2]])
B = np.array([[3.0, 1], [1, 2]])
X = np.array([[0.0, 1], [1, 0]])
INDEFINITE = np.array([[1.0, 2], [2, 1]])
ONES = np.ones(2)
Y = np.array([1.0, 2])
Y4 = np.array([1.0, 2, 3, 4])
f32 = np.float32


def logp(y, cov):
    return gaussx.log_marginal_likelihood(0, cov, y)


def dense_logp(y, cov):
    return scipy.stats.multivariate_normal(cov=cov).logpdf(y)


def diagonal(values):
    return lx.DiagonalLinearOperator(jnp.asarray(values))


def rbf(x, scale=1.0):
    return jnp.exp(-0.5 * (x[:, None] - x[None]) ** 2 / scale**2)


def spd(size, seed=0):
    M = np.random.default_rng(seed).normal(size=(size, size))
    return M @ M.T / size + np.eye(size)


def two_derivatives(f, x):
    return jax.jit(lambda x: jax.jvp(jax.grad(f), (x,), (1.0,)))(x)


def assert_digits(actual, expected, atol=1e-10):
    """The default suits values that are given to ten decimals."""
    assert_allclose(actual, expected, rtol=0, atol=atol, equal_nan=False)


def assert_float32(actual, expected, rtol):
    assert actual.dtype == f32
    assert_allclose(actual, expected, rtol=rtol, equal_nan=False)


# Eigenvalues


def test_repeated_eigenvalues():
    def f(t):
        return logp(Y4, add_diagonal(Kronecker(np.eye(2) + t * X, A), 0.5))

    assert_digits(two_derivatives(f, 0.0), (2.7936507937, -5.2046215312))


@pytest.mark.parametrize(
    "build",
    [
        lambda M: add_diagonal(Kronecker(M, spd(5)), 0.5),
        lambda M: KroneckerSum(M, np.eye(5)),
        lambda M: Kronecker(M, spd(5)) + Kronecker(np.eye(8), np.diag(np.arange(1.0, 6))),
    ],
    ids=["kronecker_plus_noise", "kronecker_sum", "two_kroneckers"],
)
def test_repeated_eigenvalues_on_a_larger_grid(build):
    y, direction = np.sin(np.arange(40)), spd(8, 1)
    K, moved = (np.asarray(build(np.eye(8) + t * direction).as_matrix()) for t in (0, 1))
    E, x = moved - K, np.linalg.solve(K, y)
    S = np.linalg.solve(K, E)
    expected = 0.5 * (x @ E @ x - np.trace(S)), 0.5 * np.trace(S @ S) - x @ E @ S @ x
    actual = two_derivatives(lambda t: logp(y, build(np.eye(8) + t * direction)), 0.0)
    assert_allclose(actual, expected, rtol=1e-10)


def test_tiny_eigenvalues():
    def f(scale):
        K = Kronecker(rbf(np.linspace(0, 1, 16), scale), A)
        return logp(np.sin(np.arange(32)), add_diagonal(K, 0.1))

    assert_digits(two_derivatives(f, 1.0), (2.7716332134, -3.0551112167))


def test_untagged_factors():
    K = Kronecker(lx.MatrixLinearOperator(jnp.ones((3, 3)) + jnp.eye(3)), A)
    noise = 0.5 * lx.IdentityLinearOperator(K.in_structure())
    assert_digits(logp(np.arange(1.0, 7), K + noise), -14.5791432488)


@pytest.mark.parametrize("scale", [0.2, 1.0])
def test_float32_round_off_in_a_factor(scale):
    x = np.linspace(0, 1, 30, dtype=f32)
    y = np.outer(np.sin(x), np.cos(x)).ravel()

    def f(scale):
        return logp(y, add_diagonal(Kronecker(rbf(x, scale), rbf(x, scale)), 1e-5))

    value, gradient = jax.jit(jax.value_and_grad(f))(f32(scale))
    assert value.dtype == gradient.dtype == f32
    assert np.isfinite(value) and np.isfinite(gradient)


# Sums and scalings


def test_noise_that_varies():
    assert_digits(logp(Y4, add_diagonal(Kronecker(B, A), Y4)), -8.8733574486)


@pytest.mark.parametrize(
    "build",
    [
        lambda: Kronecker(spd(8), spd(5)),
        lambda: KroneckerSum(spd(8), spd(5)),
        lambda: Toeplitz(0.5 ** np.arange(40)),
        lambda: BlockDiag.stacked(np.tile(A, (20, 1, 1))),
    ],
    ids=["kronecker", "kronecker_sum", "toeplitz", "stacked"],
)
def test_noise_that_varies_on_other_structures(build):
    op, noise, y = build(), np.linspace(0.1, 4, 40), np.sin(np.arange(40))
    assert_digits(logp(y, add_diagonal(op, noise)), dense_logp(y, op.as_matrix() + np.diag(noise)))


def test_determinant_powers():
    assert_digits(gaussx.logdet(Kronecker(A, diagonal([1.0, 2, 3]))), 6.8793558045)
    assert_digits(gaussx.logdet(2 * Kronecker(A, B)), 8.1886891244)
    assert_digits(gaussx.logdet(Kronecker(-A, -B)), 5.4161004022)


def test_two_negative_factors_make_a_covariance():
    assert_digits(logp(Y4, Kronecker(-A, -B)), dense_logp(Y4, np.kron(A, B)))


def test_sign_after_scaling():
    tagged = lx.MatrixLinearOperator(jnp.asarray(A), lx.positive_semidefinite_tag)
    for op in (-1 * psd(A), -psd(A), psd(A) / -1, -1 * tagged, -gaussx.factorize(A)):
        assert_digits(gaussx.solve(op, Y), (0, -1), 1e-14)
    assert_digits(jax.jit(lambda c: gaussx.solve(c * psd(A), Y))(-1.0), (0, -1), 1e-14)


def test_sign_after_scaling_a_structure():
    y, matrix = np.sin(np.arange(40)), np.kron(spd(8), spd(5)) + np.eye(40)
    op = -2 * psd(add_diagonal(Kronecker(spd(8), spd(5)), 1))
    assert_digits(gaussx.solve(op, y), np.linalg.solve(-2 * matrix, y))
    assert_digits(gaussx.logdet(op), np.linalg.slogdet(-2 * matrix)[1])


# Low rank


def test_zero_weight():
    def cov(w):
        return LowRankUpdate(np.eye(2), ONES, w)

    assert_digits(gaussx.logdet(cov(0.0)), 0, 1e-14)
    assert_digits(jax.grad(lambda w: logp(Y, cov(w)))(0.0), 3.5, 1e-14)


def test_zero_weight_on_a_large_base():
    y = np.sin(np.arange(100))
    actual = two_derivatives(
        lambda w: logp(y, LowRankUpdate(diagonal(np.ones(100)), np.ones(100), w)), 0.0
    )
    assert_allclose(actual, ((y.sum() ** 2 - 100) / 2, 100**2 / 2 - 100 * y.sum() ** 2), rtol=1e-12)


@pytest.mark.parametrize("declare", [lambda op: op, psd], ids=["general", "psd"])
def test_singular_base(declare):
    op = declare(LowRankUpdate(diagonal([1.0, 0]), ONES))
    assert_digits(gaussx.solve(op, Y), (-1, 3), 1e-14)
    assert_digits(gaussx.logdet(op), 0, 1e-14)


def test_woodbury_cancellation():
    op = LowRankUpdate(diagonal(np.full(2, 1e-6, f32)), np.array([[1, 0.3], [0.7, 2]], f32))
    assert_float32(gaussx.solve(op, Y.astype(f32)), (0.5898685, 0.2746483), 1e-5)
    assert_float32(logp(Y.astype(f32), op), -2.989676, 1e-5)


def test_woodbury_cancellation_thin():
    U = 1.1 * np.array([1, 2, 3], f32)
    assert_float32(logp(U, LowRankUpdate(diagonal(np.full(3, 1e-6, f32)), U)), 9.1438561, 1e-5)


def test_woodbury_cancellation_thin_and_long():
    size, noise = 1000, 1e-6
    U = np.linspace(1, 3, size, dtype=f32)
    top = (U.astype(float) ** 2).sum() + noise
    terms = 1 - noise / top + np.log(top) + (size - 1) * np.log(noise) + size * np.log(2 * np.pi)
    actual = logp(U, LowRankUpdate(diagonal(np.full(size, noise, f32)), U))
    assert_float32(actual, -terms / 2, 1e-5)


# Matrices that are not covariances


@pytest.mark.parametrize("cov", [INDEFINITE, -A, np.diag([1.0, -1])])
def test_not_a_covariance(cov):
    value, gradients = jax.value_and_grad(logp, (0, 1))(Y, cov)
    assert np.isnan(value)
    assert all(np.isnan(gradient).all() for gradient in gradients)


# Each is positive definite at t = 0. At t = 1 it is not, though its determinant may be positive.
SPOILED = {
    "diagonal": lambda t: diagonal(1 - 2 * t * (np.arange(40) < 2)),
    "low_rank": lambda t: LowRankUpdate(diagonal(np.ones(40)), np.eye(40, 2), -2 * t),
    "kronecker": lambda t: Kronecker(spd(20), np.eye(2) + 2 * t * X),
    "negated_kronecker": lambda t: (1 - 2 * t) * Kronecker(spd(20), A),
    "kronecker_plus_noise": lambda t: add_diagonal(Kronecker(spd(20), np.eye(2) + 2 * t * X), 0.1),
    "kronecker_sum": lambda t: KroneckerSum(spd(20), np.eye(2) + 9 * t * X),
    "blocks": lambda t: BlockDiag(spd(38), (1 - 2 * t) * A),
    "stacked": lambda t: BlockDiag.stacked(jnp.tile(A, (20, 1, 1)).at[7].add(2 * t * X)),
    "chain": lambda t: BlockTriDiag(np.tile(A, (20, 1, 1)), t * np.ones((19, 2, 2))),
    "toeplitz": lambda t: Toeplitz(jnp.zeros(40).at[0].set(1).at[1].set(t)),
    "schur": lambda t: Block(
        [[diagonal(np.ones(38)), 3 * t * np.eye(38, 2)], [3 * t * np.eye(2, 38), A]]
    ),
    "precision": lambda t: add_diagonal(gaussx.inv(psd(spd(40))), -0.5 * t),
}


@pytest.mark.parametrize("name", SPOILED)
def test_a_structure_that_is_not_a_covariance_spoils_only_its_batch_member(name):
    build, y = SPOILED[name], np.sin(np.arange(40))
    good, bad = np.asarray(jax.jit(jax.vmap(lambda t: build(t).as_matrix()))(np.array([0.0, 1])))
    assert np.linalg.eigvalsh(bad)[0] < 0
    f = jax.value_and_grad(lambda t, y: logp(y, build(t)), (0, 1))
    value, (in_t, in_y) = jax.jit(jax.vmap(f, (0, None)))(np.array([0.0, 1]), y)
    x, step = np.linalg.solve(good, y), bad - good
    assert_digits(value[0], dense_logp(y, good))
    assert_digits(in_t[0], 0.5 * (x @ step @ x - np.trace(np.linalg.solve(good, step))))
    assert_digits(in_y[0], -x)
    assert np.isnan(value[1]) and np.isnan(in_t[1]) and np.isnan(in_y[1]).all()


@pytest.mark.parametrize(
    "f",
    [
        lambda K: gaussx.logdet(psd(K)),
        lambda K: gaussx.solve(gaussx.factorize(K), Y),
        lambda K: gaussx.diag_inv(K),
        lambda K: gaussx.cholesky(K) @ Y,
        lambda K: gaussx.sqrt(K) @ Y,
        lambda K: gaussx.dist_kl_divergence(0, K, 0, A),
        lambda K: gaussx.dist_kl_divergence(0, A, 0, K),
        lambda K: gaussx.to_natural(Y, K)[0],
        lambda K: gaussx.to_expectation(gaussx.GaussianExpFam(Y, -0.5 * K))[0],
        lambda K: MultivariateNormal(0, K).entropy(),
        lambda K: MultivariateNormal(0, K).sample(jax.random.key(0)),
    ],
    ids=[
        *("logdet", "solve", "diag_inv", "cholesky", "sqrt", "kl_p", "kl_q"),
        *("to_natural", "to_expectation", "entropy", "sample"),
    ],
)
def test_not_a_covariance_in_other_functions(f):
    value, gradient = jax.jit(jax.value_and_grad(lambda t: f(np.eye(2) + t * X).sum()))(2.0)
    assert np.isnan(value) and np.isnan(gradient)


def test_one_bad_batch_member():
    values = jax.vmap(logp, (None, 0))(Y, np.stack([A, INDEFINITE]))
    assert_digits(values[0], -3.3871832107)
    assert np.isnan(values[1])


# Dense matrices


def test_size_threshold():
    x = np.linspace(0, 10, 1001)
    assert_digits(logp(np.sin(x), add_diagonal(rbf(x), 0.01)), 1328.8499030, 1e-7)


def test_gradient_triangle():
    assert_digits(jax.grad(lambda M: gaussx.logdet(psd(M)))(A), np.array([[2, -1], [-1, 2]]) / 3)


def test_gradient_in_a_kronecker_factor_is_symmetric():
    gradient = jax.grad(lambda M: gaussx.logdet(psd(Kronecker(M, spd(20)))))(A)
    assert_digits(gradient, 20 * np.linalg.inv(A))


def test_reused_factor():
    def f(tau):
        return MultivariateNormal.from_precision(0, gaussx.factorize(tau * A)).log_prob(Y)

    assert_digits(two_derivatives(f, 1.0), (-6, -1))


def test_reused_factor_carries_every_gradient_across_jit():
    @jax.jit
    def results(F):
        L = gaussx.cholesky(F).as_matrix()
        return gaussx.logdet(F), gaussx.diag_inv(F), L

    tangents = jax.jvp(lambda tau: results(gaussx.factorize(tau * A)), (1.0,), (1.0,))[1]
    for actual, expected in zip(tangents, (2, -2 / 3, np.linalg.cholesky(A) / 2), strict=True):
        assert_digits(actual, expected)


def test_matrix_right_hand_side():
    for op in (diagonal([2.0, 4]), np.diag([2.0, 4])):
        assert_digits(gaussx.solve(op, np.ones((2, 2))), [[0.5, 0.5], [0.25, 0.25]], 1e-15)


def test_wrong_shapes():
    with pytest.raises(ValueError, match=r"`y`.*\(2, 1\)"):
        gaussx.log_marginal_likelihood(np.zeros(2), A, Y[:, None])
    for op, length in ((BlockDiag(A, B), 5), (Kronecker(A, B), 8)):
        for use in (op.mv, op.__matmul__, lambda b, op=op: gaussx.solve(op, b)):
            with pytest.raises(ValueError, match=rf"\({length},\)"):
                use(np.ones(length))


# Conditioning


def test_integer_mean():
    mean, cov = gaussx.conditional(np.array([0, 0]), A, [0], [0.9])
    assert_digits(mean, [0.45])
    assert_digits(cov.as_matrix(), [[1.5]])


JOINTS = {
    "dense": lambda: psd(np.kron(B, A)),
    "kronecker": lambda: Kronecker(B, A),
    "precision": lambda: gaussx.inv(psd(np.linalg.inv(np.kron(B, A)))),
}


@pytest.mark.parametrize("joint", JOINTS)
@pytest.mark.parametrize(
    "idx",
    [[-1], [False, True, False, True], [3, 0], [], [2, 0, 3, 1]],
    ids=["negative", "mask", "unsorted", "none", "all"],
)
def test_indices_are_read_as_numpy_reads_them(idx, joint):
    K, seen = np.kron(B, A), np.arange(4)[idx]
    rest, values = np.setdiff1d(np.arange(4), seen), np.cos(seen)
    gain = np.linalg.solve(K[np.ix_(seen, seen)], K[np.ix_(seen, rest)]).T
    mean, cov = gaussx.conditional(Y4, JOINTS[joint](), idx, values)
    assert mean.shape == rest.shape and cov.shape == 2 * rest.shape
    assert_digits(mean, Y4[rest] + gain @ (values - Y4[seen]))
    assert_digits(cov.as_matrix(), K[np.ix_(rest, rest)] - gain @ K[np.ix_(seen, rest)])


BAD_INDICES = [[1, 1], [3, -1], [0, 4], [0, -5]]


@pytest.mark.parametrize("idx", [*BAD_INDICES, [0.0, 1.0]])
def test_bad_concrete_indices_raise(idx):
    with pytest.raises((ValueError, TypeError), match="obs_idx"):
        gaussx.conditional(0, np.kron(B, A), jnp.array(idx), Y)


@pytest.mark.parametrize("joint", JOINTS)
def test_bad_traced_indices_give_nan(joint):
    def f(idx):
        mean, cov = gaussx.conditional(0, JOINTS[joint](), idx, Y)
        marginal = MultivariateNormal(0, JOINTS[joint]()).marginal(idx)
        return mean, cov.as_matrix(), marginal.mean, marginal.variance

    for result in jax.jit(jax.vmap(f))(np.array([[0, -1], *BAD_INDICES])):
        assert np.isfinite(result[0]).all() and np.isnan(result[1:]).all()


def test_samples_of_a_singular_covariance():
    draws = MultivariateNormal(0, np.ones((2, 2))).sample(jax.random.key(0), (10_000,))
    assert_digits(draws[:, 0], draws[:, 1], 1e-7)
    assert_digits(draws.var(0), 1, 5 * (2 / 10_000) ** 0.5)


@pytest.mark.parametrize("dtype", [f32, np.float64])
def test_samples_of_a_noise_free_kernel(dtype):
    K, count = rbf(np.linspace(0, 10, 500)).astype(dtype), 4000
    draws = np.asarray(MultivariateNormal(0, K).sample(jax.random.key(0), (count,)))
    assert draws.dtype == dtype
    assert_digits(draws.T @ draws / count, K, 5 * (2 / count) ** 0.5)


def test_float32_update_keeps_a_small_variance():
    posterior = MultivariateNormal(0, f32([[1e4]])).update(f32([[1]]), f32([1]), f32(1e-4))
    assert_float32(posterior.variance, [1e-4], 1e-4)


WIDE_PRIORS = {
    "dense": lambda: psd(1e4 * np.eye(1000, dtype=f32)),
    "diagonal": lambda: diagonal(np.full(1000, 1e4, f32)),
    "low_rank": lambda: LowRankUpdate(diagonal(np.full(1000, 1e4, f32)), np.ones(1000, f32), 100),
    "kronecker": lambda: 1e4 * Kronecker(spd(40).astype(f32), spd(25).astype(f32)),
    "stacked": lambda: BlockDiag.stacked(1e4 * np.tile(A, (500, 1, 1)).astype(f32)),
    "precision": lambda: gaussx.inv(psd(diagonal(np.full(1000, 1e-4, f32)))),
}


@pytest.mark.parametrize("name", WIDE_PRIORS)
def test_float32_update_of_a_structure_keeps_small_variances(name):
    prior, H = WIDE_PRIORS[name](), np.eye(1000, dtype=f32)[[3, 500]]
    K = np.asarray(prior.as_matrix(), float)
    expected = np.diag(K - K @ H.T @ np.linalg.solve(H @ K @ H.T + 1e-4 * np.eye(2), H @ K))

    @jax.jit
    def variances(prior):
        posterior = MultivariateNormal(0, prior).update(H, Y.astype(f32), 1e-4)
        return posterior.variance, posterior.marginal([3, 500]).variance

    everywhere, observed = variances(prior)
    assert_float32(everywhere, expected, 1e-4)
    assert_float32(observed, 1e-4, 1e-4)


def test_float32_variances_at_observed_points_are_not_negative():
    x = np.linspace(0, 10, 12, dtype=f32)
    joint = MultivariateNormal(0, rbf(np.concatenate([x, x])))
    variance = joint.condition(np.arange(12), np.sin(x)).variance
    assert variance.dtype == f32
    assert (variance >= 0).all() and (variance < 1e-5).all()


# Divergences


@pytest.mark.parametrize(
    "build",
    [
        lambda c: psd(c * A.astype(f32)),
        lambda c: diagonal(c * np.arange(1, 41, dtype=f32)),
        lambda c: BlockDiag.stacked(c * np.tile(A, (20, 1, 1)).astype(f32)),
        lambda c: Kronecker(c * spd(20).astype(f32), A.astype(f32)),
    ],
    ids=["dense", "diagonal", "stacked", "kronecker"],
)
def test_kl_cancellation(build):
    p, q = build(1.0), build(1.0001)
    # Rounding 1.0001 K to float32 moves the answer by a few parts in a thousand.
    assert_float32(gaussx.dist_kl_divergence(0, p, 0, q), 2.5e-9 * p.in_size(), 1e-2)


def test_kl_cancellation_in_natural_parameters():
    p, q = (
        gaussx.GaussianExpFam(*gaussx.to_natural(f32([mean]), f32([[1]])))
        for mean in (1e4, 1e4 + 1)
    )
    assert_float32(gaussx.kl_divergence(p, q), 0.5, 1e-6)


def test_block_kl():
    for p in (BlockDiag(A, B), BlockDiag.stacked(np.stack([A, B]))):
        for q in (np.eye(4), diagonal(np.ones(4))):
            assert_digits(gaussx.dist_kl_divergence(0, p, 0, q), 1.1459748994)


# Edges

WIDE = np.cos(np.arange(10.0)).reshape(2, 5)
EMPTY = np.zeros((0, 0))
EDGES = {
    "one_block": (lambda: BlockDiag(A), A),
    "one_stacked_block": (lambda: BlockDiag.stacked(A[None]), A),
    "one_chain_block": (lambda: BlockTriDiag(A[None], np.zeros((0, 2, 2))), A),
    "one_grid_block": (lambda: Block([[A]]), A),
    "rank_zero": (lambda: LowRankUpdate(diagonal(np.ones(40)), np.zeros((40, 0))), np.eye(40)),
    "rank_above_size": (lambda: LowRankUpdate(diagonal(Y), WIDE), np.diag(Y) + WIDE @ WIDE.T),
    "empty": (lambda: psd(EMPTY), EMPTY),
    "empty_block": (lambda: BlockDiag(EMPTY, A), A),
    "empty_stack": (lambda: BlockDiag.stacked(np.zeros((0, 2, 2))), EMPTY),
    "empty_factor": (lambda: add_diagonal(Kronecker(EMPTY, A), 1), EMPTY),
    "empty_toeplitz": (lambda: Toeplitz(np.zeros(0)), EMPTY),
    "size_one": (lambda: psd([[4.0]]), np.array([[4.0]])),
    "size_one_toeplitz": (lambda: Toeplitz([4.0]), np.array([[4.0]])),
    "size_one_factors": (lambda: KroneckerSum([[1.0]], [[3.0]]), np.array([[4.0]])),
    "integers": (lambda: Kronecker(A.astype(int), B.astype(int)), np.kron(A, B)),
    "mixed_dtypes": (lambda: BlockDiag(A.astype(f32), B), scipy.linalg.block_diag(A, B)),
}


@pytest.mark.parametrize("name", EDGES)
def test_edges(name):
    build, K = EDGES[name]
    y = np.arange(1.0, len(K) + 1)

    @jax.jit
    def results(op):
        linear = gaussx.solve(op, y), gaussx.logdet(op), gaussx.trace(op), gaussx.diag_inv(op)
        return *linear, gaussx.cholesky(op).as_matrix(), logp(y, op)

    x, logdet = np.linalg.solve(K, y), np.linalg.slogdet(K)[1]
    density = -0.5 * (y @ x + logdet + len(y) * np.log(2 * np.pi))
    expected = x, logdet, np.trace(K), np.diag(np.linalg.inv(K)), np.linalg.cholesky(K), density
    for actual, wanted in zip(results(build()), expected, strict=True):
        assert actual.shape == np.shape(wanted)
        assert_digits(actual, wanted)


@pytest.mark.parametrize("sizes", [(2, 3), (8, 5)])
def test_non_symmetric_factors(sizes):
    rng = np.random.default_rng(0)
    C, D = (rng.normal(size=(n, n)) + 3 * np.eye(n) for n in sizes)
    b = rng.normal(size=len(C) * len(D))
    for op, matrix in (
        (Kronecker(C, D), np.kron(C, D)),
        (add_diagonal(Kronecker(C, D), 0.5), np.kron(C, D) + 0.5 * np.eye(len(b))),
        (KroneckerSum(C, D), np.kron(C, np.eye(len(D))) + np.kron(np.eye(len(C)), D)),
    ):
        assert_digits(gaussx.solve(op, b), np.linalg.solve(matrix, b))
        assert_digits(gaussx.logdet(op), np.linalg.slogdet(matrix)[1])


# Hidden densifying

SIZE = 60 * 50
LEFT, RIGHT = spd(60), spd(50)
THIN = np.cos(np.arange(3.0 * SIZE)).reshape(SIZE, 3)
LONG = np.linspace(1, 2, SIZE)


def with_jitter(op):
    return op + 1e-6 * lx.IdentityLinearOperator(op.in_structure())


def low_rank():
    return LowRankUpdate(diagonal(LONG), THIN)


def weighted_gram():
    U = lx.MatrixLinearOperator(jnp.asarray(THIN))
    return U.T @ diagonal(LONG) @ U


@pytest.mark.parametrize(
    "f",
    [
        lambda: logp(LONG, with_jitter(Kronecker(LEFT, RIGHT))),
        lambda: logp(LONG, with_jitter(low_rank())),
        lambda: gaussx.solve(diagonal(LONG) + diagonal(LONG), LONG),
        lambda: gaussx.cholesky(2 * Kronecker(LEFT, RIGHT)) @ LONG,
        lambda: MultivariateNormal(0, low_rank()).sample(jax.random.key(0)),
        lambda: gaussx.dist_kl_divergence(0, low_rank(), 1, 2 * low_rank()),
        lambda: gaussx.logdet(weighted_gram()),
    ],
    ids=["kronecker", "low_rank", "diagonals", "cholesky", "sample", "kl", "gram"],
)
def test_no_hidden_densifying_below_the_dense_limit(f):
    program = str(jax.make_jaxpr(f)())
    assert f"[{SIZE}" in program
    assert f"{SIZE},{SIZE}" not in program
