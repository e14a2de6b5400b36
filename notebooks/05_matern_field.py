# %% [markdown]
# # A Matérn field on 50,000 nodes
#
# A Matérn field solves the stochastic PDE $(\kappa^2 - \Delta)\,\tau x = \text{white noise}$.
# Finite elements turn that into a Gaussian on the nodes of a mesh, with a *sparse precision*.
# The covariance of 50,000 nodes would take 20 GB, and we never form it. We fit the field's
# range, its standard deviation and the noise by gradient ascent on the exact marginal likelihood,
# and then map the posterior.

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from scipy.optimize import minimize
from scipy.spatial import Delaunay

from gaussx import gmrf

jax.config.update("jax_enable_x64", True)
plt.rcParams.update({"figure.constrained_layout.use": True, "legend.frameon": False})

# %% [markdown]
# ## The mesh
#
# We study the square $[0, 10]^2$. The boundary of a mesh reflects the field and inflates its
# variance, so the mesh reaches about one range further. Any triangulation will do; this one is
# of a grid.

# %%
ticks = np.linspace(-1.5, 11.5, 225)
mesh = gmrf.Mesh(Delaunay(np.stack(np.meshgrid(ticks, ticks), axis=-1).reshape(-1, 2)))

print(mesh)

# %% [markdown]
# ## The data
#
# The survey is simulated, so that we know the truth. It is denser in the west, and misses a
# round lake. The true field is a sum of random waves drawn from the Matérn spectrum, so it owes
# nothing to the mesh. `design_matrix` gives the sparse $A$ that interpolates from the nodes to
# the sites, and the model is $y = Ax + \varepsilon$.

# %%
truth = {"range": 1.5, "sd": 1.0, "noise_sd": 0.3}
rng = np.random.default_rng(0)

sites = 10 * np.column_stack([rng.beta(1, 1.8, 5000), rng.random(5000)])
sites = sites[np.linalg.norm(sites - [4, 6], axis=1) > 1.3]

waves, kappa = 2000, np.sqrt(8) / truth["range"]
frequencies = kappa * rng.normal(size=(2, waves)) / np.sqrt(rng.chisquare(2, waves))
phases = rng.uniform(0, 2 * np.pi, waves)


def true_field(points):
    return truth["sd"] * np.sqrt(2 / waves) * np.cos(points @ frequencies + phases).sum(1)


y = true_field(sites) + truth["noise_sd"] * rng.normal(size=len(sites))
A = gmrf.design_matrix(mesh, sites)

print(f"{len(y):,} observations; A has shape {A.shape} and {A.values.size:,} entries")

# %% [markdown]
# ## Gradient ascent
#
# `predict` gives the law of $y$, and its `log_prob` is the marginal likelihood. That takes two
# sparse factorisations: of the prior precision $Q$, and of $Q + A^\top A / \sigma^2$. We work
# with logarithms, to keep the parameters positive.


# %%
def model(logs):
    reach, sd, noise_sd = jnp.exp(logs)
    return gmrf.matern(mesh, range=reach, sd=sd), noise_sd**2


@jax.jit
@jax.value_and_grad
def evidence(logs):
    prior, noise = model(logs)
    return prior.predict(A, noise).log_prob(y)


# %% [markdown]
# The data fix the ratio of `sd` to `range` far better than either one, so the likelihood has a
# narrow ridge, and plain gradient steps would zigzag. L-BFGS rescales them by the curvature that
# it learns from the gradients. The function above compiles once, and SciPy calls it.

# %%
start, history = np.log([0.7, 0.6, 0.5]), []


def loss(logs):
    value, gradient = evidence(logs)
    history.append(float(value))
    return -value, -gradient


logs = minimize(loss, start, jac=True, method="L-BFGS-B", options={"ftol": 1e-6}).x

print(f"log likelihood {history[0]:.2f} → {max(history):.2f} in {len(history)} evaluations")
for name, first, last in zip(truth, np.exp(start), np.exp(logs), strict=True):
    print(f"{name:>8} {first:6.3f} → {last:6.3f}   (truth {truth[name]})")

fig, ax = plt.subplots(figsize=(6, 3))
ax.plot(np.maximum.accumulate(history), "o-")
ax.set(xlabel="evaluation", ylabel="best log likelihood", title="Gradient ascent")
plt.show()

# %% [markdown]
# The noise and the ratio of `sd` to `range` are within 5% of the truth. Each of those two alone
# is low, because the square is only about seven ranges wide, and this draw of the field happens
# to be calm: its own standard deviation over the square is 0.81.
#
# ## The posterior
#
# `update` adds $A^\top A / \sigma^2$ to the precision, which stays sparse. All the marginal
# variances then come from one selected inversion. They are exact, not estimated from samples.


# %%
@jax.jit
def posterior_maps(logs):
    prior, noise = model(logs)
    posterior = prior.update(A, y, noise)
    return posterior.mean, jnp.sqrt(posterior.variance)


mean, sd = map(np.asarray, posterior_maps(logs))

fig, axes = plt.subplots(1, 2, figsize=(11, 4.6))
for ax, field, title, colours in [
    (axes[0], mean, "Posterior mean", {"cmap": "RdBu_r", "vmin": -3, "vmax": 3}),
    (axes[1], sd, "Posterior standard deviation", {"cmap": "viridis", "vmin": 0, "vmax": 1}),
]:
    image = ax.tripcolor(*mesh.points.T, mesh.triangles, field, shading="gouraud", **colours)
    ax.set(xlim=(0, 10), ylim=(0, 10), aspect="equal", title=title)
    fig.colorbar(image, ax=ax)
axes[1].plot(*sites.T, ".", color="white", markersize=1, alpha=0.6)
plt.show()

# %% [markdown]
# The white dots are the sites. The uncertainty grows towards the east, where they thin out. In
# the lake it approaches the prior's, and the mean falls back towards zero.
#
# ## Are the error bars right?
#
# If they are, the truth lies within 1.96 standard deviations of the mean at about 95% of nodes.

# %%
nodes = rng.choice(np.flatnonzero((abs(mesh.points - 5) <= 5).all(1)), 3000, replace=False)
errors = true_field(mesh.points[nodes]) - mean[nodes]

print(f"root mean square error {np.sqrt(np.mean(errors**2)):.3f}")
print(f"inside the 95% interval {np.mean(abs(errors) < 1.96 * sd[nodes]):.1%}")
