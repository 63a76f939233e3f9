"""One model with absorbed factors, from its rows to its estimates."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxglm.designs.grouped import GroupedDesign
from jaxglm.designs.grouped_gram import compute_rank
from jaxglm.engine.absorbed.phases import Phases
from jaxglm.engine.absorbed.rows import RowBlocks
from jaxglm.engine.absorbed.subspace import Subspace
from jaxglm.families.probing.traits import Traits
from jaxglm.objective.model import Model, Settings
from jaxglm.objective.solution import ALIASED, Solution, Status

# The role of a row. It is left out by the caller; or in a group without information; or alone in
# its group; or fitted perfectly as coefficients diverge; or it informs the auxiliary parameters
# alone; or none of these. The last three count as observations.
EXCLUDED, DROPPED, SINGLETON, SEPARATED, AUXILIARY, USED = range(6)


class Absorbed(NamedTuple):
    """What one model keeps of its absorbed factors. Vectors run over the levels of all of them."""

    # Infinite for a group without information, and NaN for a level without rows.
    effects: Any
    # A generic direction that the data do not determine: a row with a component is not estimable.
    null_effects: Any
    null_coef: Any
    # The number of effects that the rows in `n_obs` determine.
    rank: Any
    dropped_group_count: Any
    dropped_row_count: Any
    singleton_count: Any


class FittedRows(NamedTuple):
    # With the offset; NaN where the model does not determine it.
    eta: Any
    # One of EXCLUDED ... USED.
    roles: Any

    @property
    def is_fitted(self) -> np.ndarray:
        """Whether the row's own score equation helps to determine its eta."""
        return (self.roles == USED) | (self.roles == SINGLETON)


type Result = tuple[Solution, Absorbed, FittedRows]


def find_active_rows(model: Model) -> np.ndarray:
    masks = [x != 0 for x in (model.weights, model.frequency) if x is not None]
    if model.drop_missing:
        masks += [~np.isnan(x) for x in model.get_row_arrays().values()]
        masks.append(~np.isnan(model.X).any(-1))
    return functools.reduce(np.logical_and, masks, np.ones(model.y.shape, bool))


def reorder_rows(model: Model, order: np.ndarray) -> Model:
    rows = jax.tree.map(lambda x: x.take(order, 0), model.replace(family=None))
    return rows.replace(family=model.family)


