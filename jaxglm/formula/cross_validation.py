"""`cross_validate`, for arrays or for a formula and a data frame."""

import functools
from typing import Any

from jaxglm.api.fitting import fit
from jaxglm.families import Family
from jaxglm.penalties import ElasticNet
from jaxglm.procedures.cross_validation import CrossValidation, choose_penalty

# With any other option of `fit`, each fold and alpha is fitted from its own start.
_PATH_OPTIONS = {"aux", "missing", "sparse", "context", "keep_data", "progress", "small_sample"}


def cross_validate(
    X: Any,
    y: Any,
    family: Family | str,
    penalty: ElasticNet,
    folds: Any = 5,
    *,
    weights: Any = None,
    offset: Any = None,
    groups: Any = None,
    seed: Any = 0,
    frequency: Any = None,
    **options: Any,
) -> CrossValidation:
    """Fit every fold at every alpha in one batch, then all rows at the best alpha.

    Each Series among the arguments is aligned by its index. With a formula, each argument that has
    a value per row may be a column name.

    Args:
        X: the design, `(n, p)`, dense or sparse; or a formula, as for `glm`.
        y: the response, `(n,)`; or the data frame of a formula.
        family: a `Family`, or the name of a built-in one.
        penalty: a ridge, lasso or elastic-net penalty. Its `alpha` is the grid; without one, 100
            values are chosen from the data.
        folds: the number of folds, or a fold label for each row.
        weights: prior weights, `(n,)`.
        offset: a term added to the predictor, `(n,)`.
        groups: a label for each row. Rows with the same label are held out together.
        seed: anything that `numpy.random.default_rng` takes.
        frequency: the repeats of each row, `(n,)`.
        **options: those of `fit`, or of `glm` with a formula.

    Returns:
        A `CrossValidation`.

    Raises:
        TypeError: if `penalty` is of another kind, or an argument is traced.
        ValueError: if the arguments describe a batch, there are fewer rows or groups than folds,
            `groups` is given with fold labels, or no alpha has a finite deviance in every fold.
    """
    fit_function: Any = fit
    if isinstance(X, str):
        from formulaic.utils.context import capture_context

        from jaxglm.formula.fitting import glm

        context = options.get("context")
        fit_function, options["context"] = glm, capture_context(1 if context is None else context)
    rows = {"weights": weights, "frequency": frequency, "offset": offset}
    fit_model = functools.partial(fit_function, X, y, family, **rows, **options)
    return choose_penalty(fit_model, penalty, folds, groups, seed, options.keys() <= _PATH_OPTIONS)
