"""What users may pass, and what they are told when they pass something else."""

import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.stats
from numpy.testing import assert_allclose

import gaussx
from gaussx import (
    Block,
    BlockDiag,
    BlockTriDiag,
    GaussianExpFam,
    Kronecker,
    KroneckerSum,
    LowRankUpdate,
    MultivariateNormal,
    Toeplitz,
    add_diagonal,
    psd,
)
from gaussx import log_marginal_likelihood as lml

K = np.array([[4.0, 1, 0], [1, 3, 1], [0, 1, 2]])
Y = np.array([1.0, 2, 3])
I2 = np.eye(2)
LOGP = scipy.stats.multivariate_normal(cov=K).logpdf(Y)
f32, f64 = np.float32, np.float64


def prior():
    return MultivariateNormal(0, K)


def table(x):
    return pd.DataFrame(x) if x.ndim == 2 else pd.Series(x, index=[30, 10, 20])


# What is accepted

CONTAINERS = {
    "numpy": np.asarray,
    "jax": jnp.asarray,
    "list": lambda x: x.tolist(),
    "list_of_jax_arrays": lambda x: list(jnp.asarray(x)),
    "tuple": lambda x: tuple(x.tolist()),
    "int64": lambda x: x.astype(int),
    "uint8": lambda x: x.astype(np.uint8),
    "integer_list": lambda x: x.astype(int).tolist(),
    "pandas": table,
    "pandas_nullable": lambda x: table(x).convert_dtypes(),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_containers(name):
    cov, y = CONTAINERS[name](K), CONTAINERS[name](Y)
    for actual, expected in (
        (gaussx.solve(cov, y), np.linalg.solve(K, Y)),
        (lml(0, cov, y), LOGP),
        (lml(y, cov, CONTAINERS[name](0 * Y)), LOGP),
        (MultivariateNormal(0, cov).log_prob(y), LOGP),
        (LowRankUpdate(cov, y) @ y, (K + np.outer(Y, Y)) @ Y),
    ):
        assert isinstance(actual, jax.Array) and actual.dtype == f64
        assert_allclose(actual, expected, rtol=1e-13)


@pytest.mark.parametrize(
    "sparse", [scipy.sparse.csr_matrix, scipy.sparse.csc_array, scipy.sparse.coo_array]
)
def test_scipy_sparse(sparse):
    assert_allclose(gaussx.solve(sparse(K), Y), np.linalg.solve(K, Y), rtol=1e-13)
    assert_allclose(lml(0, sparse(K), Y), LOGP, rtol=1e-13)
    assert_allclose(Kronecker(sparse(K), I2).as_matrix(), np.kron(K, I2))
    assert_allclose(prior().predict(sparse(K[:2])).variance, np.diag(K @ K @ K)[:2], rtol=1e-13)


def test_pandas_data_with_gaps():
    expected = scipy.stats.multivariate_normal(cov=K[::2, ::2]).logpdf(Y[::2])
    for y in (pd.Series([1, None, 3]), pd.Series([1, None, 3], dtype="Int64")):
        assert_allclose(lml(0, K, y, mask=y.notna()), expected, rtol=1e-13)


def test_python_scalars():
    assert_allclose(lml(1, K, Y + 1), LOGP, rtol=1e-13)
    assert_allclose(add_diagonal(K, 2).as_matrix(), K + 2 * np.eye(3))
    assert_allclose((3 * psd(K) / 2).as_matrix(), 1.5 * K)
    assert_allclose(prior().condition(0, 4).mean, [1, 0], atol=1e-15)
    assert_allclose(prior().update([1, 0, 0], 5, 1).mean, [4, 1, 0], atol=1e-15)


def test_numpy_on_the_left():
    op = Toeplitz([3, 1, 0])
    dense = np.array([[3.0, 1, 0], [1, 3, 1], [0, 1, 3]])
    assert_allclose((f64(2) * op).as_matrix(), 2 * dense)
    assert_allclose((K - op).as_matrix(), K - dense)
    assert_allclose(Y @ op, Y @ dense)


def results(cov, y):
    p = MultivariateNormal(0, cov)
    return (
        *(lml(0.5, cov, y), lml(0, cov, y, mask=np.arange(40) != 1), gaussx.solve(cov, y)),
        *(p.update(y, 1.0, 0.1).mean, gaussx.dist_kl_divergence(y, cov, 0, 2 * cov)),
        MultivariateNormal(y, cov).sample(jax.random.key(0)),
    )


def array(*shape, dtype=f64):
    return jax.ShapeDtypeStruct(shape, dtype)


STRUCTURES = {
    "dense": lambda ones: ones((40, 40)),
    "low_rank": lambda ones: LowRankUpdate(lx.DiagonalLinearOperator(ones(40)), ones(40), 2),
    "kronecker": lambda ones: add_diagonal(0.5 * Kronecker(ones((20, 20)), [[2, 1], [1, 2]]), 0.1),
    "chain": lambda ones: BlockTriDiag(ones((20, 2, 2)), ones((19, 2, 2))),
    "toeplitz": lambda ones: add_diagonal(Toeplitz(ones(40)), 1),
}


@pytest.mark.parametrize("name", STRUCTURES)
@pytest.mark.parametrize(("cov", "data", "result"), [(f32, f32, f32), (f32, f64, f64)])
def test_result_dtypes(name, cov, data, result):
    def f(y):
        return results(STRUCTURES[name](lambda shape: jnp.ones(shape, cov)), y)

    assert {x.dtype for x in jax.eval_shape(f, array(40, dtype=data))} == {np.dtype(result)}


def test_mixed_dtypes_are_computed_in_the_wider_one():
    assert_allclose(lml(0, K.astype(f32), Y), LOGP, rtol=1e-13)
    assert_allclose(lml(0, K, Y.astype(f32)), LOGP, rtol=1e-13)


def test_integers_adopt_float32():
    value = lml(np.zeros(3, int), K.astype(f32), Y.astype(int))
    assert value.dtype == f32
    assert_allclose(value, LOGP, rtol=1e-6)


# What is refused

WRONG_SHAPES = [
    ("op", "(2, 3)", lambda: gaussx.solve(K[:2], Y)),
    ("op", "(3,)", lambda: gaussx.logdet(Y)),
    ("op", "(2, 3, 3)", lambda: gaussx.factorize(np.stack([K, K]))),
    ("b", "(2,)", lambda: gaussx.solve(K, Y[:2])),
    ("b", "(1, 3)", lambda: gaussx.solve(K, Y[None])),
    ("y", "(3, 1)", lambda: lml(0, K, Y[:, None])),
    ("y", "(1,)", lambda: lml(0, K, Y[:1])),
    ("loc", "(1,)", lambda: lml(Y[:1], K, Y)),
    ("cov_operator", "(2, 3)", lambda: lml(0, K[:2], Y)),
    ("mask", "(2,)", lambda: lml(0, K, Y, mask=[True, False])),
    ("d", "(2,)", lambda: add_diagonal(K, Y[:2])),
    ("U", "(2, 3)", lambda: LowRankUpdate(K, K[:2])),
    ("d", "(3,)", lambda: LowRankUpdate(K, K[:, :2], Y)),
    ("V", "(3, 3)", lambda: LowRankUpdate(K, K[:, :2], V=K)),
    ("factors[1]", "(3,)", lambda: Kronecker(K, Y)),
    ("B", "(2, 3)", lambda: KroneckerSum(K, K[:2])),
    ("blocks[1]", "(3,)", lambda: BlockDiag(K, Y)),
    ("blocks", "(3, 3)", lambda: BlockDiag.stacked(K)),
    ("blocks[0][1]", "(3,)", lambda: Block([[K, Y], [Y[None], [[1]]]])),
    ("diagonal", "(2, 2, 3)", lambda: BlockTriDiag(np.ones((2, 2, 3)), np.ones((1, 2, 3)))),
    ("sub_diagonal", "(2, 3, 3)", lambda: BlockTriDiag(np.stack([K, K]), np.stack([K, K]))),
    ("column", "(3, 3)", lambda: Toeplitz(K)),
    ("mu", "(2,)", lambda: gaussx.to_natural(Y[:2], K)),
    ("eta1", "(2,)", lambda: GaussianExpFam(Y[:2], -K)),
    ("obs_values", "(3,)", lambda: gaussx.conditional(0, K, [0, 1], Y)),
    ("obs_idx", "(1, 2)", lambda: gaussx.conditional(0, K, [[0, 1]], Y[:2])),
    ("obs_idx", "(2,)", lambda: gaussx.conditional(0, K, [True, False], Y[:1])),
    ("K_XZ", "(2, 3)", lambda: gaussx.schur_complement(K, K[:2], I2)),
    ("S_u", "(2, 2)", lambda: gaussx.conditional_variance(Y, K, I2)),
    ("base_diag", "(2,)", lambda: gaussx.conditional_variance(Y[:2], K, K)),
    ("q_cov", "(2, 2)", lambda: gaussx.dist_kl_divergence(0, K, 0, I2)),
    ("p_loc", "(3, 1)", lambda: gaussx.dist_kl_divergence(Y[:, None], K, 0, K)),
    ("loc", "(2,)", lambda: MultivariateNormal(Y[:2], K)),
    ("precision", "(2, 3)", lambda: MultivariateNormal.from_precision(0, K[:2])),
    ("x", "(3, 1)", lambda: prior().log_prob(Y[:, None])),
    ("A", "(2, 2)", lambda: prior().predict(I2, 1)),
    ("noise", "(2,)", lambda: prior().predict(K, Y[:2])),
    ("H", "(2, 2)", lambda: prior().update(I2, Y[:2], 1)),
    ("y", "(3,)", lambda: prior().update(K[:2], Y, 1)),
    ("noise", "(2, 2)", lambda: prior().update(K, Y, psd(I2))),
    ("e", "(3,)", lambda: prior().constrain(K[:2], Y)),
]


@pytest.mark.parametrize(("name", "shape", "call"), WRONG_SHAPES)
def test_a_wrong_shape_names_the_argument_and_what_came(name, shape, call):
    with pytest.raises(ValueError) as raised:
        call()
    assert f"`{name}` must" in str(raised.value)
    assert shape in str(raised.value)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        (r"\(3, 3\) and \(2, 2\)", lambda: psd(K) + I2),
        (r"\(3, 3\) @ \(2, 2\)", lambda: psd(K) @ psd(I2)),
        ("add_diagonal", lambda: psd(K) + 0.1),
        ("add_diagonal", lambda: psd(K) + Y),
        (r"multiplier.*\(3,\)", lambda: psd(K) * Y),
        ("two or more", lambda: Kronecker(K)),
        ("at least one", lambda: BlockDiag()),
        ("`size` must be given", lambda: gaussx.Diagonal(2.0)),
        (r"`values`.*\(4,\).*\(3,\)", lambda: gaussx.Diagonal(Y, 4)),
        (r"`values`.*\(3, 3\)", lambda: gaussx.Diagonal(K)),
        (r"row 0.*\[2, 3\]", lambda: Block([[K, I2], [I2, I2]])),
        (r"\(3,\) and \(2,\)", lambda: GaussianExpFam(0, -K) + GaussianExpFam(0, -I2)),
        ("`y` is a masked array", lambda: lml(0, K, np.ma.masked_equal(Y, 2))),
        ("`idx` holds 3", lambda: prior().marginal([0, 3])),
        ("`idx` holds index 2 more than once", lambda: prior().marginal([2, -1])),
        ("`obs_idx` holds -4", lambda: prior().condition([-4], [1])),
    ],
)
def test_other_wrong_values(message, call):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("`op`.*complex", lambda: gaussx.solve(K + 0j, Y)),
        ("`op`.*complex", lambda: gaussx.logdet(lx.MatrixLinearOperator(jnp.asarray(K + 0j)))),
        ("`op`.*complex", lambda: gaussx.logdet(1j * lx.MatrixLinearOperator(jnp.asarray(K)))),
        ("`b`.*complex", lambda: gaussx.solve(K, jnp.asarray(1j * Y))),
        ("`loc`.*complex", lambda: lml(1j, K, Y)),
        ("`U`.*complex", lambda: LowRankUpdate(K, 1j * Y)),
        ("`column`.*complex", lambda: Toeplitz(1j * Y)),
        ("`noise`.*complex", lambda: prior().predict(K, 1j)),
        ("multiplier.*complex", lambda: 1j * psd(K)),
        ("`y`", lambda: lml(0, K, ["a", "b", "c"])),
        ("`y` holds dates", lambda: lml(0, K, np.arange(3).astype("datetime64[D]"))),
        ("`op`", lambda: gaussx.logdet([[1, 2], [3]])),
        ("`op`", lambda: gaussx.logdet(prior())),
        ("`mask`.*boolean", lambda: lml(0, K, Y, mask=[1, 0, 1])),
        ("`mask`.*boolean", lambda: jax.jit(lambda mask: lml(0, K, Y, mask=mask))(Y)),
        ("`idx`.*integers", lambda: prior().marginal([0.0])),
        ("`idx`.*integers", lambda: jax.jit(lambda idx: prior().marginal(idx))(Y)),
        ("`idx`.*traced boolean", lambda: jax.jit(lambda idx: prior().marginal(idx))(Y > 1)),
        ("`expfam`", lambda: gaussx.to_expectation((Y, -K))),
        ("`q`", lambda: gaussx.kl_divergence(prior(), K)),
    ],
)
def test_a_wrong_type_names_the_argument(message, call):
    with pytest.raises(TypeError, match=message):
        call()


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("loc", lambda: MultivariateNormal(None, K)),
        ("loc", lambda: lml(None, K, Y)),
        ("noise", lambda: prior().update(K, Y, None)),
        ("d", lambda: add_diagonal(K, None)),
    ],
)
def test_none_is_not_read_as_nan(name, call):
    with pytest.raises(TypeError, match=f"`{name}`"):
        call()


