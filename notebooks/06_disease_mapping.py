# %% [markdown]
# # Mapping disease risk
#
# Counts of a rare disease in small areas are noisy: a county with few births can have a rate of
# zero, or several times the average, by chance. A spatial prior lets neighbours share evidence.
# We fit the BYM2 model to sudden infant deaths in the 100 counties of North Carolina, 1974–78.
#
# The data are from N. Cressie, *Statistics for Spatial Data* (Wiley, 1993), and come with libpysal.

# %%
import geopandas
import jax
import jax.numpy as jnp
import libpysal
import matplotlib.pyplot as plt
import numpy as np
import scipy.optimize
import scipy.sparse
from matplotlib.colors import LogNorm, Normalize

import gaussx
from gaussx import gmrf
from gaussx.observations import ExponentialFamily, LinearlyTransformedObservationModel, Poisson

jax.config.update("jax_enable_x64", True)
plt.rcParams.update({"figure.constrained_layout.use": True})

counties = geopandas.read_file(libpysal.examples.get_path("sids2.shp"))
deaths, births = counties["SID74"], counties["BIR74"]
neighbours = libpysal.io.open(libpysal.examples.get_path("sids2.gal")).read()
neighbours.id_order = list(counties["FIPSNO"].astype(str))
graph = gmrf.Graph(neighbours.sparse)

expected = births * deaths.sum() / births.sum()
print(
    f"{deaths.sum():.0f} deaths in {births.sum():,.0f} births; {sum(deaths == 0)} counties had none"
)

# %% [markdown]
# ## The model
#
# The deaths in county *i* are Poisson with mean *Eᵢ* exp(β + *bᵢ*), where *Eᵢ* is the number
# expected at the state's rate. The effect *b* has standard deviation σ, and a share φ of its
# variance is spatially smooth. `bym2` holds *b* and then its smooth part, so with the intercept
# the latent vector has 201 entries. The design matrix picks out β + *bᵢ*.

# %%
n = len(deaths)
design = scipy.sparse.hstack([scipy.sparse.eye_array(n, 2 * n), np.ones((n, 1))])
model = LinearlyTransformedObservationModel(ExponentialFamily(Poisson), design)
likelihood = model(deaths, exposure=expected)


def fit(theta):
    field = gmrf.bym2(graph, sd=jnp.exp(theta[0]), phi=jax.nn.sigmoid(theta[1]))
    prior = gaussx.MultivariateNormal(0, gaussx.BlockDiag(field.cov_operator, [[100.0]]))
    return gaussx.laplace(prior, likelihood)


# %% [markdown]
# The data say little about φ, so the hyperparameters get weak priors: φ is uniform, and σ is
# exponential with mean 1. We maximise their posterior on the log and logit scales. The gradient
# passes through the mode that `laplace` finds.


# %%
@jax.jit
@jax.value_and_grad
def loss(theta):
    log_prior = (
        theta[0] - jnp.exp(theta[0]) + jax.nn.log_sigmoid(theta[1]) + jax.nn.log_sigmoid(-theta[1])
    )
    return -fit(theta).log_marginal_likelihood - log_prior


optimum = scipy.optimize.minimize(loss, np.zeros(2), jac=True)
result = fit(optimum.x)
assert optimum.success and result.converged
print(f"σ = {np.exp(optimum.x[0]):.2f}, φ = {jax.nn.sigmoid(optimum.x[1]):.2f}")
print(f"log marginal likelihood {result.log_marginal_likelihood:.1f}")

# %% [markdown]
# ## The maps
#
# `predictor` is the posterior of each county's log relative risk, given these hyperparameters.

# %%
log_risk = result.predictor
mean, sd = log_risk.mean, jnp.sqrt(log_risk.variance)
ratios = LogNorm(1 / 4, 4, clip=True)
panels = [
    (
        "Deaths over expected deaths (none is shown as ¼)",
        np.maximum(deaths / expected, 1 / 4),
        ratios,
    ),
    ("Relative risk: posterior median", jnp.exp(mean), ratios),
    (
        "Probability that the relative risk is above 1",
        jax.scipy.stats.norm.cdf(mean / sd),
        Normalize(0, 1),
    ),
]

figure, axes = plt.subplots(3, figsize=(8, 8))
for ax, (title, values, norm) in zip(axes, panels, strict=True):
    counties.plot(np.asarray(values), ax=ax, cmap="RdBu_r", norm=norm, edgecolor="0.4", lw=0.3)
    ax.set(title=title, aspect=1 / np.cos(np.radians(35.5)))
    ax.set_axis_off()
    ticks = [0.25, 0.5, 1, 2, 4] if norm is ratios else None
    bar = figure.colorbar(ax.collections[0], shrink=0.7, format="%g", ticks=ticks)
    bar.minorticks_off()
plt.show()

for i in np.argsort(-mean)[:3].tolist():
    low, middle, high = np.exp(mean[i] + sd[i] * np.array([-1.96, 0, 1.96]))
    print(f"{counties['NAME'][i]}: {middle:.1f} times the state's rate ({low:.1f} to {high:.1f})")

# %% [markdown]
# The raw ratios jump between neighbours. The model pulls counties with few births towards those
# around them, and leaves two areas of raised risk, in the north-east and along the southern border.
