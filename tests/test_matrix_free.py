"""`KernelOperator` and `Iterative`, against dense NumPy."""

import re
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy.stats import multivariate_normal

import gaussx as gx
from gaussx._factor.iterative.cg import WINDOW
from gaussx._factor.iterative.roots import quadrature
from gaussx._factor.roots import root
from gaussx.testing import check_operator

close = np.testing.assert_allclose
RNG = np.random.default_rng(0)
N = 60
X, Y = RNG.normal(size=(N, 2)), RNG.normal(size=N)
SEEN = RNG.random(N) < 0.6
SQUARES = ((X[:, None] - X[None]) ** 2).sum(-1)
KEY = jax.random.key(0)


def rbf(scale):
    return lambda x, z: jnp.exp(-0.5 * jnp.sum((x - z) ** 2) / scale**2)


class RBF(eqx.Module):
    scale: jax.Array

    def __call__(self, x, z):
        return rbf(self.scale)(x, z)


def lopsided(scale):
    return lambda x, z: jnp.sin(scale * x[0] - z[1])


def gp(scale=0.8, noise=0.1, points=X):
    return gx.add_diagonal(gx.KernelOperator(rbf(jnp.asarray(scale)), points), noise)


def dense_gp(scale=0.8, noise=0.1):
    return jnp.exp(-0.5 * SQUARES / scale**2) + noise * jnp.eye(N)


def iterative(op, key=KEY, **options):
    return gx.factorize(op, method=gx.Iterative(key, **{"rank": 12, "tolerance": 1e-9} | options))


@pytest.fixture(scope="module")
def F():
    return iterative(gp())


K = np.exp(-0.5 * SQUARES / 0.8**2) + 0.1 * np.eye(N)


def test_kernel_operator_conforms():
    check_operator(gx.KernelOperator(rbf(jnp.array(0.5)), np.arange(10)))


@pytest.mark.parametrize(
    ("kernel", "Z", "devices"), [(rbf, None, 1), (lopsided, X[:37], 1), (lopsided, None, 4)]
)
def test_each_tile_loop_gives_the_product_and_its_gradient(kernel, Z, devices, monkeypatch):
    monkeypatch.setattr("gaussx._kernels.tiles.SIDE", 7)
    monkeypatch.setattr(jax, "device_count", lambda: devices)

    def tiled(scale, X, v):
        return gx.KernelOperator(kernel(scale), X, Z).T.matmul(v)

    def dense(scale, X, v):
        columns = jax.vmap(jax.vmap(kernel(scale), (0, None)), (None, 0))
        return columns(X, X if Z is None else Z) @ v

    def both(product):
        loss = jax.value_and_grad(lambda args: jnp.sin(product(*args)).sum())
        return jax.tree.leaves(loss((0.8, X, X)))

    for actual, expected in zip(*jax.jit(lambda: (both(tiled), both(dense)))(), strict=True):
        close(actual, expected, atol=1e-11)


def test_gradient_reaches_a_module():
    op = gx.KernelOperator(RBF(jnp.array(0.8)), X)
    gradient = jax.jit(jax.grad(lambda op: Y @ (op @ Y)))(op)
    close(gradient.kernel.scale, Y @ (K * SQUARES / 0.8**3) @ Y)


def test_only_equal_kernels_share_a_program():
    def structure(kernel):
        return jax.tree.structure(gx.KernelOperator(kernel, X))

    def hiding(weights):
        return jax.jit(lambda x, z: (weights * x * z).sum())

    assert structure(rbf(jnp.array(1.0))) == structure(rbf(jnp.array(2.0)))
    assert structure(rbf(1.0)) == structure(rbf(1.0)) != structure(rbf(2.0))
    network = eqx.nn.MLP(2, 2, 4, 1, key=KEY)
    assert structure(lambda x, z: network(x) @ network(z)) == structure(
        lambda x, z: network(x) @ network(z)
    )
    products = [gx.KernelOperator(hiding(np.array([1.0, w])), X) @ Y for w in (1, 2)]
    close(products[1] - products[0], X[:, 1] * (X[:, 1] @ Y))