# The dense limit


def without_a_rule(size):
    return add_diagonal(Toeplitz(jnp.ones(size)), jnp.ones(size))


USES = {
    "solve": lambda op, y: gaussx.solve(op, y),
    "logdet": lambda op, y: gaussx.logdet(op),
    "diag_inv": lambda op, y: gaussx.diag_inv(op),
    "cholesky": lambda op, y: gaussx.cholesky(op) @ y,
    "sqrt": lambda op, y: gaussx.sqrt(op) @ y,
    "density": lambda op, y: lml(0, op, y),
    "kl": lambda op, y: gaussx.dist_kl_divergence(y, op, 0, op),
}


@pytest.mark.parametrize("use", USES)
def test_a_structure_without_a_rule_is_refused_above_the_limit(use):
    with pytest.raises(ValueError, match=r"8,193.*8,192.*scalar.*as_matrix\(\)") as refusal:
        jax.eval_shape(lambda y: USES[use](without_a_rule(8193), y), array(8193))
    assert ("gaussx.psd" in str(refusal.value)) == (use in ("solve", "logdet"))


def test_a_structure_without_a_rule_goes_dense_at_the_limit():
    assert jax.eval_shape(lambda y: lml(0, without_a_rule(8192), y), array(8192)).shape == ()


@pytest.mark.parametrize("use", USES)
def test_a_dense_operand_has_no_limit(use):
    def f(matrix, y):
        return USES[use](add_diagonal(2 * lx.MatrixLinearOperator(matrix), y), y)

    assert jax.eval_shape(f, array(8200, 8200), array(8200)).shape in [(), (8200,)]


