"""The design matrix as an operator, in each of its storage formats."""
