# Writes effects.json. Run from this directory: Rscript effects.R
library(emmeans)
library(marginaleffects)
library(splines)

control <- glm.control(1e-14, 100)
read_effects <- function(x) list(estimate = x$estimate, se = x$std.error)
read_grid <- function(x) {
  x <- summary(x, infer = TRUE)
  columns <- grep("^(SE|df|null)$", names(x), invert = TRUE, value = TRUE)
  c(setNames(as.list(x[tail(columns, 5)]), c("estimate", "lower", "upper", "statistic", "p_value")),
    list(se = x$SE))
}
slopes <- function(model, variable, eps = 0.05, ...) {
  read_effects(avg_slopes(model, variables = variable, eps = eps, numderiv = "richardson", ...))
}
differences <- function(model, variables, ...) {
  read_effects(avg_comparisons(model, variables = variables, numderiv = "richardson", ...))
}

births <- transform(MASS::birthwt, race = factor(race, labels = c("a", "b", "c")))
logistic <- glm(low ~ ns(age, 3) + log(lwt) * race + smoke + ptl, binomial, births, control = control)
# avg_slopes gives zero for ns(age, 3), as if it chose new knots for the shifted ages.
fixed_knots <- glm(low ~ ns(age, knots = c(20, 25), Boundary.knots = c(14, 45)) + log(lwt) * race +
                     smoke + ptl, binomial, births, control = control)
stopifnot(all.equal(coef(fixed_knots), coef(logistic), check.names = FALSE))
grid <- emmeans(logistic, "race", type = "response")
linear <- lm(bwt ~ poly(age, 2) + lwt + race * smoke, births)
claims <- transform(MASS::Insurance, District = factor(District), Age = factor(Age, ordered = FALSE),
                    Group = factor(Group, ordered = FALSE))
counts <- glm(Claims ~ District + Group + Age + offset(log(Holders)), poisson, claims,
              control = control)

results <- list(
  age = slopes(fixed_knots, "age", 0.005),
  lwt = slopes(logistic, "lwt"),
  ptl = slopes(logistic, "ptl", 1e-3),
  race = differences(logistic, "race"),
  lwt_by_race = slopes(logistic, "lwt", by = "race"),
  lwt_at_age = slopes(logistic, "lwt", newdata = transform(births, age = 30)),
  lwt_robust = slopes(logistic, "lwt", vcov = "HC3"),
  lwt_on_link = slopes(logistic, "lwt", type = "link"),
  two_ages = differences(logistic, list(age = c(20, 30))),
  log_risk_ratio = differences(logistic, "race", comparison = "lnratioavg"),
  log_odds_ratio = differences(logistic, "smoke", comparison = "lnoravg"),
  adjusted_risks = read_effects(avg_predictions(logistic, variables = "race", type = "response",
                                                numderiv = "richardson")),
  means = read_grid(grid),
  means_at = read_grid(emmeans(logistic, "race", at = list(age = c(20, 30), smoke = 1),
                               type = "response")),
  mean_differences = read_grid(pairs(regrid(grid), reverse = TRUE)),
  mean_odds_ratios = read_grid(pairs(grid, reverse = TRUE)),
  linear_pairs = read_grid(pairs(emmeans(linear, "race", by = "smoke"), reverse = TRUE)),
  linear_bonferroni = read_grid(pairs(emmeans(linear, "race"), reverse = TRUE,
                                      adjust = "bonferroni")),
  rates = read_grid(emmeans(counts, "District", type = "response", offset = 0)),
  counts = read_grid(emmeans(counts, "District", type = "response")),
  holders = slopes(counts, "Holders", 0.5)
)

inflated <- pscl::zeroinfl(art ~ fem + ment + kid5 | ment, pscl::bioChemists,
                           control = pscl::zeroinfl.control(reltol = 1e-15, ndeps = rep(1e-5, 6)))
housing <- MASS::housing[rep(seq_len(72), MASS::housing$Freq), ]
multinomial <- nnet::multinom(Sat ~ Infl + Type + Cont, housing, reltol = 1e-15, trace = FALSE)
ordinal <- MASS::polr(Sat ~ Infl + Type + Cont, housing, Hess = TRUE,
                      control = list(reltol = 1e-15))
results <- c(results, list(
  inflated_slope = slopes(inflated, "ment", 0.01),
  inflated_difference = differences(inflated, "fem"),
  inflated_means = read_grid(emmeans(inflated, "fem")),
  multinomial_difference = differences(multinomial, "Cont"),
  multinomial_means = read_grid(emmeans(multinomial, ~ Sat + Cont)),
  ordinal_difference = differences(ordinal, "Cont")
))

X <- model.matrix(~ age + lwt + smoke + ht + race, births)[, -1]
precise <- list(thresh = 1e-20, maxit = 1e7)
path <- glmnet::cv.glmnet(X, births$low, family = "binomial", foldid = seq_len(189) %% 3 + 1,
                          lambda = glmnet::glmnet(X, births$low, "binomial")$lambda[1:30],
                          control = precise)
net <- glmnet::glmnet(X, births$ftv, "poisson", alpha = 0.4, weights = 1 + births$ptl,
                      offset = births$ui / 2, control = precise)
results$glmnet <- list(
  alphas = path$lambda, deviance = path$cvm, best_alpha = path$lambda.min,
  coef = as.numeric(coef(path, s = "lambda.min")),
  net_alphas = net$lambda[c(1, 20)], net_coef = as.numeric(coef(net)[, 20])
)
jsonlite::write_json(results, "effects.json", digits = I(12), auto_unbox = TRUE)