@pytest.mark.parametrize(
    ("kernel", "symmetric"),
    [
        (lambda x, z: jnp.exp(-jnp.linalg.norm(x / 2 - z / 2)), True),
        (lambda x, z: 2 * x[0] * z[0] * jnp.sin(x[1] - z[1]) ** 2 + (1 + x @ z) ** 3, True),
        (lambda x, z: jnp.minimum(x, z).prod() + x @ x + z @ z, True),
        (lambda x, z: jax.nn.relu(x) @ jax.nn.relu(z), True),
        (lambda x, z: abs((2 * x + 1) - (2 * z + 1)).sum(), True),
        (lambda x, z: jax.nn.relu(x - z).sum(), False),
        (lambda x, z: jnp.sin(x - z).sum(), False),
        (lambda x, z: (x - z)[0] ** 3, False),
        (lambda x, z: x[0] * z[1], False),
        (lambda x, z: abs(x - z + 1).sum(), False),
        (lambda x, z: x @ jnp.triu(jnp.ones((2, 2))) @ z, False),
    ],
)
def test_symmetry_is_used_only_if_it_is_proved(kernel, symmetric):
    assert lx.is_symmetric(gx.KernelOperator(kernel, X)) == symmetric


def test_entries_of_a_kernel_that_is_not_symmetric():
    M, idx = np.sin(2 * X[:, :1] - X[:, 1]), np.array([5, 2, 9])

    def parts(op):
        return op.T.rows(idx), op.entries(idx, idx[:2]), op.symmetric_part().as_matrix()

    actual = jax.jit(parts)(gx.KernelOperator(lopsided(2.0), X))
    for a, b in zip(actual, (M.T[idx], M[idx][:, idx[:2]], (M + M.T) / 2), strict=True):
        close(a, b, atol=1e-14)


