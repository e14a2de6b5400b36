"""Large structured problems trace to programs with no n×n array and no callback.

Inputs are shapes only, and nothing is compiled or run.
"""

import math

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
from jax.extend.core import ClosedJaxpr, Jaxpr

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
    inv,
    psd,
)

N = 100_000
COLUMNS = 200
"""No array may be larger than this many vectors: a five-hundredth of n×n."""


def subprograms(value):
    if isinstance(value, Jaxpr):
        yield value
    elif isinstance(value, ClosedJaxpr):
        yield value.jaxpr
    elif isinstance(value, tuple | list):
        for item in value:
            yield from subprograms(item)


def equations(jaxpr):
    """Every equation, including those in branches, loops and linear solves."""
    pending, seen = list(subprograms(jaxpr)), set()
    while pending:
        if id(program := pending.pop()) not in seen:
            seen.add(id(program))
            for equation in program.eqns:
                yield equation
                pending.extend(subprograms(list(equation.params.values())))


def assert_lean(f, *args, size=N, columns=COLUMNS):
    largest = 0
    for equation in equations(jax.make_jaxpr(f)(*args)):
        name = equation.primitive.name
        assert "callback" not in name and "debug" not in name, f"{name} calls the host"
        for variable in (*equation.invars, *equation.outvars):
            shape = getattr(variable.aval, "shape", ())
            assert math.prod(shape) <= columns * size, f"{name} has an array of shape {shape}"
            largest = max(largest, math.prod(shape))
    assert largest >= size


def array(*shape, dtype=float):
    return jax.ShapeDtypeStruct(shape, np.dtype(dtype))


def abstract(build):
    """The operator that `build` makes, with shapes for leaves."""
    return jax.eval_shape(build)


def with_gradient(f):
    return jax.value_and_grad(lambda *args: sum(x.sum() for x in jax.tree.leaves(f(*args))))


def ones(*shape):
    return jnp.ones(shape)


def diagonal(size=N):
    return lx.DiagonalLinearOperator(ones(size))


def identity(size=N):
    return lx.IdentityLinearOperator(array(size))


def kronecker(rows=400, columns=250):
    return Kronecker(ones(rows, rows), ones(columns, columns))


def noisy_kronecker(rows=400, columns=250):
    return 2 * kronecker(rows, columns) + 0.1 * identity(rows * columns)


def low_rank(base):
    return LowRankUpdate(base, ones(base.in_size(), 5))