def test_the_ways_past_the_limit_work():
    def grid():
        return add_diagonal(Kronecker(jnp.ones((100, 100)), jnp.ones((100, 100))), 0.1)

    with pytest.raises(ValueError, match="8,192"):
        jax.eval_shape(lambda: gaussx.logdet(grid()))
    assert jax.eval_shape(lambda: gaussx.logdet(psd(grid()))).shape == ()
    assert jax.eval_shape(lambda: gaussx.logdet(grid().as_matrix())).shape == ()


def test_a_traced_mask_that_would_need_a_large_dense_step_is_refused():
    def f(y, mask):
        return lml(0, Toeplitz(y), y, mask=mask)

    with pytest.raises(ValueError, match="traced `mask`"):
        jax.eval_shape(f, array(10_000), array(10_000, dtype=bool))


def test_a_large_scipy_sparse_matrix_is_not_made_dense():
    with pytest.raises(ValueError, match=r"8,192.*gaussx.psd"):
        gaussx.logdet(scipy.sparse.eye_array(100_000))


# Importing


def test_import_starts_no_backend_and_fixes_no_dtype():
    script = """
        import sys
        import jax

        jax.config.update("jax_enable_x64", False)
        import gaussx

        assert not jax.config.jax_enable_x64
        assert not {"numpyro", "pandas", "optimistix"} & set(sys.modules)
        jax.config.update("jax_num_cpu_devices", 3)  # Raises once a backend has started.
        assert len(jax.devices("cpu")) == 3

        for x64 in (False, True):
            jax.config.update("jax_enable_x64", x64)
            value = gaussx.log_marginal_likelihood(0, [[2, 1], [1, 2]], [1, 2])
            print(value.dtype, float(value))
    """
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    narrow, narrow_value, wide, wide_value = done.stdout.split()
    assert (narrow, wide) == ("float32", "float64")
    assert float(narrow_value) == pytest.approx(-3.3871832107, abs=1e-6)
    assert float(wide_value) == pytest.approx(-3.3871832107, abs=1e-10)


