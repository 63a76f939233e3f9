"""Estimators for scikit-learn's pipelines and searches. Needs the `sklearn` extra."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from scipy.special import log_softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags, check_array
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxglm import families, links, penalties
from jaxglm.api import fitting
from jaxglm.families import Family
from jaxglm.families.classes import build_softmax_family
from jaxglm.families.density import DISPERSION
from jaxglm.links import Link
from jaxglm.objective.solution import Status
from jaxglm.validation import arrays

__all__ = ["GLMClassifier", "GLMRegressor"]

_OFFSET_REQUEST = {"offset": True}
_X_FORMAT: dict[str, Any] = {"dtype": np.float64, "accept_sparse": "csr"}
# A sparse design of up to this many entries is faster as a dense one.
_MAX_DENSE_ENTRIES = 2**17


class _GLM(BaseEstimator):
    alpha: float
    l1_ratio: float
    fit_intercept: bool
    max_iter: int
    tol: float | None

    # With metadata routing on, an offset reaches every method without being requested.
    __metadata_request__fit: ClassVar = _OFFSET_REQUEST
    __metadata_request__predict: ClassVar = _OFFSET_REQUEST
    __metadata_request__score: ClassVar = _OFFSET_REQUEST

    def _fit(
        self, X: Any, y: np.ndarray, family: Family, sample_weight: Any, offset: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """Sets `result_`, and gives the coefficients and intercepts. `y` is (n,) or (n, k)."""
        if np.ndim(self.alpha) or np.ndim(self.l1_ratio):
            raise ValueError("alpha and l1_ratio must be numbers; search them with GridSearchCV")
        intercept_count = int(self.fit_intercept)
        design = _prepend_ones(X, intercept_count)
        factors: Any = np.arange(design.shape[1]) >= intercept_count
        if family.support == "exchangeable":
            # Only differences between intercepts matter, so a penalty on the first just makes it 0.
            factors = np.tile(factors, (int(y.max()) + 1, 1))
            factors[0] = True
        penalty = penalties.elastic_net(self.alpha, self.l1_ratio, factors)
        if self.l1_ratio == 0:
            penalty = penalties.ridge(self.alpha, factors)
        result = fitting.fit(
            design, y.T, family, weights=_read_weights(sample_weight, len(y)),
            offset=_read_offset(offset, y.shape), penalty=penalty if self.alpha else None,
            max_iter=self.max_iter, tol=self.tol, keep_data=False,
        )  # fmt: skip
        if len(invalid := np.flatnonzero(result.status == Status.INVALID_INPUT)):
            raise ValueError(f"column {invalid[0]} of y is not a valid response for {family!r}")
        self.result_, self.n_iter_ = result, int(result.n_iter.max())
        # An aliased column adds nothing to predictions.
        coef = np.nan_to_num(result.coef)
        return coef[..., intercept_count:], coef[..., :intercept_count].sum(-1)

    def _compute_eta(self, X: Any, offset: Any) -> np.ndarray:
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, **_X_FORMAT)
        if offset is None and self.result_.has_offset:
            raise ValueError(
                "the model was fitted with an offset, so it needs offset= here too; for a search "
                "to pass it on, call sklearn.set_config(enable_metadata_routing=True)"
            )
        eta = X @ self.coef_.T + self.intercept_
        if self.result_.classes:
            _reject_offset(offset)
            return eta
        eta = eta.reshape(X.shape[0], *self.result_.shape)
        return eta if offset is None else (eta.T + _read_offset(offset, eta.shape)).T

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


class GLMRegressor(RegressorMixin, _GLM):
    """A generalized linear model. The columns of a two-dimensional `y` are fitted in one batch.

    Arguments are matched by position, as in scikit-learn. The attributes exist once fitted.

    Args:
        family: a `Family`, or the name of a built-in one.
        link: replaces the default link of a family given by name.
        alpha: the strength of the penalty, scaled as in scikit-learn's `ElasticNet`.
        l1_ratio: 0 for ridge, 1 for the lasso.
        fit_intercept: whether to add an intercept, which is never penalised.
        max_iter: as in `jaxglm.fit`.
        tol: as in `jaxglm.fit`.

    Attributes:
        coef_: the coefficients, `(p,)` or `(outputs, p)`; zero for an aliased column.
        intercept_: the intercept of each output.
        n_iter_: the largest number of iterations.
        n_features_in_: the number of columns of X.
        feature_names_in_: their names, if X had any.
        result_: the `jaxglm.Fit`, with the intercept as its first coefficient.
    """

    def __init__(
        self,
        family: Family | str = "gaussian",
        *,
        link: Link | str | None = None,
        alpha: float = 0.0,
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
        max_iter: int = 200,
        tol: float | None = None,
    ) -> None:
        self.family, self.link, self.alpha, self.l1_ratio = family, link, alpha, l1_ratio
        self.fit_intercept, self.max_iter, self.tol = fit_intercept, max_iter, tol

    def fit(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> Self:
        """Fit the model.

        Args:
            X: the features, `(n, p)`, dense or sparse.
            y: the response, `(n,)` or `(n, outputs)`.
            sample_weight: prior weights, `(n,)`.
            offset: a term added to the predictor, `(n,)` or of the shape of `y`.

        Returns:
            The estimator.

        Raises:
            ValueError: if `y` is outside the family's support, or `link` is set with a `Family`.
        """
        X, y = validate_data(self, X, y, multi_output=True, y_numeric=True, **_X_FORMAT)
        family = families.resolve(self.family)
        if self.link is not None:
            if not isinstance(self.family, str):
                raise ValueError("link= goes with a family's name; a Family already has its link")
            family = getattr(families, self.family)(link=self.link)
        self.coef_, self.intercept_ = self._fit(X, y, family, sample_weight, offset)
        return self

    def predict(self, X: Any, offset: Any = None) -> np.ndarray:
        """Predict the mean of the response.

        Args:
            X: the features, `(n, p)`, dense or sparse.
            offset: a term added to the predictor; required if the fit had one.

        Returns:
            The means, `(n,)` or `(n, outputs)`.

        Raises:
            ValueError: if `offset` is required but not given.
        """
        eta = self._compute_eta(X, offset)
        return np.asarray(self.result_.family.mean(eta, **self.result_.params))

    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """Compute the fraction of deviance explained, which for a Gaussian is R^2.

        Args:
            X: the features, `(n, p)`, dense or sparse.
            y: the response.
            sample_weight: prior weights, `(n,)`.
            offset: a term added to the predictor; required if the fit had one.

        Returns:
            The mean over the outputs.

        Raises:
            ValueError: if `offset` is required but not given.
        """
        eta = self._compute_eta(X, offset)
        y = check_array(y, ensure_2d=False, input_name="y")
        if len(y) != len(eta) or y.size != eta.size:
            raise ValueError(f"y must have shape {eta.shape}, not {y.shape}")
        y, fitted = y.reshape(eta.shape), self.result_
        weights = _read_weights(sample_weight, len(y))
        family = fitted.family.fix(**fitted.params)
        offset = _read_offset(offset, y.shape)
        null = fitting.fit(np.ones((len(y), 1)), y.T, family, weights=weights, offset=offset)
        values = {name: np.asarray(value)[..., None] for name, value in fitted.params.items()}
        values |= {DISPERSION: np.ones(1)} if DISPERSION in family.params else {}
        null_loglik = family.log_prob(y.T, null.predict(scale="link"), **values)
        explained = (2 * (family.log_prob(y.T, eta.T, **values) - null_loglik) * weights).sum(-1)
        return float(np.mean(explained / np.where(null.deviance > 0, null.deviance, np.nan)))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.target_tags.positive_only = families.resolve(self.family).support != "real"
        return tags


class GLMClassifier(ClassifierMixin, _GLM):
    """A binomial model for two classes, or a multinomial one for up to 32.

    The default penalty is small, and keeps the coefficients finite when the classes separate. The
    attributes exist once fitted.

    Args:
        link: a `Link`, or the name of a built-in one. More than two classes need `"logit"`.
        alpha: the strength of the penalty, scaled as in scikit-learn's `ElasticNet`.
        l1_ratio: 0 for ridge, 1 for the lasso.
        fit_intercept: whether to add an intercept, which is never penalised.
        max_iter: as in `jaxglm.fit`.
        tol: as in `jaxglm.fit`.
        class_weight: a dict of weights by label, or `"balanced"` to give each class the same
            total. It multiplies `sample_weight`.

    Attributes:
        classes_: the K labels, sorted.
        coef_: the coefficients: `(1, p)` for two classes, else `(K, p)`, which a penalty treats
            alike. Zero for an aliased column.
        intercept_: the intercepts, `(1,)` or `(K,)`.
        n_iter_: the largest number of iterations.
        n_features_in_: the number of columns of X.
        feature_names_in_: their names, if X had any.
        result_: the `jaxglm.Fit`, with the intercept as its first coefficient.
    """

    __metadata_request__decision_function: ClassVar = _OFFSET_REQUEST
    __metadata_request__predict_proba: ClassVar = _OFFSET_REQUEST
    __metadata_request__predict_log_proba: ClassVar = _OFFSET_REQUEST

    def __init__(
        self,
        link: Link | str = "logit",
        *,
        alpha: float = 1e-4,
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
        max_iter: int = 200,
        tol: float | None = None,
        class_weight: Mapping[Any, float] | str | None = None,
    ) -> None:
        self.link, self.alpha, self.l1_ratio = link, alpha, l1_ratio
        self.class_weight = class_weight
        self.fit_intercept, self.max_iter, self.tol = fit_intercept, max_iter, tol

    def fit(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> Self:
        """Fit the model.

        Args:
            X: the features, `(n, p)`, dense or sparse.
            y: the class labels, `(n,)`.
            sample_weight: prior weights, `(n,)`.
            offset: a term added to the predictor, `(n,)` or of the shape of `y`.

        Returns:
            The estimator.

        Raises:
            ValueError: if fewer than two classes have any weight, or more than two have an offset
                or another link.
        """
        X, y = validate_data(self, X, y, **_X_FORMAT)
        check_classification_targets(y)
        classes, codes = np.unique(y, return_inverse=True)
        weights: Any = _read_weights(sample_weight, len(y))
        if np.count_nonzero(np.bincount(codes, weights)) < 2:
            raise ValueError("y has only one class with any weight; two are needed")
        if self.class_weight is not None:
            with np.errstate(divide="ignore"):
                by_class = compute_class_weight(
                    self.class_weight, classes=classes, y=y, sample_weight=weights
                )
            by_class[by_class == np.inf] = 0
            weights = weights * by_class[codes]
        if len(classes) == 2:
            coef, intercept = self._fit(X, codes, families.binomial(self.link), weights, offset)
            self.coef_, self.intercept_ = coef[None], intercept[None]
        else:
            _reject_offset(offset)
            self.coef_, self.intercept_ = self._fit_classes(X, codes, weights)
        self.classes_ = classes
        return self

    def _fit_classes(
        self, X: Any, codes: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """What no penalty determines is centred over the classes, as in scikit-learn."""
        if links.resolve(self.link) is not links.logit:
            raise ValueError(f'more than two classes need link="logit", not {self.link!r}')
        coef: Any
        intercept: Any
        if self.alpha:
            coef, intercept = self._fit(X, codes, build_softmax_family(), weights, None)
        else:
            coef, intercept = self._fit(X, codes, families.multinomial(), weights, None)
            coef, intercept = np.pad(coef, ((1, 0), (0, 0))), np.pad(intercept, (1, 0))
            coef -= coef.mean(0)
        return coef, intercept - intercept.mean()

    def decision_function(self, X: Any, offset: Any = None) -> np.ndarray:
        """Compute the log odds of the second of two classes, or each class's linear predictor.

        Args:
            X: the features, `(n, p)`, dense or sparse.
            offset: a term added to the predictor; required if the fit had one.

        Returns:
            `(n,)` for two classes, else `(n, K)`.

        Raises:
            ValueError: if `offset` is required but not given.
        """
        check_is_fitted(self)
        if len(self.classes_) > 2:
            return self._compute_eta(X, offset)
        first, second = self.predict_log_proba(X, offset).T
        return second - first

    def predict_log_proba(self, X: Any, offset: Any = None) -> np.ndarray:
        """Predict the log probability of each class.

        Args:
            X: the features, `(n, p)`, dense or sparse.
            offset: a term added to the predictor; required if the fit had one.

        Returns:
            `(n, K)`, in the order of `classes_`.

        Raises:
            ValueError: if `offset` is required but not given.
        """
        eta = self._compute_eta(X, offset)
        if eta.ndim > 1:
            return log_softmax(eta, axis=1)
        return np.asarray(self.result_.family.log_prob([0, 1], eta[:, None]))

    def predict_proba(self, X: Any, offset: Any = None) -> np.ndarray:
        """Predict the probability of each class.

        Args:
            X: the features, `(n, p)`, dense or sparse.
            offset: a term added to the predictor; required if the fit had one.

        Returns:
            `(n, K)`, in the order of `classes_`.

        Raises:
            ValueError: if `offset` is required but not given.
        """
        return np.exp(self.predict_log_proba(X, offset))

    def predict(self, X: Any, offset: Any = None) -> np.ndarray:
        """Predict the most probable class.

        Args:
            X: the features, `(n, p)`, dense or sparse.
            offset: a term added to the predictor; required if the fit had one.

        Returns:
            The labels, `(n,)`.

        Raises:
            ValueError: if `offset` is required but not given.
        """
        indices = self.predict_log_proba(X, offset).argmax(1)
        return self.classes_[indices]

    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """Compute the accuracy.

        Args:
            X: the features, `(n, p)`, dense or sparse.
            y: the class labels.
            sample_weight: prior weights, `(n,)`.
            offset: a term added to the predictor; required if the fit had one.

        Returns:
            The weighted fraction of correct predictions.

        Raises:
            ValueError: if `offset` is required but not given.
        """
        return accuracy_score(y, self.predict(X, offset), sample_weight=sample_weight)


def _prepend_ones(X: Any, count: int) -> Any:
    ones = np.ones((X.shape[0], count))
    if not sparse.issparse(X):
        return np.column_stack([ones, X])
    design = sparse.hstack([sparse.csr_array(ones), X], format="csr")
    return design.toarray() if math.prod(design.shape) <= _MAX_DENSE_ENTRIES else design


def _read_weights(sample_weight: Any, row_count: int) -> np.ndarray:
    given = 1 if sample_weight is None else sample_weight
    weights = np.asarray(arrays.read_numbers("sample_weight", given), float)
    if weights.shape not in ((), (row_count,)):
        raise ValueError(f"sample_weight must have shape ({row_count},), not {weights.shape}")
    if not weights.any():
        raise ValueError("sample_weight must have at least one weight that is not zero")
    return np.broadcast_to(weights, row_count)


def _reject_offset(offset: Any) -> None:
    if offset is not None:
        raise ValueError("offset= needs two classes, since it is added to their log odds")


def _read_offset(offset: Any, shape: tuple[int, ...]) -> np.ndarray | None:
    """The offset with its rows last, as `jaxglm.fit` takes it."""
    if offset is None:
        return None
    offset = check_array(offset, ensure_2d=False, dtype=np.float64, input_name="offset")
    if offset.shape not in (shape, shape[:1]):
        raise ValueError(f"offset must have shape {shape[:1]}, or that of y, not {offset.shape}")
    return offset.T
