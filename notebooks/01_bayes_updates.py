# %% [markdown]
# # Bayes' rule is addition
#
# A Gaussian with mean $\mu$ and precision $\Lambda = \Sigma^{-1}$ has the density
#
# $$p(x) \propto \exp(\eta_1^\top x + x^\top \eta_2\, x), \qquad
# \eta_1 = \Lambda\mu, \quad \eta_2 = -\tfrac12 \Lambda.$$
#
# Multiplying two such functions adds their *natural parameters* $(\eta_1, \eta_2)$. Bayes' rule
# multiplies a prior by a likelihood, so in these coordinates it is a sum. We use that to locate
# a point in the plane, and then to fit a function.

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt

import gaussx

jax.config.update("jax_enable_x64", True)
plt.rcParams.update({"figure.constrained_layout.use": True, "legend.frameon": False})


def split_forever(key):
    while True:
        key, subkey = jax.random.split(key)
        yield subkey


keys = split_forever(jax.random.PRNGKey(42))

# %% [markdown]
# ## The prior
#
# The point is at $(3, -1)$. All we know at first is the prior $N(0, 4I)$.

# %%
truth = jnp.array([3.0, -1.0])
prior_mean, prior_cov = jnp.zeros(2), 4 * jnp.eye(2)
prior = gaussx.GaussianExpFam(*gaussx.to_natural(prior_mean, prior_cov))

print("eta1:", prior.eta1)
print("eta2:", prior.eta2.as_matrix(), sep="\n")

# %% [markdown]
# ## One observation
#
# We measure $y = Hx + \varepsilon$ with $\varepsilon \sim N(0, R)$. As a function of $x$, the
# likelihood has the same form as the prior, with
#
# $$\eta_1 = H^\top R^{-1} y, \qquad \eta_2 = -\tfrac12 H^\top R^{-1} H.$$
#
# Such a factor is called a *site*. Our first measurement sees only $x_1$, so its $\eta_2$ is
# singular: the site has no mean and no covariance, but it can still be added.


# %%
def measure(H, variance):
    return H @ truth + jnp.sqrt(variance) * jax.random.normal(next(keys), (len(H),))


def site(H, y, variance):
    weighted = H.T / variance
    return gaussx.GaussianExpFam(eta1=weighted @ y, eta2=-0.5 * weighted @ H)


H = jnp.array([[1.0, 0.0]])
y = measure(H, 1.0)
posterior = prior + site(H, y, 1.0)
mean, cov = gaussx.to_expectation(posterior)

print("y:", y)
print("mean:", mean)
print("covariance:", cov.as_matrix(), sep="\n")

# %% [markdown]
# The Kalman gain $G = \Sigma H^\top (H \Sigma H^\top + R)^{-1}$ reaches the same posterior
# without leaving means and covariances. `MultivariateNormal.update` takes that route.

# %%
kalman = gaussx.MultivariateNormal(prior_mean, prior_cov).update(H, y, noise=1.0)

print(f"means differ by       {abs(kalman.mean - mean).max():.1e}")
print(f"covariances differ by {abs(kalman.cov_operator.as_matrix() - cov.as_matrix()).max():.1e}")


# %%
def draw_ellipse(ax, gaussian, color, label):
    """The 2σ contour: a circle of radius 2, mapped through a root of the covariance."""
    mean, cov = gaussx.to_expectation(gaussian)
    angle = jnp.linspace(0, 2 * jnp.pi, 200)
    circle = 2 * jnp.stack([jnp.cos(angle), jnp.sin(angle)])
    ax.plot(*(mean[:, None] + gaussx.cholesky(cov) @ circle), color=color, label=label)
    ax.plot(*mean, ".", color=color)


def finish(ax, title):
    ax.plot(*truth, "*", color="crimson", markersize=12, label="truth")
    ax.set(aspect="equal", xlabel="$x_1$", ylabel="$x_2$", title=title)
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    plt.show()


