"""Hints for R functions and operators that a formula does not accept."""

import re

_EQUIVALENTS = {
    "as.factor": "C(x)",
    "factor": "C(x)",
    "relevel": "C(x, Treatment('level'))",
    "interaction": "a:b",
    "as.numeric": "x.astype(float)",
    "is.na": "x.isna()",
    "ifelse": "np.where(condition, a, b)",
    "pmin": "np.minimum(a, b)",
    "pmax": "np.maximum(a, b)",
    "mean": "x.mean()",
    "median": "x.median()",
    "sd": "x.std()",
    "cut": "pd.cut(x, bins)",
    "TRUE": "True",
    "FALSE": "False",
    "pi": "np.pi",
    "splines::": "ns() or bs() without a prefix",
    "%in% c": "x.isin([a, b])",
    "%/%": "//",
    "%%": "%",
    "&&": "&",
    "||": "|",
    "!": "~",
}


def suggest_equivalent(source: str) -> str:
    """A clause for an error message about the first R construct in `source`, or ""."""
    for construct, equivalent in _EQUIVALENTS.items():
        prefix = r"(?<![\w.])" if construct[0].isalpha() else ""
        suffix = r"\b" if construct[-1].isalpha() else "(?!=)"
        if re.search(prefix + re.escape(construct) + suffix, source):
            return f"; for R's {construct}, write {equivalent}"
    return ""
