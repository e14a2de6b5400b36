"""The Laplace approximation, against statsmodels, scikit-learn, SciPy and dense algebra."""

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.sparse as sp
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.gaussian_process import GaussianProcessClassifier, kernels

import gaussx as gx
from gaussx import observations as obs
from gaussx.observations import ExponentialFamily, LinearlyTransformedObservationModel

MVN = gx.MultivariateNormal
N = 40
T = np.linspace(0, 4, N)
RNG = np.random.default_rng(0)
COUNTS = RNG.poisson(np.exp(1 + np.sin(2 * T)))
X = np.c_[np.ones(N), T / 4, np.sin(2 * T)]


def rbf(lengthscale, t=T):
    return jnp.exp(-0.5 * ((t[:, None] - t) / lengthscale) ** 2)


def flat(size):
    return MVN.from_precision(0, np.zeros((size, size)))


links = sm.families.links
GLMS = {
    "Poisson": (obs.Poisson, None, {}, sm.families.Poisson(), COUNTS),
    "Poisson, identity": (
        obs.Poisson,
        obs.IdentityLink(),
        {},
        sm.families.Poisson(links.Identity()),
        COUNTS + 1,
    ),
    "Bernoulli": (obs.Bernoulli, None, {}, sm.families.Binomial(), 1 * (COUNTS > 2)),
    "negative binomial": (
        obs.NegativeBinomial,
        None,
        {"r": 4},
        sm.families.NegativeBinomial(alpha=0.25),
        COUNTS,
    ),
}


@pytest.mark.filterwarnings("ignore:The Identity link")
@pytest.mark.parametrize("name", GLMS)
def test_a_flat_prior_gives_the_glm(name):
    family, link, parameters, theirs, y = GLMS[name]
    model = LinearlyTransformedObservationModel(ExponentialFamily(family, link), X)
    fit = gx.laplace(flat(3), model(y, **parameters))
    glm = sm.GLM(y, X, theirs)
    result = glm.fit(tol=1e-15)
    assert fit.converged and np.isnan(fit.log_marginal_likelihood)
    assert_allclose(fit.posterior.mean, result.params, rtol=1e-7)
    cov = np.linalg.inv(-glm.hessian(np.asarray(fit.posterior.mean), observed=True))
    assert_allclose(fit.predictor.variance, np.diag(X @ cov @ X.T), rtol=1e-9)


def test_the_classifier_of_scikit_learn():
    y, theta = 1 * (COUNTS > 2), np.log([5.0, 0.7])

    def evidence(theta):
        prior = MVN(0, jnp.exp(theta[0]) * rbf(jnp.exp(theta[1])))
        return gx.laplace(prior, ExponentialFamily(obs.Bernoulli)(y)).log_marginal_likelihood

    model = GaussianProcessClassifier(kernels.ConstantKernel() * kernels.RBF(), optimizer=None)
    value, slope = model.fit(T[:, None], y).log_marginal_likelihood(theta, eval_gradient=True)
    assert_allclose(
        np.hstack(jax.jit(jax.value_and_grad(evidence))(theta)), np.r_[value, slope], rtol=1e-7
    )


def reference(K, loglik, start=0.0):
    """The Laplace approximation in the coordinates z of x = Sz, where SSᵀ = K."""
    values, vectors = np.linalg.eigh(K)
    S = (vectors * np.sqrt(abs(values)))[:, values > 1e-13 * values.max()]
    loss = jax.jit(jax.value_and_grad(lambda z: 0.5 * z @ z - loglik(S @ z)))
    hessian = jax.jit(jax.jacfwd(lambda z: loss(z)[1]))
    z = np.linalg.lstsq(S, np.broadcast_to(start, len(K)))[0]
    z = scipy.optimize.minimize(loss, z, jac=True, hess=hessian, method="trust-exact").x
    for _ in range(2):
        z = z - np.linalg.solve(hessian(z), loss(z)[1])
    evidence = -loss(z)[0] - 0.5 * np.linalg.slogdet(hessian(z))[1]
    return S @ z, np.diag(S @ np.linalg.solve(hessian(z), S.T)), evidence


def walk(ridge):
    difference = sp.diags_array([-1.0, 1.0], offsets=[0, 1], shape=(N - 1, N))
    return gx.add_diagonal(3 * difference.T @ difference, ridge)


