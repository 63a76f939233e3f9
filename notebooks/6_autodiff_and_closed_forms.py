# ---
# jupyter:
#   jupytext:
#     text_representation:
#       extension: .py
#       format_name: percent
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Autodiff against closed forms
#
# jaxglm holds no formula for a score, a variance function or a weight: it differentiates the
# log-likelihood. Here the results are checked against the textbook, for a probit model.

# %%
import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose
from scipy.stats import norm

import jaxglm

rng = np.random.default_rng(0)
X = np.column_stack([np.ones(60), rng.normal(size=(60, 2))])
y = (rng.random(60) < norm.cdf(X @ [0.2, 0.8, -0.5])).astype(float)
family = jaxglm.families.binomial(link="probit")
fit = jaxglm.fit(X, y, family)

# %% [markdown]
# ## The variance function
#
# For a binary response it is $V(\mu) = \mu (1 - \mu)$.

# %%
mu = np.linspace(0.1, 0.9, 5)
assert_allclose(family.variance(mu), mu * (1 - mu))

# %% [markdown]
# ## Score and information
#
# With $h = d\mu / d\eta$, the score is $X^T (h (y - \mu) / V)$, and Fisher's information is
# $X^T W X$ with weights $h^2 / V$.


# %%
def textbook(coef):
    mu, h = norm.cdf(X @ coef), norm.pdf(X @ coef)
    variance = mu * (1 - mu)
    return X.T @ (h * (y - mu) / variance), (X.T * h**2 / variance) @ X


anywhere = np.array([0.5, -0.3, 0.1])
score, information = textbook(anywhere)
assert_allclose(fit.score(anywhere), score)
assert_allclose(fit.information(anywhere), information)

# %% [markdown]
# ## Fisher scoring by hand
#
# Those two are all that the algorithm needs, and the inverse information is the covariance.

# %%
coef = np.zeros(3)
for _ in range(25):
    score, information = textbook(coef)
    coef += np.linalg.solve(information, score)

assert_allclose(fit.coef, coef, rtol=1e-6)
assert_allclose(fit.cov, np.linalg.inv(information), rtol=1e-6)
print("By hand:", coef, "\njaxglm: ", fit.coef)

# %% [markdown]
# ## The derivative of a fit
#
# The fit itself can be differentiated. For least squares, the derivative of the coefficients with
# respect to y is $(X^T X)^{-1} X^T$.

# %%
with jax.enable_x64(True):
    jacobian = np.asarray(jax.jacobian(lambda y: jaxglm.fit(X, y).coef)(jnp.asarray(y)))

difference = abs(jacobian - np.linalg.pinv(X)).max()
print(f"Largest difference: {difference:.0e}")
assert difference < 1e-9
