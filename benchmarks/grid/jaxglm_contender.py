"""The jaxglm call of a cell."""

import importlib

import jax
import jax.numpy as jnp

import jaxglm
from benchmarks.data import Problem
from benchmarks.grid.calls import CALLS
from benchmarks.grid.cells import Cell, Contender


def create_jaxglm_contender(cell: Cell, problem: Problem) -> Contender:
    family = problem.create_family()
    options = {"weights": problem.weights, "offset": problem.offset}
    options["missing"] = "drop" if problem.has_missing else "raise"

    if cell.call:
        fits = [jaxglm.fit(problem.X, problem.y, family, **options)]

        def clear_cached_members() -> None:
            fits[0] = jax.tree.map(lambda leaf: leaf, fits[0])

        method = CALLS[cell.call].jaxglm
        return Contender(lambda: {cell.call: method(fits[0], problem.X)}, 1, clear_cached_members)

    def fit_arrays(X, y) -> dict:
        return _get_coef_and_se(jaxglm.fit(X, y, family, **options))

    if cell.input_type in ("pandas", "polars"):
        formula, columns = problem.build_formula()
        frame = importlib.import_module(cell.input_type).DataFrame(columns)
        return Contender(lambda: _get_coef_and_se(jaxglm.glm(formula, frame, family)))
    if cell.input_type.startswith("numpy"):
        return Contender(lambda: fit_arrays(problem.X, problem.y))

    function = jax.jit(fit_arrays) if cell.input_type.startswith("jit") else fit_arrays
    with jax.enable_x64(cell.input_type.endswith("64")):
        arrays = jnp.asarray(problem.X), jnp.asarray(problem.y)

    def fit_on_device() -> dict:
        with jax.enable_x64(cell.input_type.endswith("64")):
            return function(*arrays)

    return Contender(fit_on_device)


def _get_coef_and_se(fit: jaxglm.Fit) -> dict:
    return {"coef": fit.coef, "se": fit.se}