def mask_design(X: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """X, with zeros outside `mask` if it is not finite."""
    return X if np.isfinite(X.sum()) else np.where(mask[:, None], X, 0)


def sum_effects(design: GroupedDesign, absorbed: Absorbed, X: np.ndarray) -> np.ndarray:
    """The effects of each row of one model; NaN where the row is not estimable."""
    effects = design.matvec(absorbed.effects)
    component = X @ absorbed.null_coef + design.matvec(absorbed.null_effects)
    tolerance = 1e-6 * (1 + np.abs(X) @ np.abs(absorbed.null_coef))
    effects = np.where(np.abs(component) > tolerance, np.nan, effects)
    # An infinite effect outweighs an undetermined one, but not a missing label, which is NaN here.
    is_undetermined = np.isnan(absorbed.effects) & ~np.isnan(absorbed.null_effects)
    limits = design.matvec(np.where(is_undetermined, 0, absorbed.effects))
    return np.where(np.isinf(limits), limits, effects)


def replace_infinite(eta: np.ndarray, traits: Traits) -> np.ndarray:
    """With a finite eta at which the mean has reached its limit, as in a separated fit."""
    return np.where(np.isinf(eta), np.sign(eta) * traits.eta_domain.saturation_eta, eta)


def solve_absorbed(
    model: Model, held_auxiliary_eta: Any = None, *, design: GroupedDesign, settings: Settings
) -> Result:
    """`model` has float64 NumPy arrays without batch axes. Call under `eager_context`."""
    if design.sorting:
        order, design = design.sorting
        solution, absorbed, fitted = solve_absorbed(
            reorder_rows(model, order), held_auxiliary_eta, design=design, settings=settings
        )
        for values in fitted:
            values[order] = values.copy()
        return solution, absorbed, fitted
    active, family = find_active_rows(model), model.family
    X = mask_design(model.X, active)
    offset: Any = 0 if model.offset is None else np.where(active, model.offset, 0)
    rows, roles = RowBlocks(model, active), np.full(len(X), EXCLUDED, np.int8)
    start = rows.compute_start()
    if held_auxiliary_eta is not None:
        start = start._replace(auxiliary_eta=held_auxiliary_eta, is_held=True)
    if not (start.is_valid and active.any() and np.isfinite(X.sum() + np.sum(offset))):
        return _build_invalid_result(model, design, roles)

    # A singleton's likelihood informs an auxiliary parameter, but no coefficient or dispersion.
    is_unique = None if family.shapes else rows.frequency == 1
    is_flat = active & (model.y == 0) & rows.traits.ignores_zeros
    pruning = design.prune_rows(active & ~is_flat, start.signs, is_unique)
    roles[active], roles[pruning.is_singleton], roles[pruning.is_kept] = DROPPED, SINGLETON, USED
    if not pruning.is_kept.any():
        return _build_invalid_result(model, design, roles)
    # Singletons stay in the iteration, which gives them their effects.
    mask = roles > DROPPED
    phases = Phases(model.replace(X=X, offset=offset), design, settings, start, rows, mask)
    solution, point, eta = phases.run()
    roles[mask & ~phases.rows.mask] = SEPARATED
    roles[phases.rows.is_auxiliary | is_flat] = AUXILIARY

    effects, null_effects, null_coef, rank = _identify_effects(phases.full_space, point.effects)
    counts = np.bincount(roles, minlength=USED)
    absorbed = Absorbed(
        np.where(np.isnan(effects), pruning.level_signs * np.inf, effects), null_effects, null_coef,
        rank - counts[SINGLETON], np.count_nonzero(pruning.level_signs), counts[DROPPED],
        counts[SINGLETON],
    )  # fmt: skip
    if (is_predicted := ~active | is_flat).any():
        X, others = model.X[is_predicted], design.select_rows(is_predicted)
        predictor = X @ point.coef + sum_effects(others, absorbed, X)
        predictor += 0 if model.offset is None else model.offset[is_predicted]
        eta[is_predicted] = replace_infinite(predictor, rows.traits)

    n_obs: Any = rows.frequency @ (roles >= SEPARATED)
    df_resid = n_obs - absorbed.rank - phases.full_space.basis.is_independent.sum()
    dispersion: Any = family.fixed.get("dispersion", 1.0) if family.has_unit_dispersion else 1.0
    if family.estimates_dispersion:
        dispersion = solution.dispersion / df_resid if df_resid > 0 else np.nan
    return solution._replace(dispersion=dispersion, n_obs=n_obs), absorbed, FittedRows(eta, roles)


def _build_invalid_result(model: Model, design: GroupedDesign, roles: np.ndarray) -> Result:
    p, k = model.X.shape[1], len(model.family.shapes)
    solution = Solution._make(
        [np.full(p, np.nan), np.zeros(k), np.full(p + k, ALIASED, np.int8), np.eye(p + k),
         np.nan, np.nan, np.int32(0), np.int32(Status.INVALID_INPUT)]
    )  # fmt: skip
    levels, counts = np.zeros(design.level_count), np.bincount(roles, minlength=USED)
    absorbed = Absorbed(levels + np.nan, levels, np.zeros(p), 0, 0, *counts[[DROPPED, SINGLETON]])
    return solution, absorbed, FittedRows(np.full(len(roles), np.nan), roles)


def _identify_effects(space: Subspace, effects: np.ndarray) -> tuple[Any, ...]:
    """The effects, the null direction's effects and coefficients, and the rank of the factors.

    After the first factor, the first level of each connected component has the effect zero.
    """
    design, mask, has_rows = space.design, space.weight > 0, space.gram.diagonal > 0
    rank, rng = int(np.count_nonzero(has_rows)), np.random.default_rng(0)
    effects, null_effects = np.where(has_rows, effects, np.nan), np.zeros(design.level_count)
    for factor, levels in list(enumerate(design.slices))[1:]:
        first_components, components = design.find_components(0, factor, mask)
        used = np.flatnonzero(has_rows[levels])
        labels, references = np.unique(components[used], return_index=True)
        shifts = np.zeros(min(design.sizes[0], design.sizes[factor]) + 1)
        shifts[labels] = effects[levels][used[references]]
        for vector, amounts in ((effects, shifts), (null_effects, rng.normal(size=len(shifts)))):
            vector[levels] -= amounts[components]
            vector[design.slices[0]] += amounts[first_components]
        rank -= len(labels)
    if len(design.sizes) > 2:
        # The components of pairs of factors may then miss some dependencies.
        rank, null_effects = compute_rank(design, mask), rng.normal(size=design.level_count)
        null_effects -= space.project(design.matvec(null_effects)).effects
    null_coef = space.draw_null_coef(rng)
    return effects, null_effects - space.column_effects @ null_coef, null_coef, rank
