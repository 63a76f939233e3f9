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
# # Why links matter
#
# In this simulated trial, the chance of recovery falls with the severity of the illness, and a
# drug multiplies the odds of recovery by six. Only moderate cases were enrolled. What does each
# model predict for mild and for severe ones?

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.special import expit

import jaxglm
from jaxglm import plots

rng = np.random.default_rng(0)
trial = pd.DataFrame({"severity": rng.uniform(3, 7, 500), "drug": rng.integers(0, 2, 500)})
trial["recovered"] = rng.random(500) < expit(3 - 0.8 * trial.severity + np.log(6) * trial.drug)

formula = "recovered ~ drug + severity"
fits = {
    "Straight line": jaxglm.glm(formula, trial, "gaussian"),
    "Logit link": jaxglm.glm(formula, trial, "binomial"),
}

everyone = pd.DataFrame({"severity": [0, 10]})
_, axes = plt.subplots(1, 2, figsize=(9, 4), sharey=True, layout="constrained")
for ax, (title, fit) in zip(axes, fits.items(), strict=True):
    for drug, label in enumerate(["Placebo", "Drug"]):
        plots.curve(fit, everyone, "severity", at={"drug": drug}, label=label, ax=ax)
    ax.hlines([0, 1], 0, 10, color="0.5", linestyle=":")
    ax.set_title(title)
    ax.legend()

# %% [markdown]
# The two agree where there are data. Beyond, the straight line adds the same gain to everyone, and
# so predicts chances above one and below zero. With a link, the effect is constant on the link's
# scale, and the gain in probability shrinks where there is no room for it.

# %%
patients = pd.DataFrame({"severity": np.repeat([0, 5, 10], 2), "drug": [0, 1] * 3})
patients.assign(**{name: fit.predict(patients).round(2) for name, fit in fits.items()})

# %%
odds = fits["Logit link"].contrast("drug").exp()
print(f"Odds ratio: {odds.estimate:.1f} ({odds.lower:.1f} to {odds.upper:.1f}); the truth is 6")
assert odds.lower < 6 < odds.upper

# %% [markdown]
# ## Another link
#
# The link is an argument of the family. A probit has coefficients on another scale, but much the
# same predictions, and data of this size can seldom tell it from the logit.

# %%
probit = jaxglm.glm(formula, trial, jaxglm.families.binomial(link="probit"))
patients.assign(logit=fits["Logit link"].predict(patients), probit=probit.predict(patients))
