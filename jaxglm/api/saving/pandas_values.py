"""The entries of the file format's table of types that pandas provides."""

from typing import Any

import numpy as np
import pandas as pd

from jaxglm.validation.locking import hold_pandas_lock

_NULLABLE_NUMBERS = [f"{kind}{bits}" for kind in ("Int", "UInt") for bits in (8, 16, 32, 64)]
_LISTED_DTYPES = {"str", "string", "boolean", "Float32", "Float64", *_NULLABLE_NUMBERS}


@hold_pandas_lock
def describe_value(value: Any) -> tuple[str, dict[str, Any]] | None:
    if value is pd.NA or value is pd.NaT:
        return "missing", {"is_temporal": value is pd.NaT}
    match value:
        case pd.Timestamp():
            return "timestamp", {"utc": str(value.to_datetime64()), "zone": value.tzinfo}
        case pd.Timedelta():
            return "duration", {"count": value.to_timedelta64().astype(int), "unit": value.unit}
        case pd.Period():
            return "period", {"ordinal": value.ordinal, "frequency": value.freqstr}
        case pd.Interval():
            return "interval", {"left": value.left, "right": value.right, "closed": value.closed}
        case pd.RangeIndex():
            return "index", {
                "levels": [range(value.start, value.stop, value.step)],
                "names": [value.name],
            }
        case pd.Index():
            levels = [_get_values(value.get_level_values(i)) for i in range(value.nlevels)]
            is_multi = isinstance(value, pd.MultiIndex)
            return "multi_index" if is_multi else "index", {
                "levels": levels,
                "names": list(value.names),
            }
        case pd.Series():
            return "series", {
                "values": _get_values(value),
                "index": value.index,
                "name": value.name,
            }
        case pd.DataFrame():
            return "frame", {"columns": [column for _, column in value.items()]}
        case pd.Categorical():
            entries = {"codes": value.codes, "categories": value.categories}
            return "categorical", entries | {"is_ordered": bool(value.ordered)}
        case pd.arrays.DatetimeArray() if value.tz is not None:
            return "timestamps", {"utc": value.tz_convert(None).to_numpy(), "zone": value.tz}
        case pd.api.extensions.ExtensionArray():
            # Any other dtype is inferred from the values again.
            dtype = name if (name := str(value.dtype)) in _LISTED_DTYPES else None
            return "column", {"items": np.asarray(value, object).tolist(), "dtype": dtype}
    return None


def _get_values(column: pd.Series | pd.Index) -> Any:
    return np.asarray(column) if isinstance(column.dtype, np.dtype) else column.array


@hold_pandas_lock
def decode_object(kind: str, entries: dict[str, Any]) -> Any:
    match kind:
        case "missing":
            return pd.NaT if entries["is_temporal"] else pd.NA
        case "timestamp":
            value, zone = pd.Timestamp(np.datetime64(entries["utc"])), entries["zone"]
            return value if zone is None else value.tz_localize("UTC").tz_convert(zone)
        case "duration":
            return pd.Timedelta(np.timedelta64(entries["count"], entries["unit"]))
        case "period":
            return pd.Period(ordinal=entries["ordinal"], freq=entries["frequency"])
        case "interval":
            return pd.Interval(entries["left"], entries["right"], entries["closed"])
        case "index":
            (values,), (name,) = entries["levels"], entries["names"]
            return pd.Index(values, getattr(values, "dtype", None), name=name, tupleize_cols=False)
        case "multi_index":
            return pd.MultiIndex.from_arrays(entries["levels"], names=entries["names"])
        case "series":
            values = entries["values"]
            return pd.Series(values, entries["index"], values.dtype, entries["name"])
        case "frame":
            columns = entries["columns"]
            return pd.concat(columns, axis=1).set_axis([x.name for x in columns], axis=1)
        case "categorical":
            arguments = entries["codes"], entries["categories"], entries["is_ordered"]
            return pd.Categorical.from_codes(*arguments)
        case "timestamps":
            return pd.array(entries["utc"]).tz_localize("UTC").tz_convert(entries["zone"])
        case "column" if entries["dtype"] in (None, *_LISTED_DTYPES):
            return pd.array(entries["items"], entries["dtype"])
    raise ValueError(f"unknown type {kind!r}")
