# %% [markdown]
# # The Nile, with gaps
#
# The yearly flow of the Nile at Aswan, from 1871 to 1970, is the classic series for state-space
# models. It was published by G. W. Cobb (Biometrika, 1978), and comes with statsmodels. We remove
# forty of its hundred years, fit a model to the rest, and recover what was removed.

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from scipy.optimize import minimize
from statsmodels.datasets import nile

from gaussx import ssm

jax.config.update("jax_enable_x64", True)
plt.rcParams.update({"figure.constrained_layout.use": True, "legend.frameon": False})

data = nile.load_pandas().data
years, flow = data["year"].to_numpy(), data["volume"].to_numpy()
observed = np.ones(100, bool)
observed[20:40] = observed[60:80] = False
y = np.where(observed, flow, np.nan)

# %% [markdown]
# ## The model
#
# In the local level model, the level takes a random walk and each year's flow is the level plus
# noise. A variance of 10⁷ on the first level says that we know next to nothing about it. The mask
# is True where a value was observed.


# %%
def local_level(variances):
    noise, drift = variances
    return ssm.StateSpaceModel(1, drift, 1, noise, init_mean=0, init_cov=1e7)


usual = jnp.array([15099, 1469.1])
complete = ssm.log_likelihood(local_level(usual), flow)
with_gaps = ssm.log_likelihood(local_level(usual), y, mask=observed)
print(f"log-likelihood at the usual variances: {complete:.6f}, or {with_gaps:.6f} with gaps")

# %% [markdown]
# ## Fitting
#
# The log-likelihood has exact gradients, so any optimiser will do.


# %%
@jax.jit
@jax.value_and_grad
def loss(log_variances):
    return -ssm.log_likelihood(local_level(jnp.exp(log_variances)), y, mask=observed)


fit = minimize(loss, np.log([1e4, 1e4]), jac=True)
fitted = jnp.exp(fit.x)
print(f"noise {fitted[0]:.0f}, drift {fitted[1]:.0f}, log-likelihood {-fit.fun:.4f}")

# %% [markdown]
# EM finds the same maximum with the smoother alone. Each variance becomes the expected square of
# its residual, and that of the drift needs the covariance of neighbouring levels.


# %%
def em_step(variances, _):
    smoothed = ssm.rts_smoother(local_level(variances), y, mask=observed)
    level, spread = smoothed.means[:, 0], smoothed.covs[:, 0, 0]
    errors = (y - level) ** 2 + spread
    moves = jnp.diff(level) ** 2 + spread[1:] + spread[:-1] - 2 * smoothed.cross_covs[:, 0, 0]
    return jnp.stack([errors[observed].mean(), moves.mean()]), None


by_em, _ = jax.lax.scan(em_step, jnp.array([1e4, 1e4]), length=1000)
print(f"noise {by_em[0]:.0f}, drift {by_em[1]:.0f}")

# %% [markdown]
# ## Filtering, smoothing and forecasting
#
# The filter knows only the past, so across a gap it holds its level and grows less sure. The
# smoother also sees the far side, and bridges the gap. The thin lines are draws of the whole path.

# %%
model = local_level(fitted)
filtered = ssm.kalman_filter(model, y, mask=observed)
smoothed = ssm.rts_smoother(model, y, mask=observed)
ahead = ssm.forecast(model, y, 15, mask=observed)
paths = ssm.sample_posterior(model, y, jax.random.key(0), 5, mask=observed)


def band(axis, years, means, covs, label, color):
    mean, margin = means[:, 0], 1.96 * jnp.sqrt(covs[:, 0, 0])
    axis.plot(years, mean, color=color, label=f"{label}, with 95% band")
    axis.fill_between(years, mean - margin, mean + margin, color=color, alpha=0.2, linewidth=0)


figure, (top, bottom) = plt.subplots(2, figsize=(9, 7), sharex=True, sharey=True)
band(top, years, filtered.means, filtered.covs, "filtered level", "C0")
band(top, years[-1] + np.arange(1, 16), ahead.obs_means, ahead.obs_covs, "forecast flow", "C1")
band(bottom, years, smoothed.means, smoothed.covs, "smoothed level", "C2")
bottom.plot(years, paths[..., 0].T, color="C2", linewidth=0.5)
for axis in (top, bottom):
    axis.plot(years[observed], flow[observed], "k.", label="observed")
    axis.plot(years[~observed], flow[~observed], ".", color="0.6", mfc="none", label="removed")
    axis.set(ylabel="flow (10⁸ m³)", ylim=(400, 1600))
    axis.legend(ncols=2, loc="upper right")
bottom.set_xlabel("year")
plt.show()

# %% [markdown]
# A year's flow varies about the level by the noise. With that added, about 95% of the removed
# values should lie inside their bands.

# %%
scores = (flow - smoothed.means[:, 0]) / jnp.sqrt(smoothed.covs[:, 0, 0] + fitted[0])
print(f"{(abs(scores[~observed]) < 1.96).sum()} of {(~observed).sum()} removed values are inside")
