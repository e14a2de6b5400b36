"""The NumPyro distribution, against SciPy, NumPyro's dense Gaussians and quadrature."""

import importlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import scipy.linalg
import scipy.sparse as sp
import scipy.stats
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, TraceMeanField_ELBO
from numpyro.infer.autoguide import AutoNormal
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import log_density

import gaussx
from gaussx import gmrf
from gaussx.numpyro import MultivariateNormal, NonCenteredReparam

KEY = jax.random.key(0)
EYE = np.eye(2)
GRAPH = gmrf.Graph([(0, 1), (1, 2), (3, 4)])
SUMS = np.array([[1.0, 1, 1, 0, 0], [0, 0, 0, 1, 1]])
BESAG = np.linalg.pinv(GRAPH.laplacian.toarray())


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def definite(*batch, n=3, seed=0):
    X = normal(*batch, n, n, seed=seed)
    return X @ X.mT + np.eye(n)


def dense_log_prob(x, loc, K):
    logpdf = np.vectorize(scipy.stats.multivariate_normal.logpdf, signature="(n),(n),(n,n)->()")
    return logpdf(x, loc, K)


def dense_kl(p_loc, P, q_loc, Q):
    ratio, gap = np.linalg.solve(Q, P), (p_loc - q_loc)[..., None]
    distance = (gap * np.linalg.solve(Q, gap)).sum((-2, -1))
    return (np.linalg.trace(ratio) - P.shape[-1] - np.linalg.slogdet(ratio)[1] + distance) / 2


def assert_moments(draws, mean, cov):
    """Independent draws have those moments, within five standard errors."""
    residuals, variance = np.asarray(draws) - mean, np.diag(cov)
    tolerance = 5 / len(draws) ** 0.5
    assert (abs(residuals.mean(0)) <= tolerance * variance**0.5).all()
    error = abs(residuals.T @ residuals / len(draws) - cov)
    assert (error <= tolerance * np.sqrt(np.outer(variance, variance) + cov**2)).all()


def nuts(model, draws=800):
    @jax.jit
    def run():
        mcmc = MCMC(NUTS(model), num_warmup=200, num_samples=draws, progress_bar=False)
        mcmc.run(KEY)
        return mcmc.get_samples()

    return jax.device_get(run())


def assert_chain(chain, mean, variance):
    """A chain has that mean and variance, within four Monte Carlo standard errors."""
    for values, expected in [(chain, mean), ((chain - mean) ** 2, variance)]:
        size = effective_sample_size(values[None])
        assert np.all(size > 80)
        assert np.all(abs(values.mean(0) - expected) < 4 * values.std(0) / size**0.5)


def assert_quadrature(draws, grids, log_posterior):
    weights = np.exp(log_posterior - log_posterior.max())
    for name, grid in grids.items():
        mean = (weights * grid).sum() / weights.sum()
        assert_chain(draws[name], mean, (weights * (grid - mean) ** 2).sum() / weights.sum())


def test_nuts_on_kronecker_plus_noise():
    t, proposals = np.linspace(0, 8, 20), []
    time = np.exp(-abs(t[:, None] - t))

    def dense(rho):
        return np.kron([[1, rho], [rho, 1]], time)

    y = np.linalg.cholesky(dense(0.95) + 0.2 * np.eye(40)) @ normal(40)

    def model():
        rho = numpyro.sample("rho", dist.Normal())  # Nothing keeps it below 1.
        log_noise = numpyro.sample("log_noise", dist.Normal(-1.5, 0.5))
        outputs = jnp.array([[1, rho], [rho, 1]])
        K = gaussx.add_diagonal(gaussx.Kronecker(outputs, time), jnp.exp(log_noise))
        jax.debug.callback(lambda *x: proposals.append(np.array(x)), rho, log_noise)
        numpyro.sample("y", MultivariateNormal(0, K), obs=y)

    def smallest_eigenvalue(rho, log_noise):
        spectrum = np.linalg.eigvalsh(time)[[0, -1], None]
        return ((1 - abs(rho)) * spectrum).min(0) + np.exp(log_noise.clip(max=50))

    draws = nuts(model)
    assert (smallest_eigenvalue(*np.transpose(proposals)) < 0).sum() >= 10
    assert (smallest_eigenvalue(draws["rho"], draws["log_noise"]) > 0).all()

    rho, log_noise = np.linspace(-1, 1.5, 251)[:, None], np.linspace(-4, 1, 101)
    values, vectors = np.linalg.eigh([dense(r) for r in rho[:, 0]])
    values = values[:, None] + np.exp(log_noise)[:, None]
    terms = (y @ vectors)[:, None] ** 2 / values + np.log(abs(values))
    log_posterior = -0.5 * (terms.sum(-1) + rho**2 + ((log_noise + 1.5) / 0.5) ** 2)
    log_posterior[values.min(-1) <= 0] = -np.inf
    assert_quadrature(draws, {"rho": rho, "log_noise": log_noise}, log_posterior)


