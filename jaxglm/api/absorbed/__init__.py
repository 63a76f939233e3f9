"""`fit(absorb=)` and its result."""
