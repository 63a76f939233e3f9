"""Simulated responses and randomised quantile residuals, from the fitted density of each row."""

import enum
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxglm.execution.task import Task
from jaxglm.families.density import DISPERSION, Values
from jaxglm.families.distribution import Distribution
from jaxglm.families.probing.measure import probe_measure
from jaxglm.families.special import gammaln
from jaxglm.inference.estimates import Estimates
from jaxglm.inference.fitted import Fitted
from jaxglm.numerics.control import select_tree
from jaxglm.numerics.precision import apply_precision_rule, get_namespace, is_traced
from jaxglm.numerics.types import BatchArray, BatchRows, RowVector
from jaxglm.objective.model import Model
from jaxglm.objective.solution import Solution, Status
from jaxglm.runtime.devices import to_host
from jaxglm.validation.warnings import warn

# A block of rows fits in a CPU's cache. A block of draws shares one integration.
_ROW_BLOCK_SIZE, _DRAW_BLOCK_SIZE = 512, 32
_FAILURE_CAUSES = (
    "y is not a count, or y times weights is not; weights must be the trials of a proportion or "
    "the exposures of a Poisson rate. Pass repeats or sampling weights as frequency=",
    "the log-likelihood is not a density in y: its total mass is not one, and it is not the "
    "probability of one tail beside a 0/1 censoring flag in aux. Check that it has every "
    "normalising term, and that the dispersion is positive",
)


class _Stream(enum.IntEnum):
    """One seed gives each use its own random numbers."""

    RESPONSES = 0
    RESIDUALS = 1


class _Rows(NamedTuple):
    """Arrays that lead with an axis over the rows."""

    y: RowVector
    eta: RowVector
    values: Values
    # y is a count over this: the trials of a proportion, the exposure of a rate, or one.
    divisor: RowVector