def test_nuts_on_a_sparse_car():
    line, proposals = sp.diags_array([1.0, 1.0], offsets=[-1, 1], shape=(12, 12)), []
    W = sp.kronsum(line, line).tocsr()
    degrees, adjacency = W.sum(1), gaussx.Sparse.from_scipy(W)
    D, W = np.diag(degrees), W.toarray()
    y = np.linalg.solve(np.linalg.cholesky(D - 0.8 * W).T, normal(144))

    def precision(rho, log_tau):
        return jnp.exp(log_tau) * gaussx.add_diagonal(-rho * adjacency, degrees)

    def model():
        rho = numpyro.sample("rho", dist.Normal())  # D − rho·W is definite for |rho| < 1.
        log_tau = numpyro.sample("log_tau", dist.Normal())
        jax.debug.callback(lambda rho: proposals.append(float(rho)), rho)
        numpyro.sample("y", MultivariateNormal(precision_operator=precision(rho, log_tau)), obs=y)

    assert "sparse" in gaussx.explain(gaussx.psd(precision(0.5, 0.0))).lower()
    draws = nuts(model, 400)
    assert (np.abs(proposals) > 1).sum() >= 10 and abs(draws["rho"]).max() < 1

    rho, log_tau = np.arange(-0.4975, 1, 0.005)[:, None], np.linspace(-1, 1, 101)
    logdet = np.array([[np.linalg.slogdet(D - r * W)[1]] for r in rho[:, 0]]) + 144 * log_tau
    distance = np.exp(log_tau) * (y @ D @ y - rho * (y @ W @ y))
    log_posterior = 0.5 * (logdet - distance - rho**2 - log_tau**2)
    assert_quadrature(draws, {"rho": rho, "log_tau": log_tau}, log_posterior)


def test_nuts_on_an_intrinsic_prior_whose_subspace_moves():
    y, cov = normal(5) + 1, gmrf.besag(GRAPH).cov_operator

    def model():
        level = numpyro.sample("level", dist.Normal())
        x = numpyro.sample("x", MultivariateNormal(level, cov))
        numpyro.sample("y", dist.Normal(x).to_event(1), obs=y)

    draws = nuts(model)
    assert_allclose((draws["x"] - draws["level"][:, None]) @ SUMS.T, 0, atol=1e-12)
    posterior = (BESAG + 1) @ np.linalg.inv(BESAG + 1 + np.eye(5))
    assert_chain(draws["x"], posterior @ y, np.diag(posterior))


def test_constrained_support():
    loc, z = normal(2, 1, 5), normal(4, 2, 3, 3)

    @jax.jit
    def check():
        law = MultivariateNormal(loc, gmrf.besag(GRAPH).cov_operator, validate_args=False)
        law = law.expand([2, 3])
        onto = dist.biject_to(law.support)
        assert onto.inverse_shape(law.shape()) == (2, 3, 3) and onto.forward_shape((3,)) == (5,)
        x = onto(z)
        slopes = jax.jacfwd(lambda z: onto(z)[0, 0])(z[0, 0, 0])
        hidden = law.mask(np.array([True, False, True])).log_prob(x.at[:, :, 1].set(jnp.nan))
        inside = law.support(law.sample(KEY))
        return x, onto.inv(x), slopes, law.log_prob(x), law.log_prob(x + 1e-4), hidden, inside

    x, back, slopes, on, off, hidden, inside = jax.device_get(check())
    assert_allclose((x - loc) @ SUMS.T, 0, atol=1e-12)
    assert_allclose(back, z)
    assert_allclose(slopes.T @ slopes, np.eye(3), atol=1e-12)
    expected = scipy.stats.multivariate_normal(cov=BESAG, allow_singular=True).logpdf(x - loc)
    assert_allclose(on, expected)
    assert_allclose(hidden, expected * [1, 0, 1])
    assert (off == -np.inf).all() and inside.all()


