"""Adapters between data frames and `fit`: formulas, groups, summaries and tidy tables."""
