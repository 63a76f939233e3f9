# Tweedie fits with the full density, by glmmTMB. Writes tweedie.json.
# Run from this directory: Rscript tweedie.R
library(glmmTMB)
data("PSID1976", package = "AER")

fit_tweedie <- function(power = NULL) {
  fixed <- if (!is.null(power)) list(map = list(psi = factor(NA)), start = list(psi = qlogis(power - 1)))
  control <- glmmTMBControl(optCtrl = list(rel.tol = 1e-14, x.tol = 1e-14, iter.max = 1000))
  fit <- suppressWarnings(do.call(glmmTMB, c(
    list(hours ~ age + youngkids + education, PSID1976, family = tweedie(), control = control), fixed
  )))
  # Newton steps on glmmTMB's own objective, beyond its optimiser's tolerance.
  point <- fit$fit$par
  for (step in 1:3) point <- point - solve(fit$obj$he(point), drop(fit$obj$gr(point)))
  se <- unname(sqrt(diag(solve(fit$obj$he(point)))))
  loglik <- -as.numeric(fit$obj$fn(point))
  point <- unname(point)
  result <- list(coef = point[1:4], se = se[1:4], dispersion = exp(point[5]), loglik = loglik)
  result$aic <- 2 * length(point) - 2 * loglik
  if (is.null(power)) c(result, power = 1 + plogis(point[6]), power_se = se[6] * dlogis(point[6])) else result
}

answers <- list(estimated = fit_tweedie(), fixed = fit_tweedie(1.5))
writeLines(jsonlite::toJSON(answers, auto_unbox = TRUE, digits = 12), "tweedie.json")