def stacked(size=N):
    return BlockDiag.stacked(ones(size // 4, 4, 4))


def chain():
    return BlockTriDiag(ones(N // 4, 4, 4), ones(N // 4 - 1, 4, 4))


def bordered(corner):
    border = ones(corner.in_size(), 10)
    return Block([[corner, border], [border.T, ones(10, 10)]])


STRUCTURES = {
    "low_rank": lambda: low_rank(diagonal()),
    "kronecker": kronecker,
    "kronecker_plus_noise": noisy_kronecker,
    "kronecker_sum": lambda: KroneckerSum(ones(400, 400), ones(250, 250)),
    "stacked": stacked,
    "chain": chain,
    "toeplitz": lambda: Toeplitz(ones(N)),
    "bordered": lambda: bordered(diagonal(N - 10)),
}
NESTINGS = {
    "two_diagonals": lambda: diagonal() + diagonal(),
    "tridiagonal": lambda: lx.TridiagonalLinearOperator(ones(N), ones(N - 1), ones(N - 1)),
    "signed_low_rank": lambda: LowRankUpdate(diagonal(), ones(N, 5), -ones(5)),
    "low_rank_plus_jitter": lambda: low_rank(diagonal()) + 1e-6 * identity(),
    "low_rank_on_kronecker": lambda: low_rank(noisy_kronecker()),
    "low_rank_on_stacked": lambda: low_rank(add_diagonal(stacked(), ones(N))),
    "low_rank_on_chain": lambda: low_rank(add_diagonal(chain(), ones(N))),
    "low_rank_on_toeplitz": lambda: low_rank(add_diagonal(Toeplitz(ones(N)), 0.1)),
    "three_factors": lambda: add_diagonal(Kronecker(ones(40, 40), kronecker(50, 50)), 0.1),
    "kronecker_sum_plus_noise": lambda: add_diagonal(STRUCTURES["kronecker_sum"](), 0.1),
    "two_kroneckers": lambda: kronecker() + kronecker(),
    "noise_per_output": lambda: kronecker() + Kronecker(diagonal(400), identity(250)),
    "kronecker_of_structures": lambda: Kronecker(low_rank(diagonal(N // 4)), ones(4, 4)),
    "blocks_of_structures": lambda: add_diagonal(
        BlockDiag(kronecker(200, 250), low_rank(diagonal(N // 2))), 0.1
    ),
    "bordered_plus_diagonal": lambda: add_diagonal(bordered(low_rank(diagonal(N - 10))), ones(N)),
    "inverse_plus_noise": lambda: add_diagonal(inv(psd(kronecker())), 0.1),
    "inverse_plus_diagonal": lambda: inv(psd(low_rank(diagonal()))) + diagonal(),
    "inverse_plus_low_rank": lambda: low_rank(inv(psd(noisy_kronecker()))),
}
EVERYTHING = STRUCTURES | NESTINGS


def log_density(op, y, mask=None):
    return gaussx.log_marginal_likelihood(0, op, y, mask=mask)


def moments(gaussian):
    return gaussian.mean, gaussian.variance


def draw(gaussian):
    return gaussian.sample(jax.random.key(0), (2,))


def test_the_check_sees_inside_nested_programs():
    def hidden(step):
        def solve(_, b):
            return jax.lax.cond(b[0] > 0, jax.jit(step), lambda b: b, b)

        return lambda b: jax.lax.custom_linear_solve(lambda x: x, b, solve)

    with pytest.raises(AssertionError, match="has an array of shape"):
        assert_lean(hidden(lambda b: jnp.outer(b, b).sum(0)), array(N))
    with pytest.raises(AssertionError, match="calls the host"):
        assert_lean(hidden(lambda b: jax.pure_callback(np.sin, array(N), b)), array(N))


@pytest.mark.parametrize("name", EVERYTHING)
def test_log_density(name):
    assert_lean(with_gradient(log_density), abstract(EVERYTHING[name]), array(N))


@pytest.mark.parametrize("name", EVERYTHING)
def test_linear_algebra(name):
    def f(op, b):
        op = psd(op)
        return gaussx.solve(op, b), gaussx.logdet(op), gaussx.diag_inv(op), gaussx.trace(op)

    assert_lean(with_gradient(f) if name in STRUCTURES else f, abstract(EVERYTHING[name]), array(N))


@pytest.mark.parametrize("name", EVERYTHING)
def test_kl_between_like_structures(name):
    def f(pair):
        return gaussx.dist_kl_divergence(0, pair[0], 1, pair[1])

    op = abstract(EVERYTHING[name])
    if name == "inverse_plus_noise":  # No identity gives this trace, so it would take n solves.
        with pytest.raises(ValueError, match="diagonal or trace"):
            jax.eval_shape(f, (op, op))
    else:
        assert_lean(with_gradient(f) if name in STRUCTURES else f, (op, op))


@pytest.mark.parametrize("name", STRUCTURES)
def test_kl_to_and_from_a_low_rank_covariance(name):
    def f(p, q):
        return gaussx.dist_kl_divergence(0, p, 1, q), gaussx.dist_kl_divergence(0, q, 1, p)

    assert_lean(f, abstract(STRUCTURES[name]), abstract(STRUCTURES["low_rank"]))


@pytest.mark.parametrize("name", EVERYTHING)
def test_sampling(name):
    def f(op):
        return draw(MultivariateNormal(0, op))

    op = abstract(EVERYTHING[name])
    if name == "toeplitz":  # Its gradient keeps √n checkpoints of the recurrence.
        assert_lean(with_gradient(f), op, columns=2 * (math.isqrt(N) + 1))
        assert_lean(f, op)
    else:
        assert_lean(with_gradient(f) if name in STRUCTURES else f, op)


@pytest.mark.parametrize("name", STRUCTURES)
def test_precision_form(name):
    def f(op, y, H):
        prior = MultivariateNormal.from_precision(0, op)
        return prior.log_prob(y), draw(prior), moments(prior.update(H, ones(3), 0.1))

    assert_lean(f, abstract(STRUCTURES[name]), array(N), array(3, N))


@pytest.mark.parametrize("name", STRUCTURES)
def test_conditioning(name):
    def f(op, idx, H):
        prior = MultivariateNormal(0, op)
        updated, constrained = prior.update(H, ones(3), 0.1), prior.constrain(H, 0)
        return moments(prior.condition(idx, ones(3))), moments(updated), moments(constrained)

    assert_lean(f, abstract(STRUCTURES[name]), array(3, dtype=int), array(3, N))


@pytest.mark.parametrize(
    "build",
    [
        lambda: low_rank(diagonal(10**6)),
        lambda: kronecker(1000, 1000),
        lambda: noisy_kronecker(1000, 1000),
    ],
    ids=["low_rank", "kronecker", "kronecker_plus_noise"],
)
def test_conditioning_a_million_points_on_a_few(build):
    def posterior(op, idx):
        return MultivariateNormal(0, op).condition(idx, ones(3))

    def use(op, idx):
        gaussian = posterior(op, idx)
        return draw(gaussian), gaussian.log_prob(gaussian.mean), gaussian.marginal(idx).variance

    args = abstract(build), array(3, dtype=int)
    assert_lean(with_gradient(lambda *args: moments(posterior(*args))), *args, size=10**6)
    assert_lean(use, *args, size=10**6)


@pytest.mark.parametrize("name", ["low_rank", "stacked", "chain"])
def test_observing_every_entry_with_noise(name):
    def f(op, y):
        prior = MultivariateNormal.from_precision if name == "chain" else MultivariateNormal
        return moments(prior(0, op).update(identity(), y, y))

    assert_lean(f, abstract(STRUCTURES[name]), array(N))


@pytest.mark.parametrize("name", ["low_rank", "kronecker", "kronecker_plus_noise", "stacked"])
def test_natural_parameter_update(name):
    def f(op, y):
        prior = gaussx.GaussianExpFam(*gaussx.to_natural(y, op))
        mean, cov = gaussx.to_expectation(prior + gaussx.GaussianExpFam(y, -0.5 * identity()))
        return mean, gaussx.diag(cov)

    assert_lean(f, abstract(STRUCTURES[name]), array(N))


@pytest.mark.parametrize(
    "f",
    [
        lambda A, K: MultivariateNormal(0, K).predict(A, 0.1).variance,
        lambda A, K: MultivariateNormal.from_precision(0, K).predict(A, A[:, 0]).variance,
        lambda A, K: draw(MultivariateNormal(0, K).predict(A, 0.1)),
        lambda A, K: MultivariateNormal(0, K).predict(A, 0.1).log_prob(A[:, 0]),
        lambda A, K: gaussx.conditional_variance(A[:, 0], A, K),
        lambda A, K: gaussx.diag(gaussx.schur_complement(Toeplitz(A[:, 0]), A, K)),
    ],
    ids=["variance", "precision", "sample", "log_prob", "conditional_variance", "schur_complement"],
)
def test_prediction_at_many_points(f):
    assert_lean(with_gradient(lambda pair: f(*pair)), (array(N, 50), array(50, 50)))


def test_prediction_from_one_grid_to_another():
    def f(op, A):
        return moments(MultivariateNormal(0, op).predict(A, 0.1))

    design = abstract(lambda: Kronecker(ones(400, 200), ones(250, 100)))
    assert_lean(f, abstract(lambda: noisy_kronecker(200, 100)), design)


@pytest.mark.parametrize("name", STRUCTURES)
def test_concrete_mask(name):
    mask = np.arange(N) % (N // 20) != 7
    f = with_gradient(lambda op, y: log_density(op, y, mask))
    assert_lean(f, abstract(STRUCTURES[name]), array(N))


@pytest.mark.parametrize(
    "name", ["low_rank", "stacked", "chain", "bordered", "low_rank_on_stacked"]
)
def test_traced_mask(name):
    args = abstract(EVERYTHING[name]), array(N), array(N, dtype=bool)
    assert_lean(with_gradient(log_density), *args)


@pytest.mark.parametrize("name", ["low_rank", "kronecker", "stacked", "chain"])
def test_cholesky_of_a_scaled_structure(name):
    assert_lean(lambda op, z: gaussx.cholesky(2 * op) @ z, abstract(STRUCTURES[name]), array(N))


@pytest.mark.parametrize("name", ["kronecker", "kronecker_plus_noise", "kronecker_sum", "stacked"])
def test_symmetric_root(name):
    assert_lean(lambda op, z: gaussx.sqrt(op) @ z, abstract(STRUCTURES[name]), array(N))


def test_products_through_a_thin_matrix():
    def f(U, y):
        U, D = lx.MatrixLinearOperator(U), lx.DiagonalLinearOperator(y)
        return gaussx.logdet(U.T @ D @ U), log_density(U @ diagonal(5) @ U.T + D, y)

    assert_lean(with_gradient(f), array(N, 5), array(N))


def test_second_derivative_with_a_reused_factorisation():
    def f(scale, op, y):
        return log_density(gaussx.factorize(scale * op), y)

    assert_lean(jax.hessian(f), array(), abstract(noisy_kronecker), array(N))