@pytest.mark.parametrize(
    ("loc_batch", "cov_batch", "name"),
    [((4, 1), (), "cov_operator"), ((4, 1, 1), (2, 1), "precision_operator")],
)
def test_batches(loc_batch, cov_batch, name):
    loc, K = normal(*loc_batch, 3), definite(*cov_batch)
    batch = (*np.broadcast_shapes(loc_batch, cov_batch)[:-1], 5)
    x = normal(2, *batch, 3)

    @jax.jit
    def check(matrix):
        law = MultivariateNormal(loc, **{name: matrix}).expand(batch)
        assert law.has_rsample and law.to_event(1).event_shape == (5, 3)
        return law, law.log_prob(x), law.variance, law.entropy(), law.rsample(KEY, (2000,))

    law, density, variance, entropy, draws = check(
        K if name == "cov_operator" else np.linalg.inv(K)
    )
    assert law.batch_shape == batch and draws.shape == (2000, *batch, 3)
    K, loc = np.broadcast_to(K, (*batch, 3, 3)), np.broadcast_to(loc, (*batch, 3))
    assert_allclose(law.mean, loc)
    assert_allclose(density, dense_log_prob(x, loc, K))
    assert_allclose(variance, np.linalg.diagonal(K))
    assert_allclose(entropy, 0.5 * np.linalg.slogdet(2 * np.pi * np.e * K)[1])
    joint = scipy.linalg.block_diag(*K.reshape(-1, 3, 3))  # The members are independent.
    assert_moments(np.reshape(draws, (2000, -1)), loc.ravel(), joint)


def test_vmap_gives_a_batch_in_which_one_member_can_fail():
    U, x = normal(3, 1), normal(3)

    def densities(noise):
        law = jax.vmap(lambda s: MultivariateNormal(0, gaussx.add_diagonal(U @ U.T, s)))(noise)
        assert law.batch_shape == (3,)
        return law.log_prob(x).sum(), law.log_prob(x)

    slopes, values = jax.jit(jax.grad(densities, has_aux=True))(np.array([1.0, -0.1, 2.0]))
    K = U @ U.T + np.multiply.outer([1, 2], np.eye(3))
    assert_allclose(values[::2], dense_log_prob(x, np.zeros(3), K))
    expected = 0.5 * ((np.linalg.solve(K, x) ** 2).sum(1) - np.linalg.trace(np.linalg.inv(K)))
    assert_allclose(slopes[::2], expected)
    assert np.isnan(values[1]) and np.isnan(slopes[1])


def test_plates_masks_and_scan():
    K, y, seen = definite(), normal(4, 2, 3), np.array([True, False])

    def model():
        def step(last, y):
            with numpyro.plate("series", 2):
                return numpyro.sample("y", MultivariateNormal(0.5 * last, K), obs=y), None

        scan(step, jnp.zeros((2, 3)), y)
        with numpyro.plate("a", 2), numpyro.plate("b", 4), handlers.mask(mask=seen):
            numpyro.sample("z", MultivariateNormal(1, K), obs=jnp.where(seen[:, None], y, jnp.nan))

    means = 0.5 * np.concatenate([np.zeros((1, 2, 3)), y[:-1]])
    expected = dense_log_prob(y, means, K).sum() + dense_log_prob(y[:, 0], np.ones(3), K).sum()
    assert_allclose(jax.jit(lambda: log_density(model, (), {}, {})[0])(), expected)


