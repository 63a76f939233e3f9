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
# # Your own family
#
# A family is the log-likelihood of one observation, and a link. The score, the information and the
# deviance are derived from those.
#
# Hospital stays last at least a day, so their counts have no zeros. A zero-truncated Poisson
# divides the Poisson probability by the chance of not being zero.

# %%
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.scipy.stats import poisson

import jaxglm
from jaxglm import plots


def truncated_poisson(y, mu):
    return jnp.where(y > 0, poisson.logpmf(y, mu) - jnp.log(-jnp.expm1(-mu)), -jnp.inf)


family = jaxglm.Family(truncated_poisson, link="log", support="count", name="truncated_poisson")

# %% [markdown]
# Here `mu` is the rate before truncation. Simulate patients with a known slope of 0.6, and lose
# those who were never admitted.

# %%
rng = np.random.default_rng(0)
patients = pd.DataFrame({"frailty": rng.normal(size=700)})
patients["days"] = rng.poisson(np.exp(0.2 + 0.6 * patients.frailty))
stays = patients.query("days > 0")

fit = jaxglm.glm("days ~ frailty", stays, family)
fit.summary()

# %% [markdown]
# A plain Poisson model takes the lack of zeros for a high rate, and flattens the slope.

# %%
plain = jaxglm.glm("days ~ frailty", stays, "poisson")
for model in (fit, plain):
    slope = model.contrast("frailty")
    print(f"{model.family.name}: {slope.estimate:.2f} ({slope.lower:.2f} to {slope.upper:.2f})")
assert fit.conf_int()[1, 0] < 0.6 < fit.conf_int()[1, 1]
assert plain.conf_int()[1, 1] < 0.6

# %%
ax = plots.curve(fit, stays, "frailty", y="days", label="Truncated Poisson")
plots.curve(plain, stays, "frailty", label="Plain Poisson", ax=ax).legend()

# %% [markdown]
# Everything that works for a built-in family works for this one: batches, `by=`, profiles, robust
# standard errors. To estimate an auxiliary parameter, name it in the function and give it a start
# value, as in `Family(loglik, link="log", support="positive", params={"shape": 1.0})`.
