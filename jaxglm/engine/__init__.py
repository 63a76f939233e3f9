"""Batches of models: their route, the two-tier schedule, and the derivative rule."""
