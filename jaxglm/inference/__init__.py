"""What follows from a fit: likelihoods, covariances, tests and diagnostics."""
