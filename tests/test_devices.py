"""Programs lower for accelerators, with no host callback and with full-precision products.

Exporting only traces, so these tests need no accelerator, and say nothing about its results.
"""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial import Delaunay
from test_conformance import OPERATORS, N, normal, spd

import gaussx as gx
from gaussx import gmrf, messages, ssm
from gaussx import observations as obs

KEY = jax.random.key(0)
STEPS = 70  # Long enough for a recurrence to take its accelerator path.


def rbf(count):
    return gx.KernelOperator(lambda x, z: jnp.exp(x @ z - (x @ x + z @ z) / 2), normal(count, 2))


def as_covariance(op, y):
    posterior = gx.MultivariateNormal(0, op).update(y, 1.0, 0.1)
    return gx.log_marginal_likelihood(posterior.sample(KEY), op, y), gx.diag_inv(op)


def as_general(op, y):
    return gx.solve(op, y), gx.logdet(op)


def roots(op, y):
    return gx.cholesky(op) @ y, gx.sqrt(op) @ y, gx.trace(gx.inv(op))


def iterative(op, y):
    F = gx.factorize(gx.add_diagonal(op, 0.1), method=gx.Iterative(KEY))
    return gx.log_marginal_likelihood(0, F, y), gx.MultivariateNormal(0, F).sample(KEY)


def gaussians(matrix, y):
    op, cross = gx.psd(matrix), matrix[:, :10]
    p, q = gx.MultivariateNormal(y, op), gx.MultivariateNormal.from_precision(0, op)
    natural = gx.GaussianExpFam(*gx.to_natural(y, op))
    return (
        gx.log_marginal_likelihood(0, op, y, mask=y > 0),
        gx.conditional(y, op, [1, 5], y[:2]),
        gx.schur_complement(op, cross, cross[:10]),
        gx.conditional_variance(y, cross, cross[:10]),
        gx.dist_kl_divergence(y, op, 0, 2 * op),
        gx.kl_divergence(p, q),
        gx.to_expectation(natural + natural),
        p.predict(cross.T, 0.1).entropy(),
        p.marginal(slice(12)).log_prob(y[:12]),
        q.constrain(y, 0).variance,
    )


def message_algebra(matrix, y):
    op, q = gx.psd(matrix), gx.MultivariateNormal(y, matrix)
    return (
        messages.trace_product(messages.add_outer(op, y), messages.gaussian_second_moment(q)),
        messages.scaled_outer(matrix, matrix),
        messages.gaussian_cross_moment(matrix, y, y),
        messages.gaussian_difference_moment(q),
        messages.gaussian_series_precision(matrix, matrix),
        messages.gaussian_coupled_precision(matrix, matrix, matrix),
        messages.gaussian_variational_covariance(messages.scale(2, matrix)),
    )


def observations(x, positive):
    counts = np.arange(len(x)) % 3
    cases = [
        (obs.Normal, positive, {"sigma": positive}),
        (obs.StudentT, positive, {"sigma": positive, "nu": positive}),
        (obs.Gamma, positive, {"phi": positive}),
        (obs.Poisson, counts, {"exposure": positive}),
        (obs.NegativeBinomial, counts, {"r": positive}),
        (obs.Bernoulli, counts % 2, {}),
        (obs.Binomial, obs.BinomialObservations(counts, counts + 1), {}),
    ]
    liks = [obs.ExponentialFamily(family)(y, **given) for family, y, given in cases]
    return [(obs.loglik(x, lik), obs.loggrad(x, lik), obs.loghessian(x, lik)) for lik in liks]


def built_observations(x, design):
    normal = obs.ExponentialFamily(obs.Normal)
    model = obs.CompositeObservationModel(
        obs.LinearlyTransformedObservationModel(normal, design),
        obs.NonlinearLeastSquaresModel(jnp.cumsum, len(x)),
    )
    custom = obs.AutoDiffObservationModel(lambda x: -(jnp.diff(x) ** 4), len(x))
    liks = model((x, x), sigma_0=1, sigma_1=1), custom()
    return [(obs.loggrad(x, lik), obs.loghessian(x, lik) @ x) for lik in liks]


def laplace(prior, exposure):
    lik = obs.ExponentialFamily(obs.Poisson)(np.arange(N) % 3, exposure=exposure)
    fit = gx.laplace(prior, lik)
    return fit.log_marginal_likelihood, fit.posterior.variance


