"""The cause of each status, with only those remedies that apply to the fit."""

from typing import NamedTuple

from jaxglm.inference.layout import Layout
from jaxglm.objective.firth import supports_firth
from jaxglm.objective.model import Model
from jaxglm.objective.penalty import ElasticNet
from jaxglm.objective.solution import Status

UNRESOLVED_ADVICE = (
    "float32 cannot resolve the variation of y beside its magnitude, and standard errors are NaN; "
    "pass X and y as float64 NumPy arrays, turn on jax_enable_x64, or subtract a constant from y "
    "before it is rounded"
)


class FitContext(NamedTuple):
    # The family, the keys of aux and the penalty are read from it.
    model: Model
    has_solver: bool = False
    is_screen: bool = False
    is_moderated: bool = False
    layout: Layout | None = None
    has_absorbed_effects: bool = False


def get_advice(status: Status, context: FitContext) -> str:
    advisers = {
        Status.RANK_DEFICIENT: _advise_rank_deficient,
        Status.BOUNDARY: _advise_boundary,
        Status.SEPARATED: _advise_separated,
        Status.NOT_CONVERGED: _advise_not_converged,
    }
    return advisers[status](context)


def _advise_rank_deficient(context: FitContext) -> str:
    if context.has_solver:
        return (
            "some columns are collinear, so the coefficients are one solution of many; drop the "
            "redundant columns, or leave solver= out to find them"
        )
    others = "the absorbed effects or " * context.has_absorbed_effects + "earlier ones"
    return (
        f"some columns are collinear with {others}, and their coefficients are NaN; drop those "
        "columns, or use the rest as they are"
    )


def _advise_boundary(context: FitContext) -> str:
    family, causes, remedies = context.model.family, [], []
    if family.get_traits(context.model.aux).eta_domain.bounds:
        causes.append("the mean")
        link = "logit" if family.support in ("binary", "unit") else "log"
        remedies.append(f'use a link without a boundary, such as link="{link}"')
    if family.support == "ordered":
        causes.append("a threshold")
        remedies.append("merge a class that has no rows with its neighbour")
    if (names := family.auxiliary_names) and not context.is_moderated:
        causes.extend(names)
        if family.density.varying_names:
            remedies.append("give it fewer columns, or use the family without it")
        else:
            remedies.append(f"hold {' or '.join(names)} at a finite value with family.fix()")
    return (
        f"the maximum is on the boundary of the range of {' or of '.join(causes) or 'a parameter'}"
        f", where Wald tests are unreliable; {', or '.join(remedies) or 'use profile intervals'}"
    )


def _advise_separated(context: FitContext) -> str:
    model = context.model
    cause = (
        "no finite maximum exists (separation, or a group of all zeros), so some coefficients "
        "diverge"
    )
    if context.is_moderated:
        return (
            f"{cause}; their p-values are from the F test, or NaN if every response is zero, and "
            "rank_models gives finite shrunken estimates"
        )
    if context.has_absorbed_effects:
        return f"{cause}, or the effects do; use likelihood-ratio tests (drop1, compare)"
    all_columns = f"factors=np.ones({model.coefficient_count})"
    if isinstance(model.penalty, ElasticNet):
        return f"{cause}; penalise every column, with a positive alpha and {all_columns}"
    tests = "likelihood-ratio tests (drop1, compare)"
    if context.is_screen:
        tests = 'the p-values of any test but "wald", such as test="lr"'
    if supports_firth(model.family, model.aux):
        option = "firth_fallback=True" if context.is_screen else "penalty=penalties.firth()"
        return f"{cause}; use {tests}, or {option}"
    if context.is_screen:
        return f"{cause}; use {tests}"
    return (
        f"{cause}; use {tests}, or penalty=penalties.ridge(0.01), with {all_columns} if the "
        "intercept still diverges"
    )


def _advise_not_converged(context: FitContext) -> str:
    cause = "no maximum was reached, and standard errors are NaN"
    if context.is_screen:
        return f"{cause}; raise max_iter, or try another link"
    if context.has_solver:
        return f"{cause}; raise max_iter, or leave solver= out, which also detects separation"
    auxiliary_names = " or ".join(context.model.family.auxiliary_names)
    hint = (
        f"; if the data do not identify {auxiliary_names}, hold it with family.fix()"
        if auxiliary_names
        else ""
    )
    start = "" if context.has_absorbed_effects else "give start values, "
    return f"{cause}; raise max_iter, {start}or try another link{hint}"
