"""Observation models against SciPy, mpmath and dense derivatives."""

import equinox as eqx
import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pandas as pd
import pytest
from jax import lax
from jax.experimental.sparse import BCOO
from numpy.testing import assert_allclose
from scipy import sparse, special, stats

from gaussx import BlockTriDiag
from gaussx import observations as obs
from gaussx._operators.dense import Dense
from gaussx._operators.diagonal import Diagonal
from gaussx._operators.low_rank import Outer
from gaussx._operators.sparse import Sparse
from gaussx.observations import AutoDiffObservationModel as AutoDiff
from gaussx.observations import CompositeObservationModel as Composite
from gaussx.observations import ExponentialFamily as Family
from gaussx.observations import LinearlyTransformedObservationModel as Transformed
from gaussx.observations import NonlinearLeastSquaresModel as LeastSquares

NORMAL, POISSON = Family(obs.Normal), Family(obs.Poisson)
LINKS = [
    (obs.IdentityLink(), lambda eta: eta, [0.2, 0.5, 0.9]),
    (obs.LogLink(), mp.exp, [-2.0, -1.0, -0.1]),
    (obs.LogitLink(), lambda eta: 1 / (1 + mp.exp(-eta)), [-2.0, 0.0, 3.0]),
]
LAWS = {  # Data, hyperparameters, and SciPy's law at the mean m.
    obs.Normal: ([0.3, -1, 2], {"sigma": 0.7}, lambda m: stats.norm(m, 0.7)),
    obs.StudentT: ([0.3, -1, 9], {"sigma": 0.7, "nu": 9}, lambda m: stats.t(9, m, 0.7)),
    obs.Gamma: ([0.1, 1, 4], {"phi": 2.5}, lambda m: stats.gamma(2.5, scale=m / 2.5)),
    obs.Poisson: ([0, 1, 14], {"exposure": 3}, lambda m: stats.poisson(3 * m)),
    obs.NegativeBinomial: ([0, 1, 14], {"r": 2.5}, lambda m: stats.nbinom(2.5, 2.5 / (2.5 + m))),
    obs.Bernoulli: ([0, 1, 1], {}, stats.bernoulli),
    obs.Binomial: ([0, 5, 12], {"trials": 12}, lambda m: stats.binom(12, m)),
}


def exact(family, y, m, sigma=1, nu=1, phi=1, exposure=1, r=1, trials=1):
    """The textbook log-density, in mpmath."""
    y, sigma, nu, phi, r, n = (mp.mpf(float(v)) for v in (y, sigma, nu, phi, r, trials))
    G, log, m = mp.loggamma, mp.log, m * exposure
    if family is obs.Normal:
        return -(((y - m) / sigma) ** 2) / 2 - log(2 * mp.pi * sigma**2) / 2
    if family is obs.StudentT:
        tail = (nu + 1) / 2 * log(1 + ((y - m) / sigma) ** 2 / nu)
        return G((nu + 1) / 2) - G(nu / 2) - log(mp.pi * nu * sigma**2) / 2 - tail
    if family is obs.Gamma:
        return phi * log(phi * y / m) - phi * y / m - log(y) - G(phi)
    if family is obs.Poisson:
        return y * log(m) - m - G(y + 1)
    if family is obs.NegativeBinomial:
        return G(y + r) - G(r) - G(y + 1) + y * log(m / (m + r)) + r * log(r / (m + r))
    return G(n + 1) - G(y + 1) - G(n - y + 1) + y * log(m) + (n - y) * log(1 - m)


def bind(family, link, y, values):
    values = dict(values)
    y = obs.BinomialObservations(y, values.pop("trials")) if family is obs.Binomial else y
    return Family(family, link)(y, **values)


