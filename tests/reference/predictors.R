# R's answers for models with several predictors. Run in this directory: Rscript predictors.R
source("cases.R")

# Factors get their levels in alphabetical order, as text does in jaxglm.
load_frame <- function(data) {
  frame <- getExportedValue(data[1], data[2])
  data.frame(lapply(frame, function(x) if (is.factor(x)) as.character(x) else x))
}

describe <- function(data, formula, coef, cov, fit, ...) {
  list(data = data, formula = formula, coef = unname(c(coef)), se = unname(sqrt(diag(cov))),
       loglik = c(logLik(fit)), aic = AIC(fit), ...)
}

housing <- c("MASS", "housing")
multinomial <- function() {
  frame <- load_frame(housing)
  refit <- function(formula) {
    nnet::multinom(formula, frame, weights = Freq, Hess = TRUE, reltol = 1e-16, trace = FALSE)
  }
  fit <- refit(Sat ~ Infl + Type + Cont)
  describe(housing, "Sat ~ Infl + Type + Cont", t(coef(fit)), vcov(fit), fit,
           fitted = unname(fitted(fit)[1:4, ]), deviance = deviance(fit),
           null_deviance = deviance(refit(Sat ~ 1)),
           without_type = deviance(refit(Sat ~ Infl + Cont)) - deviance(fit))
}

ordinal <- function(link) {
  frame <- transform(load_frame(housing), Sat = MASS::housing$Sat)
  fit <- ordinal::clm(Sat ~ Infl + Type + Cont, data = frame, weights = Freq, link = link,
                      control = ordinal::clm.control(gradTol = 1e-10))
  order <- c(3:8, 1:2)
  describe(housing, "Sat ~ Infl + Type + Cont", coef(fit)[order], vcov(fit)[order, order], fit,
           fitted = unname(predict(fit, frame[1:4, 2:4])$fit),
           profile = unname(confint(fit, nsteps = 40)[6, ]))
}

# pscl differentiates its score numerically. A hurdle's second part is for a positive count there.
biochemists <- c("pscl", "bioChemists")
zeros <- function(name, dist) {
  control <- getExportedValue("pscl", paste0(name, ".control"))(reltol = 1e-16)
  if (name == "zeroinfl") control$ndeps <- rep(1e-5, 6 + (dist == "negbin"))
  fit <- getExportedValue("pscl", name)(
    art ~ fem + kid5 + ment | ment, load_frame(biochemists), dist = dist, control = control
  )
  signs <- c(rep(1, 4), rep(if (name == "hurdle") -1 else 1, 2))
  describe(biochemists, "art ~ fem + kid5 + ment", signs * coef(fit), vcov(fit), fit,
           formulas = list(zero_probability = "~ ment"), fitted = unname(fitted(fit)[1:4]),
           theta = unname(c(fit$theta, NA)[1]),
           robust_se = unname(sqrt(diag(sandwich::sandwich(fit)))))
}

# glmmTMB models the log of a Gaussian's variance, and of a gamma's shape, which is 1 / dispersion.
dispersion <- function(data, formula, name, right_side, family, sign = 1) {
  control <- glmmTMB::glmmTMBControl(optimizer = optim, optArgs = list(method = "BFGS"),
                                     optCtrl = list(reltol = 1e-16, maxit = 1000))
  fit <- glmmTMB::glmmTMB(as.formula(formula), load_frame(data), family,
                          dispformula = as.formula(right_side), control = control)
  coef <- glmmTMB::fixef(fit)
  describe(data, formula, c(coef$cond, sign * coef$disp), vcov(fit, full = TRUE), fit,
           formulas = setNames(list(right_side), name))
}

write_answers(list(
  multinomial = multinomial(),
  ordinal_logit = ordinal("logit"),
  ordinal_probit = ordinal("probit"),
  ordinal_cloglog = ordinal("cloglog"),
  zero_inflated_poisson = zeros("zeroinfl", "poisson"),
  zero_inflated_negative_binomial = zeros("zeroinfl", "negbin"),
  hurdle_poisson = zeros("hurdle", "poisson"),
  hurdle_negative_binomial = zeros("hurdle", "negbin"),
  gaussian = dispersion(c("datasets", "cars"), "dist ~ speed", "dispersion", "~ speed", gaussian),
  gamma = dispersion(c("MASS", "cats"), "Hwt ~ Bwt", "dispersion", "~ Sex", Gamma("log"), -1),
  negative_binomial = dispersion(c("MASS", "quine"), "Days ~ Eth + Age", "theta", "~ Eth + Sex",
                                 glmmTMB::nbinom2)
), "predictors.json")
