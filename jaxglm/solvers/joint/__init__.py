"""Both tiers for a model with several linear predictors, whose parameters all move together."""