def test_a_plate_shares_one_factorisation():
    def density(K):
        return MultivariateNormal(normal(7, 10), K).expand([5, 7]).log_prob(normal(5, 7, 10)).sum()

    program = jax.jit(jax.grad(density)).lower(definite(n=10)).as_text()
    assert "10x10x" in program and "7x10x10x" not in program and "35x10x10x" not in program


@pytest.mark.parametrize("kind", ["ours", "dense", "low rank", "diagonal"])
def test_kl_divergence(kind):
    loc, K, mean = normal(4, 1, 3), definite(4, 1), normal(2, 3)
    U, scale = normal(2, 3, 1), np.exp(normal(3))
    S = np.diag(scale**2) + (0 if kind == "diagonal" else U @ U.mT)

    @jax.jit
    def check(mean, U, scale, S):
        other = {
            "ours": lambda: MultivariateNormal(mean, S),
            "dense": lambda: dist.MultivariateNormal(mean, S),
            "low rank": lambda: dist.LowRankMultivariateNormal(mean, U, scale**2),
            "diagonal": lambda: dist.Normal(mean, scale).to_event(1).expand([4, 2]),
        }[kind]()
        ours = MultivariateNormal(loc, K)
        return dist.kl_divergence(ours, other), dist.kl_divergence(other, ours)

    forward, backward = check(mean, U, scale, S)
    assert_allclose(forward, dense_kl(loc, K, mean, S))
    assert_allclose(backward, dense_kl(mean, S, loc, K))


def test_svi_with_an_analytic_kl_finds_the_posterior():
    K, y = definite(), normal(3)

    def prior():
        return numpyro.sample("x", MultivariateNormal(0, K))

    def model():
        numpyro.sample("y", dist.Normal(prior()).to_event(1), obs=y)

    def guide():
        L = numpyro.param("L", jnp.eye(3), constraint=dist.constraints.lower_cholesky)
        numpyro.sample("x", dist.MultivariateNormal(numpyro.param("m", jnp.zeros(3)), scale_tril=L))

    @jax.jit
    def fit():
        optimiser = numpyro.optim.Adam(lambda step: 0.1 * 0.99**step)
        svi = SVI(model, guide, optimiser, TraceMeanField_ELBO(num_particles=64))
        params = svi.run(KEY, 600, progress_bar=False).params
        return params, TraceMeanField_ELBO().loss(KEY, params, prior, guide)

    params, kl = jax.device_get(fit())
    posterior, fitted = K @ np.linalg.inv(K + np.eye(3)), params["L"] @ params["L"].T
    assert_allclose(kl, dense_kl(params["m"], fitted, 0, K))
    assert dense_kl(params["m"], fitted, posterior @ y, posterior) < 0.005


def test_an_autoguide_stays_on_the_constraints():
    def model():
        numpyro.sample("x", MultivariateNormal(1, cov))

    @jax.jit
    def check():
        guide = AutoNormal(model)
        x = handlers.seed(guide, KEY)()["x"]
        return x, Trace_ELBO().loss(KEY, {}, model, guide)

    cov = gmrf.besag(GRAPH).cov_operator
    x, loss = check()
    assert_allclose(SUMS @ x, [3, 2])
    assert np.isfinite(loss)


def test_predictive_with_and_without_centring():
    U, loc = normal(5, 1), normal(5)

    def model():
        K = gaussx.LowRankUpdate(gaussx.Kronecker(np.eye(1), np.diag(np.arange(1.0, 6))), U)
        with numpyro.plate("groups", 2):
            numpyro.sample("x", MultivariateNormal(loc, K))
            numpyro.sample("w", MultivariateNormal(loc, K))

    moved = handlers.reparam(model, {"w": NonCenteredReparam()})
    draws = jax.jit(Predictive(moved, num_samples=3000, parallel=True))(KEY)
    assert draws["w_decentered"].shape[:2] == (3000, 2)
    joint = np.kron(np.eye(4), np.diag(np.arange(1.0, 6)) + U @ U.T)
    assert_moments(np.hstack([draws["x"], draws["w"]]).reshape(3000, -1), np.tile(loc, 4), joint)


