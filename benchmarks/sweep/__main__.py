"""Count right, flagged and silently wrong results on ill-conditioned small problems.

Right: separation is reported exactly where a linear program finds it. Elsewhere the estimate is
within 0.001 standard errors of the maximum, by the closed-form score; an aliased design has its
rank, and an interior maximum of full rank has its standard errors to 1%. Flagged: not right, but
the library warned or raised, or reported as aliased a column that is dependent to within rounding.
Silently wrong: not right, and presented as converged.
"""

import argparse
import collections
import importlib.util
import sys

import numpy as np

from benchmarks.sweep import libraries
from benchmarks.sweep.judge import RIGHT, SILENTLY_WRONG, VERDICTS, classify_result, is_separated
from benchmarks.sweep.problems import SweepProblem, generate_problem

_COMMAND = "python -m benchmarks.sweep"


def format_script(problem: SweepProblem) -> str:
    """A script that fits only this problem."""
    arrays = [
        f"{name} = np.array({getattr(problem, name).tolist()})"
        for name in ("X", "y", "weights", "offset")
    ]
    family = f"family = jaxglm.families.{problem.family}(link={problem.link!r})"
    fit = "fit = jaxglm.fit(X, y, family, weights=weights, offset=offset)"
    show = "print(jaxglm.Status(int(fit.status)).name, fit.n_iter, fit.coef, fit.se, fit.deviance)"
    expected = (
        f"# rank {problem.rank}, {'separated' if is_separated(problem) else 'finite maximum'}"
    )
    imports = "import numpy as np\nimport jaxglm"
    return "\n".join([f"# {problem}", expected, imports, *arrays, family, fit, show])


def main() -> int:
    parser = argparse.ArgumentParser(
        prog=_COMMAND, description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--count", type=int, default=10_000, help="how many problems")
    parser.add_argument(
        "--unbatched", type=int, default=500, help="how many to refit outside a batch"
    )
    parser.add_argument("--model", default="", help="only those matching, such as 'poisson(log)'")
    parser.add_argument("--no-peers", action="store_true", help="skip statsmodels")
    parser.add_argument("--show", type=int, default=0, help="print scripts for this many failures")
    parser.add_argument("--problem", type=int, help="print the script for one problem and stop")
    args = parser.parse_args()
    if args.problem is not None:
        print(format_script(generate_problem(args.problem)))
        return 0

    problems = [p for p in map(generate_problem, range(args.count)) if args.model in str(p)]
    if not problems:
        parser.error("no problem matches --count and --model")
    separated = [is_separated(problem) for problem in problems]
    print(f"{len(problems):,} problems, {np.sum(separated):,} of them separated", flush=True)
    results = {
        "jaxglm, batched": libraries.fit_batched(problems),
        "jaxglm, unbatched": [
            libraries.fit_unbatched(problem) for problem in problems[: args.unbatched]
        ],
    }
    if not args.no_peers:
        if importlib.util.find_spec("statsmodels"):
            results["statsmodels"] = [libraries.fit_statsmodels(problem) for problem in problems]
        else:
            print("statsmodels is not installed: skipped")

    print(f"\n{'':20}" + "".join(f"{verdict:>16}" for verdict in VERDICTS))
    failures = collections.defaultdict(list)
    for library, library_results in results.items():
        counts = collections.Counter()
        for problem, result, expected in zip(problems, library_results, separated, strict=False):
            verdict, violation = classify_result(problem, result, expected)
            counts[verdict] += 1
            if verdict != RIGHT and library != "statsmodels":
                model = f"{problem.family}({problem.link})"
                failures[verdict, library, model, violation, result.message].append(problem.index)
        print(f"{library:20}" + "".join(f"{counts[verdict]:16,}" for verdict in VERDICTS))

    if failures:
        print(f"\nWhere jaxglm is not right (`{_COMMAND} --problem N` prints a script):")
    worst_first = sorted(failures.items(), reverse=True)
    for (verdict, library, model, violation, message), indices in worst_first:
        examples = " ".join(map(str, indices[:6]))
        print(f"{len(indices):5} {verdict}: {library}, {model}, {violation}, {message}: {examples}")
    for index in list(dict.fromkeys(i for _, indices in worst_first for i in indices))[: args.show]:
        print(f"\n{format_script(generate_problem(index))}")
    return int(any(key[0] == SILENTLY_WRONG for key in failures))


if __name__ == "__main__":
    sys.exit(main())