def orders(x, lik, count):
    """Each term, and its first `count` derivatives."""
    fns = [lik.pointwise_loglik, lik.loggrad, lambda x: lik.loghessian(x).main_diagonal()]
    while len(fns) <= count:
        fns.append(lambda x, f=fns[-1]: jax.jvp(f, (x,), (jnp.ones_like(x),))[1])
    return jnp.stack([f(x) for f in fns])


def exact_orders(family, mean, x, y, values, count):
    with mp.workdps(80):
        terms = [lambda e, v=v: exact(family, v, mean(e), **values) for v in y]
        rows = [list(mp.diffs(f, mp.mpf(float(e)), count)) for f, e in zip(terms, x, strict=True)]
    return np.array(rows, float).T


@jax.jit
def evaluate(x, lik):
    ops = lik.loghessian(x), lik.true_hessian(x), lik.curvature(x)
    return lik.loglik(x), lik.loggrad(x), *(op.as_matrix() for op in ops)


def check(lik, reference, x, structure):
    """Value, gradient and Hessians against dense derivatives of `reference`."""
    value, gradient, hessian, true, curvature = evaluate(x, lik)
    want = jax.jit(lambda x: (*jax.value_and_grad(reference)(x), jax.hessian(reference)(x)))(x)
    for got, expected in zip((value, gradient, true), want, strict=True):
        assert_allclose(got, expected, rtol=1e-10, atol=1e-11)
    assert np.linalg.eigvalsh(curvature).min() > -1e-10
    assert not lik.concave or np.allclose(curvature, -true)
    assert isinstance(jax.eval_shape(obs.loghessian, x, lik), structure)
    return hessian


@pytest.mark.parametrize("family", LAWS)
def test_every_link_to_fourth_order(family):
    y, values, law = LAWS[family]
    for link, mean, x in LINKS:
        lik = bind(family, link, y, values)
        got, gradient, curvature = jax.jit(
            lambda x, lik: (
                orders(x, lik, 4),
                jax.grad(lik.loglik)(x),
                lik.curvature(x).main_diagonal(),
            )
        )(np.array(x), lik)
        assert_allclose(got, exact_orders(family, mean, x, y, values, 4), rtol=1e-9, atol=1e-11)
        frozen = law(np.array([float(mean(e)) for e in x]))
        assert_allclose(got[0], (getattr(frozen, "logpmf", None) or frozen.logpdf)(y), rtol=1e-11)
        assert_allclose(gradient, got[1], atol=1e-11)
        assert curvature.min() >= 0
        assert not lik.concave or np.allclose(curvature, -got[2])
        assert lik.quadratic == (family is obs.Normal and isinstance(link, obs.IdentityLink))


@pytest.mark.parametrize(
    ("family", "x", "y", "values"),
    [
        (obs.Poisson, [np.log(1e6), -80, 60, -30], [1e6, 3, 0, 0], {}),
        (obs.Bernoulli, [30, -30, 30, -30], [0, 0, 1, 1], {}),
        (obs.Binomial, [0, -13, 30, -30], [5e5, 2, 1e6, 7], {"trials": 1e6}),
        (obs.NegativeBinomial, [np.log(1e6), 1, 80, -60], [1e6, 3, 5, 0], {"r": 1e6}),
        (obs.Gamma, [0, 20, 80, -20], [1, 3, 5, 1], {"phi": 1e6}),
        (obs.StudentT, [0, 1, 1e6, 1e25], [0.5, 3, 5, 1], {"nu": 1e6, "sigma": 1}),
    ],
)
def test_extremes_in_float32(family, x, y, values):
    x, y = np.float32(x), np.float32(y)
    lik = bind(family, None, y, values)
    mean = next(m for link, m, _ in LINKS if link == lik.family.link)
    got, want = (
        jax.jit(orders, static_argnums=2)(x, lik, 3),
        exact_orders(family, mean, x, y, values, 3),
    )
    assert got.dtype == np.float32
    assert_allclose(got[0], want[0], rtol=1e-5)
    # A rounded predictor moves each derivative by its rounding times the next one.
    slack = 2e-7 * np.maximum(abs(x), 1) * abs(want[2]) + 1e-37
    assert (abs(got[1:] - want[1:]) <= 2e-5 * abs(want[1:]) + slack).all(), (got, want)


