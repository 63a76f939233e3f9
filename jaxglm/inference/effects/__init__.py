"""Averages of predictions and of their slopes, and the delta method for them."""
