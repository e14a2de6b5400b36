"""One gradient of a NumPyro model's potential energy, which is what each step of NUTS costs."""

import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp

import gaussx
from gaussx import gmrf

from .contenders import jax_gradient
from .harness import Contender, Peer, Workload
from .workloads import rbf


def potential(model, sites: list[str]) -> Contender:
    """The energy and its gradient in the unconstrained sites. The other inputs are the model's."""
    from numpyro.infer.util import potential_energy

    def energy(**inputs):
        data = {name: x for name, x in inputs.items() if name not in sites}
        return potential_energy(model, (), data, {name: inputs[name] for name in sites})

    return jax_gradient(energy, sites)


def kronecker(side: int) -> Workload:
    import numpyro
    import numpyro.distributions as dist

    def contender(law) -> Contender:
        def model(t, y):
            scales = numpyro.sample("scales", dist.LogNormal().expand([4]).to_event(1))
            A, B = rbf(t, scales[0], scales[1]), rbf(t, scales[2], 1.0)
            numpyro.sample("y", law(A, B, scales[3]), obs=y)

        return potential(model, ["scales"])

    def ours(A, B, noise):
        K = gaussx.add_diagonal(gaussx.Kronecker(A, B), noise)
        return gaussx.numpyro.MultivariateNormal(0, K)

    def dense(A, B, noise):
        return dist.MultivariateNormal(0, jnp.kron(A, B) + noise * jnp.eye(side**2))

    inputs = {
        "t": np.linspace(0, 10, side)[:, None],
        "y": np.random.default_rng(0).normal(size=side**2),
        "scales": np.log([1.0, 1.5, 2.0, 0.1]),
    }
    name = f"NumPyro model, Kronecker + noise, {side} × {side}"
    return Workload(name, inputs, contender(ours), {"NumPyro dense": Peer(contender(dense), 10)})


def car(side: int) -> Workload:
    """Counts on a grid, over a latent CAR field.

    NumPyro's `CAR` takes the eigenvalues of the graph once, in O(n³) when it is traced. Its
    gradient then needs no factorisation, which holds for this one family of precisions.
    """
    import numpyro
    import numpyro.distributions as dist

    line = sp.diags_array([1.0, 1.0], offsets=[-1, 1], shape=(side, side))
    W = sp.csr_matrix(sp.kronsum(line, line))
    graph = gmrf.Graph(W)

    def contender(law) -> Contender:
        def model(y, W):
            rho = numpyro.sample("rho", dist.Uniform())
            sd = numpyro.sample("sd", dist.LogNormal())
            x = numpyro.sample("x", law(rho, sd, W))
            numpyro.sample("y", dist.Poisson(jnp.exp(x)).to_event(1), obs=y)

        return potential(model, ["rho", "sd", "x"])

    def ours(rho, sd, _):
        return gaussx.numpyro.MultivariateNormal(0, gmrf.car(graph, rho=rho, sd=sd).cov_operator)

    def dense(rho, sd, W):
        return dist.MultivariateNormal(0, precision_matrix=(jnp.diag(W.sum(1)) - rho * W) / sd**2)

    def special(rho, sd, _):
        return dist.CAR(0.0, rho, sd**-2, W, is_sparse=True)

    rng = np.random.default_rng(0)
    x = rng.normal(size=side**2)
    sites = {"rho": np.array(2.0), "sd": np.array(0.1), "x": x}
    peers = {"NumPyro dense": Peer(contender(dense), 10), "NumPyro CAR": Peer(contender(special))}
    return Workload(
        f"NumPyro model, sparse CAR, {side} × {side} grid",
        {"y": rng.poisson(np.exp(x)), "W": W.toarray()} | sites,
        contender(ours),
        peers,
    )


ROWS = {"numpyro_kronecker": (kronecker, 24, 8), "numpyro_car": (car, 24, 12)}
