# %% [markdown]
# # Variational message passing
#
# We infer both the mean and the covariance of a Gaussian:
#
# $$\mu \sim N(0, S_0), \qquad \Sigma \sim IW(\nu_0, \Psi_0), \qquad y_i \sim N(\mu, \Sigma).$$
#
# The posterior has no closed form, so we approximate it by $q(\mu)\,q(\Sigma)$. Each factor has
# an exact update given the other, and `gaussx.messages` has the pieces of both.

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from jax.scipy.special import digamma, multigammaln
from numpyro.distributions import InverseWishart

import gaussx
from gaussx import GaussianExpFam
from gaussx import messages as m

jax.config.update("jax_enable_x64", True)
plt.rcParams.update({"figure.constrained_layout.use": True, "legend.frameon": False})

# %%
true_mean, true_cov = np.array([4.0, -3.0]), np.array([[1.0, 0.7], [0.7, 1.5]])
data = jnp.array(np.random.default_rng(0).multivariate_normal(true_mean, true_cov, 30))
count, d = data.shape

prior_mu = GaussianExpFam(*gaussx.to_natural(0, 4 * jnp.eye(d)))
prior_Sigma = InverseWishart(d + 2.0, jnp.eye(d))

# %% [markdown]
# ## The updates
#
# Each observation sends $\mu$ a Gaussian message with covariance $E[\Sigma^{-1}]^{-1}$. Their
# product is the message of the sample mean, to the power of their number. Each sends $\Sigma$
# one degree of freedom and the scatter $E[(y_i - \mu)(y_i - \mu)^T]$.


# %%
def update_mu(noise):
    return prior_mu + count * GaussianExpFam.from_observation(m.diageye(d), data.mean(0), noise)


def scatter(q_mu):
    return jax.vmap(lambda y: m.gaussian_difference_moment(y, q_mu).as_matrix())(data).sum(0)


def update_Sigma(q_mu):
    freedom = prior_Sigma.concentration + count
    return InverseWishart(freedom, prior_Sigma.scale_matrix + scatter(q_mu))


# %% [markdown]
# ## The free energy
#
# It is the average energy of the observations, plus the KL divergence of each factor from its
# prior. It bounds $-\log p(y)$ from above, and each update minimises it in one factor.


# %%
def free_energy(q_mu, q_Sigma):
    precision = gaussx.inv(gaussx.psd(m.gaussian_variational_covariance(q_Sigma)))
    halves = (q_Sigma.concentration - jnp.arange(d)) / 2
    logdet = gaussx.logdet(q_Sigma.scale_matrix / 2) - digamma(halves).sum()  # E[log det Σ]

    def expected_log_density(law):
        nu, Psi = law.concentration, law.scale_matrix
        rest = (nu + d + 1) * logdet + m.trace_product(precision, Psi)
        return (nu * gaussx.logdet(Psi / 2) - rest) / 2 - multigammaln(nu / 2, d)

    rest = count * logdet + m.trace_product(precision, scatter(q_mu))
    kl_Sigma = expected_log_density(q_Sigma) - expected_log_density(prior_Sigma)
    kl_mu = gaussx.kl_divergence(q_mu, prior_mu)
    return m.gaussian_average_energy(count * d, rest) + kl_mu + kl_Sigma


# %% [markdown]
# ## One `scan`
#
# A dense `GaussianExpFam` keeps its pytree structure under `+`, so $q(\mu)$ is the carry. It
# starts at the prior.


# %%
def sweep(q_mu, _):
    q_Sigma = update_Sigma(q_mu)
    energy = free_energy(q_mu, q_Sigma)
    noise = m.gaussian_variational_covariance(q_Sigma)
    return update_mu(noise), (energy, q_mu.to_normal().mean, noise)


q_mu, (energies, means, noises) = jax.lax.scan(sweep, prior_mu, length=10)

assert (jnp.diff(energies) <= 1e-11).all()  # It never rises, beyond rounding.
print(f"Free energy: {energies[0]:.3f} at first, {energies[-1]:.3f} at last")
print("E[μ] =", means[-1].round(2), "and E[Σ⁻¹]⁻¹ =", noises[-1].round(2), sep="\n")


# %%
def ellipse(mean, cov):
    """The contour at two standard deviations."""
    angle = np.linspace(0, 2 * np.pi, 200)
    return mean[:, None] + 2 * np.linalg.cholesky(cov) @ np.stack([np.cos(angle), np.sin(angle)])


fig, (left, right) = plt.subplots(1, 2, figsize=(11, 4))
left.plot(energies, "o-")
left.set(xlabel="Sweep", ylabel="Free energy (nats)", title="The free energy never rises")

posterior = q_mu.to_normal()
right.plot(*data.T, ".", color="0.6", label="Data")
right.plot(*ellipse(true_mean, true_cov), "k--", label="True Gaussian")
right.plot(*ellipse(posterior.mean, noises[-1]), color="C0", label="Fitted Gaussian")
right.fill(*ellipse(posterior.mean, posterior.cov_operator.as_matrix()), "C1", label="q(μ)")
right.plot(*means.T, ".-", color="C3", label="E[μ] at each sweep")
right.set(xlabel="y₁", ylabel="y₂", title="Contours at two standard deviations", aspect="equal")
right.legend(loc="center left", bbox_to_anchor=(1, 0.5))
plt.show()
