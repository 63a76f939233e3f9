# R's answers for the exponential and quasi families. Run in this folder: Rscript glm.R
source("cases.R")

cars <- case(c("datasets", "mtcars"), "mpg", c("1", "wt", "hp"))
trees <- case(c("datasets", "trees"), "Volume", c("1", "log(Girth)", "log(Height)"))
engines <- case(c("datasets", "mtcars"), "vs", c("1", "wt", "disp"))
breaks <- case(c("datasets", "warpbreaks"), "breaks", c("1", "wool == 'B'", "tension == 'L'"))
menarche <- case(c("MASS", "menarche"), "Menarche / Total", c("1", "Age", "(Age - 13)**2"),
                 weights = "Total", offset = "log(Total) / 10")
drivers <- c("1", "Age == '>35'", "Group == '>2l'")
risk <- case(c("MASS", "Insurance"), "Claims / Holders", drivers,
             weights = "Holders", offset = "(District == 4) * 0.1")
claims <- case(c("MASS", "Insurance"), "Claims", drivers,
               weights = "1 + (District == 1)", offset = "log(Holders)")
carburettors <- case(c("datasets", "mtcars"), "carb - 1", c("1", "wt", "qsec"),
                     weights = "gear", offset = "drat / 10")

weighted_cars <- function(offset) c(cars, weights = "gear / 2", offset = offset)
weighted_breaks <- c(breaks, weights = "1 + (tension == 'H')", offset = "(tension == 'M') * 0.2")
no_intercept <- modifyList(claims, list(columns = I(c("District == 1", drivers[-1]))))

custom_link <- function(linkfun, linkinv, mu.eta) {
  link <- list(linkfun = linkfun, linkinv = linkinv, mu.eta = mu.eta, name = "custom")
  structure(c(link, valideta = function(eta) TRUE), class = "link-glm")
}
loglog <- custom_link(function(mu) -log(-log(mu)), function(eta) exp(-exp(-eta)),
                      function(eta) exp(-eta - exp(-eta)))
softplus <- custom_link(function(mu) log(expm1(mu)), function(eta) log1p(exp(eta)), plogis)
gompertz <- custom_link(function(mu) -log(-log(mu / 50)), function(eta) 50 * exp(-exp(-eta)),
                        function(eta) 50 * exp(-eta - exp(-eta)))

# With weights, R treats a gamma or inverse Gaussian row as repeated; jaxglm gives it phi / w.
weighted_loglik <- function(fit) {
  y <- fit$y
  mu <- fitted(fit)
  phi <- deviance(fit) / nobs(fit) / fit$prior.weights
  value <- switch(fit$family$family,
    Gamma = sum(dgamma(y, 1 / phi, scale = mu * phi, log = TRUE)),
    inverse.gaussian = sum(statmod::dinvgauss(y, mu, dispersion = phi, log = TRUE)),
    return(logLik(fit))
  )
  if (all(fit$prior.weights == 1)) stopifnot(all.equal(value, c(logLik(fit)), tolerance = 1e-12))
  structure(value, df = fit$rank + 1, nobs = nobs(fit), class = "logLik")
}

answer <- function(case, family) {
  fit <- converged_glm(case, family)
  table <- unname(coef(summary(fit)))
  loglik <- weighted_loglik(fit)
  c(case, list(expect = list(
    coef = table[, 1], se = table[, 2], statistic = table[, 3], p_value = table[, 4],
    cov = unname(vcov(fit)), deviance = deviance(fit), null_deviance = fit$null.deviance,
    loglik = c(loglik), aic = AIC(loglik), bic = BIC(loglik),
    dispersion = summary(fit)$dispersion, df_resid = fit$df.residual, n_obs = nobs(fit),
    rank = fit$rank
  ), first_means = unname(fitted(fit)[1:3])))
}

tweedie <- function(power) statmod::tweedie(var.power = power, link.power = 0)

# Names are family/link, then any remark.
write_answers(path = "glm.json", list(
  "gaussian/identity/plain" = answer(cars, gaussian()),
  "gaussian/identity" = answer(weighted_cars("drat"), gaussian()),
  "gaussian/log" = answer(weighted_cars("drat / 10"), gaussian("log")),
  "gaussian/inverse" = answer(weighted_cars("drat / 1000"), gaussian("inverse")),
  "binomial/logit/plain" = answer(engines, binomial()),
  "binomial/logit" = answer(menarche, binomial()),
  "binomial/probit" = answer(menarche, binomial("probit")),
  "binomial/cloglog" = answer(menarche, binomial("cloglog")),
  "binomial/cauchit" = answer(risk, binomial("cauchit")),
  "binomial/loglog" = answer(risk, binomial(loglog)),
  "binomial/log" = answer(risk, binomial("log")),
  "poisson/log/plain" = answer(breaks, poisson()),
  "poisson/log" = answer(claims, poisson()),
  "poisson/log/no_intercept" = answer(no_intercept, poisson()),
  "poisson/identity" = answer(weighted_breaks, poisson("identity")),
  "poisson/sqrt" = answer(weighted_breaks, poisson("sqrt")),
  "poisson/softplus" = answer(weighted_breaks, poisson(softplus)),
  "gamma/log/plain" = answer(trees, Gamma("log")),
  "gamma/inverse" = answer(weighted_cars("drat / 1000"), Gamma()),
  "gamma/log" = answer(weighted_cars("drat / 10"), Gamma("log")),
  "gamma/identity" = answer(weighted_cars("drat"), Gamma("identity")),
  "gamma/cube_root" = answer(weighted_cars("drat / 10"), Gamma(power(1 / 3))),
  "inverse_gaussian/inverse_squared" = answer(weighted_cars("drat / 10000"), inverse.gaussian()),
  "inverse_gaussian/log" = answer(weighted_cars("drat / 10"), inverse.gaussian("log")),
  "quasi_poisson/log" = answer(claims, quasipoisson()),
  "quasi_binomial/logit" = answer(menarche, quasibinomial()),
  "quasi_mu_squared/log" = answer(weighted_cars("drat / 10"), quasi("log", "mu^2")),
  "quasi_mu/log" = answer(carburettors, quasi("log", "mu")),
  "tweedie_1.5/log" = answer(carburettors, tweedie(1.5)),
  "tweedie_1.2/log" = answer(carburettors, tweedie(1.2)),
  "tweedie_2.5/log" = answer(weighted_cars("drat / 10"), tweedie(2.5)),
  "gaussian/gompertz" = answer(cars, gaussian(gompertz))
))
