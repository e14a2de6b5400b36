# %% [markdown]
# # GP prediction is conditioning
#
# Under a Gaussian process, the noisy data $y$ and the function values $f_*$ at new inputs are
# jointly Gaussian:
#
# $$\begin{pmatrix} y \\ f_* \end{pmatrix} \sim N\left(0,
# \begin{pmatrix} K_{ff} & K_{sf}^\top \\ K_{sf} & K_{ss} \end{pmatrix}\right),$$
#
# where $K_{ff}$ includes the noise. To predict is to condition on the first block. We do that
# in one call, check it by hand, and then take it apart.

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt

import gaussx

jax.config.update("jax_enable_x64", True)
plt.rcParams.update({"figure.constrained_layout.use": True, "legend.frameon": False})


# %%
def truth(x):
    return jnp.sin(3 * x) * jnp.exp(-0.5 * x**2)


def rbf(x, z, lengthscale=0.8):
    return jnp.exp(-0.5 * ((x[:, None] - z) / lengthscale) ** 2)


noise_sd = 0.2
x = jnp.sort(jax.random.uniform(jax.random.PRNGKey(42), (30,), minval=-3, maxval=3))
y = truth(x) + noise_sd * jax.random.normal(jax.random.PRNGKey(1), (30,))
x_new = jnp.linspace(-3.5, 3.5, 100)

K_ff = rbf(x, x) + noise_sd**2 * jnp.eye(30)
K_sf, K_ss = rbf(x_new, x), rbf(x_new, x_new)
joint = jnp.block([[K_ff, K_sf.T], [K_sf, K_ss]])

# %% [markdown]
# ## One call
#
# `conditional` takes the joint law, the positions that were observed and their values. It
# returns the mean and the covariance of the rest. A hundred close points of a smooth function
# make this joint numerically singular, which does no harm: only the observed block is factorised.

# %%
mean, cov = gaussx.conditional(0, joint, jnp.arange(30), y)
band = 1.96 * jnp.sqrt(gaussx.diag(cov))

print(f"numerical rank of the joint: {jnp.linalg.matrix_rank(joint)} of {len(joint)}")

fig, ax = plt.subplots(figsize=(8, 4))
ax.plot(x, y, "x", color="0.3", markersize=5, label="data", zorder=3)
ax.plot(x_new, truth(x_new), "--", color="crimson", label="truth")
ax.plot(x_new, mean, label="posterior mean")
ax.fill_between(x_new, mean - band, mean + band, alpha=0.2, lw=0, label="95% band")
ax.set(xlabel="$x$", ylabel="$f(x)$", xlim=(-3.5, 3.5), title="The posterior given 30 points")
fig.legend(loc="outside lower center", ncols=4)
plt.show()

# %% [markdown]
# The band widens where the data run out. In the gap near $x = -1$ it still misses the truth,
# which turns faster than a lengthscale of 0.8 expects: a band is only as good as its kernel.
#
# ## By hand
#
# With $A = K_{sf} K_{ff}^{-1}$, the result is
#
# $$\mu_* = A y, \qquad \Sigma_* = K_{ss} - A K_{sf}^\top.$$
#
# Both need solves with $K_{ff}$, so we factorise it once and pass that in its place.

# %%
F = gaussx.factorize(K_ff)
A = gaussx.solve(F, K_sf.T).T
mean_by_hand = K_sf @ gaussx.solve(F, y)
cov_by_hand = K_ss - A @ K_sf.T

print(f"means differ by       {abs(mean - mean_by_hand).max():.1e}")
print(f"covariances differ by {abs(cov.as_matrix() - cov_by_hand).max():.1e}")

# %% [markdown]
# ## The same distribution?
#
# The KL divergence compares two whole distributions, and is zero only if they are equal. It
# needs both to have a density, so we give each the same small diagonal.


# %%
def kl_to_by_hand(mean, cov):
    p_cov, q_cov = gaussx.add_diagonal(cov, 1e-6), gaussx.add_diagonal(cov_by_hand, 1e-6)
    return gaussx.dist_kl_divergence(mean, p_cov, mean_by_hand, q_cov)


print(f"KL: {kl_to_by_hand(mean, cov):.1e}")

# %% [markdown]
# ### Jitter is not harmless
#
# It is a common habit to add $10^{-6} I$ to a covariance before using it, on the grounds that
# so little cannot matter. Let us do that to the joint.

# %%
jittered_mean, jittered_cov = gaussx.conditional(
    0, gaussx.add_diagonal(joint, 1e-6), jnp.arange(30), y
)
flat = jnp.sum(jnp.linalg.eigvalsh(cov.as_matrix()) < 1e-7)

print(f"the mean moves by {abs(jittered_mean - mean).max():.1e}")
print(f"KL: {kl_to_by_hand(jittered_mean, jittered_cov):.4f}")
print(f"directions with a variance below 1e-7: {flat} of 100")

# %% [markdown]
# The plot would look the same, but the KL is now 12 nats, and that value is right. In about 80
# directions the posterior has almost no variance, so there we compare $2 \cdot 10^{-6}$ with
# $10^{-6}$. KL sees only the ratio, and charges $\tfrac12 (2 - 1 - \log 2) \approx 0.15$ for each.
# Jitter changes the model, and any quantity with a log-determinant in it can notice. That is why
# gaussx never adds any for you.
#
# ## The covariance is a Schur complement
#
# $\Sigma_*$ is the prior covariance less a term of rank 30. `schur_complement` returns it in
# that form, so whatever structure $K_{ss}$ has is kept.

# %%
schur = gaussx.schur_complement(K_ss, K_sf, F)

print(f"a {type(schur).__name__} of shape {schur.shape}")
print(f"covariances differ by {abs(schur.as_matrix() - cov.as_matrix()).max():.1e}")

# %% [markdown]
# ## When the values are themselves uncertain
#
# A sparse variational GP conditions on inducing values $u$ that are known only up to a
# covariance $S_u$. That uncertainty passes through $A$ and adds to the variances $v$:
#
# $$\operatorname{var}(f_*) = v + \operatorname{diag}(A S_u A^\top).$$
#
# `conditional_variance` computes this without the $100 \times 100$ matrix. The two extremes make
# a good check. With $S_u = 0$ the values are known, and we get the posterior variance. With
# $S_u = K_{ff}$ they are as uncertain as before we looked, and we get back the prior's, 1.

# %%
v = gaussx.diag(schur)
known = gaussx.conditional_variance(v, A, jnp.zeros((30, 30)))
unknown = gaussx.conditional_variance(v, A, K_ff)

print(f"S_u = 0:    differs from v by {abs(known - v).max():.1e}")
print(f"S_u = K_ff: differs from 1 by {abs(unknown - 1).max():.1e}")