fig, ax = plt.subplots(figsize=(6.8, 4.6))
draw_ellipse(ax, prior, "0.6", "prior")
draw_ellipse(ax, posterior, "C0", "posterior")
ax.axvline(y[0], color="C1", linestyle="--", label="measured $x_1$")
finish(ax, "One measurement narrows one direction (2σ ellipses)")

# %% [markdown]
# The variance of $x_1$ falls from 4 to 0.8, and nothing is learnt about $x_2$.
#
# ## A sequence
#
# Five more measurements follow, with variance 0.5, along the axes and the diagonals. Each
# posterior is the prior of the next step.

# %%
s = 1 / jnp.sqrt(2)
rows = jnp.array([[0, 1], [s, s], [1, 0], [0, 1], [s, -s]])

beliefs, values = [posterior], [y]
for row in rows:
    values.append(measure(row[None], 0.5))
    beliefs.append(beliefs[-1] + site(row[None], values[-1], 0.5))

fig, ax = plt.subplots(figsize=(6.8, 4.6))
draw_ellipse(ax, prior, "0.6", "prior")
for count, belief in enumerate(beliefs, start=1):
    draw_ellipse(ax, belief, plt.cm.viridis_r(count / len(beliefs)), f"after {count}")
finish(ax, "Each measurement adds precision (2σ ellipses)")

# %% [markdown]
# ## The batch equals the sequence
#
# A sum does not depend on how its terms are ordered or grouped. One site that holds all six
# measurements therefore gives the same posterior. Subtraction works too: it takes a measurement
# back out, which is the cavity step of expectation propagation.

# %%
variances = jnp.array([1.0, 0.5, 0.5, 0.5, 0.5, 0.5])
batch = prior + site(jnp.vstack([H, rows]), jnp.concatenate(values), variances)

print("one at a time:    ", gaussx.to_expectation(beliefs[-1])[0])
print("all at once:      ", gaussx.to_expectation(batch)[0])
print("without the first:", gaussx.to_expectation(batch - site(H, y, 1.0))[0])

# %% [markdown]
# ## On to Gaussian process regression
#
# Now let the unknown be the values $f$ of a function at 30 inputs, with the prior $N(0, K)$ from
# an RBF kernel. We see each value with noise of variance $\sigma^2 = 0.1$, so $H = I$ and the
# update is the same sum. Its mean is the textbook $K (K + \sigma^2 I)^{-1} y$.
#
# This $K$ is singular to working precision, yet it needs no jitter: `to_natural` keeps $K$
# itself, and never forms its inverse.

# %%
noise = 0.1
x = jnp.sort(jax.random.uniform(next(keys), (30,), minval=0, maxval=5))
y = jnp.sin(x) + jnp.sqrt(noise) * jax.random.normal(next(keys), (30,))
K = jnp.exp(-0.5 * (x[:, None] - x) ** 2)

gp_prior = gaussx.GaussianExpFam(*gaussx.to_natural(0, K))
mean, cov = gaussx.to_expectation(gp_prior + site(jnp.eye(30), y, noise))

K_y = gaussx.add_diagonal(K, noise)
textbook = K @ gaussx.solve(K_y, y)

print(f"the two means differ by {abs(mean - textbook).max():.1e}")
print(f"RMSE against sin x: {jnp.sqrt(jnp.mean((mean - jnp.sin(x)) ** 2)):.4f}")
print(f"log marginal likelihood: {gaussx.log_marginal_likelihood(0, K_y, y):.4f}")

# %%
grid = jnp.linspace(0, 5, 200)

fig, ax = plt.subplots(figsize=(8, 3.8))
ax.plot(grid, jnp.sin(grid), "--", color="crimson", label="truth")
ax.plot(x, y, "x", color="0.3", markersize=5, label="data")
ax.errorbar(x, mean, 2 * jnp.sqrt(gaussx.diag(cov)), fmt=".", lw=1, label="posterior ± 2σ")
ax.set(xlabel="$x$", ylabel="$f(x)$", title="The same sum, in 30 dimensions")
ax.legend()
plt.show()

# %% [markdown]
# The log marginal likelihood is the constant that $\propto$ hid, and the score by which kernels
# are compared. The next notebook predicts *between* the inputs, and the third trains a kernel.