PRIORS = {
    "singular dense": lambda: MVN(0, rbf(1.0)),
    "low rank": lambda: MVN(0, gx.LowRankUpdate(lx.DiagonalLinearOperator(jnp.full(N, 0.1)), X)),
    "Kronecker": lambda: MVN(0, gx.Kronecker(rbf(1.0, T[:5]), rbf(0.2, T[:8]))),
    "chain": lambda: MVN(0, gx.BlockTriDiag(np.full((N, 1, 1), 2.0), np.ones((N - 1, 1, 1)))),
    "sparse precision": lambda: MVN.from_precision(0, walk(0.1)),
    "intrinsic": lambda: MVN.from_precision(0, walk(0.0)).constrain(np.ones(N), 0),
    "constrained covariance": lambda: MVN(0, gx.Toeplitz(0.8 ** np.arange(N))).constrain(
        np.ones(N), 0
    ),
}


@pytest.mark.parametrize("name", PRIORS)
def test_each_kind_of_prior(name, monkeypatch):
    monkeypatch.setattr("gaussx._factor.sparse.factor.DENSE_UP_TO", 0)
    seen = np.arange(N) % 5 > 0
    lik = ExponentialFamily(obs.Poisson)(np.where(seen, COUNTS, np.nan), mask=seen)

    @jax.jit
    def run():
        prior = PRIORS[name]()
        fit = gx.laplace(prior, lik, init=0.5)
        return (
            prior.cov_operator.as_matrix(),
            fit.posterior.mean,
            fit.posterior.variance,
            fit.log_marginal_likelihood,
        )

    K, *results = run()
    expected = reference(
        K, lambda x: jax.scipy.stats.poisson.logpmf(COUNTS, jnp.exp(x))[seen].sum()
    )
    for got, want in zip(results, expected, strict=True):
        assert_allclose(got, want, rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("name", ["mixed effects", "a few entries of a Toeplitz prior"])
def test_designs_keep_the_structure(name):
    family, picked = ExponentialFamily(obs.Poisson), np.arange(N) % 7 * 3

    def fit(n):
        A = sp.csr_array((np.ones(N), (np.arange(N), picked)), (N, n))
        if name == "mixed effects":
            K, A = gx.BlockDiag(gx.messages.diageye(n), 9 * np.eye(3)), sp.hstack([A, X])
            model = LinearlyTransformedObservationModel(family, A)
        else:
            K, model = (
                gx.Toeplitz(0.9 ** np.arange(n)),
                ExponentialFamily(obs.Poisson, indices=picked),
            )
        result = gx.laplace(MVN(0, K), model(COUNTS))
        return (
            K,
            jnp.asarray(A.toarray()),
            result.posterior.variance,
            result.log_marginal_likelihood,
        )

    jax.eval_shape(lambda: fit(9000))  # Past the limit for a dense step.
    K, A, *results = jax.jit(lambda: fit(90))()
    expected = reference(
        K.as_matrix(), lambda x: jax.scipy.stats.poisson.logpmf(COUNTS, jnp.exp(A @ x)).sum()
    )
    for got, want in zip(results, expected[1:], strict=True):
        assert_allclose(got, want, rtol=1e-8)


def test_a_gaussian_likelihood_is_exact_in_one_step():
    K, y = np.asarray(rbf(0.1)), np.sin(T)
    fit = gx.laplace(MVN(1, K), ExponentialFamily(obs.Normal)(y, sigma=1e-5), max_steps=0)
    assert_allclose(
        fit.log_marginal_likelihood,
        stats.multivariate_normal.logpdf(y - 1, cov=K + 1e-10 * np.eye(N)),
        rtol=1e-12,
    )
    assert_allclose(fit.posterior.mean, y - 1e-10 * np.linalg.solve(K, y - 1), atol=1e-13)


def test_uniform_noise_keeps_a_large_kronecker_prior():
    K, y = gx.Kronecker(*[rbf(1.0, np.linspace(0, 9, 100))] * 2), np.sin(np.arange(10_000))
    fit = gx.laplace(MVN(0, K), ExponentialFamily(obs.Normal)(y, sigma=0.5))
    values, vectors = np.linalg.eigh(K.factors[0].as_matrix())
    sd = np.sqrt(np.outer(values, values) + 0.25)
    expected = stats.norm.logpdf(vectors.T @ y.reshape(100, 100) @ vectors, scale=sd).sum()
    assert_allclose(fit.log_marginal_likelihood, expected, rtol=1e-11)


@pytest.mark.parametrize("K", [lambda: rbf(0.7), lambda: gx.ssm.Matern(T, 1.0)])
def test_student_t_with_outliers(K):
    y = np.sin(2 * T) + 6 * (np.arange(N) % 9 == 4)
    prior = MVN(0, K())
    fit = gx.laplace(prior, ExponentialFamily(obs.StudentT)(y, sigma=0.2, nu=3))
    expected = reference(
        prior.cov_operator.as_matrix(), lambda x: jax.scipy.stats.t.logpdf(y, 3, x, 0.2).sum()
    )
    results = fit.posterior.mean, fit.posterior.variance, fit.log_marginal_likelihood
    for got, want in zip(results, expected, strict=True):
        assert_allclose(got, want, rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("form", ["covariance", "least squares on a precision"])
def test_first_and_second_derivatives_inside_scan(form):
    def results(t):
        if form == "covariance":
            prior = MVN(t, rbf(0.5 + t))
            lik = ExponentialFamily(obs.Poisson)(COUNTS, exposure=1 + t * T)
        else:
            prior = MVN.from_precision(t, walk(0.5 + t))
            model = obs.NonlinearLeastSquaresModel(lambda x: jnp.exp(x[1:]) + t * x[:-1], N)
            lik = model(COUNTS[1:], sigma=1 + t)
        fit = gx.laplace(prior, lik)
        return jnp.array([fit.log_marginal_likelihood, fit.posterior.mean @ T])

    def scanned(t):
        values = jax.lax.scan(lambda t, _: (t, results(t)), t, length=1)[1][0]
        return values, values

    both = jax.jit(jax.vmap(lambda t: jax.jvp(jax.jacrev(scanned, has_aux=True), (t,), (1.0,))))
    (reverse, values), (second, forward) = both(0.2 + np.array([-1e-4, 0, 1e-4]))
    assert_allclose(forward, reverse, rtol=1e-9)
    assert_allclose(reverse[1], (values[2] - values[0]) / 2e-4, rtol=1e-6)
    assert_allclose(second[1], (reverse[2] - reverse[0]) / 2e-4, rtol=1e-6)


def test_failures_are_nan_for_that_member_alone():
    def evidence(shift, count):
        prior = MVN(0, gx.add_diagonal(rbf(1.0).astype("f4"), shift))
        fit = gx.laplace(prior, ExponentialFamily(obs.Poisson)(count * COUNTS.astype("f4")))
        return fit.log_marginal_likelihood

    cases = np.array([[0.1, 1], [0.1, 1e5], [-0.01, 1], [0.1, -1]], "f4").T
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(evidence)))(*cases)
    expected = reference(
        rbf(1.0) + 0.1 * np.eye(N),
        lambda x: jax.scipy.stats.poisson.logpmf(COUNTS, jnp.exp(x)).sum(),
    )
    assert values.dtype == "f4"
    assert_allclose(values[0], expected[2], rtol=1e-5)
    assert list(np.isnan(values)) == list(np.isnan(slopes)) == [False, False, True, True]