def test_a_product_of_intrinsic_priors_can_be_non_centred():
    def model():
        cov = gmrf.besag(GRAPH).cov_operator
        return numpyro.sample("x", MultivariateNormal(0, gaussx.Kronecker(cov, cov)))

    def field(z):
        moved = handlers.reparam(model, {"x": NonCenteredReparam()})
        return handlers.substitute(moved, {"x_decentered": z})()

    R = jax.jit(field)(np.eye(49))
    assert_allclose(R.T @ R, np.kron(BESAG, BESAG), atol=1e-12)


def test_kl_keeps_an_ill_conditioned_scale_tril():
    L = np.array([[1, 0], [1e3, 1e-7]])  # LLᵀ is singular once rounded.

    def kl(L):
        return dist.kl_divergence(dist.MultivariateNormal(scale_tril=L), MultivariateNormal(0, EYE))

    value, slope = jax.jit(jax.value_and_grad(kl))(L)
    assert_allclose(value, ((L**2).sum() - 2) / 2 - np.log(1e-7))
    assert_allclose(np.diag(slope), [0, -1e7], atol=1e5)


def test_float32_stays_float32():
    def results(sd, x):
        law = MultivariateNormal(0, gmrf.besag(GRAPH, sd=sd).cov_operator)
        free = MultivariateNormal(x[:2], [[2, 1], [1, 2]])
        onto, diagonal = dist.biject_to(law.support), dist.Normal(x[:2], sd).to_event(1)
        return law.log_prob(x), law.sample(KEY), onto(x[:3]), dist.kl_divergence(diagonal, free)

    shapes = jax.eval_shape(results, np.float32(1), np.ones(5, np.float32))
    assert {x.dtype.name for x in shapes} == {"float32"}


def test_operators_are_attributes():
    Q = definite()
    law = MultivariateNormal(np.zeros((2, 3)), precision_operator=Q)
    matrices = jax.jit(lambda d: (d.cov_operator.as_matrix(), d.precision_operator.as_matrix()))
    assert_allclose(matrices(law), [np.linalg.inv(Q), Q])


def reparametrised(reparam, law):
    return handlers.reparam(lambda: numpyro.sample("x", law), {"x": reparam})()


MISTAKES = {
    "exactly one": lambda: MultivariateNormal(0, EYE, EYE),
    "pass its `loc`": lambda: MultivariateNormal(gaussx.MultivariateNormal(0, EYE)),
    "`precision_operator` must be square": lambda: MultivariateNormal(0, None, np.ones((2, 3))),
    "`loc` must have shape": lambda: MultivariateNormal(np.zeros(3), EYE),
    "invalid loc": lambda: MultivariateNormal([0, np.nan], EYE),
    "must be positive definite": lambda: MultivariateNormal(0, -EYE, validate_args=True),
    "do not broadcast": lambda: MultivariateNormal(np.zeros((3, 2)), [EYE, EYE]),
    "Cannot expand": lambda: MultivariateNormal(EYE, EYE).expand([1]),
    "`value` must have shape": lambda: MultivariateNormal(0, EYE).log_prob([1.0]),
    "needs a key": lambda: MultivariateNormal(0, EYE).sample(None),
    "event shapes": lambda: dist.kl_divergence(
        MultivariateNormal(0, EYE), MultivariateNormal(0, np.eye(3))
    ),
    "use gaussx.numpyro.NonCenteredReparam": lambda: reparametrised(
        LocScaleReparam(0), MultivariateNormal(0, EYE)
    ),
    "'x' is a Normal": lambda: reparametrised(NonCenteredReparam(), dist.Normal()),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with pytest.raises((ValueError, TypeError, AttributeError), match=message):
        MISTAKES[message]()


def test_other_laws_leave_the_kl_to_sampling():
    with pytest.raises(NotImplementedError):
        dist.kl_divergence(dist.Laplace().expand([2]).to_event(1), MultivariateNormal(0, EYE))


def test_a_missing_numpyro_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "numpyro", None)
    monkeypatch.delitem(sys.modules, "gaussx.numpyro")
    with pytest.raises(ImportError, match="`numpyro` extra"):
        importlib.import_module("gaussx.numpyro")
