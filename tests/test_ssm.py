"""State-space models against the dense joint Gaussian, statsmodels, mpmath and published values."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from statsmodels.datasets import nile
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

from gaussx import ssm
from gaussx._kernels import chain, loops
from gaussx.ssm import _series, _smoother, _sweep

close = partial(np.testing.assert_allclose, rtol=1e-9, atol=1e-9, equal_nan=False)


def covariances(rng, *shape, rank=None):
    roots = rng.normal(size=(*shape, rank or shape[-1] + 1))
    return roots @ roots.mT / roots.shape[-1]


def random_parts(seed, T, d, m, rank=None):
    """A model in which everything varies over time, with data and a mask."""
    rng = np.random.default_rng(seed)
    parts = (
        rng.normal(size=(T, d, d)) * 0.8 / d**0.5,
        covariances(rng, T, d, rank=rank),
        rng.normal(size=(T, m, d)),
        covariances(rng, T, m),
        rng.normal(size=d),
        covariances(rng, d),
        rng.normal(size=(T, d)),
        rng.normal(size=(T, m)),
    )
    mask = rng.uniform(size=(T, m)) < 0.7
    mask[1] = False
    return parts, np.where(mask, rng.normal(size=(T, m)), np.nan), mask


def block_diagonal(blocks, xp):
    T, n, k = blocks.shape
    return (xp.eye(T)[:, None, :, None] * blocks[:, :, None]).reshape(T * n, T * k)


def dense(parts, y, mask, xp=np):
    """The log-likelihood, and the mean and covariance of all the states, by dense algebra."""
    A, Q, H, R, mean, cov, b, c = parts
    T, d = b.shape
    shift = block_diagonal(A, xp)
    paths = xp.linalg.inv(xp.eye(T * d) - xp.eye(T * d, k=-d) @ shift)
    mean = paths @ xp.concatenate([mean, b[:-1].ravel()])
    cov = paths @ block_diagonal(xp.concatenate([cov[None], Q[:-1]]), xp) @ paths.T
    seen = np.flatnonzero(mask)
    H, R = block_diagonal(H, xp)[seen], block_diagonal(R, xp)[seen][:, seen]
    S, v = H @ (cov + cov.T) @ H.T / 2 + (R + R.T) / 2, (y - c).ravel()[seen] - H @ mean
    cov, inverse = (cov + cov.T) / 2, xp.linalg.inv(S)
    value = -0.5 * (v @ inverse @ v + xp.linalg.slogdet(2 * np.pi * S)[1])
    gain = cov @ H.T @ inverse
    return value, (mean + gain @ v).reshape(T, d), (cov - gain @ H @ cov).reshape(T, d, T, d)


def dense_smoother(parts, y, mask, xp=np):
    value, means, cov = dense(parts, y, mask, xp)
    t = np.arange(len(y))
    return means, cov[t, :, t], cov[t[:-1], :, t[1:]], value


def statsmodels(parts, y):
    A, Q, H, R, mean, cov, b, c = parts
    model = KalmanSmoother(y.shape[1], len(mean), tolerance=0)
    model.bind(y.copy())
    names = "transition", "state_cov", "design", "obs_cov", "state_intercept", "obs_intercept"
    for name, part in zip(names, (A, Q, H, R, b, c), strict=True):
        model[name] = np.moveaxis(part, 0, -1)
    model["selection"] = np.eye(len(mean))
    model.initialize_known(mean, cov)
    return model.smooth()


def assert_smoothed(actual, expected, **tolerances):
    for a, b in zip(actual, expected, strict=True):
        close(a, b, **tolerances)


def test_nile():
    y = nile.load_pandas().data["volume"]
    model = ssm.StateSpaceModel(1, 1469.1, 1, 15099, 0, 1e7)
    gaps = np.ones(100, bool)
    gaps[20:40] = gaps[60:80] = False
    close(ssm.log_likelihood(model, y), -641.585578, atol=1e-6)
    close(ssm.log_likelihood(model, y.where(gaps), mask=pd.Series(gaps)), -389.626978, atol=1e-6)


def test_first_step_uses_the_prior_as_it_is():
    close(ssm.log_likelihood(ssm.StateSpaceModel(0.5, 3, 1, 1, 100, 1), [101]), -1.5155121235)


@settings(derandomize=True, phases=[Phase.generate], deadline=None, max_examples=5)
@given(st.integers(0, 2**32 - 1), st.sampled_from([1, 4]))
def test_multivariate_series_with_gaps_matches_statsmodels(seed, rank):
    # Long enough to go by windows, the first of which is short.
    parts, y, mask = random_parts(seed, 1001, 3, 2, rank)
    model, expected = ssm.StateSpaceModel(*parts), statsmodels(parts, y)
    lagged = expected.smoothed_state_autocov.T[:-1]
    moments = expected.smoothed_state.T, expected.smoothed_state_cov.T, lagged, expected.llf
    assert_smoothed(ssm.rts_smoother(model, y, mask=mask), moments)
    moments = expected.filtered_state.T, expected.filtered_state_cov.T
    moments += expected.predicted_state.T[:-1], expected.predicted_state_cov.T[:-1], expected.llf
    assert_smoothed(ssm.kalman_filter(model, y, mask=mask), moments)


def test_gains_are_reused_only_while_the_same_outputs_are_seen():
    T = 600
    varying, _, _ = random_parts(6, T, 2, 2)
    parts = [part[0] for part in varying[:4]] + list(varying[4:])
    y = np.random.default_rng(0).normal(size=(T, 2))
    y[150], y[300:450, 0] = np.nan, np.nan
    expected = statsmodels([np.stack([x] * T) for x in parts[:4]] + parts[4:], y)
    smoothed = ssm.rts_smoother(ssm.StateSpaceModel(*parts), y, mask=np.isfinite(y))
    lagged = expected.smoothed_state_autocov.T[:-1]
    moments = expected.smoothed_state.T, expected.smoothed_state_cov.T, lagged, expected.llf
    assert_smoothed(smoothed, moments, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("d, m, rank", [(10, 3, None), (10, 3, 2), (2, 7, None)])
def test_many_states_or_outputs(d, m, rank):
    parts, y, mask = random_parts(0, 5, d, m, rank)
    parts, given = list(parts), list(parts)
    if m > d:  # Variances, one of them zero and NaN where missing, are taken a few at a time.
        variances = np.diagonal(parts[3], 0, 1, 2) * (np.arange(m) > 0)
        parts[3], given[3] = variances[..., None] * np.eye(m), np.where(mask, variances, np.nan)
    given[0], given[2] = given[0][:-1], np.where(mask[..., None], given[2], np.nan)
    smoothed = ssm.rts_smoother(ssm.StateSpaceModel(*given), y, mask=mask)
    assert_smoothed(smoothed, dense_smoother(parts, y, mask))


def test_many_outputs_take_linear_memory():
    m = 3000
    model = ssm.StateSpaceModel(np.eye(2), 1.0, np.ones((m, 2)), np.ones(m), 0, 1)
    program = str(jax.make_jaxpr(jax.grad(ssm.log_likelihood))(model, jnp.ones((3, m))))
    shapes = re.findall(r"f64\[([\d,]+)\]", program)
    assert max(np.prod([int(n) for n in shape.split(",")]) for shape in shapes) < 100 * m


def test_derivatives_of_each_order_hold_at_singular_covariances():
    parts, y, mask = random_parts(1, 4, 2, 2, rank=1)
    mask[0, 1] = mask[2] = True
    parts = (*parts[:3], parts[3] * np.array([[0, 0], [0, 1]]), *parts[4:])
    point, rng = (parts, np.nan_to_num(y)), np.random.default_rng(0)
    direction = jax.tree.map(lambda x: rng.normal(size=x.shape), point)

    def ours(parts, y):
        model, y = ssm.StateSpaceModel(*parts), jnp.where(mask, y, jnp.nan)
        return (*ssm.rts_smoother(model, y, mask=mask)[:3], ssm.log_likelihood(model, y, mask=mask))

    def derivatives(fn):
        def along(t, _):
            results = fn(*jax.tree.map(lambda x, dx: x + t * dx, point, direction))
            return t, jnp.stack(
                [(x * np.cos(np.arange(x.size)).reshape(x.shape)).sum() for x in results]
            )

        def scanned(t):
            return (jax.lax.scan(along, t, length=1)[1][0],) * 2

        return jax.jit(lambda t: jax.jvp(jax.jacrev(scanned, has_aux=True), (t,), (1.0,)))(0.0)

    expected = derivatives(lambda parts, y: dense_smoother(parts, y, mask, jnp))
    close(derivatives(ours), expected, rtol=1e-8)


def precise(parts, y):
    """`dense_smoother` in 60 digits, for a constant model with one output and no offsets."""
    with mpmath.workdps(60):
        A, Q, H, R, cov = (np.vectorize(mpmath.mpf)(np.asarray(x, float)) for x in parts)
        T, d = len(y), len(A)
        joint = np.empty((T, d, T, d), object)
        for s in range(T):
            block = cov
            for t in range(s, T):
                joint[t, :, s], joint[s, :, t], block = block, block.T, A @ block
            cov = A @ cov @ A.T + Q
        cross = joint @ H
        S = np.tensordot(H, cross, (0, 1)) + R * np.eye(T, dtype=int)
        gain = cross @ np.array((mpmath.matrix(S.tolist()) ** -1).tolist())
        covs = [joint[t, :, t] - gain[t] @ cross[t].T for t in range(T)]
        return (gain @ np.asarray(y, float)).astype(float), np.array(covs, float)


TREND = [[1, 1], [0, 1]]
HARD = {
    "diffuse trend": (TREND, np.diag([0.1, 0.01]), [1, 0], 0.5, 1e7 * np.eye(2)),
    "AR(2), observed exactly": ([[0.5, 0.3], [1, 0]], np.diag([1, 0]), [1, 0], 0, np.eye(2)),
    "ARMA, observed exactly": (
        [[0.7, 1], [0, 0]],
        [[1, 0.25], [0.25, 0.0625]],
        [1, 0],
        0,
        np.eye(2),
    ),
    "spline, observed exactly": (TREND, np.diag([0, 1]), [1, 0], 0, 1e7 * np.eye(2)),
    "no process noise": (TREND, np.zeros((2, 2)), [1, 1], 1, 1e7 * np.eye(2)),
    "known start": (TREND, np.diag([0, 1]), [1, 0], 1, np.zeros((2, 2))),
}


def model_of(parts, dtype):
    A, Q, H, R, cov = (np.asarray(x, dtype) for x in parts)
    return ssm.StateSpaceModel(A, Q, H, R, 0, cov)


@pytest.mark.parametrize("name", HARD)
@pytest.mark.parametrize("dtype, margin", [("float64", 1e-11), ("float32", 1e-3)])
def test_hard_models_keep_their_digits(name, dtype, margin):
    y = np.sin(np.arange(30.0)).astype(dtype)
    means, covs, *_ = ssm.rts_smoother(model_of(HARD[name], dtype), y)
    assert means.dtype == covs.dtype == dtype
    assert_smoothed((means, covs), precise(HARD[name], y), rtol=0, atol=margin)
    assert (covs == covs.mT).all() and (np.diagonal(covs, 0, 1, 2) >= 0).all()
    assert np.linalg.eigvalsh(covs).min() >= -4 * np.finfo(dtype).eps * covs.max()


def test_diffuse_start_in_float32_over_a_long_series():
    rng = np.random.default_rng(0)
    y = np.cumsum(np.cumsum(1e-4 * rng.normal(size=10_000))) + 0.01 * rng.normal(size=10_000)
    parts, y = (TREND, 1e-8 * np.eye(2), [1, 0], 1e-4, 1e4 * np.eye(2)), y.astype("float32")
    single = ssm.log_likelihood(model_of(parts, "float32"), y)
    assert single.dtype == "float32"
    close(single, ssm.log_likelihood(model_of(parts, "float64"), y), rtol=1e-4)


def test_draws_have_the_joint_posterior_and_its_derivative():
    parts, y, mask = random_parts(2, 4, 2, 2, rank=1)
    count = 40_000

    def draws(scale):
        model = ssm.StateSpaceModel(parts[0], scale * parts[1], *parts[2:])
        return ssm.sample_posterior(model, y, jax.random.key(0), (2, count // 2), mask=mask)

    run = jax.jit(lambda scale: jax.jvp(draws, (scale,), (1.0,)))
    paths, slopes = run(1.0)
    assert paths.shape == (2, count // 2, 4, 2)
    close(slopes, (run(1 + 1e-6)[0] - run(1 - 1e-6)[0]) / 2e-6, atol=1e-6)
    _, mean, cov = dense(parts, y, mask)
    paths, error = np.reshape(paths, (count, 8)), 5 * (2 / count) ** 0.5 * cov.max()
    close(paths.mean(0), mean.ravel(), atol=5 * (cov.max() / count) ** 0.5)
    close(np.cov(paths.T), cov.reshape(8, 8), atol=error)


def test_forecast():
    parts, y, mask = random_parts(3, 7, 2, 2)
    mask[4:] = False
    means, covs = (x[4:] for x in dense_smoother(parts, y, mask)[:2])
    H, R, c = parts[2][4:], parts[3][4:], parts[7][4:]
    expected = means, covs, (H @ means[..., None])[..., 0] + c, H @ covs @ H.mT + R
    assert_smoothed(ssm.forecast(ssm.StateSpaceModel(*parts), y[:4], 3, mask=mask[:4]), expected)


def test_failure_is_nan_for_its_own_batch_member():
    def loss(Q, R):
        model = ssm.StateSpaceModel(np.eye(2), Q, [[1, 2], [1, 2]], R, 0, 1)
        return ssm.log_likelihood(model, np.ones((3, 2)))

    Q = np.array([np.eye(2), np.ones((2, 2)), [[1, 2], [2, 1]], np.eye(2), np.eye(2)])
    R = np.array([[1, 1], [0, 1], [1, 1], [1, -0.01], [0, 0]])
    value, (in_Q, in_R) = jax.jit(jax.vmap(jax.value_and_grad(loss, (0, 1))))(Q, R)
    for x in (value, in_Q, in_R):
        assert np.isfinite(x[:2]).all() and np.isnan(x[2:]).all()
    close(in_Q[:2], in_Q[:2].mT)


def test_a_large_batch_compiles():
    """XLA gives large reductions to a library, which a loop in one kernel could not call."""
    parts, y, mask = random_parts(4, 16, 2, 1)
    scales = np.linspace(1, 2, 10_000)

    def smooth(scale):
        return ssm.rts_smoother(ssm.StateSpaceModel(scale * parts[0], *parts[1:]), y, mask=mask)

    last = [x[-1] for x in jax.jit(jax.vmap(smooth))(scales)]
    assert_smoothed(last, dense_smoother((2 * parts[0], *parts[1:]), y, mask))


def test_lanes_for_accelerators_give_the_serial_result(monkeypatch):
    monkeypatch.setattr(_sweep, "rarely", lambda needed, careful, usual: (needed, usual()))

    @jax.jit
    def both(parts, y, mask):
        series, _ = _series.as_series(ssm.StateSpaceModel(*parts), y, mask)
        items = _sweep._arguments(series.roots, series.y, series.mask)
        failed, lanes = _sweep._in_lanes(*items, True)
        serial = _sweep._in_turn(loops.plain_scan, *items, True)
        back = serial.gains.root, serial.gains.backward.link, serial.gains.backward.cov
        at_once = jax.tree.map(lambda x: x[:-1], _smoother._moments_at_once(*back))
        in_turn = jax.tree.map(
            lambda x: x[:-1], _smoother._moments_in_turn(loops.plain_scan, *back)
        )
        return (failed, (lanes, at_once)), (serial, in_turn)

    parts, y, mask = random_parts(5, 101, 2, 1)
    (failed, lanes), serial = both(parts, y, mask)
    assert not failed
    assert_smoothed(*map(jax.tree.leaves, (lanes, serial)))
    # Each output is now an exact function of the state before it.
    A, Q, H, R = (
        np.broadcast_to(x, p.shape)
        for x, p in zip(HARD["spline, observed exactly"], parts[:4], strict=False)
    )
    assert both((1.0 * A, 1.0 * Q, 1.0 * H, 1.0 * R, *parts[4:]), y, mask)[0][0]


@pytest.mark.parametrize("reverse, two_sided", [(False, False), (True, True)])
def test_recurrence_in_lanes_and_in_windows(reverse, two_sided):
    rng = np.random.default_rng(0)
    links, x = rng.normal(size=(2, 4999, 2, 2)) / 2
    before, y = np.empty_like(x), np.eye(2)
    for i in range(len(x))[:: -1 if reverse else 1]:
        link = links[i].T if reverse else links[i]
        before[i], y = y, link @ y @ (link.T if two_sided else np.eye(2)) + x[i]
    for run in (chain._in_lanes, partial(chain._in_turn, loops.kernel_scan)):
        run = jax.jit(partial(run, reverse=reverse, two_sided=two_sided))
        assert_smoothed(run(links, x, np.eye(2)), (before, y))


def test_value_and_gradient_lower_for_gpu_and_tpu_without_a_long_loop():
    model, y = model_of(HARD["diffuse trend"], "float32"), jnp.ones(5000, "float32")
    leaves, tree = jax.tree.flatten(model)
    program = jax.jit(jax.value_and_grad(lambda x: ssm.log_likelihood(tree.unflatten(x), y)))
    for platform in ("cuda", "tpu"):
        text = jax.export.export(program, platforms=[platform])(leaves).mlir_module()
        assert not re.search(r"custom_call @\w*callback|xla_cpu", text)
        assert "tensor<99x51x" in text, "lanes"


GOOD = {"transition": TREND, "process_noise": 1, "obs_model": [1, 0], "obs_noise": 1}
GOOD |= {"init_mean": 0, "init_cov": 1}


def test_a_vector_transition_is_blamed_for_the_number_of_states():
    with pytest.raises(ValueError, match=r"`transition` \(2,\).*1 state"):
        ssm.StateSpaceModel(**GOOD | {"transition": [0.9, 0.8]})


@pytest.mark.parametrize(
    "name, value",
    [
        ("transition", np.ones((3, 2))),
        ("process_noise", np.ones((4, 3, 3))),
        ("obs_model", np.ones((1, 3))),
        ("obs_noise", np.ones(4)),
        ("init_mean", np.ones((2, 1))),
        ("init_cov", np.ones((5, 2, 2))),
        ("state_offset", np.ones((3, 2))),
    ],
)
def test_a_wrong_shape_is_named(name, value):
    with pytest.raises(ValueError, match=f"^`{name}`"):
        ssm.log_likelihood(ssm.StateSpaceModel(**GOOD | {name: value}), np.ones(5))


def test_wrong_data_are_named():
    model = ssm.StateSpaceModel(**GOOD)
    for y in (np.ones((5, 2)), [], 1.0):
        with pytest.raises(ValueError, match="`y` must have shape"):
            ssm.kalman_filter(model, y)
    with pytest.raises(ValueError, match=r"not finite at step 1.*mask"):
        ssm.rts_smoother(model, [1, np.nan])
    with pytest.raises(TypeError, match="`mask` must be boolean"):
        ssm.log_likelihood(model, [1, 2], mask=[1, 0])
    with pytest.raises(ValueError, match="`mask` must have shape"):
        ssm.log_likelihood(model, [1, 2], mask=[True])
    with pytest.raises(ValueError, match="`steps`"):
        ssm.forecast(model, [1, 2], -1)


def test_the_gradient_in_the_transition_after_a_diffuse_start_in_float32():
    rng = np.random.default_rng(0)
    y = (0.01 * (np.cumsum(np.cumsum(0.1 * rng.normal(size=40))) + rng.normal(size=40))).astype(
        "f4"
    )

    def exact(a):
        A, H, P = mpmath.matrix([[1, 1], [0, a]]), mpmath.matrix([[1, 0]]), mpmath.eye(2) * 1e4
        mean, total = mpmath.zeros(2, 1), 0
        for value in y.tolist():
            v, F = value - mean[0], P[0, 0] + 1e-4
            K, total = P * H.T / F, total - (mpmath.log(F) + v * v / F) / 2
            mean, P = A * (mean + K * v), A * (P - K * K.T * F) * A.T + mpmath.diag([0, 1e-6])
        return total

    def ours(a):
        A, Q, H = jnp.array([[1, 1], [0, a]]), np.array([0, 1e-6], "f4"), np.array([1, 0], "f4")
        return ssm.log_likelihood(ssm.StateSpaceModel(A, Q, H, 1e-4, 0, 1e4), y)

    with mpmath.workdps(40):
        expected = float(mpmath.diff(exact, 1))
    slope = jax.jit(jax.grad(ours))(np.float32(1))
    assert slope.dtype == "f4" and abs(slope / expected - 1) < 2e-3


def test_a_gain_that_is_still_falling_is_not_reused():
    count, prior = 50_000, 1e6  # Two levels of which only the sum is seen.
    y = (3 + np.random.default_rng(0).normal(size=count)).astype("f4")
    model = ssm.StateSpaceModel(np.eye(2, dtype="f4"), 0, np.ones(2, "f4"), 1, 0, prior)
    x, spread = y.astype(float), 1 + 2 * prior * count
    squares = count * x.var() + count * x.mean() ** 2 / spread
    expected = -0.5 * (squares + np.log(spread) + count * np.log(2 * np.pi))
    assert abs(ssm.log_likelihood(model, y) / expected - 1) < 1e-5
