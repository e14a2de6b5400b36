"""The priors against dense algebra and the Matérn formula, and the graphs and meshes under them."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from jax.experimental.sparse import BCOO
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from scipy.linalg import block_diag, null_space
from scipy.sparse.linalg import splu
from scipy.spatial import Delaunay

from gaussx import Sparse, gmrf
from gaussx.gmrf import _graph

seeded = settings(derandomize=True, phases=[Phase.generate], deadline=None, max_examples=10)

# A triangle with a tail, an island (node 3) and a pair, interleaved.
EDGES = np.array([(0, 1), (1, 4), (0, 4), (4, 6), (2, 5)])
WEIGHTS = np.array([1.0, 2.0, 0.5, 3.0, 4.0])
COMPONENTS = [[0, 1, 4, 6], [2, 5], [3]]
UPPER = sp.coo_array((WEIGHTS, EDGES.T), shape=(7, 7))
W = (UPPER + UPPER.T).toarray()
ISLAND = W.sum(1) == 0
GRAPH = gmrf.Graph(W)


def lattice(n, m=None):
    """Integer points, and two triangles for each cell, of opposite orientations."""
    m = m or n
    corner = np.arange(n * m).reshape(n, m)[:-1, :-1].reshape(-1, 1)
    triangles = np.concatenate([corner + np.array(t) for t in ([0, 1, m + 1], [0, m, m + 1])])
    return np.mgrid[:n, :m].reshape(2, -1).T.astype(float), triangles


def rotated(points, angle=0.3):
    return points @ [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]


POINTS = lattice(3, 4)[0] + np.random.default_rng(0).uniform(-0.2, 0.2, (12, 2))
TRIANGLES = lattice(3, 4)[1]
MESH = gmrf.Mesh(POINTS, TRIANGLES)


def to_scipy(op):
    return sp.csc_array((np.asarray(op.values), (op.pattern.rows, op.pattern.columns)), op.shape)


def precision_of(prior):
    return to_scipy(jax.tree.leaves(prior.cov_operator, lambda x: hasattr(x, "pattern"))[0])


# Each reference gives the covariance from the model's definition, with dense NumPy.


def ar1_covariance(rho, sd):
    return sd**2 * rho ** abs(np.arange(6)[:, None] - np.arange(6))


def walk_covariance(order, sd):
    integrate = np.linalg.pinv(np.diff(np.eye(7), order, axis=0))
    return sd**2 * integrate @ integrate.T


def car_covariance(rho, sd):
    return sd**2 * np.linalg.inv(np.diag(W.sum(1) + ISLAND) - rho * W)


def besag_covariance(sd, scaled=False):
    K = np.linalg.pinv(np.diag(W.sum(1)) - W, hermitian=True, rtol=1e-10)
    for nodes in COMPONENTS[:2] if scaled else []:
        K[np.ix_(nodes, nodes)] /= stats.gmean(K.diagonal()[nodes])
    return sd**2 * K


def bym2_covariance(phi, sd):
    mix = np.kron([[sd * np.sqrt(1 - phi), sd * np.sqrt(phi)], [0, 1]], np.eye(7))
    return mix @ block_diag(np.eye(7), besag_covariance(1, True) + np.diag(ISLAND)) @ mix.T


def matern_covariance(reach, sd, alpha=2):
    """By the cotangent formula, and the recursion Q ← K C⁻¹ Q C⁻¹ K."""
    C, G = np.zeros((2, 12, 12))
    for triangle in TRIANGLES:
        for i, j, k in (np.roll(triangle, shift) for shift in range(3)):
            a, b = POINTS[j] - POINTS[i], POINTS[k] - POINTS[i]
            area = abs(np.linalg.det([a, b])) / 2
            C[i, i] += area / 3
            G[np.ix_([j, k], [j, k])] += a @ b / (4 * area) * np.array([[1, -1], [-1, 1]])
    nu = alpha - 1
    kappa = np.sqrt(8 * nu) / reach
    K = kappa**2 * C + G
    Q = K if alpha % 2 else C
    for _ in range(alpha // 2):
        Q = K @ np.linalg.solve(C, Q) @ np.linalg.solve(C, K)
    variance = special.gamma(nu) / (special.gamma(alpha) * 4 * np.pi * kappa ** (2 * nu))
    return sd**2 / variance * np.linalg.inv(Q)


def on_support(K, x):
    """The normal log-density on the range of K."""
    basis = null_space(null_space(K, rcond=1e-10).T)
    return stats.multivariate_normal(cov=basis.T @ K @ basis).logpdf(x @ basis)


def slopes(f, at, step=1e-5):
    return np.array([(f(at + e) - f(at - e)) / (2 * step) for e in step * np.eye(len(at))])


# The prior, its structure, the reference, good hyperparameters and bad ones.
PRIORS = {
    "ar1": (lambda _, r, s: gmrf.ar1(6, rho=r, sd=s), None, ar1_covariance, [-0.7, 2], [1.5, 2]),
    "rw2": (
        lambda _, s: gmrf.random_walk(7, order=2, sd=s),
        None,
        lambda s: walk_covariance(2, s),
        [0.5],
        [-0.5],
    ),
    "besag": (lambda g, s: gmrf.besag(g, sd=s), GRAPH, besag_covariance, [1.5], [0]),
    "bym2": (
        lambda g, p, s: gmrf.bym2(g, phi=p, sd=s),
        GRAPH,
        bym2_covariance,
        [0.6, 1.5],
        [0.6, -1.5],
    ),
    "matern": (
        lambda m, r, s: gmrf.matern(m, range=r, sd=s),
        MESH,
        matern_covariance,
        [2, 1.5],
        [-2, 1.5],
    ),
}


@pytest.mark.parametrize("name", PRIORS)
def test_density_gradient_and_variance_match_dense_algebra(name):
    """Besag and BYM2 are on a graph with an island and two components."""
    build, structure, covariance, good, bad = PRIORS[name]
    good, K = np.array(good, float), covariance(*good)
    x = K @ np.sin(np.arange(len(K)))

    def density(theta, structure):
        prior = build(structure, *theta)
        return prior.log_prob(x), prior.variance

    run = jax.jit(jax.value_and_grad(density, has_aux=True))
    (value, variance), gradient = run(good, structure)
    assert_allclose(value, on_support(K, x), rtol=1e-10)
    assert_allclose(variance, K.diagonal(), atol=1e-10)
    assert_allclose(gradient, slopes(lambda t: on_support(covariance(*t), x), good), rtol=1e-6)
    assert all(np.isnan(y).all() for y in jax.tree.leaves(run(np.array(bad, float), structure)))


@pytest.mark.parametrize(
    ("build", "K"),
    [
        (lambda: gmrf.ar1(1, rho=0.9, sd=2), np.array([[4.0]])),
        (lambda: gmrf.random_walk(7, sd=2), walk_covariance(1, 2)),
        (lambda: gmrf.car(W, rho=0.8, sd=2), car_covariance(0.8, 2)),
        (lambda: gmrf.besag(UPPER, sd=2, scaled=True), besag_covariance(2, scaled=True)),
        (lambda: gmrf.bym2(np.zeros((1, 1)), phi=0, sd=2), np.diag([4.0, 1.0])),
        (lambda: gmrf.matern((POINTS, TRIANGLES), range=2, alpha=3), matern_covariance(2, 1, 3)),
        (lambda: gmrf.matern(MESH, range=2, alpha=4), matern_covariance(2, 1, 4)),
    ],
)
def test_precisions_invert_the_covariances(build, K):
    Q = precision_of(jax.jit(build)()).toarray()
    assert_allclose(Q, np.linalg.pinv(K, hermitian=True, rtol=1e-10), atol=1e-9)


@pytest.mark.parametrize("alpha", [2, 3])
def test_matern_has_the_analytic_variance_and_correlation(alpha):
    points, triangles = lattice(81)
    points = points + np.random.default_rng(1).uniform(-0.15, 0.15, points.shape)
    centre, nu = len(points) // 2, alpha - 1
    prior = jax.jit(lambda: gmrf.matern((points / 10, triangles), range=2, sd=3, alpha=alpha))()
    row = splu(precision_of(prior)).solve(1.0 * (np.arange(len(points)) == centre))
    distance = np.linalg.norm(points - points[centre], axis=1) / 10
    near = (distance > 0) & (distance < 2)
    t = np.sqrt(8 * nu) / 2 * distance[near]
    correlation = 2 ** (1 - nu) / special.gamma(nu) * t**nu * special.kv(nu, t)
    # The error of the discretisation, at 20 edges to a range, is about 1.5%.
    assert_allclose(row[centre], 9, rtol=0.02)
    assert_allclose(row[near] / row[centre], correlation, atol=0.02)


def test_regression_on_values_and_slopes_in_float32_under_vmap():
    at = np.float32([(0.5, 0.6), (1.4, 2.2), (1.2, 0.7)])
    A = gmrf.design_matrix(MESH, at) + gmrf.design_matrix(MESH, at, "x")
    y, ranges = np.float32([1, -1, 2]), np.float32([1.5, 2.5])

    def evidence(reach):
        return gmrf.matern(MESH, range=reach).predict(A, 0.1).log_prob(y)

    values, dense = jax.jit(jax.vmap(evidence))(ranges), np.asarray(A.as_matrix(), float)
    covariances = [dense @ matern_covariance(r, 1) @ dense.T + 0.1 * np.eye(3) for r in ranges]
    assert values.dtype == jnp.float32
    assert_allclose(values, [on_support(K, y) for K in covariances], rtol=1e-4)


def test_matern_is_accurate_or_nan_as_rounding_takes_over():
    ranges = np.float32([3, 10, 20, 40, 60, 80, 1000])
    variances = jax.jit(jax.vmap(lambda r: gmrf.matern(MESH, range=r).variance))(ranges)
    finite = np.isfinite(variances).all(1)
    assert finite[:2].all() and np.isnan(variances[-1]).all()
    expected = [matern_covariance(float(r), 1).diagonal() for r in ranges[finite]]
    assert_allclose(variances[finite], expected, rtol=0.01)


def test_intrinsic_posterior_and_samples_keep_the_constraints():
    seen, y = np.array([0, 2, 3, 6, 6]), np.array([1.0, -2, 0.5, 3, 2])
    A = sp.csr_array(np.eye(14)[seen])

    @jax.jit
    def run(phi):
        posterior = gmrf.bym2(W, phi=phi, sd=2).update(A, y, 0.3)
        return posterior.mean, posterior.sample(jax.random.key(0), 20_000)

    mean, draws = map(np.asarray, run(0.7))
    K = bym2_covariance(0.7, 2)
    gain = K[:, seen] @ np.linalg.inv(K[np.ix_(seen, seen)] + 0.3 * np.eye(5))
    assert_allclose(mean, gain @ y, atol=1e-10)
    assert_allclose(np.cov(draws.T), K - gain @ K[seen], atol=0.1)
    for nodes in COMPONENTS[:2]:
        assert_allclose(draws[:, 7:][:, nodes].sum(1), 0, atol=1e-10)


def test_second_derivatives_of_an_intrinsic_marginal_likelihood():
    y = np.sin(np.arange(7))

    def evidence(sd):
        return gmrf.besag(GRAPH, sd=sd).predict(sp.eye_array(7), 0.5).log_prob(y)

    # With K = sd²·U diag(λ) Uᵀ, the likelihood is a sum over independent directions.
    eigenvalues, U = np.linalg.eigh(besag_covariance(1))
    v, z = 1.5**2 * eigenvalues + 0.5, (y @ U) ** 2
    first, second = (z / v - 1) / (2 * v), (1 - 2 * z / v) / (2 * v**2)
    expected = (second * (2 * 1.5 * eigenvalues) ** 2 + first * 2 * eigenvalues).sum()
    assert_allclose(jax.jit(jax.hessian(evidence))(1.5), expected, rtol=1e-9)


def test_sparse_scaling_is_found_in_float64_inside_a_trace(monkeypatch):
    monkeypatch.setattr(_graph, "SMALL", 0)
    graph = gmrf.Graph(W)
    with jax.enable_x64(False):
        jax.eval_shape(lambda x: x * graph.scaling, 1.0)
    expected = besag_covariance(1).diagonal()[~ISLAND]
    assert_allclose((graph.scaling * besag_covariance(1, True).diagonal())[~ISLAND], expected)
    assert graph.scaling[ISLAND] == 1


def test_equal_structures_do_not_recompile():
    traces = []
    run = jax.jit(lambda *structures: traces.append(structures))
    run(GRAPH, MESH)
    run(gmrf.Graph(UPPER), gmrf.Mesh(POINTS.tolist(), TRIANGLES.astype(np.int32)))
    assert len(traces) == 1
    run(gmrf.Graph(2 * W), MESH)
    run(GRAPH, gmrf.Mesh(2 * POINTS, TRIANGLES))
    assert len(traces) == 3


def test_every_form_of_a_graph_is_the_same_graph():
    noisy = np.concatenate([EDGES[:, ::-1], EDGES, EDGES[:2], [(3, 3)]])
    lists = [EDGES, noisy, noisy.astype(np.uint8), 1.0 * noisy, jnp.asarray(noisy)]
    lists += [
        set(map(tuple, noisy)),
        zip(*EDGES.T, strict=True),
        pd.DataFrame(noisy, dtype="Int64"),
    ]
    for graph in [*lists, W > 0, sp.csr_matrix(W > 0)]:
        assert_array_equal(gmrf.Graph(graph).adjacency.toarray(), W > 0)

    zeros = sp.coo_array((np.r_[WEIGHTS, 0], np.vstack([EDGES, (2, 3)]).T), shape=(7, 7))
    halves = sp.coo_array((np.tile(WEIGHTS / 2, 2), np.tile(EDGES.T, 2)), shape=(7, 7))
    named = pd.DataFrame(W, index=list("abcdefg"), columns=list("abcdefg"))
    for graph in [UPPER, UPPER.T.tolil(), zeros, halves, W + np.eye(7), W.tolist(), named]:
        assert gmrf.Graph(graph) == GRAPH
    assert (
        gmrf.Graph(Sparse.from_scipy(UPPER)) == gmrf.Graph(BCOO.from_scipy_sparse(UPPER)) == GRAPH
    )
    assert gmrf.Graph(EDGES, weights=pd.Series(WEIGHTS)) == GRAPH
    assert_array_equal(GRAPH.components, [0, 0, 1, 2, 0, 1, 0])


@pytest.mark.parametrize(
    ("graph", "options", "degrees"),
    [
        ([(0, 1), (1, 2)], {}, [1, 2, 1]),
        ([[0, 1], [1, 0]], {}, [1, 1]),
        ([[0, 0.5], [0.5, 0]], {}, [0.5, 0.5]),
        ([(0, 2), (2, 0)], {"size": 4}, [1, 0, 1, 0]),
        ([], {"size": 2}, [0, 0]),
    ],
)
def test_the_smallest_graphs(graph, options, degrees):
    assert_array_equal(gmrf.Graph(graph, **options).degrees, degrees)


def meshes():
    rng = np.random.default_rng(2)
    grid, triangles = lattice(12)
    solid = (abs(grid[triangles].mean(1) - 5.5) > 0.5).any(1)
    graded = np.exp(rng.uniform(-6, 0, 300) + 2j * np.pi * rng.random(300)).view(float)
    rim = np.exp(2j * np.pi * np.arange(200) / 200).view(float).reshape(-1, 2)
    fan = np.column_stack([np.zeros(198, int), np.arange(1, 199), np.arange(2, 200)])
    return {
        "hole": gmrf.Mesh(grid, triangles[solid]),
        "stretched": gmrf.Mesh(rotated(grid * [100, 1]), triangles),
        "far": gmrf.Mesh(Delaunay(1000 * rotated(grid) + [5e5, 5e6])),
        "graded": gmrf.Mesh(Delaunay(graded.reshape(-1, 2))),
        "fan": gmrf.Mesh(rim, fan),
    }


MESHES = meshes()


@pytest.mark.parametrize("name", MESHES)
@seeded
@given(seed=st.integers(0, 2**32 - 1))
def test_location_agrees_with_trying_every_triangle(name, seed):
    mesh, rng = MESHES[name], np.random.default_rng(seed)
    corners = mesh.points[mesh.triangles]
    weights = rng.dirichlet([1, 1, 1], 100) * 2 - 1 / 3  # In and around a triangle.
    points = np.einsum("mi,mij->mj", weights, rng.choice(corners, 100))
    to_local = np.linalg.inv(corners[:, 1:] - corners[:, :1])
    local = np.einsum("mti,tij->mtj", points[:, None] - corners[:, 0], to_local)
    inside = (local > 0).all(2) & (local.sum(2) < 1)
    assert_array_equal(mesh.locate(points), np.where(inside.any(1), inside.argmax(1), -1))


@pytest.mark.parametrize("name", MESHES)
def test_linear_fields_are_exact_on_nodes_and_edges(name):
    mesh = MESHES[name]
    corners = mesh.points[mesh.triangles]
    points = np.concatenate([mesh.points, *(0.3 * corners + 0.7 * np.roll(corners, 1, axis=1))])
    field = mesh.points @ [2, -3] + 1
    for derivative, expected in [(None, points @ [2, -3] + 1), ("x", 2), ("y", -3)]:
        A = to_scipy(gmrf.design_matrix(mesh, points, derivative))
        assert_allclose(A @ field, expected, rtol=1e-9, atol=1e-9)
    assert (mesh.locate(points.astype(np.float32)) >= 0).all()


@pytest.mark.parametrize("name", ["hole", "stretched", "far", "graded"])
def test_second_derivatives_of_quadratics_are_exact_up_to_the_boundary(name):
    mesh = MESHES[name]
    x, y = (mesh.points - mesh.points.mean(0)).T
    field = x**2 - 3 * x * y + 2.5 * y**2 + x - 7
    for derivative, expected in [("xx", 2), ("xy", -3), ("yy", 5)]:
        A = to_scipy(gmrf.design_matrix(mesh, mesh.points, derivative))
        assert_allclose(A @ field, expected, rtol=1e-7)


def test_second_derivatives_converge_on_irregular_meshes():
    rng, errors = np.random.default_rng(3), []
    at = rng.uniform(0.2, 0.8, (200, 2))
    for size in (250, 4000):
        points = rng.random((size, 2))
        A = to_scipy(gmrf.design_matrix(Delaunay(points), pd.DataFrame(at), "xy"))
        errors.append(np.std(A @ np.sin(points @ [2, 1]) + 2 * np.sin(at @ [2, 1])))
    assert errors[1] < errors[0] / 3  # The edges are a quarter as long.


def test_repeated_and_flat_triangles_change_nothing():
    points, triangles = lattice(3)
    untidy = np.concatenate([triangles, triangles[:2, ::-1], [(0, 1, 2), (4, 4, 5)]])
    assert gmrf.Mesh(points, untidy) == gmrf.Mesh(points, triangles)
    assert_allclose(MESHES["far"].mass.sum(), 11_000**2)


def test_one_point_and_no_points():
    assert gmrf.design_matrix(MESH, POINTS[5]).shape == (1, 12)
    assert gmrf.design_matrix(MESH, [], "xx").shape == (0, 12)


SQUARE = [(0, 0), (2, 0), (0, 2), (2, 2)]
HALVES = [(0, 1, 2), (1, 2, 3)]
MISTAKES = {
    "`rho` must be strictly between": lambda: gmrf.ar1(5, rho=1),
    "`sd` must be positive": lambda: jax.jit(lambda: gmrf.besag(GRAPH, sd=0))(),
    "`phi` must be at least 0 and below 1": lambda: gmrf.bym2(GRAPH, phi=1.0),
    "`range` must be positive and finite, got nan": lambda: gmrf.matern(MESH, range=np.nan),
    "`sd` must be a scalar": lambda: gmrf.car(GRAPH, rho=0.5, sd=[1, 2]),
    "`alpha` must be an integer of at least 2": lambda: gmrf.matern(MESH, range=1, alpha=2.5),
    "`order` must be 1 or 2": lambda: gmrf.random_walk(9, order=3),
    "`size` must be an integer of at least 3": lambda: gmrf.random_walk(2, order=2),
    "beyond 100 steps in float32": lambda: gmrf.random_walk(101, order=2, sd=np.float32(1)),
    "In float32, rounding would spoil": lambda: gmrf.matern(MESH, range=np.float32(100)),
    "too thin for that, most of all at node 4": lambda: gmrf.matern(
        Delaunay([*SQUARE, (1, 1e-5)]), range=2, alpha=4
    ),
    "`size` sets a shape": lambda: jax.jit(gmrf.random_walk)(5),
    "`graph` is traced": lambda: jax.jit(gmrf.besag)(EDGES),
    "10,000 sum-to-zero constraints": lambda: gmrf.besag(sp.eye_array(10_000)),
    "row-standardised": lambda: gmrf.Graph(W / (W.sum(1) + ISLAND)[:, None]),
    r"edge \[0, 1\] has -1": lambda: gmrf.Graph(np.diag(W.sum(1)) - W),
    r"finite, but is not at index \[1, 1\]": lambda: gmrf.Graph([(0, 1), (1, np.nan), (1, 2)]),
    "if yours count from 1": lambda: gmrf.Graph(EDGES + 1),
    r"from 0 to 5, but row 3 is \[4, 6\]": lambda: gmrf.Graph(EDGES, size=6),
    "Give each edge a row": lambda: gmrf.Graph(EDGES.T),
    "could be two edges or an adjacency": lambda: gmrf.Graph([(0, 2), (2, 0)]),
    "same labels": lambda: gmrf.Graph(pd.crosstab([0, 1, 2], [[1, 2, 3]])),
    "go with an": lambda: gmrf.Graph(W, weights=WEIGHTS),
    r"`weights` must have shape \(5,\)": lambda: gmrf.Graph(EDGES, weights=[1, 2]),
    "triangulates points": lambda: gmrf.matern(POINTS, range=1),
    r"shape \(n, 2\)": lambda: gmrf.Mesh(Delaunay(np.vstack([np.eye(3), np.zeros(3)]))),
    "If they count from 1": lambda: gmrf.Mesh(POINTS, TRIANGLES + 1),
    r"Node 3 of the mesh, at \[2.0, 2.0\]": lambda: gmrf.Mesh(SQUARE, HALVES[:1]),
    "It repeats node": lambda: gmrf.Mesh(Delaunay([*SQUARE, (0, 0)])),
    r"Triangles 0 .* and 2 .* overlap": lambda: gmrf.Mesh(SQUARE, [*HALVES, (0, 1, 3)]),
    r"Triangle 1 \(nodes \[1, 2, 4\]\) is flat": lambda: gmrf.Mesh(
        [*SQUARE, (1, 1)], [(0, 1, 2), (1, 2, 4), (1, 4, 3), (4, 2, 3)]
    ),
    r"Point 1 of `points`, \[5.5, 5.5\], is outside": lambda: gmrf.design_matrix(
        MESHES["hole"], [(1, 1), (5.5, 5.5)]
    ),
    r"`points` must have shape \(m, 2\)": lambda: gmrf.design_matrix(MESH, POINTS.T),
    "`derivative` must be one of": lambda: gmrf.design_matrix(MESH, POINTS, 1),
    "do not determine a quadratic": lambda: gmrf.design_matrix((SQUARE, HALVES), (1, 1), "xx"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with pytest.raises((ValueError, TypeError), match=message):
        MISTAKES[message]()
