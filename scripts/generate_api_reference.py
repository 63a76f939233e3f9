"""Write docs/api.md from the signatures and Google-style docstrings of the public names.

With --check, write nothing, and exit with status 1 if the page is stale or if a public name, one of
its arguments or its result is undocumented. Needs the `test` and `lint` extras.
"""

import argparse
import inspect
import pkgutil
import sys
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from docstring_parser import Docstring, DocstringParam, google

PAGE = Path(__file__).resolve().parents[1] / "docs" / "api.md"
LINE_LENGTH = 100

INTRODUCTION = """<!-- Generated from the docstrings by scripts/generate_api_reference.py. -->

# API reference

Names that are not on this page are private. In shapes, `...` stands for the batch axes, n for the
rows and p for the columns. Results are NumPy or JAX arrays, by the
[precision rules](fitting.md#precision). Labelled arguments are
[aligned by their labels](fitting.md#labels)."""

# Each function, and the page that explains it.
FUNCTIONS = {
    "fit": "[Fitting](fitting.md)",
    "glm": "[Formulas](formulas.md)",
    "screen": "[Screens](screens.md)",
    "compare": "[Nested models](inference.md#nested-models)",
    "estimate_size_factors": "[Genes](genes.md#size-factors)",
    "adjust_p": "[Inference](inference.md)",
    "bootstrap": "[Bootstrap](pipelines.md#bootstrap)",
    "cross_validate": "[Cross-validation](pipelines.md#cross-validation)",
    "load": "[Saving](saving.md)",
    "clear_cache": "[Compilation](fitting.md#compilation)",
}
FIT_MEMBERS = """coef se cov statistic p_value log_p_value params params_se status converged n_iter
    rank n_obs df_resid dispersion dispersion_ml deviance null_deviance loglik aic bic r_squared
    adj_r_squared shape names classes predictors joint
    family small_sample has_offset penalty_kind robust_kind moderation
    predict predict_interval design_matrix
    conf_int exp_coef contrast wald_test drop1 profile robust residuals simulate
    leverage cooks_distance score information summary to_frame rank_models save
    marginal_effects marginal_means"""
# The public members of each other result class.
RESULT_MEMBERS = {
    "inference.reports.Interval": "estimate se lower upper exp",
    "inference.reports.Contrast": "statistic p_value log_p_value estimable",
    "api.effects.report.Effects": "names pairwise to_frame",
    "inference.reports.JointTest": "statistic df p_value log_p_value df_resid names",
    "inference.reports.Profile": "values loglik statistic",
    "inference.dispersions.Moderation": "parameter mean raw trend posterior prior_df df",
    "procedures.screening.result.Screen": (
        "estimate se statistic p_value log_p_value status n_obs is_firth to_frame"
    ),
    "procedures.bootstrapping.Bootstrap": "coef se status n_failed fit predictors conf_int",
    "procedures.cross_validation.CrossValidation": (
        "alphas deviance status fold best_alpha alpha_1se fit"
    ),
}
FAMILY_MEMBERS = """name link support params fixed shapes estimates_dispersion
    fix log_prob score information mean variance"""
FAMILIES = """gaussian binomial poisson gamma inverse_gaussian quasi_poisson quasi_binomial
    negative_binomial zero_inflated hurdle multinomial ordinal beta_binomial weibull lognormal beta
    student_t tweedie quasi resolve"""
SPECIAL_FUNCTIONS = "gammaln log_gamma_kernel log_rising_ratio stirling_remainder log_sigmoid"
ESTIMATOR_MEMBERS = "coef_ intercept_ n_iter_ n_features_in_ feature_names_in_ result_ fit predict"
CLASSIFIER_MEMBERS = "classes_ predict_proba predict_log_proba decision_function"


def resolve_name(path: str) -> Any:
    return pkgutil.resolve_name(f"jaxglm.{path}")


def parse_docstring(target: Any) -> Docstring:
    return google.parse(inspect.getdoc(target) or "")


