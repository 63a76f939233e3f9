"""Poisson and logistic IRLS with closed-form derivatives, no input checks and no step control."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

# Standard errors come from before the last step, so they are accurate to about this tolerance.
_STEP_TOLERANCE = 1e-6
_MAX_ITER = 25


def fit_blocked_numpy(X: np.ndarray, y: np.ndarray, family: str, block_size: int = 128) -> dict:
    """Many responses on one design: a block's Gram matrices are a single matrix product."""
    p = X.shape[1]
    rows, columns = np.triu_indices(p)
    pairs = X[:, rows] * X[:, columns]
    pair_index = np.empty((p, p), int)
    pair_index[rows, columns] = pair_index[columns, rows] = np.arange(len(rows))
    coef, se = np.zeros((len(y), p)), np.empty((len(y), p))
    for first in range(0, len(y), block_size):
        block = slice(first, first + block_size)
        block_coef, target = coef[block], y[block] @ X
        block_coef[:, 0] = _compute_intercept(np, y[block].mean(axis=1), family)
        for _ in range(_MAX_ITER):
            mu, weight = compute_mean_and_weight(np, block_coef @ X.T, family)
            gram = (weight @ pairs)[:, pair_index]
            step = np.linalg.solve(gram, (target - mu @ X)[..., None])[..., 0]
            block_coef += step
            if np.abs(step).max() < _STEP_TOLERANCE:
                break
        se[block] = np.sqrt(np.diagonal(np.linalg.inv(gram), axis1=1, axis2=2))
    return {"coef": coef, "se": se}


def jitted(X: np.ndarray, y: np.ndarray, family: str) -> dict:
    """One model under `jit`, or many under `jit(vmap)`."""
    with jax.enable_x64(True):
        return _compile_fit(family, X.ndim, y.ndim)(X, y)


def solve_least_squares(X: np.ndarray, y: np.ndarray) -> dict:
    coef, residual_squares, _, _ = np.linalg.lstsq(X, y.T)
    variance = residual_squares.reshape(*y.shape[:-1], 1) / (len(X) - X.shape[1])
    return {"coef": coef.T, "se": np.sqrt(variance * np.diag(np.linalg.inv(X.T @ X)))}


@functools.cache
def _compile_fit(family: str, x_ndim: int, y_ndim: int):
    def fit_model(X, y):
        def run_iteration(state):
            coef, _, _, count = state
            mu, weight = compute_mean_and_weight(jnp, X @ coef, family)
            factor = jnp.linalg.cholesky((X.T * weight) @ X)
            step = jax.scipy.linalg.cho_solve((factor, True), (y - mu) @ X)
            return coef + step, factor, jnp.abs(step).max(), count + 1

        identity = jnp.eye(X.shape[1])
        start = identity[0] * _compute_intercept(jnp, y.mean(), family)
        coef, factor, _, _ = jax.lax.while_loop(
            lambda state: (state[2] > _STEP_TOLERANCE) & (state[3] < _MAX_ITER),
            run_iteration,
            (start, identity, jnp.inf, 0),
        )
        cov = jax.scipy.linalg.cho_solve((factor, True), identity)
        return {"coef": coef, "se": jnp.sqrt(jnp.diag(cov))}

    return jax.jit(
        jax.vmap(fit_model, (0 if x_ndim == 3 else None, 0)) if y_ndim == 2 else fit_model
    )


def _compute_intercept(xp, mean, family: str):
    return xp.log(mean if family == "poisson" else mean / (1 - mean))


def compute_mean_and_weight(xp, eta, family: str):
    if family == "poisson":
        mu = xp.exp(eta)
        return mu, mu
    mu = 1 / (1 + xp.exp(-eta))
    return mu, mu * (1 - mu)
