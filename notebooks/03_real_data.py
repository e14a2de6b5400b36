# %% [markdown]
# # Training on real data
#
# `log_marginal_likelihood` is an ordinary differentiable JAX function, so any optimiser can
# train a kernel with it. We fit a dense GP to atmospheric CO₂, and then use the same loop on a
# grid of sea temperatures, whose covariance is a Kronecker product plus noise.

# %%
import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import optax
from statsmodels.datasets import co2, elnino
from tqdm import trange

import gaussx

jax.config.update("jax_enable_x64", True)
plt.rcParams.update({"figure.constrained_layout.use": True, "legend.frameon": False})

# %% [markdown]
# ## CO₂ at Mauna Loa
#
# The measurements are by C. D. Keeling and T. P. Whorf of the Scripps Institution of
# Oceanography. They are in the public domain, and come with statsmodels. We average the weekly
# values by month, and subtract their mean.

# %%
weekly = co2.load_pandas().data["co2"].dropna()
monthly = weekly.groupby(weekly.index.year + (weekly.index.month - 1) / 12).mean()
t, ppm = jnp.array(monthly.index.to_numpy()), jnp.array(monthly.to_numpy())
y = ppm - ppm.mean()

print(f"{len(t)} months, from {int(t[0])} to {int(t[-1])}")

# %% [markdown]
# The kernel and its starting values are the classic ones, from Rasmussen and Williams,
# *Gaussian Processes for Machine Learning*. It is the sum of a smooth trend, a yearly cycle
# whose shape may drift, irregularities over a few years, and short-lived weather.

# %%
co2_start = {
    "trend_sd": 66.0,
    "trend_length": 67.0,
    "cycle_sd": 2.4,
    "cycle_drift": 90.0,
    "cycle_length": 1.3,
    "irregular_sd": 0.66,
    "irregular_length": 1.2,
    "irregular_shape": 0.78,
    "weather_sd": 0.18,
    "weather_length": 0.134,
    "noise_sd": 0.19,
}


def se(d, length):
    return jnp.exp(-0.5 * (d / length) ** 2)


def co2_kernel(p, s, t):
    d = s[:, None] - t
    yearly = se(2 * jnp.sin(jnp.pi * d), p["cycle_length"])
    shape = p["irregular_shape"]
    rational = (1 + (d / p["irregular_length"]) ** 2 / (2 * shape)) ** -shape
    return (
        p["trend_sd"] ** 2 * se(d, p["trend_length"])
        + p["cycle_sd"] ** 2 * se(d, p["cycle_drift"]) * yearly
        + p["irregular_sd"] ** 2 * rational
        + p["weather_sd"] ** 2 * se(d, p["weather_length"])
    )


def co2_evidence(p):
    cov = gaussx.add_diagonal(co2_kernel(p, t, t), p["noise_sd"] ** 2)
    return gaussx.log_marginal_likelihood(0, cov, y)


print(f"log marginal likelihood at the start: {jax.jit(co2_evidence)(co2_start):.6f}")

# %% [markdown]
# ### Training
#
# We run L-BFGS on the logarithms of the parameters, which keeps them positive. The loop is
# compiled, and returns to Python only every few steps, to move the progress bar.


# %%
def train(evidence, start, rounds, steps_per_round=5):
    optimiser = optax.lbfgs(memory_size=30)

    def loss(logs):
        return -evidence(jax.tree.map(jnp.exp, logs))

    def step(carry, _):
        logs, state = carry
        value, grad = optax.value_and_grad_from_state(loss)(logs, state=state)
        updates, state = optimiser.update(grad, state, logs, value=value, grad=grad, value_fn=loss)
        return (optax.apply_updates(logs, updates), state), None

    @jax.jit
    def run(logs, state):
        return jax.lax.scan(step, (logs, state), length=steps_per_round)[0]

    logs = {name: jnp.log(jnp.float64(value)) for name, value in start.items()}
    # The cast drops optax's weak dtypes, which would make the second round compile again.
    state = jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), optimiser.init(logs))
    for _ in (bar := trange(rounds, unit="round", file=sys.stdout)):
        logs, state = run(logs, state)
        bar.set_postfix_str(f"log likelihood {-optax.tree.get(state, 'value'):.3f}")

    fitted = jax.tree.map(jnp.exp, logs)
    for name in start:
        print(f"{name:>16} {start[name]:8.3f} → {fitted[name]:8.3f}")
    return fitted


co2_fit = train(co2_evidence, co2_start, rounds=6)

# %% [markdown]
# ### The forecast
#
# To forecast, we write the joint law of past and future readings, and condition on the past.

