# Shared by glm.R and shapes.R. A case names a data set and gives each array as an expression
# that both R and pandas can evaluate, so that the answers hold no data.

case <- function(data, y, columns, ...) list(data = data, y = y, columns = I(columns), ...)

arrays <- function(case) {
  frame <- getExportedValue(case$data[1], case$data[2])
  value <- function(text, default) {
    rep_len(as.numeric(if (is.null(text)) default else eval(str2lang(text), frame)), nrow(frame))
  }
  per_row <- list(
    X = sapply(case$columns, value, USE.NAMES = FALSE),
    y = value(case$y),
    w = value(case$weights, 1),
    o = value(case$offset, 0)
  )
  c(per_row, lapply(case$aux, value))
}

tight <- glm.control(epsilon = 1e-13, maxit = 500)

# glm stops on the deviance, which leaves the coefficients with half the digits, and takes its
# standard errors from the step before the last. Restarting at the answer mends both.
converged_glm <- function(case, family) {
  d <- arrays(case)
  intercept <- case$columns[1] == "1"
  d$Z <- if (intercept) d$X[, -1] else d$X
  formula <- if (intercept) y ~ Z + offset(o) else y ~ 0 + Z + offset(o)
  start <- NULL
  for (i in 1:100) {
    fit <- glm(formula, family, d, weights = w, start = start, control = tight)
    start <- coef(fit)
  }
  fit
}

write_answers <- function(answers, path) {
  entries <- sapply(answers, jsonlite::toJSON, digits = I(15), auto_unbox = TRUE, na = "string")
  writeLines(c("{", paste0('"', names(answers), '": ', entries, collapse = ",\n"), "}"), path)
}
