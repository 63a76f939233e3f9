# Writes penalties.json. Run from this folder: Rscript penalties.R
library(glmnet)
library(brglm2)

birthwt <- MASS::birthwt
X <- model.matrix(~ age + lwt + smoke + ht + ui, birthwt)
factors <- c(1.5, 0.5, 0, 2, 1)  # glmnet rescales these to sum to the number of columns
net <- function(y, family, l1_ratio, alpha) {
  fit <- glmnet(X[, -1], y, family = family, alpha = l1_ratio, lambda = alpha * c(8, 4, 2, 1),
                weights = 1 + birthwt$ptl, penalty.factor = factors, standardize = FALSE,
                thresh = 1e-22, maxit = 1e7)
  list(family = family, l1_ratio = l1_ratio, alpha = alpha, coef = as.numeric(coef(fit)[, 4]))
}
nets <- list()
for (l1_ratio in c(0, 0.4, 1)) {
  nets <- c(nets, list(net(birthwt$low, "binomial", l1_ratio, 0.02),
                       net(birthwt$ftv, "poisson", l1_ratio, 0.02)))
}

firth <- function(formula, family, data) {
  fit <- glm(formula, family, data, method = "brglmFit", type = "MPL_Jeffreys",
             epsilon = 1e-12, maxit = 2000, slowit = 0.5)
  list(family = family$family, link = family$link, coef = unname(coef(fit)),
       se = unname(sqrt(diag(vcov(fit)))))
}
# With gear in the model, the transmission of these cars is separated.
firths <- list(firth(am ~ wt + gear, binomial(), mtcars),
               firth(am ~ wt + gear, binomial("probit"), mtcars),
               firth(am ~ wt + gear, poisson(), mtcars))

jsonlite::write_json(list(factors = factors, glmnet = nets, brglm2 = firths), "penalties.json",
                     digits = I(15), auto_unbox = TRUE, pretty = TRUE)