def priors(rho, sd):
    ring, mesh = [(i, (i + 1) % 12) for i in range(12)], Delaunay(normal(12, 2))
    laws = [
        gmrf.ar1(12, rho=rho, sd=sd),
        gmrf.random_walk(12, sd=sd),
        gmrf.car(ring, rho=rho, sd=sd),
        gmrf.besag(ring, sd=sd),
        gmrf.bym2(ring, phi=rho, sd=sd),
        gmrf.matern(mesh, range=rho, sd=sd).predict(gmrf.design_matrix(mesh, mesh.points[:2])),
    ]
    return [law.log_prob(law.mean + sd) for law in laws]


def state_space(model, y):
    return (
        ssm.log_likelihood(model, y, mask=y[:, 0] > 0),
        ssm.rts_smoother(model, y),
        ssm.sample_posterior(model, y, KEY),
        ssm.forecast(model, y[2:], 2),
    )


def on(function, *names):
    """Cases that apply `function` to some of the operators of the conformance tests."""
    return {
        f"{function.__name__}: {name}": (
            function,
            lambda name=name: (OPERATORS[name](), np.ones(N)),
        )
        for name in names
    }


CASES = {
    **on(
        as_covariance,
        "dense",
        "signed low rank",
        "two Kronecker terms",
        "stacked blocks",
        "block tridiagonal",
        "Schur blocks",
        "Toeplitz",
        "sparse",
    ),
    **on(
        as_general,
        "Kronecker",
        "Kronecker sum",
        "general low rank",
        "general Kronecker",
        "general Kronecker sum",
        "indefinite block tridiagonal",
        "saddle point",
    ),
    **on(roots, "signed low rank", "Kronecker plus noise", "blocks"),
    **on(gaussians, "dense"),
    **on(message_algebra, "dense"),
    "kernel, iterative": (iterative, lambda: (rbf(600), np.ones(600))),  # Several tiles.
    "Matern": (
        lambda op, y: (gx.log_marginal_likelihood(0, op, y), op @ y),
        lambda: (gx.add_diagonal(ssm.Matern(normal(STEPS), 1.0), 0.1), np.ones(STEPS)),
    ),
    "observations": (observations, lambda: (normal(5), np.ones(5))),
    "built observations": (built_observations, lambda: (normal(12), normal(12, 12))),
    "laplace: covariance": (laplace, lambda: (gx.MultivariateNormal(0, spd(N)), np.ones(N))),
    "laplace: precision": (laplace, lambda: (gmrf.random_walk(N), np.ones(N))),
    "gmrf": (priors, lambda: (np.array(0.5), np.array(2.0))),
    "ssm": (
        state_space,
        lambda: (ssm.StateSpaceModel(spd(9) / 9, 1, normal(2, 9), 1, 0, 1), np.ones((STEPS, 2))),
    ),
}


def exported(function, *args):
    """The value and gradient for both platforms, in float32: the type that they would round."""
    leaves, tree = jax.tree.flatten(args)
    floats = {i: jnp.asarray(x, "float32") for i, x in enumerate(leaves) if is_float(x)}

    def loss(floats):
        results = function(*tree.unflatten(floats.get(i, x) for i, x in enumerate(leaves)))
        return sum(x.sum() for x in jax.tree.leaves(results) if is_float(x))

    program = jax.jit(jax.value_and_grad(loss))
    return jax.export.export(program, platforms=["cuda", "tpu"])(floats).mlir_module()


def is_float(x):
    return jnp.issubdtype(jnp.result_type(x), jnp.floating)


def faults(text):
    """The lines that call the host, or that multiply matrices below full precision."""
    calls = re.findall(r".*(?:custom_call @\w*callback|stablehlo\.(?:send|recv|outfeed)).*", text)
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    return calls + [line for line in products if line.count("HIGHEST") != 2]


@pytest.mark.parametrize("name", CASES)
def test_value_and_gradient_lower_for_gpu_and_tpu(name, monkeypatch):
    monkeypatch.setattr("gaussx._factor.sparse.factor.DENSE_UP_TO", 0)
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")  # It chooses the sparse plan.
    function, arguments = CASES[name]
    assert not faults(exported(function, *arguments()))


def test_a_rounded_product_and_a_callback_would_be_found():
    assert faults(exported(lambda a: a @ a, spd(3)))
    noisy = jax.jit(lambda x: jax.pure_callback(np.sin, x, x))
    assert faults(noisy.lower(np.ones(3)).as_text())


def test_the_low_rank_loop_for_cpu_caches_is_left_out():
    def density(U, y):
        return gx.log_marginal_likelihood(
            0, gx.LowRankUpdate(messages.diageye(len(y), y.dtype), U), y
        )

    args = jnp.ones((20_000, 32)), jnp.ones(20_000)
    assert "stablehlo.while" not in exported(density, *args)
    on_cpu = jax.export.export(jax.jit(density), platforms=["cpu"])(*args)
    assert "stablehlo.while" in on_cpu.mlir_module()