class _RowModel:
    """The distribution of each row of one fitted model."""

    def __init__(self, model: Model, solution: Solution) -> None:
        fitted = Fitted(model, solution)
        self.problem = problem = fitted.all_rows
        self.density = model.family.density
        self.measure = probe_measure(self.density, problem.traits)
        self.is_known = problem.active & (solution.status <= Status.SEPARATED)
        has_dispersion = model.family.has_unit_dispersion
        overrides = {DISPERSION: solution.dispersion / problem.weights} if has_dispersion else {}
        # Other weights count copies of a row, so they do not change its distribution.
        has_divisor = model.weights is not None and not self.measure.rule.interval
        self.has_trials = has_divisor and model.family.support == "binary"
        self.has_exposure = has_divisor and self.measure.is_poisson
        divisor = problem.weights if self.has_trials or self.has_exposure else 1 + 0 * problem.y
        point = fitted.eta, fitted.auxiliary_eta
        y, eta, values = problem.map_rows(lambda *row: row, *point, **overrides)
        self.rows = _Rows(y, eta, values, divisor)

    def find_fractional_rows(self) -> jax.Array:
        """The rows of a discrete family whose count, or number of trials, is not whole."""
        y, _, _, divisor = self.rows
        if self.measure.rule.interval:
            return jnp.zeros(len(y), bool)
        counts = jnp.stack([y * divisor, *[divisor] * self.has_trials])
        # A proportion or a rate may have been rounded to a few digits.
        return (jnp.abs(counts - jnp.round(counts)) > jnp.minimum(1e-3 * (1 + counts), 0.1)).any(0)

    def compute_loglik(self, rows: _Rows, y: jax.Array) -> jax.Array:
        """`y` may have leading axes."""
        function = jax.vmap(self.density.evaluate_at_eta)
        for _ in range(y.ndim - 1):
            function = jax.vmap(function, (0, None, None))
        return function(y, rows.eta, rows.values).astype(y.dtype)

    def build_distribution(self, rows: _Rows) -> Distribution:
        """That of y times `rows.divisor`, without censoring."""
        density, rule, trials = self.density, self.measure.rule, jnp.round(rows.divisor)
        flags = {name: value + 0 * rows.y for name, value in self.measure.uncensored_aux}
        rows = rows._replace(values=rows.values | flags)
        centre = jax.vmap(density.link.inverse)(rows.eta)
        if density.mean is not None:
            centre = jax.vmap(density.evaluate_mean)(rows.eta, rows.values)
        centre = jnp.nan_to_num(centre * rows.divisor, posinf=0).astype(rows.y.dtype)

        def compute_log_density(y: jax.Array) -> jax.Array:
            if self.has_exposure:
                return jnp.vectorize(lambda y, mu: density.evaluate_at_mu(y, mu, {}))(y, centre)
            if not self.has_trials:
                return self.compute_loglik(rows, y)
            failure, success = (self.compute_loglik(rows, x + 0 * rows.y) for x in (0, 1))
            orderings = gammaln(trials + 1) - gammaln(y + 1) - gammaln(trials - y + 1)
            return y * success + (trials - y) * failure + orderings

        if self.has_trials:
            return Distribution(
                compute_log_density, rule._replace(highest_count=np.inf), centre, trials
            )
        return Distribution(compute_log_density, rule, centre, rule.highest_count)

    def map_blocks(self, function: Callable[[_Rows, jax.Array], jax.Array], key: jax.Array) -> Any:
        """`function(rows, keys)` for blocks of rows. The last axis of its result is theirs."""
        row_count = len(self.rows.y)
        block_count = -(-row_count // _ROW_BLOCK_SIZE)
        indices = jnp.arange(block_count * -(-row_count // block_count)).reshape(block_count, -1)

        def map_block(indices: jax.Array) -> jax.Array:
            rows = jax.tree.map(lambda x: x[indices % row_count], self.rows)
            return function(rows, jax.vmap(jax.random.fold_in, (None, 0))(key, indices))

        result = jnp.moveaxis(lax.map(map_block, indices), 0, -2)
        return result.reshape(*result.shape[:-2], -1)[..., :row_count]

    def mask_failures(self, result: jax.Array, is_fractional: jax.Array) -> tuple[Any, Any]:
        """`result` with NaN in unknown rows, and a row count for each of `_FAILURE_CAUSES`."""
        has_failed = ~jnp.isfinite(result).reshape(-1, len(is_fractional)).all(0)
        failures = jnp.stack([is_fractional, has_failed & ~is_fractional]) & self.is_known
        return jnp.where(self.is_known & ~failures.any(0), result, jnp.nan), failures.sum(-1)


def _build_model_key(seed: jax.Array, stream: _Stream, model_index: jax.Array) -> jax.Array:
    key = jax.random.wrap_key_data(seed, impl="threefry2x32")
    return jax.random.fold_in(jax.random.fold_in(key, stream), model_index)


def _draw_uniforms(keys: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """(*shape, rows) values strictly between 0 and 1."""
    lowest = jnp.finfo(dtype).eps / 2
    return jax.vmap(lambda key: jax.random.uniform(key, shape, dtype, lowest), out_axes=-1)(keys)


def _simulate_model(
    model: Model, solution: Solution, model_index: jax.Array, seed: jax.Array, size: int
) -> tuple[jax.Array, jax.Array]:
    row_model = _RowModel(model, solution)
    block_count = -(-size // _DRAW_BLOCK_SIZE)

    def simulate_rows(rows: _Rows, keys: jax.Array) -> jax.Array:
        def draw(index: jax.Array) -> jax.Array:
            block_keys = jax.vmap(jax.random.fold_in, (0, None))(keys, index)
            uniforms = _draw_uniforms(block_keys, (3, -(-size // block_count)), rows.y.dtype)
            return row_model.build_distribution(rows).draw(uniforms) / rows.divisor

        return lax.map(draw, jnp.arange(block_count)).reshape(-1, len(rows.y))[:size]

    result = row_model.map_blocks(
        simulate_rows, _build_model_key(seed, _Stream.RESPONSES, model_index)
    )
    # Without weights, the fitted y does not matter.
    is_fractional = row_model.find_fractional_rows() & (row_model.problem.weights != 1)
    for name, _ in row_model.measure.uncensored_aux:
        # Any other value is no flag, but perhaps a time of truncation.
        result = jnp.where(jnp.isin(row_model.rows.values[name], np.arange(2)), result, jnp.nan)
    return row_model.mask_failures(result, is_fractional)


def _compute_model_residuals(
    model: Model, solution: Solution, model_index: jax.Array, seed: jax.Array
) -> tuple[jax.Array, jax.Array]:
    row_model = _RowModel(model, solution)

    def compute_rows(rows: _Rows, keys: jax.Array) -> jax.Array:
        y = rows.y if row_model.measure.rule.interval else jnp.round(rows.y * rows.divisor)
        parts = row_model.build_distribution(rows).compute_log_probabilities(y)
        if flags := row_model.measure.uncensored_aux:
            is_censored = jnp.stack([rows.values[name] != value for name, value in flags]).any(0)
            parts = select_tree(is_censored, parts.censor(row_model.compute_loglik(rows, y)), parts)
        return parts.compute_normal_score(_draw_uniforms(keys, (), y.dtype))

    result = row_model.map_blocks(
        compute_rows, _build_model_key(seed, _Stream.RESIDUALS, model_index)
    )
    return row_model.mask_failures(result, row_model.find_fractional_rows())


def read_seed(seed: Any) -> BatchArray:
    """The two words of a Threefry key. An integer gives the same ones when it is traced."""
    if isinstance(seed, jax.Array):
        is_key = seed.ndim or jnp.issubdtype(seed.dtype, jax.dtypes.prng_key)
        return jax.random.key_data(seed if is_key else jax.random.key(seed, impl="threefry2x32"))[
            :2
        ]
    if isinstance(seed, numbers.Integral) and 0 <= int(seed) < 2**64:
        return np.array(divmod(int(seed), 2**32), np.uint32)
    return np.random.default_rng(seed).integers(2**32, size=2, dtype=np.uint32)


def _map_models(
    feature: str, task: Task, fit: Estimates, model_indices: np.ndarray, seed: BatchArray
) -> BatchRows:
    data, family = fit.batch, fit.family
    if not family.density.complete or family.get_traits(fit.settings.aux_names).density_error:
        raise ValueError(
            f"{feature} needs a full density, which {family!r} does not have; use a family that "
            'has one, such as "negative_binomial", "beta_binomial" or tweedie(1.5)'
        )
    solution = fit.solution._replace(dispersion=fit.xp.asarray(fit.dispersion))
    seed = apply_precision_rule(solution, seed)
    rows, failures = data.map(task, solution, np.asarray(model_indices, np.uint32), common=(seed,))
    counts = () if is_traced(failures) else to_host(failures).reshape(-1, 2).sum(0)
    for count, cause in zip(counts, _FAILURE_CAUSES, strict=False):
        if count and not fit.shape:
            raise ValueError(f"{feature} is undefined in {count:,} row(s), where {cause}")
        if count:
            warn(f"{feature} gives NaN in {count:,} row(s) of the batch, where {cause}")
    return rows[..., : data.n_rows]


def simulate_responses(
    fit: Estimates, model_indices: np.ndarray, *, seed: BatchArray, size: int | None
) -> BatchRows:
    """Each of `model_indices`, which has the batch's shape, selects a model's random numbers."""
    if size is not None and not (isinstance(size, numbers.Integral) and size >= 1):
        raise ValueError(f"size must be a positive integer or None, not {size!r}")
    task = Task.of(_simulate_model, size=int(size or 1))
    rows = _map_models("simulate", task, fit, model_indices, seed)
    return rows[..., 0, :] if size is None else get_namespace(rows).moveaxis(rows, -2, 0)


def convert_to_labels(indices: BatchRows, classes: tuple[Any, ...]) -> BatchRows:
    """Numbers stay floats, with NaN for an unknown row. Other labels are objects, with None."""
    xp = get_namespace(indices)
    positions = xp.nan_to_num(indices, nan=len(classes)).astype(np.int32)
    if all(isinstance(x, numbers.Real) and float(indices.dtype.type(x)) == x for x in classes):
        return xp.asarray([*classes, np.nan], indices.dtype)[positions]
    if is_traced(indices):
        raise TypeError(f"simulate cannot return the labels {classes} under jit or vmap")
    return np.fromiter([*classes, None], object)[to_host(positions)]


def compute_quantile_residuals(
    fit: Estimates, model_indices: np.ndarray, *, seed: BatchArray
) -> BatchRows:
    if fit.classes and fit.family.support != "ordered":
        raise ValueError(
            'quantile residuals need ordered classes; use residuals("deviance") or "pearson"'
        )
    task = Task(_compute_model_residuals)
    return _map_models('residuals("quantile")', task, fit, model_indices, seed)
