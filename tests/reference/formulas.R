# Model matrices for fitted and new rows. Run from the project root:
#   Rscript tests/reference/formulas.R
library(splines)
library(jsonlite)

set.seed(1)
make_rows <- function(x) {
  n <- length(x)
  data.frame(
    x = x, count = sample(1:9, n, TRUE) * 100000L, y = round(rnorm(n), 2),
    g = rep_len(c("a", "b", "c"), n), flag = rep_len(c(TRUE, FALSE), n),
    other = rep_len(c(TRUE, TRUE, FALSE, FALSE), n)
  )
}
fitted <- make_rows(round(rexp(12), 2))
new <- make_rows(c(-1, 0.5, max(fitted$x), 9))

# Each name is the jaxglm formula, where that differs from R's.
cases <- c(
  "bs(x, df=5)", "bs(x, df=4, degree=2)", "bs(x, df=3, degree=1)",
  "bs(x, knots=[1, 0.5])" = "bs(x, knots=c(1, 0.5))",
  "bs(x, df=5, lower_bound=0.3, upper_bound=2)" = "bs(x, df=5, Boundary.knots=c(0.3, 2))",
  "0 + bs(x, df=5, include_intercept=True)" = "0 + bs(x, df=5, intercept=TRUE)",
  "ns(x)", "ns(x, df=2)", "ns(x, 3)", "ns(x, df=5)", "ns(x, df=2) * flag",
  "ns(x, knots=[0.5, 1])" = "ns(x, knots=c(0.5, 1))",
  "ns(x, df=3, lower_bound=0.3, upper_bound=2)" = "ns(x, df=3, Boundary.knots=c(0.3, 2))",
  "0 + ns(x, df=4, include_intercept=True)" = "0 + ns(x, df=4, intercept=TRUE)",
  "poly(x, 3)", "scale(x)", "scale(x, center=False)" = "scale(x, center=FALSE)",
  "poly(count, 4, raw=True)" = "poly(count, 4, raw=TRUE)",
  "I(count^4) + sqrt(count)", "I(-x^2 + 2^-x * 3)", "I(count^(1 + 1)) + I(2^2^(x/9))",
  "I(flag + other) + I(flag - other) + I(-flag)",
  "I(x > 0.6 & count < 5e5 | flag)", "I(~flag & other)" = "I(!flag & other)",
  "flag", "0 + flag", "0 + x + flag + other", "x:flag", "x + x:flag", "x * flag", "flag * g",
  "g + g:flag", "flag + flag:g", "0 + flag:other", "flag / x", "x:I(x > 0.6)", "(x + flag + g)^2"
)
labels <- ifelse(names(cases) == "", cases, names(cases))
results <- lapply(cases, function(right) suppressWarnings({
  model <- lm(as.formula(paste("y ~", right)), fitted)
  right_terms <- delete.response(terms(model))
  new_frame <- model.frame(right_terms, new, xlev = model$xlevels)
  list(fitted = unname(model.matrix(model)[, ]), new = unname(model.matrix(right_terms, new_frame)[, ]))
}))
names(results) <- labels
output <- list(fitted = as.list(fitted), new = as.list(new), matrices = results)
writeLines(toJSON(output, digits = I(13)), "tests/reference/formulas.json")