# explain


def test_explain_gives_both_readings_of_an_undeclared_matrix():
    covariance, general = gaussx.explain(K).split("As a general matrix")
    assert "Cholesky, O(n³)" in covariance and "LU, O(n³)" in general
    assert gaussx.explain(psd(K)) == "n = 3: dense Cholesky, O(n³)"


def test_explain_shows_each_node_with_its_size_and_cost():
    grid = add_diagonal(Kronecker(np.eye(30), np.eye(40)), 0.1)
    op = LowRankUpdate(BlockDiag(grid, K), np.ones((1203, 2)))
    lines = gaussx.explain(psd(op)).splitlines()
    assert lines[0].startswith("n = 1,203: ") and "O(" in lines[0]
    assert any(line.startswith("    n = 1,200: Kronecker") and "O(" in line for line in lines)
    assert "    n = 3: dense Cholesky, O(n³)" in lines
    assert not any("DENSE STEP" in line for line in lines)


def test_explain_flags_a_dense_step_and_a_refusal():
    assert "DENSE STEP" in gaussx.explain(without_a_rule(100))
    refusal = gaussx.explain(without_a_rule(10_000))
    assert "REFUSED" in refusal and "Toeplitz" in refusal and "as_matrix()" in refusal


def test_explain_computes_nothing():
    texts = []

    def f(factor):
        texts.append(gaussx.explain(psd(Kronecker(factor, factor))))

    jax.eval_shape(f, array(20_000, 20_000))
    assert texts[0].startswith("n = 400,000,000: ")