# %%
future = t[-1] + jnp.arange(1, 20 * 12 + 1) / 12
times = jnp.concatenate([t, future])
joint = gaussx.add_diagonal(co2_kernel(co2_fit, times, times), co2_fit["noise_sd"] ** 2)
forecast = gaussx.MultivariateNormal(ppm.mean(), joint).condition(jnp.arange(len(t)), ppm)
low, high = (forecast.mean + z * jnp.sqrt(forecast.variance) for z in (-1.96, 1.96))

fig, (whole, close) = plt.subplots(1, 2, figsize=(10, 4), width_ratios=(3, 2))
for ax in (whole, close):
    ax.plot(t, ppm, ".-" if ax is close else "-", color="0.2", lw=0.8, label="monthly mean")
    ax.plot(future, forecast.mean, lw=1, label="forecast")
    ax.fill_between(future, low, high, alpha=0.25, lw=0, label="95% band")
whole.set(xlabel="year", ylabel="CO₂ (ppm)", title="Mauna Loa, twenty years ahead")
close.set(xlabel="year", xlim=(1998, 2006), ylim=(361, 385), title="Where the data end")
close.set_xticks(range(1998, 2007, 2))
whole.legend(loc="upper left")
plt.show()

# %% [markdown]
# The band is the uncertainty *within this model*, which knows nothing about future emissions.
#
# ## El Niño: Kronecker plus noise
#
# These are monthly sea surface temperatures in the Pacific off Peru and Ecuador, for 1950 to
# 2010. They are from NOAA's National Weather Service, are in the public domain, and also come
# with statsmodels. They fill a grid of 61 years by 12 months. If the kernel is a product of one
# over years and one over months, then the grid, read row by row, has the covariance
#
# $$s^2 K_\text{years} \otimes K_\text{months} + \sigma^2 I.$$
#
# We write just that, and `explain` says how it will be factorised: from the eigenvectors of the
# two small factors, without the $732 \times 732$ matrix.

# %%
table = elnino.load_pandas().data.set_index("YEAR")
celsius = jnp.array(table.to_numpy())
centred = (celsius - celsius.mean()).ravel()
years, months = jnp.array(table.index.to_numpy()), jnp.arange(1.0, 13.0)

sea_start = {"signal_sd": 2.0, "year_length": 1.0, "month_length": 2.5, "noise_sd": 0.1**0.5}


def sea_signal(p):
    over_years = se(years[:, None] - years, p["year_length"])
    over_months = se(months[:, None] - months, p["month_length"])
    return p["signal_sd"] ** 2 * gaussx.Kronecker(over_years, over_months)


def sea_cov(p):
    return gaussx.add_diagonal(sea_signal(p), p["noise_sd"] ** 2)


def sea_evidence(p):
    return gaussx.log_marginal_likelihood(0, sea_cov(p), centred)


print(gaussx.explain(gaussx.psd(sea_cov(sea_start))))
print(f"log marginal likelihood at the start: {sea_evidence(sea_start):.6f}")

# %%
sea_fit = train(sea_evidence, sea_start, rounds=3)

# %% [markdown]
# The posterior mean is $K (K + \sigma^2 I)^{-1} y$, with $K$ the Kronecker product. Gaussian
# functions know that they are given a covariance, but `solve` and `logdet` also serve general
# matrices. They need the declaration `psd` to take the structured route.
#
# We plot the result as a departure from each calendar month's average, where El Niño shows best.

# %%
weights = gaussx.solve(gaussx.psd(sea_cov(sea_fit)), centred)
smooth = celsius.mean() + (sea_signal(sea_fit) @ weights).reshape(celsius.shape)
climate = celsius.mean(axis=0)

fig, axes = plt.subplots(2, 1, figsize=(10, 4.8), sharex=True)
for ax, grid, title in zip(axes, (celsius, smooth), ("Measured", "Posterior mean"), strict=True):
    mesh = ax.pcolormesh(years, months, (grid - climate).T, cmap="RdBu_r", vmin=-4.5, vmax=4.5)
    ax.set(title=title, yticks=(1, 4, 7, 10), yticklabels=("Jan", "Apr", "Jul", "Oct"))
axes[-1].set_xlabel("year")
fig.colorbar(mesh, ax=axes, label="departure from the month's average (°C)")
plt.show()

print(f"root mean square residual: {jnp.sqrt(jnp.mean((celsius - smooth) ** 2)):.3f} °C")

# %% [markdown]
# The great El Niños of 1982–83 and 1997–98 stand out as the two darkest stripes. On an
# $a \times b$ grid, each training step costs $O(a^3 + b^3)$ where a dense one costs $O(a^3 b^3)$,
# so the same code serves grids whose covariance would never fit in memory.
