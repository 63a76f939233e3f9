"""Linear algebra, distribution tails and precision: no statistics of a particular model."""