def test_a_scalar_function_with_a_large_offset_in_float32():
    y = np.array([3, -2, 5, 0.125], "f4")

    def log_t(x, offset):
        return jax.scipy.stats.t.logpdf(x, 4, y + offset, 0.25).sum()

    lik = obs.AutoDiffObservationModel(log_t, 4, ["offset"])(offset=np.float32(1e3))
    fit = gx.laplace(MVN(1e3, 100 * np.eye(4, dtype="f4")), lik)
    expected = reference(100 * np.eye(4), lambda x: log_t(x, np.float64(0)), y)
    assert_allclose(fit.log_marginal_likelihood, expected[2], rtol=1e-5)


def test_no_mode_is_not_convergence():
    separated = LinearlyTransformedObservationModel(
        ExponentialFamily(obs.Bernoulli), X[:, 1:2] - 0.5
    )(T > 2)
    assert not gx.laplace(flat(1), separated).converged
    trough = obs.NonlinearLeastSquaresModel(lambda x: x**2, 1)([4.0], sigma=1.0)
    assert not gx.laplace(MVN(0, [[1.0]]), trough).converged
    assert gx.laplace(MVN(0, [[1.0]]), trough, init=0.1).converged


def test_mistakes_are_named():
    lik = ExponentialFamily(obs.Poisson)(COUNTS)
    with pytest.raises(ValueError, match="`prior` has 3 entries"):
        gx.laplace(flat(3), lik)
    with pytest.raises(TypeError, match="Call a model with its data"):
        gx.laplace(flat(3), ExponentialFamily(obs.Poisson))