@pytest.mark.parametrize(
    "build",
    [
        lx.DiagonalLinearOperator,
        gaussx.Toeplitz,
        lambda x: gaussx.add_diagonal(gaussx.Kronecker(jnp.diag(x), jnp.eye(2)), x[0]),
        lambda x: gaussx.LowRankUpdate(gaussx.messages.diageye(3), x),
        lambda x: gaussx.BlockTriDiag(x[:, None, None], jnp.zeros((2, 1, 1))),
    ],
)
def test_a_batch_of_operators_is_refused_outside_vmap(build):
    parameters = jnp.array([[3.0, 1.0, 1.0], [4.0, 2.0, 1.0]])
    with pytest.raises(ValueError, match="vmap"):
        gaussx.logdet(jax.vmap(build)(parameters))
    batch = jax.vmap(lambda x: gaussx.MultivariateNormal(0, build(x)))(parameters)
    for use in (batch.entropy, lambda: batch.variance, lambda: batch.log_prob(batch.loc)):
        with pytest.raises(ValueError, match="vmap"):
            use()


def test_an_operator_is_not_silently_an_array():
    op = gaussx.Kronecker(np.eye(2), np.eye(2))
    with pytest.raises(TypeError, match="as_matrix"):
        np.asarray(op)
    np.testing.assert_allclose((pd.DataFrame(np.eye(4)) + op).as_matrix(), 2 * np.eye(4))


def test_python_numbers_do_not_widen_a_float32_matrix():
    A, identity = jnp.eye(2, dtype="float32"), gaussx.messages.diageye(2)
    for op in (
        add_diagonal(A, 1.0),
        jnp.float32(2) * identity,
        gaussx.psd(A) @ identity,
        gaussx.Kronecker(A, identity),
        gaussx.Block([[A, None], [None, identity]]),
    ):
        assert op.as_matrix().dtype == op.dtype == "float32"
