"""The cells of the grid. Shapes are models, rows, columns."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from benchmarks.data import Problem, simulate_problem
from benchmarks.timing import Call, Result, Timer


class Contender(NamedTuple):
    """One library's call for a cell. `setup` runs, untimed, before each call."""

    call: Call
    model_fraction: float = 1.0
    setup: Callable[[], None] = lambda: None

    def measure(self) -> tuple[Result, float]:
        """The result, and the median seconds extrapolated to all models."""
        timer = Timer(self.call, self.setup).time_warm_calls(3, min_seconds=0.15, max_seconds=1)
        return timer.result, timer.median_seconds / self.model_fraction


@dataclasses.dataclass(frozen=True)
class Cell:
    family: str
    model_count: int
    row_count: int
    column_count: int
    # Names for `create_peer_contender`, excluding peers that are far slower at this shape.
    peers: str
    link: str | None = None
    # The `features` of `simulate_problem`.
    features: str = ""
    # The container and precision of the data; see `create_jaxglm_contender`.
    input_type: str = "numpy"
    # A key of `calls.CALLS`, timed on a finished fit instead of the fit itself.
    call: str = ""
    # Peers have loose tolerances, and some cells are in float32.
    rtol: float = 5e-3

    @property
    def name(self) -> str:
        input_type = self.input_type if self.input_type != "numpy" else ""
        words = filter(
            None, [self.call, self.family, self.link, *self.features.split(), input_type]
        )
        return f"{'/'.join(words)}/{self.model_count}x{self.row_count}x{self.column_count}"

    def simulate(self, scale: float) -> Problem:
        """`scale` multiplies the model count, or the row count of a single model."""
        model_count, n, p = None, self.row_count, self.column_count
        if self.model_count > 1:
            model_count = max(round(self.model_count * scale), 2)
        else:
            n = max(round(n * scale), min(n, 20 * p + 100))
        features = ["interior", *self.features.split()]
        problem = simulate_problem(self.family, model_count, n, p, features, self.link)
        if self.input_type.endswith("32"):
            return dataclasses.replace(problem, X=np.float32(problem.X), y=np.float32(problem.y))
        return problem


_MAX_IN_MEMORY_SIZE = "rustystats statsmodels"
_TALL = "rustystats lbfgs newton"
_BATCH = "glmax rustystats"

CELLS = [
    # One model.
    Cell("poisson", 1, 6, 1, _MAX_IN_MEMORY_SIZE),
    Cell("binomial", 1, 1_000, 10, _MAX_IN_MEMORY_SIZE),
    Cell("binomial", 1, 20_000, 10, _TALL),
    Cell("poisson", 1, 10_000, 80, _TALL),
    Cell("binomial", 1, 5_000, 500, _TALL),
    Cell("poisson", 1, 40_000, 200, "lbfgs newton glum"),
    Cell("binomial", 1, 5_000_000, 3, "rustystats newton"),
    Cell("gaussian", 1, 3_000, 200, "lstsq"),
    Cell("gaussian", 1, 2_000_000, 5, "lstsq"),
    Cell("gamma", 1, 200_000, 20, _TALL, "log", "weights"),
    Cell("tweedie", 1, 100_000, 8, "rustystats glum", features="weights offset"),
    Cell("binomial", 1, 100_000, 10, "statsmodels", "probit", "missing"),
    Cell("negative_binomial", 1, 20_000, 6, "statsmodels"),
    # Many models.
    Cell("poisson", 4, 50_000, 10, "rustystats newton"),
    Cell("binomial", 30, 300, 4, _BATCH),
    Cell("binomial", 20, 2_000, 120, "rustystats newton"),
    Cell("poisson", 100, 30_000, 6, _BATCH),
    # glmax leaves a few of these models with a score far from zero.
    Cell("poisson", 1_000_000, 6, 2, _BATCH, rtol=0.2),
    Cell("gaussian", 1_000_000, 12, 1, "lstsq"),
    Cell("gaussian", 500, 1_000, 100, "lstsq"),
    Cell("gaussian", 5_000, 60, 4, "lstsq glmax", features="own-designs"),
    Cell("poisson", 300, 1_000, 30, _BATCH, features="own-designs"),
    Cell("poisson", 3_000, 300, 5, "rustystats", features="weights offset missing"),
    # The other families and links.
    Cell("binomial", 3_000, 200, 5, "statsmodels", "cloglog", "weights"),
    Cell("poisson", 3_000, 200, 5, "rustystats", "identity"),
    Cell("gamma", 3_000, 200, 5, "statsmodels"),
    Cell("inverse_gaussian", 3_000, 200, 5, "statsmodels", "log"),
    Cell("quasi_poisson", 3_000, 200, 5, "rustystats", features="offset"),
    Cell("quasi_binomial", 3_000, 200, 5, "rustystats", features="weights"),
    Cell("negative_binomial", 10_000, 12, 2, "statsmodels"),
    Cell("weibull", 1_000, 200, 3, "survreg"),
    Cell("beta", 1_000, 200, 3, "statsmodels"),
    Cell("student_t", 1_000, 200, 3, "statsmodels"),
    # Other inputs.
    Cell("binomial", 1, 400_000, 20, _TALL, input_type="numpy32"),
    Cell("poisson", 3_000, 200, 5, "glmax", input_type="jax32"),
    Cell("binomial", 1, 400_000, 20, _TALL, input_type="jax64"),
    Cell("binomial", 1, 50_000, 20, "glmax lbfgs newton", input_type="jit64"),
    Cell("binomial", 5_000, 100, 4, "glmax", features="own-designs", input_type="jit32"),
    Cell("binomial", 1, 1_000, 10, "statsmodels-formula rustystats-frame", input_type="pandas"),
    Cell("poisson", 1, 300_000, 10, "rustystats-frame", input_type="polars"),
    # Methods of a finished fit.
    *(
        Cell("poisson", 3_000, 200, 5, "numpy statsmodels", call=call)
        for call in ("predict", "deviance", "residuals", "loglik", "conf_int")
    ),
    *(
        Cell("poisson", 3_000, 200, 5, "statsmodels", call=call)
        for call in ("null_deviance", "predict_interval", "cooks_distance", "drop1", "wald_test")
    ),
    *(
        Cell("poisson", 1, 200_000, 10, "statsmodels", call=call)
        for call in ("predict", "deviance", "residuals", "leverage", "robust", "summary")
    ),
]
