# R's answers for intervals, tests and diagnostics. Run in this folder: Rscript inference.R
source("cases.R")
suppressMessages({library(sandwich); library(multcomp); library(survival)})

# Every design has three columns and at most 64 rows, so that the tests share compiled code.
cars <- case(c("datasets", "mtcars"), "mpg", c("1", "wt", "hp"), clusters = "carb")
weighted_cars <- c(cars, weights = "gear / 2", offset = "drat / 10")
engines <- case(c("datasets", "mtcars"), "vs", c("1", "wt", "disp"), clusters = "carb")
menarche <- case(c("MASS", "menarche"), "Menarche / Total", c("1", "Age", "(Age - 13)**2"),
                 weights = "Total", clusters = "(Age > 11) * 1 + (Age > 13) + (Age > 14.5)")
breaks <- case(c("datasets", "warpbreaks"), "breaks", c("1", "wool == 'B'", "tension == 'L'"),
               clusters = "(wool == 'B') * 3 + (tension == 'M') + (tension == 'H') * 2")
ovarian <- case(c("survival", "ovarian"), "futime", c("1", "age", "rx"), aux = list(event = "fustat"))

A <- rbind(c(0, 1, -1), c(1, 2, 0.5))
nulls <- c(0.1, -0.2)
shown <- c(1, 7, 20)

clusters_of <- function(case) arrays(modifyList(case, list(y = case$clusters)))$y

polished <- function(d, X, family, shift = 0, start = NULL) {
  for (i in 1:30) {
    fit <- glm(d$y ~ 0 + X, family, weights = d$w, offset = d$o + shift, start = start,
               control = tight)
    start <- coef(fit)
  }
  fit
}

# R's confint interpolates, which leaves four digits; these are the roots themselves.
profile_limits <- function(d, a, estimate, se, excess) {
  j <- which(a != 0)[1]
  X <- (d$X - outer(d$X[, j], a / a[j]))[, -j]
  f <- function(value) excess(X, d$X[, j] * value / a[j])
  sapply(c(-1, 1), function(side) {
    far <- 2
    while (f(estimate + side * far * se) < 0) far <- far + 1
    uniroot(f, sort(estimate + c(0.5, far) * side * se), tol = 1e-11 * se)$root
  })
}

answer <- function(case, family) {
  d <- arrays(case)
  fit <- polished(d, d$X, family)
  reduced <- polished(d, d$X[, 1, drop = FALSE], family)
  phi <- summary(fit)$dispersion
  estimated <- !family$family %in% c("binomial", "poisson")
  df <- if (estimated) fit$df.residual else 0
  cutoff <- if (estimated) qt(0.975, df) else qnorm(0.975)

  sided <- function(alternative) {
    h <- glht(fit, A, rhs = nulls, alternative = alternative, df = df)
    test <- summary(h, test = univariate())$test
    limits <- confint(h, level = 0.9, calpha = univariate_calpha())$confint
    lapply(list(estimate = test$coefficients, se = test$sigma, statistic = test$tstat,
                p_value = test$pvalues, lower = limits[, 2], upper = limits[, 3]), unname)
  }
  joint <- summary(glht(fit, A, rhs = nulls), test = if (estimated) Ftest() else Chisqtest())$test
  excess <- function(X, shift) {
    (deviance(suppressWarnings(polished(d, X, family, shift))) - deviance(fit)) / phi - cutoff^2
  }
  limits <- t(apply(rbind(diag(3), A), 1, function(a) {
    profile_limits(d, a, sum(a * coef(fit)), sqrt(c(a %*% vcov(fit) %*% a)), excess)
  }))
  if (!estimated) {
    spline <- suppressWarnings(suppressMessages(confint(fit)))
    stopifnot(all.equal(c(spline), c(limits[1:3, ]), tolerance = 2e-3))
  }
  nested <- function(small, test) suppressWarnings(anova(small, fit, test = test))[2, ]
  last <- function(row) row[[length(row)]]
  drops <- sapply(1:3, function(j) {
    row <- nested(polished(d, d$X[, -j], family), if (estimated) "F" else "LRT")
    c(row$Deviance / phi, last(row))
  })
  kinds <- c(HC0 = "HC0", HC1 = "HC1", HC2 = "HC2", HC3 = "HC3")
  clustered <- lapply(kinds, function(k) unname(vcovCL(fit, clusters_of(case), type = k)))
  link <- predict(fit, se.fit = TRUE)
  types <- c(deviance = "deviance", pearson = "pearson", response = "response", working = "working")

  c(case, list(
    contrasts = list(`two-sided` = sided("two.sided"), greater = sided("greater"),
                     less = sided("less")),
    joint = list(statistic = c(if (estimated) joint$fstat else joint$SSH), p_value = c(joint$pvalue)),
    profile = limits,
    compare = list(
      lr = c(nested(reduced, "LRT")$Deviance / phi, last(nested(reduced, "LRT"))),
      F = c(nested(reduced, "F")$F, last(nested(reduced, "F"))),
      score = c(nested(reduced, "Rao")$Rao / phi, last(nested(reduced, "Rao")))
    ),
    drop1 = drops,
    robust = lapply(kinds, function(k) unname(vcovHC(fit, type = k))),
    clustered = clustered,
    link = lapply(list(estimate = link$fit[shown], se = link$se.fit[shown]), unname),
    mean_se = unname(predict(fit, type = "response", se.fit = TRUE)$se.fit[shown]),
    mean_limits = t(sapply(shown, function(i) {
      sort(family$linkinv(link$fit[[i]] + c(-1, 1) * cutoff * link$se.fit[[i]]))
    })),
    residuals = lapply(types, function(type) unname(residuals(fit, type)[shown])),
    leverage = unname(hatvalues(fit)[shown]),
    cooks_distance = unname(cooks.distance(fit)[shown]),
    dispersion_ml = if (family$family == "Gamma") 1 / MASS::gamma.shape(fit, 100, 1e-8)$alpha
  ))
}