def test_memory_is_linear_in_both_passes():
    def loss(scale, X, v):
        return jnp.sin(gx.KernelOperator(rbf(scale), X) @ v).sum()

    args = [jax.ShapeDtypeStruct(shape, float) for shape in ((), (200_000, 3), (200_000,))]
    program = jax.jit(jax.value_and_grad(loss, (0, 1, 2))).lower(*args).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2e9


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gx.KernelOperator(X, X), "`kernel` must be a function"),
        (lambda: gx.KernelOperator(lambda x, z: x - z, X), "one number"),
        (lambda: gx.KernelOperator(rbf(1), X, Y), "points of one shape"),
        (lambda: gx.KernelOperator(rbf(1), 3.0), "`X` must have one point in each row"),
        (lambda: gx.Iterative(0), "`key`"),
        (lambda: gx.Iterative(KEY, tolerance=0), "`tolerance`"),
        (lambda: gx.Iterative(KEY, probes=1), "`probes`"),
        (lambda: gx.Iterative(KEY, rank=2.5), "`rank`"),
        (lambda: gx.factorize(K, method="cg"), "`method`"),
        (lambda: gx.factorize(gp(points=np.zeros(9000))), "Iterative"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_estimates_and_their_derivatives_are_unbiased_with_the_stated_error():
    def derivatives(fn):
        value_and_grad = jax.value_and_grad(fn, has_aux=True)
        ((value, aux), reverse), ((forward, _), second) = jax.jvp(value_and_grad, [0.8], [1.0])
        return jnp.stack([value, reverse, forward, second]), aux

    def estimated(key):
        def density(scale):
            F = iterative(gp(scale, scale / 8), key)
            return gx.log_marginal_likelihood(0, F, Y), F.logdet_error

        return derivatives(density)

    def exact(scale):
        M = dense_gp(scale, scale / 8)
        return jax.scipy.stats.multivariate_normal.logpdf(Y, jnp.zeros(N), M), None

    draws, errors = jax.jit(lambda keys: jax.lax.map(estimated, keys))(jax.random.split(KEY, 64))
    draws, expected = np.asarray(draws), np.asarray(jax.jit(lambda: derivatives(exact)[0])())
    assert (abs(draws.mean(0) - expected) < 3.5 * draws.std(0) / 8).all()
    assert (draws.std(0) < 0.05 * abs(expected)).all()
    close(draws[:, 1], draws[:, 2], rtol=1e-7)
    close(2 * draws[:, 0].std(), np.mean(errors), rtol=0.25)


def test_a_preconditioner_that_spans_the_kernel_leaves_no_error_in_the_gradient():
    line = np.linspace(0, 1, N)
    squares = (line[:, None] - line) ** 2
    M = np.exp(-0.5 * squares)
    inverse = np.linalg.inv(M + 0.1 * np.eye(N))
    gradient = jax.jit(jax.grad(lambda t: gx.logdet(iterative(gp(*t, line), rank=40))))((1.0, 0.1))
    close(gradient, [(inverse * M * squares).sum(), inverse.trace()], rtol=1e-5)


@settings(derandomize=True, phases=[Phase.generate], deadline=None, max_examples=8)
@given(st.floats(0.05, 5), st.floats(1e-4, 10), st.integers(-200, 200))
def test_solves_reach_the_tolerance(scale, noise, exponent):
    F, M = iterative(gp(scale, noise)), np.exp(-0.5 * SQUARES / scale**2) + noise * np.eye(N)
    x = np.asarray(gx.solve(F, Y * 10.0**exponent)) / 10.0**exponent
    assert F.ok and F.residual <= 1e-9
    assert np.linalg.norm(M @ x - Y) <= 1e-9 * np.linalg.norm(Y)


def test_failure_is_nan_for_that_member_alone():
    def run(t):
        F = iterative(gp(*t), max_steps=5, rank=0)
        return gx.log_marginal_likelihood(0, F, Y), (F.ok, F.residual)

    # Nearly diagonal; too slow; not positive definite.
    batch = np.array([[1e-3, 0.1], [0.8, 0.1], [0.8, -0.5]])
    (value, (ok, residual)), gradient = jax.jit(jax.vmap(jax.value_and_grad(run, has_aux=True)))(
        batch
    )
    assert list(ok) == [True, False, False] and residual[1] > 1e-9
    close(value[0], multivariate_normal(cov=1.1 * np.eye(N)).logpdf(Y))
    assert np.isfinite(gradient[0]).all()
    assert np.isnan(value[1:]).all() and np.isnan(gradient[1:]).all()


def test_tiny_cotangent_in_float32():
    F = gx.factorize(np.float32([[2, 1], [1, 2]]), method=gx.Iterative(KEY, rank=0))
    gradient = jax.jit(jax.grad(lambda b: 1e-20 * gx.solve(F, b).sum()))(np.float32([1, 2]))
    assert gradient.dtype == np.float32
    close(gradient, [1e-20 / 3] * 2, rtol=1e-5)


def test_grid_with_a_traced_mask():
    A, B = K[:6, :6], K[:10, :10]
    expected = multivariate_normal(cov=(np.kron(A, B) + 0.1 * np.eye(N))[SEEN][:, SEEN])

    def density(mask):
        F = iterative(gx.add_diagonal(gx.Kronecker(A, B), 0.1), probes=2048)
        y = np.where(SEEN, Y, np.nan)
        return gx.log_marginal_likelihood(0, F, y, mask=mask)

    close(jax.jit(density)(SEEN), expected.logpdf(Y[SEEN]), atol=0.1)


def test_conditional(F):
    mean, cov = gx.conditional(0, F, SEEN, Y[SEEN])
    gain = np.linalg.solve(K[SEEN][:, SEEN], K[SEEN][:, ~SEEN]).T
    expected = K[~SEEN][:, ~SEEN] - gain @ K[SEEN][:, ~SEEN]
    close(mean, gain @ Y[SEEN], atol=1e-7)
    close(gx.diag(cov), np.diag(expected), atol=1e-10)
    close(cov @ mean, expected @ mean, atol=1e-7)


def test_natural_parameters_with_sites_that_are_off(F):
    @jax.jit
    def posterior(F):
        site = gx.GaussianExpFam(5 * SEEN * Y, lx.DiagonalLinearOperator(-2.5 * SEEN))
        return gx.to_expectation(gx.GaussianExpFam(*gx.to_natural(1, F)) + site)[0]

    precision = np.linalg.inv(K)
    expected = np.linalg.solve(precision + np.diag(5.0 * SEEN), precision.sum(1) + 5 * SEEN * Y)
    close(posterior(F), expected, atol=1e-6)


def test_root_and_inverse_diagonal(F):
    R = np.asarray(jax.jit(lambda F: root(F).apply(jnp.eye(root(F).width)))(F))
    close(R @ R.T, K, atol=1e-7)
    close(gx.diag_inv(F), np.diag(np.linalg.inv(K)), rtol=1e-10)


@pytest.mark.parametrize("tolerance", [1e-3, 1e-9])
def test_quadrature_of_the_root_holds_across_its_window(tolerance):
    shifts, weights = quadrature(tolerance)
    x = np.geomspace(1 / WINDOW, WINDOW, 1000)
    close((weights / (x[:, None] + shifts)).sum(1), x**-0.5, rtol=tolerance)


def test_kl(F):
    other = iterative(gp(0.7, 0.15))
    P = np.exp(-0.5 * SQUARES / 0.7**2) + 0.15 * np.eye(N)
    ratios = np.linalg.eigvals(np.linalg.solve(K, P)).real
    expected = 0.5 * ((ratios - 1 - np.log(ratios)).sum() + Y @ np.linalg.solve(K, Y))
    error = np.sqrt(2 / 16) * np.linalg.norm(ratios - 1) + F.logdet_error + other.logdet_error
    close(gx.dist_kl_divergence(Y, other, 0, F), expected, atol=1.5 * error)
    close(gx.dist_kl_divergence(0, F, 0, F), 0, atol=1e-12)


BIG = 3000
ONES = np.ones(BIG)
IDENTITY = lx.DiagonalLinearOperator(ONES)
USES = {
    "sum": lambda F: gx.logdet(gx.LowRankUpdate(gx.add_diagonal(2 * F, ONES), ONES)),
    "block": lambda F: gx.logdet(gx.psd(gx.add_diagonal(gx.Kronecker(F, [[2]]), 1))),
    "mask": lambda F: gx.log_marginal_likelihood(0, F, ONES, mask=np.arange(BIG) > 4),
    "update": lambda F: gx.MultivariateNormal(0, F).update(IDENTITY, ONES, 1).sample(KEY),
}


@pytest.fixture(scope="module")
def big():
    return jax.eval_shape(lambda: iterative(gp(points=ONES)))


@pytest.mark.parametrize("name", USES)
def test_the_method_is_kept_and_nothing_goes_dense(big, name):
    shapes = re.findall(r"f64\[(\d+),(\d+)\]", str(jax.make_jaxpr(USES[name])(big)))
    assert max(int(rows) * int(columns) for rows, columns in shapes) < 0.9 * BIG**2


def test_what_would_be_dense_is_refused(F):
    assert "ITERATIVE" in gx.explain(gx.psd(K + F))
    for function in (gx.cholesky, gx.sqrt):
        with pytest.raises(ValueError, match="Iterative gives no"):
            function(F)
    with pytest.raises(ValueError, match="psd"):
        gx.solve(F + np.triu(K), Y)
    with pytest.raises(ValueError, match="takes a solve"):
        jax.eval_shape(lambda: gx.diag_inv(iterative(gp(points=np.zeros(9000)), rank=0)))


def test_kernels_that_differ_only_in_a_derivative_rule():
    @partial(jax.custom_jvp, nondiff_argnums=(0,))
    def damped(share, x):
        return x

    damped.defjvp(lambda share, primals, tangents: (primals[0], share * tangents[0]))

    def total(scale, share):
        K = gx.KernelOperator(lambda x, z: x * z * damped(share, scale), np.arange(3.0))
        return (K @ np.ones(3)).sum()

    assert [jax.grad(total)(1.0, share) for share in (1.0, 0.5)] == [9, 4.5]
