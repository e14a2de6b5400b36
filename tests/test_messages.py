"""`gaussx.messages` and `GaussianExpFam`, against dense algebra, Monte Carlo and mpmath."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import lineax as lx
import mpmath
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from jax.scipy.special import digamma, multigammaln
from scipy import stats

import gaussx
from gaussx import GaussianExpFam, MultivariateNormal
from gaussx import messages as m

rng = np.random.default_rng(0)
inv = np.linalg.inv


def spd(n):
    root = rng.normal(size=(n, n))
    return root @ root.T / n + np.eye(n)


A, B, C, P, Q = spd(4), spd(4), spd(4), spd(2), spd(2)
G, U = rng.normal(size=(4, 4)), rng.normal(size=(4, 2))
x, y = rng.normal(size=(2, 4))
w = rng.uniform(1, 2, 4)


def dense(value):
    is_operator = isinstance(value, lx.AbstractLinearOperator)
    return value.as_matrix() if is_operator else value


def close(actual, expected, tolerance=1e-11):
    actual = np.asarray(dense(actual))
    assert actual.shape == np.shape(expected)
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


def evaluate(fn, *args):
    """The results of `fn` as arrays, from one compiled program."""
    return jax.jit(lambda *args: [dense(value) for value in fn(*args)])(*args)


def matrix(M, *tags):
    return lx.MatrixLinearOperator(jnp.array(M), tags)


def diagonal(values):
    return lx.DiagonalLinearOperator(jnp.array(values))


# Each is built anew, because some tests donate its buffers.
COVARIANCES = {
    "array": lambda: jnp.array(A),
    "diagonal": lambda: diagonal(w),
    "kronecker": lambda: gaussx.Kronecker(P, Q),
    "kronecker_sum": lambda: gaussx.KroneckerSum(P, Q),
    "block_diag": lambda: gaussx.BlockDiag(P, Q),
    "block": lambda: gaussx.Block([[A[:2, :2], A[:2, 2:]], [A[2:, :2], A[2:, 2:]]]),
    "block_tridiag": lambda: gaussx.BlockTriDiag(np.stack([P, Q]), 0.2 * G[None, :2, :2]),
    "low_rank": lambda: gaussx.LowRankUpdate(diagonal(w), U, d=[0.5, 2.0]),
    "toeplitz": lambda: gaussx.Toeplitz([3.0, 1.0, 0.5, 0.1]),
}
SCALABLE = COVARIANCES | {
    "block_with_gaps": lambda: gaussx.Block([[P, None], [U[:2], Q]]),
    "low_rank_two_sided": lambda: gaussx.LowRankUpdate(G, U, V=U[::-1]),
    "add_diagonal": lambda: gaussx.add_diagonal(gaussx.Kronecker(P, Q), 0.5),
    "diageye": lambda: m.diageye(4),
    "inverse": lambda: gaussx.inv(G),
    "product": lambda: gaussx.Kronecker(P, Q) @ gaussx.BlockDiag(P, Q),
    "congruence": lambda: m.scaled_outer(gaussx.Kronecker(P, Q), 2.0),
    "lx_matrix": lambda: matrix(G),
    "lx_pytree": lambda: lx.PyTreeLinearOperator(jnp.array(G), jax.eval_shape(lambda: x)),
    "lx_tridiagonal": lambda: lx.TridiagonalLinearOperator(*map(jnp.array, (w, x[1:], y[1:]))),
    "lx_tagged": lambda: lx.TaggedLinearOperator(matrix(A), lx.symmetric_tag),
    "lx_add": lambda: matrix(G) + diagonal(w),
    "lx_mul": lambda: matrix(G) * 2.0,
    "lx_div": lambda: matrix(G) / 2.0,
    "lx_neg": lambda: -matrix(G),
    "lx_composed": lambda: matrix(G) @ diagonal(w),
}
SEMI_DEFINITE = {
    "psd": lambda: gaussx.psd(A),
    "low_rank": lambda: gaussx.LowRankUpdate(diagonal(w), U),
    "kronecker": lambda: gaussx.Kronecker(gaussx.psd(P), gaussx.psd(Q)),
    "lx_matrix": lambda: matrix(A, lx.positive_semidefinite_tag),
}
NO_LEAF_TO_SCALE = {
    "factorization": lambda: gaussx.factorize(A),
    "lx_identity": lambda: lx.IdentityLinearOperator(jax.eval_shape(lambda: x)),
    "lx_function": lambda: lx.FunctionLinearOperator(jnp.cumsum, jax.eval_shape(lambda: x)),
    "lx_jacobian": lambda: lx.JacobianLinearOperator(lambda x, _: x**2, jnp.array(x)),
}


def each(table):
    return pytest.mark.parametrize("build", table.values(), ids=table)


# Identities


def test_scalars():
    assert m.add_outer(1, 2, 3) == 7
    assert m.add_outer(1, 2) == 5
    assert m.trace_product(2, 3) == 6
    assert m.scaled_outer(2, 3) == 12
    assert (m.scale(2, 3), m.negate(3)) == (6, -3)
    assert m.gaussian_second_moment(3) == 9
    assert m.gaussian_cross_moment(1, 2, 3) == 7
    assert m.gaussian_difference_moment(5, 2) == 9
    assert m.gaussian_variational_variance(2) == m.gaussian_variational_covariance(2) == 2
    assert m.gaussian_coupled_precision(1, 2, 0.5).tolist() == [[1.5, -0.5], [-0.5, 2.5]]
    close(m.gaussian_series_precision(3, 6), 2.0)
    close(m.gaussian_average_energy(3, 2.0), (3 * np.log(2 * np.pi) + 2) / 2)


@each(COVARIANCES)
def test_identities(build):
    def identities(op):
        q = MultivariateNormal(x, op)
        return (
            op,
            m.add_outer(op, x),
            m.add_outer(op, x, y),
            m.trace_product(op, G),
            m.trace_product(op, op),
            m.scaled_outer(op, 3.0),
            m.scaled_outer(op, G),
            m.scaled_outer(U.T, op),
            m.gaussian_second_moment(q),
            m.gaussian_cross_moment(op, x, y),
            m.gaussian_difference_moment(y, q),
            m.gaussian_difference_moment(q),
            m.gaussian_variational_covariance(op),
            m.gaussian_coupled_precision(op, B, C),
            m.gaussian_series_precision(op, diagonal(w)),
        )

    K, *results = map(np.asarray, evaluate(identities, build()))
    fold = np.hstack([np.eye(2), -np.eye(2)])
    expected = (
        K + np.outer(x, x),
        K + np.outer(x, y),
        np.trace(K @ G),
        np.trace(K @ K),
        3 * K @ K.T,
        K @ G @ K.T,
        U.T @ K @ U,
        K + np.outer(x, x),
        K + np.outer(x, y),
        K + np.outer(y - x, y - x),
        fold @ (K + np.outer(x, x)) @ fold.T,
        K,
        np.block([[K + C, -C], [-C, B + C]]),
        inv(inv(K) + np.diag(1 / w)),
    )
    for result, value in zip(results, expected, strict=True):
        close(result, value)


def test_rectangular_and_unsymmetric_arrays():
    close(m.add_outer(U, x, y[:2]), U + np.outer(x, y[:2]))
    close(m.gaussian_cross_moment(matrix(U), x, y[:2]), U + np.outer(x, y[:2]))
    close(m.trace_product(G, G), np.trace(G @ G))
    close(m.scaled_outer(U, G[:2, :2]), U @ G[:2, :2] @ U.T)


def test_a_joint_with_missing_blocks():
    q = MultivariateNormal(0, gaussx.Block([[P, None], [None, Q]]))
    close(m.gaussian_difference_moment(q), P + Q)


def test_arrays_give_arrays_and_operators_give_operators():
    op = gaussx.Kronecker(P, Q)
    assert isinstance(m.add_outer(op, x), gaussx.LowRankUpdate)
    assert isinstance(m.add_outer(matrix(A), x, y), gaussx.LowRankUpdate)
    assert isinstance(m.gaussian_coupled_precision(op, B, C), gaussx.Block)
    assert isinstance(m.add_outer(A, x), jax.Array)
    assert isinstance(m.gaussian_coupled_precision(A, B, C), jax.Array)
    assert isinstance(m.gaussian_series_precision(A, B), jax.Array)


@pytest.mark.parametrize(
    ("fn", "args", "error", "message"),
    [
        (m.trace_product, (U, U.T), ValueError, "square"),
        (m.trace_product, (A, P), ValueError, "one size"),
        (m.trace_product, (A, 2.0), ValueError, "one size"),
        (m.add_outer, (A, x[:2]), ValueError, "`x`"),
        (m.add_outer, (x, x), ValueError, "`A`"),
        (m.scaled_outer, (U, A), ValueError, "k×k"),
        (m.scale, (x, A), ValueError, "`alpha`"),
        (m.diageye, (-1,), ValueError, "negative"),
        (m.gaussian_cross_moment, (U, x, y), ValueError, "`m_y`"),
        (m.gaussian_difference_moment, (x[:3],), ValueError, "even size"),
        (m.gaussian_difference_moment, (x, y[:2]), ValueError, "one size"),
        (m.gaussian_difference_moment, (dist.Normal(x), y), ValueError, "batch"),
        (m.gaussian_second_moment, (dist.Dirichlet(w),), TypeError, "Dirichlet"),
        (m.gaussian_variational_variance, (dist.Normal(),), TypeError, "Normal"),
        (m.gaussian_variational_covariance, (dist.Gamma(2.0),), TypeError, "Gamma"),
        (m.gaussian_variational_covariance, (U,), ValueError, "square"),
        (m.gaussian_coupled_precision, (A, B, P), ValueError, "one size"),
        (m.gaussian_series_precision, (A, P), ValueError, "one size"),
    ],
)
def test_errors(fn, args, error, message):
    with pytest.raises(error, match=message):
        fn(*args)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_scaled_outer_is_symmetric_to_the_last_bit(dtype):
    v = np.random.default_rng(1).normal(size=67).astype(dtype)
    with jax.disable_jit():
        op_by_op = m.scaled_outer(v, 0.37)
    for result in (op_by_op, m.scaled_outer(v, 0.37), jax.jit(m.scaled_outer)(v, 0.37)):
        np.testing.assert_array_equal(result, result.T)
        close(result, 0.37 * np.outer(v, v), 4 * np.finfo(dtype).eps)


def test_scaled_outer_has_the_right_hessian_at_equal_entries():
    hessian = jax.jit(jax.hessian(lambda v: (G * m.scaled_outer(v, 3.0)).sum()))
    close(hessian(np.ones(4)), 3 * (G + G.T))


def test_diageye():
    def uses(eye):
        return eye + matrix(A), gaussx.inv(eye), gaussx.cholesky(eye), gaussx.logdet(2 * eye)

    expected = (np.eye(4) + A, np.eye(4), np.eye(4), 4 * np.log(2))
    for result, value in zip(evaluate(uses, m.diageye(4)), expected, strict=True):
        close(result, value)
    close(gaussx.solve(gaussx.factorize(m.diageye(4)), x), x)
    assert m.diageye(4, "float32").as_matrix().dtype == "float32"
    assert gaussx.solve(m.diageye(4), x.astype("float32")).dtype == "float32"


def test_promote_cluster():
    single = np.ones(2, "float32")
    others = {"count": 3, "index": np.arange(2), "name": "q", "key": jax.random.key(0)}
    cluster = {"mean": single, "cov": gaussx.Toeplitz(single), "weight": 0.5} | others
    for inputs, dtype in [((), "float32"), ((1.0, np.arange(2)), "float32"), (([x],), "float64")]:
        result = m.promote_cluster(cluster, *inputs)
        assert result["mean"].dtype == result["cov"].column.dtype == result["weight"].dtype == dtype
        assert all(result[name] is leaf for name, leaf in others.items())


def test_average_energy_has_the_type_of_rest():
    assert m.gaussian_average_energy(np.float64(2), np.float32(1)).dtype == "float32"


# Scaling


def check_scaling_in_a_scan(op, alphas):
    def run(op):
        result, _ = jax.lax.scan(lambda op, alpha: (m.scale(alpha, op), None), op, alphas)
        return op, result, m.negate(op)

    before, after, negated = map(np.asarray, evaluate(run, op))
    close(after, alphas.prod() * before)
    close(negated, -before)


@each(SCALABLE)
def test_scaling_keeps_type_structure_and_buffers(build):
    check_scaling_in_a_scan(build(), np.array([2.0, -0.75]))
    op = jax.tree.map(jnp.copy, build())
    structure, kind = jax.tree.structure(op), type(op)
    buffers = {leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(op)}
    result = jax.jit(lambda op: m.negate(m.scale(3, op)), donate_argnums=0)(op)
    assert (jax.tree.structure(result), type(result)) == (structure, kind)
    assert {leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(result)} == buffers


@each(SEMI_DEFINITE)
def test_scaling_a_pytree_that_is_semi_definite_by_structure(build):
    op = build()
    check_scaling_in_a_scan(op, np.array([2.0, 0.75]))
    assert type(m.negate(op)) is type(op)
    assert not lx.is_positive_semidefinite(m.negate(op))
    assert np.isnan(jax.jit(lambda alpha: dense(m.scale(alpha, op)))(-1.0)).all()


@each(NO_LEAF_TO_SCALE)
def test_an_operator_with_no_leaf_to_scale_changes_structure_once(build):
    op = build()
    once = m.scale(2, op)
    close(once, 2 * np.asarray(dense(op)))
    check_scaling_in_a_scan(once, np.array([2.0, -0.75]))


def test_scaling_keeps_float32():
    op = m.scale(np.float64(2), gaussx.Toeplitz(w.astype("float32")))
    assert op.column.dtype == "float32"
    assert m.scale(np.float64(2), gaussx.add_diagonal(op, 1.0)).dtype == "float32"


# Moments

DRAWS = 200_000


def matches_monte_carlo(actual, samples):
    """Within five standard errors of the mean of `samples`."""
    actual = np.asarray(dense(actual))
    assert actual.shape == samples.shape[1:]
    bound = 5 * samples.std(0) / len(samples) ** 0.5 + 1e-9
    assert (np.abs(actual - samples.mean(0)) <= bound).all()


def outers(draws):
    return draws**2 if draws.ndim == 1 else draws[:, :, None] * draws[:, None]


def normal(cov):
    return stats.multivariate_normal(x, cov)


VECTOR_MARGINALS = {  # name: (the marginal, the same law in SciPy)
    "point": lambda: (x, None),
    "delta": lambda: (dist.Delta(x, event_dim=1), None),
    "gaussx": lambda: (MultivariateNormal(x, A), normal(A)),
    "precision": lambda: (MultivariateNormal.from_precision(x, A), normal(inv(A))),
    "natural": lambda: (GaussianExpFam(A @ x, -A / 2), normal(inv(A))),
    "numpyro": lambda: (dist.MultivariateNormal(x, A), normal(A)),
    "low_rank": lambda: (dist.LowRankMultivariateNormal(x, U, w), normal(U @ U.T + np.diag(w))),
    "independent": lambda: (dist.Normal(x, w).to_event(1), normal(np.diag(w**2))),
    "student": lambda: (
        dist.MultivariateStudentT(9.0, x, np.linalg.cholesky(A)),
        stats.multivariate_t(x, A, df=9),
    ),
}
SCALAR_MARGINALS = {
    "normal": lambda: (dist.Normal(1.0, 2.0), stats.norm(1, 2)),
    "gamma": lambda: (dist.Gamma(5.0, 2.0), stats.gamma(5, scale=1 / 2)),
    "inverse_gamma": lambda: (dist.InverseGamma(7.0, 2.0), stats.invgamma(7, scale=2)),
}


@each(VECTOR_MARGINALS)
def test_vector_moments_against_monte_carlo(build):
    def moments(q):
        return (
            m.gaussian_second_moment(q),
            m.gaussian_difference_moment(q),
            m.gaussian_difference_moment(q, dist.MultivariateNormal(y, B)),
        )

    q, law = build()
    draws = np.tile(x, (DRAWS, 1)) if law is None else law.rvs(DRAWS, random_state=1)
    others = stats.multivariate_normal(y, B).rvs(DRAWS, random_state=2)
    vectors = draws, draws[:, :2] - draws[:, 2:], draws - others
    for result, vector in zip(evaluate(moments, q), vectors, strict=True):
        matches_monte_carlo(result, outers(vector))


@each(SCALAR_MARGINALS)
def test_scalar_moments_against_monte_carlo(build):
    q, law = build()
    draws, others = law.rvs(DRAWS, random_state=1), stats.norm(3, 0.5).rvs(DRAWS, random_state=2)
    matches_monte_carlo(m.gaussian_second_moment(q), draws**2)
    matches_monte_carlo(m.gaussian_difference_moment(q, 3), (draws - 3) ** 2)
    matches_monte_carlo(m.gaussian_difference_moment(q, dist.Normal(3, 0.5)), (draws - others) ** 2)
    if not isinstance(q, dist.Normal):
        matches_monte_carlo(1 / m.gaussian_variational_variance(q), 1 / draws)


@pytest.mark.parametrize(
    ("family", "law"), [(dist.Wishart, stats.wishart), (dist.InverseWishart, stats.invwishart)]
)
def test_variational_covariance_against_monte_carlo(family, law):
    result = jax.jit(lambda P: m.gaussian_variational_covariance(family(9.0, P)))(P)
    matches_monte_carlo(inv(result), inv(law(9, P).rvs(20_000, random_state=1)))


def test_moments_that_do_not_exist_are_nan():
    def moments(edge):
        return (
            m.gaussian_variational_variance(edge - 0.25),
            m.gaussian_variational_variance(dist.Gamma(1 + edge, 2.0)),
            m.gaussian_variational_covariance(dist.Wishart(3 + edge, P)),
            jax.vmap(lambda df: m.gaussian_second_moment(dist.MultivariateStudentT(df, x, root)))(
                2 + edge
            ),
        )

    root = np.linalg.cholesky(A)
    for result in map(np.asarray, evaluate(moments, np.array([-0.5, 0.0, 0.5]))):
        assert np.isnan(result[:2]).all() and np.isfinite(result[2]).all()


def test_gaussx_does_not_import_numpyro():
    code = "import sys, gaussx; gaussx.messages.gaussian_second_moment(2.0); "
    subprocess.run([sys.executable, "-c", code + "assert 'numpyro' not in sys.modules"], check=True)


# The series precision


def exact_series(a, b):
    with mpmath.workdps(80):
        a, b = mpmath.matrix(a.tolist()), mpmath.matrix(b.tolist())
        return np.array((a - a * (a + b) ** -1 * a).tolist(), float)


SINGULAR = np.outer([1.0, 2, -1, 3], [1, 2, -1, 3]) + np.outer([0.0, 1, 1, 2], [0, 1, 1, 2])
SERIES = {
    "singular": (SINGULAR, B),
    "both_singular": (SINGULAR, np.diag([1.0, 2, 3, 0])),
    "huge": (1e14 * A, B),
    "tiny": (1e-14 * A, B),
    "tiny_and_singular": (1e-14 * SINGULAR, B),
    "huge_on_some_axes": (np.diag([1e14, 0, 1, 1e14]), B),
    "graded": (A * np.outer([1e7, 1, 1e-7, 1], [1e7, 1, 1e-7, 1]), B),
    "zero": (0 * A, B),
}


@pytest.mark.parametrize(("a", "b"), SERIES.values(), ids=SERIES)
def test_series_precision_against_mpmath(a, b):
    for pair in ((a, b), (b, a), (matrix(a), matrix(b))):
        close(m.gaussian_series_precision(*pair), exact_series(a, b), 1e-13)


@pytest.mark.parametrize("name", ["kronecker", "block_diag", "low_rank", "block_tridiag"])
def test_structured_series_precision_against_mpmath(name):
    op = COVARIANCES[name]()
    series = jax.jit(lambda d: dense(m.gaussian_series_precision(op, diagonal(d))))
    for d in (1e14 * w, 1e-14 * w, w * [1, 0, 1, 0]):
        close(series(d), exact_series(np.asarray(dense(op)), np.diag(d)), 1e-13)


def test_series_precision_at_its_limits():
    a, b = np.array([[0, 0, 2, 1e300, 1e14, -3], [0, 2, np.inf, 1e300, 1, 1]])
    expected = [0, 0, 2, 5e299, 1 / (1 + 1e-14), np.nan]
    np.testing.assert_allclose(jax.vmap(m.gaussian_series_precision)(a, b), expected, rtol=1e-15)
    assert np.isnan(m.gaussian_series_precision(A, -2 * A)).all()


@settings(derandomize=True, phases=[Phase.generate], max_examples=30, deadline=None, database=None)
@given(st.integers(0, 2**32 - 1), st.integers(1, 4), st.integers(-46, 0))
def test_series_precision_of_any_rank_and_ratio(seed, rank, exponent):
    generator = np.random.default_rng(seed)
    left, right = generator.integers(1, 5, (4, rank)), generator.normal(size=(4, 4))
    a, b = 2.0**exponent * left @ left.T, right @ right.T + np.eye(4)
    for pair in ((a, b), (b, a)):
        close(m.gaussian_series_precision(*pair), exact_series(a, b), 1e-12)


# Transforms and structure


def through_everything(K, v):
    q, shape = MultivariateNormal(v, K), 3 + v @ v
    return (
        m.add_outer(K, v),
        m.trace_product(K, K),
        m.scaled_outer(v, K[0, 0]),
        m.scale(v[0], gaussx.Kronecker(m.negate(K), K)),
        m.gaussian_second_moment(q),
        m.gaussian_cross_moment(K, v, v),
        m.gaussian_difference_moment(q),
        m.gaussian_difference_moment(q, 2 * v),
        m.gaussian_average_energy(2, v[0]),
        m.gaussian_variational_variance(dist.Gamma(shape, K[0, 0])),
        m.gaussian_variational_covariance(dist.InverseWishart(shape, K)),
        m.gaussian_coupled_precision(K, K, 2 * K),
        m.gaussian_series_precision(K, m.scaled_outer(v, 1.0)),
        m.gaussian_series_precision(K[0, 0], K[1, 1]),
        (0.5 * GaussianExpFam.from_normal(q) + GaussianExpFam(v, -K)).log_partition(),
    )


def test_jit_grad_and_vmap():
    def along(t):
        results = through_everything(P + t * Q, x[:2] + t * y[:2])
        return sum(jnp.sin(dense(result)).sum() for result in results)

    step = 1e-6
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(along)))(np.array([-step, 0, step]))
    close(slopes[1], (values[2] - values[0]) / (2 * step), 1e-7)


def test_float32():
    singles = evaluate(through_everything, P.astype("float32"), x[:2].astype("float32"))
    for single, double in zip(singles, evaluate(through_everything, P, x[:2]), strict=True):
        assert single.dtype == "float32"
        close(single, np.asarray(double), 1e-5)


def largest_array(jaxpr):
    sizes = [getattr(var.aval, "size", 0) for eqn in jaxpr.eqns for var in eqn.outvars]
    for eqn in jaxpr.eqns:
        for param in jax.tree.leaves(eqn.params):
            if hasattr(inner := getattr(param, "jaxpr", param), "eqns"):
                sizes.append(largest_array(inner))
    return max(sizes, default=0)


N = 100_000
LARGE = {
    "low_rank": lambda: gaussx.LowRankUpdate(diagonal(jnp.ones(N)), jnp.ones((N, 2))),
    "kronecker": lambda: gaussx.Kronecker(jnp.eye(250), jnp.eye(400)),
    "block_tridiag": lambda: gaussx.BlockTriDiag(jnp.ones((N, 1, 1)), jnp.ones((N - 1, 1, 1))),
}


@each(LARGE)
def test_structure_is_kept_at_scale(build):
    def everything(v):
        op, eye = build(), m.diageye(N)
        q = MultivariateNormal(v, op)
        site = GaussianExpFam.from_observation(jnp.ones((3, N)), v[:3], 0.1)
        posterior = GaussianExpFam.from_normal(q) + 0.5 * site
        operators = (
            m.add_outer(op, v),
            m.scaled_outer(op, 2.0),
            m.negate(op),
            m.gaussian_second_moment(q),
            m.gaussian_cross_moment(op, v, v),
            m.gaussian_difference_moment(q, q),
            m.gaussian_difference_moment(q),
            m.gaussian_variational_covariance(op),
            m.gaussian_coupled_precision(op, op, eye),
            m.gaussian_series_precision(op, eye),
            site.eta2,
        )
        products = [result.mv(jnp.ones(result.in_size())) for result in operators]
        return products, m.trace_product(op, op), posterior.log_partition(), posterior.to_normal()

    assert largest_array(jax.make_jaxpr(everything)(np.ones(N)).jaxpr) <= 20 * N


# GaussianExpFam

H, observed, NOISE = U.T, y[:2], 0.3


def check_natural(q, eta1, precision):
    close(q.eta1, eta1)
    close(q.eta2, -precision / 2)


@pytest.mark.parametrize("name", ["array", "kronecker", "low_rank"])
def test_product_cavity_and_damping(name):
    op = COVARIANCES[name]()
    prior = GaussianExpFam.from_normal(MultivariateNormal(x, op))
    site = GaussianExpFam.from_observation(H, observed, NOISE)
    L, S, h = inv(dense(op)), H.T @ H / NOISE, H.T @ observed / NOISE
    check_natural(prior + site, L @ x + h, L + S)
    check_natural(prior + site - site, L @ x, L)
    check_natural(prior + np.float64(0.25) * site, L @ x + h / 4, L + S / 4)
    check_natural(m.scale(0.5, prior + site), (L @ x + h) / 2, (L + S) / 2)

    posterior = (prior + site).to_normal()
    close(posterior.mean, inv(L + S) @ (L @ x + h))
    close(posterior.cov_operator, inv(L + S))
    check_natural(GaussianExpFam.from_normal(posterior), L @ x + h, L + S)

    # The ratio of the partition functions is the evidence, up to the site's constant.
    constant = stats.multivariate_normal(cov=NOISE * np.eye(2)).logpdf(observed)
    evidence = stats.multivariate_normal(H @ x, H @ inv(L) @ H.T + NOISE * np.eye(2))
    ratio = (prior + site).log_partition() - prior.log_partition()
    close(ratio + constant, evidence.logpdf(observed))


def test_log_partition_and_arithmetic():
    q = GaussianExpFam(x, -A / 2)
    close(q.log_partition(), (x @ inv(A) @ x + np.linalg.slogdet(2 * np.pi * inv(A))[1]) / 2)
    assert np.isnan((-q).log_partition())
    check_natural(sum([q, q, q]) / 2, 1.5 * x, 1.5 * A)
    with pytest.raises(ValueError, match="one size"):
        q + GaussianExpFam(0, -P)
    with pytest.raises(TypeError):
        q + 1.0


@pytest.mark.parametrize("noise", [w[:2], P], ids=["vector", "matrix"])
def test_sites_with_other_noise(noise):
    weights = inv(np.diag(noise) if noise.ndim == 1 else noise)
    site = GaussianExpFam.from_observation(H, observed, noise)
    check_natural(site, H.T @ weights @ observed, H.T @ weights @ H)


def test_damping_a_whole_posterior_with_a_singular_prior():
    t = np.linspace(0, 5, 50)
    K, design, data = np.exp(-0.5 * (t[:, None] - t) ** 2), np.eye(50)[::7], np.sin(t[::7])
    assert np.linalg.matrix_rank(K) < 50

    @jax.jit
    def damped(K):
        prior = GaussianExpFam(*gaussx.to_natural(0, K))
        target = prior + GaussianExpFam.from_observation(design, data, 0.01)
        q, _ = jax.lax.scan(lambda q, _: (0.7 * q + 0.3 * target, None), prior, length=5)
        mean, cov = gaussx.to_expectation(q)
        return mean, cov.as_matrix()

    gain = K @ design.T @ inv(design @ K @ design.T + 0.01 / (1 - 0.7**5) * np.eye(8))
    mean, cov = damped(K)
    close(mean, gain @ data, 1e-9)
    close(cov, K - gain @ design @ K, 1e-9)


def test_one_natural_gradient_step_reaches_the_conjugate_posterior():
    def expected_log_likelihood(mean, second_moment):
        residual = MultivariateNormal(H @ mean, H @ m.add_outer(second_moment, -mean, mean) @ H.T)
        scatter = m.gaussian_difference_moment(observed, residual)
        rest = 2 * np.log(NOISE) + m.trace_product(m.diageye(2) / NOISE, scatter)
        return -m.gaussian_average_energy(2, rest)

    @jax.jit
    def step(q, size):
        prior = GaussianExpFam.from_normal(MultivariateNormal(x, A))
        moments = q.to_normal().mean, m.gaussian_second_moment(q).as_matrix()
        site = GaussianExpFam(*jax.grad(expected_log_likelihood, (0, 1))(*moments))
        return (q + size * (prior + site - q)).to_normal()

    posterior = step(GaussianExpFam(y, -B / 2), 1.0)
    gain = A @ H.T @ inv(H @ A @ H.T + NOISE * np.eye(2))
    close(posterior.mean, x + gain @ (observed - H @ x))
    close(posterior.cov_operator, A - gain @ H @ A)


def test_the_free_energy_of_variational_message_passing_never_rises():
    data = np.random.default_rng(1).multivariate_normal([4, -3], P, 12)
    (count, d), freedom = data.shape, 4.0 + len(data)
    prior = GaussianExpFam(*gaussx.to_natural(0, 4 * np.eye(d)))

    def sweep(noise, _):
        q_mu = prior + count * GaussianExpFam.from_observation(m.diageye(d), data.mean(0), noise)
        scatter = jax.vmap(lambda y: m.gaussian_difference_moment(y, q_mu).as_matrix())(data)
        Psi = jnp.eye(d) + scatter.sum(0)
        noise = m.gaussian_variational_covariance(dist.InverseWishart(freedom, Psi))
        logdet = gaussx.logdet(Psi / 2) - digamma((freedom - jnp.arange(d)) / 2).sum()

        def expected_log_density(nu, Psi):
            rest = (nu + d + 1) * logdet + m.trace_product(gaussx.inv(noise), Psi)
            return (nu * gaussx.logdet(Psi / 2) - rest) / 2 - multigammaln(nu / 2, d)

        rest = logdet + m.trace_product(gaussx.inv(noise), scatter.mean(0))
        energy = count * m.gaussian_average_energy(d, rest) + gaussx.kl_divergence(q_mu, prior)
        energy += expected_log_density(freedom, Psi) - expected_log_density(4.0, jnp.eye(d))
        return noise, energy

    _, energies = jax.lax.scan(sweep, 100 * jnp.eye(d), length=30)
    changes = np.diff(energies)
    assert changes.max() < 1e-11 and changes[0] < -0.1 and abs(changes[-1]) < 1e-9
