"""One model's log-likelihood, penalties and derivatives."""
