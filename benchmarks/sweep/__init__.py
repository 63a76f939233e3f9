"""A random sweep of ill-conditioned small problems, verified without any fitting library."""