@pytest.mark.parametrize(
    ("family", "name"), [(obs.NegativeBinomial, "r"), (obs.Gamma, "phi"), (obs.StudentT, "nu")]
)
def test_hyperparameter_derivatives(family, name):
    (y, values, _), at = LAWS[family], np.array([0.3, 10.0, 20.0, 1e4])
    mean = mp.mpf(0.5) if family is obs.StudentT else mp.exp(0.5)

    def ours(v):
        return obs.loglik(jnp.full(3, 0.5), Family(family)(y, **values | {name: v}))

    got = jax.jit(jax.vmap(jax.value_and_grad(jax.grad(ours))))(at)
    with mp.workdps(40):
        h = 2.0**-14
        f = [
            [sum(exact(family, v, mean, **values | {name: a + k * h}) for v in y) for a in at]
            for k in (-1, 0, 1)
        ]
        low, mid, high = np.array(f)
        want = np.array([(high - low) / (2 * h), (high - 2 * mid + low) / h**2], float)
    assert_allclose(got, want, rtol=1e-6)


def test_traps():
    lik = Family(obs.Bernoulli)([0])
    assert (obs.loglik([800], lik), obs.loggrad([800], lik)[0]) == (-800, -1)
    assert_allclose(obs.loglik(np.log(np.float32([1e6])), POISSON([10**6])), -7.82669, rtol=1e-6)
    mixed = Transformed(NORMAL, [[1, 1]])([0.3], sigma=1)
    assert_allclose(obs.loghessian([0, 0], mixed).as_matrix(), -np.ones((2, 2)))
    twice = Family(obs.Normal, indices=[1, 1])(pd.Series([1, 2]), sigma=1)
    assert_allclose(obs.loggrad([0, 0], twice), [0, 3])
    assert_allclose(obs.loghessian([0, 0], twice).values, [0, -2])
    model = AutoDiff(lambda x, w: w * x[0] * x[5] - x @ x, 6, "w")
    assert len(obs.loghessian(np.ones(6), model(w=0.0)).pattern) == 8
    assert obs.loghessian(np.ones(6), model(w=2.0)).as_matrix()[0, 5] == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Family(obs.Bernoulli)([0, -1]), "`y` must be 0 or 1.*-1 at index 1"),
        (lambda: Family(obs.Binomial)(obs.BinomialObservations([3], 2)), "at most `trials`"),
        (lambda: Family(obs.Binomial)([3]), "BinomialObservations"),
        (lambda: Family(obs.Poisson()), r"Pass its class: ExponentialFamily\(Poisson\)"),
        (lambda: Family(obs.Gamma)([0], phi=1), "`y` must be positive"),
        (lambda: jax.jit(lambda s: NORMAL([np.nan], sigma=s))(1.0), "mask="),
        (lambda: NORMAL([1], sigma=0), "`sigma` must be positive"),
        (lambda: NORMAL([1], sigma=[1, 2]), "`sigma` must have shape"),
        (lambda: NORMAL([1], sd=1), "Unknown hyperparameter `sd`. Missing hyperparameter `sigma`"),
        (lambda: POISSON([0.5]), "whole number"),
        (lambda: POISSON([1], exposure=0), "`exposure` is 0"),
        (lambda: obs.loglik([0, 0], POISSON([1])), "`x` must have shape"),
        (lambda: obs.loglik([0], POISSON), "Call a model"),
        (lambda: obs.loglik([0], Family(obs.Poisson, indices=[1])([1])), "`indices` holds 1"),
        (lambda: Transformed(POISSON, np.eye(2))([1]), "`A` has 2 rows"),
        (lambda: Composite(NORMAL, NORMAL)(([1], [1]), sigma=1), "sigma_0, sigma_1"),
        (lambda: Composite(POISSON, POISSON)(([1], [1, 2])), "share one latent"),
        (lambda: LeastSquares(jnp.sin, 2)([1], sigma=1), "`y` must have shape"),
        (lambda: AutoDiff(jnp.sin, 2, sparsity=np.eye(3))(), "`sparsity` must have shape"),
        (lambda: AutoDiff(lambda x: x.sum() ** 2, 20_000)(), "may be dense"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_traced_mistakes_give_nan_for_that_member_alone():
    def value(x, r, y, at):
        model = Family(obs.NegativeBinomial, obs.IdentityLink(), indices=at[None])
        return obs.loglik(x[None], model(y[None], r=r))

    rows = np.array([[1, 1, 1, 0], [-1, 1, 0, 0], [1, -1, 1, 0], [1, 1, -1, 0], [1, 1, 1, 1.0]])
    got = jax.jit(jax.vmap(jax.value_and_grad(value, (0, 1))))(*rows.T[:3], rows[:, 3].astype(int))
    assert (np.isnan(jax.tree.leaves(got)) == [False, True, True, True, True]).all()


def test_masked_values_reach_nothing():
    def value(x, r, exposure, y, mask):
        model = Family(obs.NegativeBinomial, obs.IdentityLink())
        lik = model(y, r=r, exposure=exposure, mask=mask)
        return lik.loglik(x) + lik.loghessian(x).main_diagonal().sum()

    f, keep = jax.jit(jax.value_and_grad(value, (0, 1, 2))), np.array([True, False])
    dirty = f(np.array([2.0, -1]), 3.0, np.array([2, np.nan]), np.array([4, np.nan]), keep)
    empty = f(np.array([2.0, 1]), 3.0, np.array([2, 0.0]), np.array([4, 0.0]), keep | True)
    assert_allclose(np.hstack([dirty[0], *dirty[1]])[:-1], np.hstack([empty[0], *empty[1]])[:-1])
    assert dirty[1][2][1] == 0


@pytest.mark.parametrize("family", LAWS)
def test_conditional_distribution(family):
    (y, values, law), x = LAWS[family], np.array([-1, 0.5, 18 if family is obs.Poisson else 2])
    model = Family(family)
    want = law(np.asarray(model.link.mean(x)))
    got = obs.conditional_distribution(model, x, **values)
    assert_allclose([got.mean, got.variance], [want.mean(), want.var()])
    density = getattr(want, "logpmf", None) or want.logpdf
    assert_allclose(got.log_prob([y, y]), density(y).sum())
    z = (np.asarray(got.sample(jax.random.key(0), (8000,))) - want.mean()) / want.std()
    assert abs(z.mean(0)).max() < 0.05 and abs(z.var(0) - 1).max() < 0.12


RNG = np.random.default_rng(0)
X, DESIGN = RNG.normal(size=12) / 3, sparse.eye_array(11, 12) - sparse.eye_array(11, 12, k=1) / 2
COUNTS = RNG.poisson(2, 11)


@pytest.mark.parametrize(
    ("A", "structure"),
    [(DESIGN, Sparse), (DESIGN.toarray(), Dense), (DESIGN.toarray()[:3], Outer)],
)
def test_transformed(A, structure):
    M = sparse.coo_array(A).toarray()
    y = COUNTS[: len(M)]
    lik = Transformed(POISSON, A, 0.2)(y)
    check(
        lik, lambda x: jax.scipy.stats.poisson.logpmf(y, jnp.exp(M @ x + 0.2)).sum(), X, structure
    )
    B, offset = jax.jit(lambda lik: lik.predictor(12))(lik)
    assert_allclose(B @ X + offset, M @ X + 0.2)
    assert lik.concave and not lik.quadratic and lik.initial(12) is None


def test_composite():
    direct = Family(obs.StudentT, indices=[3, 3, 0])
    model, y = Composite(Transformed(NORMAL, DESIGN, 1.0), direct), np.array([5.0, np.nan, 0])
    values = {"sigma_0": 0.5, "sigma_1": 2.0, "nu": 3.0}
    lik = model((COUNTS, y), mask=(None, ~np.isnan(y)), **values)

    def reference(x):
        first = jax.scipy.stats.norm.logpdf(COUNTS, DESIGN.toarray() @ x + 1, 0.5).sum()
        return first + jax.scipy.stats.t.logpdf(y[::2], 3, x[np.array([3, 0])], 2).sum()

    check(lik, reference, X, Sparse)
    A, offset = jax.jit(lambda lik: lik.predictor(12))(lik)
    assert isinstance(A, Sparse) and not lik.concave
    assert_allclose(A @ X + offset, np.r_[DESIGN @ X + 1, X[[3, 3, 0]]])
    assert_allclose(obs.conditional_distribution(model, X, **values).mean[1], X[[3, 3, 0]])
    assert len(set(Composite(Composite(NORMAL, NORMAL), NORMAL, NORMAL).hyperparams)) == 4


def test_initial_is_inside_every_domain():
    counts = Transformed(Family(obs.Poisson, obs.IdentityLink()), DESIGN, -3.0)
    lik = Composite(counts, Family(obs.Bernoulli, obs.LogLink(), indices=[0]))((COUNTS, [1]))
    value = jax.jit(lambda lik: (lik.loglik(jnp.zeros(12)), lik.loglik(lik.initial(12))))(lik)
    assert np.isnan(value[0]) and np.isfinite(value[1])


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvp(lambda x, t: (jnp.round(x[0]), jnp.roll(t[0], 1)))
IDX, STORED = np.array([0, 5, 5, 11]), BCOO.from_scipy_sparse(DESIGN)
PROGRAMS = {  # A function of x, and the number of entries in its Jacobian's pattern.
    "stencil": (lambda x: jnp.diff(x.reshape(3, 4).T, axis=1).ravel() ** 2, 16),
    "gather": (lambda x: x[IDX] * x[::-1][jnp.arange(4) * 2], 8),
    "scatter": (lambda x: jax.ops.segment_sum(jnp.exp(x[:4]), IDX, 12).at[1].set(x[7]), 5),
    "intercept": (lambda x: jax.nn.softplus(x[0] + x[1:]), 22),
    "batched": (lambda x: jnp.einsum("bi,bj->jb", x.reshape(6, 2), x.reshape(6, 2)).ravel(), 24),
    "convolve": (lambda x: jnp.convolve(x, jnp.array([1.0, 0, 2]), "valid"), 30),
    "cond": (lambda x: lax.cond(x[0] > 9, lambda: x[:3] ** 2, lambda: jnp.sin(x[3:6])), 6),
    "remat": (jax.checkpoint(lambda x: jnp.hstack(jnp.split(jnp.tanh(x), 2)[::-1])), 12),
    "cumsum": (lambda x: jnp.cumsum(x.reshape(4, 3), 1).ravel(), 36),
    "custom rule": (straight_through, 12),
    "bcoo": (lambda x: STORED @ x, 22),
    "operator": (lambda x: BlockTriDiag(np.ones((6, 2, 2)), np.ones((5, 2, 2))) @ x**2, 64),
    "unknown": (lambda x: jnp.r_[jnp.fft.fft(x[:3]).real, x[3:]], 18),
    "moving index": (lambda x: jnp.r_[jnp.sort(x[:4]), x[4:]], 24),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_detected_patterns(name):
    f, entries = PROGRAMS[name]
    value, J = jax.jit(lambda x: (f(x), jax.jacfwd(f)(x)))(X)
    lik = LeastSquares(f, 12)(np.ones(len(value)), sigma=0.5)
    assert len(lik.f.program.jacobian.pattern) == entries
    assert_allclose(jax.jit(lambda: lik.loghessian(X).as_matrix())(), -4 * J.T @ J, atol=1e-12)


@pytest.mark.parametrize(
    ("fn", "structure"),
    [
        (jnp.sin, Diagonal),
        (PROGRAMS["intercept"][0], Sparse),
        (lambda x: jnp.cos(PROGRAMS["gather"][0](x)).sum() + jnp.sin(jnp.diff(x)).sum(), Sparse),
        (jax.nn.logsumexp, Dense),
    ],
)
def test_autodiff(fn, structure):
    check(AutoDiff(fn, 12)(), lambda x: fn(x).sum(), X, structure)


def test_least_squares_true_hessian():
    def f(x):
        return jnp.exp(x[1:] * x[:-1])

    lik = LeastSquares(f, 12, sparsity=DESIGN)(COUNTS, sigma=0.5)
    check(lik, lambda x: jax.scipy.stats.norm.logpdf(COUNTS, f(x), 0.5).sum(), X, Sparse)


class Curve(eqx.Module):
    weights: jax.Array

    def __call__(self, x):
        return self.weights * x**3


def test_closed_over_arrays_get_gradients():
    def trace(w):
        liks = AutoDiff(lambda x: w * x**3, 12)(), AutoDiff(Curve(w), 12)()
        return sum(obs.loghessian(X, lik).values.sum() for lik in liks)

    with jax.checking_leaks():
        assert_allclose(jax.jit(jax.grad(trace))(np.zeros(12)), 12 * X)
    model = AutoDiff(Curve(jnp.ones(12)), 12)
    gradient = jax.jit(jax.grad(lambda model: obs.loglik(X, model())))(model)
    assert_allclose(gradient.fn.arrays.weights, X**3)


def test_new_values_do_not_recompile_and_float32_stays():
    model = Composite(
        Family(obs.Poisson, indices=IDX),
        AutoDiff(lambda x, y, w: -w * (x - y) ** 4, 12, ["w"]),
        LeastSquares(jnp.sin, 12),
    )
    traces, x = [], np.float32(X)
    run = jax.jit(lambda lik: traces.append(1) or (lik.loglik(x), lik.curvature(x).main_diagonal()))
    for k in (1, 2):
        results = run(model((IDX * k, x * k, x + k), w=0.5 * k, sigma=0.1 * k))
    assert len(traces) == 1 and {r.dtype for r in results} == {np.dtype("float32")}


def test_a_large_band_with_an_intercept():
    n = 100_000
    lik = AutoDiff(lambda x: -jnp.logaddexp(0, x[0] + jnp.diff(x[1:])), n)()
    assert lik.fn.program.hessian.colours.max() == 3
    H = obs.loghessian(np.zeros(n), lik)
    assert len(H.pattern) == 5 * n - 6
    assert_allclose(H.values[0], -(n - 2) * special.expit(0) ** 2)


def test_a_mutable_array_counts_as_dense():
    def f(x):
        ref = jax.new_ref(jnp.zeros(20))
        ref[...] = x[::-1]
        return ref[...] + x

    lik = obs.NonlinearLeastSquaresModel(f, 20)(np.zeros(20), sigma=1.0)
    expected = -2 * (np.eye(20) + np.eye(20)[::-1])
    np.testing.assert_allclose(obs.loghessian(np.zeros(20), lik).as_matrix(), expected)


def test_labels_are_not_taken_for_numbers():
    model = Family(obs.Poisson, indices=pd.Categorical(["a", None, "b"]).codes)
    with pytest.raises(ValueError, match="negative at row 1"):
        model([1, 50, 1])
    assert_allclose(obs.loggrad(np.zeros(2), model([1, 50, 3], mask=[True, False, True])), [0, 2])
    with pytest.raises(TypeError, match="holds text"):
        Family(obs.Poisson, indices=pd.Series(["10", "20"], dtype="category"))
