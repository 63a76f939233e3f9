"""Numerical probes that find the properties of a log-likelihood from its values."""
