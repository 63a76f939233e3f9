# fixest's answers for absorbed effects, on plm's Males.
# Run in this directory: Rscript panels.R
library(fixest)
data(Males, package = "plm")
Males <- transform(Males, member = union == "yes", pay = round(exp(wage)))
# The subset leaves some men with one row.
unbalanced <- subset(Males, wage > 1.9)

answer <- function(formula, family, is_subset) {
  d <- if (is_subset) unbalanced else Males
  fit <- feglm(as.formula(formula), d, family, glm.tol = 1e-12, fixef.tol = 1e-11, notes = FALSE)
  per_term <- ssc(G.df = "conventional")
  list(
    formula = formula, family = family, is_subset = is_subset, coef = unname(coef(fit)),
    n_obs = nobs(fit), deviance = deviance(fit), hc1 = unname(se(fit, "hetero")),
    nested = unname(se(fit, ~nr)), unnested = unname(se(fit, ~industry)),
    two_way = unname(se(fit, ~ nr + industry, ssc = per_term))
  )
}

writeLines(jsonlite::toJSON(list(
  singletons = answer("wage ~ union + married | nr + year", "gaussian", TRUE),
  logistic = answer("member ~ wage + married | nr + year", "binomial", FALSE),
  three_factors = answer("pay ~ union + married | nr + industry^year + occupation", "poisson", FALSE)
), auto_unbox = TRUE, digits = 12, pretty = TRUE), "panels.json")
