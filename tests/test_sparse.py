"""Sparse operators and their factorisation, against dense algebra and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp
import scipy.sparse.linalg
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from jax.experimental.sparse import BCOO, BCSR
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal

import gaussx as gx
from gaussx._factor.sparse import factor, plan
from gaussx._factor.sparse.tree import find_fronts, find_supernodes

MVN = gx.MultivariateNormal


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def path(n):
    return sp.diags_array([1.0, 1.0], offsets=[-1, 1], shape=(n, n))


def grid(*sizes):
    return path(sizes[0]) if len(sizes) == 1 else sp.kronsum(grid(*sizes[1:]), path(sizes[0]))


def precision(adjacency, ridge=0.3):
    weights = sp.triu(adjacency, 1).tocsr().astype(float)
    weights.data = np.random.default_rng(0).uniform(0.5, 2, weights.nnz)
    weights = weights + weights.T
    return (sp.diags_array(weights.sum(1) + ridge) - weights).tocsr()


def design(m, n):
    rows, first = np.repeat(np.arange(m), 2), np.random.default_rng(m).integers(0, n - 3, m)
    return sp.csr_array((normal(2 * m), (rows, np.c_[first, first + 3].ravel())), (m, n))


def with_dense_rows(adjacency):
    border = np.ones((adjacency.shape[0], 2))
    return sp.block_array([[adjacency, border], [border.T, None]])


GRAPHS = {
    "chain": path(700),
    "cube": grid(8, 8, 9),
    "dense rows": with_dense_rows(grid(20, 21)),
    "islands and components": sp.block_diag([grid(9, 11), sp.csr_array((150, 150)), path(40)]),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_graphs_match_dense_algebra(name):
    Q = precision(GRAPHS[name])
    op, b, inverse = gx.Sparse.from_scipy(Q), normal(Q.shape[0], 2), np.linalg.inv(Q.toarray())

    @jax.jit
    def run(op):
        return gx.solve(gx.psd(op), b), jax.value_and_grad(lambda op: gx.logdet(gx.psd(op)))(op)

    x, (logdet, gradient) = run(op)
    assert "sparse Cholesky" in gx.explain(gx.psd(op))
    assert_allclose(x, inverse @ b, atol=1e-12)
    assert_allclose(logdet, -np.linalg.slogdet(inverse)[1], rtol=1e-12)
    assert_allclose(gradient.values, inverse[op.pattern.rows, op.pattern.columns], atol=1e-13)


@settings(derandomize=True, phases=[Phase.generate], deadline=None, max_examples=25)
@given(st.integers(1, 120), st.floats(0, 0.1), st.integers(0, 99))
def test_fronts_hold_the_whole_factor(n, density, seed):
    edges = sp.random_array((n, n), density=density, rng=seed)
    Q = precision(edges + edges.T)
    pattern = gx.Sparse.from_scipy(Q).pattern
    nodes = find_supernodes(pattern)
    fronts = find_fronts(pattern, nodes)
    stored = np.zeros(fronts.shape, bool)
    stored[fronts.rows, fronts.columns] = True
    L = np.linalg.cholesky(Q.toarray()[nodes.order][:, nodes.order])
    assert not L.T[~np.repeat(stored, nodes.widths, 0)].any()


def test_every_derivative_through_the_sweeps(monkeypatch):
    """Small panels of two shapes, so that padding, batches and cut supernodes all occur."""
    monkeypatch.setattr(factor, "DENSE_UP_TO", 0)
    monkeypatch.setattr(
        plan, "_choose_shapes", lambda nodes: (np.full(len(nodes.widths), 5), nodes.heights > 7)
    )
    op = gx.Sparse.from_scipy(precision(grid(7, 9)))
    v, b, key = 0.1 * normal(len(op.values)), normal(63), jax.random.key(0)

    def values(t, wrap):
        Q = wrap(op.with_values(op.values * (1 + t * v)))
        return gx.log_marginal_likelihood(0, Q, b) + gx.diag_inv(Q) @ b

    def draw(t):
        return MVN.from_precision(0, op.with_values(op.values * (1 + t * v))).sample(key) @ b

    def derivatives(f):
        def scanned(t):
            return jax.lax.scan(lambda t, _: (t, f(t)), t, length=1)[1][0]

        both = jax.vmap(lambda t: jnp.array(jax.jvp(jax.value_and_grad(scanned), (t,), (1.0,))))
        return jax.jit(both)(jnp.array([-1e-4, 0, 1e-4])).reshape(3, 4)

    dense = derivatives(lambda t: values(t, lambda op: op.as_matrix()))
    assert_allclose(derivatives(lambda t: values(t, lambda op: op)), dense, rtol=1e-10)
    (before, at, after) = derivatives(draw)
    slopes = (after - before) / 2e-4
    assert_allclose(at[1:], [slopes[0], slopes[0], slopes[1]], rtol=1e-6)


Q = precision(grid(13, 14))
N = Q.shape[0]


def test_samples_have_the_right_covariance():
    key = jax.random.key(0)
    draws = MVN.from_precision(0, Q).sample(key, 300)
    white = jax.random.normal(key, (300, N))
    root = np.linalg.lstsq(white, draws)[0]
    assert_allclose(root.T @ root, np.linalg.inv(Q.toarray()), atol=1e-12)


def test_one_indefinite_batch_member_alone_is_nan():
    def logp(shift):
        return gx.log_marginal_likelihood(0, gx.add_diagonal(Q.astype("f4"), shift), y)

    y = normal(N).astype("f4")
    value, slope = jax.jit(jax.vmap(jax.value_and_grad(logp)))(jnp.array([0, -0.5], "f4"))
    assert value.dtype == slope.dtype == "f4"
    assert_allclose(value[0], multivariate_normal.logpdf(y, cov=Q.toarray()), rtol=1e-5)
    assert np.isfinite(slope[0]) and np.isnan(value[1]) and np.isnan(slope[1])


@pytest.mark.parametrize(
    "form", ["coo", "csc", "dia", "dok", "lil", "bsr", "BCOO", "BCSR", "coordinates"]
)
def test_every_form_gives_one_pattern(form):
    M = sp.coo_array(([1, 2, 3, 4], ([2, 0, 2, 1], [0, 1, 0, 1])), (3, 2))
    if form == "coordinates":
        op = gx.Sparse((list(M.row), M.col), [1, 2, 3, 4], (3, 2))
    elif form == "BCOO":  # Its last entry is padding.
        op = gx.Sparse.from_bcoo(
            BCOO((np.r_[M.data, 9], np.r_[np.c_[M.coords], [[3, 2]]]), shape=(3, 2))
        )
    elif form == "BCSR":
        op = gx.BlockDiag(BCSR.from_scipy_sparse(M.tocsr())).blocks[0]
    else:
        op = gx.Sparse.from_scipy(M.asformat(form))
    assert_allclose(op.as_matrix(), [[0, 2], [0, 4], [4, 0]])
    assert form == "bsr" or op.pattern == gx.Sparse.from_scipy(M.tocsr()).pattern


def test_an_equal_pattern_is_traced_once():
    traces = []
    total = jax.jit(lambda op: traces.append(op) or op.values.sum())
    for M in Q, 2 * Q.tocsc():
        assert_allclose(total(gx.Sparse.from_scipy(M)), M.sum())
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: gx.factorize(sp.triu(Q)), "only its upper triangle"),
        (lambda: MVN.from_precision(0, gx.add_diagonal(sp.tril(Q), 1)).variance, "lower triangle"),
        (lambda: MVN.from_precision(0, sp.triu(Q)).update(design(2, N), [1, 1], 1), "triangle"),
        (lambda: gx.factorize(gx.gmrf.random_walk(4).cov_operator), "constrained covariance"),
        (lambda: gx.Sparse(([0, 3], [0, 1]), [1, 2], (3, 3)), "`rows` holds 3"),
        (lambda: gx.Sparse(([0.0], [0.0]), [1]), "must hold integers"),
        (lambda: gx.Sparse(([0, 1], [0, 1]), [1]), r"`values` must have shape \(2,\)"),
        (lambda: jax.jit(lambda i: gx.Sparse((i, i), [1]))(jnp.zeros(1, int)), "cannot be traced"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()


def test_too_much_fill_is_refused(monkeypatch):
    monkeypatch.setattr(plan, "STORAGE_LIMIT", 10**5)
    with pytest.raises(ValueError, match=r"would store [\d,]+ numbers"):
        gx.factorize(precision(grid(12, 12, 12)))


def test_expressions_stay_sparse():
    S, A = gx.Sparse.from_scipy(precision(path(9000))), gx.Sparse.from_scipy(design(50, 9000))
    T, chain = precision(path(2)), gx.BlockTriDiag(np.ones((4500, 2, 2)), np.ones((4499, 2, 2)))
    halves = gx.Sparse.from_scipy(precision(path(4500)))
    expressions = [
        2.0 * S + A.T @ gx.add_diagonal(0 * A @ A.T, np.ones(50)) @ A,
        gx.add_diagonal(gx.Kronecker(T.toarray(), halves), np.ones(9000)),
        gx.KroneckerSum(halves, T) + S @ S + chain,
        gx.Block([[halves, 0.1 * halves], [0.1 * halves, halves]]),
        gx.BlockDiag(halves, halves) + S + gx.BlockDiag.stacked(np.ones((3000, 3, 3))),
    ]
    x = normal(9000, 1)
    for op in expressions:
        assert gx.explain(gx.psd(op)).startswith("n = 9,000: sparse Cholesky")
        both = jax.jit(lambda op: (gx.factorize(op) @ x, op @ x))(op)
        assert_allclose(*both, atol=1e-11)


def dense_posterior(K, A, y, noise):
    S = A @ K @ A.T + np.diag(noise)
    gain = np.linalg.solve(S, A @ K).T
    return gain @ y, K - gain @ A @ K, multivariate_normal.logpdf(y, cov=S)


@pytest.mark.parametrize("intrinsic", [False, True])
def test_a_latent_field_with_fixed_effects(intrinsic):
    P = precision(sp.block_diag([grid(10, 11), [[0]], path(40)]), 0 if intrinsic else 0.3)
    sums = scipy.linalg.block_diag(*(np.ones(n) for n in (110, 1, 40)))
    A = sp.hstack([design(600, 151), np.ones((600, 1))]).tocsr()
    y, noise, seen = normal(600), np.linspace(0.1, 1, 600), np.arange(600) % 7 > 0

    @jax.jit
    def run(P, A, seen):
        field = MVN.from_precision(0, P)
        field = field.constrain(sums, 0) if intrinsic else field
        prior = MVN(0, gx.BlockDiag(field.cov_operator, [[4.0]]))
        posterior, data = prior.update(A, y, noise), prior.predict(A, noise)
        return (
            posterior.mean,
            posterior.predict(A).variance,
            gx.log_marginal_likelihood(0, data.cov_operator, y, mask=seen),
            gx.kl_divergence(posterior, prior),
        )

    K = scipy.linalg.block_diag(np.linalg.pinv(P.toarray(), 1e-10), 4)
    mean, cov, _ = dense_posterior(K, A.toarray(), y, noise)
    logp = dense_posterior(K, A.toarray()[seen], y[seen], noise[seen])[2]
    B = scipy.linalg.orth(K, 1e-10)
    ratio = np.linalg.solve(B.T @ K @ B, B.T @ cov @ B)
    kl = (
        ratio.trace()
        - len(ratio)
        - np.linalg.slogdet(ratio)[1]
        + mean @ np.linalg.pinv(K, 1e-10) @ mean
    )
    expected = mean, np.diag(A @ cov @ A.T), logp, kl / 2
    for got, want in zip(run(*map(gx.Sparse.from_scipy, (P, A)), seen), expected, strict=True):
        assert_allclose(got, want, rtol=1e-9, atol=1e-11)


def test_constraints_on_a_singular_precision():
    P, A = precision(path(6), 0).toarray(), np.array([[1.0, 2, 1, 0, 1, 1], [0, 1, 0, 0, 0, -1]])
    basis, loc, key = scipy.linalg.null_space(A), normal(6), jax.random.key(0)
    mean = np.linalg.solve(np.block([[P, A.T], [A, np.zeros((2, 2))]]), np.r_[P @ loc, 1, 2])[:6]
    reduced = multivariate_normal(cov=np.linalg.inv(basis.T @ P @ basis))

    @jax.jit
    def run(scale):
        p = MVN.from_precision(loc, scale * P).constrain(A[:1], 1).constrain(A[1:], 2)
        return p.log_prob(loc), (p.mean, p.cov_operator.as_matrix(), p.entropy(), p.sample(key, 3))

    (logp, (*moments, entropy, draws)), slope = jax.value_and_grad(run, has_aux=True)(1.0)
    z = basis.T @ (loc - mean)
    assert_allclose(moments[0], mean, rtol=1e-12)
    assert_allclose(moments[1], basis @ reduced.cov @ basis.T, atol=1e-13)
    assert_allclose([logp, entropy], [reduced.logpdf(z), reduced.entropy()], rtol=1e-12)
    assert_allclose(slope, 2 - z @ np.linalg.solve(reduced.cov, z) / 2, rtol=1e-12)
    assert_allclose(draws @ A.T, [[1, 2]] * 3, rtol=1e-12)


def test_laws_derived_from_an_intrinsic_prior():
    walk = gx.gmrf.random_walk

    @jax.jit
    def run(sd):
        given = walk(6, sd=sd).condition([0], [0.3])
        both = MVN(0, gx.Kronecker(walk(3, sd=sd).cov_operator, walk(4).cov_operator))
        singular = walk(6, sd=sd).marginal(np.arange(6)[::-1]).log_prob(np.zeros(6))
        return given.mean, given.log_prob(given.mean), both.entropy(), singular

    K3, K4, K = (
        np.linalg.pinv((sp.diags_array(path(n).sum(1)) - path(n)).toarray(), 1e-9)
        for n in (3, 4, 6)
    )
    mean, logp, entropy, singular = run(1.0)
    assert_allclose(mean, 0.3 * K[1:, 0] / K[0, 0], rtol=1e-12)
    variances = np.linalg.eigvalsh(K[1:, 1:] - np.outer(K[0, 1:], K[0, 1:]) / K[0, 0])[1:]
    assert_allclose(logp, -0.5 * np.log(2 * np.pi * variances).sum(), rtol=1e-12)
    variances = np.linalg.eigvalsh(np.kron(K3, K4))[-6:]
    assert_allclose(entropy, 0.5 * np.log(2 * np.pi * np.e * variances).sum(), rtol=1e-12)
    assert np.isnan([singular, *(run(sd)[3] for sd in (0.7, 1.3, 2.0))]).all()


def test_a_constraint_pins_the_entry_that_the_precision_leaves_free():
    law = MVN.from_precision(0, np.diag([1.0, 1, 0])).constrain(np.ones(3), 0)
    assert_allclose(law.variance, [1, 1, 2], rtol=1e-13)


def test_a_dense_row_in_a_design_costs_one_solve():
    P = precision(path(20_000))
    A = sp.vstack([np.ones((1, 20_000)), design(3, 20_000)]).tocsr()
    expected = np.diag(A @ scipy.sparse.linalg.spsolve(P, A.T.toarray()))
    assert_allclose(MVN.from_precision(0, P).predict(A).variance, expected, rtol=1e-11)


def test_large_groups_are_never_multiplied_out():
    y, Z = normal(4, 20_000), sp.eye_array(4, format="csr")[np.repeat(np.arange(4), 20_000)]

    def logp(v):
        return MVN(0, v * gx.messages.diageye(4)).predict(Z, 0.25).log_prob(y.ravel())

    def by_group_means(v):
        means = jax.scipy.stats.norm.logpdf(y.mean(1), 0, jnp.sqrt(v + 0.25 / 20_000)).sum()
        within = 19_999 * 4 * np.log(2 * np.pi * 0.25) + 20_000 * y.var(1).sum() / 0.25
        return means - 0.5 * (within + 4 * np.log(20_000))

    results = [jax.jit(jax.value_and_grad(f))(2.0) for f in (logp, by_group_means)]
    assert_allclose(*results, rtol=1e-9)


def test_conditioning_on_half_of_a_large_field():
    P, seen = precision(path(20_001)), np.arange(20_001) % 4 < 2
    y = normal(seen.sum())
    mean = MVN.from_precision(0, P).condition(seen, y).mean
    expected = scipy.sparse.linalg.spsolve(P[~seen][:, ~seen], -P[~seen][:, seen] @ y)
    assert_allclose(mean, expected, atol=1e-12)


def test_no_step_of_a_sweep_copies_the_factor():
    line = sp.diags_array([-1.0, 2.05, -1.0], offsets=[-1, 0, 1], shape=(40, 40))
    op = gx.psd(sp.kronsum(line, line))
    F = jax.eval_shape(gx.factorize, op)
    assert any(shape.width == 1 for shape in F.plan.shapes)
    loops = jax.jit(gx.diag_inv).lower(op).compile().as_text().partition("\nENTRY ")[0]
    assert f"f64[{F.plan.size}]" in loops
    assert f"f64[{F.plan.size}]{{0}} copy(" not in loops
