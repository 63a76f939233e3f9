"""One model: very tall, or very small."""

from functools import partial

from benchmarks import closed_form, peers
from benchmarks.data import simulate_problem
from benchmarks.harness import Benchmark


def time_tall(bench: Benchmark, family: str) -> None:
    shape = bench.draw_sizes(bench.scale_size(1_000_000, minimum=4_000), 50)
    problem = simulate_problem(family, None, *shape)
    bench.time_jaxglm(problem.description, problem.fit_jaxglm)
    bench.check_limit("peak memory / size of X", bench.peak_bytes / problem.X.nbytes, maximum=0.5)
    for label, peer in {
        "sklearn L-BFGS, no se": partial(peers.fit_scikit_learn, solver="lbfgs"),
        "sklearn Newton, no se": partial(peers.fit_scikit_learn, solver="newton-cholesky"),
        "glum": partial(peers.fit_glum, compute_se=True),
        "rustystats": peers.fit_rustystats,
    }.items():
        bench.time_peer(label, partial(peer, problem), min_speedup=2)


def time_small(bench: Benchmark) -> None:
    problem = simulate_problem("binomial", None, *bench.draw_sizes(100, 5))
    bench.time_jaxglm(problem.description, problem.fit_jaxglm)
    bench.time_peer("statsmodels", lambda: peers.fit_statsmodels(problem), min_speedup=3)
    bench.time_peer("rustystats", lambda: peers.fit_rustystats(problem))
    bench.time_peer(
        "closed form, jit", lambda: closed_form.jitted(problem.X, problem.y, "binomial")
    )


WORKLOADS = {
    "tall-poisson": partial(time_tall, family="poisson"),
    "tall-logistic": partial(time_tall, family="binomial"),
    "small": time_small,
}