linear <- function(case) {
  d <- arrays(case)
  Z <- d$X[, -1]
  fit <- lm(d$y ~ Z, weights = d$w)
  origin <- summary(lm(d$y ~ 0 + Z, weights = d$w))
  c(case, list(
    conf_int = unname(confint(fit, level = 0.9)),
    r_squared = c(summary(fit)$r.squared, summary(fit)$adj.r.squared),
    r_squared_through_origin = c(origin$r.squared, origin$adj.r.squared),
    new = unname(predict(fit, list(Z = Z[shown, ] + 1), interval = "prediction", weights = 1:3)),
    fitted = unname(suppressWarnings(predict(fit, interval = "prediction"))[shown, ])
  ))
}

negative_binomial <- function(case) {
  d <- arrays(case)
  nb <- function(X, shift = 0) {
    MASS::glm.nb(d$y ~ 0 + X + offset(d$o + shift), control = glm.control(1e-13, 200))
  }
  fit <- suppressWarnings(nb(d$X))
  ratio <- function(...) fit$twologlik - suppressWarnings(nb(...))$twologlik
  limits <- t(sapply(1:3, function(j) {
    profile_limits(d, diag(3)[j, ], coef(fit)[[j]], sqrt(vcov(fit)[j, j]),
                   function(X, shift) ratio(X, shift) - qchisq(0.95, 1))
  }))
  c(case, list(
    profile = limits, drop1 = sapply(2:3, function(j) ratio(d$X[, -j])),
    against_poisson = fit$twologlik - 2 * c(logLik(polished(d, d$X, poisson()))),
    HC3 = unname(vcovHC(fit)), pearson = unname(residuals(fit, "pearson")[shown]),
    leverage = unname(hatvalues(fit)[shown])
  ))
}

weibull <- function(case) {
  d <- arrays(case)
  fit <- function(X, ...) {
    survreg(Surv(d$y, d$event) ~ 0 + X, control = survreg.control(200, 1e-13), ...)
  }
  c(case, list(
    drop1 = sapply(2:3, function(j) 2 * (fit(d$X)$loglik[2] - fit(d$X[, -j])$loglik[2])),
    robust_se = unname(sqrt(diag(vcov(fit(d$X, robust = TRUE))))[2:3])
  ))
}

chicks <- function() {
  # One weighing for each chick, at ages that cycle through those available.
  rows <- unlist(lapply(split(seq_len(578), as.integer(as.character(ChickWeight$Chick))),
                        function(i) i[1 + i[1] %% length(i)]), use.names = FALSE)
  fit <- lm(log(weight) ~ Diet + Time, ChickWeight[rows, ])
  pairs <- summary(emmeans::contrast(emmeans::emmeans(fit, "Diet"), "pairwise"),
                   infer = TRUE, adjust = "none")
  list(rows = rows - 1, conf_int = unname(confint(fit)), variance = sigma(fit)^2,
       pairs = list(estimate = pairs$estimate, se = pairs$SE, lower = pairs$lower.CL,
                    upper = pairs$upper.CL, p_value = pairs$p.value),
       diet = unlist(drop1(fit, test = "F")["Diet", c("F value", "Pr(>F)")], use.names = FALSE))
}

tails <- function() {
  t <- expand.grid(t = c(0.3, 4, 36, 45, 300, 1e8, 1e40), df = c(1, 7, 150, 3000, 1e6, Inf))
  f <- expand.grid(f = c(0.3, 4, 300, 2000, 1e30), df = c(2, 9), df_resid = c(5, 40, Inf))
  p <- c(0.01, 0.2, NA, 0.03, 0.03, 1e-8, 0.9, 0.04)
  list(t = as.list(transform(t, log_p = log(2) + pt(-t, df, log.p = TRUE))),
       f = as.list(transform(f, log_p = pf(f, df, df_resid, lower.tail = FALSE, log.p = TRUE))),
       p = p, adjusted = lapply(c(bh = "BH", by = "BY", holm = "holm", bonferroni = "bonferroni"),
                                function(method) p.adjust(p, method)))
}

write_answers(path = "inference.json", list(
  "gaussian/identity" = answer(cars, gaussian()),
  "gamma/log" = answer(weighted_cars, Gamma("log")),
  "binomial/logit" = answer(engines, binomial()),
  "binomial/probit" = answer(menarche, binomial("probit")),
  "poisson/log" = answer(breaks, poisson()),
  "quasi_poisson/log" = answer(breaks, quasipoisson()),
  linear = linear(c(cars, weights = "gear / 2")),
  negative_binomial = negative_binomial(breaks),
  weibull = weibull(ovarian),
  chicks = chicks(),
  tails = tails()
))
