"""Marginal effects and marginal means: their arguments, their labels and their result."""