def get_description(docstring: Docstring) -> str:
    separator = "\n\n" if docstring.blank_after_short_description else "\n"
    return separator.join(filter(None, [docstring.short_description, docstring.long_description]))


def get_entries(docstring: Docstring, section: str) -> list[DocstringParam]:
    """The entries under Args, for section "param", or under Attributes, for "attribute"."""
    return [entry for entry in docstring.params if entry.args[0] == section]


def index_entries(entries: list[DocstringParam]) -> dict[str, str]:
    """Descriptions by name. An entry may describe several names, separated by commas."""
    return {
        name.strip(" *"): entry.description or ""
        for entry in entries
        for name in entry.arg_name.split(",")
    }


def get_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Without `self`, and without annotations, whose text differs between Python versions."""
    parameters = inspect.signature(function).parameters.values()
    return [x.replace(annotation=x.empty) for x in parameters if x.name != "self"]


def format_signature(name: str, function: Callable[..., Any]) -> str:
    return name + str(inspect.Signature(get_parameters(function))).replace("'", '"')


def wrap_text(text: str, prefix: str, indent: int) -> str:
    return textwrap.fill(
        " ".join(text.split()),
        LINE_LENGTH,
        initial_indent=prefix,
        subsequent_indent=" " * indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


class ReferenceBuilder:
    """Each `render` method yields Markdown blocks, and records what is undocumented."""

    def __init__(self) -> None:
        self.undocumented: list[str] = []

    def format_details(self, path: str, function: Callable[..., Any], indent: int = 0) -> str:
        """A list of the arguments, the result and the exceptions."""
        docstring = parse_docstring(function)
        arguments = get_entries(docstring, "param")
        descriptions = index_entries(arguments)
        missing = [x.name for x in get_parameters(function) if not descriptions.get(x.name)]
        missing += [] if docstring.short_description else ["summary"]
        missing += [] if docstring.returns or inspect.isclass(function) else ["result"]
        if missing:
            self.undocumented.append(f"{path}: {', '.join(missing)}")

        items = [f"`{entry.arg_name}`: {entry.description}" for entry in arguments]
        if result := docstring.returns:
            # The parser takes the text before an early colon for a type.
            text = ": ".join(filter(None, [result.type_name, result.description]))
            items.append(f"Returns: {text}")
        items += [f"Raises `{x.type_name}`: {x.description}" for x in docstring.raises]
        return "\n".join(wrap_text(item, " " * indent + "- ", indent + 2) for item in items)

    def render_callable(self, path: str) -> Iterator[str]:
        function, name = resolve_name(path), path.rpartition(".")[2]
        yield wrap_text(format_signature(name, function), "    ", len(name) + 5)
        yield get_description(parse_docstring(function))
        yield self.format_details(path, function)

    def render_members(self, path: str, names: str) -> Iterator[str]:
        """A table of the attributes of a class or a module, then a list of its functions."""
        owner, rows = resolve_name(path), []
        attributes: dict[str, str] = {}
        for base in reversed(getattr(owner, "__mro__", ())):
            attributes |= index_entries(get_entries(parse_docstring(base), "attribute"))
        functions = []
        for name in names.split():
            member = getattr(owner, name, None)
            # A field's default value has the docstring of its type.
            is_property = hasattr(member, "__get__") and not inspect.ismemberdescriptor(member)
            is_documented = is_property or callable(member)
            description = get_description(parse_docstring(member)) if is_documented else ""
            if description.startswith("Internal:"):
                continue
            if callable(member):
                summary = wrap_text(f"`{format_signature(name, member)}`: {description}", "- ", 2)
                details = self.format_details(f"{path}.{name}", member, indent=2)
                functions.append(f"{summary}\n{details}".rstrip())
            elif description := attributes.get(name, description):
                cell = " ".join(description.split()).replace("|", r"\|")
                rows.append(f"| `{name}` | {cell} |")
            else:
                self.undocumented.append(f"{path}.{name}")
        if rows:
            yield "\n".join(["| Attribute | Meaning |", "|---|---|", *rows])
        yield from functions

    def render_result(self, path: str, members: str) -> Iterator[str]:
        """A class that users receive but do not construct."""
        result_class = resolve_name(path)
        description = get_description(parse_docstring(result_class))
        # A dataclass without a docstring gets its signature as one.
        if not description or description.startswith(f"{result_class.__name__}("):
            self.undocumented.append(f"{path}: summary")
        else:
            yield description
        yield from self.render_members(path, members)

    def render_page(self) -> Iterator[str]:
        yield INTRODUCTION
        yield "## Functions"
        for name, page_link in FUNCTIONS.items():
            yield f"### `{name}`"
            yield from self.render_callable(name)
            yield f"See {page_link}."

        yield "## `Fit`, the result"
        yield from self.render_result("Fit", FIT_MEMBERS)
        yield "### A fit from `glm`"
        yield from self.render_result("formula.result.FormulaFit", "formula groups labels labelled")
        yield "## Other results"
        for path, members in RESULT_MEMBERS.items():
            yield f"### `{path.rpartition('.')[2]}`"
            yield from self.render_result(path, members)

        yield "## `Status` and `FitWarning`"
        statuses = ", ".join(f"`{status.name}`" for status in resolve_name("Status"))
        yield wrap_text(f"`Status` is an `IntEnum`: {statuses}.", "", 0)
        yield from self.render_result("Status", "")
        yield wrap_text(f"`FitWarning`: {inspect.getdoc(resolve_name('FitWarning'))}", "", 0)
        yield "See [Statuses](statuses.md)."

        yield "## `Family`"
        yield from self.render_callable("Family")
        yield from self.render_members("Family", FAMILY_MEMBERS)
        yield from self.render_callable("Parameter")
        yield "See [Write your own family](own-family.md)."
        yield "## `families`"
        yield from self.render_members("families", FAMILIES)
        yield "See [Families](families.md)."
        yield "### `families.special`"
        yield from self.render_members("families.special", SPECIAL_FUNCTIONS)

        yield "## `Link` and `links`"
        yield from self.render_callable("Link")
        yield "Its methods:"
        yield from self.render_members("Link", "log_mu log1m_mu")
        link_class, variables = resolve_name("Link"), vars(resolve_name("links"))
        links = [f"`{name}`" for name, value in variables.items() if isinstance(value, link_class)]
        yield wrap_text(f"`links` has {', '.join(links)} and these functions:", "", 0)
        yield from self.render_members("links", "power resolve")

        yield "## `penalties`"
        yield from self.render_members("penalties", "ridge lasso elastic_net firth")
        yield "They return a `penalties.ElasticNet` or a `penalties.Firth`."
        yield "See [Penalties](penalties.md)."
        yield "## `jaxglm.plots`"
        plots = "diagnostics coefficients curve effects profile volcano p_values ma dispersions"
        yield from self.render_members("plots", plots)
        yield "See [Plots](formulas.md#plots)."
        yield "## `jaxglm.sklearn`"
        yield "See [scikit-learn](pipelines.md#scikit-learn)."
        for name, members in {"GLMRegressor": "", "GLMClassifier": CLASSIFIER_MEMBERS}.items():
            yield f"### `{name}`"
            yield from self.render_callable(f"sklearn.{name}")
            yield from self.render_members(
                f"sklearn.{name}", f"{ESTIMATOR_MEMBERS} {members} score"
            )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="verify the page; do not write it")
    is_check = parser.parse_args().check

    builder = ReferenceBuilder()
    page = "\n\n".join(filter(None, builder.render_page())) + "\n"
    errors = [f"undocumented: {entry}" for entry in builder.undocumented]
    if not is_check:
        PAGE.write_text(page, encoding="utf-8")
    elif not PAGE.exists() or PAGE.read_text(encoding="utf-8") != page:
        errors.append("docs/api.md is stale; run python scripts/generate_api_reference.py")
    for error in errors:
        print(error, file=sys.stderr)
    return int(is_check and bool(errors))


if __name__ == "__main__":
    sys.exit(main())
